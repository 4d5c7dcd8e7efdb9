//! The variants of the protocol that different releases of the official clients use.

/// One of the protocol's three variants. A server replies in the dialect of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    /// The oldest. Guards and samples have a `buffer_size` field. Windows are in milliseconds.
    A,
    /// Used by the published Python and Rust clients. Windows are in milliseconds.
    B,
    /// The newest. It has its own request and reply PDU types. Windows are in units of 10 ms.
    T,
}

impl Dialect {
    /// Every dialect, oldest first.
    pub const ALL: [Self; 3] = [Self::A, Self::B, Self::T];

    /// The number of milliseconds in one unit of a window field.
    pub const fn window_unit_ms(self) -> u64 {
        match self {
            Self::A | Self::B => 1,
            Self::T => 10,
        }
    }

    /// Converts `ms` to the unit of a window field, rounding up.
    #[inline]
    pub const fn ms_to_window_units(self, ms: u64) -> u64 {
        // Matching keeps the divisor constant, so the division compiles to a multiplication.
        match self {
            Self::A | Self::B => ms,
            Self::T => ms.div_ceil(Self::T.window_unit_ms()),
        }
    }

    /// The longest window that a request in this dialect may have.
    pub const fn max_window_ms(self) -> u64 {
        match self {
            Self::A | Self::B => u32::MAX as u64,
            Self::T => 365 * 24 * 60 * 60 * 1000,
        }
    }

    /// Whether a tracker's encoding and ID include `buffer_size`.
    pub(crate) const fn has_buffer_size(self) -> bool {
        matches!(self, Self::A)
    }
}
