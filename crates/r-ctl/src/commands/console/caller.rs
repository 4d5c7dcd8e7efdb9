//! Reads and resets the usage of one caller or bucket, for the page's drawer.

use std::slice;

use anyhow::{Context, Result, bail};
use r_client::top::{BucketRow, Id};
use r_client::{BucketStatus, Client};
use r_rules::explain::{Explanation, read_buckets};
use serde::{Deserialize, Serialize};

use super::search::{Subject, derive_row_search, parse_search};
use super::state::SharedState;
use crate::commands::explain::{explain_caller, reset_caller};
use crate::connection::finish_call;

/// The most rows that a search lists.
const MAX_MATCHING_ROWS: usize = 20;

/// The body of a request. It has no `Debug`, because a search may contain a secret.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected `search` or `row_id`"
)]
pub enum Selector {
    /// `rule` narrows a caller's search to one rule.
    Search {
        search: String,
        rule: Option<String>,
    },
    Row {
        row_id: String,
    },
}

#[derive(Default, Serialize)]
pub struct Details {
    /// The search that selects `explanation`.
    search: Option<String>,
    explanation: Option<Explanation>,
    bucket: Option<BucketUsage>,
    /// The rows whose names or IDs match a search that selects neither, or that is a bare value.
    matching_rows: Vec<BucketRow>,
    /// Why there is neither, and how to get more.
    hint: Option<String>,
}

#[derive(Serialize)]
struct BucketUsage {
    limit: u64,
    window_ms: u64,
    used: u64,
    remaining: u64,
    empty_after_ms: u64,
}

pub async fn read_details(
    state: &SharedState,
    client: &Client,
    selector: Selector,
) -> Result<Details> {
    let rules = state.lock().rules.clone();
    let mut details = Details::default();
    let subject = match &selector {
        Selector::Search { search, .. } => {
            let subject = parse_search(rules.as_deref(), search);
            // A bare value is taken for an identity or an address, but may be another key part or
            // a row's ID.
            let is_exact = match &subject {
                Ok(Subject::Caller { text, .. }) => text == search,
                Ok(Subject::Bucket(_)) => true,
                Err(_) => false,
            };
            if !is_exact {
                details.matching_rows = find_matching_rows(state, search);
            }
            subject
        }
        Selector::Row { row_id } => {
            let row = find_row(state, row_id)?;
            derive_row_search(rules.as_deref(), row.name.as_deref(), row.label.as_deref())
                .and_then(|search| parse_search(rules.as_deref(), &search))
        }
    };

    match subject {
        Ok(Subject::Caller { rules, text, query }) => {
            details.explanation = Some(explain_caller(rules, &query, client).await?);
            details.search = Some(text);
        }
        Ok(Subject::Bucket(bucket)) => {
            let result = read_buckets(client, slice::from_ref(&bucket)).await;
            let BucketStatus {
                used,
                remaining,
                empty_after,
                ..
            } = finish_call(client, result).await?[0];
            details.bucket = Some(BucketUsage {
                limit: bucket.limit(),
                window_ms: bucket.window().as_millis() as u64,
                used,
                remaining,
                empty_after_ms: empty_after.unwrap_or_default().as_millis() as u64,
            });
        }
        Err(error) => details.hint = Some(format!("{error:#}")),
    }
    Ok(details)
}

/// Returns the number of tokens freed.
pub async fn reset_usage(state: &SharedState, client: &Client, selector: Selector) -> Result<u64> {
    let (search, rule) = match selector {
        Selector::Search { search, rule } => (search, rule),
        Selector::Row { row_id } => {
            let row = find_row(state, &row_id)?;
            return finish_call(client, client.reset_row(&row).await).await;
        }
    };

    let rules = state.lock().rules.clone();
    match parse_search(rules.as_deref(), &search)? {
        Subject::Caller {
            rules, mut query, ..
        } => {
            query.rule_name = rule.or(query.rule_name);
            reset_caller(rules, &query, client).await
        }
        Subject::Bucket(_) if rule.is_some() => bail!("a bucket has no rule"),
        Subject::Bucket(bucket) => finish_call(client, client.reset(bucket).await).await,
    }
}

fn find_row(state: &SharedState, row_id: &str) -> Result<BucketRow> {
    let id: Id = row_id.parse()?;
    let state = state.lock();
    let row = state.recent_rows.iter().find(|row| row.id == id);
    row.cloned()
        .context("This bucket is no longer in the top tables.")
}

fn find_matching_rows(state: &SharedState, search: &str) -> Vec<BucketRow> {
    let search = search.to_lowercase();
    let is_match = |row: &&BucketRow| {
        let name = row.name.as_deref().unwrap_or_default();
        name.to_lowercase().contains(&search) || row.id.to_string().starts_with(&search)
    };
    let state = state.lock();
    let rows = state.recent_rows.iter().filter(is_match);
    rows.take(MAX_MATCHING_ROWS).cloned().collect()
}
