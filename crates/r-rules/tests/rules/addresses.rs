//! How the client address is determined, and which addresses share a bucket.

use crate::fixture::{Fixture, get};

#[tokio::test(start_paused = true)]
async fn addresses_in_one_ipv6_prefix_share_a_bucket() {
    let prefix_56 = Fixture::with_one_token_per_client("");
    let prefix_64 = Fixture::with_one_token_per_client("ipv6_prefix = 64");
    let request = get("/").with_peer("2001:db8:0:100::1");
    assert!(
        prefix_56
            .is_charged_to(&request, "2001:db8:0:1ff:ffff::2")
            .await
    );
    assert!(!prefix_56.is_charged_to(&request, "2001:db8:0:200::1").await);
    assert!(
        prefix_64
            .is_charged_to(&request, "2001:db8:0:100:ffff::2")
            .await
    );
    assert!(!prefix_64.is_charged_to(&request, "2001:db8:0:101::1").await);
}

#[tokio::test(start_paused = true)]
async fn ipv4_mapped_and_nat64_addresses_count_as_ipv4() {
    let fixture = Fixture::with_one_token_per_client("");
    for prefix in ["::ffff:", "64:ff9b::"] {
        let request = get("/").with_peer(&format!("{prefix}192.0.2.1"));
        assert!(fixture.is_charged_to(&request, "192.0.2.1").await);
        assert!(
            !fixture
                .is_charged_to(&request, &format!("{prefix}192.0.2.2"))
                .await
        );
    }
}

#[tokio::test(start_paused = true)]
async fn client_is_the_nearest_untrusted_address() {
    const XFF: &str = "X-Forwarded-For";
    let cases: [(_, _, &[&str], _); 13] = [
        (XFF, "192.0.2.1", &["192.0.2.9"], "192.0.2.1"),
        (XFF, "10.0.0.1", &["192.0.2.9, 192.0.2.1"], "192.0.2.1"),
        (XFF, "10.0.0.1", &["192.0.2.9", "192.0.2.1"], "192.0.2.1"),
        (XFF, "fd00::1", &["192.0.2.1:80, 10.0.0.2"], "192.0.2.1"),
        (XFF, "::ffff:10.0.0.1", &["192.0.2.1"], "192.0.2.1"),
        (XFF, "10.0.0.1", &["192.0.2.9, unknown"], "10.0.0.1"),
        (XFF, "10.0.0.1", &[], "10.0.0.1"),
        (XFF, "10.0.0.1", &["fe80::1%eth0"], "fe80::1"),
        (
            "Forwarded",
            "10.0.0.1",
            &[r#"for="192.0.2.1:_a""#],
            "192.0.2.1",
        ),
        (
            "Forwarded",
            "10.0.0.1",
            &[r#"for="[2001:db8::1]:_a""#],
            "2001:db8::1",
        ),
        ("CF-Connecting-IP", "10.0.0.1", &["192.0.2.1"], "192.0.2.1"),
        (
            "Forwarded",
            "10.0.0.1",
            &[r#"for=192.0.2.9, proto=https;For="[2001:db8::1]:80";host="a,for=192.0.2.9""#],
            "2001:db8::1",
        ),
        (
            "Forwarded",
            "10.0.0.1",
            &[r#"for=192.0.2.9;a=", for=192.0.2.1"#],
            "192.0.2.1",
        ),
    ];
    for (header, peer, lines, expected_client) in cases {
        let mut request = get("/").with_peer(peer);
        for line in lines {
            request = request.with_header(header, line);
        }
        let fixture = Fixture::behind_proxies(header);
        assert!(
            fixture.is_charged_to(&request, expected_client).await,
            "{lines:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn unconfigured_forwarding_header_is_ignored() {
    let request = get("/").with_peer("10.0.0.1");
    let request = request.with_header("X-Forwarded-For", "192.0.2.9");
    assert!(
        Fixture::with_one_token_per_client("")
            .is_charged_to(&request, "10.0.0.1")
            .await
    );
    assert!(
        Fixture::behind_proxies("Forwarded")
            .is_charged_to(&request, "10.0.0.1")
            .await
    );
}
