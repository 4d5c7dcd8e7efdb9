//! The reply to a query: consecutive rows of one table, in ascending order of their IDs.

use bytes::BufMut;

use super::row::{Row, Table};
use crate::pdu::{Malformed, PduHeader, pdu_type, read_array, read_u32, read_u64};

const ROW_COUNT_OFFSET: usize = 10;
const NEXT_ID_OFFSET: usize = 12;
/// The size of the fields between the PDU header and the rows.
const FIELD_BYTES: usize = 40;

/// What a server has counted for the whole tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The duration that the counts cover.
    pub window_ms: u32,
    /// How long the server has been counting, up to the longest window. A lower value than another
    /// server's means that it lacks counts from before its start.
    pub uptime_ms: u32,
    /// The number of requests that were decided.
    pub check_count: u64,
    /// The number of those that were refused.
    pub refusal_count: u64,
}

/// A decoded page.
#[derive(Clone, Copy, Debug)]
pub struct Page<'a> {
    /// The table that the query named.
    pub table: Table,
    /// The tenant's totals.
    pub summary: Summary,
    /// The `start_id` of the query for the next page. `None` on the last page.
    pub next_id: Option<[u8; 16]>,
    row_count: u16,
    row_bytes: &'a [u8],
}

impl<'a> Page<'a> {
    /// Appends a PDU with as many of `rows` as fit in `max_bytes`, which must be at least
    /// [`Query::MIN_BYTES`](super::Query::MIN_BYTES).
    pub fn encode<'r>(
        table: Table,
        summary: &Summary,
        rows: impl IntoIterator<Item = Row<'r>>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) {
        let start = out.len();
        let header = PduHeader {
            pdu_type: pdu_type::TOP_PAGE,
            dedup_ttl_ms: 0,
            counts: [table as u16, 0],
        };
        header.encode(out, |out| {
            out.put_bytes(0, 16);
            out.put_u32_le(summary.window_ms);
            out.put_u32_le(summary.uptime_ms);
            out.put_u64_le(summary.check_count);
            out.put_u64_le(summary.refusal_count);

            let mut row_count: u16 = 0;
            for row in rows {
                let row_start = out.len();
                row.write(out);
                if out.len() - start > max_bytes {
                    out.truncate(row_start);
                    out[start + NEXT_ID_OFFSET..][..16].copy_from_slice(&row.get_id());
                    break;
                }
                row_count += 1;
            }
            out[start + ROW_COUNT_OFFSET..][..2].copy_from_slice(&row_count.to_le_bytes());
        });
    }

    /// Decodes the PDU of an opened datagram. Bytes after the last row are ignored.
    ///
    /// # Errors
    ///
    /// Fails if `pdu` is not a page, or if any row is invalid.
    pub fn decode(pdu: &'a [u8]) -> Result<Self, Malformed> {
        let (header, body) = PduHeader::decode(pdu)?;
        if header.pdu_type != pdu_type::TOP_PAGE {
            return Err(Malformed);
        }
        let (fields, row_bytes) = body.split_at_checked(FIELD_BYTES).ok_or(Malformed)?;

        let page = Self {
            table: Table::from_repr(header.counts[0]).ok_or(Malformed)?,
            summary: Summary {
                window_ms: read_u32(fields, 16),
                uptime_ms: read_u32(fields, 20),
                check_count: read_u64(fields, 24),
                refusal_count: read_u64(fields, 32),
            },
            next_id: Some(read_array(fields, 0)).filter(|id| *id != [0; 16]),
            row_count: header.counts[1],
            row_bytes,
        };
        let is_complete = page.iter_rows().count() == usize::from(page.row_count);
        is_complete.then_some(page).ok_or(Malformed)
    }

    /// Decodes the rows in wire order.
    pub fn iter_rows(&self) -> impl Iterator<Item = Row<'a>> + use<'a> {
        let table = self.table;
        let mut bytes = self.row_bytes;
        (0..self.row_count).map_while(move |_| Row::read(table, &mut bytes))
    }
}
