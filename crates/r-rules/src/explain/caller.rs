//! Parses and validates what is known about a caller.

use std::net::IpAddr;

use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderValue, Method, Uri};

use crate::config::key::KeyPart;
use crate::config::table::{Rule, Table};
use crate::error::{RulesError, ensure};
use crate::key_value::parse_key_value;
use crate::request::info::RequestInfo;

/// What is known about a caller.
#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    /// Key parts and their values, such as `("identity", "42")`, and optionally `("plan", NAME)`.
    /// The parts `host`, `header:NAME` and `bearer` are also the headers of `request`.
    pub key_values: &'a [(&'a str, &'a str)],
    /// A method, and a path or URL with any query. If it is set, only matching rules apply.
    pub request: Option<(&'a Method, &'a str)>,
    /// The only rule to report, or `None` for all.
    pub rule_name: Option<&'a str>,
}

/// A validated [`Query`].
pub struct Caller<'a> {
    /// Each given part, with the bytes that a request would have for it.
    values: Vec<(KeyPart, Vec<u8>)>,
    identity: Option<String>,
    pub address: Option<IpAddr>,
    pub plan: Option<&'a str>,
    request: Option<(&'a Method, &'a str)>,
    headers: HeaderMap,
}

impl<'a> Caller<'a> {
    pub fn parse(table: &Table, query: &Query<'a>) -> Result<Self, RulesError> {
        let mut caller = Self {
            values: Vec::new(),
            identity: None,
            address: None,
            plan: None,
            request: query.request,
            headers: HeaderMap::new(),
        };
        for &(part, text) in query.key_values {
            if part.eq_ignore_ascii_case("plan") {
                ensure!(caller.plan.replace(text).is_none(), "duplicate plan");
            } else {
                caller.add_value(table, part.parse()?, text)?;
            }
        }

        if let Some((_, target)) = query.request
            && !target.starts_with('/')
        {
            let uri = target
                .parse::<Uri>()
                .ok()
                .filter(|uri| uri.scheme().is_some());
            let host = uri.as_ref().and_then(Uri::host).ok_or_else(|| {
                RulesError::new("the request target must start with /, or be an absolute URL")
            })?;
            caller.add_value(table, KeyPart::Header(HOST), host)?;
        }
        Ok(caller)
    }

    fn add_value(&mut self, table: &Table, part: KeyPart, text: &str) -> Result<(), RulesError> {
        ensure!(self.get_value(&part).is_none(), "duplicate key part {part}");
        let is_used = |rule: &Rule| rule.key.uses_part(&part);
        // A request's other headers can still affect which rules match.
        let is_request_header =
            self.request.is_some() && matches!(part, KeyPart::Header(_) | KeyPart::Bearer);
        ensure!(
            !part.is_client_controlled() || is_request_header || table.rules.iter().any(is_used),
            "no rule's key uses {part}"
        );

        // Only `route` is parsed differently for each rule. It must be valid for one of them.
        let default_rule = Rule::default();
        let has_route = |rule: &&Rule| rule.paths.iter().any(|pattern| pattern.as_str() == text);
        let rule = table.rules.iter().find(has_route).unwrap_or(&default_rule);
        let value = parse_key_value(rule, table.ipv6_prefix, &part, text)?;

        let header = match &part {
            KeyPart::Header(name) => Some((name.clone(), text.to_owned())),
            KeyPart::Bearer => Some((AUTHORIZATION, format!("Bearer {text}"))),
            _ => None,
        };
        if let Some((name, text)) = header {
            let invalid = || RulesError::new(format_args!("{part} is not a valid header value"));
            let header_value = HeaderValue::try_from(text).map_err(|_| invalid())?;
            self.headers
                .try_insert(name, header_value)
                .map_err(|_| invalid())?;
        }
        match part {
            KeyPart::Identity => self.identity = Some(text.to_owned()),
            KeyPart::Address => {
                self.address = text.parse().ok().map(|ip: IpAddr| ip.to_canonical())
            }
            _ => {}
        }
        self.values.push((part, value));
        Ok(())
    }

    /// Returns the value that was given for `part`.
    pub fn get_value(&self, part: &KeyPart) -> Option<&[u8]> {
        let (_, value) = self.values.iter().find(|(given, _)| given == part)?;
        Some(value)
    }

    pub fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    /// Whether the query names a site and nothing narrower, so that the site is the caller.
    pub fn is_whole_host(&self) -> bool {
        self.request.is_none()
            && matches!(&self.values[..], [(KeyPart::Header(name), _)] if name == HOST)
    }

    /// Returns the caller's request, if the query has one.
    pub fn to_request(&self) -> Option<RequestInfo<'_>> {
        let (method, target) = self.request?;
        Some(RequestInfo {
            method,
            target: target.as_bytes(),
            authority: None,
            headers: &self.headers,
            peer: self.address,
            is_unix_socket: false,
            identity: self.identity.as_deref(),
            verified_token: None,
            plan: self.plan,
            custom_limits: None,
        })
    }
}
