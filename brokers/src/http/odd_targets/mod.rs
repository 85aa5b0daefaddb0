//! Carries request targets that hyper's `Uri` can't hold, such as `/search?q=stars:>100` as curl and Go send it.
//!
//! Before hyper reads a request, each odd byte of its target is replaced by a private-use character, which `Uri` takes.
//! [`restore_target`] then gives the request the percent-encoded target, by which it is judged, and keeps the bytes as
//! they came for the origin. hyper still does all the framing, on what it is given.

#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod fuzzing;
mod http1;
mod http2;
mod reader;

use hyper::http::uri::PathAndQuery;
use hyper::{Request, Uri};

pub(super) use self::http1::Http1Targets;
pub(super) use self::http2::{
    ENDS_HEADERS, FRAME_HEADER_BYTES, HEADER_TABLE_BYTES, HEADERS, Http2Targets, STREAM_HEADER,
};
pub(super) use self::reader::Rewritten;
use super::RawTarget;

/// An odd byte's stand-in is this code point plus the byte.
const FIRST_STAND_IN: u32 = 0x10_FE00;

/// Whether `Uri` may reject the byte. It takes one above ASCII only as a part of UTF-8.
fn is_odd(byte: u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..)
}

fn with_stand_ins(target: &[u8]) -> Vec<u8> {
    let stand_in = |byte: &u8| char::from_u32(FIRST_STAND_IN + u32::from(*byte)).filter(|_| is_odd(*byte));
    String::from_iter(target.iter().map(|byte| stand_in(byte).unwrap_or(char::from(*byte)))).into_bytes()
}

/// Undoes the replacement in a request that hyper has read.
pub fn restore_target<B>(request: &mut Request<B>) {
    let Some(target) =
        request.uri().path_and_query().map(PathAndQuery::as_str).filter(|target| !target.is_ascii())
    else {
        return;
    };
    let mut raw = Vec::new();
    for c in target.chars() {
        let byte = u32::from(c).checked_sub(FIRST_STAND_IN).and_then(|byte| u8::try_from(byte).ok());
        match byte.filter(|byte| is_odd(*byte)) {
            Some(byte) => raw.push(byte),
            None => raw.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    let restored = PathAndQuery::try_from(&raw[..]).or_else(|_| {
        let encode =
            |byte: &u8| if is_odd(*byte) { format!("%{byte:02X}") } else { char::from(*byte).to_string() };
        let encoded = String::from_iter(raw.iter().map(encode));
        request.extensions_mut().insert(RawTarget(raw.into()));
        PathAndQuery::try_from(encoded)
    });
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = restored.ok();
    // No encoded target is longer than it was with its stand-ins.
    if let Ok(uri) = Uri::from_parts(parts) {
        *request.uri_mut() = uri;
    }
}

#[cfg(test)]
mod tests;
