//! The categories under which datagrams and decisions are counted.

use strum::{EnumCount, IntoStaticStr, VariantArray};

/// The result of handling a datagram. Each datagram is counted under exactly one outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// A request was granted.
    Granted,
    /// A request was refused, or a native PDU changed nothing.
    Refused,
    /// A latency report was accepted.
    Reported,
    /// A refund, a reset or a record was applied.
    Amended,
    /// A duplicate was sent the cached reply.
    #[strum(serialize = "repeated")]
    DuplicateReplied,
    /// A duplicate was dropped without a reply, for one of these reasons:
    ///
    /// - No reply is cached: its dedup TTL has passed, it is a report, or the original was imported
    ///   from a peer.
    /// - The cached reply is larger than the duplicate.
    /// - It was queued behind the original in a backlog, or an older node sheds its tenant.
    #[strum(serialize = "duplicate")]
    DuplicateDropped,
    /// The datagram could not be decoded.
    Malformed,
    /// The key ID is not in the keyring.
    UnknownKey,
    /// The datagram's auth method differs from the key's.
    WrongAuthType,
    /// Authentication failed: the secret is wrong or the datagram was modified.
    NotAuthentic,
    /// The timestamp is too far from this node's wall clock.
    StaleTimestamp,
    /// The tenant's dedup entries for this timestamp were evicted, so a duplicate could not be
    /// detected.
    #[strum(serialize = "forgotten")]
    Evicted,
    /// The node was overloaded, and the request ID was outside the tenant's admit fraction.
    Shed,
    /// The request waited in the queue past its deadline, and was not charged.
    Expired,
    /// The node was cold, and left the request to other nodes unless the client replays it.
    Deferred,
    /// A query for heavy hitters was answered, or a list of their names was accepted.
    Top,
    /// A query for heavy hitters exceeded their rate limit.
    TopLimited,
}

impl Outcome {
    /// Every outcome, in declaration order.
    pub const ALL: [Self; Self::COUNT] = *Self::VARIANTS.as_array().unwrap();

    /// Returns the name used in logs and metrics.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The result of deciding a request. If a refusal has several causes, the greatest one is counted.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumCount, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// The request was granted.
    Granted,
    /// A bucket had too few tokens left.
    OverLimit,
    /// A guard's latency was at or above its threshold.
    Guard,
    /// A new bucket or lease would have exceeded the tenant's quota or memory limit.
    NoRoom,
    /// The cost exceeded the limit, or the limit or window was not allowed.
    NeverFits,
}

impl Verdict {
    /// Every verdict, in declaration order.
    pub const ALL: [Self; Self::COUNT] = *Self::VARIANTS.as_array().unwrap();

    /// Returns the name used in logs and metrics.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_the_documented_metric_labels() {
        assert_eq!(
            Outcome::ALL.map(Outcome::as_str).join(" "),
            "granted refused reported amended repeated duplicate malformed unknown_key \
             wrong_auth_type not_authentic stale_timestamp forgotten shed expired deferred top \
             top_limited"
        );
        assert_eq!(
            Verdict::ALL.map(Verdict::as_str).join(" "),
            "granted over_limit guard no_room never_fits"
        );
    }
}
