//! Reads the tables of heavy hitters page by page, and reports names.

use std::cmp::Reverse;
use std::time::Duration;

use r_wire::ServerId;
use r_wire::top::{Names, Page, Query, Row, Subject, Table, truncate_name};

use super::limiter::RemoteLimiter;
use crate::delivery::ServerReply;
use crate::error::{Error, NoDecision};
use crate::top::{BucketRow, Top};

/// The most pages that are read of one table. The largest table has 32.
const MAX_PAGES: usize = 64;

impl RemoteLimiter {
    /// Reads all tables from one server. Waits up to `discovery_timeout` for a server to be known.
    pub async fn read_top(&self, discovery_timeout: Duration) -> Result<Top, Error> {
        self.codec.require_extensions()?;
        self.wait_for_servers(discovery_timeout).await?;

        let first_page = match self.read_page(Table::Refused, None, [0; 16]).await {
            Ok(reply) => reply,
            Err(cause) => {
                // A server of release 0.1.0 drops the query, but replies to a published request.
                self.prepare_native_request(|| Ok(())).await?;
                return Err(cause.into());
            }
        };
        match self.read_tables(first_page).await {
            Ok(top) => Ok(top),
            // The server has failed during the read, so another is selected.
            Err(_) => {
                let first_page = self.read_page(Table::Refused, None, [0; 16]).await?;
                Ok(self.read_tables(first_page).await?)
            }
        }
    }

    /// Returns the listed buckets and trackers whose name is missing or about to expire, on the
    /// server that [`read_top`](Self::read_top) would read. A timeout does not affect other calls.
    pub async fn list_unnamed(&self) -> Result<Vec<Subject>, Error> {
        self.codec.require_extensions()?;

        let mut subjects = Vec::new();
        let first_page = self.read_page(Table::Unnamed, None, [0; 16]).await?;
        self.read_table(first_page, |page| {
            subjects.extend(page.iter_rows().filter_map(|row| match row {
                Row::Unnamed(subject) => Some(subject),
                _ => None,
            }));
        })
        .await?;
        Ok(subjects)
    }

    /// Sends `names` once to every server, truncated and in as few datagrams as possible. A name
    /// that is lost stays in the result of [`list_unnamed`](Self::list_unnamed).
    pub fn send_names(&self, names: &[(Subject, impl AsRef<[u8]>)]) {
        let names: Vec<_> = names
            .iter()
            .map(|(subject, name)| (*subject, truncate_name(name.as_ref())))
            .collect();

        let mut unsent_names = &names[..];
        while !unsent_names.is_empty() {
            let mut pdu = Vec::new();
            let count = Names::encode(unsent_names, self.codec.max_pdu_bytes(), &mut pdu);
            unsent_names = &unsent_names[count..];
            self.driver.queue_names(pdu);
        }
    }

    /// Resets the bucket of `row` and its lockout. Returns the number of tokens freed in the bucket.
    pub async fn reset_row(&self, row: &BucketRow) -> Result<u64, Error> {
        let request = self.codec.build_reset(row.to_reset_blocks())?;
        let reply = self.send_amendment(&request).await?;
        Ok(reply.results[0].freed_tokens)
    }

    /// Reads the rest of all tables from the server that sent `first_page`.
    async fn read_tables(&self, first_page: ServerReply) -> Result<Top, NoDecision> {
        let server = first_page.server;
        let mut top = Top::new(server, &decode_page(&first_page).summary);
        self.read_table(first_page, |page| top.add_page(page))
            .await?;
        for table in [Table::Busiest, Table::Guards] {
            let first_page = self.read_page(table, Some(server), [0; 16]).await?;
            self.read_table(first_page, |page| top.add_page(page))
                .await?;
        }

        top.sort_rows();
        Ok(top)
    }

    /// Calls `on_page` with the page in `reply`, and with each later page of its table and server.
    async fn read_table(
        &self,
        mut reply: ServerReply,
        mut on_page: impl FnMut(&Page<'_>),
    ) -> Result<(), NoDecision> {
        let mut start_id = [0; 16];
        for _ in 0..MAX_PAGES {
            let page = decode_page(&reply);
            on_page(&page);
            match page.next_id {
                Some(next_id) if next_id > start_id => start_id = next_id,
                _ => break,
            }
            reply = self
                .read_page(page.table, Some(reply.server), start_id)
                .await?;
        }
        Ok(())
    }

    /// Reads one page from `server`, or else from the oldest of the servers that have been counting
    /// for longest.
    async fn read_page(
        &self,
        table: Table,
        server: Option<ServerId>,
        start_id: [u8; 16],
    ) -> Result<ServerReply, NoDecision> {
        let mut pdu = Vec::new();
        Query { table, start_id }.encode(self.codec.max_pdu_bytes(), &mut pdu);

        let replies = self.driver.send_query(table, server, &pdu).await?;
        replies
            .into_iter()
            .min_by_key(|reply| (Reverse(decode_page(reply).summary.uptime_ms), reply.server))
            .ok_or(NoDecision::Timeout)
    }
}

fn decode_page(reply: &ServerReply) -> Page<'_> {
    Page::decode(reply.pdu()).expect("the page was validated on arrival")
}
