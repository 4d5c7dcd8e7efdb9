//! The server's decision engine, running inside the client's process.

use std::sync::Arc;
use std::time::Duration;

use r_engine::{Engine, Now, Settings, TenantKey, Worker};
use r_wire::{ApiKey, Credential, Header, NonceSequence, RequestId, ServerId};
use tokio::time::Instant;

const SERVER_ID: ServerId = ServerId(1);

/// The engine's memory limit, which is low because the engine shares the application's process. The
/// half of it that the engine uses for tenant state is enough for a million buckets.
const MAX_MEMORY_BYTES: u64 = 256 << 20;

/// An in-process server with one API key. The local fallback and the test fleet both use it.
pub(crate) struct EmbeddedServer {
    engine: Arc<Engine>,
    worker: Worker,
    key_id: u64,
    credential: Credential,
    nonces: NonceSequence,
    /// The origin of the engine's monotonic clock.
    epoch: Instant,
    /// How far the engine's clock is ahead of tokio's. Nonzero only in the test fleet.
    clock_offset: Duration,
}

impl EmbeddedServer {
    pub fn new(key: &ApiKey) -> Self {
        let engine = Arc::new(Engine::new(Settings {
            // `handle_datagram` uses each datagram's own timestamp as the wall clock, so no
            // tolerance is needed, and dedup entries expire sooner without one.
            clock_tolerance: Duration::ZERO,
            max_memory_bytes: MAX_MEMORY_BYTES,
            ..Settings::small(SERVER_ID, rand::random())
        }));
        engine
            .set_keys(&[TenantKey::new(key.clone(), None)])
            .expect("a single key cannot conflict with another");

        Self {
            worker: Worker::new(engine.clone(), 0, NonceSequence::random()),
            engine,
            key_id: key.id().0,
            credential: Credential::new(key),
            nonces: NonceSequence::random(),
            epoch: Instant::now(),
            clock_offset: Duration::ZERO,
        }
    }

    /// Handles a sealed datagram as a server would, and returns the sealed reply, if there is one.
    pub fn handle_datagram(&mut self, datagram: &mut [u8]) -> Option<Vec<u8>> {
        let header = Header::decode(datagram).ok()?;
        let now = self.read_clock(header.timestamp_ms);
        self.engine.sweep(now);

        let mut reply = None;
        self.worker
            .handle_datagrams(now, [((), datagram)], |(), bytes| {
                reply = Some(bytes.to_vec());
            });
        reply
    }

    /// Handles `pdu` under `request_id`, which must be new. Returns the reply PDU, if there is one.
    pub fn handle_pdu(&mut self, request_id: RequestId, pdu: &[u8]) -> Option<Vec<u8>> {
        let header = Header {
            sender: self.key_id,
            request_id,
            timestamp_ms: self.epoch.elapsed().as_millis() as u64,
            keep_port: false,
        };
        let mut datagram = Vec::new();
        self.credential
            .seal(&header, pdu, &mut self.nonces, &mut datagram);

        let mut sealed_reply = self.handle_datagram(&mut datagram)?;
        let reply_pdu = self.credential.open(&mut sealed_reply).ok()?;
        Some(reply_pdu.to_vec())
    }

    /// Removes expired state, and returns the number of buckets that remain.
    pub fn sweep_buckets(&self) -> u64 {
        self.engine.sweep(self.read_clock(0));
        let stats = self.engine.collect_stats();
        stats.tenants.iter().map(|tenant| tenant.buckets).sum()
    }

    /// Moves the engine's monotonic clock forward by `duration`.
    #[cfg(feature = "testing")]
    pub fn advance_clock(&mut self, duration: Duration) {
        self.clock_offset += duration;
    }

    /// Returns the engine's monotonic time, with `unix_ms` as the wall clock.
    fn read_clock(&self, unix_ms: u64) -> Now {
        Now::new(self.epoch.elapsed() + self.clock_offset, unix_ms)
    }
}
