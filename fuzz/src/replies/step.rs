//! The steps of a `replies` input. A payload is the mask for
//! [`mutate_message`](crate::script::mutate_message).

use serde::{Deserialize, Serialize};

use crate::messages::TestKey;

/// Each step's `kind` is reduced modulo this. It selects any of the
/// [sample PDUs](crate::messages::encode_sample_pdus) except the latency report and the
/// native PDU, or one of four
/// client methods.
pub const CALL_KIND_COUNT: u8 = 4;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    /// Selects the key if it is the first step, and is ignored otherwise.
    SelectKey(TestKey),
    Submit {
        kind: u8,
    },
    Cancel {
        call_index: u8,
    },
    Reply(ReplyStep),
    AdvanceTime {
        ms: u8,
    },
    /// Replaces the server list. Bit `i` of each mask selects server `i`.
    SetServers {
        with_id_mask: u8,
        without_id_mask: u8,
    },
    /// Makes a call through a complete client, which also decodes the mutated reply.
    CallEndToEnd {
        kind: u8,
        max_length: u16,
    },
    /// Reads the heavy hitters through a complete client, from mutated pages.
    ReadTop {
        max_length: u16,
    },
}

/// Delivers a mutated grant for an earlier call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ReplyStep {
    pub call_index: u8,
    pub server: u8,
    pub keep_port: bool,
    /// Whether to mutate the sealed datagram instead of the PDU.
    pub mutate_after_sealing: bool,
    pub max_length: u16,
}
