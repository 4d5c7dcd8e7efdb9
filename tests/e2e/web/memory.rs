//! The gateway's bound on the bytes that all of its connections buffer.

use std::io::Write;
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use r_harness::{read_peak_resident_bytes, wait_until};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::fixture::GatewayFixture;
use super::http_client::HttpResponse;
use super::requests::{create_api_request, create_job_body};

#[test]
fn slow_callers_with_large_heads_are_evicted_and_large_requests_still_succeed() {
    // With the usual soft limit of 1,024 files, these connections would starve concurrent tests.
    let mut fd_limit = getrlimit(Resource::Nofile);
    fd_limit.current = fd_limit.maximum;
    setrlimit(Resource::Nofile, fd_limit).unwrap();

    let fixture = GatewayFixture::new();
    // On a slow machine, the default timeout would close the first connections before any eviction.
    let gateway = fixture.start_gateway("--idle-timeout 1h");
    let padding = " ".repeat(60_000);
    let initial_bytes = read_peak_resident_bytes(gateway.process.id());

    // The limit of 32 MiB holds 647 of these. Without it, they would occupy more than 170 MiB.
    let partial_head = format!("GET /healthz HTTP/1.1\r\nx-padding: a{padding}");
    let _slow_streams: Vec<_> = (0..3000)
        .map(|_| {
            let mut stream = TcpStream::connect(gateway.address).unwrap();
            // The write fails if the connection has already been evicted.
            let _ = stream.write_all(partial_head.as_bytes());
            stream
        })
        .collect();
    wait_until("the excess connections to be evicted", || {
        gateway.get_gateway_metric("memory_evicted_connections_total") >= 3000 - 647
    });
    let growth_bytes = read_peak_resident_bytes(gateway.process.id()) - initial_bytes;
    assert!(growth_bytes < 150 << 20, "{growth_bytes} bytes");

    let request = create_api_request("check", format!("{}{padding}", create_job_body(1)))
        .header("x-padding", &"a".repeat(60_000));
    assert_eq!(request.send_to(gateway.address).status, 200);
}

#[test]
fn body_in_one_byte_frames_does_not_retain_a_buffer_for_each_frame() {
    let fixture = GatewayFixture::new();
    let gateway = fixture.start_gateway("");
    let initial_bytes = read_peak_resident_bytes(gateway.process.id());

    // The delay makes each byte a separate frame. Retaining them would take a page each, 24 MiB.
    let body = format!("{}{}", create_job_body(1), " ".repeat(6000));
    let mut stream = TcpStream::connect(gateway.address).unwrap();
    stream.set_nodelay(true).unwrap();
    let head = format!(
        "POST /v1/check HTTP/1.0\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).unwrap();
    for byte in body.bytes() {
        stream.write_all(&[byte]).unwrap();
        sleep(Duration::from_micros(250));
    }

    assert_eq!(HttpResponse::read_from(&mut stream).status, 200);
    let growth_bytes = read_peak_resident_bytes(gateway.process.id()) - initial_bytes;
    assert!(growth_bytes < 10 << 20, "{growth_bytes} bytes");
}
