//! Answers queries for heavy hitters and stores their names. These messages skip deduplication and
//! the operation log.

use r_wire::top::{Names, Page, Query, Row, Summary, Table, TopMessage};

use super::open::TopDatagram;
use crate::engine::Engine;
use crate::outcome::Outcome;
use crate::overload::DemandMeter;
use crate::tenant::Tenant;
use crate::time::LocalTime;
use crate::top::{Key, PageBudget, Ranking, Tables, compute_durations_ms};

/// The pages that are exempt from shedding are limited to this many in 200 ms for each tenant, which
/// is more than one read of the largest tables.
const MAX_TENANT_PAGES: u32 = 100;
/// The same limit for all tenants on one worker.
const MAX_WORKER_PAGES: u32 = 400;
/// Overload control weights a message that can be shed like a request with this many blocks.
const EQUIVALENT_BLOCK_COUNT: usize = 32;

#[derive(Default)]
pub struct TopResponder {
    ranking: Ranking,
    page_budget: PageBudget,
}

impl TopResponder {
    /// Handles `datagram`, and appends its reply PDU to `out` if it has one.
    #[cold]
    pub fn handle_message(
        &mut self,
        engine: &Engine,
        datagram: &TopDatagram<'_, '_>,
        demand: &mut DemandMeter,
        now: LocalTime,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let tenant = &datagram.key.tenant;
        if datagram.is_sheddable() {
            demand.record_admitted(tenant, datagram.admit_fraction, EQUIVALENT_BLOCK_COUNT);
        } else {
            demand.record_unsheddable(1);
        }

        match datagram.message {
            TopMessage::Names(names) => {
                store_names(engine, tenant, &names, now);
                Outcome::Top
            }
            TopMessage::Query(query) => {
                let mut answer = |tables: &mut Tables| {
                    let is_allowed = datagram.is_sheddable()
                        || (tables.page_budget.try_take_page(MAX_TENANT_PAGES, now)
                            && self.page_budget.try_take_page(MAX_WORKER_PAGES, now));
                    if !is_allowed {
                        return Outcome::TopLimited;
                    }
                    self.encode_page(engine, datagram, query, tables, now, out);
                    Outcome::Top
                };
                let outcome = tenant.top.update_existing(now, |tables, _| answer(tables));
                outcome.unwrap_or_else(|| {
                    // An empty page costs no more than the receipt of an amendment.
                    self.encode_page(engine, datagram, query, &mut Tables::new(now), now, out);
                    Outcome::Top
                })
            }
        }
    }

    fn encode_page(
        &mut self,
        engine: &Engine,
        datagram: &TopDatagram<'_, '_>,
        Query { table, start_id }: Query,
        tables: &mut Tables,
        now: LocalTime,
        out: &mut Vec<u8>,
    ) {
        let (window_ms, uptime_ms) = compute_durations_ms(engine.get_start_time(now), now);
        let (check_count, refusal_count) = tables.sum_totals();
        let summary = Summary {
            window_ms,
            uptime_ms,
            check_count,
            refusal_count,
        };

        if table == Table::Unnamed {
            let rows = tables
                .list_unnamed(start_id, &mut self.ranking, now)
                .map(Row::Unnamed);
            return Page::encode(table, &summary, rows, datagram.pdu_bytes, out);
        }

        tables.rank_table(table, &mut self.ranking);
        let start = self.ranking.partition_point(|(_, key)| key.id < start_id);
        let tenant_index = datagram.key.tenant.index;
        let rows = self.ranking[start..]
            .iter()
            .filter_map(|&(_, key)| match table {
                Table::Guards => tables
                    .get_guard_row(key, |tracker| {
                        engine.store.read_latency_ms(tenant_index, tracker, now)
                    })
                    .map(Row::Guard),
                _ => tables.get_bucket_row(table, key, now).map(Row::Bucket),
            });
        Page::encode(table, &summary, rows, datagram.pdu_bytes, out);
    }
}

fn store_names(engine: &Engine, tenant: &Tenant, names: &Names<'_>, now: LocalTime) {
    tenant.top.update_existing(now, |tables, growth_limit| {
        for (subject, text) in names.iter() {
            let id = subject.to_id();
            let hash = engine.store.make_key(tenant.index, id).hash;
            tables.set_name(subject, Key { id, hash }, text, now, growth_limit);
        }
    });
}
