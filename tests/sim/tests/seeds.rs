//! Runs a small set of seeds, and verifies that each invariant check can fail.

use r_sim::{Invariant, PlantedBug, Scenario, run_scenario};

/// Seeds with races that none of the first 32 seeds has.
const REGRESSION_SEEDS: [u64; 9] = [3047, 3762, 7339, 7495, 15022, 15535, 46650, 96754, 98905];

/// Seeds that have found a bug with native clients.
const NATIVE_REGRESSION_SEEDS: [u64; 5] = [122, 460, 1247, 3742, 4826];

#[test]
fn selected_seeds_violate_no_invariant() {
    let mut repaired_operations = 0;
    for seed in (0..32).chain(REGRESSION_SEEDS) {
        match run_scenario(&Scenario::from_seed(seed)) {
            Ok(stats) => repaired_operations += stats.repaired_operations,
            Err(violation) => {
                panic!("{violation}\nreproduce with: cargo run -p r-sim -- --seed {seed} --trace")
            }
        }
    }
    assert!(repaired_operations > 0, "no seed required a repair");
}

#[test]
fn counts_past_the_log_bound_are_at_least_the_sum_and_within_the_allowed_excess() {
    for seed in 0..16 {
        if let Err(violation) = run_scenario(&Scenario::for_full_log(seed)) {
            panic!("{violation}\nreproduce with: cargo run -p r-sim -- --full-log --seed {seed}");
        }
    }
}

#[test]
fn native_seeds_violate_no_invariant() {
    let mut packed_call_count = 0;
    for seed in (32..64).chain(NATIVE_REGRESSION_SEEDS) {
        match run_scenario(&Scenario::from_seed(seed).with_native_clients()) {
            Ok(stats) => packed_call_count += stats.packed_call_count,
            Err(violation) => panic!(
                "{violation}\nreproduce with: cargo run -p r-sim -- --native --seed {seed} --trace"
            ),
        }
    }
    assert!(packed_call_count > 0, "no call shared a datagram");
}

#[test]
fn each_planted_bug_of_a_native_client_violates_its_invariant() {
    for (bug, invariant) in [
        (PlantedBug::ShareDatagramId, Invariant::NothingExtra),
        (PlantedBug::CapSettles, Invariant::NothingLost),
        (PlantedBug::OmitRecordIds, Invariant::NothingExtra),
        (PlantedBug::DoubleCredits, Invariant::NothingLost),
        (PlantedBug::OmitPeriodGrace, Invariant::NothingLost),
        (PlantedBug::ShortenRenewals, Invariant::NothingLost),
        (PlantedBug::RestartLockouts, Invariant::NothingLost),
        (PlantedBug::TruncateAmounts, Invariant::NothingLost),
        (PlantedBug::DoubleLimits, Invariant::ValidDecision),
    ] {
        // Healthy seeds are the shortest, and violate nothing without a bug.
        let is_detected = (0..512).step_by(8).any(|seed| {
            let mut scenario = Scenario::from_seed(seed).with_native_clients();
            scenario.planted_bug = Some(bug);
            run_scenario(&scenario).is_err_and(|violation| violation.invariant == invariant)
        });
        assert!(is_detected, "{bug:?} never violated {invariant:?}");
    }
}

#[test]
fn same_seed_reproduces_the_run_and_the_violation() {
    let mut scenario = Scenario::from_seed(1);
    assert_eq!(run_scenario(&scenario), run_scenario(&scenario));

    scenario.planted_bug = Some(PlantedBug::ChargeDuplicates);
    let violation = run_scenario(&scenario).unwrap_err();
    assert_eq!(run_scenario(&scenario), Err(violation));
}

#[test]
fn each_planted_bug_violates_its_invariant() {
    for (bug, invariant) in [
        (PlantedBug::IgnoreReadiness, Invariant::CaughtUp),
        (PlantedBug::IgnoreSnapshot, Invariant::NothingLost),
        (PlantedBug::DeleteNeededBlocks, Invariant::NothingExtra),
        (PlantedBug::SkipRepairs, Invariant::Agreement),
        (PlantedBug::ChargeDuplicates, Invariant::NothingExtra),
        (PlantedBug::DropRequests, Invariant::HealthyIsExact),
        (PlantedBug::DelayTimers, Invariant::Horizon),
        (PlantedBug::SkipRestart, Invariant::Recovery),
    ] {
        let is_detected = (0..512).any(|seed| {
            let mut scenario = Scenario::from_seed(seed);
            scenario.planted_bug = Some(bug);
            run_scenario(&scenario).is_err_and(|violation| violation.invariant == invariant)
        });
        assert!(is_detected, "{bug:?} never violated {invariant:?}");
    }
}

#[test]
fn overload_seeds_violate_no_invariant() {
    for seed in 0..4 {
        let (scenario, flags) = match seed % 2 {
            0 => (Scenario::for_overload(seed), "--overload"),
            _ => (
                Scenario::for_overload(seed).with_native_clients(),
                "--overload --native",
            ),
        };
        if let Err(violation) = run_scenario(&scenario) {
            panic!("{violation}\nreproduce with: cargo run -p r-sim -- {flags} --seed {seed}");
        }
    }
}

#[test]
fn goodput_does_not_recover_if_nodes_ignore_the_queue_delay() {
    let is_detected = (0..4).any(|seed| {
        let mut scenario = Scenario::for_overload(seed);
        scenario.planted_bug = Some(PlantedBug::IgnoreQueueDelay);
        run_scenario(&scenario)
            .is_err_and(|violation| violation.invariant == Invariant::GoodputRecovers)
    });
    assert!(is_detected);
}
