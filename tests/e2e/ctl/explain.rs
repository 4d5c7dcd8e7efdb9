//! `r-ctl explain`: its arguments and its output. `web/saas.rs` runs it against a real service.

use std::fs;

use r_client::{Bucket, INSPECTION_LABEL, Request};
use r_harness::{Fleet, generate_key};
use serde_json::json;
use tempfile::TempDir;

use super::runner::{
    EXIT_NO_DECISION, EXIT_SUCCESS, EXIT_USAGE, RunCommand, create_call_command, create_ctl_command,
};
use crate::support::fleet::{connect_to_nodes, start_http_fleet, start_single_node_fleet};
use crate::support::repository::{read_code_blocks, resolve_repository_path};

#[test]
fn documented_matching_needs_no_fleet_or_key() {
    let blocks = read_code_blocks("docs/guides/debugging.md", "console");
    let block = blocks
        .iter()
        .find(|block| block.contains("--offline"))
        .unwrap();
    let (command_line, expected_output) = block.split_once('\n').unwrap();
    let args = command_line.strip_prefix("$ r-ctl ").unwrap();

    for args in [args, &args.replace("--offline", "")] {
        let output = create_ctl_command(args)
            .current_dir(resolve_repository_path("crates/r-tower/examples"))
            .run();
        assert_eq!(output.expect_exit(EXIT_SUCCESS), expected_output);
        assert_eq!(
            output.stderr().contains("usage is not shown"),
            !args.contains("--offline")
        );
    }
}

#[test]
fn output_has_no_secret_and_no_control_character() {
    let mut fleet = Fleet::start(&generate_key());
    let directory = TempDir::new().unwrap();
    let rules = r#"namespace = "shop"
        [[rule]]
        name = "api"
        paths = ["/api/{token}"]
        key = "bearer | path:token | identity"
        limit = "1/h"
        [[rule]]
        name = "export"
        paths = ["/export"]
        key = "identity"
        limit = "0/h""#;
    fs::write(directory.path().join("rules.toml"), rules).unwrap();
    let run_explain = |fleet: &Fleet, args: &str| {
        create_call_command(fleet, &format!("explain rules.toml {args}"))
            .current_dir(&directory)
            .run_with_stdin("s3cret\n")
    };
    // This is the bucket that a request with the token is charged to.
    create_call_command(
        &fleet,
        "check shop/api/ptoken=6:s3cret=1/1h --keep-count-across-limits",
    )
    .run()
    .expect_exit(EXIT_SUCCESS);

    for caller in [
        "bearer=-",
        "bearer=s3cret",
        "GET /api/s3cret",
        "api.1h path:token=s3cret",
    ] {
        let text = run_explain(&fleet, caller).expect_exit(EXIT_SUCCESS);
        assert!(text.starts_with("Throttled by api: retry in "), "{text}");
        assert!(text.contains("repeat this command with --reset"), "{text}");
        let json = run_explain(&fleet, &format!("{caller} --json")).expect_json(EXIT_SUCCESS);
        assert_eq!(json["verdict"], "throttled");
        assert!(!format!("{text}{json}").contains("s3cret"), "{text}{json}");
    }

    let text = run_explain(&fleet, "bearer=- identity=\u{1b}[2J").expect_exit(EXIT_SUCCESS);
    assert!(
        text.starts_with("Throttled by export: a request never fits.\n"),
        "{text}"
    );
    assert!(!text.contains('\u{1b}'), "{text}");

    let output = run_explain(&fleet, "s3cret");
    output.assert_error(EXIT_USAGE, "word 1 after the rules file is not PART=VALUE");
    assert!(!output.stderr().contains("s3cret"));
    run_explain(&fleet, "api bearer=<redacted>").assert_error(EXIT_USAGE, "replace <redacted>");
    run_explain(&fleet, "--reset").assert_error(EXIT_USAGE, "nothing to reset");

    let json = run_explain(&fleet, "bearer=- --reset --json").expect_json(EXIT_SUCCESS);
    assert_eq!(
        (&json["freed_tokens"], &json["verdict"]),
        (&1.into(), &"not_throttled".into())
    );

    // Without a reply there is no verdict.
    for node in &mut fleet.nodes {
        node.kill();
    }
    run_explain(&fleet, "bearer=-").assert_error(EXIT_NO_DECISION, "no server replied");
}

#[test]
fn reads_are_not_counted_as_decisions() {
    let fleet = start_http_fleet(1, |builder, _| builder);
    let directory = TempDir::new().unwrap();
    let rules = r#"namespace = "shop"
        rule = [
            { name = "api", key = "identity", limit = "2/h" },
            { name = "export", key = "identity", limit = "0/d", reset = "calendar" },
            { name = "db", guard = { threshold = "100ms" } },
        ]"#;
    fs::write(directory.path().join("rules.toml"), rules).unwrap();
    let run_ctl = |args| {
        create_call_command(&fleet, args)
            .current_dir(&directory)
            .run()
    };

    // A request with a cost is counted whatever its label.
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    let bucket = Bucket::per_hour("shop/api/i=2:42", 2).keep_count_across_limits();
    let request = Request::new()
        .bucket(bucket.tokens(2))
        .label(INSPECTION_LABEL);
    assert!(client.check(&request).unwrap().is_granted());

    let json = run_ctl("explain rules.toml identity=42 --json").expect_json(EXIT_SUCCESS);
    assert_eq!(json["throttled_by"].as_array().unwrap().len(), 2, "{json}");
    let top = run_ctl("top --json").expect_json(EXIT_SUCCESS);
    assert_eq!(top["totals"], json!({"checks": 1, "refusals": 0}));

    // The client's query for native support is granted, and has no label.
    let get_count = |series| fleet.nodes[0].get_metric(&format!("r_server_{series}"));
    assert_eq!(
        get_count("decisions_total{"),
        get_count(r#"decisions_total{tenant="test",dialect="B",verdict="granted""#)
    );
    let labelled_series = r#"label_decisions_total{tenant="test",label="r-ctl.inspection""#;
    assert_eq!(get_count(labelled_series), 1.0);
}

#[test]
fn reset_selects_only_the_exact_value() {
    let fleet = start_single_node_fleet(&generate_key());
    let directory = TempDir::new().unwrap();
    let rules = "namespace = 'shop'\nrule = [{ name = 'api', key = 'identity', limit = '9/h' }]";
    fs::write(directory.path().join("rules.toml"), rules).unwrap();
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    for (name, token_count) in [("shop/api/i=2:42", 1), ("shop/api/i=3: 42", 2)] {
        let bucket = Bucket::per_hour(name, 9).keep_count_across_limits();
        assert!(
            client
                .check(bucket.tokens(token_count))
                .unwrap()
                .is_granted()
        );
    }
    let run_reset = |key_value| {
        create_call_command(&fleet, "explain rules.toml --reset --json")
            .arg(key_value)
            .current_dir(&directory)
            .run()
    };

    run_reset("identity=4…").assert_error(EXIT_USAGE, "truncated");
    assert_eq!(
        run_reset("identity= 42").expect_json(EXIT_SUCCESS)["freed_tokens"],
        2
    );
    assert_eq!(
        run_reset("identity=42").expect_json(EXIT_SUCCESS)["freed_tokens"],
        1
    );
}
