//! Group `engine`: the engine without sockets, on one thread and on two. Requests are sealed before
//! the timed section, and replies are verified after it.

use std::hint::black_box;
use std::ops::Range;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use r_engine::{Engine, Now, Settings, TenantKey, Worker};
use r_harness::run_on_core;
use r_wire::{ApiKey, NonceSequence, ServerId};

use super::group::Group;
use crate::benchmark::{Benchmark, Sampler, Schedule};
use crate::context::BenchContext;
use crate::load::sequence::{RequestEncoder, RequestSequence};
use crate::load::workload::{Distribution, Workload};
use crate::results::Results;
use crate::sample::{Metric, Sample};
use crate::table::{Table, format_ratio};

pub const GROUP: Group = Group {
    name: "engine",
    installers: &[],
    list_benchmarks,
    format_tables,
};

const THREAD_COUNTS: [usize; 2] = [1, 2];
const BATCH_SIZE: usize = 64;
/// The number of requests that a thread handles for each second of the sample duration.
const REQUESTS_PER_SAMPLE_SECOND: f64 = 1e6;

struct Case {
    name: &'static str,
    title: &'static str,
    distribution: Distribution,
    /// With separate engines, the threads show the best speedup that the machine allows.
    shares_engine: bool,
}

const CASES: &[Case] = &[
    Case {
        name: "separate",
        title: "Uniform, with an engine for each thread",
        distribution: Distribution::Uniform,
        shares_engine: false,
    },
    Case {
        name: "uniform",
        title: "Uniform over a million buckets",
        distribution: Distribution::Uniform,
        shares_engine: true,
    },
    Case {
        name: "hot",
        title: "One hot bucket",
        distribution: Distribution::Hot,
        shares_engine: true,
    },
    Case {
        name: "new",
        title: "A new bucket each time",
        distribution: Distribution::AlwaysNew { expiring_one_in: 1 },
        shares_engine: true,
    },
];

impl Case {
    fn format_benchmark_name(&self, thread_count: usize) -> String {
        format!("engine/{}/{thread_count}", self.name)
    }
}

/// The state of a benchmark between its samples.
struct EngineBenchmark {
    /// The engine of each thread. They may all be the same one.
    engines: Vec<Arc<Engine>>,
    /// The core of each thread.
    cores: [usize; 2],
    sequence: Arc<RequestSequence>,
    /// The engines' clock, which advances only during timed sections.
    engine_time: Duration,
    next_serial: u64,
}

/// The state that the threads of one sample share.
struct SampleContext {
    sequence: Arc<RequestSequence>,
    /// The engine's clock at the start of the timed section.
    start_time: Duration,
    /// Makes the threads start their timed sections together, and verify only after all have ended.
    barrier: Barrier,
}

fn list_benchmarks() -> Vec<Benchmark> {
    let mut benchmarks = Vec::new();
    for case in CASES {
        for thread_count in THREAD_COUNTS {
            benchmarks.push(Benchmark::new(
                case.format_benchmark_name(thread_count),
                Schedule::SHORT,
                move |context| start_case(context, case, thread_count),
            ));
        }
    }
    benchmarks
}

fn start_case(
    context: &BenchContext,
    case: &Case,
    thread_count: usize,
) -> Result<Sampler<'static>> {
    let workload = Workload {
        distribution: case.distribution,
        limit: u32::MAX,
        ..Workload::REFERENCE
    };
    let keys = workload.generate_keys();
    let mut engines = vec![create_filled_engine(workload, &keys)?; thread_count];
    if !case.shares_engine {
        for engine in &mut engines[1..] {
            *engine = create_filled_engine(workload, &keys)?;
        }
    }

    let mut benchmark = EngineBenchmark {
        engines,
        cores: [context.load_core, context.server_core],
        sequence: Arc::new(RequestSequence::new(workload, &keys)),
        engine_time: Duration::ZERO,
        next_serial: 0,
    };
    Ok(Box::new(move |duration| benchmark.take_sample(duration)))
}

fn create_filled_engine(workload: Workload, keys: &[ApiKey]) -> Result<Arc<Engine>> {
    let engine = Arc::new(Engine::new(Settings {
        worker_count: 2,
        ..Settings::new(ServerId(1), 1)
    }));
    engine.set_keys(&[TenantKey::new(keys[0].clone(), None)])?;

    let (fill_workload, request_count) = workload.plan_fill();
    let fill_context = SampleContext {
        sequence: Arc::new(RequestSequence::new(fill_workload, keys)),
        start_time: Duration::ZERO,
        barrier: Barrier::new(1),
    };
    fill_context.time_requests(&engine, 0, 0..request_count)?;
    Ok(engine)
}

/// Returns a [`Now`] whose monotonic clock and wall clock both read `engine_time`.
fn create_now(engine_time: Duration) -> Now {
    Now::new(engine_time, engine_time.as_millis() as u64)
}

impl EngineBenchmark {
    /// Returns the requests of all threads divided by the time of the slowest thread.
    fn take_sample(&mut self, duration: Duration) -> Result<Sample> {
        let thread_count = self.engines.len();
        let requests_per_thread = (duration.as_secs_f64() * REQUESTS_PER_SAMPLE_SECOND) as u64;
        let sample_context = &SampleContext {
            sequence: self.sequence.clone(),
            start_time: self.engine_time,
            barrier: Barrier::new(thread_count),
        };
        for engine in &self.engines {
            engine.sweep(create_now(self.engine_time));
        }

        let longest_time = thread::scope(|scope| {
            let mut threads = Vec::new();
            for (worker_index, (engine, core)) in self.engines.iter().zip(self.cores).enumerate() {
                let serials = self.next_serial..self.next_serial + requests_per_thread;
                self.next_serial = serials.end;
                threads.push(scope.spawn(move || {
                    run_on_core(core, || {
                        sample_context.time_requests(engine, worker_index, serials)
                    })
                }));
            }

            let mut longest_time = Duration::ZERO;
            for thread in threads {
                longest_time = longest_time.max(thread.join().expect("a worker panicked")?);
            }
            anyhow::Ok(longest_time)
        })?;

        self.engine_time += longest_time;
        let request_count = requests_per_thread * thread_count as u64;
        let rate = request_count as f64 / longest_time.as_secs_f64();
        Ok(Sample::default().with(Metric::PerSecond, rate))
    }
}

impl SampleContext {
    /// Returns the time that `engine` takes to handle the requests with `serials`.
    fn time_requests(
        &self,
        engine: &Arc<Engine>,
        worker_index: usize,
        serials: Range<u64>,
    ) -> Result<Duration> {
        // The worker is on this thread's stack, as in the server. Workers in adjacent memory would
        // share cache lines.
        let mut worker = Worker::new(engine.clone(), worker_index, NonceSequence::random());
        let mut encoder = RequestEncoder::new(self.sequence.clone());
        let timestamp_ms = create_now(self.start_time).unix_ms;
        let mut requests = Vec::new();
        for serial in serials.clone() {
            requests.extend_from_slice(encoder.seal_request(serial, timestamp_ms));
        }
        let request_count = (serials.end - serials.start) as usize;
        let request_length = requests.len() / request_count;

        // A reply is never longer than its request. Cloning touches the buffer's pages now, so the
        // timed section has no page faults.
        let mut replies = black_box(requests.clone());
        replies.clear();

        self.barrier.wait();
        let started_at = Instant::now();
        for batch in requests.chunks_mut(BATCH_SIZE * request_length) {
            let datagrams = batch
                .chunks_mut(request_length)
                .map(|datagram| ((), datagram));
            let now = create_now(self.start_time + started_at.elapsed());
            worker.handle_datagrams(now, datagrams, |(), reply| replies.extend_from_slice(reply));
        }
        let elapsed = started_at.elapsed();
        self.barrier.wait();

        let reply_length = replies.len() / request_count;
        ensure!(reply_length > 0, "the engine sent no reply");
        for (reply, serial) in replies.chunks_mut(reply_length).zip(serials) {
            ensure!(
                self.sequence.verify_reply(reply)? == serial,
                "the reply to request {serial} is missing"
            );
        }
        Ok(elapsed)
    }
}

fn format_tables(results: &Results) -> String {
    let mut table = Table::new([
        "Decisions per second",
        "One thread",
        "Two threads",
        "Speedup",
    ]);
    for case in CASES {
        let [one_thread, two_threads] =
            THREAD_COUNTS.map(|count| case.format_benchmark_name(count));
        table.add_row(
            [case.title],
            [
                results.format_value(&one_thread, Metric::PerSecond),
                results.format_value(&two_threads, Metric::PerSecond),
                format_ratio(results.compute_ratio(&two_threads, &one_thread, Metric::PerSecond)),
            ],
        );
    }
    table.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::workload::Operation;

    /// Runs the load generator's encoder and verifier against a real engine.
    #[test]
    fn replies_verify_only_for_the_expected_verdict() {
        for (operation, limit, expected_ok) in [
            (Operation::Grant, 10, true),
            (Operation::Peek, 10, true),
            (Operation::Refusal, 1, true),
            (Operation::Grant, 1, false),
            (Operation::Refusal, 10, false),
        ] {
            let workload = Workload {
                live_bucket_count: 100,
                operation,
                limit,
                ..Workload::WITH_DETAILS
            };
            let keys = workload.generate_keys();
            let engine = create_filled_engine(workload, &keys).unwrap();
            let sample_context = SampleContext {
                sequence: Arc::new(RequestSequence::new(workload, &keys)),
                start_time: Duration::ZERO,
                barrier: Barrier::new(1),
            };

            let result = sample_context.time_requests(&engine, 0, 0..8);

            assert_eq!(result.is_ok(), expected_ok, "limit {limit}: {result:?}");
        }
    }
}
