//! The page's states, its keyboard use, its narrow layout and its handling of untrusted names.

use std::time::Duration;

use r_client::{Bucket, Request, Tracker};
use r_harness::{Fleet, create_relaxed_policy, generate_key, wait_until};
use serde_json::Value;

use super::browser::{ARROW_DOWN, Browser, ENTER, ESCAPE, TAB};
use super::fixture::Console;
use crate::ctl::runner::create_inspection_command;
use crate::support::fleet::{connect_to_nodes, create_client_command, start_peer_fleet};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const FOCUSED_TEXT: &str = "document.activeElement.textContent";
const HAS_NO_OVERFLOW: &str = "[document.documentElement, ...document.querySelectorAll(
    'dialog[open], .drawer-body, .table-scroller, .card')]
    .every((element) => element.scrollWidth <= element.clientWidth)";

#[test]
#[ignore = "needs chromium and chromedriver"]
fn page_shows_hostile_names_as_text_and_works_by_keyboard_on_a_narrow_screen() {
    let fleet = start_peer_fleet();
    let builder = fleet.client_builder().policy(create_relaxed_policy());
    let client = builder.report_keys().build_blocking().unwrap();
    let long_name = "wide.".repeat(24);
    let send_checks = |name: &str, count| {
        let guard = Tracker::new(MARKUP).below(Duration::from_millis(250));
        let bucket = Bucket::per_hour(name, 1);
        let request = Request::new().bucket(bucket).guard(guard).label(MARKUP);
        for _ in 0..count {
            let _ = client.check(&request).unwrap();
        }
    };
    send_checks(MARKUP, 9);
    send_checks("left\u{202e}right", 7);
    send_checks(&long_name, 5);

    let console = Console::start(&fleet, None);
    let browser = Browser::start();
    browser.set_viewport(375, 700);
    browser.set_color_scheme("dark");
    browser.open_url(&console.format_url());
    for name in [MARKUP, "left\\u{202e}right", &long_name] {
        browser.wait_for_text("#refused button", name);
    }
    browser.wait_for_text("#guards .row-name", MARKUP);
    assert_eq!(
        browser.evaluate("document.querySelector('main img')"),
        Value::Null
    );
    assert_eq!(browser.evaluate(HAS_NO_OVERFLOW), true);
    assert_eq!(browser.evaluate("location.hash"), "");

    // The tab stops are the search, the theme, the time range, and one row of each table.
    let get_background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    assert_eq!(get_background(), "rgb(12, 14, 19)");
    browser.press_keys(&[TAB, TAB, ENTER].concat());
    assert_eq!(get_background(), "rgb(246, 247, 249)");
    browser.press_keys(&[TAB, TAB, ARROW_DOWN, ARROW_DOWN].concat());
    assert_eq!(browser.evaluate(FOCUSED_TEXT), long_name);

    // The focus follows its row from the last position to the first.
    send_checks(&long_name, 20);
    browser.wait_for_text("#refused tr:first-child", &long_name);
    assert_eq!(browser.evaluate(FOCUSED_TEXT), long_name);

    let get_used_tokens = || {
        client
            .peek(Bucket::per_hour(&long_name, 1))
            .unwrap()
            .buckets()[0]
            .used
    };
    browser.press_keys(ENTER);
    browser.wait_for_text("#caller-details", "r-ctl console RULES");
    browser.press_keys(&[TAB, ENTER].concat());
    browser.wait_for_text("#confirm-dialog", &long_name);
    assert_eq!(browser.evaluate(HAS_NO_OVERFLOW), true);
    // The focus starts on Cancel, and returns to the button that opened the dialog.
    browser.press_keys(ENTER);
    browser.wait_until_true(&format!("{FOCUSED_TEXT} === 'Reset…'"));
    assert_eq!(get_used_tokens(), 1);
    browser.press_keys(ENTER);
    // The dialog reopens before its `close` event, which must not cancel the new confirmation.
    browser.evaluate(
        "['#cancel-reset', '.reset-button'].forEach((name) => document.querySelector(name).click())",
    );
    browser.press_keys(&[TAB, ENTER].concat());
    browser.wait_for_text("#caller-message", "Tokens freed: 1");
    assert_eq!(get_used_tokens(), 0);
    browser.press_keys(ESCAPE);
    assert_eq!(browser.evaluate(FOCUSED_TEXT), long_name);

    browser.press_keys(&["/onerror", ENTER].concat());
    browser.click(".match-button", MARKUP);
    browser.wait_for_text("#caller-title", MARKUP);
    browser.wait_for_text("#caller-details dd", MARKUP);
    browser.press_keys(&[ESCAPE, MARKUP, "=1/1h", ENTER].concat());
    browser.wait_for_text("#caller-details .badge", "Throttled");
    assert_eq!(
        browser.evaluate("document.querySelector('dialog img')"),
        Value::Null
    );
    browser.assert_log_is_empty();
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn page_shows_an_empty_a_degraded_and_a_lost_fleet_and_a_stopped_console() {
    let mut fleet = start_peer_fleet();
    let mut console = Console::start(&fleet, None);
    let browser = Browser::start();
    browser.open_url(&format!("http://{}/#token=wrong", console.address));
    browser.wait_for_text("#unauthorized", "no valid token");
    assert!(browser.take_log().iter().all(|entry| entry.contains("401")));

    browser.open_url(&console.format_url());
    browser.wait_for_text("#health", "3 of 3 serving");
    browser.wait_for_text("#refused", "Nobody is being throttled");
    browser.wait_for_text("#nodes tbody tr:nth-child(1)", "Oldest");
    browser.wait_for_text("#doctor li", "OK");

    // A reload keeps the token and the charts' history.
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    wait_until("a sample with refusals", || {
        let _ = client.check(Bucket::per_hour("login", 1)).unwrap();
        console.get_state()["fleet"]["value"]["rates"]["refused"].as_f64() > Some(0.0)
    });
    browser.reload_page();
    browser.wait_until_true(
        "/Peak [0.]*[1-9]/.test(document.querySelector('#refused-chart').textContent)",
    );
    browser.wait_for_text("#refused tr", "name not reported");

    fleet.nodes[0].kill();
    browser.wait_for_text("#health", "2 of 3 serving");
    browser.wait_for_text("#nodes tbody tr:nth-child(1)", "Unreachable");
    browser.wait_for_text("#nodes tbody tr:nth-child(2)", "Oldest");

    for node in &mut fleet.nodes[1..] {
        node.kill();
    }
    browser.wait_for_text("#banners", "The fleet is unreachable");
    browser.click("#run-doctor", "Check now");
    browser.wait_for_text("#doctor li", "Fault");
    browser.assert_log_is_empty();

    assert!(console.process.terminate().success());
    browser.wait_for_text("#banners", "The console does not respond");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn page_shows_what_it_can_if_only_udp_or_only_http_works() {
    let browser = Browser::start();

    // These nodes have no HTTP listener. Nothing can listen on port 0.
    let udp_fleet = Fleet::start(&generate_key());
    let client = connect_to_nodes(&udp_fleet.key, &udp_fleet.addresses());
    assert!(
        client
            .check(Bucket::per_hour("login", 7))
            .unwrap()
            .is_granted()
    );
    let console = Console::start_command(create_client_command(&udp_fleet, "r-ctl").args([
        "console",
        "--http-port",
        "0",
    ]));
    browser.open_url(&console.format_url());
    browser.wait_for_text("#banners", "HTTP ports are unreachable");
    browser.wait_for_text("#busiest tr", "7 / 1h");
    browser.wait_for_text("#nodes tr", "No status");

    // The nodes drop every datagram of a key that they do not know.
    let http_fleet = start_peer_fleet();
    let mut command = create_inspection_command(&http_fleet, "console");
    let other_console =
        Console::start_command(command.env("RATELIMITLY_AUTH_KEY", &*generate_key().reveal()));
    browser.open_url(&other_console.format_url());
    browser.wait_for_text("#banners", "No node knows this key");
    browser.wait_for_text("#nodes tr", "Serving");
    browser.wait_for_text("#refused", "Unavailable");
    browser.assert_log_is_empty();
}
