//! A named pipe that is full, as the stderr of a program whose log reader has stopped.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;

use r_harness::wait_until;
use rustix::fs::{CWD, Mode, OFlags};
use tempfile::TempDir;

/// A FIFO to which every write blocks, until [`FullPipe::read_until`] drains it.
pub struct FullPipe {
    file: File,
    path: PathBuf,
    _directory: TempDir,
}

impl FullPipe {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("stderr");
        rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(&path, flags, Mode::empty()).unwrap());

        let error = file.write_all(&vec![b'\n'; 2 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        Self {
            file,
            path,
            _directory: directory,
        }
    }

    /// Returns a launcher that runs a program with this pipe as its stderr, in blocking mode.
    pub fn create_launcher(&self) -> [String; 4] {
        let script = format!("exec \"$@\" 2>'{}'", self.path.display());
        ["/bin/sh", "-c", &script, "sh"].map(String::from)
    }

    /// Drains the pipe until it has produced `expected_text`, and returns all that was read.
    #[track_caller]
    pub fn read_until(&mut self, expected_text: &str) -> String {
        let mut bytes = Vec::new();
        wait_until(expected_text, || {
            let error = self.file.read_to_end(&mut bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            String::from_utf8_lossy(&bytes).contains(expected_text)
        });
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
