//! Ranges on a host whose responses are scrubbed. A credential could be had a few bytes at a time, so the origin is
//! asked for a margin on either side, and what the client wanted is cut from the scrubbed result.

use hyper::body::Bytes;
use hyper::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue,
};
use hyper::http::response::Parts;
use hyper::{StatusCode, ext::ReasonPhrase};
use outgate_policy::{Reason, Refusal};

/// The first that a request has is the one that counts.
const RANGE_HEADERS: [&str; 3] = ["x-ms-range", "range", "request-range"];
/// Those that describe the bytes that the origin sent, and not the ones that the client gets.
const DIGEST_HEADERS: [&str; 3] = ["content-md5", "content-digest", "x-ms-content-crc64"];

/// The range that a client asked for.
pub(crate) struct WantedRange {
    bounds: Bounds,
    margin: u64,
}

#[derive(Clone, Copy)]
enum Bounds {
    /// The first byte, and the last if it is named.
    From(u64, Option<u64>),
    /// So many at the end.
    Last(u64),
}

/// Cuts a stream down to the wanted range.
pub(crate) struct Trim {
    to_skip: u64,
    pub(crate) to_take: u64,
}

impl WantedRange {
    /// Widens the range in a request's headers. Any other than one range of bytes is removed, as HTTP allows.
    pub(crate) fn widen(headers: &mut HeaderMap, path: &str, margin: usize) -> Option<Self> {
        let margin = margin as u64;
        let removed = RANGE_HEADERS.map(|name| Some((name, headers.remove(name)?)));
        let (name, value) = removed.into_iter().flatten().next()?;
        let (first, last) = value.to_str().ok()?.trim().strip_prefix("bytes=")?.split_once('-')?;
        let bounds = match (first, last) {
            ("", count) => Bounds::Last(count.parse().ok()?),
            (first, "") => Bounds::From(first.parse().ok()?, None),
            (first, last) => Bounds::From(first.parse().ok()?, Some(last.parse().ok()?)),
        };
        // gzip can be read only from its start.
        let before = if path.to_ascii_lowercase().ends_with("gz") { u64::MAX } else { margin };
        let widened = match bounds {
            Bounds::From(first, Some(last)) if last < first => return None,
            Bounds::From(first, Some(last)) => {
                format!(
                    "{}-{}",
                    first.saturating_sub(before),
                    last.saturating_add(margin).min(i64::MAX as u64)
                )
            }
            Bounds::From(first, None) => format!("{}-", first.saturating_sub(before)),
            Bounds::Last(count) => {
                count.checked_add(before).map_or("0-".to_owned(), |count| format!("-{count}"))
            }
        };
        headers.insert(HeaderName::from_static(name), format!("bytes={widened}").try_into().ok()?);
        Some(Self { bounds, margin })
    }

    /// Makes the head of a partial response that of the wanted range. `None` if the response is not partial.
    pub(crate) fn narrow(&self, head: &mut Parts) -> Result<Option<Trim>, Refusal> {
        if head.status != StatusCode::PARTIAL_CONTENT {
            return Ok(None);
        }
        let unchecked = || {
            let message = "the origin sent a part that can't be checked for the credential";
            Refusal::new(Reason::CredentialInResponse, message, "ask for the whole of it, with no Range")
        };
        let (start, end, total) = content_range(&head.headers).ok_or_else(unchecked)?;
        let (first, last) = match self.bounds {
            Bounds::From(first, last) => (first, last.unwrap_or(u64::MAX)),
            Bounds::Last(count) => (total.ok_or_else(unchecked)?.saturating_sub(count), u64::MAX),
        };
        // An origin may send less than was asked, and its last bytes then have no margin.
        let is_to_the_end = total.is_none_or(|total| end.saturating_add(1) >= total);
        let last = last.min(if is_to_the_end { end } else { end.saturating_sub(self.margin) });
        let has = |name, text: &str| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .is_some_and(|value| value.contains(text))
        };
        let is_unreadable = has(CONTENT_ENCODING, "gzip") || (start > 0 && has(CONTENT_TYPE, "gzip"));
        if is_unreadable || start > first.saturating_sub(self.margin) || (first > last && !is_to_the_end) {
            return Err(unchecked());
        }
        let total = total.map_or("*".to_owned(), |total| total.to_string());
        let (range, trim) = if first > last {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            head.extensions.remove::<ReasonPhrase>();
            ("*".to_owned(), Trim { to_skip: 0, to_take: 0 })
        } else {
            (
                format!("{first}-{last}"),
                Trim { to_skip: first - start, to_take: (last - first).saturating_add(1) },
            )
        };
        for name in DIGEST_HEADERS {
            head.headers.remove(name);
        }
        let range = HeaderValue::try_from(format!("bytes {range}/{total}")).map_err(|_| unchecked())?;
        head.headers.insert(CONTENT_RANGE, range);
        head.headers.insert(CONTENT_LENGTH, trim.to_take.into());
        Ok(Some(trim))
    }
}

/// The first byte, the last, and the size of the whole if that is known.
fn content_range(headers: &HeaderMap) -> Option<(u64, u64, Option<u64>)> {
    let (range, total) =
        headers.get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.trim().split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?, total.parse().ok()))
}

impl Trim {
    /// The wanted part of the stream's next piece.
    pub(crate) fn cut(&mut self, piece: Bytes) -> Bytes {
        let skipped = self.to_skip.min(piece.len() as u64);
        let taken = self.to_take.min(piece.len() as u64 - skipped);
        self.to_skip -= skipped;
        self.to_take -= taken;
        piece.slice(skipped as usize..(skipped + taken) as usize)
    }
}
