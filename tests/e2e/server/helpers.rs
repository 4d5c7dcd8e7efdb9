//! Reloads a running node and reports the result.

use std::fs;

use r_harness::{Node, wait_for};
use rustix::process::Signal;

use crate::support::log_messages::{RELOAD_FAILED, RELOADED};

/// Sends SIGHUP, waits until the node logs the result, and returns whether the reload succeeded.
#[track_caller]
pub fn reload_node(node: &mut Node) -> bool {
    let log_offset = node.read_log().len();
    node.send_signal(Signal::HUP);

    wait_for("the result of the reload", || {
        let new_log = &node.read_log()[log_offset..];
        if new_log.contains(RELOADED) {
            Some(true)
        } else {
            new_log.contains(RELOAD_FAILED).then_some(false)
        }
    })
}

/// Overwrites one of the node's files, then calls [`reload_node`].
#[track_caller]
pub fn write_and_reload(node: &mut Node, file_name: &str, contents: &str) -> bool {
    fs::write(node.path(file_name), contents).unwrap();
    reload_node(node)
}
