//! The queries for heavy hitters that are in progress. See `dispatcher/queries.rs`.

use r_wire::top::Table;
use r_wire::{RequestId, ServerId};

use super::outcome::ServerReply;

#[derive(Default)]
pub(super) struct Queries {
    pub open: Vec<OpenQuery>,
    pub unsent: Vec<UnsentDatagram>,
    pub has_new_reply: bool,
}

pub(super) struct OpenQuery {
    pub id: RequestId,
    pub table: Table,
    /// At most one for each server.
    pub replies: Vec<ServerReply>,
}

pub(super) struct UnsentDatagram {
    pub id: RequestId,
    /// `None` for every server.
    pub recipient: Option<ServerId>,
    pub pdu: Vec<u8>,
}
