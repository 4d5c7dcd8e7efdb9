//! The access tokens that authenticate the gateway's callers. No error message contains a token.

use std::path::Path;

use anyhow::{Result, ensure};
use r_client::ApiKey;
use r_service::secret_file::{iter_lines, read_secret_file};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

/// The minimum length of a token, which is the gateway's shortest secret.
pub const MIN_TOKEN_BYTES: usize = 16;
const TOKEN_VARIABLE: &str = "R_GATEWAY_TOKEN";

/// The accepted tokens. There are several during a rotation. If there are none, callers are not
/// authenticated.
pub struct AccessTokens(Vec<Zeroizing<String>>);

impl AccessTokens {
    /// Reads the tokens from `token_file`, or from `R_GATEWAY_TOKEN` if it is `None`.
    pub fn load(token_file: Option<&Path>) -> Result<Self> {
        let Some(path) = token_file else {
            let text = read_secret_variable(TOKEN_VARIABLE);
            return Self::from_lines(iter_lines(&text).map(|(_, line)| line), TOKEN_VARIABLE);
        };

        let source = path.display().to_string();
        let text = read_secret_file(path, "token", MIN_TOKEN_BYTES)?;
        let lines = iter_lines(&text)
            .map(|(_, line)| line)
            .filter(|line| !line.starts_with('#'));
        let tokens = Self::from_lines(lines, &source)?;
        ensure!(!tokens.is_empty(), "{source} contains no token");
        Ok(tokens)
    }

    /// Validates each line as a token. `source` names the file or variable in errors.
    fn from_lines<'a>(lines: impl Iterator<Item = &'a str>, source: &str) -> Result<Self> {
        let mut tokens = Vec::new();
        for token in lines {
            ensure!(
                !ApiKey::occurs_in(token),
                "{source} contains an API key, which callers would send in plaintext"
            );
            ensure!(
                token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic()),
                "{source}: a token must be {MIN_TOKEN_BYTES} or more printable ASCII characters \
                 with no spaces; generate one with `r-ctl secret new`"
            );
            tokens.push(Zeroizing::new(token.to_owned()));
        }
        Ok(Self(tokens))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Compares `candidate` with each token in constant time.
    pub fn contains(&self, candidate: &[u8]) -> bool {
        self.0
            .iter()
            .any(|token| token.as_bytes().ct_eq(candidate).into())
    }
}

/// Returns the value of the environment variable `name`, or an empty string if it is not set.
pub fn read_secret_variable(name: &str) -> Zeroizing<String> {
    let value = std::env::var_os(name).unwrap_or_default();
    Zeroizing::new(value.to_string_lossy().into_owned())
}
