//! The events in the simulation's queue.

use r_fleet::{PeerRequest, ResponseStream};

pub enum Event {
    StartNode(usize),
    /// An event for one incarnation of a node. It is postponed while that process is stalled, and
    /// discarded if the process has stopped.
    Process {
        node: usize,
        incarnation: u64,
        event: ProcessEvent,
    },
    StepClock {
        node: usize,
        step_ms: i64,
    },
    /// A datagram arrives. `from` and `to` are [endpoints](crate::network).
    Datagram {
        from: usize,
        to: usize,
        bytes: Vec<u8>,
    },
    /// Starts the calls, the packet loss and the fault schedule.
    StartLoad,
    MakeCall,
    MakeSpikeCall,
    /// The first round of the spike call with this index ends.
    EndSpikeRound(usize),
    /// The timer of the client with this index fires.
    ClientTimer(usize),
    /// Injects the scenario's fault with this index.
    InjectFault(usize),
    /// The last fault has ended.
    FaultsEnded,
    CheckRecovery,
    EndRun,
}

pub enum ProcessEvent {
    LoadSnapshot,
    Tick,
    /// A stall or a refresh ends, or the node finishes a datagram.
    Resume,
    Peer {
        peer: usize,
        event: PeerEvent,
    },
}

/// An event on a connection between two nodes.
pub enum PeerEvent {
    /// On the requesting node: the link may have a request to send.
    PollLink,
    /// On the requesting node: the oldest response in flight arrives.
    ResponseArrived { connection_id: u64 },
    /// On the requesting node: the connection is reset or refused.
    ConnectionReset { connection_id: u64 },
    /// On the responding node: a request arrives.
    RequestArrived(Requester, PeerRequest),
    /// On the responding node: the next response is due.
    SendResponse(Requester, Box<ResponseStream>),
}

/// Identifies the process and the connection that sent a request.
#[derive(Clone, Copy)]
pub struct Requester {
    pub incarnation: Option<u64>,
    pub connection_id: u64,
}
