//! The usage, verdict and reset of `Rules::explain`, compared with what a limiter does.

use std::time::Duration;

use r_client::Tracker;
use r_rules::Rules;
use r_rules::explain::{Explanation, Query, RuleState, Scope, TierSource, Usage, Verdict};

use crate::fixture::{Fixture, get, parse_rules};

const PLAN_RULE: &str = "[[rule]]
    name = 'api'
    key = 'identity'
    limit = '2/h'
    plans = { pro = '5/h', daily = '3/d', enterprise = 'unlimited' }
    overrides = { 42 = '9/h' }";

struct ExplainFixture {
    fixture: Fixture,
    rules: Rules,
}

impl ExplainFixture {
    fn new(rules_text: &str) -> Self {
        let rules = parse_rules(rules_text, &[]).unwrap();
        Self {
            fixture: Fixture::from_rules(rules.clone()),
            rules,
        }
    }

    /// `caller` has `PART=VALUE` words.
    fn list_limits(&self, caller: &str) -> Explanation {
        let key_values: Vec<_> = caller
            .split(' ')
            .filter_map(|word| word.split_once('='))
            .collect();
        self.rules
            .explain(&Query {
                key_values: &key_values,
                ..Query::default()
            })
            .unwrap()
    }

    async fn explain_caller(&self, caller: &str) -> Explanation {
        let mut explanation = self.list_limits(caller);
        explanation
            .read_usage(&self.fixture.fleet.client())
            .await
            .unwrap();
        explanation
    }

    async fn reset_caller(&self, caller: &str) -> u64 {
        let client = self.fixture.fleet.client();
        self.list_limits(caller)
            .reset_caller(&client)
            .await
            .unwrap()
    }
}

fn get_usage<'a>(explanation: &'a Explanation, limit_name: &str) -> &'a Usage {
    let limit = explanation
        .iter_limits()
        .find(|limit| limit.name == limit_name);
    limit.unwrap().usage.as_ref().unwrap()
}

#[tokio::test(start_paused = true)]
async fn reported_wait_ends_exactly_when_a_request_fits() {
    // The rule's settings, and the number of requests that fill it.
    for (settings, request_count) in [
        ("limit = '3/h'", 3),
        ("limit = '1/h'", 1),
        ("limit = '7/h'\ncost = 3", 2),
        ("limit = ['9/m', '2/h']", 2),
        ("limit = '2/d'\nreset = 'calendar'", 2),
        ("limit = '2/h'\nblock_for = '3h'", 2),
    ] {
        let setup = ExplainFixture::new(&format!(
            "[[rule]]\nname = 'r'\nkey = 'identity'\n{settings}"
        ));
        let Fixture { fleet, .. } = &setup.fixture;
        fleet.set_time(
            "2030-01-01T10:00:00Z"
                .parse::<humantime::Timestamp>()
                .unwrap()
                .into(),
        );
        let request = get("/").with_identity("7");
        for _ in 0..request_count {
            // If this charged anything, the last request would be refused.
            assert_eq!(
                setup.explain_caller("identity=7").await.verdict,
                Verdict::NotThrottled
            );
            assert_eq!(setup.fixture.get_status(&request).await, 200, "{settings}");
            fleet.advance(Duration::from_mins(10));
        }
        assert_eq!(
            setup.explain_caller("identity=7").await.verdict,
            Verdict::Throttled
        );
        assert_eq!(setup.fixture.get_status(&request).await, 429);

        let explanation = setup.explain_caller("identity=7").await;
        let wait = Duration::from_millis(explanation.throttled_by[0].retry_after_ms.unwrap());
        fleet.advance(wait - Duration::from_secs(1));
        assert_eq!(setup.fixture.get_status(&request).await, 429, "{settings}");
        fleet.advance(Duration::from_secs(2));
        assert_eq!(setup.fixture.get_status(&request).await, 200, "{settings}");
    }
}

#[tokio::test(start_paused = true)]
async fn reading_a_full_bucket_starts_no_lockout() {
    let setup = ExplainFixture::new("rule = [{ name = 'r', limit = '2/m', block_for = '1h' }]");
    for _ in 0..2 {
        assert_eq!(setup.fixture.get_status(&get("/")).await, 200);
    }

    assert_eq!(
        setup.explain_caller("address=192.0.2.1").await.verdict,
        Verdict::Throttled
    );

    setup.fixture.fleet.advance(Duration::from_secs(61));
    assert_eq!(setup.fixture.get_status(&get("/")).await, 200);
}

#[tokio::test(start_paused = true)]
async fn unknown_plan_gives_a_conditional_verdict() {
    let setup = ExplainFixture::new(PLAN_RULE);
    let request = get("/").with_identity("1").with_plan("daily");
    assert_eq!(setup.fixture.count_admitted(&request).await, 3);

    let explanation = setup.explain_caller("identity=1").await;
    assert_eq!(explanation.verdict, Verdict::PossiblyThrottled);
    let [throttle] = &explanation.throttled_by[..] else {
        panic!("{explanation:?}")
    };
    assert_eq!(
        throttle.condition.as_deref(),
        Some("the caller has plan \"daily\"")
    );
    assert_eq!(explanation.rules[0].unused_plans, ["pro"]);

    for (caller, expected_verdict) in [
        ("identity=1 plan=DAILY", Verdict::Throttled),
        ("identity=1 plan=pro", Verdict::NotThrottled),
        ("identity=1 plan=unlisted", Verdict::NotThrottled),
    ] {
        assert_eq!(
            setup.explain_caller(caller).await.verdict,
            expected_verdict,
            "{caller}"
        );
    }

    assert_eq!(setup.reset_caller("identity=1").await, 3);
    assert_eq!(setup.fixture.count_admitted(&request).await, 3);
}

#[tokio::test(start_paused = true)]
async fn plan_that_refuses_every_request_is_reported_without_usage() {
    let setup = ExplainFixture::new(
        "rule = [{ name = 'api', key = 'identity', limit = '2/h', plans = { suspended = '0/h' } }]",
    );
    let request = get("/").with_identity("1").with_plan("suspended");
    assert_eq!(setup.fixture.count_admitted(&request).await, 0);

    let explanation = setup.explain_caller("identity=1").await;

    assert_eq!(explanation.verdict, Verdict::PossiblyThrottled);
    assert_eq!(
        explanation.throttled_by[0].condition.as_deref(),
        Some("the caller has plan \"suspended\"")
    );
}

#[tokio::test(start_paused = true)]
async fn tier_names_its_source() {
    let setup = ExplainFixture::new(PLAN_RULE);
    for (caller, expected_source, expected_limits) in [
        ("identity=1 plan=unlisted", TierSource::Rule, &[2][..]),
        ("identity=1 plan=pro", TierSource::Plan, &[5]),
        ("identity=1 plan=enterprise", TierSource::Plan, &[]),
        ("identity=42 plan=pro", TierSource::Override, &[9]),
        ("identity=42", TierSource::Override, &[9]),
    ] {
        let explanation = setup.list_limits(caller);
        let [tier] = &explanation.rules[0].tiers[..] else {
            panic!("{explanation:?}")
        };
        let limits: Vec<_> = tier.limits.iter().map(|limit| limit.limit).collect();
        assert_eq!(
            (tier.source, &limits[..]),
            (expected_source, expected_limits)
        );
        assert_eq!(tier.unlimited, expected_limits.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn reset_leaves_shared_limits_and_other_callers() {
    let setup = ExplainFixture::new(
        "rule = [
            { name = 'user', key = 'identity', limit = '3/h' },
            { name = 'global', key = 'constant', limit = '7/h' },
            { name = 'site', key = 'host', limit = '50/h', address_limit = 'none' },
            { name = 'route', paths = ['/a', '/b'], key = 'route', limit = '50/h' },
        ]",
    );
    let create_request = |identity| {
        get("/a")
            .with_identity(identity)
            .with_header("host", "a.test")
    };
    assert_eq!(setup.fixture.count_admitted(&create_request("1")).await, 3);
    assert_eq!(setup.fixture.count_admitted(&create_request("2")).await, 3);

    assert_eq!(setup.reset_caller("identity=1 host=a.test").await, 3);

    assert_eq!(setup.fixture.count_admitted(&create_request("2")).await, 0);
    assert_eq!(setup.fixture.count_admitted(&create_request("1")).await, 1);
    let explanation = setup.explain_caller("identity=1 host=a.test").await;
    assert_eq!(get_usage(&explanation, "site").used, 7);
    assert_eq!(get_usage(&explanation, "route").used, 7);
    let [throttle] = &explanation.throttled_by[..] else {
        panic!("{explanation:?}")
    };
    assert_eq!(
        (throttle.rule.as_str(), throttle.resettable),
        ("global", false)
    );

    // A host is the caller only if nothing else is given.
    assert_eq!(setup.reset_caller("host=a.test").await, 7);
}

#[tokio::test(start_paused = true)]
async fn lockout_is_shown_and_ended() {
    let setup = ExplainFixture::new(
        "[[rule]]
        name = 'login'
        paths = ['/login/{email}']
        key = 'path:email'
        ignore_case = true
        limit = '2/m'
        address_limit = 50
        count_only = [401]
        block_for = '30m'",
    );
    let failure = get("/login/bob").with_response_status(401);
    assert_eq!(setup.fixture.count_admitted(&failure).await, 2);

    // The address has its own limit, not that of an account.
    let explanation = setup.explain_caller("address=192.0.2.1").await;
    assert_eq!(explanation.verdict, Verdict::NotThrottled);
    assert_eq!(explanation.rules[0].state, RuleState::NeedsParts);
    assert_eq!(explanation.rules[0].missing_parts, ["path:email"]);
    assert_eq!(get_usage(&explanation, "login.address").remaining, 48);
    assert!(
        explanation
            .iter_limits()
            .all(|limit| limit.scope == Scope::Address)
    );

    setup.fixture.fleet.advance(Duration::from_mins(10));
    let explanation = setup.explain_caller("path:email=BOB").await;
    assert_eq!(explanation.verdict, Verdict::Throttled);
    assert_eq!(explanation.rules[0].missing_parts, ["address"]);
    let lockout_ms = get_usage(&explanation, "login.lockout")
        .locked_out_ms
        .unwrap();
    assert_eq!(lockout_ms.div_ceil(60_000), 20);

    setup.reset_caller("path:email=BOB").await;
    assert_eq!(setup.fixture.count_admitted(&failure).await, 2);
}

#[tokio::test(start_paused = true)]
async fn debt_is_shown() {
    let setup = ExplainFixture::new(
        "rule = [{ name = 'r', key = 'identity', limit = '10/h', estimated_cost = 4 }]",
    );
    let (_, bucket) = setup
        .rules
        .lookup_buckets("r", &[("identity", "1")])
        .unwrap()
        .remove(0);
    setup
        .fixture
        .fleet
        .client()
        .record(bucket.tokens(25))
        .await
        .unwrap();

    let explanation = setup.explain_caller("identity=1").await;

    let usage = get_usage(&explanation, "r");
    assert_eq!(
        (usage.used, usage.remaining, usage.debt, usage.refuses),
        (25, 0, 15, true)
    );
}

#[tokio::test(start_paused = true)]
async fn guard_throttles_and_shadow_rule_does_not() {
    let setup = ExplainFixture::new(
        "rule = [
            { name = 'trial', key = 'identity', limit = '0/h', shadow = true },
            { name = 'db', guard = { threshold = '100ms' } },
        ]",
    );
    let explanation = setup.explain_caller("identity=1").await;
    assert_eq!(explanation.verdict, Verdict::NotThrottled);
    assert_eq!(get_usage(&explanation, "trial").retry_after_ms, None);

    setup
        .fixture
        .fleet
        .set_latency(&Tracker::new("shop/db"), Duration::from_millis(300));
    let explanation = setup.explain_caller("identity=1").await;
    let [throttle] = &explanation.throttled_by[..] else {
        panic!("{explanation:?}")
    };
    assert_eq!((throttle.rule.as_str(), &throttle.limit), ("db", &None));
}

#[tokio::test(start_paused = true)]
async fn limits_of_many_datagrams_are_read_and_reset() {
    const RULE_COUNT: usize = 150;
    let rules_text: String = (0..RULE_COUNT)
        .map(|index| format!("[[rule]]\nname = 'r{index}'\npaths = ['/{index}']\nkey = 'identity'\nlimit = ['9/m', '9/h']\n"))
        .collect();
    let setup = ExplainFixture::new(&rules_text);
    for index in 0..RULE_COUNT {
        for _ in 0..index % 3 {
            setup
                .fixture
                .get_status(&get(&format!("/{index}")).with_identity("1"))
                .await;
        }
    }

    let explanation = setup.explain_caller("identity=1").await;

    for index in 0..RULE_COUNT {
        assert_eq!(
            get_usage(&explanation, &format!("r{index}.1h")).used,
            index as u64 % 3
        );
    }
    assert_eq!(
        setup.reset_caller("identity=1").await,
        2 * RULE_COUNT as u64
    );
}

#[tokio::test(start_paused = true)]
async fn each_route_of_a_key_is_listed() {
    let setup = ExplainFixture::new(
        "rule = [{ name = 'r', paths = ['/a', '/b'], key = 'identity + route', limit = '2/h' }]",
    );
    setup
        .fixture
        .count_admitted(&get("/b").with_identity("1"))
        .await;

    for (caller, expected_usage) in [
        ("identity=1 address=192.0.2.1", &[("/a", 0), ("/b", 2)][..]),
        ("identity=1 route=/b", &[("/b", 2)]),
    ] {
        let explanation = setup.explain_caller(caller).await;
        let usage: Vec<_> = explanation
            .iter_limits()
            .map(|limit| {
                (
                    limit.route.as_deref().unwrap(),
                    limit.usage.as_ref().unwrap().used,
                )
            })
            .collect();
        assert_eq!(usage, expected_usage);
    }
}
