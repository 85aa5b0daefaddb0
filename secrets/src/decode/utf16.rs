//! ASCII in UTF-16. In either byte order, it is every other byte.

use super::{Decoded, Encoding, Run};

const SHORTEST: usize = 8;

pub(super) fn decode(source: &[u8]) -> Decoded {
    let mut decoded = Decoded::new(Encoding::Utf16);
    let is_text = |byte: u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let mut next = 0;
    while let Some(zero) = source.get(next..).and_then(|rest| memchr::memchr(0, rest)) {
        let zero = next + zero;
        let start = zero.saturating_sub(1);
        let mut end = start;
        while source.get(end).copied().is_some_and(is_text) && (end == start || source[end - 1] == 0) {
            end += 2;
        }
        if end - start >= 2 * SHORTEST {
            decoded.stretches.push((decoded.bytes.len(), start));
            decoded.runs.push(Run { first_unit: start, source: start, width: 1 });
            decoded.bytes.extend((start..end).step_by(2).map(|position| source[position]));
            decoded.bytes.push(b'\n');
        }
        next = end.max(zero + source[zero..].iter().take_while(|byte| **byte == 0).count());
    }
    decoded
}
