//! A UDP relay that drops, duplicates and reorders datagrams. It does not need root.

use std::collections::HashSet;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use r_wire::{ApiKey, Credential, Header, MAX_DATAGRAM_BYTES, Message, RequestId};

/// The longest time that a datagram is delayed so that a later one can be sent before it.
const MAX_DELAY: Duration = Duration::from_millis(10);

/// Relays between one client and one node, with faults in both directions.
///
/// It drops at most one datagram for each request ID, so a client that follows the delivery policy
/// still gets a reply. It never drops a report, because clients do not retransmit reports.
pub struct LossyRelay {
    address: SocketAddr,
    stats: Arc<Mutex<RelayStats>>,
}

/// The faults that a [`LossyRelay`] has injected.
#[derive(Clone, Copy, Debug, Default)]
pub struct RelayStats {
    /// Requests and replies that it dropped.
    pub dropped: u32,
    /// Datagrams that it sent twice.
    pub duplicated: u32,
    /// Datagrams that it sent after a later one.
    pub reordered: u32,
}

#[derive(Clone)]
struct Packet {
    destination: SocketAddr,
    datagram: Vec<u8>,
}

impl LossyRelay {
    /// Starts relaying to the node at `node_address`, which serves `key`.
    pub fn start(key: &ApiKey, node_address: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        let credential = Credential::new(key);
        let stats = Arc::default();

        let weak_stats = Arc::downgrade(&stats);
        thread::spawn(move || relay_datagrams(&socket, node_address, &credential, &weak_stats));
        Self { address, stats }
    }

    /// The address that the client should send to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The faults injected so far.
    pub fn stats(&self) -> RelayStats {
        *self.stats.lock().unwrap()
    }
}

/// Runs until the [`LossyRelay`] that owns `stats` is dropped.
fn relay_datagrams(
    socket: &UdpSocket,
    node_address: SocketAddr,
    credential: &Credential,
    stats: &Weak<Mutex<RelayStats>>,
) {
    socket.set_read_timeout(Some(MAX_DELAY)).unwrap();
    // The client's first datagram replaces this before any reply can arrive.
    let mut client_address = node_address;
    let mut delayed_packet: Option<Packet> = None;
    let mut dropped_ids = HashSet::<RequestId>::new();
    let mut buffer = [0; MAX_DATAGRAM_BYTES];

    while let Some(stats) = stats.upgrade() {
        let received = socket.recv_from(&mut buffer);
        let mut stats = stats.lock().unwrap();
        let mut outgoing: Vec<Packet> = delayed_packet.take().into_iter().collect();

        if let Ok((length, source)) = received {
            let destination = if source == node_address {
                client_address
            } else {
                client_address = source;
                node_address
            };
            let packet = Packet {
                destination,
                datagram: buffer[..length].to_vec(),
            };
            let request_id = Header::decode(&packet.datagram).unwrap().request_id;
            let pdu = credential.open(&mut buffer[..length]).unwrap();
            let is_report = matches!(Message::decode(pdu), Ok(Message::Report(_)));

            let may_drop = !is_report && !dropped_ids.contains(&request_id);
            if may_drop && rand::random_ratio(1, 3) {
                stats.dropped += 1;
                dropped_ids.insert(request_id);
            } else if is_report || rand::random_ratio(1, 3) {
                stats.duplicated += 1;
                outgoing.push(packet.clone());
                delayed_packet = Some(packet);
            } else if outgoing.is_empty() {
                delayed_packet = Some(packet);
            } else {
                stats.reordered += 1;
                outgoing.insert(0, packet);
            }
        }

        for packet in outgoing {
            socket
                .send_to(&packet.datagram, packet.destination)
                .unwrap();
        }
    }
}
