//! Conversion of a system call's return value to a `Result`.

use std::io;

/// Returns `return_value` if it is non-negative, and otherwise the error in `errno`.
pub fn check_errno(return_value: libc::c_int) -> io::Result<usize> {
    usize::try_from(return_value).map_err(|_| io::Error::last_os_error())
}
