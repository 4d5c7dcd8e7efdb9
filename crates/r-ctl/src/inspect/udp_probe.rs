//! A UDP probe of one node, using empty requests that charge nothing and are valid for every key.
//!
//! `doctor` uses this instead of `Client::probe` because it must see ICMP errors, time each
//! datagram separately, and send timestamps that differ from the local clock.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use r_wire::{
    ApiKey, Credential, Header, MAX_DATAGRAM_BYTES, NonceSequence, Options, Request, RequestId,
    ServerId,
};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time;

use super::clock::get_unix_time_ms;

/// The minimum of this many round trips excludes most local scheduling delay.
const ROUND_TRIP_SAMPLES: usize = 5;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Less than twice a node's default clock tolerance, so that every offset in the scanned range is
/// within the tolerance of some step.
const CLOCK_SCAN_STEP_MS: i64 = 8000;
/// Covers ten minutes in each direction.
const CLOCK_SCAN_STEPS: i64 = 75;

/// The measurements from one authenticated reply.
#[derive(Clone, Copy)]
pub struct ProbeReply {
    pub server_id: ServerId,
    pub round_trip: Duration,
    /// The node's clock minus the local clock, without correction for network delay.
    pub clock_offset_ms: i64,
}

/// A socket and a key for probing one node.
pub struct UdpProbe {
    key: ApiKey,
    credential: Credential,
    nonces: NonceSequence,
    /// Connected to the node, so that it receives ICMP errors.
    socket: UdpSocket,
    /// The send time of each request that has no reply yet.
    send_times: HashMap<RequestId, Instant>,
}

impl UdpProbe {
    pub async fn connect(key: &ApiKey, node_address: SocketAddr) -> io::Result<Self> {
        let wildcard: IpAddr = match node_address {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((wildcard, 0)).await?;
        socket.connect(node_address).await?;

        Ok(Self {
            key: key.clone(),
            credential: Credential::new(key),
            nonces: NonceSequence::random(),
            socket,
            send_times: HashMap::new(),
        })
    }

    /// Returns the fastest of up to [`ROUND_TRIP_SAMPLES`] replies, or `None` if none arrives
    /// within `timeout`.
    pub async fn measure_round_trip(
        &mut self,
        timeout: Duration,
    ) -> io::Result<Option<ProbeReply>> {
        let start = Instant::now();
        let mut replies = Vec::new();
        while replies.len() < ROUND_TRIP_SAMPLES && start.elapsed() < timeout {
            self.send_request(0).await?;
            if let Ok(reply) = time::timeout(RETRY_INTERVAL, self.receive_reply()).await {
                replies.push(reply?);
            }
        }

        Ok(replies.into_iter().min_by_key(|reply| reply.round_trip))
    }

    /// Sends requests with a range of past and future timestamps, to detect a node that drops
    /// requests because of clock skew. Returns the first reply within `timeout`, if any.
    pub async fn scan_clock_offsets(
        &mut self,
        timeout: Duration,
    ) -> io::Result<Option<ProbeReply>> {
        for step in 1..=CLOCK_SCAN_STEPS {
            self.send_request(step * CLOCK_SCAN_STEP_MS).await?;
            self.send_request(-step * CLOCK_SCAN_STEP_MS).await?;
            // Pace the requests, because one burst could overflow a small socket buffer.
            time::sleep(Duration::from_millis(1)).await;
        }

        time::timeout(timeout, self.receive_reply())
            .await
            .ok()
            .transpose()
    }

    /// Sends a request with no buckets and no guards, which a node always grants. Its timestamp is
    /// the local time plus `timestamp_offset_ms`.
    async fn send_request(&mut self, timestamp_offset_ms: i64) -> io::Result<()> {
        let dialect = self.key.format().dialect();
        let dedup_ttl_ms = self.key.quotas().dedup_ttl_ms;
        let options = Options::default();
        let mut pdu = Vec::new();
        Request::encode(dialect, dedup_ttl_ms, &[], &[], None, options, &mut pdu);

        let header = Header {
            sender: self.key.id().0,
            request_id: RequestId(rand::random()),
            timestamp_ms: get_unix_time_ms().saturating_add_signed(timestamp_offset_ms),
            keep_port: true,
        };
        let mut datagram = Vec::new();
        self.credential
            .seal(&header, &pdu, &mut self.nonces, &mut datagram);

        self.send_times.insert(header.request_id, Instant::now());
        self.socket.send(&datagram).await?;
        Ok(())
    }

    /// Waits for an authenticated reply to a pending request, ignoring all other datagrams.
    async fn receive_reply(&mut self) -> io::Result<ProbeReply> {
        let mut buffer = [0; MAX_DATAGRAM_BYTES];
        loop {
            let size = tokio::select! {
                size = self.socket.recv(&mut buffer) => size?,
                error = wait_for_socket_error(&self.socket) => return Err(error?),
            };

            let datagram = &mut buffer[..size];
            if let Ok(header) = Header::decode(datagram)
                && self.credential.open(datagram).is_ok()
                && let Some(send_time) = self.send_times.remove(&header.request_id)
            {
                return Ok(ProbeReply {
                    server_id: ServerId(header.sender),
                    round_trip: send_time.elapsed(),
                    clock_offset_ms: header.timestamp_ms.wrapping_sub(get_unix_time_ms()) as i64,
                });
            }
        }
    }
}

/// Waits until `socket` has a pending error, such as an ICMP port unreachable, and returns it.
async fn wait_for_socket_error(socket: &UdpSocket) -> io::Result<io::Error> {
    socket
        .async_io(Interest::ERROR, || {
            socket.take_error()?.ok_or(io::ErrorKind::WouldBlock.into())
        })
        .await
}
