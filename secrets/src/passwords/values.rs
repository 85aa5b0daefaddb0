//! Says where a value ends, and whether it may be a real password.

use crate::randomness::{is_filler, is_mostly_filler, is_words, looks_random};

const SHORTEST_PASSWORD: usize = 6;
pub(super) const SHORTEST_KEY: usize = 16;
/// A value is judged by this much. If it is a secret, all of it is taken.
pub(super) const JUDGED_BYTES: usize = 256;

/// What manuals write in a password's place.
const STAND_INS: [&str; 12] = [
    "pass",
    "pwd",
    "secret",
    "example",
    "change",
    "placeholder",
    "your",
    "redacted",
    "dummy",
    "test",
    "token",
    "sample",
];

pub(super) fn end_of_run(bytes: &[u8], start: usize, is_part: fn(u8) -> bool) -> usize {
    start + bytes[start..].iter().take_while(|byte| is_part(**byte)).count()
}

/// Where `quote` stands again on the line, unless it is escaped there.
pub(super) fn closing_quote(bytes: &[u8], start: usize, quote: &[u8]) -> Option<usize> {
    let mut position = start;
    loop {
        position += match &bytes[position..] {
            rest if rest.starts_with(quote) => return Some(position),
            [] | [..b' ', ..] | [b'\\', b'n', ..] => return None,
            [b'\\', _, ..] => 2,
            _ => 1,
        };
    }
}

/// Whether it stands where a secret would: a variable, a template's field, a path, or a word such as "changeme".
pub(super) fn is_stand_in(value: &[u8]) -> bool {
    let is_prose = value.len() < SHORTEST_KEY || !looks_random(value);
    let has_digit = value.iter().any(u8::is_ascii_digit);
    let has_braces = value.windows(2).any(|pair| matches!(pair, b"${" | b"{{" | b"{}"));
    // A generated key may have these anywhere else.
    let has_template = has_braces || value.starts_with(b"$(") || value.starts_with(b"%(");
    value.len() < SHORTEST_PASSWORD
        || is_filler(value)
        || (value.len() >= SHORTEST_KEY && is_mostly_filler(value))
        || has_template
        || has(value, "://")
        || has(value, "[redacted")
        || (is_prose
            && (b"${<[%(*/~.@-".contains(&value[0])
                || ["%s", "$(", "%("].iter().any(|mark| has(value, mark))))
        || (!has_digit && has_stand_in_word(value))
}

/// As `password123` has. A long random value may have one by chance.
pub(super) fn has_stand_in_word(value: &[u8]) -> bool {
    (value.len() < SHORTEST_KEY || !looks_random(value)) && STAND_INS.iter().any(|word| has(value, word))
}

fn has(value: &[u8], text: &str) -> bool {
    value.windows(text.len()).any(|part| part.eq_ignore_ascii_case(text.as_bytes()))
}

/// Whether it is more than words, as a password that someone chose under the usual demands is.
pub(super) fn is_strong(value: &[u8]) -> bool {
    let has_digit_or_symbol = value.iter().any(|byte| byte.is_ascii_digit() || b"!@#$%^+".contains(byte));
    let is_chosen = has_digit_or_symbol && value.iter().any(u8::is_ascii_alphabetic) && !is_words(value);
    value.len() >= 8 && (is_chosen || (value.len() >= SHORTEST_KEY && looks_random(value)))
}

/// A single word is more often a caption or a type's name than a password.
pub(super) fn is_plain_word(value: &[u8]) -> bool {
    value.iter().all(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
        && (value.len() < SHORTEST_KEY || !looks_random(value))
}

pub(super) fn is_in_key(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=_-.~".contains(&byte)
}

/// Whether it can be in a value that has no quotation marks of its own.
pub(super) fn is_in_word(byte: u8) -> bool {
    byte > b' ' && !b"\"'\\`\x7f".contains(&byte)
}

/// The same, but for the punctuation that ends a name in code.
pub(super) fn is_in_name(byte: u8) -> bool {
    is_in_word(byte) && !b",;&<>()[]{}".contains(&byte)
}
