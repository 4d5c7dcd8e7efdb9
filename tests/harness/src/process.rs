//! A child process: starting it, signalling it and reading its log.

use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::{fs, io, panic, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::NamedTempFile;

use crate::wait::{WAIT_TIMEOUT, try_wait_for, wait_for};

/// Every child process with the path of its log, for [`Process::kill_all_on_panic`].
static CHILDREN: Mutex<Vec<(Weak<Mutex<Child>>, PathBuf)>> = Mutex::new(Vec::new());

/// A running program and its log. Dropping it kills the program, and prints the log if the thread
/// is panicking.
pub struct Process {
    child: Arc<Mutex<Child>>,
    log_file: NamedTempFile,
}

impl Process {
    /// Starts `command`, with its standard output and standard error redirected to the log.
    pub fn spawn(command: &mut Command) -> Self {
        let log_file = NamedTempFile::new().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(log_file.as_file().try_clone().unwrap())
            .stderr(log_file.as_file().try_clone().unwrap());
        let child = match command.spawn() {
            Ok(child) => Arc::new(Mutex::new(child)),
            Err(error) => panic!("cannot run {}: {error}", command.get_program().display()),
        };

        let mut children = CHILDREN.lock().unwrap();
        children.retain(|(child, _)| child.strong_count() > 0);
        children.push((Arc::downgrade(&child), log_file.path().to_owned()));
        Self { child, log_file }
    }

    /// Installs a panic hook that kills every child process and leaves its log file in place.
    ///
    /// A release build needs this, because a panic aborts it without running destructors.
    pub fn kill_all_on_panic() {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic_info| {
            previous_hook(panic_info);
            for (child, log_path) in CHILDREN.lock().unwrap().iter() {
                let Some(child) = child.upgrade() else {
                    continue;
                };
                let _ = child.lock().map(|mut child| child.kill());
                eprintln!("killed the process whose log is {}", log_path.display());
            }
        }));
    }

    /// Starts a process that keeps a new namespace alive for at most ten minutes. It needs root.
    ///
    /// `unshare_flag` selects the kind of namespace, and the shell runs `setup_script` inside it.
    pub fn spawn_namespace_holder(unshare_flag: &str, setup_script: &str) -> Self {
        let script = format!("{setup_script}; echo ready; exec sleep 600");
        let mut holder =
            Self::spawn(Command::new("unshare").args([unshare_flag, "sh", "-ec", &script]));
        holder.wait_for_log("ready");
        holder
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.lock_child().id()
    }

    /// Returns all that the process has printed.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_file.path()).unwrap()).into_owned()
    }

    /// Waits for a complete log line that contains `text`, and returns the word after `text`.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> String {
        match self.try_wait_for_log(text) {
            Ok(word) => word,
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`Process::wait_for_log`], but returns an error instead of panicking.
    ///
    /// # Errors
    ///
    /// If the process exits or [`WAIT_TIMEOUT`] passes before it logs `text`.
    pub fn try_wait_for_log(&mut self, text: &str) -> io::Result<String> {
        let result = try_wait_for(|| {
            // The status is read first, so that a line logged just before the exit is found.
            let exit_status = self.poll_exit_status();
            if let Some(word) = self.find_log_words_after(text).into_iter().next() {
                return Some(Ok(word));
            }
            exit_status.map(|status| Err(format!("the process exited ({status})")))
        });
        result
            .unwrap_or_else(|| Err(format!("timed out after {WAIT_TIMEOUT:?}")))
            .map_err(|cause| io::Error::other(format!("`{text}` is not in the log: {cause}")))
    }

    /// Returns the word after `text` in each complete log line that contains `text`.
    pub fn find_log_words_after(&self, text: &str) -> Vec<String> {
        self.read_log()
            .split_inclusive('\n')
            .filter_map(|line| line.split_once(text)?.1.split_once([' ', '\n']))
            .map(|(word, _)| word.to_owned())
            .collect()
    }

    /// Waits until the process exits.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.poll_exit_status())
    }

    /// Sends SIGTERM and waits until the process exits.
    pub fn terminate(&mut self) -> ExitStatus {
        self.send_signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// Sends SIGKILL and waits until the process exits.
    pub fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        self.wait_for_exit();
    }

    /// Sends SIGSTOP and waits until every thread has stopped.
    pub fn suspend(&mut self) {
        self.send_signal(Signal::STOP);
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    /// Sends SIGCONT.
    pub fn resume(&mut self) {
        self.send_signal(Signal::CONT);
    }

    /// Sends `signal`. The process must not have exited.
    pub fn send_signal(&mut self, signal: Signal) {
        // The ID of a reaped process may already belong to another process.
        assert_eq!(
            self.poll_exit_status(),
            None,
            "cannot send {signal:?} to a process that has exited"
        );
        kill_process(self.pid(), signal).unwrap();
    }

    /// Returns the exit status, or `None` while the process runs.
    pub fn poll_exit_status(&self) -> Option<ExitStatus> {
        // A separate statement, which releases the lock before `unwrap` can panic.
        let result = self.lock_child().try_wait();
        result.unwrap()
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.lock_child())
    }

    /// Nothing may panic while the guard is held, because the panic hook takes the same lock.
    fn lock_child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.lock_child().kill();
        let _ = self.lock_child().wait();
        if thread::panicking() {
            eprintln!("--- log of process {}\n{}", self.id(), self.read_log());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spawn_shell(script: &str) -> Process {
        Process::spawn(Command::new("sh").args(["-c", script]))
    }

    #[test]
    fn line_logged_just_before_exit_is_found() {
        let mut process = spawn_shell("echo listening port=7 tcp");
        process.wait_for_exit();
        assert_eq!(process.try_wait_for_log("port=").unwrap(), "7");
    }

    #[test]
    fn exit_before_the_expected_line_is_an_error() {
        let error = spawn_shell("exit 3").try_wait_for_log("ready").unwrap_err();
        assert!(error.to_string().contains("exit status: 3"), "{error}");
    }
}
