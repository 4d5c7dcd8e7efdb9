//! Creates and locks the state directory, and replaces its files atomically.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufWriter};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// The directory that holds a node's state across restarts. This process has exclusive use of it.
pub struct StateDir {
    path: PathBuf,
    /// The kernel releases the lock when the process exits, even after a crash.
    _lock_file: File,
}

impl StateDir {
    /// Returns the default for `--state-dir`. It includes `listen_address`, so that each of several
    /// nodes on one host finds its own state after a restart.
    pub fn get_default_path(listen_address: SocketAddr) -> Result<PathBuf> {
        let state_home = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .context("no home directory for the default state directory; set --state-dir")?;
        Ok(state_home.join("r-server").join(listen_address.to_string()))
    }

    /// Creates the directory at `path` if necessary, and locks it.
    ///
    /// # Errors
    ///
    /// The directory or its lock file cannot be created, or another process holds the lock.
    pub fn open(path: &Path) -> Result<Self> {
        let describe_error = || format!("cannot use the state directory {}", path.display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .with_context(describe_error)?;
        let lock_file = build_owner_only_options()
            .create(true)
            .open(path.join("lock"))
            .with_context(describe_error)?;

        match lock_file.try_lock() {
            Ok(()) => Ok(Self {
                path: path.to_owned(),
                _lock_file: lock_file,
            }),
            Err(TryLockError::WouldBlock) => bail!(
                "another r-server is using the state directory {}",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(describe_error),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the path of `file_name` in this directory.
    pub fn join(&self, file_name: &str) -> PathBuf {
        self.path.join(file_name)
    }

    /// Returns the names of the directory's entries that are valid UTF-8.
    pub fn list_file_names(&self) -> io::Result<Vec<String>> {
        let mut file_names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            file_names.extend(entry?.file_name().into_string());
        }
        Ok(file_names)
    }

    /// Returns the space that an unprivileged process can still use in this file system.
    pub fn get_free_bytes(&self) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(&self.path)?;
        // A file system without a size, such as ramfs, reports no blocks at all.
        if stats.f_blocks == 0 {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }

    /// Creates `file_name`, which must not exist, and opens it for writing.
    pub fn create_file(&self, file_name: &str) -> io::Result<File> {
        build_owner_only_options()
            .create_new(true)
            .open(self.join(file_name))
    }

    /// Makes the creation, renaming and deletion of files durable.
    pub fn sync_entries(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    /// Replaces `file_name` with the output of `write_contents`. A crash at any point leaves either
    /// the complete old file or the complete new one.
    pub fn replace_file(
        &self,
        file_name: &str,
        write_contents: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let temporary_name = format!("{file_name}.new");
        let temporary_path = self.join(&temporary_name);
        // An existing file would keep its permissions, and a symlink would redirect the write.
        let _ = fs::remove_file(&temporary_path);

        let result = self
            .create_file(&temporary_name)
            .and_then(|file| write_and_sync(file, write_contents))
            .and_then(|()| fs::rename(&temporary_path, self.join(file_name)))
            .and_then(|()| self.sync_entries());
        if result.is_err() {
            // On a full disk, a partial file would hold space that other writers need.
            let _ = fs::remove_file(&temporary_path);
        }
        result
    }
}

fn write_and_sync(
    file: File,
    write_contents: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = BufWriter::new(file);
    write_contents(&mut writer)?;
    writer.into_inner()?.sync_all()
}

fn build_owner_only_options() -> OpenOptions {
    File::options().write(true).mode(0o600).clone()
}
