//! Runs each target on its seeds, on its regression inputs and on deterministic mutations of both.

use std::ops::Range;
use std::path::Path;
use std::{fs, panic};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const MUTATION_COUNT: usize = 300;

macro_rules! test_targets {
    ($($target:ident),+) => {$(
        mod $target {
            use crate::$target::{generate_seeds, run_input};

            #[test]
            fn invariants_hold_for_seeds_findings_and_mutations() {
                super::check_target(stringify!($target), run_input, generate_seeds());
            }
        }
    )+};
}

test_targets!(
    datagrams, envoy, frames, keys, peer, replies, rules, search, snapshot, web
);

fn check_target(target: &str, run_input: fn(&[u8]) -> usize, mut inputs: Vec<Vec<u8>>) {
    for (index, seed) in inputs.iter().enumerate() {
        assert!(run_input(seed) > 0, "no part of seed {index} is accepted");
    }

    let findings_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings");
    for entry in findings_directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension() == Some(target.as_ref()) {
            let input = fs::read(&path).unwrap();
            let result = panic::catch_unwind(|| run_input(&input));
            assert!(result.is_ok(), "failed on {path:?}");
            inputs.push(input);
        }
    }

    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..MUTATION_COUNT {
        let input = generate_mutation(&inputs, &mut rng);
        let result = panic::catch_unwind(|| run_input(&input));
        assert!(result.is_ok(), "failed on b\"{}\"", input.escape_ascii());
    }
}

/// Returns one of `inputs` with one to four random edits.
fn generate_mutation(inputs: &[Vec<u8>], rng: &mut StdRng) -> Vec<u8> {
    let mut input = inputs.choose(rng).unwrap().clone();
    for _ in 0..rng.random_range(1..=4) {
        let range = choose_range(&input, 8, rng);
        let other_input = inputs.choose(rng).unwrap();
        match rng.random_range(0..5) {
            0 => input[range].fill(0),
            1 => input[range].fill(u8::MAX),
            2 => rng.fill(&mut input[range]),
            3 => drop(input.drain(range)),
            _ => {
                let replacement = &other_input[choose_range(other_input, 200, rng)];
                input.splice(range, replacement.iter().copied());
            }
        }
    }
    input
}

fn choose_range(bytes: &[u8], max_length: usize, rng: &mut StdRng) -> Range<usize> {
    let start = rng.random_range(0..=bytes.len());
    start..bytes.len().min(start + rng.random_range(1..=max_length))
}
