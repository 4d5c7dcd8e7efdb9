//! Drives each node's links over simulated connections, and responds to their requests.

use r_fleet::{ConnectionFailure, PEER_TIMEOUT_US, PeerRequest, PeerResponse, ResponseStream};
use rand::RngExt;

use crate::event::{PeerEvent, ProcessEvent, Requester};
use crate::scenario::PlantedBug;
use crate::world::World;

/// The TCP and Noise handshakes take two round trips.
const HANDSHAKE_ONE_WAY_TRIPS: u64 = 4;

impl World<'_> {
    /// Handles an event on `node` that concerns a connection to or from `peer`.
    pub fn handle_peer_event(&mut self, node: usize, peer: usize, event: PeerEvent) {
        let now = self.read_node_clocks(node);
        let process = self.process_mut(node);
        let connection = &process.connections[peer];

        match event {
            PeerEvent::PollLink if connection.deadline_us.is_none() => self.poll_link(node, peer),
            PeerEvent::ResponseArrived { connection_id } if connection_id == connection.id => {
                self.receive_response(node, peer);
            }
            PeerEvent::ConnectionReset { connection_id } if connection_id == connection.id => {
                self.fail_connection(node, peer);
            }
            PeerEvent::RequestArrived(requester, request) => {
                let responses = ResponseStream::new(&request, &process.engine, &process.fleet, now);
                self.send_response(node, peer, requester, Box::new(responses));
            }
            PeerEvent::SendResponse(requester, responses) => {
                self.send_response(node, peer, requester, responses);
            }
            // The event is obsolete: a request is outstanding, or its connection has closed.
            PeerEvent::PollLink
            | PeerEvent::ResponseArrived { .. }
            | PeerEvent::ConnectionReset { .. } => {}
        }
    }

    /// Sends the link's next request, or schedules another poll for when it is due.
    pub fn poll_link(&mut self, node: usize, peer: usize) {
        let now = self.read_node_clocks(node).monotonic;
        let link = &mut self.process_mut(node).connections[peer].link;

        if let Some(request) = link.poll_request(now) {
            self.send_request(node, peer, request);
        } else if let Some(due_at) = link.next_request_at() {
            let due_us = self.now_us + (due_at - now);
            self.schedule_peer_event(node, peer, due_us, PeerEvent::PollLink);
        }
    }

    pub fn fail_timed_out_connections(&mut self, node: usize) {
        for peer in 0..self.scenario.node_count {
            let deadline_us = self.process_mut(node).connections[peer].deadline_us;
            if deadline_us.is_some_and(|deadline_us| deadline_us <= self.now_us) {
                self.fail_connection(node, peer);
            }
        }
    }

    /// Resets every connection from another node to `node`.
    pub fn reset_connections_to(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        host.disrupted_until_us = host.disrupted_until_us.max(self.now_us);

        for peer in (0..self.scenario.node_count).filter(|&peer| peer != node) {
            let arrival_us = self.sample_arrival_us(node, peer);
            if let Some(process) = &self.hosts[peer].process
                && process.connections[node].peer_incarnation.is_some()
            {
                let connection_id = process.connections[node].id;
                let event = PeerEvent::ConnectionReset { connection_id };
                self.schedule_peer_event(peer, node, arrival_us, event);
            }
        }
    }

    /// Sends `request` from `node` to `peer`, and connects first if necessary.
    fn send_request(&mut self, node: usize, peer: usize, request: PeerRequest) {
        let deadline_us = self.now_us + PEER_TIMEOUT_US;
        let peer_incarnation = self.get_incarnation(peer);
        let connection = &mut self.process_mut(node).connections[peer];
        connection.deadline_us = Some(deadline_us);

        // A connection belongs to one incarnation of the peer, and does not survive its restart.
        let connection_id = connection.id;
        let is_new_connection = connection.peer_incarnation.is_none();
        connection.peer_incarnation = connection.peer_incarnation.or(peer_incarnation);
        let is_connected =
            peer_incarnation.is_some() && connection.peer_incarnation == peer_incarnation;

        let handshake_us = if is_new_connection {
            HANDSHAKE_ONE_WAY_TRIPS * self.network.sample_delay_us(&mut self.rng)
        } else {
            0
        };
        let arrival_us = self.sample_arrival_us(node, peer) + handshake_us;
        if !matches!(request, PeerRequest::Summary { .. }) {
            self.print_trace(format_args!(
                "node {node} requests {request:?} from node {peer}"
            ));
        }

        if is_connected {
            let requester = Requester {
                incarnation: self.get_incarnation(node),
                connection_id,
            };
            let event = PeerEvent::RequestArrived(requester, request);
            self.schedule_peer_event(peer, node, arrival_us, event);
        } else {
            let event = PeerEvent::ConnectionReset { connection_id };
            self.schedule_peer_event(node, peer, arrival_us, event);
        }
    }

    /// Sends the next of `responses` from `node` to `peer`, unless the connection has closed.
    fn send_response(
        &mut self,
        node: usize,
        peer: usize,
        requester: Requester,
        mut responses: Box<ResponseStream>,
    ) {
        let connection_id = requester.connection_id;
        if self.get_incarnation(peer) != requester.incarnation
            || self.process_mut(peer).connections[node].id != connection_id
        {
            return;
        }
        let now = self.read_node_clocks(node);
        let Some(response) = responses.next_response(&self.process_mut(node).engine, now) else {
            return;
        };
        let has_more = matches!(response, PeerResponse::Chunk(..));

        let unordered_arrival_us = self.sample_arrival_us(node, peer);
        let connection = &mut self.process_mut(peer).connections[node];
        let arrival_us = connection.last_arrival_us.max(unordered_arrival_us);
        connection.last_arrival_us = arrival_us;
        connection.responses_in_flight.push_back(response);
        let event = PeerEvent::ResponseArrived { connection_id };
        self.schedule_peer_event(peer, node, arrival_us, event);

        if has_more {
            let interval_us = self
                .rng
                .random_range(0..self.scenario.max_chunk_interval_us);
            let event = PeerEvent::SendResponse(requester, responses);
            self.schedule_peer_event(node, peer, self.now_us + interval_us, event);
        }
    }

    /// Passes the oldest response in flight from `peer` to the link on `node`.
    fn receive_response(&mut self, node: usize, peer: usize) {
        let now = self.read_node_clocks(node);
        let deadline_us = self.now_us + PEER_TIMEOUT_US;
        let skips_chunks = self.scenario.has_bug(PlantedBug::SkipRepairs) && self.is_serving(node);

        let connection = &mut self.process_mut(node).connections[peer];
        let response = connection
            .responses_in_flight
            .pop_front()
            .expect("each arrival event has a response in flight");
        let is_done = response == PeerResponse::Done;
        if !(skips_chunks && matches!(response, PeerResponse::Chunk(..))) {
            connection
                .link
                .handle_response(response, now)
                .expect("simulated peers follow the protocol");
        }
        let is_awaiting_response = connection.link.is_awaiting_response();
        connection.deadline_us = is_awaiting_response.then_some(deadline_us);

        if is_done {
            // Reading the counts seals a block, so this does too. Tracing then changes nothing.
            self.process_mut(node).engine.commit_log(now.monotonic);
        }
        if is_done && self.scenario.is_traced {
            let counts = self.read_bucket_counts(node);
            self.print_trace(format_args!(
                "node {node} completed a fetch from node {peer}: {counts:?}"
            ));
        }
        if !is_awaiting_response {
            self.poll_link(node, peer);
        }
    }

    fn fail_connection(&mut self, node: usize, peer: usize) {
        let now = self.read_node_clocks(node).monotonic;
        let connection = &mut self.process_mut(node).connections[peer];
        connection.close();
        connection
            .link
            .handle_failure(ConnectionFailure::Unreachable, now);
        self.poll_link(node, peer);
    }

    fn sample_arrival_us(&mut self, from: usize, to: usize) -> u64 {
        self.network
            .sample_stream_arrival_us(from, to, self.now_us, &mut self.rng)
    }

    fn schedule_peer_event(&mut self, node: usize, peer: usize, at_us: u64, event: PeerEvent) {
        self.schedule_for_process(node, at_us, ProcessEvent::Peer { peer, event });
    }
}
