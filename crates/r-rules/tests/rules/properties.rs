//! Property tests of the path, header and file parsers, with a fixed seed.

use std::net::{IpAddr, Ipv4Addr};

use percent_encoding::percent_decode_str;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use r_rules::{Key, Pattern, Rate, Rules};
use tokio::runtime::{Builder, Runtime};

use crate::fixture::{Fixture, PRODUCT_RULES, TestRequest, get};
use crate::matching::SITE_RULES;

/// A model of how a server normalizes a path before routing it.
#[derive(Clone, Copy, Debug)]
struct ServerModel {
    decodes_before_splitting: bool,
    removes_parameters: bool,
    merges_slashes: bool,
}

impl ServerModel {
    fn strategy() -> impl Strategy<Value = Self> {
        any::<[bool; 3]>().prop_map(
            |[decodes_before_splitting, removes_parameters, merges_slashes]| Self {
                decodes_before_splitting,
                removes_parameters,
                merges_slashes,
            },
        )
    }

    /// Returns the segments that this server's router receives for `path`.
    fn normalize_path(self, path: &str) -> Vec<String> {
        let path = decode_if(self.decodes_before_splitting, path);
        let mut segments = Vec::new();
        for mut segment in path.split('/').skip(1) {
            if self.removes_parameters
                && let Some((before_parameters, _)) = segment.split_once(';')
            {
                segment = before_parameters;
            }
            match decode_if(!self.decodes_before_splitting, segment).as_str() {
                "" if self.merges_slashes => {}
                "." => {}
                ".." => {
                    segments.pop();
                }
                name => segments.push(name.to_owned()),
            }
        }
        segments.retain(|segment| !segment.is_empty());
        segments
    }
}

fn decode_if(should_decode: bool, text: &str) -> String {
    if should_decode {
        percent_decode_str(text).decode_utf8_lossy().into_owned()
    } else {
        text.to_owned()
    }
}

fn check_property<S: Strategy>(case_count: u32, strategy: S, assert_property: impl Fn(S::Value)) {
    let mut runner = TestRunner::new(Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    });
    let result = runner.run(&strategy, |value| {
        assert_property(value);
        Ok(())
    });
    result.unwrap();
}

fn build_paused_runtime() -> Runtime {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap()
}

/// Generates concatenations of fewer than `count_bound` of `fragments`.
fn concat_fragments(
    fragments: &'static [&'static str],
    count_bound: usize,
) -> impl Strategy<Value = String> {
    vec(select(fragments), 0..count_bound).prop_map(|fragments| fragments.concat())
}

/// Formats the entry that a proxy appends to `header` for a peer at `address`.
fn format_forwarding_entry(header: &str, address: IpAddr) -> String {
    match (header, address) {
        ("Forwarded", IpAddr::V6(_)) => format!("for=\"[{address}]:80\";proto=https"),
        ("Forwarded", IpAddr::V4(_)) => format!("by=_a;for={address}"),
        _ => address.to_string(),
    }
}

#[test]
fn rule_applies_under_every_server_normalization() {
    const FRAGMENTS: &[&str] = &[
        "/docs", "/docs", "/d%6Fcs", "/hooks", "/free", "/x", "/", "/.", "/..", "/%2e%2E", "%2F",
        "%2f..", ";a", "docs",
    ];
    let runtime = build_paused_runtime();
    let fixture = runtime.block_on(async { Fixture::new(SITE_RULES) });

    let strategy = (concat_fragments(FRAGMENTS, 6), ServerModel::strategy());
    check_property(5000, strategy, |(path, server)| {
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(&path));
        let policy_names = runtime.block_on(fixture.get_policy_names(&get(&path)));

        let segments = server.normalize_path(&path);
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        match segments.as_slice() {
            ["hooks", ..] => {}
            ["docs", rest @ ..] if rest != ["free"] => {
                assert!(policy_names.contains(&"docs".into()));
            }
            _ => assert!(!policy_names.is_empty()),
        }
    });
}

#[test]
fn arbitrary_path_causes_no_panic_or_server_error() {
    const FRAGMENTS: &[&str] = &[
        "/", "/users", "/posts", ".", "..", "%", "%2", "%00", "%ff", "%5c", "\\", ";", "?", "é",
    ];
    let rules_text =
        "rule = [{ name = 'a', paths = ['/users/{id}/**'], key = 'path:id', limit = '1/h' }]";
    let runtime = build_paused_runtime();
    let fixture = runtime.block_on(async { Fixture::new(rules_text) });

    check_property(3000, concat_fragments(FRAGMENTS, 10), |path| {
        let request = TestRequest::new("PUT", &format!("/{path}"));
        let status = runtime.block_on(fixture.get_status(&request));
        assert!(matches!(status, 200 | 400 | 429));
    });
}

#[test]
fn forged_forwarding_header_does_not_change_the_client_address() {
    const FORGED_FRAGMENTS: &[&str] = &[
        "10.0.0.7",
        "198.51.100.1",
        "for=",
        "\"",
        "\\",
        ",",
        ";",
        " ",
        "[",
        "]",
        "::1",
        "é",
    ];
    let untrusted_address = any::<IpAddr>().prop_filter(
        "address is a trusted proxy",
        |address| !matches!(address.to_canonical(), IpAddr::V4(ipv4) if ipv4.octets()[0] == 10),
    );
    let runtime = build_paused_runtime();

    for header in ["X-Forwarded-For", "Forwarded"] {
        let fixture = runtime.block_on(async { Fixture::behind_proxies(header) });
        let strategy = (
            concat_fragments(FORGED_FRAGMENTS, 8),
            untrusted_address.clone(),
            0..3u8,
            any::<bool>(),
        );
        check_property(500, strategy, |(forged, client, proxy_count, is_joined)| {
            let mut lines = vec![forged, format_forwarding_entry(header, client)];
            for proxy_index in 0..proxy_count {
                let proxy = Ipv4Addr::new(10, 0, 0, proxy_index);
                lines.push(format_forwarding_entry(header, proxy.into()));
            }
            if is_joined {
                lines = vec![lines.join(", ")];
            }

            let mut request = get("/").with_peer("10.0.0.9");
            for line in lines {
                request = request.with_header(header, line);
            }
            assert!(runtime.block_on(fixture.is_charged_to(&request, &client.to_string())));
        });
    }
}

#[test]
fn corrupted_file_parses_or_fails_with_a_line_number() {
    const FRAGMENTS: &[&str] = &[
        "\"",
        "\n",
        "[",
        "]",
        "{",
        "}",
        "=",
        "/",
        "|",
        "+",
        "0",
        "99999999999",
        "-",
        "é",
        "\0",
        "*",
    ];
    let strategy = (any::<Index>(), 0..6usize, concat_fragments(FRAGMENTS, 3));
    check_property(1500, strategy, |(position, removed_len, inserted)| {
        let mut text = PRODUCT_RULES.to_owned();
        let start = position.index(text.len() - removed_len);
        text.replace_range(start..start + removed_len, &inserted);

        if let Err(error) = Rules::parse(&text, "rules", []) {
            let message = error.to_string();
            let after_prefix = message.strip_prefix("rules, line ").unwrap();
            let (line_number, cause) = after_prefix.split_once(": ").unwrap();
            assert!((1..=text.lines().count() + 1).contains(&line_number.parse().unwrap()));
            assert!(!cause.is_empty() && !cause.contains(char::is_control));
        }
    });
}

#[test]
fn parsed_values_round_trip_through_text() {
    const FRAGMENTS: &[&str] = &[
        "address",
        "Bearer",
        "header:",
        "path:",
        "x",
        " ",
        "|",
        "+",
        "/",
        "{x}",
        "/**",
        "%41",
        "5",
        "h",
        "ms",
        "4294967295",
    ];
    check_property(20_000, concat_fragments(FRAGMENTS, 5), |text| {
        if let Ok(key) = text.parse::<Key>() {
            assert_eq!(key.to_string().parse(), Ok(key));
        }
        if let Ok(pattern) = text.parse::<Pattern>() {
            assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
        if let Ok(rate @ Rate { limit, window }) = text.parse() {
            let window = humantime::format_duration(window);
            assert_eq!(format!("{limit}/{window}").parse(), Ok(rate));
        }
    });
}
