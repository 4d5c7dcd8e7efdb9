//! The `sd_notify` protocol and the watchdog, against a mock of systemd's notification socket.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{fs, iter};

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use r_harness::{
    HOUR, Node, NodeBuilder, Probe, WAIT_TIMEOUT, create_resource, find_free_address, generate_key,
    http_get, wait_for, wait_until,
};
use tempfile::TempDir;

use super::helpers::{reload_node, write_and_reload};
use crate::support::probe::send_request_once;

const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(1);

/// Receives a node's notifications in place of systemd.
struct MockSystemd {
    socket: UnixDatagram,
    /// The value of `NOTIFY_SOCKET`.
    socket_name: String,
    _socket_directory: Option<TempDir>,
}

impl MockSystemd {
    /// Binds a socket in the file system.
    fn bind_path() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("notify");
        Self {
            socket: UnixDatagram::bind(&path).unwrap(),
            socket_name: path.display().to_string(),
            _socket_directory: Some(directory),
        }
    }

    /// Binds a socket in the abstract namespace.
    fn bind_abstract() -> Self {
        let name = format!("r-server-test-{}", rand::random::<u64>());
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        Self {
            socket: UnixDatagram::bind_addr(&address).unwrap(),
            socket_name: format!("@{name}"),
            _socket_directory: None,
        }
    }

    fn enable_notifications(&self, builder: NodeBuilder) -> NodeBuilder {
        builder.env("NOTIFY_SOCKET", &self.socket_name)
    }

    fn enable_watchdog(&self, builder: NodeBuilder) -> NodeBuilder {
        self.enable_notifications(builder)
            .env("WATCHDOG_USEC", WATCHDOG_TIMEOUT.as_micros())
    }

    /// Returns the next message, or `None` after [`WATCHDOG_TIMEOUT`].
    fn receive_message(&self) -> Option<String> {
        self.socket
            .set_read_timeout(Some(WATCHDOG_TIMEOUT))
            .unwrap();
        let mut buffer = [0; 4096];
        let size = self.socket.recv(&mut buffer).ok()?;
        Some(String::from_utf8(buffer[..size].to_vec()).unwrap())
    }

    /// Returns the concatenation of all messages up to the first one that contains `text`.
    #[track_caller]
    fn receive_until(&self, text: &str) -> String {
        let mut messages = String::new();
        wait_until(text, || {
            messages.extend(self.receive_message());
            messages.contains(text)
        });
        messages
    }

    /// Returns the concatenation of all messages up to the eighth watchdog ping. A node pings four
    /// times per [`WATCHDOG_TIMEOUT`], so this spans two timeouts.
    fn receive_watchdog_pings(&self) -> String {
        (0..8).map(|_| self.receive_until("WATCHDOG=1\n")).collect()
    }
}

/// One UDP worker thread of a node, stopped with `ptrace` until this value is dropped.
struct StoppedWorker(Pid);

impl StoppedWorker {
    fn attach(node: &Node) -> Self {
        let task = wait_for("a UDP worker thread", || {
            fs::read_dir(format!("/proc/{}/task", node.id()))
                .unwrap()
                .flatten()
                .find(|task| {
                    fs::read(task.path().join("comm")).is_ok_and(|name| name == b"packets\n")
                })
        });
        let thread_id = Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap());

        ptrace::seize(thread_id, ptrace::Options::empty()).unwrap();
        ptrace::interrupt(thread_id).unwrap();
        waitpid(thread_id, Some(WaitPidFlag::__WALL)).unwrap();
        Self(thread_id)
    }
}

impl Drop for StoppedWorker {
    fn drop(&mut self) {
        let _ = ptrace::detach(self.0, None);
    }
}

#[test]
fn start_reload_and_stop_are_notified() {
    let systemd = MockSystemd::bind_path();
    let builder = Node::builder(&generate_key()).flag("--server-id", 7);

    let mut node = systemd.enable_notifications(builder).start();
    let messages = systemd.receive_until("READY=1\n");
    assert!(
        messages.contains("STATUS=serving as server 7\n"),
        "{messages}"
    );

    assert!(!write_and_reload(&mut node, "keys", "not a key"));
    let messages = systemd.receive_until("READY=1\n");
    assert!(
        messages.contains("RELOADING=1\nMONOTONIC_USEC="),
        "{messages}"
    );
    assert!(
        messages.contains("reload failed: keys, line 1"),
        "{messages}"
    );

    assert!(node.terminate().success());
    let messages = systemd.receive_until("STOPPING=1\n");
    assert!(!messages.contains("WATCHDOG"), "{messages}");
}

#[test]
fn notify_socket_can_have_abstract_name() {
    let systemd = MockSystemd::bind_abstract();

    let _node = systemd
        .enable_notifications(Node::builder(&generate_key()))
        .start();

    systemd.receive_until("READY=1\n");
}

#[test]
fn synchronizing_node_pings_watchdog_but_is_not_ready() {
    let key = generate_key();
    let systemd = MockSystemd::bind_path();
    let peer = Node::builder(&key).peers(&[]).start();
    // With the wrong fleet secret, the node cannot finish its initial synchronization.
    let address = find_free_address();
    let builder = Node::builder(&key)
        .listen(&[address])
        .peers(&[peer.address()])
        .file("secret", "?".repeat(32))
        .flag("--http", 0);
    let mut node = systemd.enable_watchdog(builder).spawn();

    let mut messages = systemd.receive_until("STATUS=catching up");
    // The datagram moves a worker from waiting on its socket to waiting for readiness.
    send_request_once(&Probe::new(&key, address), create_resource("job", 1, HOUR));
    assert!(reload_node(&mut node));
    messages += &systemd.receive_watchdog_pings();
    assert!(
        !messages.contains("READY") && !messages.contains("RELOADING"),
        "{messages}"
    );
    assert!(node.get_metric("r_server_catching_up_seconds_total") > 1.0);

    fs::copy(peer.path("secret"), node.path("secret")).unwrap();
    assert!(reload_node(&mut node));
    let messages = systemd.receive_until("READY=1\n");
    assert!(messages.contains("1 of 1 peers up"), "{messages}");
}

#[test]
fn watchdog_pings_stop_for_blocked_worker_but_not_for_idle_workers() {
    let systemd = MockSystemd::bind_path();
    let builder = Node::builder(&generate_key())
        .flag("--workers", 2)
        .flag("--http", 0);
    let node = systemd.enable_watchdog(builder).start();
    let get_health_status = || http_get(node.wait_for_http_address(), "/healthz").0;
    systemd.receive_watchdog_pings();

    let stopped_worker = StoppedWorker::attach(&node);
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while systemd.receive_message().is_some() {
        assert!(Instant::now() < deadline, "the watchdog pings did not stop");
    }
    wait_until("/healthz to return 503", || get_health_status() == 503);
    let messages: String = iter::from_fn(|| systemd.receive_message()).collect();
    assert!(!messages.contains("WATCHDOG"), "{messages}");

    drop(stopped_worker);
    systemd.receive_until("WATCHDOG=1\n");
    assert_eq!(get_health_status(), 200);
}
