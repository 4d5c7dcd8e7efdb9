//! The complete state of a run, with its virtual clock and event queue.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use r_engine::{Engine, Now, Settings, TenantKey};
use r_wire::{ApiKey, AuthMethod, Credential, Header, KeyFormat, KeyId, Quotas, ServerId};
use rand::{RngExt, SeedableRng};

use crate::client::Client;
use crate::constants::{CLIENT_COUNT, MS, WORKERS_PER_NODE};
use crate::disk::{Snapshot, SnapshotWriter};
use crate::event::{Event, ProcessEvent};
use crate::host::{Host, Process};
use crate::ledger::Ledger;
use crate::network::Network;
use crate::random::SeededRng;
use crate::report::{Invariant, Violation};
use crate::scenario::Scenario;
use crate::spike::SpikeCall;

/// The true wall clock time at the start of a run.
const START_UNIX_MS: u64 = 1_800_000_000_000;

/// The state of one run. The modules in `driver/` add the methods that handle events.
pub struct World<'a> {
    pub scenario: &'a Scenario,
    pub rng: SeededRng,
    /// The virtual time since the start of the run. Every `u64` instant is on this clock.
    pub now_us: u64,
    pub key: ApiKey,
    pub credential: Credential,
    /// The key of a second tenant, which calls only in an overload run.
    pub quiet_key: ApiKey,
    pub network: Network,
    pub hosts: Vec<Host>,
    pub clients: Vec<Client>,
    pub ledger: Ledger<'a>,
    /// The calls of an overload run, which are too many for the ledger.
    pub spike_calls: Vec<SpikeCall>,
    pub spike_period_us: Range<u64>,
    pub load_paused_until_us: u64,
    /// When the faults that have been injected so far end.
    pub faults_end_us: u64,
    pub load_end_us: u64,
    /// Every call that starts at or after this time must get a decision.
    pub recovery_deadline_us: u64,
    /// The furthest ahead that any node's wall clock has been when the node applied a call.
    pub max_wall_clock_error_ms: i64,
    /// Keyed by time and then by sequence number, so simultaneous events run in scheduling order.
    events: BTreeMap<(u64, u64), Event>,
    last_sequence_number: u64,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        // The complement gives a different sequence from the one that generated the scenario.
        let mut rng = SeededRng::seed_from_u64(!scenario.seed);
        let key = create_key(KeyId(1), rng.random());
        let clients = (0..CLIENT_COUNT)
            .map(|index| Client::new(index, scenario, &key, &mut rng))
            .collect();

        Self {
            scenario,
            rng,
            now_us: 0,
            credential: Credential::new(&key),
            key,
            quiet_key: create_key(KeyId(2), [2; 32]),
            network: Network::new(scenario.network_delay_us.clone()),
            hosts: (0..scenario.node_count).map(|_| Host::default()).collect(),
            clients,
            ledger: Ledger::new(scenario),
            spike_calls: Vec::new(),
            spike_period_us: 0..0,
            load_paused_until_us: 0,
            faults_end_us: 0,
            load_end_us: u64::MAX,
            recovery_deadline_us: u64::MAX,
            max_wall_clock_error_ms: 0,
            events: BTreeMap::new(),
            last_sequence_number: 0,
        }
    }

    pub fn schedule_at(&mut self, at_us: u64, event: Event) {
        self.last_sequence_number += 1;
        self.events
            .insert((at_us, self.last_sequence_number), event);
    }

    pub fn schedule_after(&mut self, delay_us: u64, event: Event) {
        self.schedule_at(self.now_us + delay_us, event);
    }

    /// Schedules `event` for the current incarnation of `node`, unless the node is stopped.
    pub fn schedule_for_process(&mut self, node: usize, at_us: u64, event: ProcessEvent) {
        if let Some(incarnation) = self.get_incarnation(node) {
            let event = Event::Process {
                node,
                incarnation,
                event,
            };
            self.schedule_at(at_us, event);
        }
    }

    /// Removes the earliest event, and advances the virtual time to it. Returns `None` if there is
    /// no event before `deadline_us`.
    pub fn pop_event(&mut self, deadline_us: u64) -> Option<Event> {
        let ((at_us, _), event) = self.events.pop_first()?;
        if at_us >= deadline_us {
            return None;
        }
        self.now_us = at_us;
        Some(event)
    }

    /// Sends a datagram between two endpoints. It may be lost or duplicated.
    pub fn send_datagram(&mut self, from: usize, to: usize, bytes: &[u8]) {
        let is_duplicated = self.rng.random_bool(self.scenario.duplication_probability);
        for _ in 0..=u8::from(is_duplicated) {
            let arrival_us =
                self.network
                    .sample_datagram_arrival_us(from, to, self.now_us, &mut self.rng);
            if let Some(arrival_us) = arrival_us {
                let bytes = bytes.to_vec();
                self.schedule_at(arrival_us, Event::Datagram { from, to, bytes });
            }
        }
    }

    /// Authenticates a datagram, and returns its header and PDU.
    pub fn open_datagram(&self, mut datagram: Vec<u8>) -> (Header, Vec<u8>) {
        let header = Header::decode(&datagram).expect("the network never corrupts a datagram");
        let pdu = self
            .credential
            .open(&mut datagram)
            .expect("every datagram is sealed with the run's key");
        (header, pdu.to_vec())
    }

    /// Returns the time on a wall clock that is `error_ms` ahead of the true time.
    pub fn read_wall_clock_ms(&self, error_ms: i64) -> u64 {
        to_wall_clock_ms(self.now_us).strict_add_signed(error_ms)
    }

    /// Returns the time on the monotonic clock and the wall clock of `node`.
    pub fn read_node_clocks(&self, node: usize) -> Now {
        let host = &self.hosts[node];
        let offset_us = host
            .process
            .as_ref()
            .map_or(0, |process| process.clock_offset_us);
        Now::new(
            Duration::from_micros(self.now_us + offset_us),
            self.read_wall_clock_ms(host.wall_clock_error_ms),
        )
    }

    /// Returns `None` if `node` is stopped.
    pub fn get_incarnation(&self, node: usize) -> Option<u64> {
        let process = self.hosts[node].process.as_ref()?;
        Some(process.fleet.identity().incarnation)
    }

    /// Panics if `node` is stopped.
    pub fn process_mut(&mut self, node: usize) -> &mut Process {
        let process = self.hosts[node].process.as_mut();
        process.expect("the node is running")
    }

    /// Whether `node` is running and has loaded its snapshot.
    pub fn has_loaded(&self, node: usize) -> bool {
        let process = self.hosts[node].process.as_ref();
        process.is_some_and(|process| process.next_snapshot_us.is_some())
    }

    /// Whether `node` is running, is not stalled and has a valid serving lease.
    pub fn is_serving(&self, node: usize) -> bool {
        self.hosts[node].process.as_ref().is_some_and(|process| {
            let now = self.read_node_clocks(node);
            self.now_us >= process.stalled_until_us && process.fleet.may_serve(now.monotonic)
        })
    }

    pub fn take_snapshot(&mut self, node: usize) -> Snapshot {
        let now = self.read_node_clocks(node);
        let process = self.process_mut(node);
        SnapshotWriter::new(&process.engine, process.clock_offset_us).finish(&process.engine, now)
    }

    /// Creates an empty engine that has the server ID of `node` and accepts the run's keys.
    pub fn create_engine(&mut self, node: usize, has_peers: bool) -> Arc<Engine> {
        let engine = Engine::new(Settings {
            worker_count: WORKERS_PER_NODE,
            shard_count: self.scenario.shard_count,
            has_peers,
            has_archive: has_peers,
            ..Settings::small(ServerId(node as u64), self.rng.random())
        });
        let mut keys = vec![TenantKey::new(self.key.clone(), Some("shop"))];
        if self.scenario.spike.is_some() {
            keys.push(TenantKey::new(self.quiet_key.clone(), Some("quiet")));
        }
        engine.set_keys(&keys).expect("the keys have distinct IDs");
        Arc::new(engine)
    }

    /// Returns a violation of `invariant` at the current time.
    pub fn build_violation(&self, invariant: Invariant, detail: String) -> Violation {
        Violation {
            invariant,
            at_us: self.now_us,
            detail,
        }
    }

    /// Prints `message` with the virtual time, if tracing is enabled.
    pub fn print_trace(&self, message: fmt::Arguments<'_>) {
        if self.scenario.is_traced {
            println!("{:>9} {message}", self.now_us);
        }
    }
}

/// Returns the true wall clock time at the virtual time `virtual_us`.
pub fn to_wall_clock_ms(virtual_us: u64) -> u64 {
    START_UNIX_MS + virtual_us / MS
}

fn create_key(id: KeyId, secret: [u8; 32]) -> ApiKey {
    ApiKey::new(
        AuthMethod::Aes,
        KeyFormat::V1,
        id,
        secret,
        Quotas::default(),
    )
    .expect("the key format can encode the default quotas")
}
