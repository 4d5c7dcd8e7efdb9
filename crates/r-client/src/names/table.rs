//! The names of this client's most refused and busiest buckets, and of its guards' trackers.
//!
//! A bucket with 1% of the fleet's refusals has at least 1% of some client's, in some minute. So the
//! fleet can name it if each client keeps its own frequent buckets of each minute.

use std::collections::VecDeque;
use std::slice;
use std::time::Duration;

use parking_lot::Mutex;
use r_wire::top::Subject;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::frequent_items::FrequentItems;
use super::redaction::redact_name;
use super::sampler::Sampler;
use crate::bucket::{Bucket, select_periods};
use crate::clock::Clock;
use crate::codec::Codec;
use crate::decision::{BucketStatus, Status};
use crate::request::RequestRef;
use crate::tracker::Guard;

const GENERATION_DURATION: Duration = Duration::from_mins(1);
/// From the start of a generation: its duration, and the 5 minutes for which servers list a bucket.
const GENERATION_LIFETIME: Duration = Duration::from_mins(6);
/// The length to which a stored name is truncated. It is twice that of a reported name.
const MAX_STORED_NAME_BYTES: usize = 256;

/// Converts a bucket's name, which may be truncated, to text without secrets.
pub type NameFormatter = Box<dyn Fn(&[u8]) -> String + Send + Sync>;

pub(crate) struct NameTable {
    /// Whether the client has `report_keys`. Rules that have it track their buckets regardless.
    pub is_enabled: bool,
    codec: Codec,
    clock: Clock,
    /// By [`List`].
    samplers: [Sampler; 3],
    /// Oldest first. Locked only for a sample.
    generations: Mutex<VecDeque<Generation>>,
    first_sample: Notify,
}

#[derive(Clone, Copy)]
enum List {
    Refused,
    Busiest,
    Trackers,
}

struct Generation {
    started_at: Instant,
    /// By [`List`].
    lists: [FrequentItems<Subject, StoredName>; 3],
}

struct StoredName {
    name: Box<[u8]>,
    /// The bucket's limit, which changes with the caller's plan. Zero for a tracker.
    limit: u64,
    formatter: NameFormatter,
}

impl NameTable {
    pub fn new(codec: Codec, clock: Clock, reports_keys: bool) -> Self {
        Self {
            is_enabled: reports_keys && codec.uses_extensions(),
            codec,
            clock,
            samplers: Default::default(),
            generations: Mutex::default(),
            first_sample: Notify::new(),
        }
    }

    /// If the table is enabled, counts the buckets and guards of `request`, which had `status`.
    #[inline]
    pub fn track_request(&self, request: RequestRef, status: &Status) {
        if !self.is_enabled {
            return;
        }
        for (bucket, status) in request.buckets.iter().zip(status.buckets()) {
            if !bucket.is_name_hidden {
                self.track_bucket(bucket, status, || Box::new(redact_name));
            }
        }
        self.track_guards(request.guards);
    }

    /// Counts one check of `bucket`. Calls `build_formatter` only if its name is stored.
    pub fn track_bucket(
        &self,
        bucket: &Bucket,
        status: &BucketStatus,
        build_formatter: impl Fn() -> NameFormatter,
    ) {
        let refused_list = status.refused.map(|_| List::Refused);
        for list in refused_list.into_iter().chain([List::Busiest]) {
            if let Some(weight) = self.sample_event(list)
                && let Some(subject) = self.derive_subject(bucket)
            {
                let build_name = || StoredName::new(&bucket.name, bucket.limit, build_formatter());
                self.add_sample(list, subject, weight, bucket.limit, build_name);
            }
        }
    }

    /// Counts one check of each of `guards`.
    pub fn track_guards(&self, guards: &[Guard]) {
        for Guard { tracker, .. } in guards {
            if let Some(weight) = self.sample_event(List::Trackers)
                && let Ok(sample) = self.codec.build_sample(tracker, Duration::ZERO)
            {
                let subject = Subject::Tracker(sample.tracker.id);
                let build_name = || StoredName::new(&tracker.name, 0, Box::new(redact_name));
                self.add_sample(List::Trackers, subject, weight, 0, build_name);
            }
        }
    }

    /// Returns the latest name of `subject`, without secrets.
    pub fn format_name(&self, subject: Subject) -> Option<String> {
        let generations = self.generations.lock();
        let stored = generations
            .iter()
            .rev()
            .flat_map(|generation| &generation.lists)
            .find_map(|list| list.get(&subject))?;
        Some((stored.formatter)(&stored.name))
    }

    pub fn is_empty(&self) -> bool {
        self.generations.lock().is_empty()
    }

    pub fn clear(&self) {
        self.generations.lock().clear();
    }

    /// Completes after a sample has been added to the empty table.
    pub async fn wait_for_first_sample(&self) {
        self.first_sample.notified().await;
    }

    /// Adapts the sampling to the previous interval, and removes expired names. Returns whether
    /// that interval had any sample.
    pub fn start_interval(&self, now: Instant) -> bool {
        self.generations
            .lock()
            .retain(|generation| now < generation.started_at + GENERATION_LIFETIME);
        let results = self.samplers.each_ref().map(Sampler::start_interval);
        results.contains(&true)
    }

    #[inline]
    fn sample_event(&self, list: List) -> Option<u64> {
        let sampler = &self.samplers[list as usize];
        self.codec
            .uses_extensions()
            .then(|| sampler.sample_event())?
    }

    fn derive_subject(&self, bucket: &Bucket) -> Option<Subject> {
        let unix_ms = self.clock.unix_ms();
        let buckets = select_periods(slice::from_ref(bucket), unix_ms, unix_ms);
        let block = self.codec.build_block(&buckets[0]).ok()?;
        Some(Subject::Bucket(block.id))
    }

    fn add_sample(
        &self,
        list: List,
        subject: Subject,
        weight: u64,
        limit: u64,
        build_name: impl Fn() -> StoredName,
    ) {
        let now = Instant::now();
        let mut generations = self.generations.lock();
        if generations.is_empty() {
            self.first_sample.notify_one();
        }
        let generation = match generations.back_mut() {
            Some(latest) if now < latest.started_at + GENERATION_DURATION => latest,
            _ => generations.push_back_mut(Generation {
                started_at: now,
                lists: Default::default(),
            }),
        };

        let stored = generation.lists[list as usize].add_weight(subject, weight, &build_name);
        if stored.limit != limit {
            *stored = build_name();
        }
    }
}

impl StoredName {
    fn new(name: &[u8], limit: u64, formatter: NameFormatter) -> Self {
        Self {
            name: name[..name.len().min(MAX_STORED_NAME_BYTES)].into(),
            limit,
            formatter,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};
    use tokio::time::advance;

    use super::*;
    use crate::decision::Reason;

    const REFUSED: BucketStatus = BucketStatus {
        remaining: 0,
        used: 1,
        refused: Some(Reason::OverLimit),
        retry_after: None,
        empty_after: None,
        fallback: None,
    };

    #[tokio::test(start_paused = true)]
    async fn bucket_with_one_percent_of_a_million_refusals_is_named_until_it_expires() {
        let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();
        let table = NameTable::new(Codec::new(&key, 60, true), Clock::new(), true);
        let stored_count = Cell::new(0);
        let track_refusal = |bucket: &Bucket| {
            table.track_bucket(bucket, &REFUSED, || {
                stored_count.update(|count| count + 1);
                Box::new(redact_name)
            });
        };

        // One customer is spread among the other keys, and one stops before them.
        let buckets = ["spread", "stopped"].map(|name| Bucket::per_hour(name, 1));
        (0..10_000).for_each(|_| track_refusal(&buckets[1]));
        for index in 0..1_000_000_u32 {
            track_refusal(&Bucket::per_hour(index.to_le_bytes(), 1));
            if index % 100 == 0 {
                track_refusal(&buckets[0]);
            }
        }
        assert!(stored_count.get() < 100_000, "{}", stored_count.get());

        advance(Duration::from_mins(5)).await;
        table.start_interval(Instant::now());
        for bucket in &buckets {
            let name = table.format_name(table.derive_subject(bucket).unwrap());
            assert_eq!(name.unwrap().as_bytes(), bucket.name());
        }

        advance(Duration::from_mins(1)).await;
        table.start_interval(Instant::now());
        assert!(table.is_empty());
    }
}
