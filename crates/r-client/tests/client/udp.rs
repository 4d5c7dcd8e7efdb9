//! The UDP transport, against a mock server on loopback.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use r_client::{ApiKey, Bucket, Builder, Client, Policy, Tracker};
use r_wire::{
    BucketId, Credential, Dialect, Header, KeyFormat, Message, Quotas, RequestId, TrackerId,
};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::{encode_grant, generate_default_key, generate_key, seal_reply};

/// A blocking socket that receives and replies only when the test calls it.
struct MockServer {
    key: ApiKey,
    socket: UdpSocket,
}

struct ReceivedRequest {
    source: SocketAddr,
    id: RequestId,
    pdu: Vec<u8>,
}

impl MockServer {
    fn new(key: ApiKey) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        Self { key, socket }
    }

    /// Configures a client of this server that sends each request once and waits for `timeout`.
    fn configure_client(&self, timeout: Duration) -> Builder {
        let policy = Policy {
            unit: timeout,
            replays: 0,
            final_units: 0,
            ..Policy::default()
        };
        Client::builder(self.key.clone())
            .servers([self.socket.local_addr().unwrap()])
            .policy(policy)
    }

    fn receive_request(&self) -> ReceivedRequest {
        let mut buffer = [0; 1200];
        let (length, source) = self.socket.recv_from(&mut buffer).unwrap();
        let datagram = &mut buffer[..length];

        let id = Header::decode(datagram).unwrap().request_id;
        let pdu = Credential::new(&self.key).open(datagram).unwrap().to_vec();
        ReceivedRequest { source, id, pdu }
    }

    /// Grants a request that [`spawn_check`] sent.
    fn send_grant(&self, request: &ReceivedRequest, keep_port: bool) {
        let pdu = encode_grant(&[BucketId::canonical(Dialect::B, b"name", 1000, 5)]);
        let datagram = seal_reply(&self.key, 1, request.id, keep_port, &pdu);
        self.socket.send_to(&datagram, request.source).unwrap();
    }
}

/// Spawns a `check` call. The task returns whether the call got a decision.
fn spawn_check(client: &Client) -> JoinHandle<bool> {
    let client = client.clone();
    tokio::spawn(async move { client.check(Bucket::per_second("name", 5)).await.is_ok() })
}

/// Lets the spawned calls run, and waits until their requests have been sent.
async fn send_spawned_requests(client: &Client) {
    tokio::task::yield_now().await;
    client.flush().await.unwrap();
}

#[tokio::test]
async fn descheduled_client_reads_buffered_replies_before_timing_out() {
    let server = MockServer::new(generate_default_key());
    let client = server
        .configure_client(Duration::from_millis(300))
        .build()
        .unwrap();
    let calls = [(); 100].map(|()| spawn_check(&client));
    while client.stats().requests < 100 {
        send_spawned_requests(&client).await;
    }

    // This blocks the runtime's only thread until well after the horizon.
    for _ in 0..100 {
        server.send_grant(&server.receive_request(), true);
    }
    std::thread::sleep(Duration::from_millis(400));

    for call in calls {
        assert!(call.await.unwrap());
    }
}

#[tokio::test]
async fn source_port_changes_on_request_and_previous_port_is_still_read() {
    let server = MockServer::new(generate_default_key());
    let client = server
        .configure_client(Duration::from_secs(2))
        .build()
        .unwrap();
    let [first_call, second_call] = [(); 2].map(|()| spawn_check(&client));
    send_spawned_requests(&client).await;
    let first_request = server.receive_request();
    let second_request = server.receive_request();

    server.send_grant(&first_request, false);
    assert!(first_call.await.unwrap());

    let third_call = spawn_check(&client);
    send_spawned_requests(&client).await;
    let third_request = std::iter::repeat_with(|| server.receive_request())
        .find(|request| request.id != first_request.id)
        .unwrap();
    assert_ne!(third_request.source, first_request.source);

    server.send_grant(&second_request, true);
    server.send_grant(&third_request, true);
    assert!(second_call.await.unwrap());
    assert!(third_call.await.unwrap());
}

/// A server selects its worker by source port, and datagrams stay in order only within one worker.
#[tokio::test(start_paused = true)]
async fn source_port_is_kept_for_one_second_without_replies_and_then_replaced() {
    let server = MockServer::new(generate_default_key());
    let client = server
        .configure_client(Duration::from_millis(300))
        .build()
        .unwrap();

    // The first miss is at 300 ms, so the socket times out with the fifth, at 1.5 s.
    let mut sources = Vec::new();
    for _ in 0..5 {
        assert!(!spawn_check(&client).await.unwrap());
        sources.push(server.receive_request().source);
    }
    assert_eq!(sources, [sources[0]; 5]);

    let call = spawn_check(&client);
    send_spawned_requests(&client).await;
    let mut request = server.receive_request();
    assert_ne!(request.source, sources[0]);
    assert_eq!(client.stats().socket_replacements, 1);

    // A reply is still accepted on the old socket.
    tokio::time::resume();
    request.source = sources[0];
    server.send_grant(&request, true);
    assert!(call.await.unwrap());
}

/// Returns whether a socket is bound to `address`, from which the client sends.
fn is_port_open(address: SocketAddr) -> bool {
    UdpSocket::bind(address).is_err()
}

#[tokio::test]
async fn idle_client_closes_previous_socket_after_one_horizon() {
    let server = MockServer::new(generate_default_key());
    let horizon = Duration::from_secs(2);
    let client = server.configure_client(horizon).build().unwrap();
    let call = spawn_check(&client);
    send_spawned_requests(&client).await;
    let request = server.receive_request();

    let started_at = Instant::now();
    server.send_grant(&request, false);
    assert!(call.await.unwrap());

    while is_port_open(request.source) {
        assert!(started_at.elapsed() < Duration::from_secs(30));
        sleep(Duration::from_millis(10)).await;
    }
    assert!(started_at.elapsed() >= horizon);
}

#[test]
fn queued_sample_is_sent_at_shutdown_with_the_canonical_tracker_id() {
    for format in KeyFormat::ALL {
        let server = MockServer::new(generate_key(format, Quotas::default()));
        let builder = server.configure_client(Duration::from_millis(20));
        let tracker = Tracker::new("db")
            .ttl(Duration::from_millis(900))
            .max_samples(8)
            .min_samples(3)
            .buffer_size(64);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let client = runtime.block_on(async { builder.build().unwrap() });
        client.report(&tracker, Duration::from_millis(42)).unwrap();
        drop(runtime);

        let request = server.receive_request();
        let Ok(Message::Report(report)) = Message::decode(&request.pdu) else {
            panic!("expected a report PDU");
        };
        let sample = report.samples.iter().next().unwrap();
        let expected_id = TrackerId::canonical(format.dialect(), b"db", 900, 8, 64, 3);
        assert_eq!(sample.tracker.id, expected_id);
        assert_eq!(sample.observed_ms, 42);
    }
}
