//! The rules for providers' tokens, which `tokens.txt` lists.
//!
//! No word such as "example" excuses a match, since whoever wrote the text could add it.

use std::borrow::Cow;
use std::ops::Range;

use crate::builtin::Pattern;
use crate::key_lines::is_base64;
use crate::randomness::{is_mixed_case, is_mostly_filler, is_words, looks_random};
use crate::{Confidence, Finding, LoginField, LoginPlaces, Source};

pub(crate) const AWS_SECRET: &str = "aws-secret-key";
pub(crate) const AWS_SECRET_BYTES: usize = 40;
/// How far before its anchor a token may start. A JSON Web Token's header can hold certificates.
const LONGEST_LEAD: usize = 16 << 10;
/// An anchor this long doesn't turn up in base64 by chance.
const UNMISTAKABLE_ANCHOR: usize = 7;

const CLASSES: [(&str, &str); 8] = [
    ("%a", "[A-Za-z0-9]"),
    ("%l", "[a-z0-9]"),
    ("%U", "[A-Z0-9]"),
    ("%h", "[0-9a-f]"),
    ("%H", "[0-9A-Fa-f]"),
    ("%u", "[A-Za-z0-9_-]"),
    ("%b", "[A-Za-z0-9+/]"),
    ("%g", "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
];

/// What follows a key's ID in a signed request. The ID is public there.
static AWS_SCOPE: Pattern = Pattern::new(r"(?:\\?/|%(?:25)?2[Ff])\d{8}(?:\\?/|%(?:25)?2[Ff])");

/// One line of `tokens.txt`.
pub(crate) struct TokenRule {
    pub(crate) kind: &'static str,
    before: Option<Pattern>,
    anchors: &'static str,
    after: Pattern,
    needs_own_word: bool,
    confidence: Confidence,
    login: LoginPlaces,
}

/// The columns of each line that has a rule.
pub(crate) fn lines() -> impl Iterator<Item = Vec<&'static str>> {
    let lines = include_str!("tokens.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_ascii_whitespace().collect())
}

pub(crate) fn rules() -> impl Iterator<Item = TokenRule> {
    lines().filter_map(|columns| {
        let [kind, shape, flags @ ..] = &columns[..] else { return None };
        let (before, rest) = shape.split_once('<')?;
        let (anchors, after) = rest.split_once('>')?;
        let at_the_end = |shape| Cow::Owned(format!("(?:{})$", expand(shape)));
        Some(TokenRule {
            kind,
            before: (!before.is_empty()).then(|| Pattern::expanded_by(before, at_the_end)),
            anchors,
            after: Pattern::expanded_by(after, expand),
            needs_own_word: flags.contains(&"word"),
            confidence: if flags.contains(&"low") { Confidence::Low } else { Confidence::High },
            login: LoginPlaces {
                key_header: !flags.contains(&"bearer"),
                url: flags.contains(&"url"),
                oauth_grant: flags.contains(&"grant"),
                field: None,
            },
        })
    })
}

/// Spells out a shape's abbreviated classes.
pub(crate) fn expand(shape: &'static str) -> Cow<'static, str> {
    CLASSES.iter().fold(shape.to_owned(), |shape, (short, class)| shape.replace(short, class)).into()
}

impl TokenRule {
    pub(crate) fn anchors(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.anchors.split('|')
    }

    /// The bytes around `anchor` that have the rule's shape.
    pub(crate) fn match_at(&self, bytes: &[u8], anchor: &Range<usize>) -> Option<Range<usize>> {
        // Most anchors that are found are parts of ordinary words, and this spares their expressions.
        let is_inside_a_word = self.before.is_none() && !starts_a_word(&bytes[..anchor.start]);
        if is_inside_a_word && self.needs_own_word {
            return None;
        }
        let start = match &self.before {
            Some(before) => {
                before.find_in(bytes, anchor.start.saturating_sub(LONGEST_LEAD)..anchor.start)?.start
            }
            None => anchor.start,
        };
        Some(start..self.after.end_from(bytes, anchor.end)?)
    }

    /// Adds a finding if the match at `range` is a token, and not a name or a part of some base64.
    pub(crate) fn confirm(
        &self,
        bytes: &[u8],
        range: Range<usize>,
        anchor: &Range<usize>,
        is_decoded: bool,
        findings: &mut Vec<Finding>,
    ) {
        let public_prefix = if self.before.is_none() { anchor.len() } else { 0 };
        let body = &bytes[range.start + public_prefix..range.end];
        let has_end = is_decoded || bytes.get(range.end).is_none_or(|next| !next.is_ascii_alphanumeric());
        let is_own_word = has_end && starts_a_word(&bytes[..range.start]);
        let is_token = match (is_own_word, self.needs_own_word) {
            (true, true) => looks_random(body),
            (true, false) => !is_words(body),
            (false, true) => false,
            // A database's page or a pickle has nothing between one value and the next.
            (false, false) => looks_random(body) && (anchor.len() > 3 || is_mixed_case(body)),
        };
        if !is_token || (anchor.len() < UNMISTAKABLE_ANCHOR && is_part_of_base64(bytes, &range, anchor, body))
        {
            return;
        }
        let is_aws_id = self.kind.starts_with("aws-") && self.kind.ends_with("access-key");
        // Any long random ID can have three given bytes in it, and only in binary data is a token joined to a word.
        let is_in_binary =
            || bytes[..range.start].iter().rev().take(128).any(|byte| matches!(byte, ..0x09 | 0x0e..0x1b));
        let may_be_chance = !is_own_word && anchor.len() <= 3 && !is_in_binary();
        let is_doubtful =
            may_be_chance || is_mostly_filler(body) || (is_aws_id && may_be_public(bytes, &range));
        if is_aws_id {
            findings.extend(aws_secret_after(bytes, range.end));
        }
        findings.push(Finding {
            confidence: if is_doubtful { Confidence::Low } else { self.confidence },
            login: LoginPlaces { field: LoginField::of(bytes, &range), ..self.login },
            public_prefix,
            ..Finding::new(self.kind, Source::Token, bytes, range)
        });
    }
}

/// Whether an AWS key's ID stands in a signed request, or may be a word such as `ASIAPACIFICSOUTHEAST`.
fn may_be_public(bytes: &[u8], id: &Range<usize>) -> bool {
    let names: [&[u8]; 2] = [b"AWSAccessKeyId=", b"\"AWSAccessKeyId\"\r\n\r\n"];
    AWS_SCOPE.end_from(bytes, id.end).is_some()
        || names.iter().any(|name| bytes[..id.start].ends_with(name))
        || (bytes[id.start..].starts_with(b"ASIA") && !bytes[id.clone()].iter().any(u8::is_ascii_digit))
}

fn starts_a_word(before: &[u8]) -> bool {
    match *before {
        [.., b'\\', b'n' | b'r' | b't'] | [] => true,
        // The end of a terminal's colour code.
        [.., b'[' | b';', _, b'm'] | [.., b'[' | b';', _, _, b'm'] | [.., b';', _, _, _, b'm'] => true,
        // A pickle's string, or a field of a Protocol Buffers message, after its length.
        [.., 0x8c | ..0x09 | 0x0e..0x1b, _] => true,
        [.., last] => !last.is_ascii_alphanumeric(),
    }
}

/// Whether the match is a stretch of a longer random text, which has every short anchor sooner or later.
fn is_part_of_base64(bytes: &[u8], range: &Range<usize>, anchor: &Range<usize>, body: &[u8]) -> bool {
    const LOOKED_AT: usize = 64;
    let token = &bytes[range.clone()];
    let is_url_safe = token.iter().any(|byte| b"-_".contains(byte));
    // The usual alphabet comes in lines, of which little may be left beside the match.
    let shortest_rest = if is_url_safe { LOOKED_AT } else { 12 };
    let is_digit = |byte: &&u8| {
        byte.is_ascii_alphanumeric() || b"-_".contains(byte) || (!is_url_safe && b"+/".contains(byte))
    };
    if !token.iter().all(|byte| is_digit(&byte)) || !is_mixed_case(body) {
        return false;
    }
    let before = bytes[..range.start].iter().rev().take(LOOKED_AT).take_while(is_digit).count();
    let after = bytes[range.end..].iter().take(LOOKED_AT).take_while(is_digit).count();
    let around = range.start - before..range.end + after;
    let rest = [&bytes[around.start..range.start], &bytes[range.end..around.end]].concat();
    let near = &bytes[around.start..around.end.min(anchor.end + 2 * LOOKED_AT)];
    let is_one_of_several =
        anchor.len() > 3 && memchr::memmem::find_iter(near, &bytes[anchor.clone()]).count() > 1;
    rest.len() >= shortest_rest && is_mixed_case(&rest) && !is_one_of_several
}

/// An AWS secret has no shape of its own, but often stands right after its key's ID.
fn aws_secret_after(bytes: &[u8], id_end: usize) -> Option<Finding> {
    let separator =
        bytes[id_end..].iter().take(8).take_while(|byte| b"\"',;:| \t\r\n".contains(byte)).count();
    let start = id_end + separator;
    let length = bytes[start..].iter().take(AWS_SECRET_BYTES + 1).take_while(|byte| is_base64(byte)).count();
    (separator > 0 && length == AWS_SECRET_BYTES)
        .then(|| Finding::new(AWS_SECRET, Source::Password, bytes, start..start + length))
}
