//! Detects a peer that has the same server ID as this node.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use r_engine::LocalTime;
use r_fleet::PeerStatus;
use r_wire::ServerId;

/// How long a duplicate is tolerated, because a node may briefly run beside its replacement.
const GRACE_PERIOD_US: u64 = 5_000_000;

/// Tracks the responding peers that have this node's server ID.
#[derive(Default)]
pub struct DuplicateIdDetector {
    /// By the peer's incarnation.
    duplicates: BTreeMap<u64, Duplicate>,
}

struct Duplicate {
    first_seen_at: LocalTime,
    is_reported: bool,
}

impl DuplicateIdDetector {
    /// Returns the `peers` that have responded with `own_id` for `GRACE_PERIOD_US`, and that no
    /// earlier call has returned.
    pub fn detect_duplicates(
        &mut self,
        own_id: ServerId,
        peers: &[PeerStatus],
        now: LocalTime,
    ) -> Vec<SocketAddr> {
        let addresses_by_incarnation: BTreeMap<u64, SocketAddr> = peers
            .iter()
            .filter(|peer| peer.phase.is_some())
            .filter_map(|peer| {
                let identity = peer.identity.as_ref()?;
                (identity.server_id == own_id).then_some((identity.incarnation, peer.address))
            })
            .collect();
        self.duplicates
            .retain(|incarnation, _| addresses_by_incarnation.contains_key(incarnation));

        let mut new_duplicates = Vec::new();
        for (incarnation, address) in addresses_by_incarnation {
            let duplicate = self.duplicates.entry(incarnation).or_insert(Duplicate {
                first_seen_at: now,
                is_reported: false,
            });
            if !duplicate.is_reported && now >= duplicate.first_seen_at + GRACE_PERIOD_US {
                duplicate.is_reported = true;
                new_duplicates.push(address);
            }
        }
        new_duplicates
    }
}

#[cfg(test)]
mod tests {
    use r_fleet::{Identity, Phase};

    use super::*;

    const OWN_ID: ServerId = ServerId(7);

    /// Observes a peer in each of `phases`, one grace period apart, and returns the number of
    /// duplicates reported each time.
    fn count_reports(peer_id: ServerId, phases: [Option<Phase>; 3]) -> [usize; 3] {
        let mut detector = DuplicateIdDetector::default();
        let mut now = LocalTime::ZERO;
        phases.map(|phase| {
            let peer = PeerStatus {
                address: ([127, 0, 0, 1], 1).into(),
                identity: Some(Identity {
                    server_id: peer_id,
                    incarnation: 2,
                    addresses: Vec::new(),
                }),
                phase,
                is_cold: false,
                failure: None,
                synced_at: None,
            };
            let report_count = detector.detect_duplicates(OWN_ID, &[peer], now).len();
            now += GRACE_PERIOD_US;
            report_count
        })
    }

    #[test]
    fn duplicate_id_is_reported_once_after_the_grace_period() {
        let serving = Some(Phase::Serving);
        assert_eq!(count_reports(OWN_ID, [serving; 3]), [0, 1, 0]);
        assert_eq!(count_reports(OWN_ID, [serving, None, None]), [0, 0, 0]);
        assert_eq!(count_reports(ServerId(8), [serving; 3]), [0, 0, 0]);
    }
}
