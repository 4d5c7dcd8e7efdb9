//! Starts, stops, stalls and ticks a node's process, as `r-server` and the operating system would.

use std::collections::VecDeque;
use std::sync::Arc;

use r_fleet::{Fleet, Identity, Link, TICK_US};
use r_wire::ServerId;
use rand::RngExt;

use crate::connection::PeerConnection;
use crate::constants::{MS, REPAIR_DEADLINE_US, SECOND, WORKERS_PER_NODE};
use crate::disk::{Disk, SnapshotWriter};
use crate::event::ProcessEvent;
use crate::fault::ScenarioKind;
use crate::host::{Host, Outage, Process, create_worker};
use crate::network::get_node_address;
use crate::report::Violation;
use crate::scenario::PlantedBug;
use crate::world::World;

/// After a stall of this length, a node must catch up before it replies.
const STALL_THRESHOLD_US: u64 = 250 * MS;

impl World<'_> {
    /// Starts a new incarnation of `node`, unless one is running.
    pub fn start_node(&mut self, node: usize) {
        let skips_restart = self.scenario.has_bug(PlantedBug::SkipRestart) && self.now_us > SECOND;
        if self.hosts[node].process.is_some() || skips_restart {
            return;
        }
        self.print_trace(format_args!("node {node} starts"));
        self.hosts[node].process = Some(self.create_process(node));

        let loaded_at_us = self.now_us + self.rng.random_range(MS..100 * MS);
        self.schedule_for_process(node, loaded_at_us, ProcessEvent::LoadSnapshot);
        for peer in 0..self.scenario.node_count {
            self.poll_link(node, peer);
        }
    }

    pub fn stop_node(&mut self, node: usize, is_graceful: bool, wipes_disk: bool) {
        if is_graceful && self.has_loaded(node) {
            let now = self.read_node_clocks(node).monotonic;
            let engine = self.process_mut(node).engine.clone();
            self.hosts[node].disk.snapshot = Some(self.take_snapshot(node));
            self.hosts[node].disk.commit_log(&engine, now, self.now_us);
        }
        self.reset_connections_to(node);

        let host = &mut self.hosts[node];
        host.process = None;
        host.disrupted_until_us = u64::MAX;
        if wipes_disk {
            host.disk = Disk::default();
        }

        let saved_until_us = host.disk.saved_until_us;
        self.ledger.record_outage(node, self.now_us);
        self.ledger.discard_unsaved_calls(node, saved_until_us);
    }

    pub fn stall_node(&mut self, node: usize, duration_us: u64) {
        let until_us = self.now_us + duration_us;
        let host = &mut self.hosts[node];
        let Some(process) = &mut host.process else {
            return;
        };

        process.stalled_until_us = process.stalled_until_us.max(until_us);
        host.disrupted_until_us = host.disrupted_until_us.max(until_us);
        if duration_us >= STALL_THRESHOLD_US {
            process.outage = Some(Outage {
                start_us: process.outage.map_or(self.now_us, |outage| outage.start_us),
                end_us: process.stalled_until_us,
            });
        }

        // The stalled node may be the only one with a request that another node's socket has just
        // dropped, so the deadline for that repair restarts when the stall ends.
        for host in &mut self.hosts {
            if let Some(miss_us) = &mut host.last_miss_us
                && self.now_us < *miss_us + REPAIR_DEADLINE_US
            {
                *miss_us = until_us;
            }
        }
        self.schedule_for_process(node, until_us, ProcessEvent::Resume);
    }

    /// Handles `event`, and then lets the node serve its buffered datagrams.
    pub fn handle_process_event(
        &mut self,
        node: usize,
        incarnation: u64,
        event: ProcessEvent,
    ) -> Result<(), Violation> {
        if self.get_incarnation(node) != Some(incarnation) {
            return Ok(());
        }

        let stalled_until_us = self.process_mut(node).stalled_until_us;
        if self.now_us < stalled_until_us {
            // After a stall, the threads of a process resume in any order.
            let resume_us = stalled_until_us + self.rng.random_range(0..200);
            self.schedule_for_process(node, resume_us, event);
            return Ok(());
        }

        match event {
            ProcessEvent::LoadSnapshot => self.load_snapshot(node),
            ProcessEvent::Tick => self.run_tick(node),
            ProcessEvent::Resume => {}
            ProcessEvent::Peer { peer, event } => self.handle_peer_event(node, peer, event),
        }
        self.serve_requests(node)
    }

    fn create_process(&mut self, node: usize) -> Process {
        let engine = self.create_engine(node, true);
        let fleet = Arc::new(Fleet::new(Identity {
            server_id: ServerId(node as u64),
            incarnation: self.rng.random(),
            addresses: vec![get_node_address(node)],
        }));

        let connections = (0..self.scenario.node_count)
            .map(|peer| Link::new(get_node_address(peer), engine.clone(), fleet.clone()))
            .map(PeerConnection::new)
            .collect();
        let workers = (0..WORKERS_PER_NODE)
            .map(|index| create_worker(&engine, index))
            .collect();
        let reference_worker = (self.scenario.kind == ScenarioKind::Healthy)
            .then(|| create_worker(&self.create_engine(node, false), 0));

        Process {
            engine,
            fleet,
            workers,
            reference_worker,
            connections,
            socket_buffer: VecDeque::new(),
            received_count: 0,
            dropped_count: 0,
            busy_until_us: 0,
            slice_work_us: 0,
            clock_offset_us: self.rng.random_range(0..1 << 36),
            stalled_until_us: 0,
            outage: Some(Outage {
                start_us: self.now_us,
                end_us: self.now_us,
            }),
            next_snapshot_us: None,
            snapshot_writer: None,
        }
    }

    /// Recovers the state on disk, and starts the periodic ticks.
    fn load_snapshot(&mut self, node: usize) {
        let now = self.read_node_clocks(node);
        let host = &mut self.hosts[node];
        let process = host.process.as_mut().expect("the node is running");
        if self.scenario.has_bug(PlantedBug::IgnoreSnapshot) {
            host.disk.snapshot = None;
        }
        host.disk
            .recover(&process.engine, process.clock_offset_us, now);

        let has_buckets = process.engine.collect_stats().tenants[0].buckets > 0;
        process.fleet.finish_loading(has_buckets, now.monotonic);
        process.next_snapshot_us = Some(self.now_us + self.scenario.snapshot_interval_us);
        host.disrupted_until_us = self.now_us;
        self.run_tick(node);
    }

    /// Renews the serving lease, sweeps, writes to disk and applies timeouts.
    fn run_tick(&mut self, node: usize) {
        let now = self.read_node_clocks(node);
        let now_us = self.now_us;
        let process = self.process_mut(node);
        process.fleet.tick(now.monotonic);
        process
            .fleet
            .advance_horizon_without_peers(&process.engine, now.monotonic);
        process.engine.sweep(now);

        self.write_to_disk(node);

        if self.scenario.is_traced && self.scenario.spike.is_some() {
            let stats = self.process_mut(node).engine.collect_stats();
            self.print_trace(format_args!(
                "node {node} has queue delay {} us and admit fraction {:.3}",
                stats.queue_delay_us, stats.tenants[0].admit_fraction
            ));
        }

        self.fail_timed_out_connections(node);
        self.schedule_for_process(node, now_us + TICK_US, ProcessEvent::Tick);
    }

    /// Writes the next chunk of a snapshot if one is due, compacts the log, and commits it.
    fn write_to_disk(&mut self, node: usize) {
        let now = self.read_node_clocks(node);
        let Host { process, disk, .. } = &mut self.hosts[node];
        let process = process.as_mut().expect("the node is running");
        let engine = &process.engine;

        if process.next_snapshot_us <= Some(self.now_us) {
            process.next_snapshot_us = Some(self.now_us + self.scenario.snapshot_interval_us);
            process
                .snapshot_writer
                .get_or_insert_with(|| SnapshotWriter::new(engine, process.clock_offset_us));
        }
        if let Some(writer) = process
            .snapshot_writer
            .take_if(|writer| !writer.write_chunk(engine, now))
        {
            disk.snapshot = Some(writer.finish(engine, now));
            let keeps_needed_blocks = !self.scenario.is_log_too_small
                && !self.scenario.has_bug(PlantedBug::DeleteNeededBlocks);
            disk.delete_blocks(engine, keeps_needed_blocks, now.monotonic);
        }
        disk.commit_log(engine, now.monotonic, self.now_us);
    }
}
