//! Service notifications for systemd, as sd_notify(3) describes them.

use std::ffi::OsStr;
use std::io;
#[cfg(target_os = "linux")]
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Once;

pub use sd_notify::{NotifyState, watchdog_enabled};

/// Sends `states` to `NOTIFY_SOCKET` in one message, if that variable is set. Only the first
/// failure is logged.
pub fn notify_systemd(states: &[NotifyState<'_>]) {
    static WARNING: Once = Once::new();

    if let Some(socket_name) = std::env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send_states(&socket_name, states)
    {
        WARNING.call_once(|| tracing::warn!(%error, "cannot notify systemd"));
    }
}

/// Replaces `sd_notify::notify`, which treats the name of an abstract socket (`@NAME`) as a path.
fn send_states(socket_name: &OsStr, states: &[NotifyState<'_>]) -> io::Result<()> {
    let address = match socket_name.as_encoded_bytes() {
        #[cfg(target_os = "linux")]
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(socket_name)?,
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)?;
    Ok(())
}
