//! Fuzzes the console's search, which includes the parser of `r-ctl explain`'s arguments.

use std::sync::LazyLock;

use r_ctl::search::{CallerQuery, Subject, derive_row_search, parse_search};
use r_rules::Rules;

static RULES: LazyLock<Rules> = LazyLock::new(|| {
    let text = include_str!("../../crates/r-tower/examples/saas.toml");
    Rules::parse(text, "saas.toml", []).unwrap()
});

/// Uses `input` as a search and as the name of a row. The search that the page shows for either one
/// must select the same caller, because a reset sends that text back.
pub fn run_input(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let rules = Some(&*RULES);

    let subject = parse_search(rules, &text);
    if let Ok(Subject::Caller { text, query, .. }) = &subject {
        let shown_query = parse_caller(text).expect("the shown search is not a caller");
        assert_eq!(list_key_values(&shown_query), list_key_values(query));
        assert_eq!(shown_query.rule_name, query.rule_name);
    }

    let namespace = RULES.table().namespace.as_str();
    if let Ok(row_search) = derive_row_search(rules, Some(&text), Some(namespace))
        && let Ok(Subject::Caller { query, .. }) = &subject
        && let Some(row_query) = parse_caller(&row_search)
    {
        assert_eq!(list_key_values(&row_query), list_key_values(query));
    }
    subject.is_ok().into()
}

/// Returns one search of each form.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let searches = [
        "42",
        "2001:db8::1",
        "api identity='Ann Lee' plan=pro",
        "identity=42 api",
        "failed-logins.lockout path:email=a@b.c",
        "address=192.0.2.1 POST https://a.test/login/a@b.c?next=1",
        "login:o'neil=5/15m",
    ];
    searches.map(Vec::from).into()
}

fn parse_caller(text: &str) -> Option<CallerQuery> {
    match parse_search(Some(&RULES), text) {
        Ok(Subject::Caller { query, .. }) => Some(query),
        _ => None,
    }
}

fn list_key_values(query: &CallerQuery) -> Vec<(&str, &str)> {
    let key_values = query.key_values.iter();
    key_values
        .map(|key_value| (key_value.part.as_str(), key_value.value.as_str()))
        .collect()
}
