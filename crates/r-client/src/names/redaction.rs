//! Removes what may be a secret from a name, before it is logged or sent to the fleet.

/// Replaces text that may be a secret.
pub const REDACTED: &str = "<redacted>";

/// A word that ends with one of these precedes a secret.
const SECRET_SUFFIXES: &[&str] = &[
    "authorization",
    "bearer",
    "code",
    "cookie",
    "credential",
    "jwt",
    "key",
    "otp",
    "passwd",
    "password",
    "secret",
    "session",
    "signature",
    "token",
];
/// These precede a secret only as whole words.
const SECRET_WORDS: &[&str] = &["pass", "pin", "pw", "pwd", "sid", "sig", "sk"];
/// The name of a field that contains one of these, or of `SECRET_SUFFIXES`, has a secret value.
const SECRET_FIELD_STEMS: &[&str] = &["auth", "csrf", "nonce", "sess", "ticket"];

/// The length of a group in an IPv6 address.
const MAX_ARBITRARY_WORD_CHARS: usize = 4;
/// The length of `OPTIONS`.
const MAX_UPPERCASE_WORD_CHARS: usize = 7;
/// A random token has at least 16 characters.
const MAX_WORD_CHARS: usize = 15;
const MAX_NUMBER_DIGITS: usize = 12;
/// A UUID, a licence key or a card number has at least this many groups.
const MIN_GROUP_COUNT: usize = 4;
const MIN_GROUP_CHARS: usize = 4;

/// Returns `name` as text, with everything from the first possible secret replaced by [`REDACTED`].
///
/// A possible secret is whatever follows a word such as `token`, `key` or `password`, any word that
/// is neither a short number nor an ordinary word, and a series of groups such as a UUID.
///
/// ```
/// # use r_client::names::redact_name;
/// assert_eq!(redact_name(b"login:customer-42"), "login:customer-42");
/// assert_eq!(redact_name(b"api-key:letmein"), "api-key:<redacted>");
/// assert_eq!(redact_name(b"upload:9fQ2xLp07Tz"), "upload:<redacted>");
/// ```
pub fn redact_name(name: &[u8]) -> String {
    let text = name.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let public_len = find_secret_offset(text).unwrap_or(text.len());
    let suffix = if public_len < name.len() {
        REDACTED
    } else {
        ""
    };
    [&text[..public_len], suffix].concat()
}

/// Returns the `value` of a header, parameter or other field as text, unless it or `field_name`
/// suggests that it is a secret.
pub fn get_public_value<'a>(field_name: &str, value: &'a [u8]) -> Option<&'a str> {
    let field_name = field_name.to_ascii_lowercase();
    let mut stems = SECRET_SUFFIXES.iter().chain(SECRET_FIELD_STEMS);
    let is_secret_field = stems.any(|stem| field_name.contains(stem))
        || field_name.split(is_separator).any(precedes_secret);
    let text = str::from_utf8(value).ok()?;
    (!is_secret_field && find_secret_offset(text).is_none()).then_some(text)
}

/// Returns the offset of the first possible secret in `text`.
fn find_secret_offset(text: &str) -> Option<usize> {
    let mut offset = 0;
    for segment in text.split_inclusive(is_separator) {
        let word = segment.trim_end_matches(is_separator);
        let stem = word.trim_end_matches(|character: char| character.is_ascii_digit());
        if !is_ordinary_word(word, stem) || starts_with_groups(&text[offset..]) {
            return Some(offset);
        }
        if precedes_secret(stem) {
            let public_text = if stem == word { segment } else { stem };
            return Some(offset + public_text.len()).filter(|&offset| offset < text.len());
        }
        offset += segment.len();
    }
    None
}

/// Returns whether `text` starts like a UUID, a licence key or a card number, each of whose groups
/// may look like an ordinary word.
fn starts_with_groups(mut text: &str) -> bool {
    (0..MIN_GROUP_COUNT).all(|_| {
        let (group, rest) = text.split_at(text.find(is_separator).unwrap_or(text.len()));
        text = rest.strip_prefix(['-', ' ']).unwrap_or_default();
        let is_hexadecimal = group.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_uppercase = group
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'Z'));
        group.len() >= MIN_GROUP_CHARS && (is_hexadecimal || is_uppercase)
    })
}

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric()
}

fn precedes_secret(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    SECRET_WORDS.contains(&word.as_str())
        || SECRET_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
}

/// Returns whether `word`, which is `stem` followed by digits, is unlike a part of a random token.
fn is_ordinary_word(word: &str, stem: &str) -> bool {
    let char_count = word.chars().count();
    if char_count <= MAX_ARBITRARY_WORD_CHARS {
        return true;
    }
    if char_count > MAX_WORD_CHARS
        || word.len() - stem.len() > MAX_NUMBER_DIGITS
        || !stem.chars().all(char::is_alphabetic)
    {
        return false;
    }

    let is_uppercase: Vec<bool> = stem.chars().map(char::is_uppercase).collect();
    let is_camel_case = is_uppercase
        .windows(3)
        .all(|window| window.iter().filter(|&&is_upper| is_upper).count() <= 1);
    is_camel_case
        || (is_uppercase.len() <= MAX_UPPERCASE_WORD_CHARS && !is_uppercase.contains(&false))
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::distr::{Alphanumeric, SampleString};
    use rand::rngs::StdRng;

    use super::*;

    #[test]
    fn ordinary_names_are_unchanged() {
        for name in [
            "",
            "login:42",
            "tokens:customer42",
            "sendEmail/alice@example.com",
            "DELETE /v1/users/123456789012",
            "ip:192.0.2.1 2001:db8:aa00::1",
            "client:Müller",
            "refresh-token",
            "team-blue-east-prod:2030-01-31",
            "ip:2001:0db8:aa00:1234::",
        ] {
            assert_eq!(redact_name(name.as_bytes()), name);
        }
    }

    #[test]
    fn possible_secret_is_redacted_with_all_that_follows() {
        for (name, expected_prefix) in [
            (&b"token:letmein:42"[..], "token:"),
            (b"X-ApiKey=a", "X-ApiKey="),
            (b"otp123456", "otp"),
            (b"Bearer abc", "Bearer "),
            (b"api:sk_live_abc", "api:sk_"),
            (b"api:550e8400-e29b-41d4-a716-446655440000", "api:"),
            (b"api:eyJhbGciOiJIUzI1NiJ9.e30.abc", "api:"),
            (b"api:abcdefghijklmnop", "api:"),
            (b"user-abcd1234-e29b-41d4-a716-446655440000", "user-"),
            (b"licence:X7QP-M2ZK-9RTW-B4HN", "licence:"),
            (b"card:4111 1111 1111 1111", "card:"),
            (b"card:4111111111111111", "card:"),
            (b"raw:\xff\x01", "raw:"),
        ] {
            assert_eq!(redact_name(name), format!("{expected_prefix}{REDACTED}"));
        }
    }

    #[test]
    fn random_tokens_are_redacted() {
        let mut rng = StdRng::seed_from_u64(1);
        for length in (16..64).cycle().take(10_000) {
            let name = format!("api:{}", Alphanumeric.sample_string(&mut rng, length));
            assert_eq!(redact_name(name.as_bytes()), "api:<redacted>");
        }
    }

    #[test]
    fn field_is_secret_by_its_name_or_its_value() {
        assert_eq!(get_public_value("x-tenant-id", b"acme"), Some("acme"));
        assert_eq!(get_public_value("x-tenant-id", b"9fQ2xLp07Tz"), None);
        for field_name in ["Authorization", "cookie", "X-API-Key", "JSESSIONID", "sig"] {
            assert_eq!(get_public_value(field_name, b"acme"), None, "{field_name}");
        }
    }
}
