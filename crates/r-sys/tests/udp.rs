//! Tests of batched UDP I/O against the real kernel, over loopback.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use r_sys::{RecvBatch, Route, SendBatch};

const READ_TIMEOUT: Duration = Duration::from_secs(20);
const LOOPBACK_V4: &str = "127.0.0.1:0";
const LOOPBACK_V6: &str = "[::1]:0";

fn with_read_timeout(socket: UdpSocket) -> UdpSocket {
    socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
    socket
}

/// Binds a socket that receives a GSO batch as one message.
fn bind_with_gro(address: &str) -> UdpSocket {
    with_read_timeout(r_sys::bind(address.parse().unwrap()).unwrap())
}

/// Binds an ordinary socket, as the official clients do.
fn bind_without_gro(address: &str) -> UdpSocket {
    with_read_timeout(UdpSocket::bind(address).unwrap())
}

fn get_address(socket: &UdpSocket) -> SocketAddr {
    socket.local_addr().unwrap()
}

/// Builds one datagram of each of `sizes`, with contents that depend on its index.
fn build_datagrams(sizes: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    sizes
        .into_iter()
        .enumerate()
        .map(|(index, size)| (index..index + size).map(|byte| byte as u8).collect())
        .collect()
}

fn send_datagrams(socket: &UdpSocket, route: Route, datagrams: &[Vec<u8>]) {
    let mut batch = SendBatch::default();
    for datagram in datagrams {
        batch.push(route, datagram);
    }

    assert_eq!(batch.flush(socket), 0);
    assert!(batch.is_empty());
}

/// Receives at least `count` datagrams, and returns their routes and contents.
fn receive_datagrams(socket: &UdpSocket, count: usize) -> (Vec<Route>, Vec<Vec<u8>>) {
    let mut batch = RecvBatch::new(4);
    let mut routes = Vec::new();
    let mut datagrams = Vec::new();
    while datagrams.len() < count {
        batch.receive(socket).unwrap();
        for (route, datagram) in batch.datagrams() {
            routes.push(route);
            datagrams.push(datagram.to_vec());
        }
    }
    (routes, datagrams)
}

/// Sends `sent` over IPv4 and IPv6, to receivers with and without GRO.
fn assert_delivered_unchanged(sent: &[Vec<u8>]) {
    for loopback in [LOOPBACK_V4, LOOPBACK_V6] {
        for receiver in [bind_with_gro(loopback), bind_without_gro(loopback)] {
            let sender = bind_with_gro(loopback);
            send_datagrams(&sender, get_address(&receiver).into(), sent);

            let (routes, received) = receive_datagrams(&receiver, sent.len());
            assert_eq!(received, sent);
            assert_eq!(routes, vec![get_address(&sender).into(); sent.len()]);
        }
    }
}

#[test]
fn datagrams_beyond_the_gso_segment_limit_are_delivered() {
    assert_delivered_unchanged(&build_datagrams([112; 130]));
}

#[test]
fn datagrams_beyond_the_gso_size_limit_are_delivered() {
    assert_delivered_unchanged(&build_datagrams([1200; 60]));
}

#[test]
fn mixed_sizes_preserve_datagram_boundaries() {
    let sizes = [100, 100, 40, 40, 100, 60, 1200, 1, 1, 50, 25];
    assert_delivered_unchanged(&build_datagrams(sizes));
}

#[test]
fn messages_beyond_the_sendmmsg_limit_are_delivered() {
    assert_delivered_unchanged(&build_datagrams(1..=100));
}

#[test]
fn empty_datagrams_are_delivered() {
    assert_delivered_unchanged(&build_datagrams([0, 0, 10, 10, 0, 10]));
}

#[test]
fn invalid_destination_does_not_block_other_destinations() {
    let sender = bind_with_gro(LOOPBACK_V4);
    let receiver = bind_with_gro(LOOPBACK_V4);
    let valid = get_address(&receiver);
    // The kernel rejects port 0, and an IPv6 destination on an IPv4 socket.
    let port_zero: SocketAddr = LOOPBACK_V4.parse().unwrap();
    let ipv6: SocketAddr = LOOPBACK_V6.parse().unwrap();
    let destinations = [port_zero, valid, port_zero, port_zero, valid, valid, ipv6];
    let sent = build_datagrams([50; 7]);

    let mut batch = SendBatch::default();
    for (destination, datagram) in destinations.into_iter().zip(&sent) {
        batch.push(destination.into(), datagram);
    }
    assert_eq!(batch.flush(&sender), 4);

    let (_, received) = receive_datagrams(&receiver, 3);
    assert_eq!(received, [1, 4, 5].map(|index| sent[index].clone()));
}

#[test]
fn failed_receive_clears_the_previous_batch() {
    let socket = bind_with_gro(LOOPBACK_V4);
    let mut batch = RecvBatch::new(1);
    socket.send_to(b"once", get_address(&socket)).unwrap();
    batch.receive(&socket).unwrap();
    assert!(batch.is_full());

    socket.set_nonblocking(true).unwrap();
    let error = batch.receive(&socket).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    assert_eq!(batch.datagrams().count(), 0);
}

#[test]
fn second_server_cannot_bind_the_same_port() {
    for loopback in [LOOPBACK_V4, LOOPBACK_V6] {
        for (first_count, second_count) in [(1, 1), (1, 3), (3, 1), (3, 3)] {
            let first_sockets =
                r_sys::bind_reuseport(loopback.parse().unwrap(), first_count, false).unwrap();
            let address = get_address(&first_sockets[0]);

            let error = r_sys::bind_reuseport(address, second_count, false).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddrInUse);
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use socket2::SockRef;

    use super::*;

    fn bind_wildcard(address: &str, dual_stack: bool) -> UdpSocket {
        let mut sockets = r_sys::bind_reuseport(address.parse().unwrap(), 1, dual_stack).unwrap();
        with_read_timeout(sockets.remove(0))
    }

    /// Sends a GSO batch to `server` at `ip`, echoes it, and asserts that the echo's source is
    /// `ip`.
    fn assert_replies_from(server: &UdpSocket, ip: &str) {
        let destination = SocketAddr::new(ip.parse().unwrap(), get_address(server).port());
        let client = bind_with_gro(match destination {
            SocketAddr::V4(_) => LOOPBACK_V4,
            SocketAddr::V6(_) => LOOPBACK_V6,
        });
        let sent = build_datagrams([80; 3]);
        send_datagrams(&client, destination.into(), &sent);

        let (routes, received) = receive_datagrams(server, 3);
        send_datagrams(server, routes[0], &received);

        let (echo_routes, echoed) = receive_datagrams(&client, 3);
        assert_eq!(echo_routes, [destination.into(); 3]);
        assert_eq!(echoed, sent);
    }

    #[test]
    fn wildcard_socket_replies_from_the_destination_address() {
        let server = bind_wildcard("0.0.0.0:0", false);
        assert_replies_from(&server, "127.0.0.2");
        assert_replies_from(&server, "127.0.0.1");
    }

    #[test]
    fn dual_stack_socket_serves_ipv4_and_ipv6() {
        let server = bind_wildcard("[::]:0", true);
        assert_replies_from(&server, "127.0.0.2");
        assert_replies_from(&server, "::1");
    }

    #[test]
    fn ipv6_wildcard_is_ipv6_only_without_dual_stack() {
        let server = bind_wildcard("[::]:0", false);
        assert!(SockRef::from(&server).only_v6().unwrap());
        assert_replies_from(&server, "::1");
    }

    #[test]
    fn gso_batch_is_received_as_one_message() {
        let socket = bind_with_gro(LOOPBACK_V4);
        let sent = build_datagrams([112; 64]);
        send_datagrams(&socket, get_address(&socket).into(), &sent);

        let mut batch = RecvBatch::new(1);
        batch.receive(&socket).unwrap();
        assert_eq!(batch.datagrams().count(), 64);
    }

    #[test]
    fn reuseport_distributes_sources_across_all_sockets() {
        let sockets = r_sys::bind_reuseport(LOOPBACK_V4.parse().unwrap(), 3, false).unwrap();
        assert_eq!(sockets.len(), 3);

        let sources: Vec<_> = (0..100).map(|_| bind_without_gro(LOOPBACK_V4)).collect();
        for source in &sources {
            source.send_to(b"hello", get_address(&sockets[0])).unwrap();
        }

        for socket in sockets {
            let (_, received) = receive_datagrams(&with_read_timeout(socket), 1);
            assert_eq!(received[0], b"hello");
        }
    }

    #[test]
    fn receive_buffer_overflow_increases_the_drop_count() {
        let sender = bind_without_gro(LOOPBACK_V4);
        let receiver = bind_with_gro(LOOPBACK_V4);
        SockRef::from(&receiver).set_recv_buffer_size(8192).unwrap();
        assert_eq!(r_sys::get_recv_buffer_bytes(&receiver).unwrap(), 8192);
        assert_eq!(r_sys::get_drop_count(&receiver).unwrap(), 0);

        for _ in 0..100 {
            sender.send_to(&[0; 1000], get_address(&receiver)).unwrap();
        }

        let drop_count = r_sys::get_drop_count(&receiver).unwrap();
        assert!((1..100).contains(&drop_count), "drop count: {drop_count}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn packet_has_its_arrival_time_and_the_drop_count_at_that_time() {
    let read_wall_clock = || std::time::UNIX_EPOCH.elapsed().unwrap();
    // A wildcard IPv6 socket receives the largest set of control messages.
    let mut sockets = r_sys::bind_reuseport("[::]:0".parse().unwrap(), 1, false).unwrap();
    let receiver = with_read_timeout(sockets.remove(0));
    r_sys::enable_arrival_info(&receiver).unwrap();
    socket2::SockRef::from(&receiver)
        .set_recv_buffer_size(4096)
        .unwrap();
    let sender = bind_without_gro(LOOPBACK_V6);
    let destination = SocketAddr::new(get_address(&sender).ip(), get_address(&receiver).port());

    let mut recv_batch = RecvBatch::new(64);
    for _ in 0..64 {
        sender.send_to(&[0; 1000], destination).unwrap();
    }
    recv_batch.receive(&receiver).unwrap();
    let expected_drop_count = 64 - recv_batch.packet_count() as u32;
    assert!(expected_drop_count > 0);

    let earliest = read_wall_clock();
    let mut send_batch = SendBatch::default();
    send_batch.push(destination.into(), &[1; 100]);
    send_batch.push(destination.into(), &[2; 100]);
    assert_eq!(send_batch.flush(&sender), 0);
    recv_batch.receive(&receiver).unwrap();

    let packet = recv_batch.packets().next().unwrap();
    assert_eq!(packet.datagram_count(), 2);
    assert_eq!(packet.route.local, Some(destination.ip()));
    assert_eq!(packet.arrival.drop_count, expected_drop_count);
    assert!((earliest..=read_wall_clock()).contains(&packet.arrival.timestamp.unwrap()));
}
