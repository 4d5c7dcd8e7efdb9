//! Guards, shadow rules and outages.

use std::time::Duration;

use r_client::Tracker;
use tokio::time::sleep;

use crate::fixture::{BURST_SIZE, Fixture, get};

/// Long enough for the client to send its queued samples, and for shadow rule tasks to finish.
const BACKGROUND_WORK_DELAY: Duration = Duration::from_millis(500);

#[tokio::test(start_paused = true)]
async fn guard_refusal_is_logged_with_the_rule_name() {
    let fixture =
        Fixture::new("rule = [{ name = 'db', guard = { threshold = '100ms', min_samples = 1 } }]");
    let client = fixture.fleet.client();
    let tracker = Tracker::new("shop/db").min_samples(1);
    client.report(&tracker, Duration::from_millis(150)).unwrap();
    sleep(BACKGROUND_WORK_DELAY).await;

    assert_eq!(fixture.get_status(&get("/")).await, 503);
    let log = fixture.read_log();
    assert!(log.contains(r#"refused rule="db""#), "{log}");
}

#[tokio::test(start_paused = true)]
async fn shadow_rule_logs_without_affecting_enforced_rules() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'shadow', paths = ['/'], limit = '2/h', shadow = true },
            { name = 'other-shadow', limit = '4/h', shadow = true },
            { name = 'enforced', fallback = true, limit = '5/h' },
        ]",
    );
    assert_eq!(fixture.count_admitted(&get("/")).await, 5);
    sleep(BACKGROUND_WORK_DELAY).await;

    let log = fixture.read_log();
    assert_eq!(log.matches(r#"would refuse rule="shadow""#).count(), 1);
    assert_eq!(
        log.matches(r#"would refuse rule="other-shadow""#).count(),
        1
    );
    assert_eq!(fixture.get_policy_names(&get("/")).await, ["enforced"]);

    // The caller's next line counts its other refusals.
    fixture.fleet.advance(Duration::from_hours(2));
    sleep(Duration::from_secs(10)).await;
    fixture.count_admitted(&get("/")).await;
    sleep(BACKGROUND_WORK_DELAY).await;
    assert_eq!(fixture.read_log().matches("repeated=2").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn each_rule_applies_its_own_on_outage() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'a', paths = ['/local'], limit = '3/h' },
            { name = 'b', paths = ['/allow'], limit = '3/h', on_outage = 'allow' },
            { name = 'c', paths = ['/refuse'], limit = '3/h', on_outage = 'refuse' },
        ]",
    );
    fixture.fleet.set_silent(true);
    assert_eq!(fixture.count_admitted(&get("/local")).await, 3);
    assert_eq!(fixture.get_status(&get("/local")).await, 429);
    assert_eq!(fixture.count_admitted(&get("/allow")).await, BURST_SIZE);
    assert_eq!(fixture.get_status(&get("/refuse")).await, 503);
    let log = fixture.read_log();
    assert_eq!(log.matches("no decision from the fleet").count(), 1);

    fixture.fleet.set_silent(false);
    sleep(BACKGROUND_WORK_DELAY).await;
    assert_eq!(fixture.count_admitted(&get("/refuse")).await, 3);
}

#[tokio::test(start_paused = true)]
async fn shadow_rule_applies_count_only() {
    let fixture =
        Fixture::new("rule = [{ name = 'a', limit = '1/h', count_only = [401], shadow = true }]");
    for (status, expected_line_count) in [(200, 0), (200, 0), (401, 0), (200, 1)] {
        fixture
            .send_request(&get("/").with_response_status(status))
            .await;
        sleep(BACKGROUND_WORK_DELAY).await;
        assert_eq!(
            fixture.read_log().matches("would refuse").count(),
            expected_line_count
        );
    }
}

#[tokio::test(start_paused = true)]
async fn shadow_rule_logs_evaluation_errors() {
    let fixture =
        Fixture::new("rule = [{ name = 'a', limit = '9/h', key = 'bearer', shadow = true }]");
    for (request, cause) in [
        (get("/").without_peer(), "the peer address is missing"),
        (
            get("/").with_bearer("1").with_bearer("2"),
            "a header or query parameter used in the key is repeated",
        ),
    ] {
        assert_eq!(fixture.get_status(&request).await, 200);
        let log = fixture.read_log();
        assert!(
            log.contains(&format!("would refuse a request: {cause}")),
            "{log}"
        );
    }
}
