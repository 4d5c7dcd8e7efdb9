//! Reads files of this repository, and extracts the code blocks of its Markdown pages.

use std::fs;
use std::path::{Path, PathBuf};

/// Resolves `relative_path` against the repository root.
pub fn resolve_repository_path(relative_path: &str) -> PathBuf {
    let package_directory = Path::new(env!("CARGO_MANIFEST_DIR"));
    let root = package_directory.ancestors().nth(2).unwrap();
    root.join(relative_path)
}

/// Reads the text file at `relative_path` from the repository root.
#[track_caller]
pub fn read_repository_file(relative_path: &str) -> String {
    match fs::read_to_string(resolve_repository_path(relative_path)) {
        Ok(text) => text,
        Err(error) => panic!("cannot read {relative_path}: {error}"),
    }
}

/// Returns the contents of each fenced code block of `language` in the page at `page_path`.
#[track_caller]
pub fn read_code_blocks(page_path: &str, language: &str) -> Vec<String> {
    read_repository_file(page_path)
        .split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| {
            let (block, _) = rest.split_once("```").expect("unterminated code block");
            block.to_owned()
        })
        .collect()
}

/// Returns the contents of the first fenced code block of `language` in the page at `page_path`.
#[track_caller]
pub fn read_first_code_block(page_path: &str, language: &str) -> String {
    match read_code_blocks(page_path, language).into_iter().next() {
        Some(block) => block,
        None => panic!("{page_path} has no `{language}` code block"),
    }
}
