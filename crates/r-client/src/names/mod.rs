//! The redaction of bucket names for logs and for [`report_keys`](crate::Builder::report_keys).

// `table` counts the calls that a `sampler` selects in a `frequent_items` summary for each minute.
// `remote::names` asks the fleet which listed IDs lack a name, and sends those from `table`.

mod frequent_items;
mod redaction;
mod sampler;
mod table;

pub use redaction::{REDACTED, get_public_value, redact_name};
#[doc(hidden)]
pub use table::NameFormatter;
pub(crate) use table::NameTable;
