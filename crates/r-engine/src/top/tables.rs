//! One tenant's tables, and the rows that are read from them.

use r_wire::top::{BucketRow, GuardRow, Subject, Table};
use r_wire::{BucketId, Tracker, TrackerId};

use super::details::{BucketDetails, GuardDetails};
use super::sampler::Weights;
use super::sketch::{GENERATION_COUNT, Key, Name, Ranking, Sketch, shift_counts};
use crate::time::LocalTime;

const GENERATION_US: u64 = 60_000_000;

/// A bucket with 1% of the refusals keeps at least 0.8% in a sketch of this capacity, and fewer than
/// [`REFUSED_ROWS`] buckets can have as much.
const REFUSED_CAPACITY: usize = 512;
const REFUSED_ROWS: usize = 128;
const BUSIEST_CAPACITY: usize = 256;
const BUSIEST_ROWS: usize = 64;
const GUARD_CAPACITY: usize = 64;
/// This many guards are listed by their checks, and this many by their refusals.
const GUARD_ROWS: usize = 32;

/// A name that no client reports again is removed by the first new generation after this time.
const NAME_TTL_US: u64 = 600_000_000;
/// A name is listed as missing from this age.
const NAME_RENEWAL_AGE_US: u64 = 480_000_000;
/// Every client that reports names reads [`Table::Unnamed`], so its ranking is cached for this long.
const LISTING_TTL_US: u64 = 100_000;
/// The duration of one [`PageBudget`].
const BUDGET_INTERVAL_US: u64 = 200_000;

pub struct Tables {
    generation: u64,
    /// These two have the current generation first.
    check_counts: [u64; GENERATION_COUNT],
    refusal_counts: [u64; GENERATION_COUNT],
    pub refused: Sketch<BucketDetails>,
    pub busiest: Sketch<BucketDetails>,
    pub guard_checks: Sketch<GuardDetails>,
    pub guard_refusals: Sketch<GuardDetails>,
    /// The rows of all tables, ordered by ID.
    listing: Vec<(Key, Subject)>,
    listing_expires_at: LocalTime,
    pub page_budget: PageBudget,
}

/// Counts pages in fixed intervals of 200 ms.
#[derive(Default)]
pub struct PageBudget {
    interval_end: LocalTime,
    page_count: u32,
}

impl PageBudget {
    /// Counts one page, unless the interval already has `max_pages`.
    pub fn try_take_page(&mut self, max_pages: u32, now: LocalTime) -> bool {
        if now >= self.interval_end {
            self.interval_end = now + BUDGET_INTERVAL_US;
            self.page_count = 0;
        }
        let is_allowed = self.page_count < max_pages;
        self.page_count += u32::from(is_allowed);
        is_allowed
    }
}

/// Returns the duration that the tables cover at `now`, and the time since `started_at` up to the
/// longest such duration.
pub fn compute_durations_ms(started_at: LocalTime, now: LocalTime) -> (u32, u32) {
    let max_window_us = GENERATION_COUNT as u64 * GENERATION_US;
    let uptime_us = now.saturating_micros_since(started_at).min(max_window_us);
    let window_us = max_window_us - GENERATION_US + now.as_micros() % GENERATION_US;
    (
        (window_us.min(uptime_us) / 1000) as u32,
        (uptime_us / 1000) as u32,
    )
}

impl Tables {
    pub fn new(now: LocalTime) -> Self {
        Self {
            generation: now.as_micros() / GENERATION_US,
            check_counts: [0; GENERATION_COUNT],
            refusal_counts: [0; GENERATION_COUNT],
            refused: Sketch::new(REFUSED_CAPACITY),
            busiest: Sketch::new(BUSIEST_CAPACITY),
            guard_checks: Sketch::new(GUARD_CAPACITY),
            guard_refusals: Sketch::new(GUARD_CAPACITY),
            listing: Vec::new(),
            listing_expires_at: LocalTime::ZERO,
            page_budget: PageBudget::default(),
        }
    }

    /// Starts the generation of `now`, unless it or a later one has started.
    #[inline]
    pub fn advance_clock(&mut self, now: LocalTime) {
        let step_count = (now.as_micros() / GENERATION_US).saturating_sub(self.generation);
        if step_count == 0 {
            return;
        }

        self.generation += step_count;
        let step_count = step_count as usize;
        let name_cutoff = now.saturating_sub(NAME_TTL_US);
        shift_counts(&mut self.check_counts, step_count);
        shift_counts(&mut self.refusal_counts, step_count);
        self.refused.advance_generations(step_count, name_cutoff);
        self.busiest.advance_generations(step_count, name_cutoff);
        self.guard_checks
            .advance_generations(step_count, name_cutoff);
        self.guard_refusals
            .advance_generations(step_count, name_cutoff);
        self.listing = Vec::new();
        self.listing_expires_at = LocalTime::ZERO;
    }

    pub fn add_totals(&mut self, weights: Weights) {
        self.check_counts[0] += weights.checks;
        self.refusal_counts[0] += weights.refusals;
    }

    /// Returns the number of checks and the number of refusals.
    pub fn sum_totals(&self) -> (u64, u64) {
        let refusal_count = self.refusal_counts.iter().sum();
        // The two are sampled separately.
        let check_count = self.check_counts.iter().sum::<u64>().max(refusal_count);
        (check_count, refusal_count)
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.refused.heap_bytes()
            + self.busiest.heap_bytes()
            + self.guard_checks.heap_bytes()
            + self.guard_refusals.heap_bytes()
            + self.listing.capacity() * size_of::<(Key, Subject)>()
    }

    /// Returns the size up to which a sketch may still grow at the memory limit, so that a tenant's
    /// first refusals are listed even if its busiest buckets have used its whole share.
    pub fn compute_reserve_bytes(&self) -> usize {
        self.busiest
            .heap_bytes()
            .max(self.guard_checks.heap_bytes())
            .max(size_of::<Self>())
            / 8
    }

    /// Stores `text` in each entry of `subject`, whose key is `key`.
    pub fn set_name(
        &mut self,
        subject: Subject,
        key: Key,
        text: &str,
        now: LocalTime,
        growth_limit: usize,
    ) {
        match subject {
            Subject::Bucket(_) => {
                self.refused.set_name(key, text, now, growth_limit);
                self.busiest.set_name(key, text, now, growth_limit);
            }
            Subject::Tracker(_) => {
                self.guard_checks.set_name(key, text, now, growth_limit);
                self.guard_refusals.set_name(key, text, now, growth_limit);
            }
        }
    }

    /// Replaces `ranking` by the rows of `table`, ordered by ID. [`Table::Unnamed`] has none.
    pub fn rank_table(&self, table: Table, ranking: &mut Ranking) {
        ranking.clear();
        match table {
            Table::Refused => self.refused.append_top_keys(REFUSED_ROWS, ranking),
            Table::Busiest => self.busiest.append_top_keys(BUSIEST_ROWS, ranking),
            Table::Guards => {
                self.guard_checks.append_top_keys(GUARD_ROWS, ranking);
                self.guard_refusals.append_top_keys(GUARD_ROWS, ranking);
            }
            Table::Unnamed => {}
        }
        ranking.sort_unstable_by_key(|(_, key)| key.id);
        ranking.dedup_by_key(|(_, key)| key.id);
    }

    /// Returns the row of `key` in `table`, which is [`Table::Refused`] or [`Table::Busiest`].
    pub fn get_bucket_row(&self, table: Table, key: Key, now: LocalTime) -> Option<BucketRow<'_>> {
        let refused = self.refused.get_entry(key);
        let busiest = self.busiest.get_entry(key);
        let entry = if table == Table::Refused {
            refused
        } else {
            busiest
        }?;

        let id = BucketId(key.id);
        Some(BucketRow {
            id,
            kind: entry.details.kind,
            count: entry.sum_counts(),
            limit: entry.details.limit,
            window_ms: entry.details.compute_window_ms(now),
            lockout: [refused, busiest]
                .into_iter()
                .find_map(|entry| entry?.details.lockout),
            name: self
                .find_name(Subject::Bucket(id), key)
                .map_or("", |name| &name.text),
            label: entry.details.label.as_str(),
        })
    }

    pub fn get_guard_row(
        &self,
        key: Key,
        read_latency_ms: impl FnOnce(&Tracker) -> u32,
    ) -> Option<GuardRow<'_>> {
        let checks = self.guard_checks.get_entry(key);
        let refusals = self.guard_refusals.get_entry(key);
        let GuardDetails { guard, label } = &checks.or(refusals)?.details;

        let id = TrackerId(key.id);
        let refusal_count = refusals.map_or(0, |entry| entry.sum_counts());
        Some(GuardRow {
            id,
            check_count: checks
                .map_or(0, |entry| entry.sum_counts())
                .max(refusal_count),
            refusal_count,
            threshold_ms: guard.threshold_ms,
            latency_ms: read_latency_ms(&guard.tracker),
            name: self
                .find_name(Subject::Tracker(id), key)
                .map_or("", |name| &name.text),
            label: label.as_str(),
        })
    }

    /// Yields the listed buckets and trackers that need a name, from `start_id` on, ordered by ID.
    pub fn list_unnamed(
        &mut self,
        start_id: [u8; 16],
        ranking: &mut Ranking,
        now: LocalTime,
    ) -> impl Iterator<Item = Subject> {
        if now >= self.listing_expires_at {
            self.update_listing(ranking);
            self.listing_expires_at = now + LISTING_TTL_US;
        }

        let start = self.listing.partition_point(|(key, _)| key.id < start_id);
        let tables = &*self;
        tables.listing[start..]
            .iter()
            .filter_map(move |&(key, subject)| {
                let name = tables.find_name(subject, key);
                name.is_none_or(|name| now >= name.reported_at + NAME_RENEWAL_AGE_US)
                    .then_some(subject)
            })
    }

    fn update_listing(&mut self, ranking: &mut Ranking) {
        self.listing.clear();
        for table in [Table::Refused, Table::Busiest, Table::Guards] {
            self.rank_table(table, ranking);
            self.listing
                .extend(ranking.iter().map(|&(_, key)| match table {
                    Table::Guards => (key, Subject::Tracker(TrackerId(key.id))),
                    _ => (key, Subject::Bucket(BucketId(key.id))),
                }));
        }
        self.listing.sort_unstable();
        self.listing.dedup();
    }

    /// Returns the most recent name in the entries of `subject`.
    fn find_name(&self, subject: Subject, key: Key) -> Option<&Name> {
        let names = match subject {
            Subject::Bucket(_) => {
                [&self.refused, &self.busiest].map(|sketch| sketch.get_entry(key)?.name.as_ref())
            }
            Subject::Tracker(_) => [&self.guard_checks, &self.guard_refusals]
                .map(|sketch| sketch.get_entry(key)?.name.as_ref()),
        };
        names
            .into_iter()
            .flatten()
            .max_by_key(|name| name.reported_at)
    }
}
