//! An engine on virtual clocks, and the invariants that it must satisfy after any input.
//!
//! Inputs cannot authenticate as the *control tenant*. Its count shows whether an input has
//! affected another tenant's state.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use r_engine::{
    ClockOffset, Engine, Export, Import, ImportStats, Now, Outcome, Settings, TenantKey, Worker,
};
use r_wire::top::{Page, TopMessage};
use r_wire::{
    ApiKey, AuthMethod, Credential, Dialect, Header, KeyFormat, KeyId, Message, NativeReply,
    NonceSequence, Quotas, Receipt, Reply, RequestId, ServerId,
};
use serde::{Deserialize, Serialize};

use crate::messages::{
    TestKey, build_request_id, build_resource, encode_plain_request, encode_sample_pdus,
    fix_size_field, seal_datagram,
};

pub const START_UNIX_MS: u64 = 1_800_000_000_000;

const DAY_MS: u32 = 86_400_000;

/// More datagrams than a worker opens at a time.
const MAX_BATCH_SIZE: u8 = 20;

/// The outcomes of a datagram that the engine executes.
const EXECUTED_OUTCOMES: [Outcome; 4] = [
    Outcome::Granted,
    Outcome::Refused,
    Outcome::Reported,
    Outcome::Amended,
];

/// The index of the control tenant's key in [`KEYS`].
const CONTROL_KEY_INDEX: usize = TestKey::ALL.len();

/// The keys of [`TestKey::ALL`], followed by the control tenant's.
static KEYS: LazyLock<Vec<(TenantKey, Credential)>> = LazyLock::new(|| {
    let mut keys = Vec::new();
    for test_key in TestKey::ALL {
        let mut key = TenantKey::new(test_key.to_api_key(), None);
        key.overrides.grant_all = test_key == TestKey::T;
        keys.push(key);
    }

    // Snapshot and peer records refer to a tenant by name, so the fuzzer must not find this one.
    let tenant = "control tenant with a name too long to guess";
    let quotas = Quotas::default();
    let key = ApiKey::new(AuthMethod::Aes, KeyFormat::V2, KeyId(9), [9; 32], quotas).unwrap();
    keys.push(TenantKey::new(key, Some(tenant)));

    keys.into_iter()
        .map(|tenant_key| {
            let credential = Credential::new(&tenant_key.key);
            (tenant_key, credential)
        })
        .collect()
});

/// A step that sends datagrams to a node or changes its clocks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum NodeStep {
    /// Sends the payload as a PDU in `count` datagrams, with request IDs from `first_id` upward.
    SendSealed {
        key: TestKey,
        first_id: u8,
        count: u8,
        skew_ms: i16,
    },
    /// Sends the payload as a datagram.
    SendRaw,
    /// Sends the earlier datagram with this index again.
    SendDuplicate(u8),
    /// Advances both clocks, by at most one day.
    AdvanceTime { ms: u32 },
    /// Steps the wall clock only.
    StepWallClock { ms: i32 },
}

pub struct Node {
    pub engine: Arc<Engine>,
    id: u8,
    worker: Worker,
    uptime: Duration,
    unix_ms: u64,
    sent_datagrams: Vec<Vec<u8>>,
    /// The datagrams that are known to have been executed since the last wall clock step.
    executed_datagrams: HashSet<Vec<u8>>,
    /// The number of tokens that the control tenant has been granted.
    control_tokens: u32,
}

impl NodeStep {
    /// A step that sends its payload in one sealed datagram.
    pub fn for_one_datagram(key: TestKey, id: u8) -> Self {
        Self::SendSealed {
            key,
            first_id: id,
            count: 1,
            skew_ms: 0,
        }
    }
}

/// Returns steps that send each of [`encode_sample_pdus`], with request IDs from `first_id` upward.
/// With a `first_id` of 0, they create every type of record.
pub fn generate_sample_steps(
    key: TestKey,
    first_id: u8,
) -> impl Iterator<Item = (NodeStep, Vec<u8>)> {
    (first_id..)
        .map(move |id| NodeStep::for_one_datagram(key, id))
        .zip(encode_sample_pdus(key.dialect()))
}

impl Node {
    /// Creates a node whose memory limit is low enough for an input to reach.
    pub fn new(id: u8) -> Self {
        Self::with_log(id, true)
    }

    /// Like [`new`](Self::new), but the node has an operation log only if `has_log`.
    pub fn with_log(id: u8, has_log: bool) -> Self {
        Self::with_limit(id, has_log, 32 << 10)
    }

    pub fn with_limit(id: u8, has_log: bool, max_memory_bytes: u64) -> Self {
        let engine = Arc::new(Engine::new(Settings {
            max_memory_bytes,
            has_peers: has_log,
            ..Settings::small(ServerId(id.into()), id.into())
        }));
        let keys: Vec<_> = KEYS.iter().map(|(key, _)| key.clone()).collect();
        engine.set_keys(&keys).unwrap();

        Self {
            worker: Worker::new(engine.clone(), 0, NonceSequence::starting_at([0; 12])),
            engine,
            id,
            uptime: Duration::from_secs(100 * u64::from(id)),
            unix_ms: START_UNIX_MS,
            sent_datagrams: Vec::new(),
            executed_datagrams: HashSet::new(),
            control_tokens: 0,
        }
    }

    pub fn now(&self) -> Now {
        Now::new(self.uptime, self.unix_ms)
    }

    /// Advances both clocks, and sweeps.
    pub fn advance_time(&mut self, ms: u64) {
        self.uptime += Duration::from_millis(ms);
        self.unix_ms += ms;
        self.engine.sweep(self.now());
    }

    /// Runs `step`, and returns the number of datagrams that the engine executed.
    pub fn run_step(&mut self, step: NodeStep, payload: &[u8]) -> usize {
        match step {
            NodeStep::SendSealed {
                key,
                first_id,
                count,
                skew_ms,
            } => {
                let mut pdu = payload.to_vec();
                fix_size_field(&mut pdu);
                let batch = (u16::from(first_id)..)
                    .take(count.min(MAX_BATCH_SIZE).into())
                    .map(|id| self.seal_pdu(key as usize, build_request_id(id), skew_ms, &pdu))
                    .collect();
                self.send_batch(batch)
            }
            NodeStep::SendRaw => self.send_batch(vec![payload.to_vec()]),
            NodeStep::SendDuplicate(index) => match self.sent_datagrams.get(usize::from(index)) {
                Some(datagram) => self.send_batch(vec![datagram.clone()]),
                None => 0,
            },
            NodeStep::AdvanceTime { ms } => {
                self.advance_time(ms.min(DAY_MS).into());
                0
            }
            NodeStep::StepWallClock { ms } => {
                self.unix_ms = self.unix_ms.saturating_add_signed(ms.into());
                // After a step beyond the clock tolerance, a duplicate is indistinguishable from a
                // new request of a client whose clock also moved back.
                self.executed_datagrams.clear();
                0
            }
        }
    }

    /// Asserts that the control tenant is granted another token, and still has its earlier ones.
    pub fn check_control_tenant(&mut self) {
        self.control_tokens += 1;

        // Each node uses its own bucket and request IDs, so a merge from a peer does not add to it.
        let max_window = (Dialect::T.max_window_ms() / Dialect::T.window_unit_ms()) as u32;
        let pdu = encode_plain_request(Dialect::T, &[build_resource(self.id, 10, max_window)]);
        let id = build_request_id(u16::from_le_bytes([self.id, self.control_tokens as u8]));
        let reply_pdus = self.handle_batch(&[self.seal_pdu(CONTROL_KEY_INDEX, id, 0, &pdu)]);

        let reply_pdu = reply_pdus.first().expect("the control tenant gets a reply");
        let reply = Reply::decode(Dialect::T, reply_pdu).unwrap();
        let used = reply.resources.iter().map(|result| result.used);
        assert!(
            reply.is_grant() && used.eq([self.control_tokens]),
            "{reply:?}"
        );
    }

    /// Asserts that the node's snapshot loads, has every live bucket and merges idempotently.
    pub fn check_snapshot(&mut self) {
        self.advance_time(1000);
        let now = self.now();
        let mut export = Export::for_snapshot(&self.engine);
        let chunks: Vec<_> = std::iter::from_fn(|| export.next_chunk(&self.engine, now)).collect();

        let restored = Self::new(0);
        restored.import_chunks(&chunks, now);
        let second_import = restored.import_chunks(&chunks, now);
        assert_eq!(second_import.tokens, 0, "merging is not idempotent");
        assert_eq!(restored.count_buckets(), self.count_buckets());
    }

    fn import_chunks(&self, chunks: &[Vec<u8>], now: Now) -> ImportStats {
        let mut import = Import::new(ClockOffset::ZERO);
        for chunk in chunks {
            import.apply_chunk(&self.engine, chunk, now).unwrap();
        }
        import.stats()
    }

    fn count_buckets(&self) -> u64 {
        let tenants = self.engine.collect_stats().tenants;
        tenants.iter().map(|tenant| tenant.buckets).sum()
    }

    /// Returns the number of datagrams so far that had one of `outcomes`.
    fn count_datagrams(&self, outcomes: &[Outcome]) -> usize {
        let stats = self.engine.collect_stats();
        outcomes
            .iter()
            .map(|&outcome| stats.datagram_count(outcome) as usize)
            .sum()
    }

    fn seal_pdu(&self, key_index: usize, id: RequestId, skew_ms: i16, pdu: &[u8]) -> Vec<u8> {
        let (tenant_key, credential) = &KEYS[key_index];
        let header = Header {
            sender: tenant_key.key.id().0,
            request_id: id,
            timestamp_ms: self.unix_ms.saturating_add_signed(skew_ms.into()),
            keep_port: false,
        };
        seal_datagram(credential, &header, pdu)
    }

    /// Asserts that each datagram in `batch` is counted once and that no duplicate is executed.
    /// Returns the number of datagrams that were executed.
    fn send_batch(&mut self, batch: Vec<Vec<u8>>) -> usize {
        if batch.is_empty() {
            return 0;
        }

        let received_before = self.count_datagrams(&Outcome::ALL);
        let executed_before = self.count_datagrams(&EXECUTED_OUTCOMES);
        self.handle_batch(&batch);
        let received_count = self.count_datagrams(&Outcome::ALL) - received_before;
        let executed_count = self.count_datagrams(&EXECUTED_OUTCOMES) - executed_before;
        assert_eq!(received_count, batch.len(), "a datagram was miscounted");

        let new_count = batch
            .iter()
            .filter(|datagram| !self.executed_datagrams.contains(*datagram))
            .count();
        assert!(executed_count <= new_count, "a duplicate was executed");

        // The counters identify the executed datagrams only if all new ones were executed.
        if executed_count == new_count {
            self.executed_datagrams.extend(batch.iter().cloned());
        }
        self.sent_datagrams.extend(batch);
        executed_count
    }

    /// Passes `batch` to the worker, checks each reply against its request and returns the reply
    /// PDUs.
    fn handle_batch(&mut self, batch: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let now = self.now();
        let repeated_before = self.count_datagrams(&[Outcome::DuplicateReplied]);

        // The worker decrypts in place.
        let mut buffers = batch.to_vec();
        let datagrams = buffers.iter_mut().map(Vec::as_mut_slice).enumerate();
        let mut replies = Vec::new();
        self.worker
            .handle_datagrams(now, datagrams, |index, reply| {
                replies.push((index, reply.to_vec()));
            });
        assert!(
            replies.is_sorted_by(|(earlier, _), (later, _)| earlier < later),
            "replies are duplicated or out of order"
        );

        let may_be_cached = self.count_datagrams(&[Outcome::DuplicateReplied]) != repeated_before;
        replies
            .into_iter()
            .map(|(index, reply)| check_reply(batch[index].clone(), reply, may_be_cached))
            .collect()
    }
}

/// Asserts that the datagram `reply` is valid for the datagram `request`, and returns its PDU.
///
/// If `may_be_cached`, the PDU is not checked: a reply from the dedup cache can belong to a
/// different message with the same request ID.
fn check_reply(mut request: Vec<u8>, mut reply: Vec<u8>, may_be_cached: bool) -> Vec<u8> {
    assert!(
        reply.len() <= request.len(),
        "the reply exceeds the request"
    );
    let header = Header::decode(&request).unwrap();
    assert_eq!(
        Header::decode(&reply).unwrap().request_id,
        header.request_id
    );

    let (tenant_key, credential) = KEYS
        .iter()
        .find(|(tenant_key, _)| tenant_key.key.id().0 == header.sender)
        .expect("only a configured key gets a reply");
    let request_pdu = credential.open(&mut request).unwrap();
    let reply_pdu = credential.open(&mut reply).unwrap();

    if let Ok(message) = TopMessage::decode(request_pdu) {
        let TopMessage::Query(query) = message else {
            panic!("a list of names got a reply");
        };
        let page = Page::decode(reply_pdu).unwrap();
        let ids: Vec<_> = page
            .iter_rows()
            .map(|row| row.get_id())
            .chain(page.next_id)
            .collect();
        assert!(page.table == query.table && ids.is_sorted());
        assert!(ids.iter().all(|id| *id >= query.start_id));
        return reply_pdu.to_vec();
    }

    match Message::decode(request_pdu).unwrap() {
        _ if may_be_cached => {}
        Message::Request(request) => {
            let reply = Reply::decode(request.dialect, reply_pdu).unwrap();
            assert!(reply.matches_request(request.guards.iter(), request.resources.iter()));

            let is_within_limits = std::iter::zip(request.resources.iter(), reply.resources.iter())
                .all(|(resource, result)| result.used <= resource.limit);
            assert!(!reply.is_grant() || is_within_limits || tenant_key.overrides.grant_all);
        }
        Message::Amendment(amendment) => {
            let receipt = Receipt::decode(reply_pdu).unwrap();
            assert!(receipt.matches_amendment(amendment.items.iter()));
        }
        Message::Native(batch) => {
            assert!(
                NativeReply::decode(reply_pdu)
                    .unwrap()
                    .matches_batch(&batch)
            );
        }
        Message::Report(_) => panic!("a latency report got a reply"),
    }
    reply_pdu.to_vec()
}
