//! Generates API keys with non-default quotas.

use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};

/// Generates an AES key of format 1 with `quotas`, rounded up to what the format can encode.
pub fn generate_key_with_quotas(quotas: Quotas) -> ApiKey {
    ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, quotas).unwrap()
}

/// Generates a key whose longest allowed window is 512 ms, so a per-second bucket is invalid.
pub fn generate_subsecond_window_key() -> ApiKey {
    let quotas = Quotas {
        window_ms: Some(512),
        ..Quotas::default()
    };
    let key = generate_key_with_quotas(quotas);
    assert_eq!(key.quotas().window_ms, quotas.window_ms);
    key
}
