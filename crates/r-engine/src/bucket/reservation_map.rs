//! A map from grant IDs to reservations that stores a single item inline.
//!
//! Most buckets have one reservation. For them this saves two allocations, two cache misses for each
//! access, and the hashing.

use indexmap::IndexMap;
use r_wire::RequestId;

use super::reservation::Reservation;

/// Iterates in a deterministic order: that of insertion, unless an item was removed by its ID.
#[derive(Clone, Debug)]
pub enum ReservationMap {
    Inline(Option<(RequestId, Reservation)>),
    /// Has at least two items.
    Heap(IndexMap<RequestId, Reservation>),
}

impl Default for ReservationMap {
    fn default() -> Self {
        Self::Inline(None)
    }
}

impl PartialEq for ReservationMap {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(id, item)| other.get(id) == Some(item))
    }
}

impl ReservationMap {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(item) => item.is_some().into(),
            Self::Heap(map) => map.len(),
        }
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Inline(_) => 0,
            // The map stores a hash with each item, and has a table of indexes.
            Self::Heap(map) => map.capacity() * size_of::<(RequestId, Reservation, [usize; 3])>(),
        }
    }

    #[inline]
    pub fn get(&self, grant_id: RequestId) -> Option<&Reservation> {
        match self {
            Self::Inline(Some((id, reservation))) if *id == grant_id => Some(reservation),
            Self::Inline(_) => None,
            Self::Heap(map) => map.get(&grant_id),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Reservation)> {
        let (item, map) = match self {
            Self::Inline(item) => (item.as_ref(), None),
            Self::Heap(map) => (None, Some(map)),
        };
        let item = item.map(|(id, reservation)| (id, reservation));
        item.into_iter()
            .chain(map.into_iter().flatten())
            .map(|(id, reservation)| (*id, reservation))
    }

    /// Inserts `reservation`, or merges it into the existing one. Returns the previous version and
    /// the new one.
    #[inline]
    pub fn merge(
        &mut self,
        grant_id: RequestId,
        reservation: Reservation,
    ) -> (Option<Reservation>, Reservation) {
        let mut previous = None;
        let mut merged = reservation;
        let mut merge_into = |stored: &mut Reservation| {
            merged = stored.merge_with(reservation);
            previous = Some(std::mem::replace(stored, merged));
        };
        match self {
            Self::Inline(Some((id, stored))) if *id == grant_id => merge_into(stored),
            Self::Inline(Some(item)) => *self = Self::Heap([*item, (grant_id, reservation)].into()),
            Self::Inline(item) => *item = Some((grant_id, reservation)),
            Self::Heap(map) => {
                map.entry(grant_id)
                    .and_modify(merge_into)
                    .or_insert(reservation);
            }
        }
        (previous, merged)
    }

    pub fn remove(&mut self, grant_id: RequestId) {
        match self {
            Self::Inline(item) => _ = item.take_if(|(id, _)| *id == grant_id),
            Self::Heap(map) => _ = map.swap_remove(&grant_id),
        }
        self.shrink_capacity();
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Reservation) -> bool) {
        match self {
            Self::Inline(item) => _ = item.take_if(|(_, reservation)| !keep(reservation)),
            Self::Heap(map) => map.retain(|_, reservation| keep(reservation)),
        }
        self.shrink_capacity();
    }

    fn shrink_capacity(&mut self) {
        match self {
            Self::Heap(map) if map.len() < 2 => *self = Self::Inline(map.pop()),
            Self::Heap(map) if map.len() < map.capacity() / 4 => map.shrink_to(map.len() * 2),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn map_matches_a_reference_map(
            steps in prop::collection::vec((0..4_u8, 0..4_u8, 0..8_u64), 0..60),
        ) {
            let mut map = ReservationMap::default();
            let mut expected = BTreeMap::new();

            for (operation, id_byte, granted_tokens) in steps {
                let id = RequestId([id_byte; 16]);
                match operation {
                    0 => {
                        map.remove(id);
                        expected.remove(&id);
                    }
                    1 => {
                        map.retain(|item| item.granted_tokens > granted_tokens);
                        expected.retain(|_, tokens| *tokens > granted_tokens);
                    }
                    _ => {
                        let reservation = Reservation { granted_tokens, ..Reservation::default() };
                        let (previous, merged) = map.merge(id, reservation);
                        let old_tokens = expected.insert(id, merged.granted_tokens);
                        prop_assert_eq!(previous.map(|item| item.granted_tokens), old_tokens);
                        prop_assert_eq!(Some(merged.granted_tokens), old_tokens.max(Some(granted_tokens)));
                    }
                }

                let actual: BTreeMap<_, _> =
                    map.iter().map(|(id, item)| (id, item.granted_tokens)).collect();
                prop_assert_eq!(&actual, &expected);
                prop_assert_eq!(map.len(), expected.len());
                prop_assert_eq!(map.get(id).is_some(), expected.contains_key(&id));
                prop_assert_eq!(map.heap_bytes() > 0, expected.len() > 1);
            }
        }
    }
}
