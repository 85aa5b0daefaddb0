//! Decodes the encoded stretches of some bytes, so that they can be searched too.

mod archives;
mod base64;
mod escapes;
mod hex;
mod runs;
mod utf16;

use std::ops::Range;

pub(crate) use self::archives::Base64Archives;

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
    for starts in runs::in_blocks(source) {
        for place in runs::places(starts.base64) {
            base64.decode_around(source, starts.offset + place);
        }
        for place in runs::places(starts.hex) {
            hex.decode_around(source, starts.offset + place);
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
