//! Step 1 of the packet path: look up the key, shed, authenticate, check the timestamp and decode.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use r_wire::top::{Table, TopMessage};
use r_wire::{Amendment, Header, KeyId, MAX_DATAGRAM_BYTES, Message, OpenError, RequestId};

use crate::admit_fraction::AdmitFraction;
use crate::decide::{ResourceRef, resolve_message};
use crate::dedup::DedupKey;
use crate::engine::Engine;
use crate::keyring::{KeyEntry, Keyring};
use crate::outcome::Outcome;
use crate::time::{LocalTime, Now};

/// Why a datagram leaves the packet path before it is deduplicated.
pub enum DropCause<'k, 'd> {
    Shed {
        tenant_index: u16,
    },
    Rejected(Outcome),
    /// It is not dropped, but passed to `top.rs`.
    Top(TopDatagram<'k, 'd>),
}

impl From<Outcome> for DropCause<'_, '_> {
    fn from(outcome: Outcome) -> Self {
        Self::Rejected(outcome)
    }
}

/// A datagram that is authentic, fresh and well-formed.
pub struct OpenedDatagram<'k, 'd> {
    pub key: &'k KeyEntry,
    pub header: Header,
    /// The decrypted PDU, which `message` is decoded from.
    pub pdu: &'d [u8],
    pub message: Message<'d>,
    pub arrived_at: LocalTime,
    /// The tenant's admit fraction when the datagram was opened.
    pub admit_fraction: AdmitFraction,
    pub fingerprint: u64,
    pub dedup_key: DedupKey,
    /// The range of this datagram's resources within those of its group.
    pub resource_range: Range<usize>,
}

impl OpenedDatagram<'_, '_> {
    /// Returns whether only an older node replies to this datagram. See `overload/limits.rs`.
    #[inline]
    pub fn is_reply_withheld(&self, now: LocalTime) -> bool {
        self.key.tenant.withholds_replies(now) && self.message.has_admission_request()
    }
}

/// An authentic and fresh message about heavy hitters.
pub struct TopDatagram<'k, 'd> {
    pub key: &'k KeyEntry,
    pub request_id: RequestId,
    pub message: TopMessage<'d>,
    pub pdu_bytes: usize,
    pub admit_fraction: AdmitFraction,
}

impl TopDatagram<'_, '_> {
    /// The tables must be readable under overload, so those queries have a rate limit instead.
    pub fn is_sheddable(&self) -> bool {
        !matches!(self.message, TopMessage::Query(query) if query.table != Table::Unnamed)
    }
}

/// Opens `datagram` in place. Appends the resources of its requests to `resources`.
///
/// # Errors
///
/// Returns the cause under which to count a datagram that must be dropped.
#[inline]
pub fn open_datagram<'k, 'd>(
    engine: &Engine,
    keyring: &'k Keyring,
    datagram: &'d mut [u8],
    arrived_at: LocalTime,
    now: Now,
    resources: &mut Vec<ResourceRef>,
) -> Result<OpenedDatagram<'k, 'd>, DropCause<'k, 'd>> {
    let header = Header::decode(datagram).map_err(|_| Outcome::Malformed)?;
    let key = keyring
        .get(KeyId(header.sender))
        .ok_or(Outcome::UnknownKey)?;
    let tenant_index = key.tenant.index;

    // Amendments are never shed, so a datagram that has the size of one must be decrypted first.
    let admit_fraction = key.tenant.admit_fraction();
    let is_admitted = admit_fraction.admits(header.request_id);
    if !is_admitted && !has_amendment_size(key, datagram) {
        return Err(DropCause::Shed { tenant_index });
    }

    let fingerprint = key.tenant.compute_fingerprint(header.request_id);
    let dedup_key = engine.dedup.make_key(tenant_index, fingerprint);
    let pdu = key.credential.open(datagram).map_err(|error| match error {
        OpenError::WrongAuthType => Outcome::WrongAuthType,
        OpenError::NotAuthentic => Outcome::NotAuthentic,
    })?;
    if !engine.is_fresh(header.timestamp_ms, now) {
        return Err(record_stale_timestamp(engine, header.timestamp_ms, arrived_at, now).into());
    }
    let Ok(message) = Message::decode(pdu) else {
        return Err(decode_top_message(
            key,
            header.request_id,
            pdu,
            admit_fraction,
        ));
    };
    if !is_admitted && !message.has_only_amendments() {
        return Err(DropCause::Shed { tenant_index });
    }

    let first_resource = resources.len();
    resolve_message(&engine.store, &key.tenant, &message, resources);
    Ok(OpenedDatagram {
        key,
        header,
        pdu,
        message,
        arrived_at,
        admit_fraction,
        fingerprint,
        dedup_key,
        resource_range: first_resource..resources.len(),
    })
}

/// Classifies a `pdu` that is not a [`Message`].
#[cold]
fn decode_top_message<'k, 'd>(
    key: &'k KeyEntry,
    request_id: RequestId,
    pdu: &'d [u8],
    admit_fraction: AdmitFraction,
) -> DropCause<'k, 'd> {
    let Ok(message) = TopMessage::decode(pdu) else {
        return Outcome::Malformed.into();
    };
    let datagram = TopDatagram {
        key,
        request_id,
        message,
        pdu_bytes: pdu.len(),
        admit_fraction,
    };
    if datagram.is_sheddable() && !admit_fraction.admits(request_id) {
        return DropCause::Shed {
            tenant_index: key.tenant.index,
        };
    }
    DropCause::Top(datagram)
}

#[inline]
fn has_amendment_size(key: &KeyEntry, datagram: &[u8]) -> bool {
    let pdu_offset = MAX_DATAGRAM_BYTES - key.credential.max_pdu_bytes();
    datagram.len() % Amendment::UNIT_BYTES == pdu_offset % Amendment::UNIT_BYTES
}

/// Returns the outcome of a datagram whose timestamp is not fresh. If it only became too old in the
/// queue, no clock is wrong and it has expired. Otherwise its skew is recorded.
#[cold]
fn record_stale_timestamp(
    engine: &Engine,
    timestamp_ms: u64,
    arrived_at: LocalTime,
    now: Now,
) -> Outcome {
    let waited_ms = now.monotonic.saturating_micros_since(arrived_at) / 1000;
    let arrival_ms = now.unix_ms.saturating_sub(waited_ms);
    let is_tolerated = |clock_ms| timestamp_ms.abs_diff(clock_ms) <= engine.clock_tolerance_ms;
    if is_tolerated(arrival_ms) && !is_tolerated(now.unix_ms) {
        return Outcome::Expired;
    }

    let skew_ms = timestamp_ms
        .checked_signed_diff(arrival_ms)
        .unwrap_or(i64::MAX);
    engine.last_timestamp_skew_ms.store(skew_ms, Relaxed);
    Outcome::StaleTimestamp
}
