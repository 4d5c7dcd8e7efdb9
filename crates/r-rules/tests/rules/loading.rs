//! Loading rules: error messages, file encodings and environment overrides.

use r_client::testing::TestFleet;
use r_rules::{Limiter, Rules};

use crate::fixture::{BURST_SIZE, Fixture, PRODUCT_RULES, get, parse_rules};

const VALID_RULE: &str = "[[rule]]\nname = 'sign-in'\nlimit = '3/h'\n";

/// Returns the error from parsing `text` or from creating a limiter for it.
fn get_load_error(text: &str, variables: &[(&str, &str)]) -> String {
    let result = parse_rules(text, variables)
        .and_then(|rules| Limiter::new(TestFleet::new().client(), rules));
    result.err().expect(text).to_string()
}

#[tokio::test]
async fn invalid_rule_is_reported_with_line_and_cause() {
    // The second rule starts on line 5, and each case is inserted at line 7.
    let cases = [
        ("limit = 5", 7, "LIMIT/WINDOW"),
        ("limit = '2,000/h'", 7, "digits only"),
        ("limit = '5/1M'", 7, "m for minutes"),
        ("limit = '5/15'", 7, "unit"),
        ("limit = '5/h", 7, "string"),
        ("limt = '5/h'", 7, "unknown field `limt`"),
        ("methods = ['GTE']", 7, "method must be one of"),
        ("paths = ['a']", 7, "must start with /"),
        ("paths = ['/a/*']", 7, "/**"),
        ("paths = ['/a/:id']", 7, "{name}"),
        ("key = 'ip'", 7, "a key part must be"),
        ("on_outage = 'open'", 7, "local, allow or refuse"),
        ("count_only = [600]", 7, "a status"),
        ("guard = { ttl = '1s' }", 7, "threshold"),
        ("", 5, "limit is missing"),
        ("limit = '5/0s'", 5, "window must not be zero"),
        ("limit = '5/h'\ncost = 6", 5, "cost 6 exceeds limit 5"),
        (
            "limit = '5/h'\nkey = 'path:id'",
            5,
            "no pattern in paths contains {id}",
        ),
        ("limit = '5/900d'", 5, "this key allows"),
        ("guard = { threshold = '0s' }", 5, "threshold"),
    ];
    for (text, line, cause) in cases {
        let error = get_load_error(&format!("{VALID_RULE}[[rule]]\nname = 'b'\n{text}"), &[]);
        let location = format!("rules, line {line}: ");
        assert!(error.starts_with(&location), "{text}: {error}");
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[tokio::test]
async fn invalid_table_is_reported_with_line_and_cause() {
    let make_rule = |number| VALID_RULE.replace("sign-in", &format!("r{number}"));
    let cases = [
        (
            format!("{VALID_RULE}{VALID_RULE}"),
            "line 5: rule \"sign-in\": duplicate rule name",
        ),
        (
            format!("ipv6_prefix = 0\n{VALID_RULE}"),
            "line 2: ipv6_prefix",
        ),
        (String::new(), "[[rule]]"),
        (
            format!("proxies = {{ trusted = ['0.0.0.0/0'], header = 'a' }}\n{VALID_RULE}"),
            "line 2: trusting every address",
        ),
        (
            format!(
                "proxies = {{ trusted = ['::ffff:10.0.0.0/104'], header = 'a' }}\n{VALID_RULE}"
            ),
            "write this range as IPv4",
        ),
        (
            (0..50).map(make_rule).collect(),
            "too many rules match GET /",
        ),
    ];
    for (text, cause) in cases {
        let error = get_load_error(&text, &[]);
        assert!(error.contains(cause), "{error}");
    }

    let error = Rules::parse(VALID_RULE, "rules", [])
        .unwrap_err()
        .to_string();
    assert!(error.contains("namespace is missing"), "{error}");
}

#[test]
fn bom_crlf_and_value_case_do_not_change_the_rules() {
    let text = PRODUCT_RULES;
    let parse_to_debug = |text: &str| format!("{:?}", Rules::parse(text, "rules", []).unwrap());
    let windows_text = format!("\u{feff}{}", text.replace('\n', " \r\n"));
    assert_eq!(parse_to_debug(&windows_text), parse_to_debug(text));
    assert_eq!(
        parse_to_debug(&text.replace("identified", "Identified")),
        parse_to_debug(text)
    );
}

#[tokio::test(start_paused = true)]
async fn environment_variables_override_the_file() {
    const LIMIT_VARIABLE: &str = "RATELIMITLY_LIMIT_SHOP__SIGN_IN";
    for (variable, expected) in [
        ((LIMIT_VARIABLE, "5"), 5),
        ((LIMIT_VARIABLE, "7/1m"), 7),
        ((LIMIT_VARIABLE, "OFF"), BURST_SIZE),
        ((LIMIT_VARIABLE, ""), 3),
        (("RATELIMITLY_LIMIT_BLOG__SIGN_IN", "5"), 3),
        (("RATELIMITLY_LIMITS", "off"), BURST_SIZE),
    ] {
        let fixture = Fixture::from_rules(parse_rules(VALID_RULE, &[variable]).unwrap());
        assert_eq!(
            fixture.count_admitted(&get("/")).await,
            expected,
            "{variable:?}"
        );
    }

    for variable in [
        (LIMIT_VARIABLE, "many"),
        (LIMIT_VARIABLE, "5/0s"),
        ("RATELIMITLY_LIMIT_SHOP__SIGNIN", "5"),
        ("RATELIMITLY_LIMITS", "maybe"),
    ] {
        assert!(get_load_error(VALID_RULE, &[variable]).starts_with(variable.0));
    }
}
