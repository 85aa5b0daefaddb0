//! Finds the literal texts at which the built-in rules are tried.
//!
//! Every process redacts its events, so this must cost nothing to set up, and every request passes through it. A bit
//! table of hashed four-byte sequences meets both needs, where an automaton for several hundred texts meets neither.

const FILTER_BITS: u32 = 18;
const BUCKET_BITS: u32 = 10;
/// Makes the two cases of a letter alike, in each of four bytes.
const FOLD_CASE: u32 = 0x2020_2020;

/// A set of anchors, each with a value.
pub(crate) struct Anchors<T> {
    /// Has a bit for the first four bytes of each anchor.
    filter: Box<[u8; 1 << (FILTER_BITS - 3)]>,
    /// By the first three bytes.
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
        let mut filter = Box::new([0; 1 << (FILTER_BITS - 3)]);
        let mut buckets = Vec::from_iter((0..1 << BUCKET_BITS).map(|_| Vec::new()));
        for anchor in anchors {
            let [first, second, third, rest @ ..] = anchor.text else { continue };
            let fourth_bytes = rest.first().map_or(b' '..=b'~', |fourth| *fourth..=*fourth);
            for fourth in fourth_bytes {
                let bit = filter_bit([*first, *second, *third, fourth]);
                filter[bit / 8] |= 1 << (bit % 8);
            }
            buckets[bucket([*first, *second, *third, 0])].push(anchor);
        }
        Self { filter, buckets }
    }

    /// Calls `found` with the start of each anchor in `bytes`, in order.
    pub(crate) fn each(&self, bytes: &[u8], mut found: impl FnMut(usize, &Anchor<T>)) {
        let mut next = 0;
        while let Some((skipped, start)) = self.next_candidate(&bytes[next..]) {
            let position = next + skipped;
            for anchor in &self.buckets[bucket(start)] {
                let Some(there) = bytes.get(position..position + anchor.text.len()) else { continue };
                if there == anchor.text || (anchor.ignores_case && there.eq_ignore_ascii_case(anchor.text)) {
                    found(position, anchor);
                }
            }
            next = position + 1;
        }
    }

    /// The first place that passes the filter, and the bytes there.
    #[inline(never)]
    fn next_candidate(&self, bytes: &[u8]) -> Option<(usize, [u8; 4])> {
        let passes = |start: &[u8; 4]| {
            let bit = filter_bit(*start);
            self.filter[bit / 8] & 1 << (bit % 8) != 0
        };
        bytes.array_windows().enumerate().find(|(_, start)| passes(start)).map(|(at, start)| (at, *start))
    }
}

fn filter_bit(start: [u8; 4]) -> usize {
    hash(u32::from_le_bytes(start) | FOLD_CASE, FILTER_BITS)
}

fn bucket(start: [u8; 4]) -> usize {
    hash((u32::from_le_bytes(start) | FOLD_CASE) << 8, BUCKET_BITS)
}

/// Multiplicative hashing, to so many bits.
fn hash(key: u32, bits: u32) -> usize {
    (key.wrapping_mul(0x9E37_79B1) >> (32 - bits)) as usize
}
