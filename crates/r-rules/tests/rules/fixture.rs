//! A limiter with a test fleet and a captured log, and a builder for requests to it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, Response, StatusCode};
use parking_lot::Mutex;
use r_client::testing::TestFleet;
use r_rules::{CustomLimits, Limiter, RequestInfo, Rules, RulesError};
use tracing::subscriber::DefaultGuard;

/// A realistic rules file.
pub const PRODUCT_RULES: &str = include_str!("../../../r-tower/examples/product.toml");

/// The number of requests that [`Fixture::count_admitted`] sends.
pub const BURST_SIZE: usize = 20;

pub struct Fixture {
    pub fleet: TestFleet,
    pub limiter: Limiter,
    log_buffer: LogBuffer,
    _subscriber_guard: DefaultGuard,
}

#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

/// A request, and the status with which the service responds if it is admitted.
#[derive(Clone)]
pub struct TestRequest {
    method: Method,
    target: String,
    headers: HeaderMap,
    peer: Option<IpAddr>,
    identity: Option<String>,
    verified_token: Option<String>,
    plan: Option<String>,
    custom_limits: Option<CustomLimits>,
    response_status: StatusCode,
}

/// Parses `text` as a file named `rules`, after a first line that sets the namespace `shop`.
pub fn parse_rules(text: &str, variables: &[(&str, &str)]) -> Result<Rules, RulesError> {
    let variables = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    Rules::parse(&format!("namespace = 'shop'\n{text}"), "rules", variables)
}

/// Creates a `GET` request.
pub fn get(target: &str) -> TestRequest {
    TestRequest::new("GET", target)
}

/// Returns the value of a response header, or an empty string if it is absent.
pub fn get_header<'a>(response: &'a Response<String>, name: &str) -> &'a str {
    let value = response.headers().get(name);
    value.map_or("", |value| value.to_str().unwrap())
}

impl Fixture {
    pub fn new(rules_text: &str) -> Self {
        Self::from_rules(parse_rules(rules_text, &[]).unwrap())
    }

    /// Creates a fixture that allows one request an hour for each client address. `settings` are
    /// additional top-level settings.
    pub fn with_one_token_per_client(settings: &str) -> Self {
        Self::new(&format!(
            "{settings}\nrule = [{{ name = 'once', limit = '1/h' }}]"
        ))
    }

    /// Like [`Self::with_one_token_per_client`], behind trusted proxies that write `header`.
    pub fn behind_proxies(header: &str) -> Self {
        Self::with_one_token_per_client(&format!(
            "proxies = {{ trusted = ['10.0.0.0/8', 'fd00::1'], header = '{header}' }}"
        ))
    }

    pub fn from_rules(rules: Rules) -> Self {
        let log_buffer = LogBuffer::default();
        let writer = log_buffer.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(move || writer.clone())
            .with_ansi(false)
            .finish();
        let subscriber_guard = tracing::subscriber::set_default(subscriber);

        let fleet = TestFleet::new();
        Self {
            limiter: Limiter::new(fleet.client(), rules).unwrap(),
            fleet,
            log_buffer,
            _subscriber_guard: subscriber_guard,
        }
    }

    /// Replaces the limiter, and keeps the fleet's state.
    pub fn replace_rules(&mut self, rules: Rules) {
        self.limiter = Limiter::new(self.fleet.client(), rules).unwrap();
    }

    /// Passes `request` through the limiter as a front end does, and returns the response.
    pub async fn send_request(&self, request: &TestRequest) -> Response<String> {
        let mut admission = match self.limiter.admit(&request.as_info()).await {
            Ok(admission) => admission,
            Err(refusal) => {
                let body = refusal.to_problem_details();
                let response = refusal.into_response(body);
                return response.map(|body| String::from_utf8(body.into()).unwrap());
            }
        };

        let status = request.response_status;
        if let Some(work) = admission.take_deferred_work() {
            self.limiter.finish_deferred_work(work, status).await;
        }
        let mut response = Response::default();
        *response.status_mut() = status;
        self.limiter
            .add_response_headers(&admission, response.headers_mut());
        response
    }

    /// Sends `request`, and returns the response status.
    pub async fn get_status(&self, request: &TestRequest) -> u16 {
        self.send_request(request).await.status().as_u16()
    }

    /// Sends `request` `BURST_SIZE` times, and returns how many times it was admitted.
    pub async fn count_admitted(&self, request: &TestRequest) -> usize {
        let mut admitted_count = 0;
        for _ in 0..BURST_SIZE {
            if request.response_status == self.get_status(request).await {
                admitted_count += 1;
            }
        }
        admitted_count
    }

    /// Sends `request`, and returns the names in its response's `RateLimit-Policy`.
    pub async fn get_policy_names(&self, request: &TestRequest) -> Vec<String> {
        let response = self.send_request(request).await;
        let parts = get_header(&response, "ratelimit-policy").split('"');
        parts.skip(1).step_by(2).map(String::from).collect()
    }

    /// Whether `request` uses the only token of `client_address`. The fixture must come from
    /// [`Self::with_one_token_per_client`].
    pub async fn is_charged_to(&self, request: &TestRequest, client_address: &str) -> bool {
        // Expires the tokens of earlier requests.
        self.fleet.advance(Duration::from_hours(2));
        let direct_request = get("/").with_peer(client_address);
        self.get_status(request).await == 200 && self.get_status(&direct_request).await == 429
    }

    pub fn read_log(&self) -> String {
        String::from_utf8(self.log_buffer.0.lock().clone()).unwrap()
    }
}

impl TestRequest {
    /// Creates an anonymous request from 192.0.2.1.
    pub fn new(method: &str, target: &str) -> Self {
        Self {
            method: method.parse().unwrap(),
            target: target.into(),
            headers: HeaderMap::new(),
            peer: Some([192, 0, 2, 1].into()),
            identity: None,
            verified_token: None,
            plan: None,
            custom_limits: None,
            response_status: StatusCode::OK,
        }
    }

    pub fn with_peer(mut self, address: &str) -> Self {
        self.peer = Some(address.parse().unwrap());
        self
    }

    pub fn without_peer(mut self) -> Self {
        self.peer = None;
        self
    }

    /// Appends a header line.
    pub fn with_header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let name: HeaderName = name.parse().unwrap();
        self.headers
            .append(name, value.as_ref().try_into().unwrap());
        self
    }

    pub fn with_bearer(self, token: &str) -> Self {
        self.with_header("authorization", format!("Bearer {token}"))
    }

    pub fn with_verified_bearer(mut self, token: &str) -> Self {
        self.verified_token = Some(token.into());
        self.with_bearer(token)
    }

    pub fn with_identity(mut self, identity: &str) -> Self {
        self.identity = Some(identity.into());
        self
    }

    pub fn with_plan(mut self, plan: &str) -> Self {
        self.plan = Some(plan.into());
        self
    }

    pub fn with_custom_limit(mut self, rule_name: &str, limit: &str) -> Self {
        self.custom_limits = Some(CustomLimits::new().with(rule_name, limit.parse().unwrap()));
        self
    }

    pub fn with_response_status(mut self, status: u16) -> Self {
        self.response_status = status.try_into().unwrap();
        self
    }

    fn as_info(&self) -> RequestInfo<'_> {
        RequestInfo {
            method: &self.method,
            target: self.target.as_bytes(),
            authority: None,
            headers: &self.headers,
            peer: self.peer,
            is_unix_socket: false,
            identity: self.identity.as_deref(),
            verified_token: self.verified_token.as_deref(),
            plan: self.plan.as_deref(),
            custom_limits: self.custom_limits.as_ref(),
        }
    }
}

impl io::Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
