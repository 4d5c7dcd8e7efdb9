//! A simulated TCP connection from a node to a peer.

use std::collections::VecDeque;

use r_fleet::{Link, PeerResponse};

/// A [`Link`] and the state of its current connection. The connection can be delayed, blocked or
/// reset, but never skips or reorders a message.
pub struct PeerConnection {
    pub link: Link,
    /// Increases at each failure, so that events for an earlier connection can be ignored.
    pub id: u64,
    /// The incarnation that accepted the connection, or `None` while disconnected.
    pub peer_incarnation: Option<u64>,
    /// When the wait for the next response times out.
    pub deadline_us: Option<u64>,
    pub responses_in_flight: VecDeque<PeerResponse>,
    /// The arrival time of the newest response. A later response cannot arrive before it.
    pub last_arrival_us: u64,
}

impl PeerConnection {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            id: 0,
            peer_incarnation: None,
            deadline_us: None,
            responses_in_flight: VecDeque::new(),
            last_arrival_us: 0,
        }
    }

    /// Closes the connection, and discards the responses in flight.
    pub fn close(&mut self) {
        self.id += 1;
        self.peer_incarnation = None;
        self.deadline_us = None;
        self.responses_in_flight.clear();
        self.last_arrival_us = 0;
    }
}
