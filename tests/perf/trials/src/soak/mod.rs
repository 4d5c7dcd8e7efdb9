//! `r-trials soak`: three nodes under a mixed load, with one fault after another.

mod clients;
mod faults;
mod leaks;

use std::process;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::checks::Report;
use crate::fleet::start_fleet;
use clients::Clients;
use faults::{Fault, LONG_LIVED_NODE_INDEX};
use leaks::LeakMonitor;

/// The time from the end of one fault to the start of the next.
const FAULT_INTERVAL: Duration = Duration::from_secs(2);

/// Parses the test's duration. It must be long enough for every kind of fault to occur, and short
/// enough that no grant expires from a daily bucket.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if (Duration::from_mins(1)..=Duration::from_hours(12)).contains(&duration) {
        Ok(duration)
    } else {
        Err("the duration must be from 1m to 12h".into())
    }
}

pub fn run(duration: Duration, report: &mut Report) {
    let mut fleet = start_fleet(3);
    let mut clients = Clients::start(&fleet, 2 * duration);
    sleep(FAULT_INTERVAL);
    let mut monitors = [
        LeakMonitor::new(
            "the node that is never restarted",
            fleet.nodes[LONG_LIVED_NODE_INDEX].id(),
        ),
        LeakMonitor::new("the clients' process", process::id()),
    ];

    let started_at = Instant::now();
    let mut fault_count = 0;
    while started_at.elapsed() < duration {
        let fault = Fault::SEQUENCE[fault_count % Fault::SEQUENCE.len()];
        let description = fault.inject(&mut fleet, &mut clients);
        fault_count += 1;
        sleep(FAULT_INTERVAL);

        clients.collect_calls();
        let [node_kib, clients_kib] = monitors.each_mut().map(LeakMonitor::sample_resident_kib);
        println!(
            "{:>5} s  {description:<28} {}; {node_kib} KiB, {clients_kib} KiB",
            started_at.elapsed().as_secs(),
            clients.format_progress(),
        );
    }

    let elapsed_seconds = started_at.elapsed().as_secs();
    println!("{fault_count} faults in {elapsed_seconds} s");
    for monitor in &monitors {
        report.record(monitor.check_memory());
        report.record(monitor.check_descriptors());
    }
    clients.stop_and_check(&fleet, report);
}
