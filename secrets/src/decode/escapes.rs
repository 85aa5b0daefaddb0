//! Text with its escapes undone, and without what only decorates it: colour codes, invisible characters, and the
//! markup with which an office file splits a word. Only the text near such a thing is decoded.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{Decoded, Encoding, Run};

/// How much is decoded on either side of an escape, before that is widened to whole words.
const CONTEXT: usize = 96;
const LONGEST_MARKUP: usize = 2048;
const ESCAPE: u8 = 0x1b;
/// Below this length, one look at each byte costs less than setting up the searches.
const SHORT_TEXT: usize = 256;

/// Beside `%` and the escape character, the texts that an escape can start with. A backslash alone would stop the
/// search at every line of a file in JSON.
static OPENINGS: LazyLock<[Finder<'static>; 6]> =
    LazyLock::new(|| [&b"&#"[..], b"\xe2\x80", b"\\u", b"\\x", b"\\0", b"\\/"].map(Finder::new));
/// The tags that end a run of an office file's text, and what they and the next tag have in common.
const RUN_ENDS: [&[u8]; 3] = [b"</w:t><", b"</a:t><", b"</t><"];
static END_OF_RUN_END: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("t><"));

/// What stands in the source for one byte, or for none.
pub(super) struct Escape {
    pub(super) length: usize,
    pub(super) byte: Option<u8>,
}

pub(super) fn decode(source: &[u8]) -> Decoded {
    let may_be_in_escape = |byte: u8| matches!(byte, b'%' | b'\\' | ESCAPE | b'#' | 0xe2 | b'>');
    if source.len() < SHORT_TEXT && !source.iter().fold(false, |any, byte| any | may_be_in_escape(*byte)) {
        return Decoded::new(Encoding::Escapes);
    }
    let by_byte = memchr::memchr2_iter(b'%', ESCAPE, source);
    let by_text = OPENINGS.iter().flat_map(|opening| opening.find_iter(source));
    let by_tag = END_OF_RUN_END.find_iter(source).filter_map(|place| {
        let before = &source[..place + END_OF_RUN_END.needle().len()];
        RUN_ENDS.iter().find_map(|tag| before.strip_suffix(*tag)).map(<[u8]>::len)
    });
    let mut starts = Vec::from_iter(
        by_byte.chain(by_text).chain(by_tag).filter(|start| escape_at(&source[*start..]).is_some()),
    );
    starts.sort();

    let mut decoded = Decoded::new(Encoding::Escapes);
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.+/=".contains(byte);
    let mut starts = starts.into_iter().peekable();
    let mut position = 0;
    while let Some(first) = starts.peek() {
        let from = first.saturating_sub(CONTEXT).max(position);
        position = from - source[position..from].iter().rev().take_while(is_in_word).count();
        decoded.stretches.push((decoded.bytes.len(), decoded.bytes.len()));
        loop {
            let until = (position + CONTEXT).min(source.len());
            let end = until + source[until..].iter().take_while(is_in_word).count();
            let is_first = decoded.stretches.last().is_some_and(|(start, _)| *start == decoded.bytes.len());
            let next = starts.next_if(|start| is_first || *start <= end + CONTEXT);
            let Some(start) = next else {
                copy(&mut decoded, source, position, end);
                position = end;
                break;
            };
            let Some(escape) = escape_at(&source[start..]).filter(|_| start >= position) else { continue };
            copy(&mut decoded, source, position, start);
            if let Some(byte) = escape.byte {
                decoded.runs.push(Run {
                    first_unit: decoded.bytes.len(),
                    source: start,
                    width: escape.length,
                });
                decoded.bytes.push(byte);
            }
            position = start + escape.length;
        }
        decoded.bytes.push(b'\n');
    }
    decoded
}

fn copy(decoded: &mut Decoded, source: &[u8], start: usize, end: usize) {
    if start < end {
        decoded.runs.push(Run { first_unit: decoded.bytes.len(), source: start, width: 1 });
        decoded.bytes.extend_from_slice(&source[start..end]);
    }
}

pub(super) fn escape_at(text: &[u8]) -> Option<Escape> {
    let decoration = |length| Some(Escape { length, byte: None });
    let byte = |length, digits: &[u8]| Some(Escape { length, byte: Some(number(digits, 16)?) });
    match text {
        [b'%', ..] => {
            // Each further round of encoding puts a `25` after the sign.
            let rounds = text[1..].chunks(2).take(4).take_while(|pair| pair == b"25").count();
            let start = 1 + 2 * rounds;
            let inner = text.get(start..start + 2).and_then(|digits| byte(start + 2, digits));
            inner.or_else(|| byte(3, text.get(1..3)?))
        }
        [ESCAPE, ..] => decoration(1 + colour_code(&text[1..])?),
        [b'\\', b'u', b'0', b'0', b'1', b'b' | b'B', rest @ ..] => decoration(6 + colour_code(rest)?),
        [b'\\', b'x', b'1', b'b' | b'B', rest @ ..] | [b'\\', b'0', b'3', b'3', rest @ ..] => {
            decoration(4 + colour_code(rest)?)
        }
        [b'\\', b'u', b'2', b'0', b'0', b'b'..=b'f' | b'B'..=b'F', ..] => decoration(6),
        [b'\\', b'u', b'0', b'0', high, low, ..] => byte(6, &[*high, *low]),
        [b'\\', b'x', high, low, ..] => byte(4, &[*high, *low]),
        [b'\\', b'/', ..] => Some(Escape { length: 2, byte: Some(b'/') }),
        [b'&', b'#', rest @ ..] => {
            let length = rest.iter().take(10).position(|byte| *byte == b';')?;
            let value = match &rest[..length] {
                [b'x' | b'X', digits @ ..] => number(digits, 16),
                digits => number(digits, 10),
            };
            Some(Escape { length: length + 3, byte: Some(value?) })
        }
        // The zero-width spaces, joiners and marks.
        [0xe2, 0x80, 0x8b..=0x8f, ..] => decoration(3),
        [b'<', ..] => decoration(between_runs(text)?),
        _ => None,
    }
}

fn number(digits: &[u8], radix: u32) -> Option<u8> {
    if !digits.iter().all(u8::is_ascii_hexdigit) {
        return None;
    }
    u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

/// The length of a code such as `[38;5;124m`.
fn colour_code(text: &[u8]) -> Option<usize> {
    let rest = text.strip_prefix(b"[")?;
    let parameters = rest.iter().take(32).take_while(|byte| matches!(byte, b'0'..=b';')).count();
    matches!(rest.get(parameters)?, b'm' | b'K').then_some(parameters + 2)
}

/// The length of the tags from the end of one run of an office file's text to the next in the same paragraph.
fn between_runs(text: &[u8]) -> Option<usize> {
    let text = &text[..text.len().min(LONGEST_MARKUP)];
    let mut length = 0;
    while text.get(length) == Some(&b'<') {
        let tag = &text[length + 1..length + memchr::memchr(b'>', &text[length..])?];
        length += tag.len() + 2;
        match tag.split(|byte| *byte == b' ').next()? {
            b"w:t" | b"a:t" | b"t" => return Some(length),
            b"/w:p" | b"/a:p" | b"/si" | b"/is" | b"w:br/" | b"w:tab/" => return None,
            _ => {}
        }
    }
    None
}
