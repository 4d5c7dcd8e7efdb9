//! Client configuration and its errors.

use std::time::Duration;

use r_client::{Builder, Client, Policy, Schedule, Tracker, TrackerSettings};
use r_wire::{KeyFormat, Quotas};

use crate::support::{generate_default_key, generate_key};

/// A server list entry for clients that make no call.
const UNUSED_SERVER: &str = "127.0.0.1:1";

fn get_build_error(builder: Builder) -> String {
    builder.build().unwrap_err().to_string()
}

fn create_valid_builder() -> Builder {
    Client::builder(generate_default_key()).servers([UNUSED_SERVER])
}

#[tokio::test]
async fn missing_or_invalid_domain_and_servers_are_rejected() {
    let empty_builder = Client::builder(generate_default_key());
    assert!(get_build_error(empty_builder.clone()).contains("RATELIMITLY_TENANT"));

    for domain in ["", " ", "a..test", "two words.test", "https://fleet.test"] {
        let message = get_build_error(empty_builder.clone().domain(domain));
        assert!(message.contains("not a DNS name"), "{domain}");
    }

    for server in ["10.0.0.1", "::1", "host", "host:http", ":80", "host:65536"] {
        let message = get_build_error(create_valid_builder().servers([server]));
        assert!(message.starts_with("server 2 "), "{server}");
    }

    let message = get_build_error(create_valid_builder().servers(["127.0.0.1:2"; 64]));
    assert!(message.contains("at most 64"));
}

#[tokio::test]
async fn horizon_must_not_exceed_the_dedup_ttl_quota() {
    let quotas = Quotas {
        dedup_ttl_ms: 60,
        ..Quotas::default()
    };
    let builder = Client::builder(generate_key(KeyFormat::V1, quotas)).servers([UNUSED_SERVER]);
    assert!(builder.clone().build().is_ok());

    let longer_policy = Policy {
        replays: 2,
        ..Policy::default()
    };
    assert_eq!(
        get_build_error(builder.policy(longer_policy)),
        "the delivery policy lasts 80ms, but the key's dedup TTL allows 60ms"
    );
}

#[tokio::test]
async fn invalid_policy_error_names_the_violated_constraint() {
    fn assert_rejected(expected_text: &str, modify_policy: impl FnOnce(&mut Policy)) {
        let mut policy = Policy::default();
        modify_policy(&mut policy);
        let message = get_build_error(create_valid_builder().policy(policy));
        assert!(message.contains(expected_text), "{message}");
    }

    assert_rejected("unit", |policy| policy.unit = Duration::ZERO);
    assert_rejected("replays", |policy| policy.replays = u32::MAX);
    assert_rejected("round", |policy| policy.schedule = Schedule::Fixed(0));
    assert_rejected("max_on_wire", |policy| policy.max_on_wire = 0);
    assert_rejected("max_queue_time", |policy| {
        policy.max_queue_time = Duration::ZERO
    });
    assert_rejected("dedup TTL", |policy| {
        policy.replays = 64;
        policy.schedule = Schedule::Exponential {
            first: 9,
            factor: u32::MAX,
            cap: u32::MAX,
        };
    });
}

#[test]
fn build_outside_a_runtime_suggests_the_blocking_client() {
    assert!(get_build_error(create_valid_builder()).contains("blocking::Client"));
    assert!(create_valid_builder().build_blocking().is_ok());
    assert!(
        Client::builder(generate_default_key())
            .build_blocking()
            .is_err()
    );
}

#[test]
fn tracker_settings_override_only_the_fields_that_are_set() {
    let default_tracker = Tracker::new("db")
        .ttl(Duration::from_secs(10))
        .max_samples(32)
        .min_samples(5);
    assert_eq!(
        Tracker::with_settings("db", TrackerSettings::default()),
        default_tracker
    );

    let settings = TrackerSettings {
        ttl: Some(Duration::from_millis(900)),
        max_samples: Some(8),
        min_samples: Some(0),
    };
    let expected = default_tracker
        .ttl(Duration::from_millis(900))
        .max_samples(8)
        .min_samples(0);
    assert_eq!(Tracker::with_settings("db", settings), expected);
}
