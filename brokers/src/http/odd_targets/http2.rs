//! Finds the targets in a client's HTTP/2 frames, where a head fits in one frame. RFC 7541 has the encoding.
//!
//! A target with stand-ins takes more room in the header table than the client reckons with. Entries are numbered from
//! the newest, so no harm comes of that while the server's table is the larger one. So the server offers a table of
//! [`HEADER_TABLE_BYTES`] and is made to use all of it, whatever size the client chooses.
//!
//! A head that a body follows also gains [`STREAM_HEADER`], since hyper doesn't say which stream a request came on.

use std::borrow::Cow;

use httlib_huffman::DecoderSpeed;

use super::reader::{Rewriter, Step};
use super::{is_odd, with_stand_ins};

/// Four times what clients use, as a stand-in has four bytes.
pub(in crate::http) const HEADER_TABLE_BYTES: u32 = 4 * 4096;
pub(in crate::http) const FRAME_HEADER_BYTES: usize = 9;
pub(in crate::http) const STREAM_HEADER: &str = "outgate-stream";
const PREFACE_BYTES: usize = 24;
const MAX_PAYLOAD: usize = 16 << 10;

pub(in crate::http) const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const CONTINUATION: u8 = 9;
const IS_ACKNOWLEDGEMENT: u8 = 0x01;
const ENDS_STREAM: u8 = 0x01;
pub(in crate::http) const ENDS_HEADERS: u8 = 0x04;
const IS_PADDED: u8 = 0x08;
const HAS_PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
/// The entries of the static table whose name is `:path`.
const PATH_NAMES: [usize; 2] = [4, 5];

pub(in crate::http) struct Http2Targets {
    /// What is left of the preface, or of a frame that stays as it is.
    to_pass: usize,
    /// Whether the client has acknowledged the larger table, without which the server won't use it.
    may_enlarge_table: bool,
    has_enlarged_table: bool,
}

impl Default for Http2Targets {
    fn default() -> Self {
        Self { to_pass: PREFACE_BYTES, may_enlarge_table: false, has_enlarged_table: false }
    }
}

impl Rewriter for Http2Targets {
    fn next(&mut self, bytes: &[u8]) -> Step {
        if self.to_pass == 0 {
            let Some((header, rest)) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>() else {
                return Step::NeedMore;
            };
            let [high, middle, low, kind, flags, stream @ ..] = *header;
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            self.may_enlarge_table |= kind == SETTINGS && flags & IS_ACKNOWLEDGEMENT != 0;
            if kind == HEADERS && flags & ENDS_HEADERS != 0 && length <= MAX_PAYLOAD {
                let Some(payload) = rest.get(..length) else { return Step::NeedMore };
                if let Some(payload) = self.rewrite_payload(payload, flags, u32::from_be_bytes(stream)) {
                    return Step::Replace(
                        FRAME_HEADER_BYTES + length,
                        frames(&payload, flags & !IS_PADDED, stream),
                    );
                }
            }
            self.to_pass = FRAME_HEADER_BYTES + length;
        }
        let length = self.to_pass.min(bytes.len());
        self.to_pass -= length;
        Step::Pass(length)
    }
}

impl Http2Targets {
    /// The payload without its padding. `None` if it needs no change, or is malformed, which the server will find.
    fn rewrite_payload(&mut self, mut payload: &[u8], flags: u8, stream: u32) -> Option<Vec<u8>> {
        if flags & IS_PADDED != 0 {
            let (padding, rest) = payload.split_first()?;
            payload = rest.get(..rest.len().checked_sub(usize::from(*padding))?)?;
        }
        let (priority, block) =
            payload.split_at_checked(if flags & HAS_PRIORITY != 0 { PRIORITY_BYTES } else { 0 })?;
        let mut fields = block;
        while fields.first().is_some_and(|first| first & 0xe0 == 0x20) {
            read_integer(&mut fields, 5)?;
        }
        let own_sizes = &block[..block.len() - fields.len()];
        let sets_size = self.may_enlarge_table && (!self.has_enlarged_table || !own_sizes.is_empty());
        let path = find_path(fields).filter(|path| path.value.iter().any(|byte| is_odd(*byte)));
        let has_body = flags & ENDS_STREAM == 0;
        if path.is_none() && !sets_size && !has_body {
            return None;
        }
        let mut rewritten = priority.to_vec();
        if sets_size {
            self.has_enlarged_table = true;
            write_integer(&mut rewritten, 0x20, 5, HEADER_TABLE_BYTES as usize);
        } else {
            rewritten.extend_from_slice(own_sizes);
        }
        match path {
            Some(Path { before, value, after }) => {
                let path = with_stand_ins(&value);
                rewritten.extend_from_slice(before);
                write_integer(&mut rewritten, 0, 7, path.len());
                rewritten.extend(path);
                rewritten.extend_from_slice(after);
            }
            None => rewritten.extend_from_slice(fields),
        }
        if has_body {
            // A literal field that goes into no table.
            rewritten.push(0);
            for text in [STREAM_HEADER, &stream.to_string()] {
                write_integer(&mut rewritten, 0, 7, text.len());
                rewritten.extend_from_slice(text.as_bytes());
            }
        }
        Some(rewritten)
    }
}

/// The value of a literal `:path`, and the encoded fields around it.
struct Path<'a> {
    before: &'a [u8],
    value: Cow<'a, [u8]>,
    after: &'a [u8],
}

fn find_path(fields: &[u8]) -> Option<Path<'_>> {
    // The pseudo-headers come first, and a request has at most five.
    const PSEUDO_HEADERS: usize = 5;
    let mut rest = fields;
    for _ in 0..PSEUDO_HEADERS {
        let name = match rest.first()? {
            0x80.. => {
                read_integer(&mut rest, 7)?;
                continue;
            }
            0x40.. => read_integer(&mut rest, 6)?,
            _ => read_integer(&mut rest, 4)?,
        };
        let is_path = if name == 0 {
            *decode(read_string(&mut rest)?)? == *b":path"
        } else {
            PATH_NAMES.contains(&name)
        };
        let before = &fields[..fields.len() - rest.len()];
        let value = read_string(&mut rest)?;
        if is_path {
            return Some(Path { before, value: decode(value)?, after: rest });
        }
    }
    None
}

/// A string's bytes, and whether they are in the Huffman code.
fn read_string<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], bool)> {
    let is_coded = bytes.first()? & 0x80 != 0;
    let length = read_integer(bytes, 7)?;
    Some((bytes.split_off(..length)?, is_coded))
}

fn decode((bytes, is_coded): (&[u8], bool)) -> Option<Cow<'_, [u8]>> {
    if !is_coded {
        return Some(bytes.into());
    }
    let mut decoded = Vec::with_capacity(2 * bytes.len());
    httlib_huffman::decode(bytes, &mut decoded, DecoderSpeed::FourBits).ok()?;
    Some(decoded.into())
}

/// Reads an integer that starts in the low `bits` of a byte.
fn read_integer(bytes: &mut &[u8], bits: u32) -> Option<usize> {
    let limit = (1 << bits) - 1;
    let mut value = usize::from(*bytes.split_off_first()?) & limit;
    if value < limit {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = bytes.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

fn write_integer(out: &mut Vec<u8>, high_bits: u8, bits: u32, value: usize) {
    let limit = (1 << bits) - 1;
    out.push(high_bits | value.min(limit) as u8);
    let Some(mut rest) = value.checked_sub(limit) else { return };
    while rest >= 0x80 {
        out.push(0x80 | (rest & 0x7f) as u8);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// A HEADERS frame with these flags, and any CONTINUATION frames that the payload needs.
fn frames(payload: &[u8], flags: u8, stream: [u8; 4]) -> Vec<u8> {
    let mut frames = Vec::new();
    let count = payload.len().div_ceil(MAX_PAYLOAD);
    for (number, part) in payload.chunks(MAX_PAYLOAD).enumerate() {
        let (kind, flags) = if number == 0 { (HEADERS, flags & !ENDS_HEADERS) } else { (CONTINUATION, 0) };
        frames.extend_from_slice(&(part.len() as u32).to_be_bytes()[1..]);
        frames.extend([kind, flags | if number + 1 == count { ENDS_HEADERS } else { 0 }]);
        frames.extend(stream);
        frames.extend_from_slice(part);
    }
    frames
}
