//! The console's access checks and API, without a browser.

use std::fs;

use r_client::Bucket;
use r_harness::{Fleet, create_relaxed_policy, generate_key, wait_until};
use serde_json::json;
use tempfile::TempDir;

use super::fixture::Console;
use crate::ctl::runner::{EXIT_USAGE, RunCommand, create_ctl_command};
use crate::support::fleet::{connect_to_nodes, start_http_fleet};
use crate::web::http_client::HttpRequest;

fn start_fleet() -> Fleet {
    start_http_fleet(1, |builder, _| builder)
}

#[test]
fn console_refuses_an_address_that_is_not_loopback() {
    for address in ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"] {
        let output = create_ctl_command(&format!("console --listen {address}")).run();
        output.assert_error(EXIT_USAGE, "ssh -L");
    }
}

#[test]
fn console_requires_its_token_a_local_host_and_its_own_origin() {
    let fleet = start_fleet();
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    let bucket = Bucket::per_hour("login", 5);
    assert!(client.check(&bucket).unwrap().is_granted());
    let console = Console::start(&fleet, None);
    let other_console = Console::start(&fleet, None);
    let create_request = |target| HttpRequest::new(target).body(json!({"search": "login=5/1h"}));

    for target in [
        "GET /api/state",
        "POST /api/caller",
        "POST /api/reset",
        "POST /api/doctor",
    ] {
        let request = create_request(target);
        let cookie = format!("token={}", console.token);
        for unauthorized_request in [
            request.clone(),
            request.clone().bearer(""),
            request.clone().bearer(&console.token[..31]),
            request.clone().bearer(&other_console.token),
            request.clone().header("Cookie", &cookie),
        ] {
            let response = unauthorized_request.send_to(console.address);
            assert_eq!(response.status, 401, "{unauthorized_request:?}");
        }
        for foreign_request in [
            request.clone().host("rebound.example"),
            request.clone().header("Origin", "null"),
            request.clone().header("Origin", "http://rebound.example"),
            request
                .clone()
                .header("Origin", &format!("http://{}", other_console.address)),
        ] {
            let response = console.send_request(foreign_request.clone());
            assert_eq!(response.status, 403, "{foreign_request:?}");
        }
    }
    let foreign_page_request = HttpRequest::new("GET /").host("rebound.example");
    assert_eq!(foreign_page_request.send_to(console.address).status, 403);
    assert_eq!(
        console
            .send_request(create_request("GET /api/reset"))
            .status,
        404
    );
    assert_eq!(console.post_json("reset", json!({"search": 1})).status, 400);
    let large_body = json!({"search": "a".repeat(33 << 10)});
    assert_eq!(console.post_json("reset", large_body).status, 413);

    // An SSH tunnel can have another port. No request above has freed the token.
    let tunnelled_request = create_request("POST /api/reset")
        .host("localhost:9")
        .header("Origin", "http://localhost:9");
    let response = console.send_request(tunnelled_request);
    assert_eq!(response.parse_json(), json!({"freed_tokens": 1}));

    let page = HttpRequest::new("GET /").send_to(console.address);
    assert_eq!(page.status, 200);
    for response in [page, response] {
        let policy = response.get_header("content-security-policy");
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        assert!(!policy.contains("unsafe"), "{policy}");
        assert_eq!(response.get_header("cache-control"), "no-store");
        assert_eq!(response.get_header("set-cookie"), "");
        assert!(!response.body.contains(&console.token));
    }
}

#[test]
fn console_shows_only_its_tenant_and_polling_does_not_reach_the_fleet() {
    let other_key = generate_key();
    let mut fleet = start_http_fleet(2, |builder, _| builder);
    // Only one node has the other tenant's key, which `r-ctl doctor` reports with its ID.
    let keys = format!(
        "{} test\n{} neighbour\n",
        *fleet.key.reveal(),
        *other_key.reveal()
    );
    fs::write(fleet.nodes[0].path("keys"), keys).unwrap();
    fleet.nodes[0].terminate();
    fleet.nodes[0].restart();
    let other_client = connect_to_nodes(&other_key, &fleet.addresses()[..1]);
    assert!(
        other_client
            .check(Bucket::per_hour("a", 1))
            .unwrap()
            .is_granted()
    );

    let console = Console::start(&fleet, None);
    let state = console.wait_for_state("every reading", |state| {
        ["fleet", "top", "doctor"]
            .iter()
            .all(|name| !state[name]["value"].is_null())
    });
    assert_eq!(state["fleet"]["value"]["tenant"]["name"], "test");
    assert_eq!(state["top"]["value"]["busiest"], json!([]));
    for private_text in [
        "neighbour",
        &other_key.id().to_string(),
        &fleet.key.reveal(),
    ] {
        assert!(!state.to_string().contains(private_text), "{state}");
    }

    const POLL_COUNT: usize = 200;
    let count_packets = || fleet.nodes[1].get_metric("r_server_received_packets_total");
    let initial_count = count_packets();
    for _ in 0..POLL_COUNT {
        console.get_state();
    }
    assert!(count_packets() - initial_count < POLL_COUNT as f64);
}

#[test]
fn console_reloads_its_rules_and_keeps_them_after_an_invalid_edit() {
    let fleet = start_fleet();
    let directory = TempDir::new().unwrap();
    let rules_path = directory.path().join("rules.toml");
    let write_limit = |limit| {
        let rule = format!("name = 'api'\nkey = 'identity'\nlimit = '{limit}'");
        fs::write(&rules_path, format!("namespace = 'shop'\n[[rule]]\n{rule}")).unwrap();
    };
    write_limit("5/h");
    let console = Console::start(&fleet, Some(&rules_path));
    let read_limit = || {
        let details = console
            .post_json("caller", json!({"search": "42"}))
            .parse_json();
        details["explanation"]["rules"][0]["tiers"][0]["limits"][0]["limit"].clone()
    };

    write_limit("many");
    console.wait_for_state("the reload's error", |state| {
        state["rules_error"].is_string()
    });
    assert_eq!(read_limit(), 5);

    write_limit("7/h");
    wait_until("the new limit", || read_limit() == 7);
    assert!(console.get_state()["rules_error"].is_null());
}

#[test]
fn search_with_rules_also_finds_rows_and_buckets_of_other_keys() {
    let fleet = start_fleet();
    let builder = fleet.client_builder().policy(create_relaxed_policy());
    let client = builder.report_keys().build_blocking().unwrap();
    for _ in 0..2 {
        let _ = client.check(Bucket::per_hour("login:dana", 1)).unwrap();
    }
    let directory = TempDir::new().unwrap();
    let rules_path = directory.path().join("rules.toml");
    let rules = "namespace = 'shop'\n[[rule]]\nname = 'api'\nkey = 'identity'\nlimit = '5/h'";
    fs::write(&rules_path, rules).unwrap();
    let console = Console::start(&fleet, Some(&rules_path));
    let state = console.wait_for_state("the row's name", |state| {
        state["top"]["value"]["refused"][0]["name"] == "login:dana"
    });
    let row_id = state["top"]["value"]["refused"][0]["id"].as_str().unwrap();
    let read_details = |search: &str| {
        console
            .post_json("caller", json!({"search": search}))
            .parse_json()
    };

    for search in ["dana", &row_id[..8]] {
        let details = read_details(search);
        assert_eq!(details["search"], format!("identity={search}"));
        assert_eq!(details["matching_rows"][0]["id"], row_id, "{search}");
    }
    assert_eq!(read_details("login:dana=1/1h")["bucket"]["used"], 1);
}
