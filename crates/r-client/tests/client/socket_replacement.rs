//! When the dispatcher requests a new socket for a server.

use crate::fixture::Fixture;

/// Sends a request every 100 ms for 3.5 s, to which `server_ids` reply immediately and
/// `late_server_ids` after the horizon. Returns the time in milliseconds and the server of each
/// socket replacement.
fn collect_replacements(server_ids: &[u64], late_server_ids: &[u64]) -> Vec<(u128, u16)> {
    let mut fixture = Fixture::new();
    let mut replacements = Vec::new();

    for _ in 0..35 {
        let id = fixture.send_request();
        for &server_id in server_ids {
            fixture.deliver_grant(server_id, id);
        }
        fixture.advance_ms(100);
        for &server_id in late_server_ids {
            fixture.deliver_grant(server_id, id);
        }
        while let Some(address) = fixture.dispatcher.poll_socket_replacement() {
            replacements.push((fixture.now.as_millis(), address.port()));
        }
    }

    let stats = fixture.dispatcher.stats();
    assert_eq!(stats.socket_replacements, replacements.len() as u64);
    replacements
}

#[test]
fn only_the_socket_without_replies_is_replaced_once_a_second() {
    let expected = [(1100, 2), (2100, 2), (3100, 2)];
    assert_eq!(collect_replacements(&[1, 3], &[]), expected);
}

#[test]
fn every_socket_is_replaced_if_no_server_replies() {
    assert_eq!(collect_replacements(&[], &[]).len(), 3 * 3);
}

#[test]
fn socket_that_receives_only_late_replies_is_kept() {
    assert_eq!(collect_replacements(&[1, 3], &[2]), []);
}
