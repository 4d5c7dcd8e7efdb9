//! `r-ctl key` and `r-ctl secret`, which need no fleet.

use r_harness::{find_free_address, generate_key};
use r_wire::{ApiKey, AuthMethod, KeyFormat};
use serde_json::json;

use super::runner::{EXIT_SUCCESS, EXIT_USAGE, RunCommand, create_ctl_command};

/// Runs `r-ctl` with `args` and `input` on stdin, asserts success and returns stdout.
#[track_caller]
fn run_ctl(args: &str, input: &str) -> String {
    create_ctl_command(args)
        .run_with_stdin(input)
        .expect_exit(EXIT_SUCCESS)
}

#[test]
fn key_new_prints_one_random_key_with_maximum_quotas() {
    let key_line = run_ctl("key new", "");

    let key: ApiKey = key_line.parse().unwrap();
    assert_eq!(key_line, format!("{}\n", *key.reveal()));
    assert_eq!(key.auth(), AuthMethod::Aes);
    assert_eq!(key.format(), KeyFormat::V1);
    assert_eq!(key.quotas().buckets, 1 << 24);
    assert_eq!(key.quotas().window_ms, Some(u32::MAX.into()));
    let description = run_ctl("key show", &key_line);
    assert!(
        description.ends_with(" 49d 17h 2m 47s 295ms\n"),
        "{description}"
    );
    assert_ne!(run_ctl("key new", ""), key_line);
}

#[test]
fn key_show_prints_quotas_rounded_up() {
    let options = "--auth cookie --format 2 --buckets 1000 --trackers 8 --labels 4 \
                   --tracker-buffer 32 --dedup-ttl 295ms --max-window 50m";
    let key_line = run_ctl(&format!("key new {options}"), "");
    let key_id = key_line.parse::<ApiKey>().unwrap().id().0;

    let expected_json = json!({
        "key_id": key_id,
        "auth": "cookie",
        "format": 2,
        "quotas": {
            "buckets": 1024,
            "trackers": 8,
            "labels": 4,
            "tracker_buffer": 32,
            "dedup_ttl_ms": 300,
            "max_window_ms": 3_600_000,
        },
    });
    let output = create_ctl_command("key show --json").run_with_stdin(&key_line);
    assert_eq!(output.expect_json(EXIT_SUCCESS), expected_json);

    let expected_words = format!(
        "key_id {key_id} auth cookie format 2 buckets 1024 trackers 8 labels 4 tracker_buffer 32 \
         dedup_ttl 300ms max_window 1h"
    );
    let description = run_ctl("key show", &key_line);
    let words: Vec<_> = description.split_whitespace().collect();
    assert_eq!(words.join(" "), expected_words);
}

#[test]
fn key_convert_preserves_id_and_secret() {
    let key = generate_key();
    let keys_file = format!("\u{feff}# keys\r\n\r\n{} shop\r\n", *key.reveal());

    for format in KeyFormat::ALL {
        let args = format!("key convert --format {}", format.number());
        let converted_key: ApiKey = run_ctl(&args, &keys_file).parse().unwrap();
        assert_eq!(converted_key.format(), format);
        assert!(converted_key.is_interchangeable_with(&key));
    }
}

#[test]
fn out_of_range_quotas_are_usage_errors() {
    let cases = [
        ("--buckets 16777217", "bucket quota"),
        ("--dedup-ttl 3s", "dedup TTL quota"),
        ("--max-window 50d", "--max-window"),
        ("--max-window 1h --format 0", "no window quota"),
        ("--format 3", "--format"),
    ];

    for (options, expected_error) in cases {
        create_ctl_command(&format!("key new {options}"))
            .run()
            .assert_error(EXIT_USAGE, expected_error);
    }
}

#[test]
fn errors_do_not_echo_key() {
    let key = generate_key().reveal().to_string();
    let truncated_key = &key[..key.len() - 1];
    let secret_fragment = &key[30..42];
    let show_key = |input: &str| create_ctl_command("key show").run_with_stdin(input);
    let mut check_command =
        create_ctl_command(&format!("check --server {} job=1/1s", find_free_address()));
    check_command.env("RATELIMITLY_AUTH_KEY", truncated_key);

    let cases = [
        (show_key(""), "holds none"),
        (show_key(truncated_key), "checksum"),
        (show_key(&format!("{key}\n{key}")), "one key"),
        (
            create_ctl_command(&format!("key show {key}")).run(),
            "stdin",
        ),
        (
            create_ctl_command(&format!("check --key={key}")).run(),
            "AUTH_KEY",
        ),
        (check_command.run(), "checksum"),
    ];

    for (output, expected_error) in cases {
        output.assert_error(EXIT_USAGE, expected_error);
        assert!(!output.stderr().contains(secret_fragment));
    }
}

#[test]
fn secret_new_prints_one_random_line_of_64_characters() {
    let secret = run_ctl("secret new", "");

    let line_lengths: Vec<_> = secret.lines().map(str::len).collect();
    assert_eq!(line_lengths, [64]);
    assert_ne!(run_ctl("secret new", ""), secret);
}
