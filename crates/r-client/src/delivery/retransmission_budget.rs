//! The token bucket that limits the retransmissions to one server.

use super::policy::Policy;

/// The number of first transmissions that add one retransmission to the balance. That is twice
/// what 5% packet loss in each direction needs.
const REQUESTS_PER_RETRANSMISSION: u64 = 5;

/// A full budget allows every replay in an outage of this many horizons, about 1 s by default.
/// The replays at the end of an outage are the ones that succeed.
const RESERVE_HORIZONS: u64 = 16;

/// A budget for replays and completion retransmissions. Each server has its own, so that those to
/// a dead server do not use up those to the others.
#[derive(Clone, Copy)]
pub(super) struct RetransmissionBudget {
    /// In first transmissions, like `capacity`.
    balance: u64,
    capacity: u64,
}

impl RetransmissionBudget {
    /// Creates a full budget.
    pub fn new(policy: &Policy) -> Self {
        let capacity = (policy.max_on_wire as u64)
            .saturating_mul(policy.replays.max(1).into())
            .saturating_mul(RESERVE_HORIZONS * REQUESTS_PER_RETRANSMISSION);
        Self {
            balance: capacity,
            capacity,
        }
    }

    /// Adds `request_count` first transmissions to the balance.
    pub fn deposit_requests(&mut self, request_count: u64) {
        self.balance = self
            .balance
            .saturating_add(request_count)
            .min(self.capacity);
    }

    pub fn deposit_retransmissions(&mut self, retransmission_count: u64) {
        self.deposit_requests(retransmission_count.saturating_mul(REQUESTS_PER_RETRANSMISSION));
    }

    /// Consumes one retransmission from the balance. Returns false if the balance is too low.
    pub fn try_withdraw(&mut self) -> bool {
        let has_balance = self.balance >= REQUESTS_PER_RETRANSMISSION;
        if has_balance {
            self.balance -= REQUESTS_PER_RETRANSMISSION;
        }
        has_balance
    }

    /// Whether less than half of the capacity is left.
    pub fn is_low(&self) -> bool {
        self.balance < self.capacity / 2
    }

    pub fn discard_balance(&mut self) {
        self.balance = 0;
    }
}
