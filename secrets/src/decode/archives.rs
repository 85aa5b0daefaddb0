//! Decodes a gzip or zip file in base64 as a stream passes, however long it is.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::base64::{decode_sextets, sextet};
use super::escapes::escape_at;

const START_BYTES: usize = 4;
/// `\u002B`
const LONGEST_ESCAPE: usize = 6;

/// How the base64 of the two formats starts.
static STARTS: LazyLock<[Finder<'static>; 2]> = LazyLock::new(|| [b"H4sI", b"UEsD"].map(Finder::new));

/// The state of one stream.
#[derive(Default)]
pub(crate) struct Base64Archives {
    is_inside: bool,
    /// The end of the last piece, where it may be the first part of a start or of an escape.
    undecided: Vec<u8>,
    /// Those that don't make a whole group yet.
    sextets: Vec<u8>,
}

impl Base64Archives {
    /// The bytes of the files that `piece` has a part of.
    pub(crate) fn decode(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut decoded = Vec::new();
        let (first, rest) = piece.split_at(piece.len().min(LONGEST_ESCAPE));
        // Only a few bytes are joined to what was undecided, which spares a copy of the piece.
        let joined = [&self.undecided, first].concat();
        let left = self.decode_part(&joined, &mut decoded).len();
        self.undecided = match left <= first.len() && !rest.is_empty() {
            true => self.decode_part(&piece[first.len() - left..], &mut decoded).to_vec(),
            false => joined[joined.len() - left..].to_vec(),
        };
        decoded
    }

    /// Returns the end of `text` that must wait for what follows. It is shorter than the longest escape.
    fn decode_part<'t>(&mut self, mut text: &'t [u8], decoded: &mut Vec<u8>) -> &'t [u8] {
        // Each format is looked for again only once its last place has been passed.
        let mut left_at_starts = [usize::MAX; 2];
        loop {
            if !self.is_inside {
                for (left, start) in
                    left_at_starts.iter_mut().zip(&*STARTS).filter(|(left, _)| **left > text.len())
                {
                    *left = start.find(text).map_or(0, |place| text.len() - place);
                }
                match left_at_starts[0].max(left_at_starts[1]) {
                    0 => return &text[text.len().saturating_sub(START_BYTES - 1)..],
                    left => text = &text[text.len() - left..],
                }
                self.is_inside = true;
            }
            text = self.take_digits(text);
            let whole = if self.is_inside { self.sextets.len() / 4 * 4 } else { self.sextets.len() };
            decode_sextets(self.sextets.drain(..whole).as_slice(), decoded);
            if self.is_inside {
                return text;
            }
        }
    }

    /// Reads on to the end of the base64, or of `text`, and returns the rest.
    fn take_digits<'t>(&mut self, mut text: &'t [u8]) -> &'t [u8] {
        loop {
            let (length, byte) = match text {
                [] => return text,
                [b'\\', b'n' | b'r', ..] => (2, b'\n'),
                [b'\\' | b'%', ..] if text.len() < LONGEST_ESCAPE => return text,
                [first, ..] => {
                    let escape = escape_at(text).and_then(|escape| Some((escape.length, escape.byte?)));
                    escape.unwrap_or((1, *first))
                }
            };
            match sextet(byte) {
                Some(sextet) => self.sextets.push(sextet),
                None if b"\r\n".contains(&byte) => {}
                None => {
                    self.is_inside = false;
                    return text;
                }
            }
            text = &text[length..];
        }
    }
}
