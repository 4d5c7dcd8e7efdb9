//! How a rule's key selects the buckets of a request.

use crate::fixture::{Fixture, get, get_header, parse_rules};

/// Returns a rule named `r` that allows 3 requests an hour for each value of `key`.
fn format_rule(key: &str, extra_settings: &str) -> String {
    let paths = "['/a', '/b', '/t/{token}']";
    format!("[[rule]]\nname = 'r'\npaths = {paths}\nlimit = '3/h'\nkey = '{key}'\n{extra_settings}")
}

#[tokio::test(start_paused = true)]
async fn each_key_kind_gives_distinct_callers_distinct_buckets() {
    let from_peer_1 = || get("/a");
    let from_peer_2 = || get("/a").with_peer("192.0.2.2");
    // The key, a request, a request with the same key value, and one with a different value.
    let cases = [
        ("address", from_peer_1(), get("/b"), from_peer_2()),
        (
            "identity",
            from_peer_1().with_identity("1"),
            from_peer_2().with_identity("1"),
            from_peer_1().with_identity("2"),
        ),
        (
            "route",
            get("/t/1"),
            get("/t/2").with_peer("192.0.2.2"),
            from_peer_1(),
        ),
        (
            "header:X-Key",
            from_peer_1().with_header("x-key", "1"),
            from_peer_2().with_header("x-key", "1"),
            from_peer_2().with_header("x-key", "2"),
        ),
        (
            "bearer | path:token",
            from_peer_1().with_bearer("1"),
            get("/t/%31").with_peer("192.0.2.2"),
            from_peer_2().with_header("authorization", "bearer  2"),
        ),
        (
            "identity + route",
            from_peer_1().with_identity("1"),
            from_peer_2().with_identity("1"),
            get("/b").with_identity("1"),
        ),
        (
            "identity | address",
            from_peer_1(),
            get("/b"),
            from_peer_1().with_identity("192.0.2.1"),
        ),
        // Requests that complete no alternative are keyed by address, not by one shared bucket.
        ("identity", from_peer_1(), get("/b"), from_peer_2()),
        (
            "identity | constant",
            from_peer_1(),
            from_peer_2(),
            from_peer_1().with_identity("1"),
        ),
        (
            "bearer",
            from_peer_1().with_bearer("1"),
            from_peer_2().with_header("authorization", "Bearer\t1"),
            from_peer_2(),
        ),
    ];
    for (key, request, same_key_request, other_key_request) in cases {
        let fixture = Fixture::new(&format_rule(key, ""));
        assert_eq!(fixture.count_admitted(&request).await, 3, "{key}");
        assert_eq!(fixture.count_admitted(&same_key_request).await, 0, "{key}");
        assert_eq!(fixture.count_admitted(&other_key_request).await, 3, "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn key_encoding_has_no_collisions_between_parts() {
    let fixture = Fixture::new(&format_rule(
        "header:x + header:y",
        "address_limit = 'none'",
    ));
    for delimiter in ["_", "", "/", ":", "hy=1:"] {
        let joined_x = format!("a{delimiter}b");
        let joined_y = format!("b{delimiter}c");
        for (x, y) in [(joined_x.as_str(), "c"), ("a", joined_y.as_str())] {
            let request = get("/a").with_header("x", x).with_header("y", y);
            assert_eq!(fixture.count_admitted(&request).await, 3, "{x} {y}");
        }
    }
}

/// Bucket names identify the fleet's counts, so a change would reset them during an upgrade.
#[test]
fn bucket_name_encoding_is_stable() {
    let rules = parse_rules(
        &format_rule("identity + route + header:X-Key + bearer", ""),
        &[],
    )
    .unwrap();
    let key_values = [
        ("identity", "42"),
        ("route", "/a"),
        ("header:x-key", "k"),
        ("bearer", "t"),
        ("address", "192.0.2.1"),
    ];
    let buckets = rules.lookup_buckets("r", &key_values).unwrap();

    let names: Vec<&[u8]> = buckets.iter().map(|(_, bucket)| bucket.name()).collect();
    let expected: [&[u8]; 2] = [
        b"shop/r/i=2:42r=2:/ahx-key=1:kptoken=1:t",
        b"shop/r/a=4:\xc0\x00\x02\x01",
    ];
    assert_eq!(names, expected);
}

#[tokio::test(start_paused = true)]
async fn unverified_tokens_share_the_address_limit() {
    for (extra_settings, expected) in [("", 3), ("address_limit = 7", 7)] {
        let fixture = Fixture::new(&format_rule(
            "bearer | path:token | address",
            extra_settings,
        ));
        let mut admitted_count = 0;
        for token in ["1", "2", "3"] {
            for request in [
                get("/a").with_bearer(token),
                get(&format!("/t/x{token}")),
                get("/a").with_bearer(token).with_bearer("4"),
                get("/a"),
            ] {
                admitted_count += fixture.count_admitted(&request).await;
            }
        }
        assert_eq!(admitted_count, expected);

        let verified = get("/a").with_verified_bearer("valid");
        assert_eq!(fixture.count_admitted(&verified).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn lookup_returns_the_buckets_that_a_request_charged() {
    let text = format_rule("identity + route | bearer | address", "");
    let fixture = Fixture::new(&text);
    let rules = parse_rules(&text, &[]).unwrap();
    let cases: [(_, &[_], _); 3] = [
        (
            get("/b").with_identity("7"),
            &[("identity", "7"), ("route", "/b")],
            3,
        ),
        (
            get("/a").with_peer("2001:db8::1"),
            &[("address", "2001:db8::2")],
            3,
        ),
        (
            get("/a").with_bearer("t"),
            &[("bearer", "t"), ("address", "192.0.2.1")],
            6,
        ),
    ];
    for (request, key_values, expected_freed) in cases {
        assert_eq!(fixture.count_admitted(&request).await, 3);
        let buckets = rules.lookup_buckets("r", key_values).unwrap();
        let buckets: Vec<_> = buckets.into_iter().map(|(_, bucket)| bucket).collect();
        assert_eq!(
            fixture.fleet.client().reset(buckets).await,
            Ok(expected_freed)
        );
        assert_eq!(fixture.count_admitted(&request).await, 3);
    }

    for (rule, key_value, cause) in [
        ("x", ("identity", "7"), "available rules: r"),
        ("r", ("identity", "7"), "each part of one alternative"),
        ("r", ("header:a", "7"), "does not use header:a"),
        ("r", ("address", "7"), "not an IP address"),
    ] {
        let error = rules
            .lookup_buckets(rule, &[key_value])
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn non_canonical_path_is_charged_to_the_canonical_bucket() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'user', paths = ['/sms/{user}', '/otp/{user}/**'], key = 'path:user', limit = '3/h', address_limit = 'none' },
            { name = 'route', paths = ['/ra', '/rb', '/rc'], key = 'address + route', limit = '3/h' },
        ]",
    );
    // All normalizations of this path give the same key, so it is charged once.
    assert_eq!(fixture.count_admitted(&get("/otp/bob/a;1")).await, 3);
    assert_eq!(fixture.count_admitted(&get("/rc")).await, 3);
    for path in [
        "/otp/bob;1",
        "/otp/bob%3B2",
        "/sms/bob;%2F3",
        "/sms/../otp/bob",
        "/otp/bob/../eve",
        "/x/../otp/bob//../eve",
        "/ra/../rc",
        "/rb/../rc",
        "/ra/../rc//..",
    ] {
        assert_eq!(fixture.count_admitted(&get(path)).await, 0, "{path}");
    }
    assert_eq!(fixture.count_admitted(&get("/ra")).await, 3);
    assert_eq!(fixture.count_admitted(&get("/otp/eve;1")).await, 3);

    // The response lists each limit once, with its most restrictive bucket.
    for path in ["/otp/eve;1", "/otp/eve;2"] {
        let refusal = fixture.send_request(&get(path)).await;
        assert_eq!(
            get_header(&refusal, "ratelimit-policy"),
            r#""user";q=3;w=3600"#
        );
        assert!(get_header(&refusal, "ratelimit").starts_with(r#""user";r=0;"#));
        assert!(refusal.body().contains(r#"["user"]"#), "{refusal:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn repeated_key_header_gets_400() {
    for (key, name) in [("bearer", "authorization"), ("header:X-Key", "x-key")] {
        let fixture = Fixture::new(&format_rule(&format!("identity | {key} | address"), ""));
        let single = get("/a").with_header(name, "Bearer 1");
        assert_eq!(fixture.count_admitted(&single).await, 3);
        let repeated = single.with_peer("192.0.2.2").with_header(name, "Bearer 1");
        let refusal = fixture.send_request(&repeated).await;
        assert_eq!(refusal.status(), 400);
        assert!(refusal.body().contains("is repeated"), "{refusal:?}");
        assert_eq!(fixture.get_status(&repeated.with_identity("7")).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn list_header_lines_are_joined_into_one_value() {
    for (name, joined) in [("cookie", "a=1; b=2"), ("forwarded", "a=1, b=2")] {
        let fixture = Fixture::new(&format_rule(
            &format!("header:{name}"),
            "address_limit = 'none'",
        ));
        let with_first_line = || get("/a").with_header(name, "a=1");
        let two_lines = with_first_line().with_header(name, "b=2");
        let one_line = get("/a").with_header(name, joined);
        let other_value = with_first_line().with_header(name, "b=3");

        assert_eq!(fixture.count_admitted(&two_lines).await, 3);
        assert_eq!(fixture.get_status(&one_line).await, 429);
        assert_eq!(fixture.count_admitted(&other_value).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn repeated_header_is_an_error_only_in_the_selected_alternative() {
    for key in [
        "header:x + identity | address",
        "identity + header:x | address",
    ] {
        let fixture = Fixture::new(&format_rule(key, ""));
        let repeated = get("/a").with_header("x", "1").with_header("x", "2");
        assert_eq!(fixture.count_admitted(&repeated).await, 3, "{key}");
        assert_eq!(fixture.get_status(&get("/a")).await, 429, "{key}");
        assert_eq!(
            fixture.get_status(&repeated.with_identity("7")).await,
            400,
            "{key}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn path_with_more_than_three_keys_for_a_rule_gets_400() {
    let fixture = Fixture::new(
        "rule = [{ name = 'user', paths = ['/{user}/**'], key = 'path:user', limit = '1/h', address_limit = 'none' }]",
    );
    assert_eq!(fixture.get_status(&get("/a%3Bb;c/../d")).await, 400);
    assert_eq!(fixture.get_status(&get("/a%3Bb;c")).await, 200);
    for (path, status) in [("/a", 429), ("/a%3Bb", 429), ("/d", 200)] {
        assert_eq!(fixture.get_status(&get(path)).await, status, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn missing_peer_address_is_an_error_only_if_the_key_needs_it() {
    let fixture = Fixture::new(&format_rule("identity | bearer", ""));
    for (request, status) in [
        (get("/a"), 500),
        (get("/a").with_bearer("1"), 500),
        (get("/a").with_verified_bearer("1"), 200),
        (get("/a").with_identity("1"), 200),
        (get("/other"), 200),
    ] {
        assert_eq!(fixture.get_status(&request.without_peer()).await, status);
    }
    assert_eq!(fixture.read_log().matches("with_connect_info").count(), 1);
}
