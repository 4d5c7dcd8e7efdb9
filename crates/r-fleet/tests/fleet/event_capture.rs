//! Collects the `tracing` events of the current test.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing::Level;

thread_local! {
    static OUTPUT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct ThreadLocalWriter;

impl io::Write for ThreadLocalWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        OUTPUT.with_borrow_mut(|output| output.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Installs the subscriber. It is global because `tracing` caches whether an event is enabled for
/// the whole process, so a test without a subscriber could disable another test's events.
pub fn install_subscriber() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing_subscriber::fmt()
            .with_max_level(Level::DEBUG)
            .with_writer(|| ThreadLocalWriter)
            .with_ansi(false)
            .with_level(false)
            .with_target(false)
            .without_time()
            .init();
    });
}

/// Returns the events at debug level and above since the last call, as `message field=value ...`.
pub fn take_events() -> Vec<String> {
    let output = String::from_utf8(OUTPUT.take()).unwrap();
    output.lines().map(|line| line.trim().to_owned()).collect()
}

/// Asserts that the events since the last call match `patterns`, one for one. In a pattern, `*`
/// matches any text.
#[track_caller]
pub fn assert_events(patterns: &[&str]) {
    let events = take_events();
    let is_match = events.len() == patterns.len()
        && std::iter::zip(&events, patterns).all(|(event, pattern)| matches_glob(event, pattern));
    assert!(is_match, "expected {patterns:#?}, found {events:#?}");
}

fn matches_glob(text: &str, pattern: &str) -> bool {
    let Some((prefix, pattern_rest)) = pattern.split_once('*') else {
        return text == pattern;
    };
    text.strip_prefix(prefix).is_some_and(|rest| {
        (0..=rest.len()).any(|start| matches_glob(&rest[start..], pattern_rest))
    })
}
