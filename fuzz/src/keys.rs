//! Fuzzes the API key parser and the keys file parser.

use std::fs;
use std::ops::Range;
use std::path::Path;

use bech32::{Bech32, Hrp};
use r_server::KeysFile;
use r_wire::{ApiKey, KeyFormat};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::messages::TestKey;
use crate::node::Node;
use crate::script::{decode_steps, encode_steps};

/// These characters of an encoded key are part of its secret, for every prefix and format.
const SECRET_CHARACTERS: Range<usize> = 30..50;

/// Each step produces text, which is parsed as a key and appended to the keys file.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    /// The payload is the text.
    Text,
    /// The payload is encoded as Bech32, with a valid prefix and checksum.
    Bech32Payload { is_cookie: bool },
}

/// One line of a valid keys file.
#[derive(Debug, PartialEq)]
struct KeyEntry {
    key: String,
    tenant: String,
}

/// Checks that keys round-trip, that a BOM and CRLF line endings do not change how a file parses,
/// and that no error message contains a secret.
pub fn run_input(input: &[u8]) -> usize {
    let mut contents = Vec::new();
    let mut secrets = Vec::new();
    for (step, payload) in decode_steps(input) {
        let text = match step {
            Step::Text => payload.to_vec(),
            Step::Bech32Payload { is_cookie } => {
                let prefix = Hrp::parse_unchecked(if is_cookie { "rl-cookie" } else { "rl-aes" });
                let encoded = bech32::encode::<Bech32>(prefix, payload);
                encoded.unwrap_or_default().into()
            }
        };
        secrets.extend(check_key(&String::from_utf8_lossy(&text)));
        contents.extend(text);
    }

    let file = NamedTempFile::new().unwrap();
    let result = load_keys_file(file.path(), &contents);
    if let Ok(text) = str::from_utf8(&contents)
        && !text.contains('\r')
    {
        let windows_text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(load_keys_file(file.path(), windows_text.as_bytes()), result);
    }

    match result {
        Ok(entries) => {
            for KeyEntry { tenant, .. } in &entries {
                assert!(!ApiKey::occurs_in(tenant) && !tenant.contains(char::is_control));
            }
            entries.len()
        }
        Err(message) => {
            let has_secret = secrets.iter().any(|secret| message.contains(secret));
            assert!(!has_secret, "{message}");
            0
        }
    }
}

/// Returns two files with every type of key and line: one from Bech32 payloads, and one as text.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let mut payload_steps = vec![(Step::Text, "# Our keys\n\n".into())];
    let mut text_steps = Vec::new();

    let line_endings = [" shop\n", "\tshop # new\n", ""];
    for (key, line_ending) in TestKey::ALL.into_iter().zip(line_endings) {
        let encoded = key.to_api_key().reveal();
        let (_, payload) = bech32::decode(&encoded).unwrap();
        let is_cookie = key == TestKey::B;

        payload_steps.push((Step::Bech32Payload { is_cookie }, payload));
        payload_steps.push((Step::Text, line_ending.into()));
        text_steps.push((Step::Text, encoded.to_uppercase().into()));
        text_steps.push((Step::Text, line_ending.into()));
    }
    vec![encode_steps(payload_steps), encode_steps(text_steps)]
}

/// Writes `contents` to `path`, and installs that file in a new engine. Returns its entries, or the
/// complete error message.
fn load_keys_file(path: &Path, contents: &[u8]) -> Result<Vec<KeyEntry>, String> {
    fs::write(path, contents).unwrap();
    let keys = KeysFile::read(path).map_err(|error| format!("{error:#}"))?;
    keys.install(&Node::new(1).engine)
        .map_err(|error| format!("{error:#}"))?;

    let entries = keys.iter().map(|tenant_key| KeyEntry {
        key: tenant_key.key.reveal().to_string(),
        tenant: tenant_key.tenant.clone(),
    });
    Ok(entries.collect())
}

/// If `text` is a key, asserts that it round-trips in every format and returns part of its secret.
fn check_key(text: &str) -> Option<String> {
    let key: ApiKey = text.parse().ok()?;
    let encoded = key.reveal();
    assert_eq!(
        *encoded,
        text.trim_start_matches('\u{feff}').trim().to_lowercase()
    );
    assert!(ApiKey::occurs_in(text));

    for converted in KeyFormat::ALL
        .into_iter()
        .flat_map(|format| key.with_format(format))
    {
        let decoded: ApiKey = converted.reveal().parse().unwrap();
        assert!(decoded.is_interchangeable_with(&key));
        assert_eq!(decoded.quotas(), converted.quotas());
        assert!(decoded.quotas().buckets >= key.quotas().buckets);
    }
    Some(encoded[SECRET_CHARACTERS].to_owned())
}
