//! The PDUs for heavy hitters: their test vectors, their limits and malformed input.

use r_wire::top::{
    BucketRow, GuardRow, MAX_NAME_BYTES, Names, Page, Query, Row, Subject, Summary, Table,
    TopMessage, truncate_name,
};
use r_wire::{BucketId, BucketKind, Lockout, Message, TrackerId};
use serde_json::Value;

use crate::fixtures::encode_to_vec;
use crate::vectors::{
    decode_hex, decode_hex_array, expect_array, expect_int, expect_str, load_vectors,
};

fn parse_subject(row: &Value) -> Subject {
    match row.get("tracker_id") {
        Some(id) => Subject::Tracker(TrackerId(decode_hex_array(id))),
        None => Subject::Bucket(BucketId(decode_hex_array(&row["bucket_id"]))),
    }
}

fn parse_row(table: Table, row: &Value) -> Row<'_> {
    match parse_subject(row) {
        subject if table == Table::Unnamed => Row::Unnamed(subject),
        Subject::Bucket(id) => Row::Bucket(BucketRow {
            id,
            kind: BucketKind::from_repr(expect_int(&row["kind"])).unwrap(),
            count: expect_int(&row["count"]),
            limit: expect_int(&row["limit"]),
            window_ms: expect_int(&row["window_ms"]),
            lockout: row.get("lockout_id").map(|id| Lockout {
                id: BucketId(decode_hex_array(id)),
                duration_ms: expect_int(&row["lockout_ms"]),
            }),
            name: expect_str(&row["name"]),
            label: expect_str(&row["label"]),
        }),
        Subject::Tracker(id) => Row::Guard(GuardRow {
            id,
            check_count: expect_int(&row["checks"]),
            refusal_count: expect_int(&row["refusals"]),
            threshold_ms: expect_int(&row["threshold_ms"]),
            latency_ms: expect_int(&row["latency_ms"]),
            name: expect_str(&row["name"]),
            label: expect_str(&row["label"]),
        }),
    }
}

/// Yields each proper prefix of `pdu`, with a correct size field.
fn iter_prefixes(pdu: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (4..pdu.len()).map(|length| {
        let mut prefix = pdu[..length].to_vec();
        prefix[2..4].copy_from_slice(&(length as u16).to_le_bytes());
        prefix
    })
}

#[test]
fn pages_match_the_vectors_and_no_prefix_decodes() {
    let vectors = load_vectors("top.json");
    let inputs = &vectors["inputs"];
    let summary = Summary {
        window_ms: expect_int(&inputs["window_ms"]),
        uptime_ms: expect_int(&inputs["uptime_ms"]),
        check_count: expect_int(&inputs["checks"]),
        refusal_count: expect_int(&inputs["refusals"]),
    };
    for case in expect_array(&vectors["pages"]) {
        let table = Table::from_repr(expect_int(&case["table"])).unwrap();
        let rows = expect_array(&case["rows"])
            .iter()
            .map(|row| parse_row(table, row));
        let pdu = decode_hex(&case["page_pdu"]);
        let encode =
            |out: &mut _| Page::encode(table, &summary, rows.clone(), Query::MIN_BYTES, out);
        assert_eq!(encode_to_vec(encode), pdu);

        let page = Page::decode(&pdu).unwrap();
        assert_eq!(
            (page.table, page.summary, page.next_id),
            (table, summary, None)
        );
        assert!(page.iter_rows().eq(rows));
        assert!(iter_prefixes(&pdu).all(|prefix| Page::decode(&prefix).is_err()));
        assert!(TopMessage::decode(&pdu).is_err());
    }
}

#[test]
fn query_matches_the_vector_and_needs_its_padding() {
    let case = &load_vectors("top.json")["query"];
    let query = Query {
        table: Table::from_repr(expect_int(&case["table"])).unwrap(),
        start_id: decode_hex_array(&case["start_id"]),
    };
    let pdu = decode_hex(&case["query_pdu"]);
    assert_eq!(encode_to_vec(|out| query.encode(pdu.len() + 27, out)), pdu);
    std::assert_matches!(TopMessage::decode(&pdu), Ok(TopMessage::Query(decoded)) if decoded == query);

    assert!(Message::decode(&pdu).is_err() && Page::decode(&pdu).is_err());
    for prefix in iter_prefixes(&pdu) {
        assert_eq!(
            TopMessage::decode(&prefix).is_ok(),
            prefix.len() >= Query::MIN_BYTES
        );
    }
}

#[test]
fn names_match_the_vector_and_must_be_complete_utf8() {
    let case = &load_vectors("top.json")["names"];
    let names: Vec<_> = expect_array(&case["names"])
        .iter()
        .map(|entry| (parse_subject(entry), expect_str(&entry["name"])))
        .collect();
    let mut pdu = decode_hex(&case["names_pdu"]);
    assert_eq!(
        encode_to_vec(|out| _ = Names::encode(&names, pdu.len(), out)),
        pdu
    );
    assert_eq!(
        Names::encode(&names, pdu.len() - 1, &mut Vec::new()),
        names.len() - 1
    );
    std::assert_matches!(TopMessage::decode(&pdu), Ok(TopMessage::Names(decoded)) if decoded.iter().eq(names));

    assert!(iter_prefixes(&pdu).all(|prefix| TopMessage::decode(&prefix).is_err()));
    *pdu.last_mut().unwrap() = 0xFF;
    assert!(TopMessage::decode(&pdu).is_err());
}

#[test]
fn long_or_invalid_name_becomes_bounded_utf8() {
    let longest = "a".repeat(MAX_NAME_BYTES);
    assert_eq!(truncate_name(longest.as_bytes()), longest);
    assert_eq!(
        truncate_name("é".repeat(65).as_bytes()),
        "é".repeat(62) + "…"
    );
    assert_eq!(truncate_name(&[0xFF; 100]), "\u{FFFD}".repeat(41) + "…");
}
