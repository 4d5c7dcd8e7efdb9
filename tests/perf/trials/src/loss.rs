//! `r-trials loss`: drops packets on every link between three nodes and two clients, while the
//! clients saturate a bucket.

use std::thread::sleep;
use std::time::Instant;

use r_harness::{ClientLoad, Network, Outcome, count_calls, generate_key};

use crate::checks::{
    Check, MAX_PEAK_RATIO, Report, check_few_failed, check_granted_ratio, check_packets_dropped,
};
use crate::contention::{LIMIT, MIN_GRANTED_RATIO, WINDOW, start_saturating_loads};
use crate::statistics::{PeakWindow, ratio};

const LOSS_PERCENT: u8 = 5;
const WINDOW_COUNT: u32 = 20;
/// The bound on [`Measurements::total_ratio`].
const MAX_TOTAL_RATIO: f64 = 1.05;

struct Measurements {
    dropped_packet_count: u64,
    call_count: u32,
    failed_count: u32,
    /// All grants, as a multiple of the limit for [`WINDOW_COUNT`] windows.
    total_ratio: f64,
    /// The grants of the peak window, as a multiple of the limit.
    peak_ratio: f64,
}

pub fn run(report: &mut Report) {
    report.record_all(evaluate(&measure()));
}

fn measure() -> Measurements {
    let network = Network::start(&generate_key(), 3, 2);
    network.inject_packet_loss(LOSS_PERCENT);

    let end = Instant::now() + WINDOW_COUNT * WINDOW;
    let loads = start_saturating_loads(&network);
    sleep(WINDOW_COUNT * WINDOW);
    let mut calls = loads.map(ClientLoad::finish).concat();
    calls.retain(|call| call.started_at < end);
    calls.sort_by_key(|call| call.started_at);

    Measurements {
        dropped_packet_count: network.heal(),
        call_count: calls.len() as u32,
        failed_count: count_calls(&calls, Outcome::Failed),
        total_ratio: ratio(count_calls(&calls, Outcome::Granted), WINDOW_COUNT * LIMIT),
        peak_ratio: PeakWindow::from_calls(&calls, WINDOW).ratio_to(LIMIT),
    }
}

fn evaluate(measurements: &Measurements) -> [Check; 4] {
    [
        check_packets_dropped(measurements.dropped_packet_count),
        check_few_failed(measurements.failed_count, measurements.call_count),
        check_granted_ratio(
            &format!("on average, {WINDOW_COUNT} windows"),
            measurements.total_ratio,
            MIN_GRANTED_RATIO..=MAX_TOTAL_RATIO,
        ),
        check_granted_ratio(
            "the peak window",
            measurements.peak_ratio,
            MIN_GRANTED_RATIO..=MAX_PEAK_RATIO,
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{assert_all_passed, assert_only_failure};

    fn evaluate_with(modify: impl FnOnce(&mut Measurements)) -> [Check; 4] {
        let mut measurements = Measurements {
            dropped_packet_count: 16_000,
            call_count: 54_000,
            failed_count: 0,
            total_ratio: 1.002,
            peak_ratio: 1.014,
        };
        modify(&mut measurements);
        evaluate(&measurements)
    }

    #[test]
    fn typical_measurements_pass() {
        assert_all_passed(&evaluate_with(|_| ()));
    }

    #[test]
    fn network_without_loss_fails() {
        let checks = evaluate_with(|measurements| measurements.dropped_packet_count = 0);
        assert_only_failure(&checks, "dropped 0 packets");
    }

    #[test]
    fn more_than_one_call_in_a_thousand_without_a_decision_fails() {
        assert_all_passed(&evaluate_with(|measurements| {
            measurements.failed_count = 54
        }));
        let checks = evaluate_with(|measurements| measurements.failed_count = 55);
        assert_only_failure(&checks, "no decision");
    }

    #[test]
    fn total_grants_out_of_bounds_fail() {
        for total_ratio in [0.94, 1.051] {
            let checks = evaluate_with(|measurements| measurements.total_ratio = total_ratio);
            assert_only_failure(&checks, "20 windows");
        }
    }

    #[test]
    fn peak_window_above_the_bound_fails() {
        let checks = evaluate_with(|measurements| measurements.peak_ratio = 1.26);
        assert_only_failure(&checks, "the peak window");
    }
}
