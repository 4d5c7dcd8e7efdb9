//! Two nodes, and a link through which the local node pulls from the peer.

use std::net::SocketAddr;
use std::sync::Arc;

use r_engine::{ClockOffset, Import};
use r_fleet::{ConnectionFailure, Fleet, Identity, Link, PeerResponse, Phase, ResponseStream};
use r_wire::ServerId;

use crate::node::Node;

/// Far more responses than a finite stream has with so little state.
const MAX_RESPONSES: usize = 1000;

pub struct FleetNode {
    pub node: Node,
    pub fleet: Arc<Fleet>,
}

/// The peer behaves correctly. The input mutates its responses in transit.
pub struct NodePair {
    pub local: FleetNode,
    pub peer: FleetNode,
    pub link: Link,
    /// The peer's responses to the link's outstanding request.
    responses: Option<ResponseStream>,
}

impl FleetNode {
    fn new(id: u8) -> Self {
        let identity = Identity {
            server_id: ServerId(id.into()),
            incarnation: id.into(),
            addresses: vec![get_node_address(id)],
        };
        Self {
            node: Node::new(id),
            fleet: Arc::new(Fleet::new(identity)),
        }
    }

    /// Advances the clocks, runs a tick and returns the phase.
    pub fn advance_time(&mut self, ms: u64) -> Phase {
        self.node.advance_time(ms);
        self.fleet.tick(self.node.now().monotonic)
    }

    /// If `encoded_request` decodes, asserts that its response stream ends and that another node
    /// can import it. Returns whether it decodes.
    pub fn check_request(&self, encoded_request: &[u8]) -> bool {
        let Ok(request) = postcard::from_bytes(encoded_request) else {
            return false;
        };
        let engine = &self.node.engine;
        let now = self.node.now();
        let mut responses = ResponseStream::new(&request, engine, &self.fleet, now);

        let requester = Node::new(3);
        let mut import = Import::new(ClockOffset::ZERO);
        for response in
            std::iter::from_fn(|| responses.next_response(engine, now)).take(MAX_RESPONSES)
        {
            let encoded = postcard::to_vec(&response).unwrap();
            assert_eq!(postcard::from_bytes(&encoded).as_ref(), Ok(&response));
            if let PeerResponse::Chunk(chunk, _) = response {
                import.apply_chunk(&requester.engine, &chunk, now).unwrap();
            }
        }
        assert_eq!(responses.next_response(engine, now), None);
        true
    }
}

impl NodePair {
    pub fn new() -> Self {
        let mut local = FleetNode::new(1);
        let peer = FleetNode::new(2);
        local.node.check_control_tenant();

        let engine = local.node.engine.clone();
        let link = Link::new(get_node_address(2), engine, local.fleet.clone());
        local.fleet.finish_loading(true, local.node.now().monotonic);
        peer.fleet.finish_loading(true, peer.node.now().monotonic);

        Self {
            local,
            peer,
            link,
            responses: None,
        }
    }

    pub fn has_outstanding_request(&self) -> bool {
        self.responses.is_some()
    }

    /// Encodes the peer's next response, applies `mutate` and delivers the result to the link, as
    /// the server's driver would. Returns whether the link accepted a response.
    pub fn deliver_response(&mut self, mutate: impl FnOnce(&mut Vec<u8>)) -> bool {
        let local_now = self.local.node.now();
        let peer_now = self.peer.node.now();
        let peer_engine = &self.peer.node.engine;
        if let Some(request) = self.link.poll_request(local_now.monotonic) {
            let responses = ResponseStream::new(&request, peer_engine, &self.peer.fleet, peer_now);
            self.responses = Some(responses);
        }
        let Some(responses) = &mut self.responses else {
            return false;
        };

        // After a mutation, the link may await more responses than the peer has.
        let response = responses
            .next_response(peer_engine, peer_now)
            .unwrap_or(PeerResponse::Done);
        let mut encoded = postcard::to_vec(&response).unwrap();
        mutate(&mut encoded);

        let is_accepted = postcard::from_bytes(&encoded)
            .is_ok_and(|response| self.link.handle_response(response, local_now).is_ok());
        if !is_accepted {
            self.disconnect(ConnectionFailure::Unreachable);
        } else if !self.link.is_awaiting_response() {
            self.responses = None;
        }
        is_accepted
    }

    pub fn disconnect(&mut self, failure: ConnectionFailure) {
        self.responses = None;
        self.link
            .handle_failure(failure, self.local.node.now().monotonic);
    }
}

/// The address is only an identifier: nothing is sent to it.
fn get_node_address(id: u8) -> SocketAddr {
    ([127, 0, 0, id], 1).into()
}
