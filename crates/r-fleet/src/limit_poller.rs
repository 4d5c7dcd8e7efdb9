//! Keeps the admit limits of an older peer current during a fetch from that peer.
//!
//! The limits come with each summary, but a link requests none while it fetches, and under overload
//! a fetch can take a second. The driver therefore requests summaries on a second connection.

use std::sync::Arc;

use r_engine::{Engine, LocalTime, PeerTime};
use r_wire::ServerId;

use crate::message::{PeerRequest, PeerResponse, Summary};

/// The interval between two summaries of an older peer while this node sheds. It is about one
/// control interval, in which that peer's fractions change once.
pub const LIMIT_POLL_INTERVAL_US: u64 = 25_000;

/// Requests summaries for their admit limits alone.
pub struct LimitPoller {
    pub(crate) engine: Arc<Engine>,
}

impl LimitPoller {
    /// Returns a request if this node sheds. Call it every [`LIMIT_POLL_INTERVAL_US`].
    pub fn poll_request(&self) -> Option<PeerRequest> {
        let since = PeerTime::MAX;
        self.engine
            .is_shedding()
            .then_some(PeerRequest::Summary { since })
    }

    /// Follows the limits in `response`. Any response other than a summary is ignored.
    pub fn handle_response(&self, response: &PeerResponse, now: LocalTime) {
        if let PeerResponse::Summary(summary) = response {
            follow_limits(&self.engine, summary, now);
        }
    }
}

pub(crate) fn follow_limits(engine: &Engine, summary: &Summary, now: LocalTime) {
    let limits = &summary.extension.admit_limits;
    engine.follow_admit_limits(ServerId(summary.server_id), limits, now);
}
