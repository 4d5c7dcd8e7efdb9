//! Checks that a process cannot write its secrets to a core dump.

use std::fs;

use rustix::process::{Resource, getrlimit};

/// Asserts that the soft and hard `RLIMIT_CORE` of process `pid` are both 1.
///
/// A limit of 1 is the only one that also disables dumps to a pipe handler. A limit of 0 is
/// accepted if the process inherited a hard limit of 0, which it cannot raise.
#[track_caller]
pub fn assert_core_dumps_disabled(pid: u32) {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
    let (_, core_row) = limits.split_once("Max core file size").unwrap();
    let core_limits: Vec<_> = core_row.split_whitespace().take(2).collect();

    let inherited_zero = getrlimit(Resource::Core).maximum == Some(0) && core_limits == ["0", "0"];
    assert!(core_limits == ["1", "1"] || inherited_zero, "{limits}");
}
