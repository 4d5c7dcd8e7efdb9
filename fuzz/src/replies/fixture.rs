//! Runs steps against a [`Dispatcher`] on virtual time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use r_client::Policy;
use r_client::delivery::{Dispatcher, Server};
use r_wire::{Credential, Header, RequestId, ServerId};

use super::end_to_end::run_call;
use super::mock_server::{encode_grant, is_matching_reply};
use super::step::{CALL_KIND_COUNT, ReplyStep, Step};
use super::top::read_mutated_tables;
use crate::messages::{TestKey, encode_sample_pdus, fix_size_field, seal_datagram};
use crate::script::mutate_message;

const SERVER_COUNT: u8 = 4;

pub struct Fixture {
    /// The number of calls that a reply has decided.
    pub decided_count: usize,
    key: TestKey,
    credential: Credential,
    dispatcher: Dispatcher,
    now: Duration,
    /// Every submitted call. The index is the call's tag.
    calls: Vec<Call>,
    /// For the tag of each call without an outcome, the authentic reply PDUs delivered to it.
    pending_calls: BTreeMap<u64, Vec<Vec<u8>>>,
}

struct Call {
    request_id: RequestId,
    pdu: Vec<u8>,
}

impl Fixture {
    pub fn new(key: TestKey) -> Self {
        let api_key = key.to_api_key();
        let mut dispatcher = Dispatcher::new(&api_key, Policy::default(), [1; 32]).unwrap();
        dispatcher.set_servers(&build_server_list(0b011, 0b100));

        Self {
            decided_count: 0,
            key,
            credential: Credential::new(&api_key),
            dispatcher,
            now: Duration::ZERO,
            calls: Vec::new(),
            pending_calls: BTreeMap::new(),
        }
    }

    /// Runs `step`, and checks the outcomes that result.
    pub fn run_step(&mut self, step: Step, mask: &[u8]) {
        match step {
            Step::SelectKey(_) => {}
            Step::Submit { kind } => self.submit_call(kind % CALL_KIND_COUNT),
            Step::Cancel { call_index } => {
                if self.pending_calls.remove(&call_index.into()).is_some() {
                    let request_id = self.calls[usize::from(call_index)].request_id;
                    self.dispatcher.cancel_request(request_id);
                }
            }
            Step::Reply(reply) => self.send_mutated_reply(reply, mask),
            Step::AdvanceTime { ms } => self.advance_time(Duration::from_millis(ms.into())),
            Step::SetServers {
                with_id_mask,
                without_id_mask,
            } => {
                let servers = build_server_list(with_id_mask, without_id_mask);
                self.dispatcher.set_servers(&servers);
            }
            Step::ReadTop { max_length } => {
                self.decided_count += read_mutated_tables(self.key, max_length, mask);
            }
            Step::CallEndToEnd { kind, max_length } => {
                let is_decided = run_call(self.key, kind % CALL_KIND_COUNT, max_length, mask);
                self.decided_count += usize::from(is_decided);
            }
        }
        self.check_outcomes();
    }

    /// Advances the virtual time, and fires every timeout in that interval.
    pub fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(due) = self.dispatcher.poll_timeout().filter(|&due| due <= end) {
            self.now = self.now.max(due);
            self.dispatcher.handle_timeout(self.now);
            self.check_outcomes();
        }
        self.now = end;
    }

    pub fn assert_no_pending_calls(&self) {
        assert!(self.pending_calls.is_empty(), "a call never ended");
        assert_eq!(self.dispatcher.stats().pending, 0);
    }

    fn submit_call(&mut self, kind: u8) {
        let pdu = encode_sample_pdus(self.key.dialect())[usize::from(kind)].clone();
        let tag = self.calls.len() as u64;
        if let Ok(request_id) = self.dispatcher.submit_request(self.now, tag, &pdu) {
            self.calls.push(Call { request_id, pdu });
            self.pending_calls.insert(tag, Vec::new());
        }
    }

    fn send_mutated_reply(&mut self, step: ReplyStep, mask: &[u8]) {
        let Some(call) = self.calls.get(usize::from(step.call_index)) else {
            return;
        };
        let header = Header {
            sender: step.server.into(),
            request_id: call.request_id,
            timestamp_ms: 0,
            keep_port: step.keep_port,
        };

        let mut pdu = encode_grant(self.key.dialect(), &call.pdu);
        if !step.mutate_after_sealing {
            mutate_message(&mut pdu, step.max_length, mask);
            fix_size_field(&mut pdu);
        }
        let mut datagram = seal_datagram(&self.credential, &header, &pdu);
        if step.mutate_after_sealing {
            mutate_message(&mut datagram, step.max_length, mask);
        }
        self.deliver_datagram(get_server_address(step.server % SERVER_COUNT), datagram);
    }

    /// Records `datagram` if it is authentic, and asserts that the dispatcher counts it once.
    fn deliver_datagram(&mut self, from: SocketAddr, mut datagram: Vec<u8>) {
        if let Ok(header) = Header::decode(&datagram)
            && let Ok(pdu) = self.credential.open(&mut datagram.clone())
            && let Some(tag) = self.find_tag(header.request_id)
            && let Some(authentic_pdus) = self.pending_calls.get_mut(&tag)
        {
            authentic_pdus.push(pdu.to_vec());
        }

        let count_before = self.count_replies();
        self.dispatcher
            .handle_datagram(self.now, from, &mut datagram);
        assert_eq!(self.count_replies(), count_before + 1);
    }

    fn find_tag(&self, id: RequestId) -> Option<u64> {
        let index = self.calls.iter().position(|call| call.request_id == id)?;
        Some(index as u64)
    }

    fn count_replies(&self) -> u64 {
        let stats = self.dispatcher.stats();
        stats.replies + stats.late_replies + stats.rejected_replies
    }

    /// Discards the dispatcher's outgoing datagrams, and checks each call that has ended.
    fn check_outcomes(&mut self) {
        self.dispatcher.poll_transmit(self.now, 0, |_, _| ());

        while let Some(outcome) = self.dispatcher.poll_outcome() {
            let authentic_pdus = self
                .pending_calls
                .remove(&outcome.tag)
                .expect("only a pending call has an outcome");
            if let Ok(reply) = outcome.result {
                let is_authentic = authentic_pdus.iter().any(|pdu| pdu == reply.pdu());
                assert!(is_authentic, "a forged reply decided a call");

                let request_pdu = &self.calls[outcome.tag as usize].pdu;
                assert!(is_matching_reply(
                    self.key.dialect(),
                    request_pdu,
                    reply.pdu()
                ));
                self.decided_count += 1;
            }
        }
    }
}

/// The address is only an identifier: nothing is sent to it.
fn get_server_address(server: u8) -> SocketAddr {
    ([127, 0, 0, 1], u16::from(server) + 1).into()
}

/// Returns the servers whose bit is set in either mask. Only those in `with_id_mask` have an ID.
fn build_server_list(with_id_mask: u8, without_id_mask: u8) -> Vec<Server> {
    (0..SERVER_COUNT)
        .filter(|server| (with_id_mask | without_id_mask) & (1 << server) != 0)
        .map(|server| Server {
            id: (with_id_mask & (1 << server) != 0).then_some(ServerId(server.into())),
            addresses: vec![get_server_address(server)],
        })
        .collect()
}
