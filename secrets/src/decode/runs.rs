//! Finds where a run of base64 or hex digits is long enough to be decoded, 16 bytes at a time.

use wide::u8x16;

/// In base64 that is twelve bytes, which is as short as a secret is likely to be.
const SHORTEST_RUN: usize = 16;
const BLOCK: usize = 64;
/// Blocks overlap, so that each run of the shortest length is whole in one.
const STRIDE: usize = BLOCK - SHORTEST_RUN;

/// For one block, a bit for each place at which a run starts.
pub(super) struct RunStarts {
    pub(super) offset: usize,
    pub(super) base64: u64,
    /// Hex digits, with at most two separators in a row.
    pub(super) hex: u64,
}

pub(super) fn in_blocks(source: &[u8]) -> impl Iterator<Item = RunStarts> {
    (0..source.len().saturating_sub(SHORTEST_RUN - 1)).step_by(STRIDE).map(|offset| {
        let rest = &source[offset..];
        match rest.first_chunk() {
            Some(block) => RunStarts::of(block, offset),
            None => {
                RunStarts::of(&std::array::from_fn(|place| rest.get(place).copied().unwrap_or(0)), offset)
            }
        }
    })
}

impl RunStarts {
    fn of(block: &[u8; BLOCK], offset: usize) -> Self {
        let [mut base64, mut hex, mut separators] = [0; 3];
        for (number, lanes) in block.as_chunks().0.iter().enumerate() {
            let bytes = u8x16::from_array(*lanes);
            let folded = bytes | u8x16::splat(b'a' - b'A');
            let is = |byte| bytes.simd_eq(u8x16::splat(byte));
            let digit = is_within(bytes, b'0', b'9');
            let bits = |lanes: u8x16| u64::from(lanes.to_bitmask()) << (16 * number);
            base64 |= bits(digit | is_within(folded, b'a', b'z') | is(b'+') | is(b'/') | is(b'-') | is(b'_'));
            hex |= bits(digit | is_within(folded, b'a', b'f'));
            separators |= bits(is(b' ') | is(b':') | is(b'-') | is(b',') | is(b'\n') | is(b'\r'));
        }
        let gaps = separators & separators >> 1 & separators >> 2;
        Self { offset, base64: starts_of_runs(base64), hex: starts_of_runs((hex | separators) & !gaps) }
    }
}

fn is_within(bytes: u8x16, first: u8, last: u8) -> u8x16 {
    let above_first = bytes - u8x16::splat(first);
    above_first.min(u8x16::splat(last - first)).simd_eq(above_first)
}

/// The first bit of each run of at least [`SHORTEST_RUN`] set bits.
fn starts_of_runs(bits: u64) -> u64 {
    let long = [1, 2, 4, 8].into_iter().fold(bits, |bits, shift| bits & bits >> shift);
    long & !(long << 1)
}

/// The places of the bits that are set, from the lowest.
pub(super) fn places(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(place)
    })
}
