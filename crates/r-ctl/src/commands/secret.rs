//! `r-ctl secret`: generates fleet secrets.

use anyhow::Result;
use zeroize::Zeroizing;

use crate::output::print_line;

const SECRET_BYTES: usize = 32;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Generate and print a secret for the file that `r-server run --fleet-secret` reads.
    New,
}

pub fn run(Command::New: Command) -> Result<()> {
    let mut secret = Zeroizing::new([0; SECRET_BYTES]);
    getrandom::fill(secret.as_mut_slice())?;

    let encoded = Zeroizing::new(hex::encode(secret.as_slice()));
    print_line(encoded.as_str())
}
