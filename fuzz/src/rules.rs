//! Fuzzes the rules file parser, its environment overrides, and the callers that it explains and names.

use http::{HeaderMap, Method};
use r_client::names::{REDACTED, redact_name};
use r_rules::explain::Query;
use r_rules::{Limiter, RequestInfo, Rules, RulesError};
use serde::{Deserialize, Serialize};

use crate::client::{block_on, create_client};
use crate::script::{decode_steps, encode_steps};

const SOURCE_NAME: &str = "rules.toml";

const EXAMPLE_FILES: [&str; 4] = [
    include_str!("../../crates/r-tower/examples/saas.toml"),
    include_str!("../../crates/r-tower/examples/product.toml"),
    include_str!("../../crates/r-tower/examples/shedding.toml"),
    include_str!("web/rules.toml"),
];

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    /// Appends the payload to the file.
    AppendText,
    /// Sets an environment override. The payload is `NAME=VALUE`.
    SetVariable,
    /// Adds to the caller that is explained. The payload is `PART=VALUE`.
    AddKeyValue,
    /// Sets the path or URL of that caller's request.
    SetTarget,
    /// Formats the payload as a bucket's name.
    FormatName,
}

/// Checks that an error is one line with a location, that a BOM and CRLF line endings do not change
/// how a file parses, and that valid rules can evaluate a request for each of their paths.
pub fn run_input(input: &[u8]) -> usize {
    let mut text = String::new();
    let mut variables = Vec::new();
    let mut key_values = Vec::new();
    let mut target = None;
    let mut bucket_names = Vec::new();
    for (step, bytes) in decode_steps(input) {
        let payload = String::from_utf8_lossy(bytes);
        match step {
            Step::AppendText => text += &payload,
            Step::SetVariable => {
                if let Some((name, value)) = payload.split_once('=') {
                    variables.push((name.into(), value.into()));
                }
            }
            Step::AddKeyValue => key_values.push(payload),
            Step::SetTarget => target = Some(payload),
            Step::FormatName => bucket_names.push(bytes),
        }
    }

    let result = Rules::parse(&text, SOURCE_NAME, variables.clone());
    if let Ok(rules) = &result {
        let key_values: Vec<_> = key_values
            .iter()
            .filter_map(|text| text.split_once('='))
            .collect();
        let query = Query {
            key_values: &key_values,
            request: target.as_deref().map(|target| (&Method::POST, target)),
            rule_name: None,
        };
        check_explanation(rules, &query);
        for bucket_name in bucket_names {
            check_reported_names(rules, bucket_name);
        }
    }
    if !text.contains(['\r', '\u{feff}']) {
        let windows_text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let windows_result = Rules::parse(&windows_text, SOURCE_NAME, variables);
        assert_eq!(
            format!("{:?}", result.as_ref().ok()),
            format!("{:?}", windows_result.ok())
        );
    }

    match result.and_then(|rules| block_on(evaluate_each_path(rules))) {
        Ok(rule_count) => rule_count,
        Err(error) => {
            check_error_message(&error.to_string(), text.split('\n').count());
            0
        }
    }
}

/// Returns the example files, one file with the settings that they omit, and callers to explain.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let other_settings = [
        (
            Step::AppendText,
            "namespace = 'shop'\nenabled = true\nheaders_on_grants = false\n",
        ),
        (
            Step::AppendText,
            "[[rule]]\nname = 'login'\nlimit = '5/15m'\ncount_only = [401, '5xx']\n",
        ),
        (
            Step::AppendText,
            "on_outage = 'refuse'\ncost = 2\nshadow = false\n",
        ),
        (Step::SetVariable, "RATELIMITLY_LIMIT_SHOP__LOGIN=10/1h"),
        (Step::SetVariable, "RATELIMITLY_LIMITS=on"),
    ];

    let mut seeds = EXAMPLE_FILES
        .map(|text| encode_steps([(Step::AppendText, text.into())]))
        .to_vec();
    seeds.push(encode_steps(
        other_settings.map(|(step, text)| (step, text.into())),
    ));
    for target in [None, Some("https://a.test/login/a@b.c?next=1")] {
        let steps = [
            (Step::AppendText, EXAMPLE_FILES[0]),
            (Step::AddKeyValue, "identity=Ann Lee"),
            (Step::AddKeyValue, "address=2001:db8::1"),
            (Step::AddKeyValue, "path:email=a@b.c"),
            (Step::AddKeyValue, "plan=pro"),
            (
                Step::FormatName,
                "saas/api/cors/i=2:42hx-team=1:aptoken=3:abcr=2:/a",
            ),
        ];
        let steps = steps
            .into_iter()
            .chain(target.map(|target| (Step::SetTarget, target)));
        seeds.push(encode_steps(steps.map(|(step, text)| (step, text.into()))));
    }
    seeds
}

/// Explains `query`, and checks the name of each bucket that one of its key parts selects.
fn check_explanation(rules: &Rules, query: &Query) {
    if let Ok(explanation) = rules.explain(query) {
        assert_eq!(explanation.rules.len(), rules.table().rules.len());
    }
    for rule in &rules.table().rules {
        for key_value in query.key_values {
            let buckets = rules.lookup_buckets(&rule.name, &[*key_value]);
            for (_, bucket) in buckets.unwrap_or_default() {
                check_reported_names(rules, bucket.name());
            }
        }
    }
}

/// Asserts that no rule reports a control character for `bucket_name`, and that redaction keeps
/// only a prefix of it.
fn check_reported_names(rules: &Rules, bucket_name: &[u8]) {
    for rule_index in 0..rules.table().rules.len() {
        let key = rules.format_reported_key(rule_index, bucket_name);
        assert!(!key.contains(char::is_control), "{key:?}");
    }
    let name = redact_name(bucket_name);
    let public_prefix = name.strip_suffix(REDACTED).unwrap_or(&name);
    assert!(
        bucket_name.starts_with(public_prefix.as_bytes()),
        "{name:?}"
    );
}

/// Asserts that `message` is one line, and starts with a valid line number or a variable name.
fn check_error_message(message: &str, line_count: usize) {
    assert!(!message.contains(char::is_control), "{message:?}");

    let line_number = message
        .strip_prefix(&format!("{SOURCE_NAME}, line "))
        .and_then(|rest| rest.split_once(':')?.0.parse().ok());
    match line_number {
        Some(line_number) => assert!((1..=line_count).contains(&line_number), "{message}"),
        None => assert!(message.starts_with("RATELIMITLY_"), "{message}"),
    }
}

/// Evaluates a request for each path pattern of each rule. Returns the number of rules.
async fn evaluate_each_path(rules: Rules) -> Result<usize, RulesError> {
    let table = rules.table().clone();
    let limiter = Limiter::new(create_client(), rules)?;

    for rule in &table.rules {
        let paths = rule.paths.iter().map(ToString::to_string);
        let identities = [None, Some("alice")].into_iter().cycle();
        for (path, identity) in paths.chain(["/".into()]).zip(identities) {
            let request = RequestInfo {
                method: rule.methods.first().unwrap_or(&Method::GET),
                target: path.as_bytes(),
                authority: None,
                headers: &HeaderMap::new(),
                peer: Some([192, 0, 2, 1].into()),
                is_unix_socket: false,
                identity,
                verified_token: None,
                plan: None,
                custom_limits: None,
            };
            match limiter.admit(&request).await {
                Ok(admission) => limiter.add_response_headers(&admission, &mut HeaderMap::new()),
                Err(refusal) => assert!(refusal.status.is_client_error(), "{refusal:?}"),
            }
        }
    }
    Ok(table.rules.len())
}
