//! Replaces the secrets in a short text, such as an event's target.

use std::borrow::Cow;
use std::ops::Range;

use crate::{Detector, Finding, fingerprint_of, tokens};

/// What a replaced secret starts with. Its fingerprint or its kind follows, and a closing bracket.
pub const MARKER: &str = "[redacted:";
/// No rule matches a shorter text.
const SHORTEST_MATCH: usize = 10;
const LONGEST_PREFIX: usize = 32;

impl Detector {
    /// A token keeps its public prefix and gains a fingerprint, which tells tokens apart and shows which one leaked.
    pub fn redact<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.redact_where(text, |_| true)
    }

    /// The same for only some of the secrets.
    pub fn redact_where<'t>(&self, text: &'t str, is_wanted: impl Fn(&Finding) -> bool) -> Cow<'t, str> {
        if text.len() < SHORTEST_MATCH && self.custom_rules().is_empty() {
            return Cow::Borrowed(text);
        }
        let mut redacted = String::new();
        let mut copied = 0;
        for finding in self.find(text.as_bytes()).into_iter().filter(is_wanted) {
            let prefix = &finding.value[..finding.public_prefix];
            let shown =
                if text.as_bytes()[finding.range.start..].starts_with(prefix) { prefix.len() } else { 0 };
            let start = text.floor_char_boundary(finding.range.start + shown).max(copied);
            let name = finding.fingerprint().map_or(finding.kind, Cow::Owned);
            redacted.extend([&text[copied..start], MARKER, &name, "]"]);
            copied = text.ceil_char_boundary(finding.range.end).max(start);
        }
        if redacted.is_empty() { Cow::Borrowed(text) } else { Cow::Owned(redacted + &text[copied..]) }
    }
}

/// A secret that [`Detector::redact`] has replaced with its fingerprint.
pub struct RedactedSecret<'t> {
    /// Of its public prefix and its marker.
    pub range: Range<usize>,
    /// As far as the prefix tells.
    pub kind: &'static str,
    pub fingerprint: &'t str,
}

pub fn redacted_secrets(text: &str) -> impl Iterator<Item = RedactedSecret<'_>> {
    text.match_indices(MARKER).filter_map(|(start, _)| {
        let (fingerprint, _) = text[start + MARKER.len()..].split_once(']')?;
        hex::decode(fingerprint).ok().filter(|bytes| !bytes.is_empty())?;
        let anchors = tokens::rules().flat_map(|rule| rule.anchors().map(move |anchor| (rule.kind, anchor)));
        let known = anchors
            .filter(|(_, anchor)| text[..start].ends_with(anchor))
            .max_by_key(|(_, anchor)| anchor.len());
        let (kind, prefix) = known.unwrap_or(("secret", ""));
        let range = start - prefix.len()..start + MARKER.len() + fingerprint.len() + 1;
        Some(RedactedSecret { range, kind, fingerprint })
    })
}

/// Whether `redacted` is `original` with some parts replaced by markers, and each fingerprint is that of its part.
/// It holds whatever the rules were when the text was redacted.
pub fn is_redaction_of(redacted: &str, original: &str) -> bool {
    let mut parts = redacted.split("[redacted");
    let Some(mut position) = parts.next().filter(|start| original.starts_with(start)).map(str::len) else {
        return false;
    };
    let mut parts = parts.peekable();
    while let Some(part) = parts.next() {
        let Some((name, kept)) = part.split_once(']') else { return false };
        let fingerprint = name.strip_prefix(':').filter(|name| hex::decode(name).is_ok());
        let is_last = parts.peek().is_none();
        let fits = |end: &usize| {
            let rest = &original.as_bytes()[*end..];
            let mut starts = position.saturating_sub(LONGEST_PREFIX)..=position;
            let has_fingerprint =
                |start| Some(fingerprint_of(&original.as_bytes()[start..*end]).as_str()) == fingerprint;
            (if is_last { rest == kept.as_bytes() } else { rest.starts_with(kept.as_bytes()) })
                && (fingerprint.is_none() || starts.any(has_fingerprint))
        };
        let Some(end) = (position..=original.len()).find(fits) else { return false };
        position = end + kept.len();
    }
    position == original.len()
}
