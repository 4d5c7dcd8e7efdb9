//! The layer around a mock service, and a builder for requests to it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use http_body_util::BodyExt;
use r_client::testing::TestFleet;
use r_tower::{RateLimitLayer, Rules};
use tower::{Layer, ServiceExt, service_fn};

/// The number of requests that [`Fixture::count_admitted`] sends.
pub const BURST_SIZE: usize = 20;

pub struct Fixture {
    pub layer: RateLimitLayer,
    _fleet: TestFleet,
}

/// A request, and the mock service's behaviour if it is admitted.
#[derive(Clone)]
pub struct TestRequest {
    http: Request<()>,
    response_status: u16,
    latency: Duration,
}

/// Creates a `GET` request.
pub fn get(target: &str) -> TestRequest {
    TestRequest::new("GET", target)
}

/// Returns the value of a response header that must be present.
pub fn get_header<'a>(response: &'a Response<String>, name: &str) -> &'a str {
    response.headers()[name].to_str().unwrap()
}

impl Fixture {
    /// Creates a layer for `rules_text` in the namespace `shop`.
    pub fn new(rules_text: &str) -> Self {
        let text = format!("namespace = 'shop'\n{rules_text}");
        let rules = Rules::parse(&text, "rules", []).unwrap();
        let fleet = TestFleet::new();
        Self {
            layer: RateLimitLayer::new(fleet.client(), rules).unwrap(),
            _fleet: fleet,
        }
    }

    pub async fn send_request(&self, request: &TestRequest) -> Response<String> {
        let TestRequest {
            http,
            response_status,
            latency,
        } = request.clone();
        let mock_service = service_fn(move |_| async move {
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            let response = Response::builder().status(response_status);
            Ok::<_, Infallible>(response.body(String::new()).unwrap())
        });

        let response = self.layer.layer(mock_service).oneshot(http).await.unwrap();
        let (head, body) = response.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Response::from_parts(head, String::from_utf8(body.into()).unwrap())
    }

    /// Sends `request`, and returns the response status.
    pub async fn get_status(&self, request: &TestRequest) -> u16 {
        self.send_request(request).await.status().as_u16()
    }

    /// Sends `request` `BURST_SIZE` times, and returns how many times it reached the service.
    pub async fn count_admitted(&self, request: &TestRequest) -> usize {
        let mut admitted_count = 0;
        for _ in 0..BURST_SIZE {
            if self.get_status(request).await == request.response_status {
                admitted_count += 1;
            }
        }
        admitted_count
    }
}

impl TestRequest {
    /// Creates a request from 192.0.2.1, to which the service responds with 200 at once.
    pub fn new(method: &str, target: &str) -> Self {
        let builder = Request::builder().method(method).uri(target);
        let request = Self {
            http: builder.body(()).unwrap(),
            response_status: 200,
            latency: Duration::ZERO,
        };
        request.with_peer("192.0.2.1")
    }

    pub fn with_extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.http.extensions_mut().insert(value);
        self
    }

    pub fn with_peer(self, address: &str) -> Self {
        self.with_extension(SocketAddr::new(address.parse().unwrap(), 1))
    }

    pub fn without_peer(mut self) -> Self {
        self.http.extensions_mut().remove::<SocketAddr>();
        self
    }

    pub fn with_header(mut self, name: &'static str, value: &'static str) -> Self {
        let value = HeaderValue::from_static(value);
        self.http.headers_mut().append(name, value);
        self
    }

    pub fn with_response_status(mut self, status: u16) -> Self {
        self.response_status = status;
        self
    }

    pub fn with_latency_ms(mut self, latency_ms: u64) -> Self {
        self.latency = Duration::from_millis(latency_ms);
        self
    }
}
