//! The official clients' default delivery policy, without I/O.
//!
//! 1. A request goes to every node. In round 0, the reply of the oldest node decides it at once.
//! 2. When round 0 ends, the oldest reply that has arrived decides it. Without one it is sent to
//!    every node again, and the first reply decides it.
//! 3. At the horizon it fails.
//! 4. A request that is decided is sent once more to each node that has not replied.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use r_harness::Outcome;

const ROUND_DURATION: Duration = Duration::from_millis(20);
/// Two rounds and the final listening period.
pub const HORIZON: Duration = Duration::from_millis(60);

/// Bit `i` stands for the node with index `i`. Node 0 is the oldest.
pub type NodeSet = u8;

/// What the owner of a [`Delivery`] must do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Transmit {
        call_index: u64,
        nodes: NodeSet,
    },
    Complete {
        call_index: u64,
        period: Range<Duration>,
        outcome: Outcome,
    },
}

/// The calls that started less than a horizon ago. Calls are numbered from 0.
pub struct Delivery {
    all_nodes: NodeSet,
    has_completion_delivery: bool,
    calls: VecDeque<Call>,
    /// The index of the first of `calls`.
    first_index: u64,
    /// The index of the first call that is still in round 0.
    round_zero_index: u64,
    /// The number of `calls` to which some node has not replied.
    outstanding_count: u64,
    /// The actions that are due, in order. The owner drains it.
    pub actions: Vec<Action>,
}

struct Call {
    started_at: Duration,
    replied_nodes: NodeSet,
    /// The outcome in the reply of the oldest of `replied_nodes`.
    outcome: Outcome,
    is_complete: bool,
}

impl Delivery {
    pub fn new(node_count: usize, has_completion_delivery: bool) -> Self {
        Self {
            all_nodes: (1 << node_count) - 1,
            has_completion_delivery,
            calls: VecDeque::new(),
            first_index: 0,
            round_zero_index: 0,
            outstanding_count: 0,
            actions: Vec::new(),
        }
    }

    pub fn started_count(&self) -> u64 {
        self.first_index + self.calls.len() as u64
    }

    /// The number of calls within their horizon to which some node has not replied.
    pub fn outstanding_count(&self) -> u64 {
        self.outstanding_count
    }

    pub fn start_call(&mut self, now: Duration) {
        self.actions.push(Action::Transmit {
            call_index: self.started_count(),
            nodes: self.all_nodes,
        });
        self.calls.push_back(Call {
            started_at: now,
            replied_nodes: 0,
            outcome: Outcome::Failed,
            is_complete: false,
        });
        self.outstanding_count += 1;
    }

    /// Handles a reply. It calls `decode_outcome` only if the reply can still decide the call.
    pub fn handle_reply(
        &mut self,
        now: Duration,
        call_index: u64,
        node_index: usize,
        decode_outcome: impl FnOnce() -> Outcome,
    ) {
        let Some(offset) = call_index.checked_sub(self.first_index) else {
            return;
        };
        let call = &mut self.calls[offset as usize];
        let node: NodeSet = 1 << node_index;
        if call.replied_nodes & node != 0 {
            return;
        }
        let has_older_reply = call.replied_nodes & (node - 1) != 0;
        call.replied_nodes |= node;
        self.outstanding_count -= u64::from(call.replied_nodes == self.all_nodes);
        if call.is_complete || has_older_reply {
            return;
        }

        call.outcome = decode_outcome();
        if node_index == 0 || call_index < self.round_zero_index {
            self.complete_call(now, call_index);
        }
    }

    /// Ends the rounds and horizons that are over at `now`.
    pub fn handle_timeouts(&mut self, now: Duration) {
        while let Some(call) = self
            .calls
            .get((self.round_zero_index - self.first_index) as usize)
            && call.started_at + ROUND_DURATION <= now
        {
            if call.replied_nodes == 0 {
                self.actions.push(Action::Transmit {
                    call_index: self.round_zero_index,
                    nodes: self.all_nodes,
                });
            } else if !call.is_complete {
                self.complete_call(now, self.round_zero_index);
            }
            self.round_zero_index += 1;
        }

        while let Some(call) = self
            .calls
            .pop_front_if(|call| call.started_at + HORIZON <= now)
        {
            if !call.is_complete {
                self.actions.push(Action::Complete {
                    call_index: self.first_index,
                    period: call.started_at..now,
                    outcome: Outcome::Failed,
                });
            }
            self.outstanding_count -= u64::from(call.replied_nodes != self.all_nodes);
            self.first_index += 1;
        }
    }

    fn complete_call(&mut self, now: Duration, call_index: u64) {
        let call = &mut self.calls[(call_index - self.first_index) as usize];
        call.is_complete = true;
        self.actions.push(Action::Complete {
            call_index,
            period: call.started_at..now,
            outcome: call.outcome,
        });

        let nodes = self.all_nodes & !call.replied_nodes;
        if self.has_completion_delivery && nodes != 0 {
            self.actions.push(Action::Transmit { call_index, nodes });
        }
    }
}

#[cfg(test)]
mod tests {
    use Outcome::{Failed, Granted, Refused};

    use super::*;

    /// Values with their times in milliseconds.
    type Events<T> = Vec<(u64, T)>;

    /// Runs one call to three nodes for 100 ms. Each reply is a time in milliseconds, a node index
    /// and an outcome. Returns each transmission and each completion with its time.
    fn run_call(replies: &[(u64, usize, Outcome)]) -> (Events<NodeSet>, Events<Outcome>) {
        let mut delivery = Delivery::new(3, true);
        let mut transmissions = Vec::new();
        let mut completions = Vec::new();
        delivery.start_call(Duration::ZERO);

        for now_ms in 0..100 {
            let now = Duration::from_millis(now_ms);
            for &(_, node_index, outcome) in replies.iter().filter(|reply| reply.0 == now_ms) {
                delivery.handle_reply(now, 0, node_index, || outcome);
            }
            delivery.handle_timeouts(now);
            for action in delivery.actions.drain(..) {
                match action {
                    Action::Transmit { nodes, .. } => transmissions.push((now_ms, nodes)),
                    Action::Complete { outcome, .. } => completions.push((now_ms, outcome)),
                }
            }
        }
        assert_eq!(delivery.outstanding_count(), 0);
        (transmissions, completions)
    }

    #[test]
    fn oldest_node_decides_at_once_in_round_zero() {
        let result = run_call(&[
            (1, 1, Granted),
            (2, 0, Refused),
            (3, 2, Granted),
            (4, 2, Granted),
        ]);
        assert_eq!(result, (vec![(0, 0b111), (2, 0b100)], vec![(2, Refused)]));
    }

    #[test]
    fn oldest_received_reply_decides_when_round_zero_ends() {
        let expected = (vec![(0, 0b111), (20, 0b001)], vec![(20, Refused)]);
        assert_eq!(run_call(&[(1, 2, Granted), (2, 1, Refused)]), expected);
        assert_eq!(run_call(&[(1, 1, Refused), (2, 2, Granted)]), expected);
    }

    #[test]
    fn first_reply_decides_after_the_replay() {
        let result = run_call(&[(55, 2, Granted), (56, 0, Refused)]);
        let transmissions = vec![(0, 0b111), (20, 0b111), (55, 0b011)];
        assert_eq!(result, (transmissions, vec![(55, Granted)]));
    }

    #[test]
    fn call_fails_at_the_horizon_after_one_replay() {
        let result = run_call(&[(61, 0, Granted)]);
        assert_eq!(result, (vec![(0, 0b111), (20, 0b111)], vec![(60, Failed)]));
    }

    #[test]
    fn no_completion_is_sent_if_every_node_replied() {
        let result = run_call(&[(1, 2, Granted), (1, 1, Granted), (1, 0, Granted)]);
        assert_eq!(result, (vec![(0, 0b111)], vec![(1, Granted)]));
    }
}
