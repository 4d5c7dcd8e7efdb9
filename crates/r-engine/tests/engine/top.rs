//! Heavy hitters: what is counted, for how long, in how much memory, and who can read it.

use r_engine::{Outcome, TenantKey};
use r_wire::top::{BucketRow, GuardRow, Names, Page, Query, Row, Subject, Summary, Table};
use r_wire::{
    ApiKey, AuthMethod, BucketBlock, BucketId, BucketKind, Credential, Dialect, KeyFormat, KeyId,
    Lockout, Quotas, Resource,
};

use crate::harness::*;

/// The reply PDUs with all rows of one table.
struct Pages(Vec<Vec<u8>>);

impl Pages {
    fn iter_rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.0
            .iter()
            .flat_map(|pdu| Page::decode(pdu).unwrap().iter_rows())
    }

    fn get_summary(&self) -> Summary {
        Page::decode(&self.0[0]).unwrap().summary
    }

    fn list_buckets(&self) -> Vec<BucketRow<'_>> {
        let to_bucket = |row| match row {
            Row::Bucket(row) => row,
            _ => panic!("{row:?} is not a bucket"),
        };
        self.iter_rows().map(to_bucket).collect()
    }

    fn get_only_guard(&self) -> GuardRow<'_> {
        match self.iter_rows().collect::<Vec<_>>()[..] {
            [Row::Guard(row)] => row,
            ref rows => panic!("{rows:?} is not one guard"),
        }
    }
}

pub fn encode_query(key: &ApiKey, table: Table, start_id: [u8; 16]) -> Vec<u8> {
    let mut pdu = Vec::new();
    Query { table, start_id }.encode(Credential::new(key).max_pdu_bytes(), &mut pdu);
    pdu
}

fn read_table(node: &mut TestNode, table: Table) -> Pages {
    let mut pdus = Vec::new();
    let mut next_id = Some([0; 16]);
    while let Some(start_id) = next_id {
        let query = encode_query(&node.key, table, start_id);
        let pdu = node.send_pdu(next_request_id(), &query).unwrap();
        next_id = Page::decode(&pdu).unwrap().next_id;
        pdus.push(pdu);
    }
    Pages(pdus)
}

/// Returns the number and the count of each bucket in `table`, in ascending order of the numbers.
fn read_counts(node: &mut TestNode, table: Table) -> Vec<(u32, u64)> {
    let pages = read_table(node, table);
    let to_pair = |row: &BucketRow<'_>| (u128::from_le_bytes(row.id.0) as u32, row.count);
    let mut counts: Vec<_> = pages.list_buckets().iter().map(to_pair).collect();
    counts.sort_unstable();
    counts
}

fn send_name(node: &mut TestNode, subject: Subject, name: &str) {
    let mut pdu = Vec::new();
    Names::encode(&[(subject, name)], 1000, &mut pdu);
    assert_eq!(node.send_pdu(next_request_id(), &pdu), None);
}

/// Returns a block that always refuses, and so uses no memory in the store.
fn make_refusing_block(bucket_id: u32) -> BucketBlock {
    make_block(bucket_id, 0, MINUTE_MS, 1)
}

/// Sends one check for each of `blocks`, 25 to a datagram.
fn send_checks(node: &mut TestNode, blocks: impl IntoIterator<Item = BucketBlock>) {
    let blocks: Vec<_> = blocks.into_iter().collect();
    for chunk in blocks.chunks(25) {
        let checks: Vec<_> = chunk.chunks(1).collect();
        let reply = node.send_pdu(next_request_id(), &encode_checks(false, &checks));
        assert!(reply.is_some());
        node.advance_us(100);
    }
}

#[test]
fn only_the_refusing_bucket_is_counted_as_refused_in_every_dialect() {
    for dialect in Dialect::ALL {
        let mut node = TestNode::new();
        let window = dialect.ms_to_window_units(60_000) as u32;
        let resources = [make_resource(1, 100, window), make_resource(2, 2, window)];
        for _ in 0..5 {
            node.send_request(&TestRequest {
                dialect,
                label: Some("login".into()),
                ..TestRequest::new(&resources)
            });
        }

        assert_eq!(read_counts(&mut node, Table::Busiest), [(1, 5), (2, 5)]);
        let pages = read_table(&mut node, Table::Refused);
        let expected = BucketRow {
            id: resources[1].id,
            kind: BucketKind::Sliding,
            count: 3,
            limit: 2,
            window_ms: 60_000,
            lockout: None,
            name: "",
            label: "login",
        };
        assert_eq!(pages.list_buckets(), [expected]);
        let summary = pages.get_summary();
        assert_eq!((summary.check_count, summary.refusal_count), (5, 3));
    }
}

#[test]
fn peeks_retransmissions_and_repeated_blocks_are_not_counted() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 1, MINUTE_MS);
    let request = TestRequest::new(&[resource, resource]);
    for _ in 0..3 {
        assert!(!node.send_request(&request).is_grant);
        node.get_used_tokens(make_resource(2, 0, MINUTE_MS));
        node.read_block(make_refusing_block(3));
        node.request_resources(&[]);
    }

    assert_eq!(read_counts(&mut node, Table::Refused), [(1, 1)]);
    assert_eq!(read_counts(&mut node, Table::Busiest), [(1, 1)]);
    assert_eq!(
        read_table(&mut node, Table::Busiest)
            .get_summary()
            .check_count,
        1
    );
}

#[test]
fn lockout_counts_as_a_refusal_of_its_bucket() {
    let mut node = TestNode::new();
    let lockout = Some(Lockout {
        id: BucketId([9; 16]),
        duration_ms: HOUR_MS.into(),
    });
    let block = BucketBlock {
        lockout,
        ..make_block(1, 1, SECOND_MS, 1)
    };
    send_checks(&mut node, [block; 2]);
    node.advance_ms(5 * SECOND_MS);
    send_checks(&mut node, [block; 2]);

    let pages = read_table(&mut node, Table::Refused);
    let [row] = pages.list_buckets()[..] else {
        panic!("expected one row")
    };
    assert_eq!((row.id, row.count, row.lockout), (block.id, 3, lockout));
}

#[test]
fn window_of_a_period_is_its_remaining_time() {
    let mut node = TestNode::new();
    node.send_check(BucketBlock {
        kind: BucketKind::Period,
        ..make_block(1, 1, HOUR_MS, 1)
    });
    node.advance_ms(MINUTE_MS);

    let pages = read_table(&mut node, Table::Busiest);
    assert_eq!(pages.list_buckets()[0].window_ms, u64::from(59 * MINUTE_MS));
}

#[test]
fn guards_and_buckets_are_listed_with_and_without_grant_all() {
    for grant_all in [false, true] {
        let mut node = TestNode::new();
        let mut key = TenantKey::new(node.key.clone(), Some("shop"));
        key.overrides.grant_all = grant_all;
        node.engine.set_keys(&[key]).unwrap();

        let tracker = make_tracker(1, MINUTE_MS, 1, 1);
        let large = make_resource(1, 100, MINUTE_MS);
        node.acquire_repeatedly(5, &[large, make_resource(2, 2, MINUTE_MS)]);
        for latency_ms in [10, 500, 500] {
            node.send_report(tracker, latency_ms);
            let reply =
                node.send_request(&TestRequest::with_guard(make_guard(tracker, 100), &[large]));
            assert_eq!(reply.is_grant, grant_all || latency_ms < 100);
        }
        node.send_report(tracker, 40);

        assert_eq!(read_counts(&mut node, Table::Refused), [(2, 3)]);
        let pages = read_table(&mut node, Table::Guards);
        let row = pages.get_only_guard();
        assert_eq!((row.check_count, row.refusal_count), (3, 2));
        assert_eq!((row.threshold_ms, row.latency_ms), (100, 40));
    }
}

#[test]
fn every_bucket_with_one_percent_is_listed_among_a_million_and_a_quiet_tenant_is_exact() {
    const HEAVY_COUNT: u32 = 20;
    let mut node = TestNode::new();
    let busy_key = node.key.clone();
    let quiet_key = make_key(2, Quotas::default());
    node.set_keys(&[(&busy_key, "shop"), (&quiet_key, "quiet")]);

    // Of every 100 refusals, 20 go to one heavy bucket each, always at the same offsets. The others
    // go to a million distinct buckets.
    for part in 0..5 {
        node.key = busy_key.clone();
        let bucket_ids = (part * 250_000..(part + 1) * 250_000).map(|index| {
            if index % 100 < HEAVY_COUNT {
                index % 100
            } else {
                index
            }
        });
        send_checks(&mut node, bucket_ids.map(make_refusing_block));

        node.key = quiet_key.clone();
        node.send_check(make_refusing_block(7));
    }
    assert_eq!(read_counts(&mut node, Table::Refused), [(7, 5)]);

    node.key = busy_key;
    for table in [Table::Refused, Table::Busiest] {
        let counts = read_counts(&mut node, table);
        for (expected_id, (bucket_id, count)) in (0..HEAVY_COUNT).zip(&counts[..20]) {
            assert_eq!(*bucket_id, expected_id);
            assert!((8000..17_000).contains(count), "{count} instead of 12,500");
        }
    }
    let refusal_count = read_table(&mut node, Table::Refused)
        .get_summary()
        .refusal_count;
    assert!(
        (1_249_000..=1_250_000).contains(&refusal_count),
        "{refusal_count}"
    );
    assert!(node.engine.top_memory_bytes() < 1 << 20);
}

#[test]
fn rare_refusals_are_exact_among_many_grants() {
    let mut node = TestNode::new();
    let blocks = (0..50_000).map(|index| match index % 10_000 {
        9999 => make_refusing_block(2),
        _ => make_block(1, 1 << 20, SECOND_MS, 1),
    });
    send_checks(&mut node, blocks);
    assert_eq!(read_counts(&mut node, Table::Refused), [(2, 5)]);
}

#[test]
fn counts_last_for_four_to_five_minutes_and_then_free_their_memory() {
    for offset_ms in [0, 20_000, 40_000, 59_999] {
        let mut node = TestNode::new();
        node.advance_ms(offset_ms);
        node.send_check(make_refusing_block(1));

        node.advance_ms(4 * MINUTE_MS);
        node.send_check(make_refusing_block(2));
        assert_eq!(read_counts(&mut node, Table::Refused), [(1, 1), (2, 1)]);
        assert_eq!(
            read_table(&mut node, Table::Refused)
                .get_summary()
                .uptime_ms,
            4 * MINUTE_MS
        );

        node.advance_ms(MINUTE_MS);
        assert_eq!(read_counts(&mut node, Table::Refused), [(2, 1)]);
        node.advance_ms(4 * MINUTE_MS);
        assert_eq!(node.engine.top_memory_bytes(), 0);
        assert_eq!(read_counts(&mut node, Table::Refused), []);
    }
}

#[test]
fn tenant_reads_and_names_only_its_own_buckets() {
    let mut node = TestNode::new();
    let shop_key = node.key.clone();
    let other_key = make_key(2, Quotas::default());
    node.set_keys(&[(&shop_key, "shop"), (&other_key, "other")]);
    let block = make_refusing_block(1);
    send_checks(&mut node, [block; 3]);

    node.key = other_key;
    for table in [
        Table::Refused,
        Table::Busiest,
        Table::Guards,
        Table::Unnamed,
    ] {
        let pages = read_table(&mut node, table);
        assert_eq!(
            (pages.iter_rows().count(), pages.get_summary().check_count),
            (0, 0)
        );
    }
    node.send_check(block);
    send_name(&mut node, Subject::Bucket(block.id), "other");

    let quotas = Quotas::default();
    node.key = ApiKey::new(AuthMethod::Aes, KeyFormat::V2, KeyId(1), [9; 32], quotas).unwrap();
    let query = encode_query(&node.key, Table::Refused, [0; 16]);
    assert_eq!(node.send_pdu(next_request_id(), &query), None);

    node.key = shop_key;
    let pages = read_table(&mut node, Table::Refused);
    assert_eq!(
        (pages.list_buckets()[0].count, pages.list_buckets()[0].name),
        (3, "")
    );
}

#[test]
fn name_is_kept_only_for_a_tracked_id_and_expires_unless_renewed() {
    let mut node = TestNode::new();
    let block = make_refusing_block(1);
    let subject = Subject::Bucket(block.id);
    let run_minutes = |node: &mut TestNode, minute_count| {
        for _ in 0..minute_count {
            node.advance_ms(MINUTE_MS);
            node.send_check(block);
        }
        let name = read_table(node, Table::Refused).list_buckets()[0]
            .name
            .to_owned();
        let is_listed = read_table(node, Table::Unnamed)
            .iter_rows()
            .eq([Row::Unnamed(subject)]);
        (name, is_listed)
    };

    node.send_check(make_refusing_block(2));
    node.advance_ms(4 * MINUTE_MS);
    send_name(&mut node, subject, "early");
    assert_eq!(run_minutes(&mut node, 1), (String::new(), true));

    send_name(&mut node, subject, "alice");
    assert_eq!(run_minutes(&mut node, 7), ("alice".into(), false));
    assert_eq!(run_minutes(&mut node, 1), ("alice".into(), true));
    send_name(&mut node, subject, "alice");
    assert_eq!(run_minutes(&mut node, 7), ("alice".into(), false));
    assert_eq!(run_minutes(&mut node, 4), (String::new(), true));
}

#[test]
fn largest_rows_are_paged_without_loss() {
    let mut node = TestNode::new();
    let name = "n".repeat(128);
    let resources: Vec<Resource> = (0..200).map(|id| make_resource(id, 0, MINUTE_MS)).collect();
    for resource in &resources {
        node.send_request(&TestRequest {
            label: Some("é".repeat(100)),
            ..TestRequest::new(&[*resource])
        });
    }
    assert_eq!(
        read_table(&mut node, Table::Unnamed).iter_rows().count(),
        128
    );
    for resource in &resources {
        send_name(&mut node, Subject::Bucket(resource.id), &name);
    }

    let pages = read_table(&mut node, Table::Refused);
    let rows = pages.list_buckets();
    assert_eq!(rows.len(), 128);
    assert!(rows.is_sorted_by(|left, right| left.id < right.id));
    assert!(
        rows.iter()
            .all(|row| row.name == name && row.label == "é".repeat(31))
    );
}

#[test]
fn queries_are_rate_limited_and_neither_logged_nor_deduplicated() {
    let mut node = TestNode::new();
    node.send_check(make_refusing_block(1));
    let query = encode_query(&node.key, Table::Refused, [0; 16]);
    let id = next_request_id();

    let reply_count = (0..150).filter_map(|_| node.send_pdu(id, &query)).count();
    assert_eq!(
        (reply_count, node.count_datagrams(Outcome::TopLimited)),
        (100, 50)
    );
    assert_eq!(node.engine.collect_stats().dedup_entries, 1);

    node.advance_ms(200);
    assert!(node.send_pdu(id, &query).is_some());
    let peer = node.create_peer(5);
    peer.import_from(&node, TestNode::export_operations);
    assert_eq!(peer.engine.collect_stats().dedup_entries, 0);
}

#[test]
fn tables_of_many_tenants_stay_within_their_share_of_memory() {
    const MAX_MEMORY_BYTES: u64 = 32 << 20;
    let mut node = TestNode::with_settings(Quotas::default(), |settings| {
        settings.max_memory_bytes = MAX_MEMORY_BYTES;
    });
    let keys: Vec<_> = (1..=40).map(|id| make_key(id, Quotas::default())).collect();
    let tenant_keys: Vec<_> = keys
        .iter()
        .map(|key| TenantKey::new(key.clone(), None))
        .collect();
    node.engine.set_keys(&tenant_keys).unwrap();
    assert_eq!(node.engine.top_memory_bytes(), 0);

    for key in keys {
        node.key = key;
        let bucket_ids = (0..1000).map(|index| if index % 4 == 0 { 0 } else { index });
        send_checks(&mut node, bucket_ids.map(make_refusing_block));
        assert_eq!(read_counts(&mut node, Table::Refused)[0].0, 0);
    }

    // A table's last growth can exceed the share.
    let memory_bytes = node.engine.top_memory_bytes();
    assert!(
        memory_bytes < 2 * MAX_MEMORY_BYTES / 64,
        "{memory_bytes} bytes"
    );
}

#[test]
fn first_refusal_is_listed_after_grants_have_used_the_share_of_memory() {
    let mut node = TestNode::with_settings(Quotas::default(), |settings| {
        settings.max_memory_bytes = 2 << 20;
    });
    send_checks(
        &mut node,
        (1..1000).map(|id| make_block(id, 1, MINUTE_MS, 1)),
    );
    assert!(node.engine.top_memory_bytes() >= (2 << 20) / 64);

    node.send_check(make_refusing_block(0));
    assert_eq!(read_counts(&mut node, Table::Refused), [(0, 1)]);
}
