//! The request extensions that the layer reads.

use r_tower::{Identity, VerifiedToken};

use crate::fixture::{Fixture, get};

#[tokio::test(start_paused = true)]
async fn identity_extension_selects_the_bucket() {
    let fixture = Fixture::new("rule = [{ name = 'user', limit = '3/h', key = 'identity' }]");
    for (user, peer, expected_count) in [
        ("a", "192.0.2.1", 3),
        ("a", "192.0.2.2", 0),
        ("b", "192.0.2.1", 3),
    ] {
        let request = get("/")
            .with_peer(peer)
            .with_extension(Identity(user.into()));
        assert_eq!(
            fixture.count_admitted(&request).await,
            expected_count,
            "{user} {peer}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn verified_token_extension_bypasses_the_address_limit() {
    let fixture = Fixture::new("rule = [{ name = 'api', limit = '3/h', key = 'bearer' }]");
    assert_eq!(fixture.count_admitted(&get("/")).await, 3);

    let unverified = get("/").with_header("authorization", "Bearer abc");
    assert_eq!(fixture.count_admitted(&unverified).await, 0);
    let verified = unverified.with_extension(VerifiedToken("abc".into()));
    assert_eq!(fixture.count_admitted(&verified).await, 3);
}

#[tokio::test(start_paused = true)]
async fn missing_peer_address_extension_gets_500() {
    let fixture = Fixture::new("rule = [{ name = 'all', limit = '3/h' }]");
    assert_eq!(fixture.get_status(&get("/").without_peer()).await, 500);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn nested_axum_router_is_matched_by_the_full_path() {
    use axum::{Router, body::Body, routing};
    use tower::ServiceExt;

    let fixture = Fixture::new(
        "rule = [{ name = 'closed', paths = ['/api/a'], key = 'constant', limit = '0/h' }]",
    );
    let nested_router = Router::new().route("/a", routing::get(async || ()));
    let app = Router::new().nest("/api", nested_router.layer(fixture.layer.clone()));
    let request = http::Request::get("/api/a").body(Body::empty()).unwrap();
    assert_eq!(app.oneshot(request).await.unwrap().status(), 429);
}
