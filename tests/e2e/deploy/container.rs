//! Debian containers that run systemd, and the Debian packages to install in them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, thread};

use r_harness::{Host, Process, create_command, wait_for, wait_until};
use tempfile::TempDir;

use super::command::capture_stdout;
use crate::support::repository::resolve_repository_path;

/// The root file system that every container boots from.
static ROOTFS: LazyLock<PathBuf> = LazyLock::new(|| {
    let rootfs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("debian");
    let script = resolve_repository_path("tests/e2e/deploy/bootstrap.sh");
    capture_stdout(Command::new(script).arg(&rootfs));
    rootfs
});

static PACKAGES: LazyLock<Packages> = LazyLock::new(|| {
    let program_directory = TempDir::new().unwrap();
    for program in ["r-server", "r-ctl", "r-gateway", "r-manuals"] {
        symlink(
            create_command(program).get_program(),
            program_directory.path().join(program),
        )
        .unwrap();
    }

    let build_package = |revision| {
        let mut command = Command::new(resolve_repository_path("deploy/debian/build"));
        command
            .env("PROGRAMS", program_directory.path())
            .env("OUTPUT", env!("CARGO_TARGET_TMPDIR"))
            .env("REVISION", revision);
        PathBuf::from(capture_stdout(&mut command))
    };
    Packages {
        revision_1: build_package("1"),
        revision_2: build_package("2"),
    }
});

/// The paths of two `.deb` files with the programs under test. They differ only in revision.
pub struct Packages {
    pub revision_1: PathBuf,
    pub revision_2: PathBuf,
}

/// Builds the root file system and the packages, once per test run.
///
/// This can take minutes. Call it before starting a `Network`, which expires after ten minutes.
pub fn build_rootfs_and_packages() -> &'static Packages {
    thread::scope(|scope| {
        scope.spawn(|| LazyLock::force(&ROOTFS));
        LazyLock::force(&PACKAGES)
    })
}

/// A running container. Dropping it stops the container.
pub struct Container {
    /// The `boot.sh` process.
    supervisor: Process,
    /// The PID of the container's systemd, as seen from outside the container.
    init_pid: u32,
    _scratch_directory: TempDir,
}

impl Container {
    /// Boots a container in the network namespace of `host`, and waits for `multi-user.target`.
    pub fn boot(host: &Host) -> Self {
        let scratch_directory = TempDir::new().unwrap();
        let mut command = Command::new("unshare");
        command
            .arg("--mount")
            .arg(resolve_repository_path("tests/e2e/deploy/boot.sh"))
            .arg(&*ROOTFS)
            .arg(scratch_directory.path());
        let supervisor = host.run(|| Process::spawn(&mut command));

        let container = Self {
            init_pid: wait_for("systemd to start", || {
                find_descendant(supervisor.id(), "systemd")
            }),
            supervisor,
            _scratch_directory: scratch_directory,
        };
        container.wait_for_script("systemctl is-active multi-user.target");
        container
    }

    /// Copies the file at `source_path` into `directory`, an absolute path in the container.
    pub fn copy_file_into(&self, source_path: &Path, directory: &str) {
        let directory = PathBuf::from(format!("/proc/{}/root{directory}", self.init_pid));
        fs::create_dir_all(&directory).unwrap();
        fs::copy(
            source_path,
            directory.join(source_path.file_name().unwrap()),
        )
        .unwrap();
    }

    /// Runs `script` as root under `bash -e`, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        capture_stdout(&mut self.create_shell_command(script))
    }

    /// Like [`Container::run_script`], but returns whether `script` succeeded.
    pub fn try_script(&self, script: &str) -> bool {
        self.create_shell_command(script)
            .output()
            .unwrap()
            .status
            .success()
    }

    /// Reruns `script` until it succeeds.
    #[track_caller]
    pub fn wait_for_script(&self, script: &str) {
        wait_until(script, || self.try_script(script));
    }

    /// Returns the ID, as seen from outside the container, of an `r-server` thread named `name`.
    pub fn find_server_thread(&self, name: &str) -> Option<u32> {
        let server_pid = find_descendant(self.init_pid, "r-server")?;
        fs::read_dir(format!("/proc/{server_pid}/task"))
            .ok()?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .find(|&thread_id| has_task_name(thread_id, name))
    }

    fn create_shell_command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin")
            .env("HOME", "/root")
            .env("DEBIAN_FRONTEND", "noninteractive")
            .args(["--all", "--root", "--wd", "--target"])
            .arg(self.init_pid.to_string())
            .args(["timeout", "300", "bash", "-exc", &format!("cd\n{script}")]);
        command
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if thread::panicking() {
            let journal = self
                .create_shell_command("journalctl -n 60 -u 'r-*'")
                .output()
                .unwrap();
            eprintln!("{}", String::from_utf8_lossy(&journal.stdout));
        }
        self.supervisor.terminate();
    }
}

/// Returns whether the process or thread `task_id` is named `name`.
fn has_task_name(task_id: u32, name: &str) -> bool {
    fs::read_to_string(format!("/proc/{task_id}/comm")).is_ok_and(|comm| comm.trim() == name)
}

/// Searches the descendants of `pid` depth-first for a process named `name`.
fn find_descendant(pid: u32, name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .ok()?
        .split_whitespace()
        .flat_map(str::parse)
        .find_map(|child_pid| {
            if has_task_name(child_pid, name) {
                Some(child_pid)
            } else {
                find_descendant(child_pid, name)
            }
        })
}
