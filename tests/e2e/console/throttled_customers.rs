//! Three of thousands of customers of the `saas` example are throttled. An operator who does not
//! know which finds and frees them, first from the terminal and then from the page.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::thread;

use r_harness::{Fleet, wait_for};
use serde_json::Value;

use super::browser::{Browser, ENTER, ESCAPE};
use super::fixture::Console;
use crate::ctl::runner::{EXIT_SUCCESS, RunCommand, create_call_command};
use crate::support::fleet::start_peer_fleet;
use crate::web::fixture::HttpServer;
use crate::web::http_client::HttpRequest;

const FIRST_CUSTOMER: usize = 1000;
const CUSTOMER_COUNT: usize = 2000;
const NOISY_CUSTOMERS: [usize; 3] = [1042, 1777, 2913];
/// The free plan's limit under the rule `api`.
const API_LIMIT: usize = 60;
const SENDER_COUNT: usize = 8;

struct Deployment {
    replicas: [HttpServer; 2],
    fleet: Fleet,
    rules_path: PathBuf,
}

impl Deployment {
    fn start() -> Self {
        let fleet = start_peer_fleet();
        let rules_path = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
            .join("../../crates/r-tower/examples/saas.toml");
        let replicas = [(); 2].map(|()| HttpServer::start_saas(&fleet, &rules_path));
        Self {
            replicas,
            fleet,
            rules_path,
        }
    }

    /// Sends one request from every customer.
    fn send_background_traffic(&self) {
        let addresses = self.replicas.each_ref().map(|replica| replica.address);
        thread::scope(|scope| {
            for sender_index in 0..SENDER_COUNT {
                scope.spawn(move || {
                    for index in (sender_index..CUSTOMER_COUNT).step_by(SENDER_COUNT) {
                        let request = create_request("GET /api/items", FIRST_CUSTOMER + index);
                        assert_eq!(request.send_to(addresses[index % 2]).status, 200);
                    }
                });
            }
        });
    }

    /// Exhausts the limit of each noisy customer, alternating between the replicas.
    fn throttle_noisy_customers(&self) {
        for (rank, customer) in NOISY_CUSTOMERS.into_iter().enumerate() {
            let request = create_request("GET /api/items", customer);
            for index in 0..API_LIMIT + 10 * rank {
                request.send_to(self.replicas[index % 2].address);
            }
            assert_eq!(self.get_statuses(customer), [429, 429]);
        }
    }

    /// Returns the status of a request from `customer` to each replica.
    fn get_statuses(&self, customer: usize) -> [u16; 2] {
        let request = create_request("GET /api/items", customer);
        self.replicas
            .each_ref()
            .map(|replica| request.send_to(replica.address).status)
    }

    /// Runs `r-ctl explain` with the whitespace-separated `args`.
    fn explain_caller(&self, args: &str) -> Value {
        let mut command = create_call_command(&self.fleet, "explain --json");
        command.arg(&self.rules_path).args(args.split(' '));
        command.run().expect_json(EXIT_SUCCESS)
    }
}

fn create_request(method_and_target: &str, customer: usize) -> HttpRequest {
    HttpRequest::new(method_and_target).bearer(&format!("token-{customer}"))
}

fn format_identity(customer: usize) -> String {
    format!("identity={customer}")
}

fn format_row_name(customer: usize) -> String {
    format!("api identity={customer} plan=free")
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn throttled_customers_are_found_and_freed_from_the_terminal_and_from_the_page() {
    let deployment = Deployment::start();
    let console = Console::start(&deployment.fleet, Some(&deployment.rules_path));
    deployment.send_background_traffic();

    deployment.throttle_noisy_customers();
    free_from_terminal(&deployment);

    for customer in NOISY_CUSTOMERS {
        let request = create_request("POST /api/reports", customer);
        assert_eq!(request.send_to(deployment.replicas[0].address).status, 200);
    }
    deployment.throttle_noisy_customers();
    free_from_page(&deployment, &console);
}

fn free_from_terminal(deployment: &Deployment) {
    let names: BTreeSet<String> = wait_for("the name of every refused row", || {
        let output = create_call_command(&deployment.fleet, "top --json").run();
        let top = output.expect_json(EXIT_SUCCESS);
        let rows = top["refused"].as_array().unwrap().iter();
        rows.map(|row| Some(row["name"].as_str()?.to_owned()))
            .collect()
    });
    assert_eq!(names, NOISY_CUSTOMERS.map(format_row_name).into());

    for name in names {
        let explanation = deployment.explain_caller(&name);
        assert_eq!(explanation["verdict"], "throttled");
        assert_eq!(explanation["throttled_by"][0]["rule"], "api");

        let explanation = deployment.explain_caller(&format!("{name} --reset"));
        assert_eq!(explanation["freed_tokens"], API_LIMIT);
    }
    for customer in NOISY_CUSTOMERS {
        assert_eq!(deployment.get_statuses(customer), [200, 200]);
    }
}

fn free_from_page(deployment: &Deployment, console: &Console) {
    let [first, second, third] = NOISY_CUSTOMERS;
    let browser = Browser::start();
    browser.open_url(&console.format_url());
    for customer in NOISY_CUSTOMERS {
        browser.wait_for_text("#refused button", &format_identity(customer));
    }
    assert_eq!(
        browser.evaluate("document.querySelectorAll('#refused button').length"),
        3
    );

    let reset_customer = |customer, button_selector| {
        browser.wait_for_text("#caller-title", &format_identity(customer));
        browser.wait_for_text("#caller-message", "By api");
        browser.click(button_selector, "Reset");
        browser.wait_for_text("#confirm-dialog", &format_identity(customer));
        assert_eq!(deployment.get_statuses(customer), [429, 429]);

        browser.click("#confirm-reset", "Reset");
        browser.wait_for_text("#caller-message", "Not throttled");
        assert_eq!(deployment.get_statuses(customer), [200, 200]);
        browser.press_keys(ESCAPE);
    };
    browser.click("#refused button", &format_identity(first));
    reset_customer(first, "[aria-label='Reset api']");
    browser.click("#refused button", &format_identity(second));
    reset_customer(second, "[aria-label='Reset this bucket']");
    browser.press_keys(&format!("/{third}{ENTER}"));
    reset_customer(third, "#reset-all");

    // Only the reset of all limits has also emptied the monthly quota.
    let used_reports = NOISY_CUSTOMERS.map(|customer| {
        let explanation =
            deployment.explain_caller(&format!("monthly-reports identity={customer}"));
        explanation["rules"][0]["tiers"][0]["limits"][0]["usage"]["used"].clone()
    });
    assert_eq!(used_reports, [1, 1, 0]);
    browser.assert_log_is_empty();
}
