//! The example services of r-tower, against three real nodes.

use std::io::{self, Write};
use std::{slice, thread};

use r_harness::{Fleet, Node, generate_key, wait_for, wait_until};

use super::fixture::HttpServer;
use super::http_client::HttpRequest;
use crate::support::fleet::{create_client_command, format_policy_unit};
use crate::support::repository::resolve_repository_path;

/// More than the largest limit in `product.toml`.
const MAX_REQUESTS: usize = 2100;

fn start_example(fleet: &Fleet, name: &str) -> HttpServer {
    let mut command = create_client_command(fleet, name);
    HttpServer::start(command.env("UNIT", format_policy_unit()).arg("127.0.0.1:0"))
}

/// Sends `request` to the replicas in round-robin order, and returns the number of successful
/// responses before the first refusal.
fn count_admitted_requests(replicas: &[HttpServer], request: &HttpRequest) -> usize {
    let (admitted_count, refusal) = replicas
        .iter()
        .cycle()
        .take(MAX_REQUESTS)
        .map(|replica| request.send_to(replica.address))
        .enumerate()
        .find(|(_, response)| response.status != 200)
        .expect("no request was refused");

    assert_eq!(refusal.status, 429, "{request:?}");
    assert!(refusal.get_header("retry-after").parse::<u32>().unwrap() > 0);
    admitted_count
}

#[test]
fn two_replicas_share_every_limit() {
    let fleet = Fleet::start(&generate_key());
    let replicas = [(); 2].map(|()| start_example(&fleet, "product"));

    // A row that expects 0 shares its bucket with an earlier row. Every other row has a new one.
    // The columns are the request, its bearer token, the last octet of its source address, the
    // expected number of admitted requests, and the window in seconds.
    let cases = [
        ("GET /api/public/plans", None, 1, 600, 3600),
        ("POST /api/public/signup", None, 1, 60, 3600),
        ("GET /api/projects", None, 1, 120, 3600),
        ("GET /api/projects", Some("invalid"), 1, 0, 3600),
        ("GET /api/projects", Some("session-1"), 1, 2000, 3600),
        ("POST /api/auth/login", None, 1, 50, 900),
        ("GET /api/auth/oauth/callback", None, 1, 20, 300),
        ("GET /api/v1/items", Some("invalid"), 1, 30, 3600),
        ("GET /api/v1/items", Some("invalid-2"), 1, 0, 3600),
        ("GET /api/v1/items", None, 1, 0, 3600),
        ("GET /api/v1/items", None, 2, 30, 3600),
        ("GET /api/v1/items", Some("token-1"), 1, 30, 3600),
        ("POST /mcp", None, 1, 120, 3600),
        ("POST /mcp/invalid", None, 1, 0, 3600),
        ("POST /mcp/token-1", None, 1, 120, 3600),
        ("POST /mcp", Some("token-1"), 1, 0, 3600),
        ("POST /api/uploads", Some("session-1"), 1, 20, 3600),
        ("POST /api/feedback", Some("session-1"), 1, 10, 3600),
        ("POST /api/feedback", Some("session-2"), 1, 10, 3600),
        (
            "POST /api/integrations/mail/connect",
            Some("session-1"),
            1,
            30,
            900,
        ),
        (
            "POST /api/integrations/mail/token",
            Some("session-1"),
            1,
            30,
            900,
        ),
    ];
    for (method_and_target, token, source_host, expected_count, window_seconds) in cases {
        let mut request = HttpRequest::new(method_and_target).source_host(source_host);
        if let Some(token) = token {
            request = request.bearer(token);
        }

        assert_eq!(
            count_admitted_requests(&replicas, &request),
            expected_count,
            "{request:?}"
        );
        let refusal = request.send_to(replicas[0].address);
        let policy = refusal.get_header("ratelimit-policy");
        assert!(
            policy.ends_with(&format!(";w={window_seconds}")),
            "{policy}"
        );
    }

    let exempt_response = HttpRequest::new("POST /api/webhooks/mail").send_to(replicas[0].address);
    assert_eq!(exempt_response.status, 200);
    assert_eq!(exempt_response.get_header("ratelimit"), "");
}

#[test]
fn replicas_limit_locally_during_fleet_outage() {
    let mut fleet = Fleet::start(&generate_key());
    let replicas = [(); 2].map(|()| start_example(&fleet, "product"));
    let request = HttpRequest::new("POST /api/feedback");
    assert_eq!(count_admitted_requests(&replicas, &request), 10);

    // Each replica keeps the fleet's count for the first client, and counts a new one from zero.
    let new_client_request = request.clone().source_host(2);
    fleet.nodes.iter_mut().for_each(|node| node.kill());
    thread::scope(|scope| {
        for replica in &replicas {
            scope.spawn(|| {
                let replica = slice::from_ref(replica);
                assert_eq!(count_admitted_requests(replica, &request), 0);
                assert_eq!(count_admitted_requests(replica, &new_client_request), 10);
            });
        }
    });

    fleet.nodes.iter_mut().for_each(Node::restart);
    wait_until("both replicas to share a count again", || {
        let new_client_ip = format!("2001:db8:{:x}::1", rand::random::<u16>());
        let request = request.clone().header("X-Forwarded-For", &new_client_ip);
        count_admitted_requests(&replicas, &request) == 10
    });
}

/// Runs `r-ctl rule {subcommand}` on the rules of the `product` example, with the line `token-1`
/// on stdin. Returns stdout followed by stderr.
fn run_rule_command(fleet: &Fleet, subcommand: &str, args: &str) -> String {
    let (stdin, mut writer) = io::pipe().unwrap();
    writer.write_all(b"token-1\r\n").unwrap();

    let output = create_client_command(fleet, "r-ctl")
        .args(["rule", subcommand])
        .arg(resolve_repository_path(
            "crates/r-tower/examples/product.toml",
        ))
        .args(["--unit", &format_policy_unit()])
        .args(args.split(' '))
        .stdin(stdin)
        .output()
        .unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn ctl_peeks_and_resets_one_user_of_rule() {
    let fleet = Fleet::start(&generate_key());
    let replicas = [start_example(&fleet, "product")];
    let count_admitted_per_user = || {
        ["session-1", "session-2"].map(|token| {
            count_admitted_requests(
                &replicas,
                &HttpRequest::new("POST /api/feedback").bearer(token),
            )
        })
    };
    assert_eq!(count_admitted_per_user(), [10, 10]);

    let first_user = "feedback identity=user-1";
    let output = run_rule_command(&fleet, "peek", first_user);
    assert!(
        output.starts_with("feedback: 0 of 10 left, all back in "),
        "{output}"
    );
    assert_eq!(
        run_rule_command(&fleet, "reset", first_user),
        "tokens freed: 10\n"
    );
    assert_eq!(
        run_rule_command(&fleet, "peek", first_user),
        "feedback: 10 of 10 left\n"
    );
    assert_eq!(count_admitted_per_user(), [10, 0]);

    // A value of `-` is read from stdin.
    HttpRequest::new("POST /mcp/token-1").send_to(replicas[0].address);
    let output = run_rule_command(&fleet, "peek", "mcp bearer=-");
    assert!(output.starts_with("mcp: 119 of 120 left"), "{output}");

    // Errors describe the expected arguments, but do not echo one that could be a token.
    let output = run_rule_command(&fleet, "peek", "mcp identity=1");
    assert!(
        output.contains("`bearer | path:token | address`"),
        "{output}"
    );
    let output = run_rule_command(&fleet, "peek", "mcp token-1");
    assert!(
        output.contains("PART=VALUE") && !output.contains("token-1"),
        "{output}"
    );
}

#[test]
fn slow_backend_sheds_load_and_recovers() {
    let fleet = Fleet::start(&generate_key());
    let service = start_example(&fleet, "shedding");
    let send_request =
        |method_and_target| HttpRequest::new(method_and_target).send_to(service.address);
    assert_eq!(send_request("GET /search").status, 200);

    send_request("PUT /delay/300");
    let refusal = wait_for("load to be shed", || {
        Some(send_request("GET /search")).filter(|response| response.status != 200)
    });
    assert_eq!(refusal.status, 503);
    assert_eq!(refusal.get_header("retry-after"), "2");

    assert_eq!(send_request("PUT /delay/0").status, 200);
    wait_until("20 consecutive successes", || {
        (0..20).all(|_| send_request("GET /search").status == 200)
    });
}
