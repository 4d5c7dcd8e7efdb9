//! Group `system-calls`: the same echo server on r-sys and on quinn-udp. r-sys's `unsafe` code is
//! justified only while it is the faster.

use super::group::Group;
use super::throughput::{Comparison, Participant, build_throughput_table, create_benchmarks};
use crate::benchmark::Schedule;
use crate::load::closed_loop::Concurrency;
use crate::servers::Subject;
use crate::servers::echo::UdpLibrary;

pub const GROUP: Group = Group {
    name: "system-calls",
    installers: &[],
    list_benchmarks: || create_benchmarks(COMPARISONS, |_| Schedule::SHORT),
    format_tables: |results| build_throughput_table(results, COMPARISONS).to_string(),
};

const PARTICIPANTS: &[Participant] = &[
    Participant::new("r-sys", "r-sys", Subject::Echo(UdpLibrary::RSys)),
    Participant::new(
        "quinn-udp",
        "quinn-udp",
        Subject::Echo(UdpLibrary::QuinnUdp),
    )
    .with_target_speedup(1.0),
];

const COMPARISONS: &[Comparison] = &[
    Comparison {
        name: "system-calls/bursts",
        title: "50 sockets in bursts",
        concurrency: Concurrency::BURSTS,
        participants: PARTICIPANTS,
    },
    Comparison {
        name: "system-calls/batched",
        title: "Batches of 64",
        concurrency: Concurrency::BATCHED,
        participants: PARTICIPANTS,
    },
];
