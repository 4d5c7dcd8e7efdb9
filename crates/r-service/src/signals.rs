//! The Unix signals that stop and reload a program.
//!
//! Each function installs its handlers when it is called, so a signal that arrives before the
//! first poll is queued and does not kill the process.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Returns a future that completes on SIGTERM or SIGINT.
pub fn listen_for_termination() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Returns the stream of SIGHUP signals.
pub fn listen_for_reload() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}
