//! The PDUs that a client sends: a query for one page, and a list of names.

use bytes::BufMut;

use super::row::{Subject, Table};
use super::text::{MAX_NAME_BYTES, read_text, write_text};
use crate::amendment::Amendment;
use crate::pdu::{Malformed, PDU_HEADER_BYTES, PduHeader, pdu_type, read_array};

/// The size of an entry of [`Names`] without its text: the ID, the kind and the length.
const NAME_OVERHEAD_BYTES: usize = 18;

/// A client's PDU about heavy hitters.
#[derive(Clone, Copy, Debug)]
pub enum TopMessage<'a> {
    /// Requests one [`Page`](super::Page).
    Query(Query),
    /// Reports names. It has no reply.
    Names(Names<'a>),
}

/// Requests the rows of `table` from `start_id` on. It is padded, because the reply is never
/// larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// The table to read.
    pub table: Table,
    /// The lowest ID to return. It is all zeros for the first page.
    pub start_id: [u8; 16],
}

/// The names of some buckets and trackers.
#[derive(Clone, Copy, Debug)]
pub struct Names<'a> {
    count: u16,
    bytes: &'a [u8],
}

impl<'a> TopMessage<'a> {
    /// Decodes the PDU of an opened datagram.
    ///
    /// # Errors
    ///
    /// Fails if `pdu` is of another type, is a query below [`Query::MIN_BYTES`], or has an invalid
    /// name.
    pub fn decode(pdu: &'a [u8]) -> Result<Self, Malformed> {
        let (header, body) = PduHeader::decode(pdu)?;
        match header.pdu_type {
            pdu_type::TOP_QUERY if pdu.len() >= Query::MIN_BYTES => Ok(Self::Query(Query {
                table: Table::from_repr(header.counts[0]).ok_or(Malformed)?,
                start_id: read_array(body, 0),
            })),
            pdu_type::TOP_NAMES => {
                let names = Names {
                    count: header.counts[0],
                    bytes: body,
                };
                let is_complete = names.iter().count() == usize::from(names.count);
                is_complete.then_some(Self::Names(names)).ok_or(Malformed)
            }
            _ => Err(Malformed),
        }
    }
}

impl Query {
    /// The smallest valid query PDU. A page of this size has space for any row.
    pub const MIN_BYTES: usize = 512;

    /// Appends a PDU of at most `max_bytes`, which must be a credential's
    /// [`max_pdu_bytes`](crate::Credential::max_pdu_bytes). It has the size of an amendment, so
    /// that an overloaded server decrypts it before it decides whether to shed it.
    pub fn encode(&self, max_bytes: usize, out: &mut Vec<u8>) {
        let size = max_bytes - max_bytes % Amendment::UNIT_BYTES;
        let header = PduHeader {
            pdu_type: pdu_type::TOP_QUERY,
            dedup_ttl_ms: 0,
            counts: [self.table as u16, 0],
        };
        header.encode(out, |out| {
            out.put_slice(&self.start_id);
            out.put_bytes(0, size - PDU_HEADER_BYTES - self.start_id.len());
        });
    }
}

impl<'a> Names<'a> {
    /// Appends a PDU with as many leading `names` as fit in `max_bytes`, and returns their number.
    /// A name is cut at [`MAX_NAME_BYTES`]; see [`truncate_name`](super::truncate_name).
    pub fn encode(
        names: &[(Subject, impl AsRef<str>)],
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> usize {
        let mut size = PDU_HEADER_BYTES;
        let fitting_names = names.iter().take_while(|(_, name)| {
            size += NAME_OVERHEAD_BYTES + name.as_ref().len().min(MAX_NAME_BYTES);
            size <= max_bytes
        });
        let count = fitting_names.count();

        let header = PduHeader {
            pdu_type: pdu_type::TOP_NAMES,
            dedup_ttl_ms: 0,
            counts: [count as u16, 0],
        };
        header.encode(out, |out| {
            for (subject, name) in &names[..count] {
                subject.write(out);
                write_text(name.as_ref(), MAX_NAME_BYTES, out);
            }
        });
        count
    }

    /// Decodes the names in wire order.
    pub fn iter(&self) -> impl Iterator<Item = (Subject, &'a str)> + use<'a> {
        let mut bytes = self.bytes;
        (0..self.count).map_while(move |_| {
            Some((
                Subject::read(&mut bytes)?,
                read_text(&mut bytes, MAX_NAME_BYTES)?,
            ))
        })
    }
}
