//! Distinguishes load shedding from packet loss and outages, by the pattern of timeouts.
//!
//! An outage times out consecutive requests, whereas an overloaded fleet drops requests that are
//! selected by a hash. So the detector counts *timeout bursts*: maximal sequences of consecutive
//! requests that timed out. An outage of any length is one burst. Under shedding, the number of
//! bursts divided by the number of decided requests estimates the share that is dropped.

/// The fleet is overloaded if there is more than one timeout burst in this many decided requests.
/// With 5% packet loss in each direction, even a single server causes only one burst in 105.
const DECISIONS_PER_TIMEOUT_BURST: u64 = 8;

/// The number of timeout bursts that a sample needs to show overload. At one burst in 105 requests,
/// 8 bursts in 64 requests have a probability of about 2e-7.
const MIN_TIMEOUT_BURST_COUNT: u64 = 8;

/// Counts the results of requests in samples.
#[derive(Default)]
pub(super) struct OverloadDetector {
    decided_count: u64,
    timeout_burst_count: u64,
    /// The sequence number that would extend the latest timeout burst.
    next_sequence_in_burst: u64,
    was_last_sample_overloaded: bool,
}

impl OverloadDetector {
    pub fn record_decision(&mut self) {
        self.decided_count += 1;
    }

    /// Records a timeout. Requests time out in the order of their `sequence_number`.
    pub fn record_timeout(&mut self, sequence_number: u64) {
        self.timeout_burst_count += u64::from(sequence_number != self.next_sequence_in_burst);
        self.next_sequence_in_burst = sequence_number + 1;
    }

    /// Ends the current sample, unless it is too small to evaluate. Returns whether both it and the
    /// previous sample show overload, so that a single burst of loss does not count.
    pub fn evaluate_sample(&mut self) -> bool {
        let is_overloaded =
            self.timeout_burst_count * DECISIONS_PER_TIMEOUT_BURST > self.decided_count;
        let is_too_small = if is_overloaded {
            self.timeout_burst_count < MIN_TIMEOUT_BURST_COUNT
        } else {
            self.decided_count < DECISIONS_PER_TIMEOUT_BURST
        };
        if is_too_small {
            return false;
        }

        self.decided_count = 0;
        self.timeout_burst_count = 0;
        std::mem::replace(&mut self.was_last_sample_overloaded, is_overloaded) && is_overloaded
    }
}
