//! Writes a target's initial corpus.

use std::fs;
use std::path::Path;

/// Writes `seeds` to the directory that `cargo fuzz` uses as the corpus of `target`.
pub fn write_seed_corpus(target: &str, seeds: Vec<Vec<u8>>) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("corpus/{target}"));
    fs::create_dir_all(&directory).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(directory.join(format!("seed-{index}")), seed).unwrap();
    }
}
