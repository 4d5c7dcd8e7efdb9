//! Runs the shell blocks of the deployment, upgrade and key rotation guides on three containers.

use std::path::Path;
use std::thread;

use r_client::{Bucket, Client};
use r_harness::{
    ClientLoad, Host, Network, Outcome, count_calls, create_relaxed_policy, generate_key,
};

use super::container::{Container, Packages, build_rootfs_and_packages};
use crate::support::fleet::format_policy_unit;
use crate::support::repository::read_code_blocks;

/// Returns the `sh` blocks of `docs/operations/{page_name}`, with the example addresses replaced
/// by those of the test network.
fn read_shell_blocks(page_name: &str) -> Vec<String> {
    let blocks = read_code_blocks(&format!("docs/operations/{page_name}"), "sh");
    assert!(!blocks.is_empty(), "{page_name} has no `sh` block");
    blocks
        .iter()
        .map(|block| block.replace("192.0.2.", "10.77.0."))
        .collect()
}

/// Returns all `sh` blocks of a page as one script that installs the package at `package_path`.
fn read_install_script(page_name: &str, package_path: &Path) -> String {
    let package_name = package_path.file_name().unwrap().to_str().unwrap();
    read_shell_blocks(page_name)
        .concat()
        .replace("r-server_VERSION_ARCH.deb", package_name)
}

/// Runs `script` as if in one long-lived shell session: the variables that the guides set are
/// saved to the file `session` and restored by the next call.
#[track_caller]
fn run_in_session(container: &Container, script: &str) -> String {
    let unit = format_policy_unit();
    container.run_script(&format!(
        r#"[ ! -e session ] || . ./session
        # A longer policy unit, so that a busy machine is not mistaken for a slow network.
        r-ctl() {{
            case $1 in
                check | doctor | dns) command r-ctl "$@" --unit {unit} ;;
                *) command r-ctl "$@" ;;
            esac
        }}
        {script}
        declare -p first others domain hosts ${{!RATELIMITLY_@}} ${{!RCLIENT_@}} > session"#
    ))
}

#[test]
#[ignore = "needs root and Debian's debootstrap and systemd-container"]
fn guides_deploy_upgrade_and_rotate_keys() {
    let packages = build_rootfs_and_packages();
    let network = Network::start(&generate_key(), 0, 3);
    let containers: Vec<_> = thread::scope(|scope| {
        let boots: Vec<_> = network
            .client_hosts
            .iter()
            .map(|host| scope.spawn(|| Container::boot(host)))
            .collect();
        boots.into_iter().map(|boot| boot.join().unwrap()).collect()
    });
    // The guides run on the first host, and reach the others over SSH.
    let first = &containers[0];

    deploy_fleet(first, packages);
    upgrade_and_roll_back_under_load(&containers, &network.client_hosts[0], packages);
    assert_grant_all_can_be_uncommented(first);
    rotate_key_and_fleet_secret(&containers);

    // The deployment guide charged this bucket once, and the count has survived every step since.
    let output = run_in_session(first, "r-ctl check login:alice=5/15m");
    assert!(output.contains("3 of 5 left"), "{output}");
    first.wait_for_script(&format!(
        ". ./session; r-ctl doctor --unit {}",
        format_policy_unit()
    ));
    first.wait_for_script(
        r#"curl -s 127.0.0.1:9090/api/v1/rules | grep RServerFleetDown
        curl -s 127.0.0.1:9090/api/v1/query -d 'query=sum(up{job="r-server"})' | grep '"3"'"#,
    );
}

fn deploy_fleet(first: &Container, packages: &Packages) {
    first.copy_file_into(&packages.revision_1, "/root");

    let output = run_in_session(
        first,
        &read_install_script("deploying.md", &packages.revision_1),
    );

    println!("{output}");
    for expected_text in ["granted\n", "faults: 0,", "IN A 10.77.0.3"] {
        assert!(
            output.contains(expected_text),
            "the output lacks {expected_text:?}"
        );
    }
    assert_eq!(output.matches("  serving").count(), 3);
    first.wait_for_script("curl -f 127.0.0.1:7456/readyz");
}

fn upgrade_and_roll_back_under_load(
    containers: &[Container],
    client_host: &Host,
    packages: &Packages,
) {
    let first = &containers[0];
    let key = first.run_script("cut -d' ' -f1 /etc/r-server/keys");
    let builder = Client::builder(key.parse().unwrap())
        .policy(create_relaxed_policy())
        .servers([1, 2, 3].map(|host| format!("10.77.0.{host}:7454")));
    let load =
        client_host.run(|| ClientLoad::start(builder, Bucket::per_hour("load", 1_000_000), 20));

    first.copy_file_into(&packages.revision_2, "/root");
    for (package_path, version_suffix) in
        [(&packages.revision_2, "-2"), (&packages.revision_1, "-1")]
    {
        run_in_session(first, &read_install_script("upgrading.md", package_path));
        for container in containers {
            assert!(
                container
                    .run_script("dpkg-query -W r-server")
                    .ends_with(version_suffix)
            );
        }
    }

    let calls = load.finish();
    assert_eq!(count_calls(&calls, Outcome::Failed), 0);
    assert!(count_calls(&calls, Outcome::Granted) > 0);
}

/// The guide appends settings after the packaged config's commented-out `grant_all` line.
/// Uncommenting that line in an emergency must not move them into a tenant table.
fn assert_grant_all_can_be_uncommented(container: &Container) {
    container.run_script(
        "sed '/^#.*grant_all/s/^#//' /etc/r-server/config.toml > emergency.toml
        grep '^tenant.shop.grant_all = true' emergency.toml
        r-server check --config emergency.toml",
    );
}

fn rotate_key_and_fleet_secret(containers: &[Container]) {
    let first = &containers[0];
    let read_secrets =
        |container: &Container| container.run_script("cat /etc/r-server/{keys,fleet-secret}");
    let old_secrets = read_secrets(first);
    let blocks = read_shell_blocks("rotating-keys.md");

    // The revocation step must refuse to run before a new key has been added.
    let revoke_block = blocks
        .iter()
        .find(|block| block.contains("revoke()"))
        .unwrap();
    for assignment in ["old=", "old=$RATELIMITLY_AUTH_KEY"] {
        let script = format!("{assignment}\n{} || echo failed", revoke_block.trim_end());
        assert_eq!(
            run_in_session(first, &script),
            "NOT REVOKED: do step 1 first\nfailed"
        );
        assert_eq!(read_secrets(first), old_secrets);
    }

    let output = run_in_session(first, &blocks.concat());
    assert!(output.contains("revoked: no node answers"), "{output}");

    // The gateway has the new key. It can learn that this bucket is full only from the fleet.
    first.run_script(r#"[ "$(cat /etc/r-gateway/key) shop" = "$(cat /etc/r-server/keys)" ]"#);
    run_in_session(first, "r-ctl check once=1/1h");
    first.wait_for_script(
        r#"curl -f 127.0.0.1:7456/v1/check -H 'Content-Type: application/json' \
            -d '{"buckets": [{"name": "once", "limit": 1, "window_ms": 3600000}]}' |
            grep '"allowed": *false'"#,
    );

    for new_secrets in containers.iter().map(read_secrets) {
        assert_eq!(new_secrets.lines().count(), 2);
        assert!(!new_secrets.lines().any(|line| old_secrets.contains(line)));
    }
}
