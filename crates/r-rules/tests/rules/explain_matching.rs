//! Which rules `Rules::explain` selects, and the reasons that it gives.

use http::Method;
use r_rules::explain::{Explanation, Query, RuleState, Verdict};
use r_rules::{Rules, RulesError};

use crate::fixture::{Fixture, TestRequest, parse_rules};

const RULES: &str = "exclude = ['/health']
    exempt = ['198.51.100.0/24']
    rule = [
        { name = 'login', methods = ['POST'], paths = ['/login/{email}'], key = 'path:email', limit = '2/h', address_limit = 'none' },
        { name = 'members', paths = ['/api/**'], exclude = ['/api/ping'], callers = 'identified', key = 'identity', limit = '9/h' },
        { name = 'guests', paths = ['/api/**'], callers = 'anonymous', limit = '9/h' },
        { name = 'admin', hosts = ['*.admin.test'], limit = '9/h' },
        { name = 'search', paths = ['/search'], key = 'query:key', limit = '9/h', address_limit = 'none' },
        { name = 'other', fallback = true, limit = '9/h' },
    ]";

/// `request` is empty or `METHOD TARGET`, and `caller` has `PART=VALUE` words.
fn explain_request(rules: &Rules, request: &str, caller: &str) -> Result<Explanation, RulesError> {
    let key_values: Vec<_> = caller
        .split(' ')
        .filter_map(|word| word.split_once('='))
        .collect();
    let request = request
        .split_once(' ')
        .map(|(method, target)| (method.parse::<Method>().unwrap(), target));
    rules.explain(&Query {
        key_values: &key_values,
        request: request.as_ref().map(|(method, target)| (method, *target)),
        rule_name: None,
    })
}

#[tokio::test(start_paused = true)]
async fn listed_limits_are_those_that_a_limiter_charges() {
    let rules = parse_rules(RULES, &[]).unwrap();
    let targets = [
        "/login/a",
        "/LOGIN/a.json",
        "/api/x",
        "/api/ping",
        "/x/../api/y",
        "/health",
        "/search?key=1",
        "/",
    ];
    for target in targets {
        for method in ["GET", "POST"] {
            for (identity, host) in [(None, "a.test"), (Some("7"), "eu.admin.test")] {
                let fixture = Fixture::from_rules(rules.clone());
                let mut request = TestRequest::new(method, target).with_header("host", host);
                let mut caller = format!("address=192.0.2.1 host={host}");
                if let Some(identity) = identity {
                    request = request.with_identity(identity);
                    caller += &format!(" identity={identity}");
                }
                let mut expected_names = fixture.get_policy_names(&request).await;

                let mut explanation =
                    explain_request(&rules, &format!("{method} {target}"), &caller).unwrap();
                explanation
                    .read_usage(&fixture.fleet.client())
                    .await
                    .unwrap();

                assert!(
                    explanation.iter_limits().all(|limit| limit.has_usage()),
                    "{explanation:?}"
                );
                let mut names: Vec<_> = explanation
                    .iter_limits()
                    .map(|limit| limit.name.clone())
                    .collect();
                for names in [&mut names, &mut expected_names] {
                    names.sort();
                    names.dedup();
                }
                assert_eq!(names, expected_names, "{method} {target} {caller}");
            }
        }
    }
}

#[test]
fn each_rule_has_a_state_and_a_reason() {
    use RuleState::*;
    let rules = parse_rules(RULES, &[]).unwrap();
    #[rustfmt::skip]
    let cases = [
        ("POST /login/a", "", "login", Applies, "matches POST /login/{email}"),
        ("GET /login/a", "", "login", NoMatch, "the method is not POST"),
        ("POST /logout", "", "login", NoMatch, "the path does not match /login/{email}"),
        ("POST /login/a", "", "other", NoMatch, "it is a fallback"),
        ("GET /health", "", "other", NoMatch, "the file's exclude"),
        ("GET /api/ping", "identity=1", "members", NoMatch, "the rule's exclude"),
        ("GET /api/a", "", "members", NoMatch, "only callers with an identity"),
        ("GET /", "host=a.test", "admin", NoMatch, "the host is not *.admin.test"),
        ("GET https://EU.admin.test:8/a", "address=::1", "admin", Applies, "on *.admin.test"),
        ("GET /search?key=1&key=2", "", "search", InvalidRequest, "several values"),
        ("GET /", "", "other", NeedsParts, "as a fallback"),
        ("", "identity=1", "guests", NoMatch, "only anonymous callers"),
        ("", "address=192.0.2.1", "members", NeedsParts, "covers /api/**"),
        ("", "identity=1 address=::ffff:198.51.100.9", "members", Exempt, "exempt"),
    ];
    for (request, caller, rule_name, expected_state, expected_reason) in cases {
        let explanation = explain_request(&rules, request, caller).unwrap();
        assert_eq!(explanation.verdict, Verdict::Unknown);
        let rule = explanation
            .rules
            .iter()
            .find(|rule| rule.name == rule_name)
            .unwrap();
        assert_eq!(rule.state, expected_state, "{request} {rule:?}");
        assert!(rule.reason.contains(expected_reason), "{request} {rule:?}");
    }
}

#[test]
fn environment_overrides_are_named() {
    for (variable, value, expected_state) in [
        ("RATELIMITLY_LIMIT_SHOP__MEMBERS", "4", RuleState::Applies),
        ("RATELIMITLY_LIMIT_SHOP__MEMBERS", "off", RuleState::Off),
        ("RATELIMITLY_LIMITS", "off", RuleState::Off),
    ] {
        let rules = parse_rules(RULES, &[(variable, value)]).unwrap();
        let explanation = explain_request(&rules, "", "identity=1").unwrap();
        let rule = &explanation.rules[1];
        assert_eq!(
            (rule.state, rule.variable.as_deref()),
            (expected_state, Some(variable))
        );
        assert!(explanation.iter_limits().all(|limit| limit.limit == 4));
    }
}

#[test]
fn invalid_query_is_an_error_without_its_values() {
    let rules = parse_rules(RULES, &[]).unwrap();
    for (request, caller, expected_cause) in [
        ("", "address=s3cret", "not an IP address"),
        (
            "",
            "header:x-typo=s3cret",
            "no rule's key uses header:x-typo",
        ),
        (
            "",
            "identity=s3cret identity=2",
            "duplicate key part identity",
        ),
        ("", "identity=", "identity is empty"),
        ("", "route=/s3cret", "route must equal"),
        ("GET /", "bearer=s3cret\u{1}", "not a valid header value"),
        ("GET s3cret", "", "must start with /"),
    ] {
        let error = explain_request(&rules, request, caller)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(expected_cause) && !error.contains("s3cret"),
            "{error}"
        );
    }
}
