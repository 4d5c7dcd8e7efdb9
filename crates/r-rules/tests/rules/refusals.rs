//! The response to a refused request, and its log line.

use std::time::Duration;

use serde_json::{Value, json};

use crate::fixture::{Fixture, TestRequest, get, get_header, parse_rules};

const TWO_LIMITS: &str = "rule = [
    { name = 'burst', limit = '1/10s' },
    { name = 'daily', limit = '1000/d' },
]";

#[tokio::test(start_paused = true)]
async fn retry_after_is_rounded_up_to_whole_seconds() {
    for (remaining_delay_ms, expected) in [(200, "1"), (2000, "2"), (2001, "3")] {
        let fixture = Fixture::new(TWO_LIMITS);
        fixture.send_request(&get("/")).await;

        // The engine rounds expiry times up, so the clock is advanced relative to its retry delay.
        let rules = parse_rules(TWO_LIMITS, &[]).unwrap();
        let buckets = rules.lookup_buckets("burst", &[("address", "192.0.2.1")]);
        let (_, bucket) = buckets.unwrap().remove(0);
        let decision = fixture.fleet.client().check(&bucket).await.unwrap();
        let full_delay = decision.retry_after().unwrap();
        fixture
            .fleet
            .advance(full_delay - Duration::from_millis(remaining_delay_ms));

        assert_eq!(
            get_header(&fixture.send_request(&get("/")).await, "retry-after"),
            expected
        );
        fixture
            .fleet
            .advance(Duration::from_secs(expected.parse().unwrap()));
        assert_eq!(fixture.get_status(&get("/")).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn headers_and_body_follow_the_ietf_draft() {
    let fixture = Fixture::new(TWO_LIMITS);
    let expected_policy = r#""burst";q=1;w=10, "daily";q=1000;w=86400"#;
    let granted = fixture.send_request(&get("/")).await;
    assert_eq!(get_header(&granted, "ratelimit-policy"), expected_policy);
    let expected_limits = r#""burst";r=0;t=10, "daily";r=999;t=86400"#;
    assert_eq!(get_header(&granted, "ratelimit"), expected_limits);
    assert_eq!(get_header(&granted, "x-ratelimit-limit"), "");

    fixture.fleet.advance(Duration::from_millis(3500));
    let refused = fixture.send_request(&get("/")).await;
    assert_eq!(refused.status(), 429);
    assert_eq!(get_header(&refused, "ratelimit-policy"), expected_policy);
    let expected_limits = r#""burst";r=0;t=7, "daily";r=999;t=7"#;
    assert_eq!(get_header(&refused, "ratelimit"), expected_limits);
    assert_eq!(
        get_header(&refused, "content-type"),
        "application/problem+json"
    );
    let expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "violated-policies": ["burst"],
    });
    assert_eq!(refused.body().parse::<Value>().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn zero_limit_refuses_without_retry_after() {
    let fixture = Fixture::new("rule = [{ name = 'closed', limit = '0/h' }]");
    let refused = fixture.send_request(&get("/")).await;
    assert_eq!(refused.status(), 429);
    assert_eq!(get_header(&refused, "retry-after"), "");
}

#[tokio::test(start_paused = true)]
async fn refusal_log_identifies_the_caller_and_omits_secrets() {
    let fixture = Fixture::new(
        "[[rule]]
        name = 'mcp'
        paths = ['/mcp', '/mcp/{token}']
        key = 'bearer | path:token'
        limit = '0/15m'",
    );
    for request in [
        TestRequest::new("POST", "/mcp?key=secret")
            .with_identity("a\nb")
            .with_bearer("secret"),
        get("/mcp;jsessionid=secret").with_identity("c"),
        get("/mcp/secret").with_identity("d"),
        get("/x/..//mcp/secret/"),
    ] {
        assert_eq!(fixture.get_status(&request).await, 429);
    }

    let log = fixture.read_log();
    let expected_line = r#"refused rule="mcp" address=192.0.2.1 identity="a\nb" method="POST" path="/mcp" window=15m limit=0"#;
    assert!(log.contains(expected_line), "{log}");
    assert_eq!(log.matches(r#"path="/mcp/{token}""#).count(), 2, "{log}");
    assert!(!log.contains("secret"), "{log}");
}

#[tokio::test(start_paused = true)]
async fn noisy_caller_does_not_suppress_the_refusals_of_others() {
    for settings in ["key = 'address'", "key = 'constant'", "shadow = true"] {
        let fixture = Fixture::new(&format!(
            "[[rule]]\nname = 'closed'\nlimit = '0/h'\n{settings}"
        ));
        let send_and_read_log = async |request: TestRequest, request_count| {
            for _ in 0..request_count {
                fixture.send_request(&request).await;
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
            fixture.read_log()
        };

        assert_eq!(send_and_read_log(get("/"), 500).await.lines().count(), 1);
        let log = send_and_read_log(get("/").with_peer("192.0.2.2"), 1).await;
        assert!(log.ends_with("repeated=0 skipped=499\n"), "{log}");
        let log = send_and_read_log(get("/"), 1).await;
        assert!(log.ends_with("repeated=499 skipped=0\n"), "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn refusal_log_is_bounded_with_many_callers() {
    let fixture = Fixture::new("rule = [{ name = 'closed', limit = '0/h' }]");
    for index in 0..500 {
        fixture
            .send_request(&get("/").with_identity(&index.to_string()))
            .await;
    }
    assert_eq!(fixture.read_log().lines().count(), 20);
}
