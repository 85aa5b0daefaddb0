//! Decodes the encoded stretches of some bytes, so that they can be searched too.

mod base64;
mod escapes;
mod hex;
mod utf16;

use std::ops::Range;

/// Base64 and hex are looked for in groups of this many bytes. A stretch that is twice as long has a whole group.
const GROUP: usize = 8;
const IN_BASE64: u8 = 1;
const IN_HEX: u8 = 2;
const IS_SPACE: u8 = 4;

/// For each byte, the encodings that it can be a part of.
const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0u8;
    while byte < 128 {
        if base64::is_digit(byte) {
            classes[byte as usize] |= IN_BASE64;
        }
        if byte.is_ascii_hexdigit() || hex::is_separator(byte) {
            classes[byte as usize] |= IN_HEX;
        }
        if byte == b' ' {
            classes[byte as usize] |= IS_SPACE;
        }
        byte += 1;
    }
    classes
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    Base64,
    Hex,
    Utf16,
    /// Percent-encoding, escapes of JSON and HTML, colour codes, and the markup of office files.
    Escapes,
}

/// The decoded stretches one after the other, each on a line of its own.
///
/// A unit is what the encoding is made of: a digit of base64 or hex, a byte of UTF-16, or a byte or an escape.
pub(crate) struct Decoded {
    pub(crate) encoding: Encoding,
    pub(crate) bytes: Vec<u8>,
    /// Where each stretch starts in `bytes`, and among the units.
    stretches: Vec<(usize, usize)>,
    runs: Vec<Run>,
}

/// Units that stand side by side in the source.
#[derive(Clone, Copy, Default)]
struct Run {
    first_unit: usize,
    source: usize,
    /// The bytes that each unit takes.
    width: usize,
}

pub(crate) fn all(source: &[u8]) -> [Decoded; 4] {
    let mut base64 = base64::Decoder::new();
    let mut hex = hex::Decoder::new();
    for (number, group) in source.as_chunks::<GROUP>().0.iter().enumerate() {
        let shared = group.iter().fold(u8::MAX, |shared, byte| shared & CLASSES[usize::from(*byte)]);
        if shared == 0 || shared & IS_SPACE != 0 {
            continue;
        }
        if shared & IN_BASE64 != 0 {
            base64.decode_around(source, number * GROUP);
        }
        if shared & IN_HEX != 0 {
            hex.decode_around(source, number * GROUP);
        }
    }
    [base64.decoded, hex.decoded, utf16::decode(source), escapes::decode(source)]
}

impl Encoding {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Base64 => "base64",
            Self::Hex => "hex",
            Self::Utf16 => "UTF-16",
            Self::Escapes => "escaped text",
        }
    }

    fn units_for_three_bytes(self) -> usize {
        match self {
            Self::Base64 => 4,
            Self::Hex | Self::Utf16 => 6,
            Self::Escapes => 3,
        }
    }
}

impl Decoded {
    fn new(encoding: Encoding) -> Self {
        Self { encoding, bytes: Vec::new(), stretches: Vec::new(), runs: Vec::new() }
    }

    /// Whether a stretch may begin or end with bytes that were never encoded.
    pub(crate) fn is_noisy(&self) -> bool {
        self.encoding != Encoding::Escapes
    }

    /// Where each starts, and its bytes.
    pub(crate) fn stretches(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.stretches.iter().map(|(start, _)| (*start, &self.bytes[*start..self.end_of_stretch(*start)]))
    }

    /// The end of the stretch that has this place of the decoded bytes.
    pub(crate) fn end_of_stretch(&self, position: usize) -> usize {
        let next = self.stretches.get(self.stretches.partition_point(|(start, _)| *start <= position));
        next.map_or(self.bytes.len(), |(start, _)| *start) - 1
    }

    /// The part of the source that encodes `range` of the decoded bytes.
    pub(crate) fn source_of(&self, range: &Range<usize>) -> Range<usize> {
        let earlier = &self.stretches[..self.stretches.partition_point(|(start, _)| *start <= range.start)];
        let (stretch, first_unit) = earlier.last().copied().unwrap_or_default();
        let end = range.end.min(self.end_of_stretch(range.start)).max(range.start + 1);
        let units = self.encoding.units_for_three_bytes();
        let first = first_unit + (range.start - stretch) * units / 3;
        let last = first_unit + ((end - stretch) * units).div_ceil(3) - 1;
        self.source_of_unit(first).start..self.source_of_unit(last).end
    }

    fn source_of_unit(&self, unit: usize) -> Range<usize> {
        let earlier = &self.runs[..self.runs.partition_point(|run| run.first_unit <= unit)];
        let run = earlier.last().copied().unwrap_or_default();
        let start = run.source + (unit - run.first_unit) * run.width;
        start..start + run.width
    }
}
