//! The faults that the soak test injects into the fleet.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use r_harness::{Fleet, Node, generate_key, wait_until};
use r_wire::ApiKey;
use rustix::process::Signal;

use super::clients::Clients;

/// The last node is suspended and reloaded but never restarted, so that a leak can accumulate.
pub const LONG_LIVED_NODE_INDEX: usize = 2;

#[derive(Clone, Copy)]
pub enum Fault {
    /// SIGKILL, and a restart after a random delay.
    Kill,
    /// SIGKILL, and a restart without the state directory.
    KillAndWipe,
    /// SIGTERM and a restart.
    Restart,
    /// SIGSTOP, and SIGCONT after a random delay.
    Stall,
    /// SIGHUP to every node.
    Reload,
    RotateKey,
    RotateFleetSecret,
}

impl Fault {
    /// The order in which the test repeats the faults.
    pub const SEQUENCE: [Self; 8] = [
        Self::Kill,
        Self::Stall,
        Self::RotateKey,
        Self::KillAndWipe,
        Self::Reload,
        Self::Stall,
        Self::Restart,
        Self::RotateFleetSecret,
    ];

    /// Injects the fault, waits until it has ended and returns a description of it.
    pub fn inject(self, fleet: &mut Fleet, clients: &mut Clients) -> String {
        let candidate_count = match self {
            Self::Stall => fleet.nodes.len(),
            _ => LONG_LIVED_NODE_INDEX,
        };
        let node = &mut fleet.nodes[rand::random_range(0..candidate_count)];
        let server_id = node.server_id();
        let downtime = Duration::from_millis(rand::random_range(100..3000));

        match self {
            Self::Kill => {
                node.kill();
                sleep(downtime);
                node.restart();
                format!("killed {server_id} for {downtime:.1?}")
            }
            Self::KillAndWipe => {
                node.kill();
                node.wipe_state();
                node.restart();
                format!("killed and wiped {server_id}")
            }
            Self::Restart => {
                assert!(node.terminate().success());
                node.restart();
                format!("restarted {server_id}")
            }
            Self::Stall => {
                node.suspend();
                sleep(downtime);
                node.resume();
                format!("stalled {server_id} for {downtime:.1?}")
            }
            Self::Reload => {
                fleet.nodes.iter_mut().for_each(reload_node);
                "reloaded".into()
            }
            Self::RotateKey => {
                let new_key = generate_key();
                install_keys(fleet, &[clients.rotating_key(), &new_key]);
                clients.rotate_key(fleet, new_key.clone());
                install_keys(fleet, &[&new_key]);
                "rotated a key".into()
            }
            Self::RotateFleetSecret => {
                let old_secret = fs::read_to_string(node.path("secret")).unwrap();
                let new_secret = format!("{:032x}", rand::random::<u128>());
                install_file(fleet, "secret", &format!("{new_secret}\n{old_secret}"));
                install_file(fleet, "secret", &new_secret);
                "rotated the fleet secret".into()
            }
        }
    }
}

/// Makes every node serve `fleet.key` and `extra_keys`, all for one tenant.
fn install_keys(fleet: &mut Fleet, extra_keys: &[&ApiKey]) {
    let mut keys = vec![&fleet.key];
    keys.extend(extra_keys.iter().filter(|key| key.id() != fleet.key.id()));
    let keys_file: String = keys
        .iter()
        .map(|key| format!("{} test\n", *key.reveal()))
        .collect();
    install_file(fleet, "keys", &keys_file);
}

/// Writes the file `name` and reloads, on one node after another.
fn install_file(fleet: &mut Fleet, name: &str, contents: &str) {
    for node in &mut fleet.nodes {
        fs::write(node.path(name), contents).unwrap();
        reload_node(node);
    }
}

fn reload_node(node: &mut Node) {
    const RELOADS_SERIES: &str = r#"r_server_reloads_total{result="ok"}"#;

    let count_before = node.get_metric(RELOADS_SERIES);
    node.send_signal(Signal::HUP);
    wait_until("a reload", || {
        node.get_metric(RELOADS_SERIES) > count_before
    });
}
