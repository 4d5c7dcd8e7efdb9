//! `r-ctl top` and `r-ctl reset --id` against real nodes.

use std::net::UdpSocket;
use std::time::SystemTime;

use r_client::Bucket;
use r_harness::{Fleet, HOUR, generate_key, wait_for};
use r_wire::top::{Names, Subject};
use r_wire::{BucketId, Credential, Header, NonceSequence, RequestId};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::runner::{
    EXIT_NO_DECISION, EXIT_SUCCESS, EXIT_USAGE, RunCommand, add_server_flags, create_call_command,
};
use super::terminal::Terminal;
use crate::official_clients::adapter::ClientAdapter;
use crate::official_clients::rust_adapter::RustAdapter;
use crate::support::fleet::{connect_to_nodes, start_peer_fleet, start_single_node_fleet};
use crate::support::old_server::start_old_server;

/// Would clear the screen, set the title, start a C1 sequence and reverse the line.
const HOSTILE_NAME: &str = "a\x1b[2J\x1b]0;x\x07\u{9b}1m\u{202e}\n";
const ESCAPED_NAME: &str = r"a\u{1b}[2J\u{1b}]0;x\u{7}\u{9b}1m\u{202e}\n";

fn read_top(fleet: &Fleet) -> Value {
    create_call_command(fleet, "top --json")
        .run()
        .expect_json(EXIT_SUCCESS)
}

/// Makes a bucket with a limit of 1 refuse `refusal_count` times, and reports its name to the first
/// node.
fn throttle_named_bucket(fleet: &Fleet, name: &str, refusal_count: usize) {
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    for _ in 0..=refusal_count {
        let _ = client.check(Bucket::per_hour(name, 1)).unwrap();
    }

    let id = BucketId::canonical(fleet.key.format().dialect(), name.as_bytes(), 3_600_000, 1);
    let mut pdu = Vec::new();
    Names::encode(&[(Subject::Bucket(id), name)], 1000, &mut pdu);
    let header = Header {
        sender: fleet.key.id().0,
        request_id: RequestId(rand::random()),
        timestamp_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64,
        keep_port: false,
    };
    let mut datagram = Vec::new();
    Credential::new(&fleet.key).seal(&header, &pdu, &mut NonceSequence::random(), &mut datagram);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(&datagram, fleet.nodes[0].address()).unwrap();
}

#[test]
fn bucket_of_an_official_client_is_listed_after_a_restart_and_freed_by_its_id() {
    let mut fleet = start_peer_fleet();
    let mut official_client = RustAdapter::connect(&fleet);
    let grant_count = (0..7)
        .filter(|_| official_client.check_bucket("customer:42", 3))
        .count();
    assert_eq!(grant_count, 3);

    // The oldest node has lost its tables, so another is read.
    fleet.nodes[0].kill();
    fleet.nodes[0].restart();
    let top = wait_for("a node with the counts", || {
        Some(read_top(&fleet)).filter(|top| top["server_id"] != 1)
    });
    let id = top["refused"][0]["id"].as_str().unwrap();
    let expected_row = json!({
        "id": id, "name": null, "count": 4, "share": 1.0, "label": "rust", "kind": "sliding",
        "limit": 3, "window_ms": HOUR.as_millis() as u64, "lockout": null,
    });
    assert_eq!(top["refused"], json!([expected_row]));
    assert_eq!(top["busiest"][0]["count"], 7);

    let text = create_call_command(&fleet, "top")
        .run()
        .expect_exit(EXIT_SUCCESS);
    assert!(
        text.contains(&format!("{id}        4  100.0%  3/1h   rust\n")),
        "{text}"
    );
    assert!(text.contains("report_keys"), "{text}");

    let run_reset = |id: &str| create_call_command(&fleet, &format!("reset --id {id}")).run();
    run_reset(&"0".repeat(32)).assert_error(EXIT_USAGE, "lists no bucket");
    run_reset(&id[..7]).assert_error(EXIT_USAGE, "8 to 32 hexadecimal digits");
    let output = run_reset(&id[..8].to_uppercase()).expect_exit(EXIT_SUCCESS);
    assert_eq!(output, "tokens freed: 3\n");
    assert!(official_client.check_bucket("customer:42", 3));
}

#[test]
fn old_server_is_named_unless_a_new_one_replies() {
    let mut fleet = start_single_node_fleet(&generate_key());
    let old_server = start_old_server(&fleet.key);
    let run_top = |fleet: &Fleet, addresses: &[_]| {
        let mut command = create_call_command(fleet, "top --json");
        add_server_flags(&mut command, addresses);
        command.run()
    };
    let addresses = [old_server.local_addr().unwrap(), fleet.nodes[0].address()];

    assert_eq!(
        run_top(&fleet, &addresses).expect_json(EXIT_SUCCESS)["server_id"],
        1
    );
    fleet.nodes[0].kill();
    std::thread::scope(|scope| {
        scope.spawn(|| run_top(&fleet, &addresses[..1]).assert_error(EXIT_USAGE, "is too old"));
        run_top(&fleet, &addresses[1..]).assert_error(EXIT_NO_DECISION, "no server replied");
    });
}

#[test]
fn live_view_escapes_names_and_follows_the_fleet_and_the_terminal() {
    let mut fleet = start_single_node_fleet(&generate_key());
    let mut terminal = Terminal::spawn(&create_call_command(&fleet, "top"));
    terminal.wait_for_screen("the empty state", |text| text.contains("No checks"));

    throttle_named_bucket(&fleet, &"顧客".repeat(20), 3);
    throttle_named_bucket(&fleet, HOSTILE_NAME, 2);
    let screen = terminal.wait_for_screen("both names", |text| {
        text.contains("顧客") && text.contains(ESCAPED_NAME) && text.ends_with("all rows")
    });
    let rows: Vec<_> = screen
        .lines()
        .skip(3)
        .take(3)
        .map(|row| &row[10..])
        .collect();
    assert_eq!(
        rows,
        [
            format!("{:47}  REFUSED  SHARE  LIMIT", "NAME"),
            format!("{}顧…        3  60.0%  1/1h", "顧客".repeat(11)),
            format!("{ESCAPED_NAME:47}        2  40.0%  1/1h"),
        ]
    );

    for args in ["top", "top --json"] {
        let text = create_call_command(&fleet, args)
            .run()
            .expect_exit(EXIT_SUCCESS);
        assert!(
            !text.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']),
            "{text:?}"
        );
    }
    assert_eq!(read_top(&fleet)["refused"][1]["name"], HOSTILE_NAME);

    terminal.resize(6, 44);
    terminal.wait_for_screen("the small layout", |text| {
        text.contains("Most refused (1 of 2)") && text.contains("60.0%  1/1h")
    });

    terminal.resize(24, 80);
    fleet.nodes[0].suspend();
    terminal.wait_for_screen("the outage", |text| {
        text.contains("does not reply") && text.contains("顧客")
    });
    fleet.nodes[0].resume();
    terminal.wait_for_screen("the recovery", |text| {
        text.starts_with("5 of 7 checks refused")
    });

    terminal.send_keys("q");
    assert!(terminal.wait_for_clean_exit().success());
}

#[test]
fn quoted_name_is_printed_so_that_it_can_be_pasted() {
    let fleet = start_single_node_fleet(&generate_key());
    let name = r#"api identity='Ann Lee' header:x-team="O'Neil\\x""#;
    throttle_named_bucket(&fleet, name, 1);

    let text = wait_for("the name", || {
        let output = create_call_command(&fleet, "top").run();
        Some(output.expect_exit(EXIT_SUCCESS)).filter(|text| text.contains("Ann Lee"))
    });
    assert!(text.contains(name), "{text}");
}

#[test]
fn ctrl_c_and_sigterm_restore_the_terminal() {
    let fleet = start_single_node_fleet(&generate_key());
    for uses_signal in [false, true] {
        let mut terminal = Terminal::spawn(&create_call_command(&fleet, "top"));
        terminal.wait_for_screen("the first frame", |text| text.contains("q: quit"));
        if uses_signal {
            kill_process(Pid::from_child(&terminal.child), Signal::TERM).unwrap();
        } else {
            terminal.send_keys("\x03");
        }
        assert!(terminal.wait_for_clean_exit().success());
    }
}
