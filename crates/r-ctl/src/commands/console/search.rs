//! Interprets the text of a search, and the name of a row of the top tables. It does no I/O.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use r_client::Bucket;
use r_client::names::REDACTED;
use r_rules::Rules;

use crate::commands::explain::CallerQuery;
use crate::value_parsers::{NamedLimit, parse_named_limit};

const NO_RULES_MESSAGE: &str = "Search for a bucket as `NAME=LIMIT/WINDOW`, or for a name or ID in \
    the top tables. To see every limit of a caller such as `identity=42`, start the console with \
    the rules file: `r-ctl console RULES`.";

/// What a search selects.
pub enum Subject<'a> {
    /// A caller under the rules file.
    Caller {
        /// The rules that `query` was parsed with.
        rules: &'a Rules,
        /// The search, with the key part added to a bare value.
        text: String,
        /// The parsed search.
        query: CallerQuery,
    },
    /// One bucket, written `NAME=LIMIT/WINDOW`.
    Bucket(Bucket),
}

/// Parses the arguments of `r-ctl explain`, a bare identity or address, or `NAME=LIMIT/WINDOW`.
pub fn parse_search<'a>(rules: Option<&'a Rules>, text: &str) -> Result<Subject<'a>> {
    let caller = rules
        .context(NO_RULES_MESSAGE)
        .and_then(|rules| parse_caller(rules, text));
    caller.or_else(|error| match parse_named_limit(text) {
        Ok(NamedLimit {
            name,
            limit,
            window: Some(window),
        }) => Ok(Subject::Bucket(Bucket::new(name, limit, window))),
        _ => Err(error),
    })
}

/// Returns the search for the caller of a row, whose `name` is `LIMIT_NAME PART=VALUE...` if a
/// rule reported it. Its `label` is then the rules' namespace.
///
/// # Errors
///
/// If the row does not identify a caller exactly. The message says how to get more details.
pub fn derive_row_search(
    rules: Option<&Rules>,
    name: Option<&str>,
    label: Option<&str>,
) -> Result<String> {
    let name = name.context(
        "Nodes see only a hash of this bucket's name. To see names, set `report_keys = true` in \
         the service's rules file, or the same option on its client.",
    )?;
    let rules = rules.context(
        "To see every limit of this caller, start the console with the rules file: \
         `r-ctl console RULES`.",
    )?;

    let words = shlex::split(name).unwrap_or_default();
    let is_exact = !name.contains(REDACTED) && !name.ends_with('…');
    ensure!(
        is_exact,
        "Part of this name is secret or too long, and was not reported. Search for the caller's \
         full key to see all of its limits."
    );
    let query = match CallerQuery::parse(rules, &words) {
        Ok(query) if query.rule_name.is_some() && label == Some(&rules.table().namespace) => query,
        _ => bail!("This bucket does not belong to a rule in the console's rules file."),
    };

    // Without the rule's name, the search covers every rule. A shared bucket has no key part.
    let quoted_words: Result<Vec<_>> = words
        .iter()
        .filter(|word| query.key_values.is_empty() || word.contains('='))
        .map(|word| quote_word(word))
        .collect();
    Ok(quoted_words?.join(" "))
}

fn parse_caller<'a>(rules: &'a Rules, text: &str) -> Result<Subject<'a>> {
    let mut words = shlex::split(text).context("The search has an unclosed quote.")?;
    let mut text = text.to_owned();
    if let [value] = &words[..]
        && !value.contains('=')
        && CallerQuery::parse(rules, &words).is_err()
    {
        let part = if value.parse::<IpAddr>().is_ok() {
            "address"
        } else {
            "identity"
        };
        words = vec![format!("{part}={value}")];
        text = quote_word(&words[0])?;
    }

    let query = CallerQuery::parse(rules, &words).ok().context(
        "Write key parts such as `identity=42` or `address=192.0.2.1`, and optionally \
         `plan=NAME`, a rule's name, or a request such as `POST /login`.",
    )?;
    query.list_limits(rules)?;
    Ok(Subject::Caller { rules, text, query })
}

/// Quotes `word` for a shell. The `=` of `PART=VALUE` is left bare.
fn quote_word(word: &str) -> Result<String> {
    Ok(match word.split_once('=') {
        Some((part, value)) => format!("{}={}", shlex::try_quote(part)?, shlex::try_quote(value)?),
        None => shlex::try_quote(word)?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_rules() -> Rules {
        let text = "namespace = 'shop'\n[[rule]]\nname = 'api'\nkey = 'identity'\nlimit = '5/m'";
        Rules::parse(text, "rules.toml", []).unwrap()
    }

    fn describe_search(rules: Option<&Rules>, text: &str) -> String {
        match parse_search(rules, text) {
            Ok(Subject::Caller { text, .. }) => format!("caller {text}"),
            Ok(Subject::Bucket(bucket)) => format!("bucket of {}", bucket.limit()),
            Err(error) => format!("error {error}"),
        }
    }

    #[test]
    fn search_selects_a_caller_or_a_bucket() {
        let rules = create_rules();
        for (text, expected_start) in [
            ("identity=42 plan=pro", "caller identity=42 plan=pro"),
            ("42", "caller identity=42"),
            ("'a b'", "caller identity='a b'"),
            ("192.0.2.1", "caller address=192.0.2.1"),
            ("identity=5/1m", "caller identity=5/1m"),
            ("login:o'neil=5/15m", "bucket of 5"),
            ("identity=<redacted>", "error Write key parts"),
            ("two words", "error Write key parts"),
            ("identity='42", "error The search has an unclosed quote"),
        ] {
            let description = describe_search(Some(&rules), text);
            assert!(
                description.starts_with(expected_start),
                "{text}: {description}"
            );
        }
        assert_eq!(describe_search(None, "login=5/15m"), "bucket of 5");
        assert!(describe_search(None, "identity=42").contains("r-ctl console RULES"));
    }

    #[test]
    fn row_selects_a_caller_only_if_its_name_is_exact_and_from_these_rules() {
        let rules = create_rules();
        let derive_search =
            |name, label| derive_row_search(Some(&rules), Some(name), Some(label)).ok();

        let search = derive_search("api identity=' 42' plan=pro", "shop");
        assert_eq!(search.unwrap(), "identity=' 42' plan=pro");
        assert_eq!(derive_search("api", "shop").unwrap(), "api");
        for (name, label) in [
            ("api identity=42", "blog"),
            ("other identity=42", "shop"),
            ("identity=42", "shop"),
            ("api identity=<redacted>", "shop"),
            ("api identity=4…", "shop"),
        ] {
            assert_eq!(derive_search(name, label), None, "{name}");
        }
    }
}
