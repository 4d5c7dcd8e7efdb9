//! Custom refusal bodies, and gRPC refusals.

use http::HeaderValue;

use crate::fixture::{Fixture, TestRequest, get, get_header};

#[tokio::test(start_paused = true)]
async fn headers_and_body_are_configurable() {
    let mut fixture = Fixture::new(
        "x_ratelimit_headers = true
        headers_on_grants = false
        rule = [{ name = 'burst', limit = '1/10s' }, { name = 'daily', limit = '1000/d' }]",
    );
    fixture.layer = fixture.layer.clone().refusal_body(|refusal| {
        let content_type = HeaderValue::from_static("text/plain");
        (content_type, refusal.violated.concat().into())
    });
    assert!(fixture.send_request(&get("/")).await.headers().is_empty());

    let refused = fixture.send_request(&get("/")).await;
    let names = ["limit", "remaining", "reset"];
    let values = names.map(|name| get_header(&refused, &format!("x-ratelimit-{name}")));
    assert_eq!(values, ["1", "0", "10"]);
    assert_eq!(get_header(&refused, "content-type"), "text/plain");
    assert_eq!(refused.body(), "burst");
}

#[tokio::test(start_paused = true)]
async fn grpc_refusal_by_a_zero_limit_disables_retries() {
    let fixture = Fixture::new("rule = [{ name = 'closed', limit = '0/h' }]");
    let request =
        TestRequest::new("POST", "/a.B/C").with_header("content-type", "application/grpc+proto");
    let refused = fixture.send_request(&request).await;
    assert_eq!(get_header(&refused, "grpc-status"), "8");
    assert_eq!(get_header(&refused, "grpc-retry-pushback-ms"), "-1");
}
