//! Encoding and parsing of the three key formats, including every parse error.

use bech32::{Bech32, Bech32m, ByteIterExt, Fe32, Fe32IterExt, Hrp};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use r_wire::{ApiKey, AuthMethod, Credential, KeyError, KeyFormat, KeyId, Quotas};

use crate::fixtures::{AUTH_METHODS, SECRET, build_key};

/// The quota word in which every format 1 quota has its minimum value.
const MIN_QUOTA_WORD: u32 = 1 << 19;

fn build_payload(version: u8, quota_word: u32) -> Vec<u8> {
    let id = 7_u64.to_le_bytes();
    [&[version][..], &id, &SECRET, &quota_word.to_le_bytes()].concat()
}

fn encode_bech32(prefix: &str, payload: &[u8]) -> String {
    bech32::encode::<Bech32>(Hrp::parse(prefix).unwrap(), payload).unwrap()
}

fn parse_key(version: u8, quota_word: u32) -> Result<ApiKey, KeyError> {
    encode_bech32("rl-aes", &build_payload(version, quota_word)).parse()
}

/// Asserts that `output` does not contain part of [`SECRET`] in decimal, hexadecimal or Bech32.
fn assert_contains_no_secret(output: &str) {
    let bech32_fragment = &build_key(AuthMethod::Aes, SECRET).reveal()[30..38];
    for fragment in ["171", "abab", bech32_fragment] {
        assert!(!output.to_lowercase().contains(fragment), "{output}");
    }
}

/// A value from 1 to 2^`max_bits`, of any order of magnitude.
fn any_count(max_bits: u32) -> impl Strategy<Value = u32> {
    (0..=max_bits, any::<u32>()).prop_map(|(bits, random)| random % (1 << bits) + 1)
}

prop_compose! {
    fn any_quotas()(
        buckets in any_count(24),
        trackers in any_count(24),
        labels in any_count(31),
        tracker_buffer in any_count(15),
        dedup_ttl_ms in 1..=2000_u32,
        window_ms in option::of(any_count(31).prop_map(u64::from)),
    ) -> Quotas {
        Quotas { buckets, trackers, labels, tracker_buffer, dedup_ttl_ms, window_ms }
    }
}

proptest! {
    #[test]
    fn keys_round_trip_with_quotas_rounded_up(
        auth in select(&AUTH_METHODS),
        format in select(&KeyFormat::ALL),
        id: u64,
        secret: [u8; 32],
        requested in any_quotas(),
    ) {
        let key = ApiKey::new(auth, format, KeyId(id), secret, requested).unwrap();
        let parsed: ApiKey = key.reveal().parse().unwrap();
        assert_eq!(parsed.auth(), auth);
        assert_eq!(parsed.format(), format);
        assert_eq!(parsed.id(), KeyId(id));
        assert!(parsed.is_interchangeable_with(&key));

        let mut quotas = parsed.quotas();
        assert_eq!(quotas, key.quotas());
        assert_eq!(quotas.rounded_up(format), Ok(quotas));
        assert!(quotas.buckets < 2 * requested.buckets);

        // Format 1 encodes an unlimited window as its maximum window.
        quotas.window_ms.take_if(|&mut window_ms| window_ms == u64::from(u32::MAX));
        assert_eq!(quotas.fieldwise_max(requested), quotas);
    }
}

#[test]
fn quota_word_decodes_each_bit_field() {
    let word = 16 | 10 << 5 | 12 << 10 | 5 << 15 | 30 << 19 | 14 << 27;
    let expected = Quotas {
        buckets: 65_536,
        trackers: 1024,
        labels: 4096,
        tracker_buffer: 32,
        dedup_ttl_ms: 300,
        window_ms: Some(16_384),
    };
    assert_eq!(parse_key(1, word).unwrap().quotas(), expected);
}

#[test]
fn window_code_is_decoded_according_to_the_format() {
    let cases = [
        (1, 0, Some(1)),
        (1, 31, Some(u32::MAX.into())),
        (2, 1, Some(1000)),
        (2, 14, Some(3_600_000)),
        (2, 30, Some(365 * 86_400_000)),
        (2, 31, None),
    ];
    for (version, code, expected_ms) in cases {
        let quotas = parse_key(version, MIN_QUOTA_WORD | code << 27)
            .unwrap()
            .quotas();
        assert_eq!(
            quotas.window_ms, expected_ms,
            "format {version}, code {code}"
        );
    }
}

#[test]
fn converted_key_is_interchangeable_with_the_original() {
    let original = build_key(AuthMethod::Aes, SECRET);
    for format in KeyFormat::ALL {
        let converted = original.with_format(format).unwrap();
        assert_eq!(converted.format(), format);
        assert!(converted.is_interchangeable_with(&original));
    }

    assert!(!original.is_interchangeable_with(&build_key(AuthMethod::Cookie, SECRET)));
    assert!(!original.is_interchangeable_with(&build_key(AuthMethod::Aes, [1; 32])));
}

#[test]
fn generated_keys_are_distinct_and_ids_fit_in_53_bits() {
    let first = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();
    let second = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();

    assert_ne!(first.id(), second.id());
    // These characters encode part of the secret.
    assert_ne!(first.reveal()[25..70], second.reveal()[25..70]);
    assert!(first.id().max(second.id()).0 < 1 << 53);
}

#[test]
fn parser_accepts_upper_case_byte_order_mark_and_white_space() {
    let text = build_key(AuthMethod::Cookie, SECRET).reveal();
    for variant in [text.to_uppercase(), format!("\u{feff} {}\r\n", *text)] {
        assert_eq!(variant.parse::<ApiKey>().unwrap().reveal(), text);
    }
}

#[test]
fn invalid_keys_return_specific_errors() {
    let payload = build_payload(1, MIN_QUOTA_WORD);
    let prefix = Hrp::parse("rl-aes").unwrap();
    let valid = encode_bech32("rl-aes", &payload);
    let bech32m = bech32::encode::<Bech32m>(prefix, &payload).unwrap();
    let excess_padding = payload
        .iter()
        .copied()
        .bytes_to_fes()
        .chain([Fe32::Q])
        .with_checksum::<Bech32>(&prefix)
        .chars()
        .collect();
    let version_0 = encode_bech32("rl-aes", &build_payload(0, MIN_QUOTA_WORD));
    let version_3 = encode_bech32("rl-aes", &build_payload(3, MIN_QUOTA_WORD));

    let cases = [
        (" \r\n".into(), KeyError::Empty),
        (valid[7..].into(), KeyError::Prefix),
        (encode_bech32("rl-none", &payload), KeyError::Prefix),
        (encode_bech32("rl-aes1x", &payload), KeyError::Prefix),
        (valid.replacen('q', "b", 1), KeyError::Characters),
        (valid.replacen('q', "Q", 1), KeyError::Characters),
        (valid.replacen('q', "é", 1), KeyError::Characters),
        (valid.replacen('q', "p", 1), KeyError::Checksum),
        (valid[..valid.len() - 1].into(), KeyError::Checksum),
        (bech32m, KeyError::Checksum),
        (excess_padding, KeyError::Checksum),
        (
            encode_bech32("rl-aes", &payload[..40]),
            KeyError::Length(40),
        ),
        (version_0, KeyError::Format(0)),
        (version_3, KeyError::Format(3)),
    ];
    for (text, expected) in cases {
        let error = text.parse::<ApiKey>().unwrap_err();
        assert_eq!(error, expected, "{text}");
        assert_contains_no_secret(&format!("{error} {error:?}"));
    }
}

#[test]
fn error_for_a_reserved_code_names_the_quota() {
    let cases = [
        (1, MIN_QUOTA_WORD | 25, "bucket"),
        (1, MIN_QUOTA_WORD | 25 << 5, "tracker"),
        (1, 0, "dedup TTL"),
        (1, 201 << 19, "dedup TTL"),
        (2, MIN_QUOTA_WORD, "window"),
    ];
    for (version, word, quota_name) in cases {
        let message = parse_key(version, word).unwrap_err().to_string();
        assert!(
            message.contains(&format!("{quota_name} quota")),
            "{message}"
        );
    }
}

#[test]
fn conversion_fails_if_a_quota_exceeds_the_format() {
    let quotas = Quotas {
        buckets: (1 << 24) + 1,
        ..Quotas::default()
    };
    let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V0, quotas).unwrap();

    let error = key.with_format(KeyFormat::V1).unwrap_err();
    assert!(error.to_string().contains("at most 16777216"));
}

#[test]
fn key_prefix_is_detected_inside_other_text() {
    assert!(ApiKey::occurs_in("--keys=rl-aes1qq"));
    assert!(ApiKey::occurs_in("RL-COOKIE1QQ shop"));
    assert!(!ApiKey::occurs_in("/etc/rl-aes/keys1"));
}

#[test]
fn debug_output_contains_no_secret() {
    for auth in AUTH_METHODS {
        let key = build_key(auth, SECRET);
        assert_contains_no_secret(&format!("{key:?} {:?}", Credential::new(&key)));
    }
}
