//! Forward auth grants a limit once across an outage of the fleet.

use std::thread;

use r_harness::wait_until;

use super::fixture::{GatewayFixture, HttpServer};
use super::requests::create_auth_request;

/// Returns a fleet whose rule allows each value of the path `/{user}` 5 requests an hour.
fn create_fixture() -> GatewayFixture {
    let fixture = GatewayFixture::new();
    fixture.write_rule("name = 'users'\npaths = ['/{user}']\nkey = 'path:user'\nlimit = '5/h'\naddress_limit = 1000");
    fixture
}

/// Sends `request_count` concurrent requests for `path`, and returns how many are allowed.
fn count_grants(gateway: &HttpServer, path: &str, request_count: usize) -> usize {
    let send_request = || {
        let status = create_auth_request(path).send_to(gateway.address).status;
        assert!(matches!(status, 200 | 429), "status {status}");
        usize::from(status == 200)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..request_count)
            .map(|_| scope.spawn(send_request))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    })
}

#[test]
fn fallback_starts_from_the_fleet_count_and_writes_its_grants_back() {
    let mut fixture = create_fixture();
    let gateway = fixture.start_gateway("--rules rules");
    assert_eq!(count_grants(&gateway, "/spent", 6), 5);
    for _ in 0..2 {
        assert_eq!(count_grants(&gateway, "/partly-used", 1), 1);
    }

    fixture.fleet.nodes[0].suspend();
    assert_eq!(count_grants(&gateway, "/spent", 10), 0);
    assert_eq!(count_grants(&gateway, "/partly-used", 10), 3);
    assert_eq!(count_grants(&gateway, "/new", 10), 5);
    assert_eq!(count_grants(&gateway, "/returning", 2), 2);
    assert!(gateway.get_gateway_metric("pending_write_backs") >= 3);
    fixture.fleet.nodes[0].resume();

    assert_eq!(count_grants(&gateway, "/new", 10), 0);
    wait_until("the write-back", || {
        gateway.get_gateway_metric("pending_write_backs") == 0
    });
    assert!(gateway.get_gateway_metric("write_backs_total") >= 3);
    assert_eq!(gateway.get_gateway_metric("dropped_write_backs_total"), 0);

    let other_gateway = fixture.start_gateway("--rules rules");
    for (path, expected_grants) in [("/partly-used", 0), ("/new", 0), ("/returning", 3)] {
        assert_eq!(
            count_grants(&other_gateway, path, 10),
            expected_grants,
            "{path}"
        );
    }
}

#[test]
fn gateway_writes_its_grants_back_before_it_exits() {
    let mut fixture = create_fixture();
    let mut gateway = fixture.start_gateway("--rules rules");
    fixture.fleet.nodes[0].kill();
    assert_eq!(count_grants(&gateway, "/new", 3), 3);

    // The gateway is suspended, so that it finds the fleet only when it is already stopping.
    gateway.process.suspend();
    fixture.fleet.nodes[0].restart();
    gateway.process.send_signal(rustix::process::Signal::TERM);
    gateway.process.resume();
    assert!(gateway.process.wait_for_exit().success());

    let other_gateway = fixture.start_gateway("--rules rules");
    assert_eq!(count_grants(&other_gateway, "/new", 10), 2);
}
