//! Base64 in either alphabet, also where it is wrapped in lines.

use super::{Decoded, Encoding, Run};

/// Encoders mostly wrap at 60 to 76 characters. A line shorter than this ends its stretch.
const SHORTEST_WRAPPED_LINE: usize = 32;
const LONGEST_WRAPPED_LINE: usize = 256;
const NOT_BASE64: u8 = 0xFF;

const SEXTETS: [u8; 256] = {
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut table = [NOT_BASE64; 256];
    let mut value = 0;
    while value < alphabet.len() {
        table[alphabet[value] as usize] = value as u8;
        value += 1;
    }
    table[b'-' as usize] = 62;
    table[b'_' as usize] = 63;
    table
};

fn is_digit(byte: u8) -> bool {
    SEXTETS[byte as usize] != NOT_BASE64
}

pub(super) fn sextet(byte: u8) -> Option<u8> {
    is_digit(byte).then_some(SEXTETS[usize::from(byte)])
}

pub(super) struct Decoder {
    pub(super) decoded: Decoded,
    /// The source has been dealt with up to here.
    done: usize,
    units: usize,
    /// Those of the stretch in hand.
    sextets: Vec<u8>,
}

impl Decoder {
    pub(super) fn new() -> Self {
        Self { decoded: Decoded::new(Encoding::Base64), done: 0, units: 0, sextets: Vec::new() }
    }

    /// Decodes the stretch that has the digit at `inside`.
    pub(super) fn decode_around(&mut self, source: &[u8], inside: usize) {
        if inside < self.done {
            return;
        }
        let run_at = |start: usize| source[start..].iter().take_while(|byte| is_digit(**byte)).count();
        let mut position =
            inside - source[self.done..inside].iter().rev().take_while(|byte| is_digit(**byte)).count();
        let mut length = inside - position + run_at(inside);
        self.done = position + length;
        if !has_capitals(&source[position..self.done]) {
            return;
        }
        self.sextets.clear();
        while length > 0 {
            self.decoded.runs.push(Run {
                first_unit: self.units + self.sextets.len(),
                source: position,
                width: 1,
            });
            self.sextets
                .extend(source[position..position + length].iter().map(|byte| SEXTETS[usize::from(*byte)]));
            position += length;
            let line_break =
                (length >= SHORTEST_WRAPPED_LINE).then(|| line_break(source, position)).flatten();
            position += line_break.unwrap_or(0);
            length = line_break.map_or(0, |_| run_at(position));
        }
        // A stretch may begin with a word that is no part of it, so it is decoded from each of its first four places.
        for skipped in 0..4 {
            self.decoded.stretches.push((self.decoded.bytes.len(), self.units + skipped));
            decode_sextets(&self.sextets[skipped..], &mut self.decoded.bytes);
            self.decoded.bytes.push(b'\n');
        }
        self.units += self.sextets.len();
        self.done = position;
    }
}

/// Whether it has the capitals that the base64 of any text has, and that most long names and paths lack.
fn has_capitals(run: &[u8]) -> bool {
    run.len() >= 2 * SHORTEST_WRAPPED_LINE || run.iter().filter(|byte| byte.is_ascii_uppercase()).count() >= 3
}

/// The length of the line break at `end`, real or as JSON writes it, with what starts the next line: a
/// diff's mark, an indent, and a comment's or quotation's mark.
fn line_break(source: &[u8], end: usize) -> Option<usize> {
    let rest = &source[end..];
    let mark = ["\n", "\r\n", "\\n", "\\r\\n"].iter().find(|mark| rest.starts_with(mark.as_bytes()))?;
    let this_line = || {
        let near = &source[end.saturating_sub(LONGEST_WRAPPED_LINE)..end];
        &near[memchr::memrchr(b'\n', near).map_or(0, |before| before + 1)..]
    };
    // These are base64 too, so they are a mark only if this line has the same.
    let is_shared = |start: &&&str| {
        mark.ends_with('\n')
            && rest[mark.len()..].starts_with(start.as_bytes())
            && this_line().starts_with(start.as_bytes())
    };
    let length = mark.len() + ["+", "-", "///", "//"].iter().find(is_shared).map_or(0, |start| start.len());
    Some(length + rest[length..].iter().take_while(|byte| b" \t#>*;".contains(byte)).count())
}

pub(super) fn decode_sextets(sextets: &[u8], bytes: &mut Vec<u8>) {
    let bits = |group: &[u8]| group.iter().fold(0u32, |bits, sextet| bits << 6 | u32::from(*sextet));
    let (groups, rest) = sextets.as_chunks::<4>();
    let start = bytes.len();
    bytes.resize(start + 3 * groups.len(), 0);
    for (decoded, group) in bytes[start..].as_chunks_mut().0.iter_mut().zip(groups) {
        let [_, first, second, third] = bits(group).to_be_bytes();
        *decoded = [first, second, third];
    }
    bytes.extend_from_slice(&(bits(rest) << (6 * (4 - rest.len()))).to_be_bytes()[1..rest.len().max(1)]);
}
