//! The delivery policy as a state machine, with no I/O, clock or entropy source of its own.
//!
//! [`Client`](crate::Client) drives a [`Dispatcher`] over UDP, and a simulator can drive one over a
//! virtual network. Applications do not need this module.
//!
//! The dispatcher carries PDUs (plaintext datagram payloads) as `r-wire` encodes them. Each `now`
//! argument is the time since an arbitrary fixed epoch. The same seed and the same inputs produce
//! the same bytes.
//!
//! After each input, call [`Dispatcher::poll_transmit`], call [`Dispatcher::poll_outcome`] until it
//! returns `None`, and schedule [`Dispatcher::handle_timeout`] for the time that
//! [`Dispatcher::poll_timeout`] returns.
//!
//! # The life of a request
//!
//! 1. It waits in the send queue until a server is known and the number of undecided requests is
//!    below the *in-flight limit*, which is normally [`Policy::max_on_wire`].
//! 2. The first *round* sends it to every server. A reply from the *oldest* server, the one with
//!    the lowest ID, decides it immediately, because that server has seen the most traffic.
//!    Otherwise the oldest server that has replied decides it when the round ends.
//! 3. After a round with no reply, the next round retransmits it (a *replay*), and the first valid
//!    reply decides it.
//! 4. After the last round there is a final listening period, and then the request times out. The
//!    rounds and that period are its *phases*, and their total duration is the *horizon*.
//! 5. Once it is decided, each server that has not replied gets one *completion retransmission*, so
//!    that all servers count the request.
//!
//! A server that has missed three consecutive first rounds is *unresponsive*. It still receives
//! requests, but step 2 does not wait for it. If nothing arrives from it for a second, its socket
//! is replaced.
//!
//! Native requests that are submitted between two transmissions share a datagram, and go through
//! steps 2 to 5 together. Each still has its own ID and outcome.
//!
//! # Cold servers
//!
//! A *cold* server may lack counts that others have. It decides only replays, and marks its
//! replies. Such a reply ranks below all others, and decides a request only when no responsive warm
//! server is awaited or the round ends. While no warm server is responsive, the first round
//! includes a replay to each cold server, so that calls do not wait for a second round.
//!
//! # Backoff
//!
//! Replays and completion retransmissions to each server have a *retransmission budget*: one for
//! every five requests, and a reserve for a short outage.
//!
//! While the deciding server's replies show a queue, the client lowers its in-flight limit, so that
//! a short excess waits in the send queue and is not shed.
//!
//! An overloaded fleet sheds a share of all requests, which time out. While more than one in eight
//! do, the client lowers its in-flight limit once per horizon, and a call that cannot be sent
//! within one unit fails with [`FleetOverloaded`](crate::NoDecision::FleetOverloaded). Refunds and
//! resets are exempt from that failure and from the budget, as are the completion retransmissions
//! that precede them or a flush.
//!
//! The send queue is FIFO, except while calls keep arriving faster than they can be sent. Refunds
//! and resets are then sent first, followed by the newest requests.

mod backlog_detector;
mod delay_limit;
mod dispatcher;
mod distance_detector;
mod grant_hold;
mod in_flight_limit;
mod min_rtt;
mod native_support;
mod outcome;
mod outgoing;
mod overload_detector;
mod packing;
mod pending;
mod policy;
mod query_state;
mod retransmission_budget;
mod send_queue;
mod server_list;
mod stats;

pub use crate::server::{MAX_SERVERS, Server};
pub use dispatcher::Dispatcher;
pub use native_support::NativeSupport;
pub use outcome::{Outcome, ServerReply};
pub use pending::get_request_index;
pub use policy::{Policy, Schedule};
pub use stats::{ServerStats, Stats};
