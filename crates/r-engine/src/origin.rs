//! Whether a message came from a client, from a peer or from the operation log.

use r_wire::Quotas;

use crate::time::LocalTime;

/// The sender of a message, which determines its effective time and whether quotas apply.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// A client sent the message to this node, so `quotas` apply.
    Client { quotas: &'a Quotas },
    /// A peer has already applied the message, so no quota applies.
    Peer { applied_at: LocalTime },
    /// An earlier process of this node applied a client's message. No quota applies, and messages
    /// come in their original order.
    Replay { applied_at: LocalTime },
}

impl Origin<'_> {
    /// Returns the time at which the message takes effect.
    pub fn effective_time(self, now: LocalTime) -> LocalTime {
        match self {
            Self::Client { .. } => now,
            Self::Peer { applied_at } | Self::Replay { applied_at } => applied_at,
        }
    }
}
