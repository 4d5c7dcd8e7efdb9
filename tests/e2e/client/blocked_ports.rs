//! A network that drops every datagram from a client's source port.

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use r_client::{Bucket, Client, Policy};
use r_harness::{Node, WAIT_TIMEOUT, find_free_address, generate_key, wait_until};

#[test]
fn client_recovers_by_replacing_its_socket() {
    let key = generate_key();
    let node = Node::start(&key);
    let node_address = node.address();
    let relay_address = find_free_address();
    let relay = UdpSocket::bind(relay_address).unwrap();
    relay.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();

    // Relays the datagrams of every source except the first.
    thread::spawn(move || {
        let mut buffer = [0; 1500];
        let mut blocked_address = None;
        let mut client_address = node_address;
        while let Ok((size, source)) = relay.recv_from(&mut buffer) {
            if source == node_address {
                let _ = relay.send_to(&buffer[..size], client_address);
            } else if source != *blocked_address.get_or_insert(source) {
                client_address = source;
                let _ = relay.send_to(&buffer[..size], node_address);
            }
        }
    });

    let policy = Policy {
        unit: Duration::from_millis(100),
        ..Policy::default()
    };
    let client = Client::builder(key)
        .servers([relay_address])
        .policy(policy)
        .build_blocking()
        .unwrap();
    let bucket = Bucket::per_hour("job", 100);

    assert!(client.check(&bucket).is_err());
    wait_until("a decision", || client.check(&bucket).is_ok());
    assert!(client.stats().socket_replacements > 0);
}
