//! Two replicas of the `saas` example, which share every kind of limit through three real nodes.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use jiff::{Timestamp, ToSpan};
use r_harness::{Fleet, WAIT_TIMEOUT, generate_key, http_get, wait_until};
use tempfile::TempDir;

use super::fixture::HttpServer;
use super::http_client::{HttpRequest, HttpResponse};
use crate::support::fleet::{create_client_command, format_policy_unit, set_fleet_env};
use crate::support::repository::read_repository_file;

/// More than the largest request limit in `saas.toml`.
const MAX_REQUESTS: usize = 320;

struct Deployment {
    replicas: [HttpServer; 2],
    fleet: Fleet,
    rules_path: PathBuf,
    _directory: TempDir,
}

impl Deployment {
    fn start() -> Self {
        let fleet = Fleet::start(&generate_key());
        let directory = TempDir::new().unwrap();
        let rules_path = directory.path().join("saas.toml");
        fs::write(
            &rules_path,
            read_repository_file("crates/r-tower/examples/saas.toml"),
        )
        .unwrap();
        let replicas = [(); 2].map(|()| HttpServer::start_saas(&fleet, &rules_path));
        Self {
            replicas,
            fleet,
            rules_path,
            _directory: directory,
        }
    }

    fn send_request(&self, replica_index: usize, request: &HttpRequest) -> HttpResponse {
        request.send_to(self.replicas[replica_index % 2].address)
    }

    /// Sends `request` to the replicas in turn, and returns the number of responses before a 429.
    fn count_admitted(&self, request: &HttpRequest) -> usize {
        (0..MAX_REQUESTS)
            .map(|index| self.send_request(index, request).status)
            .take_while(|&status| status != 429)
            .inspect(|status| assert!(matches!(status, 200 | 401), "{status}"))
            .count()
    }

    fn get_retry_after(&self, request: &HttpRequest) -> i64 {
        let refusal = self.send_request(1, request);
        assert_eq!(refusal.status, 429);
        refusal.get_header("retry-after").parse().unwrap()
    }

    /// Edits the rules file, and waits until both replicas have reloaded or rejected it.
    fn edit_rules(&mut self, old_text: &str, new_text: &str, expected_log: &str) {
        let text = fs::read_to_string(&self.rules_path).unwrap();
        fs::write(&self.rules_path, text.replace(old_text, new_text)).unwrap();
        for replica in &mut self.replicas {
            replica.process.wait_for_log(expected_log);
        }
    }

    /// Starts an export that lasts for hours. Returns its connection if the status is 200.
    fn start_export(&self, replica_index: usize, token: &str) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(self.replicas[replica_index % 2].address).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let head = format!(
            "GET /api/exports/999999 HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        let mut status_line = [0; 12];
        stream.read_exact(&mut status_line).unwrap();
        status_line.ends_with(b"200").then_some(stream)
    }

    /// Runs `r-ctl rule {subcommand}` on the rules file, and returns stdout followed by stderr.
    fn run_rule_command(&self, subcommand: &str, args: &str) -> String {
        let output = create_client_command(&self.fleet, "r-ctl")
            .args(["rule", subcommand])
            .arg(&self.rules_path)
            .args(["--unit", &format_policy_unit()])
            .args(args.split(' '))
            .output()
            .unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    #[track_caller]
    fn assert_peek_starts_with(&self, args: &str, expected: &str) {
        let output = self.run_rule_command("peek", args);
        assert!(output.starts_with(expected), "{output}");
    }
}

#[test]
fn replicas_share_plans_overrides_and_exemptions() {
    let mut deployment = Deployment::start();
    let list_items = |token| HttpRequest::new("GET /api/items").bearer(token);
    for (token, expected_count) in [
        ("token-1", 60),
        ("token-2", 300),
        ("token-3", MAX_REQUESTS),
        ("token-4", 90),
    ] {
        assert_eq!(
            deployment.count_admitted(&list_items(token)),
            expected_count,
            "{token}"
        );
    }
    let office_request = list_items("token-1").header("X-Forwarded-For", "198.51.100.7");
    assert_eq!(deployment.count_admitted(&office_request), MAX_REQUESTS);
    deployment.assert_peek_starts_with("api identity=2 plan=pro", "api: 0 of 300 left");
    deployment.assert_peek_starts_with("api identity=3 plan=enterprise", "api: unlimited");

    deployment.edit_rules("overrides = {}", "overrides = { 1 = '75/h' }", "reloaded");
    deployment.edit_rules("75/h", "many", "cannot reload");
    assert_eq!(deployment.count_admitted(&list_items("token-1")), 15);

    let (_, metrics) = http_get(deployment.replicas[0].address, "/metrics");
    for expected in [
        "rules_last_reload_ok 0",
        r#"rule_requests_total{rule="api",outcome="exempt"} 160"#,
    ] {
        assert!(metrics.lines().any(|line| line == expected), "{metrics}");
    }
}

#[test]
fn replicas_share_the_monthly_quota_and_the_lockout() {
    let deployment = Deployment::start();
    let report_request = HttpRequest::new("POST /api/reports").bearer("token-3");
    assert_eq!(deployment.count_admitted(&report_request), 20);
    let now = Timestamp::now().in_tz("Europe/Paris").unwrap();
    let next_month = now.first_of_month().unwrap().start_of_day().unwrap() + 1.month();
    let expected_secs = now.duration_until(&next_month).as_secs();
    assert!(
        deployment
            .get_retry_after(&report_request)
            .abs_diff(expected_secs)
            < 60
    );
    deployment.assert_peek_starts_with(
        "monthly-reports identity=3",
        "monthly-reports: 0 of 20 left",
    );

    let valid_login = HttpRequest::new("POST /login/pro@example.com").body("token-2");
    let failed_login = HttpRequest::new("POST /login/PRO@example.com")
        .body("guess")
        .source_host(2);
    assert_eq!(deployment.send_request(0, &valid_login).status, 200);
    assert_eq!(deployment.count_admitted(&failed_login), 5);
    assert!((1700..=1830).contains(&deployment.get_retry_after(&valid_login)));

    let account = "failed-logins path:email=Pro@example.com";
    let output = deployment.run_rule_command("peek", account);
    assert!(output.contains("locked out for "), "{output}");
    deployment.run_rule_command("reset", account);
    assert_eq!(deployment.send_request(0, &valid_login).status, 200);
}

#[test]
fn replicas_share_export_slots_and_real_token_usage() {
    let deployment = Deployment::start();
    let mut exports: Vec<_> = (0..3)
        .map(|index| deployment.start_export(index, "token-3").unwrap())
        .collect();
    for replica_index in 0..2 {
        assert!(deployment.start_export(replica_index, "token-3").is_none());
    }
    assert!(deployment.start_export(0, "token-2").is_some());
    deployment.assert_peek_starts_with("exports identity=3", "exports: 0 of 3 slots free");

    // A disconnect frees one slot, and so does the end of each short export.
    exports.pop();
    let short_export = HttpRequest::new("GET /api/exports/2").bearer("token-3");
    wait_until("a slot to be released", || {
        deployment.send_request(1, &short_export).status == 200
    });
    for index in 0..4 {
        assert_eq!(
            deployment.send_request(index, &short_export).body,
            "row 0\nrow 1\n"
        );
    }

    // The budget is 10,000 tokens, the estimate is 1,000, and each word costs 100.
    for (index, (word_count, expected_remaining)) in
        [(2, 9800), (60, 3800), (50, 0)].into_iter().enumerate()
    {
        let request = HttpRequest::new("POST /api/completions")
            .bearer("token-3")
            .body("word ".repeat(word_count));
        assert_eq!(deployment.send_request(index, &request).status, 200);
        let expected = format!("model-tokens: {expected_remaining} of 10000 left");
        deployment.assert_peek_starts_with("model-tokens identity=3", &expected);
    }
    let request = HttpRequest::new("POST /api/completions").bearer("token-3");
    assert_eq!(deployment.count_admitted(&request), 0);
}

#[test]
fn explain_finds_and_frees_a_throttled_customer() {
    let deployment = Deployment::start();
    let run_explain = |args: &str| {
        let output = create_client_command(&deployment.fleet, "r-ctl")
            .arg("explain")
            .arg(&deployment.rules_path)
            .args(["--unit", &format_policy_unit()])
            .args(args.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let _export = deployment.start_export(0, "token-1").unwrap();
    let request = HttpRequest::new("GET /api/items").bearer("token-1");
    assert_eq!(deployment.count_admitted(&request), 59);

    let text = run_explain("identity=1");
    assert!(
        text.starts_with(
            "Throttled by api if the caller has plan \"free\" or no listed plan: retry in "
        ),
        "{text}"
    );
    for expected_text in [
        "api (60 per 1h): 60 used, 0 left; next request in ",
        "api (300 per 1h): 60 used, 240 left",
        "monthly-reports (20 per calendar month in Europe/Paris): 0 used, 20 left",
        "exports (3 at once): 1 held by running requests, 2 free",
        "add path:email=VALUE",
    ] {
        assert!(text.contains(expected_text), "{text}");
    }

    let command_line = text
        .lines()
        .find_map(|line| line.strip_prefix("To free the caller: "));
    let mut shell = Command::new("sh");
    set_fleet_env(&mut shell, &deployment.fleet);
    let output = shell.args(["-c", command_line.unwrap()]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.starts_with("tokens freed: 60\nNot throttled"),
        "{text}"
    );
    assert!(text.contains("1 held by running requests"), "{text}");
    assert_eq!(deployment.count_admitted(&request), 60);
}
