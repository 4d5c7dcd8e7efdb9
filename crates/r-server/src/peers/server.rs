//! The inbound side of peer connections, which authenticates peers and responds to their requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use r_fleet::{PeerRequest, PeerResponse, ResponseStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tracing::debug;

use super::assignments::{Greeting, send_assignments};
use super::channel::{Channel, ChannelError, MAX_REQUEST_BYTES};
use super::membership::AddressReport;
use super::pacing::{is_bulk_chunk, yield_after_response};
use super::stats::PeerStats;
use crate::config::MAX_PEERS;
use crate::credentials::{KeyStore, SecretStore};
use crate::runtime::{Core, clock};

/// The limit on unauthenticated connections. A new one evicts the oldest, so that idle connections
/// cannot lock out a peer.
const MAX_HANDSHAKES: usize = 128;
/// The limit on authenticated connections. It allows for each peer's stale connections.
const MAX_CONNECTIONS: usize = 4 * MAX_PEERS;
/// Bounds each read and write. A live peer sends several requests per second.
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// The delay after an `accept` error such as `EMFILE`, which would otherwise repeat immediately.
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(50);

/// Serves the peer protocol on a node's TCP listeners.
pub struct PeerServer {
    pub core: Arc<Core>,
    pub key_store: Arc<KeyStore>,
    pub secret_store: Arc<SecretStore>,
    pub stats: Arc<PeerStats>,
    /// Passes the callback address of each authenticated peer to membership.
    pub address_sender: mpsc::Sender<AddressReport>,
}

impl PeerServer {
    /// Accepts and serves connections until it is aborted, which closes them all.
    pub async fn run_accept_loop(self: Arc<Self>, listener: TcpListener) {
        let mut handshakes = JoinSet::new();
        let mut handshakes_by_age = VecDeque::<AbortHandle>::new();
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => {}
                Some(result) = handshakes.join_next() => match result {
                    Ok((_, Ok((channel, greeting)))) if connections.len() < MAX_CONNECTIONS => {
                        connections.spawn(self.admit_peer(channel, greeting));
                    }
                    Ok((source, Ok(_))) => self.record_refusal(source, "too many connections"),
                    Ok((source, Err(error))) => self.record_refusal(source, error),
                    // The handshake was evicted.
                    Err(_) => _ = self.stats.refused_connections.fetch_add(1, Relaxed),
                },
                accepted = listener.accept() => match accepted {
                    Ok((stream, source)) => {
                        evict_handshake_if_full(&mut handshakes_by_age);
                        let server = self.clone();
                        handshakes_by_age.push_back(handshakes.spawn(async move {
                            (source, server.authenticate_peer(stream, source).await)
                        }));
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await,
                },
            }
        }
    }

    /// Completes the handshake, and returns the channel with the peer's greeting.
    ///
    /// The greeting is the first encrypted message, so it also proves that the handshake was not
    /// replayed.
    async fn authenticate_peer(
        &self,
        stream: TcpStream,
        source: SocketAddr,
    ) -> Result<(Channel, Greeting), ChannelError> {
        let secrets = self.secret_store.get_secrets();
        let is_empty_node = || self.core.fleet.is_empty_node();
        let mut channel = Channel::accept(stream, &secrets, is_empty_node, IO_TIMEOUT).await?;

        let mut greeting: Greeting = channel.receive(MAX_REQUEST_BYTES).await?;
        let callback_address = &mut greeting.callback_address;
        if callback_address.ip().is_unspecified() {
            callback_address.set_ip(source.ip().to_canonical());
        }
        Ok((channel, greeting))
    }

    /// Reports the peer to membership, and returns the task that serves its connection.
    fn admit_peer(
        self: &Arc<Self>,
        channel: Channel,
        greeting: Greeting,
    ) -> impl Future<Output = ()> + use<> {
        let peer = greeting.callback_address;
        debug!(%peer, "accepted peer connection");
        // Any node that has the secret is a peer, even one that the settings do not list yet.
        let _ = self
            .address_sender
            .try_send(AddressReport::Connection(peer));

        let server = self.clone();
        async move {
            let Err(error) = server.serve_requests(channel, greeting).await;
            debug!(%peer, %error, "inbound peer connection closed");
        }
    }

    fn record_refusal(&self, source: SocketAddr, error: impl Display) {
        self.stats.refused_connections.fetch_add(1, Relaxed);
        debug!(%source, %error, "refused peer connection");
    }

    async fn serve_requests(
        &self,
        mut channel: Channel,
        greeting: Greeting,
    ) -> Result<Infallible, ChannelError> {
        if let Some(incarnation) = greeting.requester_incarnation {
            let is_own_connection = incarnation == self.core.fleet.identity().incarnation;
            send_assignments(&mut channel, self.key_store.clone(), is_own_connection).await?;
        }

        let peer = greeting.callback_address;
        loop {
            let request = channel.receive(MAX_REQUEST_BYTES).await?;
            // A reload may have removed the secret of this channel.
            if !self.secret_store.contains(channel.secret()) {
                return Err(ChannelError::SecretMismatch);
            }
            self.send_responses(&mut channel, peer, &request).await?;
        }
    }

    /// Sends every response to `request`. State is exported only as fast as the peer reads it.
    async fn send_responses(
        &self,
        channel: &mut Channel,
        peer: SocketAddr,
        request: &PeerRequest,
    ) -> Result<(), ChannelError> {
        let engine = &self.core.engine;
        let started_at = Instant::now();
        let mut chunk_count = 0_usize;
        let mut total_bytes = 0;

        let mut responses = ResponseStream::new(request, engine, &self.core.fleet, clock::now());
        while let Some(response) = responses.next_response(engine, clock::now()) {
            channel.send(&response).await?;
            if let PeerResponse::Chunk(chunk, _) = &response {
                chunk_count += 1;
                total_bytes += chunk.len();
            }
            yield_after_response(&self.core, is_bulk_chunk(&response)).await;
        }

        // A summary request is the peer's heartbeat, which is too frequent to log.
        if !matches!(request, PeerRequest::Summary { .. }) {
            debug!(
                %peer,
                ?request,
                chunks = chunk_count,
                bytes = total_bytes,
                took = ?started_at.elapsed(),
                "sent transfer to peer"
            );
        }
        Ok(())
    }
}

/// Aborts the oldest handshake if `MAX_HANDSHAKES` are in progress.
fn evict_handshake_if_full(handshakes_by_age: &mut VecDeque<AbortHandle>) {
    handshakes_by_age.retain(|handshake| !handshake.is_finished());
    if handshakes_by_age.len() == MAX_HANDSHAKES
        && let Some(oldest) = handshakes_by_age.pop_front()
    {
        oldest.abort();
    }
}
