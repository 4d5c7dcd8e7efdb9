//! The error of a DNS lookup.

use hickory_resolver::net::NetError;
use hickory_resolver::proto::rr::Name;

/// Why a DNS lookup returned no usable records.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    /// The name does not exist, or has no records of the requested type.
    #[error("{name}: no such DNS records")]
    NoRecords {
        /// The name that was queried.
        name: String,
    },
    /// The query failed, for example with a timeout or an error response.
    #[error("{name}: {cause}")]
    Failed {
        /// The name that was queried.
        name: String,
        /// The resolver's error message.
        cause: String,
    },
    /// SRV records exist, but no target has `s-<server ID>` as its first label.
    #[error("{name}: no SRV target is named s-<server ID>")]
    NoValidTarget {
        /// The name that was queried.
        name: String,
    },
    /// The resolver could not be created, for example because `/etc/resolv.conf` is unreadable.
    #[error("cannot load the DNS settings: {cause}")]
    Settings {
        /// The resolver's error message.
        cause: String,
    },
}

impl LookupError {
    /// Classifies the `error` of a query for `name`.
    pub(super) fn from_query_error(name: &Name, error: &NetError) -> Self {
        let name = name.to_ascii();
        if error.is_no_records_found() {
            Self::NoRecords { name }
        } else {
            let cause = error.to_string();
            Self::Failed { name, cause }
        }
    }
}
