//! The adapter for the official Rust client, which discovers the fleet through SRV records.

use std::time::Duration;

use r_harness::{DOMAIN, Fleet, HOUR, POLICY_UNIT};
use ratelimitly::{Client, Decision, LatencyTracker, RequestBuilder, RequestPolicy, Resource};
use tokio::runtime::Runtime;

use super::adapter::{
    ClientAdapter, GUARD_THRESHOLD, MAX_SAMPLES, MIN_SAMPLES, TRACKER_NAME, create_runtime,
};

pub struct RustAdapter {
    client: Client,
    runtime: Runtime,
}

impl RustAdapter {
    fn check_request(&self, request: RequestBuilder<'_>) -> bool {
        self.runtime.block_on(request.send()).unwrap().decision() == Decision::Granted
    }
}

impl ClientAdapter for RustAdapter {
    fn connect(fleet: &Fleet) -> Self {
        let policy = RequestPolicy::builder().unit(POLICY_UNIT).build().unwrap();
        let builder = Client::builder(fleet.key.reveal().parse().unwrap())
            .service_domain(DOMAIN)
            .unwrap()
            .dns_server(fleet.dns.address())
            .request_policy(policy);

        let runtime = create_runtime();
        let client = runtime.block_on(builder.build()).unwrap();
        Self { client, runtime }
    }

    fn check_bucket(&mut self, name: &str, limit: u32) -> bool {
        let resource = Resource::new(name, HOUR, limit).unwrap();
        let request = self.client.request().metrics_label("rust").unwrap();
        self.check_request(request.consume(&resource, 1).unwrap())
    }

    fn check_guard(&mut self) -> bool {
        self.check_request(
            self.client
                .request()
                .guard(&create_tracker(), GUARD_THRESHOLD)
                .unwrap(),
        )
    }

    fn report_latency(&mut self, latency: Duration) {
        self.runtime
            .block_on(self.client.report_latency(&create_tracker(), latency))
            .unwrap();
    }
}

fn create_tracker() -> LatencyTracker {
    LatencyTracker::builder(TRACKER_NAME)
        .sample_ttl(HOUR)
        .max_samples(MAX_SAMPLES)
        .min_samples(MIN_SAMPLES)
        .build()
        .unwrap()
}
