//! Unsigned LEB128, in which amounts and durations are encoded.
//!
//! A packed request has six or more of these values, so both directions are inlined.

const CONTINUATION_BIT: u8 = 0x80;
const PAYLOAD_BITS: u32 = 7;
const MAX_BYTES: usize = u64::BITS.div_ceil(PAYLOAD_BITS) as usize;

#[inline(always)]
pub(crate) fn write_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= CONTINUATION_BIT.into() {
        out.push(value as u8 | CONTINUATION_BIT);
        value >>= PAYLOAD_BITS;
    }
    out.push(value as u8);
}

/// Removes one value from the front of `bytes`. Returns `None` if it is incomplete or has more than
/// 64 bits.
#[inline(always)]
pub(crate) fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for index in 0..MAX_BYTES {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & !CONTINUATION_BIT) << (index as u32 * PAYLOAD_BITS);
        if byte < CONTINUATION_BIT {
            return (index + 1 < MAX_BYTES || byte <= 1).then_some(value);
        }
    }
    None
}
