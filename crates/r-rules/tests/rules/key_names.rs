//! The names that `report_keys` gives a rule's buckets.

use std::time::Duration;

use r_client::Builder;
use r_rules::Limiter;
use r_rules::explain::Query;

use crate::fixture::{Fixture, get, parse_rules};

/// Waits for the names to be sent, and returns those of all buckets, sorted.
async fn read_names(fixture: &Fixture) -> Vec<String> {
    tokio::time::sleep(Duration::from_secs(5)).await;
    let top = fixture.fleet.client().top().await.unwrap();
    let rows = top.busiest.into_iter();
    let mut names: Vec<_> = rows.map(|row| row.name.unwrap_or("-".into())).collect();
    names.sort();
    names
}

#[tokio::test(start_paused = true)]
async fn name_has_the_quota_the_key_parts_and_the_applied_plan() {
    let fixture = Fixture::new(
        "report_keys = true
        [[rule]]
        name = 'api'
        paths = ['/api']
        key = 'identity'
        limit = '1/h'
        plans = { team = '5/h', pro = '5/h' }
        overrides = { '7' = '9/h' }
        [[rule]]
        name = 'all'
        paths = ['/files/{id}']
        key = 'constant + route'
        limit = ['5/s', '9/h']
        shadow = true",
    );
    for request in [
        get("/api").with_identity("42").with_plan("PRO"),
        get("/api").with_identity("43").with_plan("team"),
        get("/api").with_identity("7").with_plan("pro"),
        get("/api").with_identity("Ann Lee").with_plan("unknown"),
        get("/api").with_identity("a\u{1b}[2J"),
        get("/api").with_peer("2001:db8:0:1ff::1"),
        get("/files/1"),
    ] {
        fixture.send_request(&request).await;
    }

    let expected = [
        "all.1h route='/files/{id}'",
        "all.1s route='/files/{id}'",
        "api address=2001:db8:0:100::",
        "api identity='Ann Lee'",
        "api identity=42 plan=pro",
        "api identity=43 plan=team",
        "api identity=7",
        "api identity=<redacted>",
    ];
    assert_eq!(read_names(&fixture).await, expected);
}

#[tokio::test(start_paused = true)]
async fn secret_parts_are_redacted_also_with_the_option_of_the_client() {
    let mut fixture = Fixture::with_one_token_per_client("");
    let rules = "[[rule]]
        name = 'api'
        paths = ['/', '/hook/{id}']
        key = 'header:x-tenant + bearer | header:x-api-key | header:cookie | query:sig | path:id'
        limit = '1/h'";
    let client = fixture.fleet.client_with(Builder::report_keys);
    fixture.limiter = Limiter::new(client, parse_rules(rules, &[]).unwrap()).unwrap();
    for request in [
        get("/")
            .with_header("x-tenant", "acme")
            .with_bearer(&"a".repeat(900)),
        get("/").with_header("x-api-key", "abc"),
        get("/").with_header("cookie", "abc"),
        get("/?sig=abc"),
        get("/hook/9fQ2xLp07Tz"),
    ] {
        fixture.send_request(&request).await;
    }

    let expected = [
        "api header:cookie=<redacted>",
        "api header:x-api-key=<redacted>",
        "api header:x-tenant=acme bearer=<redacted>",
        "api path:id=<redacted>",
        "api query:sig=<redacted>",
        "api.address address=192.0.2.1",
    ];
    assert_eq!(read_names(&fixture).await, expected);
}

#[tokio::test(start_paused = true)]
async fn variable_overrides_the_setting_and_new_rules_apply_it() {
    let mut fixture = Fixture::with_one_token_per_client("");
    let client = fixture.fleet.client();
    let mut load_rules = async |setting: bool, variable: &str, identity: &str| {
        let text = format!(
            "report_keys = {setting}\nrule = [{{ name = 'api', key = 'identity', limit = '1/h' }}]"
        );
        let rules = parse_rules(&text, &[("RATELIMITLY_REPORT_KEYS", variable)]).unwrap();
        fixture.limiter = Limiter::new(client.clone(), rules).unwrap();
        fixture
            .send_request(&get("/").with_identity(identity))
            .await;
    };
    // The first name is discarded before it is sent.
    load_rules(true, "", "1").await;
    load_rules(true, "off", "2").await;
    load_rules(false, "", "3").await;
    load_rules(false, "on", "4").await;

    assert_eq!(
        read_names(&fixture).await,
        ["-", "-", "-", "api identity=4"]
    );
}

#[tokio::test(start_paused = true)]
async fn lockout_bucket_has_its_own_name() {
    let fixture = Fixture::new(
        "report_keys = true
        [[rule]]
        name = 'login'
        key = 'identity'
        limit = '2/h'
        count_only = [401]
        block_for = '2h'",
    );
    let failure = get("/").with_identity("42").with_response_status(401);
    assert_eq!(fixture.count_admitted(&failure).await, 2);

    assert_eq!(
        read_names(&fixture).await,
        ["login identity=42", "login.lockout identity=42"]
    );
}

#[tokio::test(start_paused = true)]
async fn reading_a_full_bucket_does_not_report_its_key() {
    let rules_text =
        "rule = [{ name = 'api', key = 'header:x-auth', limit = '2/h', address_limit = 'none' }]";
    let fixture = Fixture::new(rules_text);
    let request = get("/").with_header("x-auth", "letmein");
    assert_eq!(fixture.count_admitted(&request).await, 2);

    let query = Query {
        key_values: &[("header:x-auth", "letmein")],
        ..Query::default()
    };
    let mut explanation = parse_rules(rules_text, &[])
        .unwrap()
        .explain(&query)
        .unwrap();
    let client = fixture.fleet.client_with(Builder::report_keys);
    explanation.read_usage(&client).await.unwrap();

    assert_eq!(read_names(&fixture).await, ["-"]);
}
