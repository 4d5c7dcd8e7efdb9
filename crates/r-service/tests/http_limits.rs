//! The HTTP server's bounds on idle connections, slow clients and header size.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Request, Response};
use r_service::http::{ConnectionLimits, serve_http};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const GET: &str = "GET / HTTP/1.1\r\nconnection: close\r\n\r\n";

#[derive(Default)]
struct Signals {
    shutdown: Notify,
    blocked: Notify,
    unblock: Notify,
}

/// Responds with `hello`. A request for `/block` notifies `blocked`, then waits for `unblock`.
async fn start_server(limits: ConnectionLimits) -> (SocketAddr, Arc<Signals>, JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let signals = Arc::<Signals>::default();
    let service_signals = signals.clone();
    let shutdown_signals = signals.clone();
    let service = tower::service_fn(move |request: Request<_>| {
        let signals = service_signals.clone();
        async move {
            if request.uri() == "/block" {
                signals.blocked.notify_one();
                signals.unblock.notified().await;
            }
            Ok::<_, Infallible>(Response::new(String::from("hello")))
        }
    });
    let shutdown = async move { shutdown_signals.shutdown.notified().await };
    let server = tokio::spawn(serve_http(listener, service, limits, shutdown));
    (address, signals, server)
}

async fn connect_and_send(address: SocketAddr, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// Returns all that arrives before the server closes or resets the connection.
async fn read_until_closed(stream: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(TEST_TIMEOUT, stream.read_to_end(&mut bytes))
        .await
        .expect("the connection is still open");
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn new_connection_evicts_the_longest_idle_one() {
    let limits = ConnectionLimits {
        max_connections: 4,
        ..ConnectionLimits::default()
    };
    let (address, ..) = start_server(limits).await;
    let mut idle_streams = Vec::new();
    for _ in 0..20 {
        idle_streams.push(connect_and_send(address, "GET /").await);
    }
    let mut client = connect_and_send(address, GET).await;
    assert!(read_until_closed(&mut client).await.ends_with("hello"));
    for stream in &mut idle_streams[..17] {
        assert_eq!(read_until_closed(stream).await, "");
    }
}

/// Sends a request with a head of 60 KB on a keep-alive connection, and waits for the response.
async fn send_large_request(stream: &mut TcpStream) {
    let head = format!("GET / HTTP/1.1\r\na: {}\r\n\r\n", "a".repeat(60_000));
    stream.write_all(head.as_bytes()).await.unwrap();

    let mut response = Vec::new();
    while !response.ends_with(b"hello") {
        let read = timeout(TEST_TIMEOUT, stream.read_buf(&mut response)).await;
        assert_ne!(read.unwrap().unwrap(), 0, "the connection was closed");
    }
}

#[tokio::test]
async fn buffer_limit_evicts_the_longest_idle_large_connections_only() {
    // Each large connection is charged about 52 KB, so three fit.
    let limits = ConnectionLimits {
        max_buffered_bytes: Some(200_000),
        idle_timeout: 2 * TEST_TIMEOUT,
        ..ConnectionLimits::default()
    };
    let (address, ..) = start_server(limits).await;
    let mut small = connect_and_send(address, &GET[..5]).await;
    let mut large_streams = Vec::new();
    for _ in 0..10 {
        let mut stream = connect_and_send(address, "").await;
        send_large_request(&mut stream).await;
        large_streams.push(stream);
    }

    for stream in &mut large_streams[..7] {
        assert_eq!(read_until_closed(stream).await, "");
    }
    // Further requests on a connection are not charged again.
    for _ in 0..5 {
        for stream in &mut large_streams[7..] {
            send_large_request(stream).await;
        }
    }
    small.write_all(&GET.as_bytes()[5..]).await.unwrap();
    assert!(read_until_closed(&mut small).await.ends_with("hello"));
}

#[tokio::test]
async fn buffer_limit_evicts_larger_connections_before_an_older_request_in_progress() {
    let limits = ConnectionLimits {
        max_buffered_bytes: Some(200_000),
        ..ConnectionLimits::default()
    };
    let (address, signals, _) = start_server(limits).await;
    let padding = "a".repeat(9000);
    let head = format!("GET /block HTTP/1.1\r\nconnection: close\r\na: {padding}\r\n\r\n");
    let mut oldest = connect_and_send(address, &head).await;
    signals.blocked.notified().await;

    let mut large_streams = Vec::new();
    for _ in 0..5 {
        let mut stream = connect_and_send(address, "").await;
        send_large_request(&mut stream).await;
        large_streams.push(stream);
    }
    assert_eq!(read_until_closed(&mut large_streams[0]).await, "");

    signals.unblock.notify_one();
    assert!(read_until_closed(&mut oldest).await.ends_with("hello"));
}

#[tokio::test]
async fn partial_request_does_not_restart_the_idle_timer() {
    let limits = ConnectionLimits {
        idle_timeout: Duration::from_millis(200),
        ..ConnectionLimits::default()
    };
    let (address, ..) = start_server(limits).await;
    let mut slow = connect_and_send(address, "GET /").await;
    let write_until_closed = async {
        while slow.write_all(b"a").await.is_ok() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TEST_TIMEOUT, write_until_closed)
        .await
        .expect("the connection is still open");
}

#[tokio::test]
async fn oversized_head_gets_status_431() {
    let (address, ..) = start_server(ConnectionLimits::default()).await;
    let head = format!("GET / HTTP/1.1\r\na: {}\r\n\r\n", "a".repeat(66_000));
    let response = read_until_closed(&mut connect_and_send(address, &head).await).await;
    assert!(response.starts_with("HTTP/1.1 431"), "{response}");
}

#[tokio::test]
async fn shutdown_closes_idle_connections_and_finishes_requests() {
    let limits = ConnectionLimits {
        shutdown_timeout: 2 * TEST_TIMEOUT,
        ..ConnectionLimits::default()
    };
    let (address, signals, server) = start_server(limits).await;
    let mut idle = connect_and_send(address, "").await;
    let mut busy = connect_and_send(address, "GET /block HTTP/1.1\r\n\r\n").await;
    signals.blocked.notified().await;
    signals.shutdown.notify_one();
    assert_eq!(read_until_closed(&mut idle).await, "");
    assert!(!server.is_finished());
    signals.unblock.notify_one();
    assert!(
        read_until_closed(&mut busy)
            .await
            .starts_with("HTTP/1.1 200")
    );
    timeout(TEST_TIMEOUT, server).await.unwrap().unwrap();
}
