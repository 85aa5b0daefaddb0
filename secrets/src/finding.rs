//! What the detector reports.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;

use aws_lc_rs::digest::{SHA256, digest};

use crate::LoginPlaces;
use crate::decode::Encoding;

/// A password shorter than this could be guessed from its fingerprint.
const SHORTEST_FINGERPRINTED: usize = 20;

/// One secret in some bytes. It has no `Debug`, so that the value can't reach a message.
#[derive(Clone)]
pub struct Finding {
    /// The name of its rule, such as `github-token`.
    pub kind: Cow<'static, str>,
    pub source: Source,
    pub confidence: Confidence,
    /// Its place in the bytes that were searched. For an encoded secret, that is the place of the encoded form.
    pub range: Range<usize>,
    /// The outermost encoding that it was under.
    pub encoding: Option<&'static str>,
    pub login: LoginPlaces,
    /// How many of its first bytes are the same in every token of its kind.
    pub(crate) public_prefix: usize,
    pub(crate) value: Vec<u8>,
}

/// The sort of rule that made a finding. Of two findings that overlap, the later sort is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// No secret, but an archive inside text, which may hide one.
    Archive,
    /// A value that is known by its label or its place, such as a password in a URL.
    Password,
    /// One of the operator's patterns.
    Pattern,
    Token,
    PrivateKey,
    /// A value that the operator planted.
    Planted,
}

/// How likely a finding is to be a real secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    /// Things that are not secrets look like this too.
    Low,
    High,
}

impl Finding {
    pub(crate) fn new(
        kind: impl Into<Cow<'static, str>>,
        source: Source,
        bytes: &[u8],
        range: Range<usize>,
    ) -> Self {
        Self {
            kind: kind.into(),
            source,
            confidence: Confidence::High,
            value: bytes[range.clone()].to_vec(),
            range,
            encoding: None,
            login: LoginPlaces::default(),
            public_prefix: 0,
        }
    }

    /// The start of the secret's SHA-256. `None` if the secret could be guessed from that.
    pub fn fingerprint(&self) -> Option<String> {
        (self.source == Source::Token || self.value.len() >= SHORTEST_FINGERPRINTED).then(|| self.digest())
    }

    /// The same for any secret. It tells findings apart, and is not to be shown.
    pub fn digest(&self) -> String {
        fingerprint_of(&self.value)
    }

    /// Whether it stands in the text itself, and not inside base64, hex or compressed data.
    pub fn is_plain_or_escaped(&self) -> bool {
        self.encoding.is_none_or(|name| name == Encoding::Escapes.name())
    }

    pub fn is_part_of(&self, text: &str) -> bool {
        memchr::memmem::find(text.as_bytes(), &self.value).is_some()
    }

    /// Enough to recognise it by: its length, and at most its first four characters.
    pub fn masked(&self) -> String {
        let shown = match self.source {
            Source::Token | Source::Pattern => (self.value.len() / 4).min(4),
            Source::Archive | Source::Password | Source::PrivateKey | Source::Planted => 0,
        };
        format!("{}**** ({} bytes)", self.value[..shown].escape_ascii(), self.value.len())
    }

    /// Orders two readings of the same bytes of `text`. The greater is the better.
    fn rank(&self, text: &[u8]) -> impl Ord + use<> {
        let ends_at_an_escape =
            matches!(text[self.range.end..], [b'%', ..] | [b'\\', b'/', ..] | [b'&', b'#', ..]);
        let is_plain = self.encoding.is_none() && !ends_at_an_escape;
        (self.confidence, self.source, self.public_prefix, is_plain, self.value.len())
    }
}

/// The first twelve hex digits of a value's SHA-256.
pub fn fingerprint_of(value: &[u8]) -> String {
    hex::encode(&digest(&SHA256, value).as_ref()[..6])
}

/// Sorts findings in `text`, and makes one of those that overlap. Planted values and archives stay apart.
pub(crate) fn merge(mut findings: Vec<Finding>, text: &[u8]) -> Vec<Finding> {
    findings.sort_by_key(|finding| (finding.range.start, Reverse(finding.range.end)));
    let mut merged: Vec<Finding> = Vec::new();
    for finding in findings {
        let stays_apart = |last: &Finding| {
            let sources = (last.source, finding.source);
            last.kind != finding.kind
                && matches!(
                    sources,
                    (Source::Planted, Source::Planted) | (Source::Archive, _) | (_, Source::Archive)
                )
        };
        match merged.last_mut() {
            Some(last) if finding.range.start < last.range.end && !stays_apart(last) => {
                let range = last.range.start..last.range.end.max(finding.range.end);
                if finding.rank(text) > last.rank(text) {
                    *last = finding;
                }
                last.range = range;
            }
            _ => merged.push(finding),
        }
    }
    merged
}
