//! Scalar values of the rules file, and their parsers.

use std::num::ParseIntError;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use http::{HeaderName, Method, StatusCode};
use r_client::{OnOutage, TimeZone};
use serde::de::{Deserialize, Deserializer};

use super::deserialize::{deserialize_with_parser, impl_deserialize_from_str};
use crate::error::RulesError;

/// The largest limit or cost that the fleet accepts.
pub const MAX_AMOUNT: u64 = 1 << 53;

const KNOWN_METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY \
                             PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH PURGE";

/// A limit and its window, written `LIMIT/WINDOW`: `50/15m`, or `600/h` for a window of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// The maximum number of tokens granted in any one window.
    pub limit: u64,
    /// The length of the sliding window.
    pub window: Duration,
}

/// The per-address limit on requests whose key has an unverified, client-controlled value.
///
/// A client can send a new header value, bearer token or path parameter with each request, and each
/// value has its own bucket. Such a request is therefore also charged to a bucket for its address,
/// which has the rule's longest window and this limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressLimit {
    /// The rule's own limit, so that varying the value gains no tokens.
    Same,
    /// An explicit limit, for addresses that several legitimate callers share.
    Tokens(u64),
    /// No per-address limit. Written `"none"`.
    None,
}

/// Selects requests by whether they have an [identity](crate::RequestInfo::identity).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Callers {
    /// All requests.
    #[default]
    All,
    /// Requests with an identity.
    Identified,
    /// Requests without an identity.
    Anonymous,
}

/// One HTTP status, such as `401`, or a status class, such as `"5xx"`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatusRange(RangeInclusive<u16>);

/// One of `KNOWN_METHODS`. [`Method`] itself accepts any token, so a misspelled method would be
/// valid and never match.
struct KnownMethod(Method);

impl_deserialize_from_str!(Rate, AddressLimit, Callers, StatusRange, KnownMethod);

impl FromStr for Rate {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        let (limit, window) = text
            .split_once('/')
            .ok_or_else(|| RulesError::new("expected LIMIT/WINDOW, such as 5/15m"))?;
        let limit = parse_limit(limit)?;
        let window = match window.trim() {
            unit if unit.starts_with(char::is_alphabetic) => parse_time(&format!("1{unit}"))?,
            duration => parse_time(duration)?,
        };
        Ok(Self { limit, window })
    }
}

impl FromStr for AddressLimit {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::None);
        }
        text.parse()
            .map(Self::Tokens)
            .map_err(|_| RulesError::new("address_limit must be an integer or \"none\""))
    }
}

impl Callers {
    /// Whether this includes a caller with an identity or, unless `is_identified`, without one.
    pub(crate) fn includes(self, is_identified: bool) -> bool {
        match self {
            Self::All => true,
            Self::Identified => is_identified,
            Self::Anonymous => !is_identified,
        }
    }
}

impl FromStr for Callers {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        match text.to_ascii_lowercase().as_str() {
            "all" => Ok(Self::All),
            "identified" => Ok(Self::Identified),
            "anonymous" => Ok(Self::Anonymous),
            _ => Err(RulesError::new(
                "callers must be all, identified or anonymous",
            )),
        }
    }
}

impl StatusRange {
    pub(crate) fn contains(&self, status: StatusCode) -> bool {
        self.0.contains(&status.as_u16())
    }
}

impl FromStr for StatusRange {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        let text = text.to_ascii_lowercase();
        let is_class = text.ends_with("xx");
        match text.replace("xx", "00").parse() {
            Ok(first @ 100..600) if is_class => Ok(Self(first..=first + 99)),
            Ok(status @ 100..600) => Ok(Self(status..=status)),
            _ => Err(RulesError::new(
                "expected a status such as 401, or a class such as \"5xx\"",
            )),
        }
    }
}

impl FromStr for KnownMethod {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        KNOWN_METHODS
            .split(' ')
            .find(|name| name.eq_ignore_ascii_case(text.trim()))
            .and_then(|name| name.parse().ok())
            .map(Self)
            .ok_or_else(|| RulesError::new(format_args!("method must be one of: {KNOWN_METHODS}")))
    }
}

/// Parses a duration such as `250ms`, `15m` or `1h30m`.
///
/// # Errors
///
/// Fails if `text` is not a duration, or uses the unit `M`, which could mean minutes or months.
pub fn parse_time(text: &str) -> Result<Duration, RulesError> {
    r_service::duration::parse_duration(text).map_err(RulesError::new)
}

pub fn parse_limit(text: &str) -> Result<u64, RulesError> {
    let limit = text
        .trim()
        .parse()
        .ok()
        .filter(|&limit| limit <= MAX_AMOUNT);
    limit.ok_or_else(|| {
        RulesError::new(format_args!(
            "limit must be an integer from 0 to {MAX_AMOUNT}, in digits only"
        ))
    })
}

pub fn parse_header_name(text: &str) -> Result<HeaderName, RulesError> {
    text.parse()
        .map_err(|_| RulesError::new("invalid header name: use letters, digits and -"))
}

fn parse_on_outage(text: &str) -> Result<OnOutage, RulesError> {
    match text.to_ascii_lowercase().as_str() {
        "local" => Ok(OnOutage::DecideLocally),
        "allow" => Ok(OnOutage::Allow),
        "refuse" => Ok(OnOutage::Refuse),
        _ => Err(RulesError::new("on_outage must be local, allow or refuse")),
    }
}

/// Converts a namespace or rule name to its form in an environment variable name: `sign-in` becomes
/// `SIGN_IN`.
pub fn to_env_name(name: &str) -> String {
    name.to_ascii_uppercase().replace('-', "_")
}

pub fn deserialize_methods<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Method>, D::Error> {
    let methods = Vec::<KnownMethod>::deserialize(deserializer)?;
    Ok(methods.into_iter().map(|method| method.0).collect())
}

/// Deserializes an integer that may be in quotes, as a template often writes it.
pub fn deserialize_integer<'de, D: Deserializer<'de>, T: FromStr<Err = ParseIntError>>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserialize_with_parser(deserializer, |text| {
        text.trim().parse().map_err(|error| {
            RulesError::new(format_args!("expected a non-negative integer: {error}"))
        })
    })
}

pub fn deserialize_optional_integer<'de, D: Deserializer<'de>, T: FromStr<Err = ParseIntError>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserialize_integer(deserializer).map(Some)
}

pub fn deserialize_on_outage<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<OnOutage, D::Error> {
    deserialize_with_parser(deserializer, parse_on_outage)
}

pub fn deserialize_optional_time_zone<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<TimeZone>, D::Error> {
    deserialize_with_parser(deserializer, |text| text.parse().map_err(RulesError::new)).map(Some)
}

pub fn deserialize_header_name<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<HeaderName, D::Error> {
    deserialize_with_parser(deserializer, parse_header_name)
}

pub fn deserialize_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    deserialize_with_parser(deserializer, parse_time)
}

pub fn deserialize_optional_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_duration(deserializer).map(Some)
}
