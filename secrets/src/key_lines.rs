//! How far a private key's base64 reaches, whatever stands between its lines: markup, colour codes or a
//! log's other fields. Too short leaves it in a redacted copy, and too long hides text from the reviewer.

use std::ops::{Range, RangeInclusive};

use memchr::memmem;

use crate::WINDOW_OVERLAP;

/// Of a full line, with a letter or two of markup stuck to it.
const WIDTHS: RangeInclusive<usize> = 60..=84;
const LONGEST_MARKUP: usize = 1024;

pub(crate) fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(byte)
}

/// `rest` follows a key's header. `None` for a header by itself, as in a program that reads keys.
pub(crate) fn body_length(rest: &[u8], marker: &str) -> Option<usize> {
    // After a quote or markup, only a whole line tells a key from such a program.
    let is_plain = rest.first().is_some_and(|next| next.is_ascii_whitespace() || *next == b'\\');
    let is_a_line = |run: &Range<usize>| match is_plain {
        true => run.len() >= 16,
        false => run.len() >= *WIDTHS.start() && has_both_cases(&rest[run.clone()]),
    };
    let within = &rest[..rest.len().min(WINDOW_OVERLAP)];
    let within = &within[..memmem::find(within, b"-----BEGIN").unwrap_or(within.len())];
    let end = memmem::find(within, marker.as_bytes());
    let first = runs(&within[..end.unwrap_or(within.len()).min(LONGEST_MARKUP)]).find(is_a_line)?;
    Some(end.unwrap_or_else(|| lines_end(rest, first.start)))
}

/// The end of the line of base64 around `inside`, and of those like it that follow.
pub(crate) fn lines_end(bytes: &[u8], inside: usize) -> usize {
    let start =
        inside - bytes[..inside].iter().rev().take(*WIDTHS.end()).take_while(|byte| is_base64(byte)).count();
    let rest = &bytes[start..];
    let mut runs = runs(rest);
    let mut end = runs.next().map_or(0, |first| first.end);
    if !WIDTHS.contains(&end) {
        return start + end;
    }
    // The last line is shorter, and is known by standing as far from the others as they do.
    let mut spacing = None::<usize>;
    let mut last = None;
    for run in runs {
        let between = &rest[end..run.start];
        if between.len() > LONGEST_MARKUP {
            break;
        }
        if run.len() < 8 {
            continue;
        }
        if memmem::find(between, b"-----").is_some() {
            break;
        }
        if WIDTHS.contains(&run.len()) && has_both_cases(&rest[run.clone()]) {
            (end, spacing, last) = (run.end, Some(between.len()), None);
        } else if spacing == Some(between.len()) && has_both_cases(&rest[run.clone()]) {
            last = Some(run.end);
        }
    }
    start + last.unwrap_or(end)
}

/// Unlike a digest in hex.
fn has_both_cases(run: &[u8]) -> bool {
    run.iter().any(u8::is_ascii_uppercase) && run.iter().any(u8::is_ascii_lowercase)
}

/// Of base64, also as a URL escapes it.
fn runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    bytes.split(|byte| !is_base64(byte) && *byte != b'%').map(move |run| {
        let range = start..start + run.len();
        start = range.end + 1;
        range
    })
}
