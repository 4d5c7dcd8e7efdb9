//! `r-ctl` as a process: its arguments, output and exit codes.

mod mock_http;
pub mod runner;
mod terminal;

mod budgets;
mod calls;
mod dns;
mod doctor;
mod documentation;
mod explain;
mod keys;
mod output_errors;
mod overload;
mod remedies;
mod status;
mod top;
