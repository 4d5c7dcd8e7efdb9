//! Peer membership: which peers a node waits for, persists and removes.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use r_harness::{DOMAIN, NameServer, Node, find_free_address, generate_key, wait_until};
use r_wire::ServerId;

use crate::support::log_messages::{LISTENING, SECRET_MISMATCH, SERVING};

const MAX_PEERS: usize = 64;

/// Returns whether the peers file of `node` contains the address of `peer`.
fn has_persisted_peer(node: &Node, peer: &Node) -> bool {
    let peers_file = fs::read_to_string(node.path("state/peers")).unwrap_or_default();
    peers_file.contains(&peer.address().to_string())
}

#[test]
fn empty_fleet_serves_despite_one_wrong_secret() {
    let key = generate_key();
    let addresses = [(); 3].map(|()| find_free_address());
    let secrets = ["s", "s", "x"].map(|character| character.repeat(32));

    let nodes = [0, 1, 2].map(|index| {
        Node::builder(&key)
            .listen(&[addresses[index]])
            .peers(&addresses)
            .file("secret", &secrets[index])
            .spawn()
    });

    // The side that serves first is no longer empty, so the other side may never become ready.
    wait_until("a node to serve", || {
        nodes.iter().any(|node| node.read_log().contains(SERVING))
    });
    wait_until("every node to log the mismatch", || {
        nodes
            .iter()
            .all(|node| node.read_log().contains(SECRET_MISMATCH))
    });
}

#[test]
fn corrupt_peers_file_is_logged_and_missing_one_is_not() {
    const WARNING: &str = "cannot read the peers file";
    let mut node = Node::builder(&generate_key()).peers(&[]).start();
    assert!(!node.read_log().contains(WARNING));

    node.kill();
    fs::write(node.path("state/peers"), "[{").unwrap();
    node.restart();

    assert!(node.read_log().contains(WARNING));
}

#[test]
fn old_address_of_moved_peer_is_removed_and_killed_peer_is_kept() {
    let key = generate_key();
    let mut node = Node::builder(&key).peers(&[]).flag("--http", 0).start();
    let address = node.address();
    let start_peer = |server_id: u64| {
        Node::builder(&key)
            .peers(&[address])
            .flag("--server-id", server_id)
            .start()
    };
    let mut peer_before_move = start_peer(1);
    let mut killed_peer = start_peer(2);
    wait_until("both peers to be persisted", || {
        has_persisted_peer(&node, &peer_before_move) && has_persisted_peer(&node, &killed_peer)
    });

    // The node restarts too, so it must read each address's server ID from its peers file.
    node.kill();
    killed_peer.kill();
    peer_before_move.kill();
    node.respawn();
    let peer_after_move = start_peer(1);

    wait_until("the old address to be removed", || {
        !has_persisted_peer(&node, &peer_before_move)
    });
    assert!(has_persisted_peer(&node, &peer_after_move));
    assert!(has_persisted_peer(&node, &killed_peer));
    assert_eq!(node.get_metric("r_server_peers{"), 2.0);
}

#[test]
fn previous_own_address_from_a_cached_dns_response_is_removed() {
    let [previous_address, address] = [(); 2].map(|()| find_free_address());
    let name_server = NameServer::start();
    name_server.publish(&[(ServerId(1), previous_address)]);
    let mut node = Node::builder(&generate_key())
        .listen(&[address])
        .peers(&[])
        .flag("--server-id", 1)
        .flag("--domain", DOMAIN)
        .flag("--http", 0)
        .env("RCLIENT_DNS_SERVER", name_server.address())
        .start();
    node.wait_for_log("node is cold");

    name_server.publish(&[(ServerId(1), address)]);
    node.wait_for_log("node is warm");
    assert_eq!(node.get_metric("r_server_peers{"), 0.0);
}

#[test]
fn skipped_peer_and_invalid_peer_response_are_counted() {
    let key = generate_key();
    let unrelated_service = TcpListener::bind(find_free_address()).unwrap();
    let mut peers: Vec<_> = (1..MAX_PEERS).map(|_| find_free_address()).collect();
    peers.push(unrelated_service.local_addr().unwrap());
    let mut node = Node::builder(&key).peers(&peers).flag("--http", 0).spawn();
    node.wait_for_log(LISTENING);

    let _excess_peer = Node::builder(&key).peers(&[node.address()]).spawn();
    node.wait_for_log("peer limit reached");
    assert!(node.get_metric("r_server_skipped_peers_total") >= 1.0);
    assert_eq!(node.get_metric("r_server_peers{"), MAX_PEERS as f64);

    wait_until("an invalid response to be counted", || {
        let (mut stream, _) = unrelated_service.accept().unwrap();
        let _ = stream.write_all(b"SSH-2.0\r\n");
        let _ = stream.read_to_end(&mut Vec::new());
        node.get_metric("r_server_invalid_peer_messages_total") >= 1.0
    });
}
