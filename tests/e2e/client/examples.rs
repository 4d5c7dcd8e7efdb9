//! Runs each example of r-client as a process, and checks its output.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use r_harness::{Fleet, generate_key};

use crate::support::fleet::create_client_command;

fn spawn_example(fleet: &Fleet, args: &[&str]) -> Child {
    create_client_command(fleet, "client-example")
        .args(args)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Waits for a successful exit and returns stdout. This needs no timeout, because every call that
/// an example makes has its own.
fn wait_for_output(example: Child) -> String {
    let output = example.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn run_example(fleet: &Fleet, args: &[&str]) -> String {
    wait_for_output(spawn_example(fleet, args))
}

/// Returns the words of `output` that are integers.
fn extract_numbers(output: &str) -> Vec<u32> {
    output.split_whitespace().flat_map(str::parse).collect()
}

#[test]
fn wait_time_example_reports_time_until_window_ends() {
    let fleet = Fleet::start(&generate_key());
    let started_at = Instant::now();

    let output = run_example(&fleet, &["wait_time"]);

    assert!(
        output.starts_with("granted, 1 left\ngranted, 0 left\nrefused, wait "),
        "{output}"
    );
    let retry_after = Duration::from_millis(extract_numbers(&output)[2].into());
    let window = Duration::from_mins(1);
    assert!(retry_after <= window, "{output}");
    assert!(retry_after + started_at.elapsed() >= window, "{output}");
}

#[test]
fn login_attempts_example_resets_only_one_user() {
    let output = run_example(&Fleet::start(&generate_key()), &["login_attempts"]);

    let expected = [
        "alice: granted, 2 left",
        "alice: granted, 1 left",
        "alice: granted, 0 left",
        "alice: refused, 0 left",
        "bob: granted, 2 left",
        "reset freed 3",
        "alice: granted, 2 left",
    ];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn token_budget_example_refunds_unused_tokens() {
    let output = run_example(&Fleet::start(&generate_key()), &["token_budget"]);

    assert_eq!(output, "reserved, 96000 left\nsettled, 99100 left\n");
}

#[test]
fn layered_limits_example_isolates_keys_and_shares_account_limit() {
    let fleet = Fleet::start(&generate_key());
    for key_name in ["first", "second"] {
        let output = run_example(&fleet, &["layered_limits", key_name]);
        assert_eq!(
            output,
            format!("40 granted, then refused by key:{key_name}\n")
        );
    }

    // Four concurrent processes compete for the account's last 20 tokens.
    let outputs = ["a", "b", "c", "d"]
        .map(|key_name| spawn_example(&fleet, &["layered_limits", key_name]))
        .map(wait_for_output);

    let mut granted_count = 0;
    for output in &outputs {
        assert!(output.ends_with("account:acme\n"), "{output}");
        granted_count += extract_numbers(output)[0];
    }
    assert_eq!(granted_count, 20);
}

#[test]
fn outage_choices_example_applies_each_fallback_when_fleet_is_suspended() {
    let mut fleet = Fleet::start(&generate_key());
    let output = run_example(&fleet, &["outage_choices"]);
    assert_eq!(extract_numbers(&output), [3, 0, 3, 0, 3, 0]);

    fleet.nodes.iter_mut().for_each(|node| node.suspend());
    let output = run_example(&fleet, &["outage_choices"]);

    let expected = [
        "Allow: 5 granted, 5 decided without the fleet",
        "Refuse: 0 granted, 5 decided without the fleet",
        "DecideLocally: 3 granted, 5 decided without the fleet",
    ];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
}

/// Splits 10,000 jobs between `process_count` processes that share a limit of 1,000 per second.
fn assert_batch_is_paced(process_count: u32) {
    const JOB_COUNT: u32 = 10_000;
    let fleet = Fleet::start(&generate_key());
    let jobs_per_process = (JOB_COUNT / process_count).to_string();

    let started_at = Instant::now();
    let examples: Vec<_> = (0..process_count)
        .map(|_| spawn_example(&fleet, &["paced_batch", &jobs_per_process]))
        .collect();
    let mut grant_count = 0;
    let mut request_count = 0;
    for example in examples {
        let numbers = extract_numbers(&wait_for_output(example));
        grant_count += numbers[0];
        request_count += numbers[1];
    }
    let elapsed = started_at.elapsed();

    println!(
        "{process_count} processes: {grant_count} grants, {request_count} requests, {elapsed:.2?}"
    );
    assert_eq!(grant_count, JOB_COUNT);
    assert!(request_count <= 2 * grant_count);
    // The first 1,000 jobs are granted immediately.
    assert!(elapsed >= Duration::from_secs(9));
}

#[test]
fn paced_batch_example_paces_one_process() {
    assert_batch_is_paced(1);
}

#[test]
fn paced_batch_example_paces_four_processes() {
    assert_batch_is_paced(4);
}
