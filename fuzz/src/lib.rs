//! Fuzz targets for the workspace's parsers. `README.md` explains how to run them.
//!
//! Each public module is one target, with two functions:
//!
//! - `run_input` panics if the input violates an invariant. Otherwise it returns how many parts of
//!   the input the code under test accepted.
//! - `generate_seeds` returns valid inputs for the initial corpus.

mod client;
mod corpus;
pub mod datagrams;
pub mod envoy;
pub mod frames;
pub mod keys;
mod messages;
mod node;
pub mod peer;
pub mod replies;
pub mod rules;
mod script;
pub mod search;
pub mod snapshot;
mod storage;
#[cfg(test)]
mod tests;
pub mod web;

pub use corpus::write_seed_corpus;

/// Defines the entry point of a target's binary. Under `cargo fuzz` that is the fuzzer. In other
/// builds it runs the input files that are named on the command line.
#[macro_export]
macro_rules! main {
    ($target:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(
            init: r_fuzz::write_seed_corpus(stringify!($target), r_fuzz::$target::generate_seeds()),
            |input: &[u8]| {
                r_fuzz::$target::run_input(input);
            }
        );

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args().skip(1) {
                let accepted_count = r_fuzz::$target::run_input(&std::fs::read(&path)?);
                println!("{path}: {accepted_count} parts accepted");
            }
            Ok(())
        }
    };
}
