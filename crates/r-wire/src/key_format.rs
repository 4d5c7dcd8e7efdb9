//! The versions of an API key's encoding.

use crate::dialect::Dialect;

/// The version of a key's encoding. Each official client accepts exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyFormat {
    /// Has no version byte and no window quota.
    V0,
    /// Accepted by the published Python and Rust clients.
    V1,
    /// Accepted by the newest official clients.
    V2,
}

impl KeyFormat {
    /// Every format, oldest first.
    pub const ALL: [Self; 3] = [Self::V0, Self::V1, Self::V2];

    /// The version number: 0, 1 or 2.
    pub const fn number(self) -> u8 {
        self as u8
    }

    /// The dialect of the clients that accept this format.
    pub const fn dialect(self) -> Dialect {
        match self {
            Self::V0 => Dialect::A,
            Self::V1 => Dialect::B,
            Self::V2 => Dialect::T,
        }
    }
}
