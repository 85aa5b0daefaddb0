//! The rules for private keys, as text and in DER.

use std::ops::Range;

use crate::builtin::Pattern;
use crate::key_lines::body_length;
use crate::{Finding, Source};

const KIND: &str = "private-key";

/// How far a JSON Web Key reaches on either side of its `kty`.
const JSON_WEB_KEY_REACH: usize = 8 << 10;

static PRIVATE_PART: Pattern = Pattern::new(r#""d\\?":\s?\\?"[\w-]{42}"#);

pub(crate) struct KeyFormat {
    pub(crate) anchor: &'static [u8],
    /// What must follow the anchor.
    rest: Pattern,
    extent: Extent,
}

/// How far a key reaches.
enum Extent {
    /// As far as its pattern.
    Match,
    /// Through the base64 that follows, up to this marker.
    BodyUpTo(&'static str),
    /// As far as the length of the DER structure that it begins.
    DerLength,
    /// Over the JSON object that it is in, if that has a private part.
    JsonWebKey,
}

const fn format(anchor: &'static [u8], rest: &'static str, extent: Extent) -> KeyFormat {
    KeyFormat { anchor, rest: Pattern::new(rest), extent }
}

pub(crate) static FORMATS: [KeyFormat; 11] = [
    format(
        b"-----BEGIN",
        r"[A-Z0-9 +%]{1,24}PRIVATE(?:[ +]|%20)KEY(?:(?:[ +]|%20)BLOCK)?-----",
        Extent::BodyUpTo("-----END"),
    ),
    format(b"---- BEGIN SSH2", r" ENCRYPTED PRIVATE KEY ----", Extent::BodyUpTo("---- END")),
    format(b"PuTTY-User-Key-File-", r"[23]:", Extent::BodyUpTo("Private-MAC")),
    format(b"\"kty", r#"\\?":"#, Extent::JsonWebKey),
    // PKCS #8, for RSA and for the NIST curves.
    format(
        b"\x02\x01\x00\x30",
        r"\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00\x04\x82[\x00-\xff]{2}",
        Extent::DerLength,
    ),
    format(b"\x02\x01\x00\x30", r"[\x10\x13]\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06", Extent::DerLength),
    // PKCS #1.
    format(b"\x02\x01\x00\x02\x82", r"[\x01\x02][\x01\x81]\x00[\x80-\xff]", Extent::DerLength),
    // PKCS #8, for 25519.
    format(b"\x30\x05\x06\x03\x2b\x65", r"[\x6e\x70]\x04\x22\x04\x20[\x00-\xff]{32}", Extent::Match),
    // SEC 1.
    format(b"\x02\x01\x01\x04", r"\x20[\x00-\xff]{32}\xa0\x0a\x06\x08", Extent::Match),
    format(
        b"\x02\x01\x01\x04",
        r"(?:\x30[\x00-\xff]{48}|\x42[\x00-\xff]{66})\xa0\x07\x06\x05",
        Extent::Match,
    ),
    format(b"openssh-key-v1", r"\x00\x00\x00\x00", Extent::Match),
];

impl KeyFormat {
    pub(crate) fn find_at(&self, bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
        let start = anchor.start;
        let matched = self.rest.end_from(bytes, anchor.end)?;
        let end = match self.extent {
            Extent::Match => matched,
            Extent::JsonWebKey => return json_web_key(bytes, start),
            Extent::BodyUpTo(marker) => matched + body_length(&bytes[matched..], marker)?,
            Extent::DerLength => {
                let length = match bytes[..start] {
                    [.., 0x30, 0x82, high, low] => u16::from_be_bytes([high, low]).into(),
                    [.., 0x30, 0x81, length] | [.., 0x30, length] => usize::from(length),
                    _ => return None,
                };
                (start + length).clamp(matched, bytes.len())
            }
        };
        Some(Finding::new(KIND, Source::PrivateKey, bytes, start..end))
    }
}

fn json_web_key(bytes: &[u8], inside: usize) -> Option<Finding> {
    let from = inside.saturating_sub(JSON_WEB_KEY_REACH);
    let start = from + memchr::memrchr(b'{', &bytes[from..inside])? + 1;
    let end = inside + memchr::memchr(b'}', &bytes[inside..bytes.len().min(inside + JSON_WEB_KEY_REACH)])?;
    PRIVATE_PART.find_in(bytes, start..end).map(|_| Finding::new(KIND, Source::PrivateKey, bytes, start..end))
}
