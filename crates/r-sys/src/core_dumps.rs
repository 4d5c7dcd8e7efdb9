//! Disabling core dumps, which would contain secrets.

/// Lowers this process's `RLIMIT_CORE` so that a crash writes no core dump.
///
/// The limit is 1 byte on Linux and 0 elsewhere. Linux ignores a limit of 0 when `core_pattern` is
/// a pipe, but treats exactly 1 as "no piped dump" (`fs/coredump.c`), and 1 byte is also too small
/// for a dump to a file. `PR_SET_DUMPABLE` is not used because it would also stop the same user
/// from attaching a debugger or profiler.
pub fn forbid_core_dumps() {
    let limit_bytes = if cfg!(target_os = "linux") { 1 } else { 0 };
    let limit = libc::rlimit {
        rlim_cur: limit_bytes,
        rlim_max: limit_bytes,
    };
    // SAFETY: `limit` is valid for reads. The call fails only if the hard limit is already 0, and
    // then that limit remains in effect.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &limit) };
}
