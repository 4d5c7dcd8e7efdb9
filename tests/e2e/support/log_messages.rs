//! Fragments of `r-server` log messages that several tests match.
//!
//! A test that asserts the absence of a message would still pass if the message were reworded.
//! It therefore shares its constant with a test that asserts the message's presence.

/// Logged with the server ID each time the node starts or resumes serving.
pub const SERVING: &str = "serving server_id=";

/// Logged with each bound UDP address.
pub const LISTENING: &str = "listening address=";

/// Logged when a serving node becomes not ready, such as after a stall.
pub const NOT_SERVING: &str = "not serving until synchronized with peers";

/// Logged when a handshake with a peer is rejected, for any reason.
pub const PEER_REJECTED: &str = "peer is incompatible";

/// The reason in a [`PEER_REJECTED`] message when the nodes have no fleet secret in common.
pub const SECRET_MISMATCH: &str = "does not share a fleet secret";

/// Logged, at most once a minute, when authentic datagrams are dropped for their timestamps.
pub const STALE_TIMESTAMPS: &str = "dropped authentic datagrams";

/// Logged after a successful reload.
pub const RELOADED: &str = "reloaded";

/// Logged after a failed reload.
pub const RELOAD_FAILED: &str = "cannot reload";
