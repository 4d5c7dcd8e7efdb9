//! Checks the tables that a complete client builds from mutated pages.

use r_client::Client;
use r_wire::top::{BucketRow, GuardRow, Page, Query, Row, Summary, Table, TopMessage};
use r_wire::{BucketId, BucketKind, Credential, Header, Lockout, MAX_DATAGRAM_BYTES, TrackerId};
use tokio::net::UdpSocket;

use crate::client::{block_on, build_long_timeout_policy};
use crate::messages::{TestKey, fix_size_field, seal_datagram};
use crate::script::mutate_message;

/// Reads the tables from a server that sends a mutated page before each valid one. Returns the
/// number of rows.
pub fn read_mutated_tables(key: TestKey, max_length: u16, mask: &[u8]) -> usize {
    check_page_round_trip(mask);

    block_on(async {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let client = Client::builder(key.to_api_key())
            .servers([socket.local_addr().unwrap()])
            .policy(build_long_timeout_policy(&key.to_api_key()))
            .build()
            .unwrap();
        let top = tokio::select! {
            result = client.top() => result.unwrap(),
            () = serve_pages(&socket, key, max_length, mask) => unreachable!(),
        };

        for rows in [&top.refused, &top.busiest] {
            assert!(rows.is_sorted_by(|left, right| left.count >= right.count));
            assert!(rows.iter().all(|row| (0.0..=1.0).contains(&row.share)));
        }
        top.refused.len() + top.busiest.len() + top.guards.len()
    })
}

/// Asserts that `pdu`, if it is a page, has the same rows after encoding it again.
fn check_page_round_trip(pdu: &[u8]) {
    if let Ok(page) = Page::decode(pdu) {
        let mut encoded = Vec::new();
        Page::encode(
            page.table,
            &page.summary,
            page.iter_rows(),
            pdu.len(),
            &mut encoded,
        );
        assert!(
            Page::decode(&encoded)
                .unwrap()
                .iter_rows()
                .eq(page.iter_rows())
        );
    }
}

async fn serve_pages(socket: &UdpSocket, key: TestKey, max_length: u16, mask: &[u8]) {
    let credential = Credential::new(&key.to_api_key());
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    loop {
        let (length, client_address) = socket.recv_from(&mut buffer).await.unwrap();
        let header = Header::decode(&buffer[..length]).unwrap();
        let pdu = credential.open(&mut buffer[..length]).unwrap();
        let Ok(TopMessage::Query(query)) = TopMessage::decode(pdu) else {
            continue;
        };

        let page = encode_page(query.table);
        let mut mutated = page.clone();
        mutate_message(&mut mutated, max_length, mask);
        mutated.truncate(credential.max_pdu_bytes());
        fix_size_field(&mut mutated);
        check_page_round_trip(&mutated);

        for pdu in [mutated, page] {
            let datagram = seal_datagram(&credential, &header, &pdu);
            socket.send_to(&datagram, client_address).await.unwrap();
        }
    }
}

fn encode_page(table: Table) -> Vec<u8> {
    let rows = [1, 2].map(|number: u8| match table {
        Table::Guards => Row::Guard(GuardRow {
            id: TrackerId([number; 16]),
            check_count: 300,
            refusal_count: number.into(),
            threshold_ms: 100,
            latency_ms: 250,
            name: "database",
            label: "api",
        }),
        _ => Row::Bucket(BucketRow {
            id: BucketId([number; 16]),
            kind: BucketKind::Sliding,
            count: number.into(),
            limit: 5,
            window_ms: 60_000,
            lockout: (number == 1).then_some(Lockout {
                id: BucketId([9; 16]),
                duration_ms: 1000,
            }),
            name: "login:é",
            label: "api",
        }),
    });

    let mut pdu = Vec::new();
    Page::encode(table, &Summary::default(), rows, Query::MIN_BYTES, &mut pdu);
    pdu
}
