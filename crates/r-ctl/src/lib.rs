//! The command-line tool for operators. Its manual is `docs/reference/r-ctl.md` in the repository.

mod bucket_args;
mod cli;
mod commands;
mod connection;
mod inspect;
mod key_parts;
mod output;
mod summary;
mod tracker_args;
mod value_parsers;

pub use cli::{command, main};
// Public only for the test that compares the remedies with the settings of `r-server`.
#[doc(hidden)]
pub use commands::doctor::list_remedies;

// Public only for the fuzz target of the same name.
#[doc(hidden)]
pub mod search {
    pub use crate::commands::console::search::{Subject, derive_row_search, parse_search};
    pub use crate::commands::explain::CallerQuery;
}
