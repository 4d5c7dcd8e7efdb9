//! The errors of calls and of client construction.

use std::net::SocketAddr;
use std::time::Duration;

use r_wire::{KeyError, ServerId};

use crate::server::MAX_SERVERS;

/// Why a call ended without a [`Decision`](crate::Decision). A refusal is not an error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Neither a grant nor a refusal arrived. The fleet may still have charged the request.
    #[error(transparent)]
    NoDecision(#[from] NoDecision),
    /// The request cannot be encoded, or a server is too old for it.
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
}

/// Why the fleet gave neither a grant nor a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoDecision {
    /// No server replied within the policy's [horizon](crate::Policy::horizon). Servers also drop,
    /// without a reply, requests that have an unknown key or a timestamp too far from their clock.
    #[error(
        "no server replied before the timeout: the fleet is down, it is too far away for the \
         retransmission unit (RCLIENT_UNIT_MS), or it rejects this API key or this host's clock"
    )]
    Timeout,
    /// Like [`Timeout`](Self::Timeout), and the reply to an earlier call arrived after the horizon.
    /// Raise [`Policy::unit`](crate::Policy::unit).
    #[error(
        "the fleet is too far away: its replies take {round_trip_ms} ms and arrive after the \
         timeout; set the retransmission unit (RCLIENT_UNIT_MS, or Policy::unit) to {} ms",
        round_trip_ms.saturating_mul(2)
    )]
    FleetTooFar {
        /// The time from the earlier call's first transmission to its first reply.
        round_trip_ms: u32,
    },
    /// DNS discovery has found no server.
    /// [`Stats::discovery_error`](crate::Stats::discovery_error) has the cause.
    #[error("no server is known: DNS discovery has found no usable records")]
    NoServers,
    /// The send queue was full, the call exceeded [`max_queue_time`](crate::Policy::max_queue_time)
    /// in it, or too many callers were waiting for a grant. The value is the limit that applies:
    /// [`max_queued`](crate::Policy::max_queued) or [`max_waiters`](crate::Policy::max_waiters).
    #[error("the client is overloaded: calls arrive faster than they complete (queue limit {0})")]
    Overloaded(usize),
    /// The fleet is shedding load, and the call was beyond the client's reduced limit on requests
    /// in flight. It was not sent, so it charged nothing.
    #[error("the fleet is overloaded: the call was not sent")]
    FleetOverloaded,
    /// [`acquire`](crate::Client::acquire) timed out behind earlier callers, before any request of
    /// their wait queue was refused or failed.
    #[error("the acquire timeout expired while earlier callers were ahead in the wait queue")]
    StillQueued,
    /// The tokio runtime that the client was built in has shut down.
    #[error("the client's runtime has shut down")]
    Closed,
}

impl NoDecision {
    /// Returns whether the request may have been sent, and so charged, but got no reply in time.
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Timeout | Self::FleetTooFar { .. })
    }
}

/// Why a request cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidRequest {
    /// A duration that the wire format cannot represent or that exceeds the key's quota. It is not
    /// rounded, because that would change what is granted.
    #[error(
        "a {what} of {given:?} is not valid: this key allows multiples of {step:?} from \
         {step:?} to {max:?}"
    )]
    Duration {
        /// The name of the setting: `window`, `period`, `block time`, `lease TTL`, `threshold` or
        /// `tracker TTL`.
        what: &'static str,
        /// The invalid value.
        given: Duration,
        /// The unit of the wire field, which is also the minimum value.
        step: Duration,
        /// The maximum value.
        max: Duration,
    },
    /// A limit or cost that is negative or too large.
    #[error("the {what} must be from 0 to {max}")]
    Amount {
        /// The name of the setting: `limit`, `cost` or `cost of a lease`.
        what: &'static str,
        /// The maximum value.
        max: u64,
    },
    /// The request exceeds one datagram: it has too many buckets and guards or too long a label.
    /// With [`published_protocol_only`](crate::Builder::published_protocol_only), each 65,535
    /// tokens of a cost count as a bucket.
    #[error(
        "the request needs {bytes} bytes and a datagram holds {max_bytes}: at most {max_buckets} \
         buckets without guards or a label, and fewer with lockouts or large costs"
    )]
    TooLarge {
        /// A lower bound on the encoded size of the request.
        bytes: usize,
        /// The maximum encoded size.
        max_bytes: usize,
        /// The maximum number of buckets in a request that has no guards and no label.
        max_buckets: usize,
    },
    /// A call or bucket that the published protocol lacks, on a client that was built with
    /// [`published_protocol_only`](crate::Builder::published_protocol_only).
    #[error(
        "the published protocol has no refunds, resets, settlements, records, credits, calendar \
         periods, leases, lockouts, top tables or limits above 4294967295"
    )]
    NeedsExtensions,
    /// The call needs a native request, which this server does not accept. Nothing was charged.
    #[error(
        "server {id} at {address} is too old for this call: upgrade it to use settlements, \
         records, credits, calendar periods, leases, lockouts, large amounts and top"
    )]
    OldServer {
        /// The server's ID.
        id: ServerId,
        /// Its first address.
        address: SocketAddr,
    },
    /// A lease was passed to `record`, `settle` or `credit`.
    #[error("a lease has no tokens to record, settle or credit")]
    UnexpectedLease,
    /// The request that was passed to `renew` or `release` has no lease.
    #[error("the request has no lease to renew or release")]
    MissingLease,
    /// The text cannot be parsed as a [`Ticket`](crate::Ticket).
    #[error("the text is not a valid ticket")]
    Ticket,
}

/// Why a client cannot be built. No message contains the API key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// `RATELIMITLY_AUTH_KEY` is unset or empty.
    #[error("RATELIMITLY_AUTH_KEY is not set")]
    NoKey,
    /// The API key cannot be parsed.
    #[error("the API key is not valid: {0}")]
    Key(KeyError),
    /// Neither a domain nor a server is configured. There is no default.
    #[error(
        "no fleet is configured: set RATELIMITLY_TENANT to its DNS domain, or list its servers"
    )]
    NoFleet,
    /// The domain is not a DNS name.
    #[error("the fleet's domain (RATELIMITLY_TENANT) is not a DNS name")]
    Domain,
    /// The entry at this 1-based position of the server list is not `host:port`.
    #[error("server {0} of the list is not host:port, such as 10.0.0.1:8080 or [::1]:8080")]
    Server(usize),
    /// The server list has more than [`MAX_SERVERS`] entries.
    #[error("a client can use at most {MAX_SERVERS} servers")]
    TooManyServers,
    /// `RCLIENT_DNS_SERVER` is not an IP address with an optional port.
    #[error("RCLIENT_DNS_SERVER must be an IP address with an optional port, such as 127.0.0.1:53")]
    DnsServer,
    /// `RCLIENT_UNIT_MS` is not a positive integer.
    #[error("RCLIENT_UNIT_MS must be a positive whole number of milliseconds, such as 150")]
    Unit,
    /// The policy violates the constraint that the text states.
    #[error("the delivery policy is not valid: {0}")]
    Policy(&'static str),
    /// The policy's horizon exceeds the key's dedup TTL, so a server could evict a reply from its
    /// dedup cache while the client is still retransmitting the request.
    #[error("the delivery policy lasts {horizon:?}, but the key's dedup TTL allows {allowed:?}")]
    Horizon {
        /// The policy's [horizon](crate::Policy::horizon).
        horizon: Duration,
        /// The key's dedup TTL quota.
        allowed: Duration,
    },
    /// An async client was built outside a tokio runtime.
    #[error("Client needs a tokio runtime; programs without one use r_client::blocking::Client")]
    NoRuntime,
    /// The blocking client's thread or runtime failed to start.
    #[error("the client's thread did not start: {0}")]
    Thread(std::io::Error),
}

impl From<KeyError> for ConfigError {
    fn from(error: KeyError) -> Self {
        Self::Key(error)
    }
}
