//! Rules that depend on the response: guards and `count_only`.

use std::time::Duration;

use tokio::time::sleep;

use crate::fixture::{BURST_SIZE, Fixture, get, get_header};

const GUARD: &str = "guard = { threshold = '100ms', ttl = '5s', max_samples = 2, min_samples = 2 }";
/// Long enough for the client to send its queued latency samples.
const REPORT_DELAY: Duration = Duration::from_millis(500);

#[tokio::test(start_paused = true)]
async fn guard_sheds_load_and_recovers_after_its_ttl() {
    let fixture = Fixture::new(&format!("[[rule]]\nname = 'db'\nlimit = '30/h'\n{GUARD}"));
    assert_eq!(
        fixture.count_admitted(&get("/").with_latency_ms(50)).await,
        BURST_SIZE
    );

    // The fast 500 must not be reported, or its sample would hide the slow ones.
    let slow_request = get("/").with_latency_ms(150);
    for request in [
        &slow_request,
        &slow_request,
        &get("/").with_response_status(500),
    ] {
        fixture.send_request(request).await;
    }
    sleep(REPORT_DELAY).await;

    let refusal = fixture.send_request(&get("/")).await;
    assert_eq!(refusal.status(), 503);
    assert_eq!(get_header(&refusal, "retry-after"), "5");
    assert!(refusal.body().contains("#temporary-reduced-capacity"));

    sleep(Duration::from_secs(5)).await;
    assert!(fixture.count_admitted(&get("/")).await >= 7);
}

#[tokio::test(start_paused = true)]
async fn count_only_refunds_its_own_rule_and_no_other() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'failures', limit = '3/h', count_only = [401, '5xx'] },
            { name = 'all', limit = '30/h', key = 'constant' },
        ]",
    );
    assert_eq!(fixture.count_admitted(&get("/")).await, BURST_SIZE);

    let bad_gateway = get("/").with_response_status(502);
    let unauthorized = get("/").with_response_status(401);
    assert_eq!(fixture.get_status(&bad_gateway).await, 502);
    assert_eq!(fixture.count_admitted(&unauthorized).await, 2);
    assert_eq!(fixture.count_admitted(&get("/")).await, 0);

    // The rule `all` was charged for all 23 admitted requests.
    let other_client = get("/").with_peer("192.0.2.2");
    assert_eq!(fixture.count_admitted(&other_client).await, 7);
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_cannot_exceed_a_count_only_limit() {
    let fixture = Fixture::new("rule = [{ name = 'login', limit = '1/h', count_only = [401] }]");
    let failed_login = get("/").with_response_status(401).with_latency_ms(100);
    let statuses = tokio::join!(
        fixture.get_status(&failed_login),
        fixture.get_status(&failed_login)
    );
    assert_eq!(statuses, (401, 429));
}
