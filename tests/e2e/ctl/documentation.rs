//! Runs the `r-ctl` commands in the documentation verbatim.

use std::process::Command;

use r_harness::create_command;
use tempfile::TempDir;

use super::runner::{EXIT_NEGATIVE, EXIT_SUCCESS, RunCommand};
use crate::support::fleet::{format_policy_unit, set_fleet_env, start_peer_fleet};
use crate::support::repository::read_code_blocks;

/// A shell function that adds the test fleet's HTTP port, and a policy unit for a busy machine.
const R_CTL_WRAPPER: &str = r#"r-ctl() {
    case $1 in
        check | peek | record | credit | reset | report | top) "$PROGRAM" "$@" --unit "$UNIT" ;;
        doctor) "$PROGRAM" "$@" --unit "$UNIT" --http-port "$HTTP_PORT" ;;
        status) "$PROGRAM" "$@" --http-port "$HTTP_PORT" ;;
        *) "$PROGRAM" "$@" ;;
    esac
}"#;

struct Example {
    command_line: String,
    /// The output that the page shows. It is empty for a line of an `sh` block.
    documented_output: String,
}

/// Returns each line of the page's `sh` blocks, then each command of its `console` blocks.
fn read_examples(page_path: &str) -> Vec<Example> {
    let mut examples = Vec::new();
    for block in read_code_blocks(page_path, "sh") {
        examples.extend(block.lines().map(|line| Example {
            command_line: line.to_owned(),
            documented_output: String::new(),
        }));
    }
    for block in read_code_blocks(page_path, "console") {
        for step in block.split("$ ").skip(1) {
            let (command_line, output) = step.split_once('\n').unwrap();
            examples.push(Example {
                command_line: command_line.to_owned(),
                documented_output: output.to_owned(),
            });
        }
    }
    examples
}

#[test]
fn documented_commands_run() {
    let fleet = start_peer_fleet();
    let http_port = fleet.nodes[0].wait_for_http_address().port();
    let working_directory = TempDir::new().unwrap();
    let examples: Vec<_> = ["docs/reference/r-ctl.md", "docs/operations/dns.md"]
        .into_iter()
        .flat_map(read_examples)
        .collect();
    assert!(examples.len() > 10);

    for Example {
        command_line,
        documented_output,
    } in examples
    {
        let mut shell = Command::new("bash");
        set_fleet_env(&mut shell, &fleet);
        let output = shell
            .env("PROGRAM", create_command("r-ctl").get_program())
            .env("UNIT", format_policy_unit())
            .env("HTTP_PORT", http_port.to_string())
            .args(["-c", &format!("{R_CTL_WRAPPER}\n{command_line}")])
            .current_dir(&working_directory)
            .run();

        if command_line.starts_with("r-ctl dns") {
            assert_eq!(output.expect_exit(EXIT_SUCCESS), documented_output);
        } else {
            // Some examples are refused, and `status` or `doctor` may catch a transient fault.
            assert!(
                matches!(output.exit_code(), Some(EXIT_SUCCESS | EXIT_NEGATIVE)),
                "{command_line}: {output:?}"
            );
        }
    }
}
