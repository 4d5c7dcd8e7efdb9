//! The outbound side of a peer connection, which drives one [`Link`] over TCP.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use r_fleet::{
    ConnectionFailure, LIMIT_POLL_INTERVAL_US, LimitPoller, Link, PEER_TIMEOUT_US, PeerRequest,
    PeerResponse,
};
use tokio::time::sleep;
use tracing::{debug, error, info, warn};

use super::assignments::{Greeting, receive_assignments};
use super::channel::{Channel, ChannelError};
use super::pacing::{is_bulk_chunk, yield_after_response};
use super::shedding_signal::SheddingSignal;
use super::stats::PeerStats;
use crate::credentials::{KeyStore, SecretStore};
use crate::runtime::{Core, clock};

const PEER_TIMEOUT: Duration = Duration::from_micros(PEER_TIMEOUT_US);
const LIMIT_POLL_INTERVAL: Duration = Duration::from_micros(LIMIT_POLL_INTERVAL_US);

/// What a task needs in order to connect to a peer.
#[derive(Clone)]
pub struct PeerClient {
    pub core: Arc<Core>,
    pub shedding_signal: SheddingSignal,
    /// The first message on each connection. The peer adds it to its own membership.
    pub callback_address: SocketAddr,
    /// This node's incarnation.
    pub incarnation: u64,
    pub key_store: Arc<KeyStore>,
    pub secret_store: Arc<SecretStore>,
    pub stats: Arc<PeerStats>,
    /// A longer response closes the connection.
    pub max_response_bytes: usize,
}

/// The state of a peer as last logged. Only a change is logged.
#[derive(Clone, Copy, PartialEq)]
enum PeerState {
    Connected,
    Unreachable,
    /// It has another fleet secret or protocol version.
    Incompatible,
}

/// What an outbound connection is opened for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Link,
    LimitPoll,
}

impl PeerClient {
    /// Sends the requests of `link` to the peer at `address`, and passes it the responses.
    /// Reconnects after an error, and runs until it is aborted.
    pub async fn drive_link(self, address: SocketAddr, mut link: Link) {
        let mut open_channel = None;
        let mut logged_state = None;
        loop {
            let request = self.wait_for_request(&mut link).await;
            let was_connected = open_channel.is_some();
            let limit_poller = link.create_limit_poller();
            let exchange =
                self.exchange_messages(address, open_channel.take(), &request, &mut link);
            let result = tokio::select! {
                result = exchange => result,
                never = self.drive_limit_poller(address, limit_poller) => match never {},
            };

            if link.is_self() {
                // Close the connection but keep `link`, so that the fleet remembers that this
                // address is the node itself.
                drop(result);
                return std::future::pending().await;
            }

            match result {
                Ok(channel) => {
                    open_channel = Some(channel);
                    if logged_state.replace(PeerState::Connected) != Some(PeerState::Connected) {
                        info!(peer = %address, "connected to peer");
                    }
                }
                Err(error) => {
                    if matches!(error, ChannelError::InvalidMessage) {
                        self.stats.invalid_messages.fetch_add(1, Relaxed);
                    }
                    link.handle_failure(error.to_failure(), clock::monotonic_now());

                    // An old connection can break while the peer is up, so only the failure of a
                    // new one changes the logged state.
                    if was_connected {
                        debug!(peer = %address, %error, "outbound peer connection closed");
                    } else {
                        log_connection_failure(address, &error, &mut logged_state);
                    }
                }
            }
        }
    }

    /// Sleeps until `link` has a request to send, and returns it.
    async fn wait_for_request(&self, link: &mut Link) -> PeerRequest {
        loop {
            // Read before the poll, so that shedding that starts in between ends the sleep.
            let is_shedding = self.core.engine.is_shedding();
            let now = clock::monotonic_now();
            if let Some(request) = link.poll_request(now) {
                return request;
            }

            let due_at = link
                .next_request_at()
                .expect("a link to another node schedules a request after each exchange");
            let delay = Duration::from_micros(due_at.saturating_micros_since(now));
            tokio::select! {
                () = sleep(delay) => {}
                () = poll_fn(|context| link.poll_refresh(context)) => {}
                () = sleep(LIMIT_POLL_INTERVAL), if is_shedding => {}
                () = self.shedding_signal.wait_until_shedding(), if !is_shedding => {}
            }
        }
    }

    /// Sends `request`, and passes responses to `link` until it has the last one. Returns the
    /// channel for reuse.
    async fn exchange_messages(
        &self,
        address: SocketAddr,
        open_channel: Option<Channel>,
        request: &PeerRequest,
        link: &mut Link,
    ) -> Result<Channel, ChannelError> {
        // A reload may have removed the secret of the open channel.
        let mut channel =
            match open_channel.filter(|channel| self.secret_store.contains(channel.secret())) {
                Some(channel) => channel,
                None => self.open_channel(address, Purpose::Link).await?,
            };

        channel.send(request).await?;
        while link.is_awaiting_response() {
            let response = channel.receive(self.max_response_bytes).await?;
            let was_bulk_chunk = is_bulk_chunk(&response);
            let was_chunk = matches!(response, PeerResponse::Chunk(..));
            link.handle_response(response, clock::now())
                .map_err(|_| ChannelError::InvalidMessage)?;
            if was_chunk {
                self.core.activity.notify();
            }
            yield_after_response(&self.core, was_bulk_chunk).await;
        }
        Ok(channel)
    }

    /// Sends the requests of `poller`, if there is one, on a connection of their own. It stops at
    /// an error, which the link's connection will have too.
    async fn drive_limit_poller(
        &self,
        address: SocketAddr,
        poller: Option<LimitPoller>,
    ) -> Infallible {
        if let Some(poller) = poller {
            let Err(error) = self.poll_limits(address, &poller).await;
            debug!(peer = %address, %error, "stopped polling admit limits");
        }
        std::future::pending().await
    }

    async fn poll_limits(
        &self,
        address: SocketAddr,
        poller: &LimitPoller,
    ) -> Result<Infallible, ChannelError> {
        let mut open_channel = None;
        loop {
            sleep(LIMIT_POLL_INTERVAL).await;
            let Some(request) = poller.poll_request() else {
                open_channel = None;
                continue;
            };

            let channel = match &mut open_channel {
                Some(channel) => channel,
                None => open_channel.insert(self.open_channel(address, Purpose::LimitPoll).await?),
            };
            channel.send(&request).await?;
            let response = channel.receive(self.max_response_bytes).await?;
            poller.handle_response(&response, clock::monotonic_now());
        }
    }

    async fn open_channel(
        &self,
        address: SocketAddr,
        purpose: Purpose,
    ) -> Result<Channel, ChannelError> {
        let secrets = self.secret_store.get_secrets();
        let mut channel = Channel::connect(address, &secrets, PEER_TIMEOUT).await?;
        let requests_assignments = purpose == Purpose::Link && channel.peer_has_assignments();
        let greeting = Greeting {
            callback_address: self.callback_address,
            requester_incarnation: requests_assignments.then_some(self.incarnation),
        };
        channel.send(&greeting).await?;
        if requests_assignments {
            receive_assignments(&mut channel, &self.key_store).await?;
        }
        debug!(peer = %address, "opened peer connection");
        Ok(channel)
    }
}

/// Logs `error` if it changes `logged_state`.
fn log_connection_failure(
    address: SocketAddr,
    error: &ChannelError,
    logged_state: &mut Option<PeerState>,
) {
    let state = match error.to_failure() {
        ConnectionFailure::Unreachable => PeerState::Unreachable,
        ConnectionFailure::Rejected | ConnectionFailure::RejectedByEmptyNode => {
            PeerState::Incompatible
        }
    };
    if logged_state.replace(state) == Some(state) {
        return;
    }

    if state == PeerState::Unreachable {
        warn!(peer = %address, %error, "peer is unreachable");
    } else {
        error!(peer = %address, %error, "peer is incompatible");
    }
}
