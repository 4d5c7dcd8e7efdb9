//! Properties of a bucket's merge, resets and expiry.

use proptest::prelude::*;

use super::*;

/// The exclusive upper bound of the generated expiry times.
const END_US: u64 = 200;

fn make_entry(expires_at_us: u64, tokens: u64) -> WindowEntry {
    WindowEntry {
        expires_at: LocalTime::from_micros(expires_at_us),
        tokens,
    }
}

/// Without `requested_tokens`, it is the reset of a period. Its time is `id_byte + 1`.
fn make_credit(id_byte: u8, cutoff_us: u64, requested_tokens: Option<u64>) -> Credit {
    Credit {
        applied_at: LocalTime::from_micros(u64::from(id_byte) + 1),
        cutoff: LocalTime::from_micros(requested_tokens.map_or(0, |_| cutoff_us)),
        max_expiry: LocalTime::from_micros(cutoff_us),
        requested_tokens: requested_tokens.unwrap_or(BucketBlock::MAX_AMOUNT),
        freed_tokens: 0,
    }
}

prop_compose! {
    fn arbitrary_bucket_without_records()(
        entries in prop::collection::vec((1..END_US, 1..50_u64), 0..40),
    ) -> Bucket {
        let mut bucket = Bucket::default();
        for (expires_at_us, tokens) in entries {
            bucket.add_entry(make_entry(expires_at_us, tokens), 1);
        }
        bucket
    }
}

prop_compose! {
    fn arbitrary_bucket()(
        mut bucket in arbitrary_bucket_without_records(),
        reservations in prop::collection::vec(
            (1..END_US, 0..6_u8, 0..4_u64, 0..4_u64, prop::option::weighted(0.3, (0..8_u64, 1..END_US))),
            0..6,
        ),
        credits in prop::collection::vec((0..3_u8, 1..END_US, 1..30_u64), 0..4),
        reset in prop::option::of((1..END_US, 0..3_u8)),
    ) -> Bucket {
        for (expires_at_us, id_byte, granted_tokens, refunded_tokens, settlement) in reservations {
            let reservation = Reservation {
                expires_at: LocalTime::from_micros(expires_at_us),
                granted_tokens,
                refunded_tokens,
                has_grant: granted_tokens > 0,
                is_settled: settlement.is_some(),
                settled_tokens: settlement.map_or(0, |(tokens, _)| tokens),
                excess_expires_at: LocalTime::from_micros(settlement.map_or(0, |(_, time_us)| time_us)),
                is_lease: id_byte == 5,
                ..Reservation::default()
            };
            bucket.merge_grant(RequestId([id_byte; 16]), reservation, 1, reservation.changed_at);
        }
        for (id_byte, cutoff_us, tokens) in credits {
            let credit = make_credit(id_byte, cutoff_us, (id_byte != 1).then_some(tokens));
            bucket.apply_credit(RequestId([id_byte; 16]), credit, CreditAmount::UNLIMITED, true);
        }
        if let Some((cutoff_us, id_byte)) = reset {
            bucket.apply_reset(ResetMarker {
                cutoff: LocalTime::from_micros(cutoff_us),
                request_id: RequestId([id_byte; 16]),
                uncertainty_log2: 1 + id_byte,
            });
        }
        bucket.expire(LocalTime::ZERO);
        bucket
    }
}

fn merge_buckets(left: &Bucket, right: &Bucket) -> Bucket {
    let mut merged = left.clone();
    merged.merge(right.clone());
    merged
}

fn count_used_at(bucket: &Bucket, time_us: u64) -> u64 {
    let mut bucket = bucket.clone();
    bucket.expire(LocalTime::from_micros(time_us));
    bucket.used_tokens()
}

proptest! {
    #[test]
    fn merge_keeps_the_larger_count_at_every_time(
        left in arbitrary_bucket_without_records(),
        right in arbitrary_bucket_without_records(),
    ) {
        let merged = merge_buckets(&left, &right);
        for time_us in 0..=END_US {
            let expected = count_used_at(&left, time_us).max(count_used_at(&right, time_us));
            prop_assert_eq!(count_used_at(&merged, time_us), expected);
        }
    }

    #[test]
    fn merge_is_commutative(left in arbitrary_bucket(), right in arbitrary_bucket()) {
        prop_assert_eq!(merge_buckets(&left, &right), merge_buckets(&right, &left));
    }

    #[test]
    fn merge_is_idempotent(left in arbitrary_bucket(), right in arbitrary_bucket()) {
        let merged = merge_buckets(&left, &right);
        prop_assert_eq!(&merge_buckets(&left, &left), &left);
        prop_assert_eq!(&merge_buckets(&merged, &left), &merged);
        prop_assert_eq!(&merge_buckets(&merged, &right), &merged);
    }

    #[test]
    fn merge_is_associative(
        first in arbitrary_bucket_without_records(),
        second in arbitrary_bucket_without_records(),
        third in arbitrary_bucket_without_records(),
    ) {
        prop_assert_eq!(
            merge_buckets(&merge_buckets(&first, &second), &third),
            merge_buckets(&first, &merge_buckets(&second, &third))
        );
    }

    #[test]
    fn merge_introduces_no_new_expiry_time(
        left in arbitrary_bucket(),
        right in arbitrary_bucket(),
    ) {
        let mut input_times = Vec::new();
        for bucket in [&left, &right] {
            input_times.extend(bucket.entries().iter().map(|entry| entry.expires_at));
            for (_, reservation) in bucket.reservations().into_iter().flat_map(Reservations::iter) {
                input_times.extend([reservation.expires_at, reservation.excess_expires_at]);
            }
        }

        let merged = merge_buckets(&left, &right);
        for entry in merged.entries() {
            prop_assert!(input_times.contains(&entry.expires_at));
        }
        prop_assert!(merged.empty_at() <= input_times.into_iter().max());
    }

    #[test]
    fn forgetting_changes_no_count_before_or_after_a_merge(
        bucket in arbitrary_bucket(),
        selections in prop::array::uniform2((any::<u16>(), 0..4_u64)),
    ) {
        let [left, right] = selections.map(|(mut selection, max_credit_us)| {
            let mut copy = bucket.clone();
            copy.forget_records(LocalTime::ZERO, |age| {
                // Only credits have a time. They are forgotten oldest first.
                if age.changed_at > LocalTime::ZERO {
                    return age.changed_at.as_micros() <= max_credit_us;
                }
                selection >>= 1;
                selection % 2 == 0
            });
            copy
        });

        let merged = merge_buckets(&left, &right);
        for time_us in 0..=END_US {
            prop_assert_eq!(count_used_at(&left, time_us), count_used_at(&bucket, time_us));
        }
        prop_assert_eq!(merged.used_tokens(), bucket.used_tokens());
    }

    #[test]
    fn merge_applies_a_missed_reset_to_coalesced_entries(
        mut grants in prop::collection::vec((1..END_US, 1..50_u64), 0..40),
        reset_at_us in 1..END_US,
    ) {
        const WINDOW_US: u64 = 3000;
        let granularity_us = choose_granularity_us(WINDOW_US, 1000);
        let reset_at = LocalTime::from_micros(reset_at_us);
        let mut stale = Bucket::default();
        let mut current = Bucket::default();
        current.apply_reset(ResetMarker::new(RequestId([1; 16]), reset_at, WINDOW_US));

        grants.sort_unstable();
        for (granted_at_us, tokens) in grants {
            let entry = make_entry(granted_at_us + WINDOW_US, tokens);
            stale.add_entry(entry, granularity_us);
            if granted_at_us > reset_at_us {
                current.add_entry(entry, granularity_us);
            }
        }

        prop_assert_eq!(merge_buckets(&stale, &current).used_tokens(), current.used_tokens());
    }

    #[test]
    fn merge_with_a_stale_bucket_does_not_undo_a_reset(
        stale in arbitrary_bucket(),
        tokens_after_reset in 1..50_u64,
    ) {
        let mut current = stale.clone();
        current.apply_reset(ResetMarker::new(RequestId([9; 16]), LocalTime::ZERO, END_US));
        current.add_entry(make_entry(END_US + 1, tokens_after_reset), 1);

        let merged = merge_buckets(&stale, &current);
        prop_assert_eq!(merged.used_tokens(), tokens_after_reset);
    }

    #[test]
    fn freed_at_is_the_earliest_time_that_frees_enough_tokens(
        bucket in arbitrary_bucket(),
        tokens in 1..300_u64,
    ) {
        let expected = (0..=END_US)
            .find(|&time_us| bucket.used_tokens() - count_used_at(&bucket, time_us) >= tokens)
            .map(LocalTime::from_micros);
        prop_assert_eq!(bucket.find_expiry_time(tokens), expected);
    }
}

#[test]
fn merge_with_a_stale_bucket_does_not_undo_a_refund() {
    let grant_id = RequestId([1; 16]);
    let grant = make_entry(50, 4000);
    let mut stale = Bucket::default();
    stale.add_reservation(grant_id, grant, 1, LocalTime::ZERO);
    let mut current = stale.clone();
    let refund = Reservation {
        expires_at: LocalTime::from_micros(60),
        refunded_tokens: 3100,
        ..Reservation::default()
    };
    current
        .get_or_insert_records()
        .merge_reservation(grant_id, refund);

    let merged = merge_buckets(&stale, &current);
    assert_eq!(merged.used_tokens(), 900);
    assert_eq!(merged.empty_at(), Some(grant.expires_at));
}

#[test]
fn entry_count_is_bounded_and_no_token_expires_early() {
    // Distinct times in a pseudorandom order, as mixed window lengths produce.
    let expiry_times_us: Vec<u64> = (1..=1000).map(|index| index * 7919 % 1009).collect();
    let mut bucket = Bucket::default();
    for &expires_at_us in &expiry_times_us {
        bucket.add_entry(make_entry(expires_at_us, 1), 1);
    }

    assert_eq!(bucket.used_tokens(), 1000);
    assert_eq!(bucket.entries().len(), MAX_WINDOW_ENTRIES);
    for time_us in 0..1009 {
        let exact_count = expiry_times_us
            .iter()
            .filter(|&&expires_at_us| expires_at_us > time_us)
            .count();
        assert!(count_used_at(&bucket, time_us) >= exact_count as u64);
    }
}

/// The size of a bucket counts towards the memory limit, and depends on the layout of `SmallVec`.
#[test]
#[cfg(target_pointer_width = "64")]
fn bucket_size_is_72_bytes() {
    assert_eq!(size_of::<Bucket>(), 72);
}
