//! An in-process fleet for application tests. It connects the real client to the real server
//! engine, without sockets.
//!
//! ```
//! # use std::time::Duration;
//! # use r_client::{Bucket, testing::TestFleet};
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), r_client::Error> {
//! let fleet = TestFleet::new();
//! let client = fleet.client();
//!
//! let bucket = Bucket::per_day("report", 1);
//! assert!(client.check(&bucket).await?.is_granted());
//! assert!(!client.check(&bucket).await?.is_granted());
//! fleet.advance(Duration::from_hours(24));
//! assert!(client.check(&bucket).await?.is_granted());
//! # Ok(()) }
//! ```

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::task::Context;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use r_wire::top::{Table, TopMessage};
use r_wire::{
    AmendmentAction, ApiKey, AuthMethod, Credential, Header, KeyFormat, Message, Quotas, Report,
    RequestId,
};

use crate::blocking;
use crate::builder::Builder;
use crate::client::{Client, ClientInner};
use crate::clock::Clock;
use crate::codec::Codec;
use crate::discovery::Discovery;
use crate::driver::Transport;
use crate::embedded::EmbeddedServer;
use crate::lease::HeldLeases;
use crate::tracker::Tracker;

/// The address under which clients list the embedded server. Nothing is sent to it.
const PLACEHOLDER_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// The engine's limit on the number of samples that one tracker uses.
const MAX_TRACKER_SAMPLES: u32 = 1024;

/// 2030-01-01T00:00:00Z.
const START_UNIX_TIME: Duration = Duration::from_secs(1_893_456_000);

/// An in-process fleet of one server, shared by any number of clients.
///
/// It uses tokio's clock, so it follows `tokio::time::pause`. Clones refer to the same fleet.
#[derive(Clone)]
pub struct TestFleet {
    key: ApiKey,
    clock: Clock,
    state: Arc<Mutex<FleetState>>,
}

struct FleetState {
    server: EmbeddedServer,
    credential: Credential,
    drops_requests: bool,
    drops_replies: bool,
    shed_fraction: f64,
    /// The fleet's clients, whose local clocks [`TestFleet::advance`] also moves.
    clients: Vec<Weak<ClientInner>>,
}

/// Passes one client's datagrams directly to the embedded server.
struct InMemoryTransport {
    fleet: Arc<Mutex<FleetState>>,
    requests: Vec<Vec<u8>>,
    replies: Vec<Vec<u8>>,
}

impl TestFleet {
    /// Creates an empty fleet with a new key that has the default quotas.
    pub fn new() -> Self {
        let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default())
            .expect("every key format can encode the default quotas");
        Self::with_key(key)
    }

    /// Creates an empty fleet that uses the dialect and quotas of `key`.
    pub fn with_key(key: ApiKey) -> Self {
        let state = Arc::new(Mutex::new(FleetState {
            server: EmbeddedServer::new(&key),
            credential: Credential::new(&key),
            drops_requests: false,
            drops_replies: false,
            shed_fraction: 0.0,
            clients: Vec::new(),
        }));
        Self {
            key,
            clock: Clock::new_virtual(START_UNIX_TIME),
            state,
        }
    }

    /// Creates a client of this fleet.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime.
    pub fn client(&self) -> Client {
        self.client_with(|builder| builder)
    }

    /// Creates a client of this fleet, with the policy and options that `configure` sets.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime, or if the policy is invalid.
    pub fn client_with(&self, configure: impl FnOnce(Builder) -> Builder) -> Client {
        let transport = InMemoryTransport {
            fleet: self.state.clone(),
            requests: Vec::new(),
            replies: Vec::new(),
        };
        let discovery = Discovery::from_server_list(&[PLACEHOLDER_ADDRESS.to_string()], None)
            .expect("a socket address is a valid server list entry");
        let client = configure(Client::builder(self.key.clone()))
            .build_with_transport(transport, discovery, self.clock.clone())
            .unwrap_or_else(|error| panic!("{error}"));

        let mut state = self.state.lock();
        state.clients.retain(|client| client.strong_count() > 0);
        state.clients.push(Arc::downgrade(&client.inner));
        client
    }

    /// Creates a blocking client of this fleet.
    ///
    /// # Panics
    ///
    /// Panics if the client's thread fails to start.
    pub fn blocking_client(&self) -> blocking::Client {
        let fleet = self.clone();
        blocking::Client::spawn_runtime_thread(move || Ok(fleet.client()))
            .unwrap_or_else(|error| panic!("{error}"))
    }

    /// Advances the clock that expires tokens, leases and latency samples and that selects calendar
    /// periods by `duration`, in the fleet and in each client. Callers that wait in
    /// [`acquire`](Client::acquire) retry.
    ///
    /// A [`LeaseGuard`](crate::LeaseGuard) keeps its leases, as if it had renewed them meanwhile,
    /// unless the fleet is silent or drops replies. To simulate a holder that has crashed, call
    /// [`detach`](crate::LeaseGuard::detach).
    pub fn advance(&self, duration: Duration) {
        let mut state = self.state.lock();
        let is_reachable = !state.drops_requests && !state.drops_replies;
        let clients: Vec<_> = state.clients.iter().filter_map(Weak::upgrade).collect();

        // Deadlines are extended first, so that no other thread observes a loss.
        let mut renewals = Vec::new();
        for client in &clients {
            for held in client.remote.leases.list_held_leases() {
                let is_local = client
                    .fallback
                    .local
                    .renew_leases(held.ticket, &held.leases)
                    > 0;
                let is_renewed = (is_local || is_reachable) && !held.is_lost();
                if is_renewed {
                    held.record_renewal(self.clock.now() + duration);
                }
                renewals.push((client, held, is_renewed, is_local));
            }
        }

        state.server.advance_clock(duration);
        self.clock.advance(duration);
        for client in &clients {
            client.fallback.local.advance_clock(duration);
            client.remote.write_backs.advance_clock(duration);
        }

        for (client, held, is_renewed, is_local) in renewals {
            if is_renewed && is_local {
                client
                    .fallback
                    .local
                    .store_leases(held.ticket, &held.leases);
            } else if is_renewed {
                self.renew_in_server(&mut state.server, &held);
            }
            held.wake_waiters();
        }
        for client in &clients {
            client.remote.leases.wake_scheduler();
            client.wait_queues.resume_all_queues();
        }
    }

    /// Returns the wall clock by which the fleet's clients select calendar periods. It starts at
    /// 2030-01-01T00:00:00Z, so that tests do not depend on when they run.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.clock.unix_ms())
    }

    /// Sets the [wall clock](Self::now), forward or backward. Unlike [`advance`](Self::advance),
    /// this expires nothing, so it also simulates a client whose clock is wrong.
    pub fn set_time(&self, time: SystemTime) {
        let unix_time = time.duration_since(SystemTime::UNIX_EPOCH);
        self.clock.set_unix_time(unix_time.unwrap_or_default());
        self.advance(Duration::ZERO);
    }

    /// Fills `tracker` with samples of `latency`. They expire after the tracker's TTL.
    ///
    /// # Panics
    ///
    /// Panics if the tracker's TTL is invalid.
    pub fn set_latency(&self, tracker: &Tracker, latency: Duration) {
        let sample = Codec::new(&self.key, 0, true)
            .build_sample(tracker, latency)
            .unwrap_or_else(|error| panic!("{error}"));
        let mut pdu = Vec::new();
        Report::encode(self.key.format().dialect(), &[sample], &mut pdu);

        let mut state = self.state.lock();
        for _ in 0..tracker.max_samples.min(MAX_TRACKER_SAMPLES) {
            state.server.handle_pdu(RequestId(rand::random()), &pdu);
        }
    }

    /// Simulates an outage. While `is_unresponsive` is true, the fleet drops every datagram: it
    /// charges nothing and sends no reply.
    pub fn set_silent(&self, is_unresponsive: bool) {
        self.state.lock().drops_requests = is_unresponsive;
    }

    /// Simulates a one-way network fault. While `drops_replies` is true, the fleet decides and
    /// charges as usual, but no reply arrives.
    pub fn set_drops_replies(&self, drops_replies: bool) {
        self.state.lock().drops_replies = drops_replies;
    }

    /// Simulates overload. The fleet drops `fraction`, from 0 to 1, of all requests and reports,
    /// selected by their IDs. Like a real fleet, it never sheds an amendment or
    /// [`top`](Client::top).
    pub fn set_shed_fraction(&self, fraction: f64) {
        self.state.lock().shed_fraction = fraction;
    }

    fn renew_in_server(&self, server: &mut EmbeddedServer, held: &HeldLeases) {
        let codec = Codec::new(&self.key, 0, true);
        let action = AmendmentAction::Renew {
            id: held.ticket.get_remote_lease_id(),
            is_held: true,
        };
        let mut pdu = Vec::new();
        codec
            .build_amendment(action, &held.leases)
            .and_then(|request| codec.encode_amendment(&request, &mut pdu))
            .expect("leases that have been granted are valid");
        server.handle_pdu(RequestId(rand::random()), &pdu);
    }
}

impl FleetState {
    fn should_shed(&self, datagram: &[u8]) -> bool {
        // The first byte of a request ID is uniformly distributed.
        let is_selected = Header::decode(datagram)
            .is_ok_and(|header| f64::from(header.request_id.0[0]) < self.shed_fraction * 256.0);
        is_selected
            && self
                .credential
                .open(&mut datagram.to_vec())
                .is_ok_and(|pdu| {
                    let is_table_query = matches!(TopMessage::decode(pdu),
                        Ok(TopMessage::Query(query)) if query.table != Table::Unnamed);
                    !is_table_query
                        && !Message::decode(pdu).is_ok_and(|message| message.has_only_amendments())
                })
    }
}

impl Default for TestFleet {
    fn default() -> Self {
        Self::new()
    }
}

impl Transport for InMemoryTransport {
    fn queue_datagram(&mut self, _destination: SocketAddr, datagram: &[u8]) {
        self.requests.push(datagram.to_vec());
    }

    fn send_queued(&mut self) -> usize {
        let mut fleet = self.fleet.lock();
        for mut request in self.requests.drain(..) {
            if !fleet.drops_requests && !fleet.should_shed(&request) {
                let reply = fleet.server.handle_datagram(&mut request);
                self.replies.extend(reply.filter(|_| !fleet.drops_replies));
            }
        }
        0
    }

    fn receive_batch(&mut self, _context: &mut Context, _force_read: bool) -> bool {
        !self.replies.is_empty()
    }

    fn needs_poll(&self) -> bool {
        !self.replies.is_empty()
    }

    fn process_batch(&mut self, mut handle_datagram: impl FnMut(SocketAddr, &mut [u8])) {
        for mut reply in self.replies.drain(..) {
            handle_datagram(PLACEHOLDER_ADDRESS, &mut reply);
        }
    }
}
