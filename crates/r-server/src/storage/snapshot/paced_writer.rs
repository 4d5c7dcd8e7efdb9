//! Writes a large file in small steps, so that a UDP worker on the same core never waits long.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use crate::runtime::YieldBudget;

/// The maximum size of one `write` system call, which then takes about 0.1 ms.
const MAX_WRITE_BYTES: usize = 128 << 10;
/// Writeback to disk is started after every this many bytes.
const WRITEBACK_INTERVAL_BYTES: usize = 1 << 20;
/// The total delay that yielding may add to one file.
const YIELD_BUDGET: Duration = Duration::from_millis(500);

/// A writer that yields the CPU between system calls.
pub struct PacedWriter<'a> {
    file: &'a File,
    yield_budget: YieldBudget,
    bytes_since_writeback: usize,
}

impl<'a> PacedWriter<'a> {
    /// Returns a paced writer for `file`, behind a buffer of `MAX_WRITE_BYTES`.
    pub fn new_buffered(file: &'a File) -> BufWriter<Self> {
        let writer = Self {
            file,
            yield_budget: YieldBudget::new(YIELD_BUDGET),
            bytes_since_writeback: 0,
        };
        BufWriter::with_capacity(MAX_WRITE_BYTES, writer)
    }

    /// Starts to write dirty pages to disk, and evicts clean ones from the page cache. If this work
    /// were left to the final `fsync` and `rename`, each would occupy the core for milliseconds.
    fn start_writeback(&mut self) {
        self.bytes_since_writeback = 0;
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(self.file, 0, None, rustix::fs::Advice::DontNeed);
    }
}

impl Write for PacedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.yield_budget.yield_if_due();
        if self.bytes_since_writeback >= WRITEBACK_INTERVAL_BYTES {
            self.start_writeback();
            self.yield_budget.yield_if_due();
        }

        let length = bytes.len().min(MAX_WRITE_BYTES);
        let written_bytes = self.file.write(&bytes[..length])?;
        self.bytes_since_writeback += written_bytes;
        Ok(written_bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_large_writes_are_complete_across_writebacks() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let expected: Vec<u8> = (0..3 * WRITEBACK_INTERVAL_BYTES)
            .map(|offset| (offset % 251) as u8)
            .collect();

        let mut writer = PacedWriter::new_buffered(file.as_file());
        for chunk in expected.chunks(3 * MAX_WRITE_BYTES + 8) {
            let (header, payload) = chunk.split_at(8);
            writer.write_all(header).unwrap();
            writer.write_all(payload).unwrap();
        }
        writer.flush().unwrap();

        // `assert_eq!` would print megabytes on failure.
        assert!(std::fs::read(file.path()).unwrap() == expected);
    }
}
