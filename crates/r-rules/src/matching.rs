//! Finds the rules that apply to a request, and the patterns by which they match.

use std::borrow::Cow;
use std::cell::LazyCell;

use smallvec::SmallVec;

use crate::config::host_pattern::HostPattern;
use crate::config::key::KeyPart;
use crate::config::pattern::Pattern;
use crate::config::table::{Rule, Table};
use crate::config::values::Callers;
use crate::request::cors::is_cors_preflight;
use crate::request::info::RequestInfo;
use crate::request::method::RequestMethods;
use crate::request::path::{RequestPath, Segments, strip_format_suffix};

/// Parsed only if a rule has `methods`.
type LazyMethods<'a, 'request> = &'a dyn Fn() -> &'a RequestMethods<'request>;

/// The setting by which a rule does not match a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    TableExclude,
    Callers,
    Hosts,
    Paths,
    Methods,
    Exclude,
    /// The rule is a fallback, and another limit matches.
    Fallback,
}

/// One way in which the service could route a request. It supplies the key parts `route` and
/// `path:NAME`.
#[derive(Clone, Copy, Default)]
pub struct RouteMatch<'a, 'path> {
    pattern: Option<&'a Pattern>,
    /// The path's segments, if `pattern` matches them position by position.
    segments: Option<&'a Segments<'path>>,
    /// Whether the router reads a suffix such as `.json` in the last segment as the format.
    strips_format: bool,
}

impl<'a> RouteMatch<'a, '_> {
    pub fn pattern_text(self) -> Option<&'a [u8]> {
        Some(self.pattern?.as_str().as_bytes())
    }

    /// Returns the value of the parameter `{name}`. If the pattern has that parameter but its
    /// segment is unknown, the value is empty, so that all such paths share one bucket.
    pub fn get_parameter(self, name: &str) -> Option<&'a [u8]> {
        let index = self.pattern?.find_parameter(name)?;
        Some(match self.segments {
            Some(segments) if self.strips_format && index + 1 == segments.len() => {
                strip_format_suffix(&segments[index])?
            }
            Some(segments) => &segments[index],
            None => &[],
        })
    }
}

/// Returns the indices in `table.rules` of the rules that apply to `request`.
pub fn find_matching_rules(
    table: &Table,
    request: &RequestInfo,
    path: &RequestPath,
) -> SmallVec<usize, 4> {
    if !table.enabled || is_excluded(&table.exclude, path) {
        return SmallVec::new();
    }

    let rules = &table.rules;
    let methods = LazyCell::new(|| RequestMethods::new(request));
    let find_for_caller =
        |is_identified| find_rules_for_caller(rules, request, &|| &methods, path, is_identified);
    let has_rule_for =
        |indices: &[usize], callers| indices.iter().any(|&index| rules[index].callers == callers);

    let indices = find_for_caller(request.identity.is_some());
    // A preflight has no credentials, so the limits for anonymous callers would also restrict the
    // calls of identified ones.
    if has_rule_for(&indices, Callers::Anonymous) && is_cors_preflight(request) {
        let identified_indices = find_for_caller(true);
        if has_rule_for(&identified_indices, Callers::Identified) {
            return identified_indices;
        }
    }
    indices
}

fn find_rules_for_caller(
    rules: &[Rule],
    request: &RequestInfo,
    methods: LazyMethods,
    path: &RequestPath,
    is_identified: bool,
) -> SmallVec<usize, 4> {
    let find_indices = |is_fallback| {
        (0..rules.len()).filter(move |&index| {
            let rule = &rules[index];
            rule.fallback == is_fallback
                && find_mismatch(rule, request, methods, path, is_identified).is_none()
        })
    };
    let mut indices: SmallVec<usize, 4> = find_indices(false).collect();
    let mut fallback_indices = find_indices(true).peekable();
    if fallback_indices.peek().is_some()
        && !indices
            .iter()
            .any(|&index| suppresses_fallbacks(&rules[index], request, methods, path))
    {
        indices.extend(fallback_indices);
    }
    indices
}

/// Returns each way in which `path` could be routed to the patterns of a matching `rule`. The
/// result is never empty.
pub fn find_route_matches<'a, 'path>(
    rule: &'a Rule,
    path: &'a RequestPath<'path>,
) -> SmallVec<RouteMatch<'a, 'path>, 2> {
    let key_uses_route = rule
        .key
        .parts()
        .any(|part| matches!(part, KeyPart::PathParameter(_) | KeyPart::Route));
    if !key_uses_route {
        return SmallVec::from([RouteMatch::default()]);
    }

    let mut route_matches = SmallVec::<RouteMatch, 2>::new();
    for segments in path.routing_candidates() {
        let find_pattern = |is_match: fn(&Pattern, &[Cow<[u8]>]) -> bool| {
            rule.paths
                .iter()
                .find(|pattern| is_match(pattern, segments))
        };
        let route_match = |pattern, strips_format| RouteMatch {
            pattern: Some(pattern),
            segments: Some(segments),
            strips_format,
        };

        let exact_pattern = find_pattern(Pattern::matches_exactly);
        route_matches.extend(exact_pattern.map(|pattern| route_match(pattern, false)));
        if let Some(pattern) = find_pattern(Pattern::matches) {
            let has_format = segments
                .last()
                .is_some_and(|last| strip_format_suffix(last).is_some());
            if has_format || exact_pattern != Some(pattern) {
                route_matches.push(route_match(pattern, has_format));
            }
        }
    }
    if route_matches.is_empty() {
        // The pattern matches only a subsequence of a path that has dot segments.
        route_matches.push(RouteMatch {
            pattern: find_possible_match(&rule.paths, path),
            ..RouteMatch::default()
        });
    }
    route_matches
}

/// Returns why the rule at `rule_index` is not in the result of [`find_matching_rules`].
pub fn explain_mismatch(
    table: &Table,
    rule_index: usize,
    request: &RequestInfo,
    path: &RequestPath,
) -> Mismatch {
    if is_excluded(&table.exclude, path) {
        return Mismatch::TableExclude;
    }

    let rule = &table.rules[rule_index];
    let methods = RequestMethods::new(request);
    match find_mismatch(
        rule,
        request,
        &|| &methods,
        path,
        request.identity.is_some(),
    ) {
        Some(mismatch) => mismatch,
        None if rule.fallback => Mismatch::Fallback,
        // A preflight was matched as an identified caller.
        None => Mismatch::Callers,
    }
}

/// Returns the first setting by which `rule` rejects a request, or `None` if it matches under at
/// least one normalization of `path`.
#[inline]
fn find_mismatch(
    rule: &Rule,
    request: &RequestInfo,
    methods: LazyMethods,
    path: &RequestPath,
    is_identified: bool,
) -> Option<Mismatch> {
    if !rule.callers.includes(is_identified) {
        Some(Mismatch::Callers)
    } else if !rule.hosts.is_empty() && !matches_host(&rule.hosts, request) {
        Some(Mismatch::Hosts)
    } else if !rule.paths.is_empty() && find_possible_match(&rule.paths, path).is_none() {
        Some(Mismatch::Paths)
    } else if !rule.methods.is_empty() && !methods().may_match(&rule.methods) {
        Some(Mismatch::Methods)
    } else if is_excluded(&rule.exclude, path) {
        Some(Mismatch::Exclude)
    } else {
        None
    }
}

fn matches_host(patterns: &[HostPattern], request: &RequestInfo) -> bool {
    request
        .iter_hosts()
        .any(|host| patterns.iter().any(|pattern| pattern.matches(&host)))
}

/// Whether `rule`, which has no mismatch, keeps fallback rules from applying.
///
/// It must be an enforced limit that matches however the server treats the method and path.
/// Otherwise a client could bypass a fallback with a request that the service routes elsewhere.
fn suppresses_fallbacks(
    rule: &Rule,
    request: &RequestInfo,
    methods: LazyMethods,
    path: &RequestPath,
) -> bool {
    rule.limit.is_some()
        && !rule.shadow
        && (rule.methods.is_empty() || methods().must_match(&rule.methods))
        && (rule.hosts.is_empty() || !request.has_conflicting_hosts())
        && (rule.paths.iter().any(|pattern| pattern.must_match(path))
            || (rule.paths.is_empty() && !rule.hosts.is_empty()))
        && find_possible_match(&rule.exclude, path).is_none()
}

/// Returns the first of `patterns` that may match some normalization of `path`.
pub fn find_possible_match<'a>(patterns: &'a [Pattern], path: &RequestPath) -> Option<&'a Pattern> {
    patterns.iter().find(|pattern| {
        path.normalizations()
            .any(|normalization| pattern.may_match(normalization))
    })
}

fn is_excluded(exclusions: &[Pattern], path: &RequestPath) -> bool {
    exclusions.iter().any(|pattern| pattern.must_match(path))
}
