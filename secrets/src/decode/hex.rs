//! Hex, also with a separator between its bytes or its lines.

use super::{Decoded, Encoding, Run};

/// Twelve bytes.
const SHORTEST: usize = 24;

fn is_separator(byte: u8) -> bool {
    matches!(byte, b' ' | b':' | b'-' | b',' | b'\n' | b'\r')
}

pub(super) struct Decoder {
    pub(super) decoded: Decoded,
    /// The source has been dealt with up to here.
    done: usize,
    units: usize,
    /// Those of the stretch in hand.
    digits: Vec<u8>,
}

impl Decoder {
    pub(super) fn new() -> Self {
        Self { decoded: Decoded::new(Encoding::Hex), done: 0, units: 0, digits: Vec::new() }
    }

    /// Decodes the stretch that has the digit or separator at `inside`.
    pub(super) fn decode_around(&mut self, source: &[u8], inside: usize) {
        let count_digits = |bytes: &[u8]| bytes.iter().filter(|byte| byte.is_ascii_hexdigit()).count();
        if inside < self.done {
            return;
        }
        let is_part = |byte: &&u8| byte.is_ascii_hexdigit() || is_separator(**byte);
        let start = inside - source[self.done..inside].iter().rev().take_while(is_part).count();
        self.done = inside + source[inside..].iter().take_while(is_part).count();
        if count_digits(&source[start..self.done]) < SHORTEST {
            return;
        }
        self.digits.clear();
        let mut position = start;
        for run in source[start..self.done].split(|byte| is_separator(*byte)) {
            if !run.is_empty() {
                self.decoded.runs.push(Run {
                    first_unit: self.units + self.digits.len(),
                    source: position,
                    width: 1,
                });
                self.digits.extend(run.iter().map(|digit| (digit & 0xf) + if *digit > b'9' { 9 } else { 0 }));
            }
            position += run.len() + 1;
        }
        // The word before it may end in a hex digit.
        for skipped in 0..2 {
            self.decoded.stretches.push((self.decoded.bytes.len(), self.units + skipped));
            let (pairs, _) = self.digits[skipped..].as_chunks();
            self.decoded.bytes.extend(pairs.iter().map(|[high, low]| high << 4 | low));
            self.decoded.bytes.push(b'\n');
        }
        self.units += self.digits.len();
    }
}
