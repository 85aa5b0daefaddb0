//! Finds the literal texts at which the built-in rules are tried.
//!
//! Every process redacts its events, so this must cost nothing to set up, and every request passes through it. A
//! table of hashed three-byte sequences meets both needs, where an automaton for several hundred texts meets neither.

const FILTER_BITS: u32 = 16;
const BUCKET_BITS: u32 = 10;
/// The filter is asked about this many places at once, with no branch between them.
const BLOCK: usize = 32;
/// The bit in which the two cases of a letter differ, in each of four bytes.
const CASE_BITS: u32 = 0x2020_2020;

/// A set of anchors, each with a value.
pub(crate) struct Anchors<T> {
    /// Has a 1 for the first three bytes of each anchor.
    filter: Box<[u8; 1 << FILTER_BITS]>,
    /// By the first three bytes, in lower case.
    buckets: Vec<Vec<Anchor<T>>>,
}

pub(crate) struct Anchor<T> {
    /// At least three bytes.
    pub(crate) text: &'static [u8],
    pub(crate) ignores_case: bool,
    pub(crate) value: T,
}

impl<T> Anchors<T> {
    pub(crate) fn new(anchors: impl Iterator<Item = Anchor<T>>) -> Self {
        let mut filter = Box::new([0; 1 << FILTER_BITS]);
        let mut buckets = Vec::from_iter((0..1 << BUCKET_BITS).map(|_| Vec::new()));
        for anchor in anchors {
            let [first, second, third, ..] = *anchor.text else { continue };
            // Each bit of `capitals` turns one byte into upper case.
            for capitals in 0..if anchor.ignores_case { 8 } else { 1 } {
                let cased =
                    |byte: u8, bit: u8| if capitals & bit == 0 { byte } else { byte.to_ascii_uppercase() };
                let start = u32::from_le_bytes([cased(first, 1), cased(second, 2), cased(third, 4), 0]);
                filter[hash(start, FILTER_BITS)] = 1;
            }
            buckets[bucket(u32::from_le_bytes([first, second, third, 0]))].push(anchor);
        }
        Self { filter, buckets }
    }

    /// Calls `found` with the start of each anchor in `bytes` that a byte follows, in order.
    pub(crate) fn each(&self, bytes: &[u8], mut found: impl FnMut(usize, &Anchor<T>)) {
        for block_start in (0..bytes.len()).step_by(BLOCK) {
            let mut candidates = self.candidates(&bytes[block_start..]);
            while candidates != 0 {
                let position = block_start + candidates.trailing_zeros() as usize;
                candidates &= candidates - 1;
                let rest = &bytes[position..];
                let Some(start) = rest.first_chunk() else { return };
                for anchor in &self.buckets[bucket(u32::from_le_bytes(*start))] {
                    if anchor.is_at(rest) {
                        found(position, anchor);
                    }
                }
            }
        }
    }

    /// A bit for each of the first [`BLOCK`] places that passes the filter.
    fn candidates(&self, bytes: &[u8]) -> u32 {
        let of_windows = |bytes: &[u8]| {
            bytes.array_windows().rfold(0, |bits, start| {
                2 * bits + u32::from(self.filter[hash(u32::from_le_bytes(*start), FILTER_BITS)])
            })
        };
        // With a length that is known, the compiler unrolls the loop.
        bytes.first_chunk::<{ BLOCK + 3 }>().map_or_else(|| of_windows(bytes), |block| of_windows(block))
    }
}

impl<T> Anchor<T> {
    fn is_at(&self, bytes: &[u8]) -> bool {
        let Some(there) = bytes.get(..self.text.len()) else { return false };
        let is_same =
            |(own, other): (&u8, &u8)| own == other || (self.ignores_case && own.eq_ignore_ascii_case(other));
        // The first three bytes are nearly always the same.
        self.text.iter().zip(there).rev().all(is_same)
    }
}

fn bucket(start: u32) -> usize {
    hash(start | CASE_BITS, BUCKET_BITS)
}

/// Multiplicative hashing of the three low bytes, to so many bits.
fn hash(key: u32, bits: u32) -> usize {
    (key.wrapping_mul(0x9E37_79B1 << 8) >> (32 - bits)) as usize
}
