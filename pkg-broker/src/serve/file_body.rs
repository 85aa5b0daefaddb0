//! A stored file as a response, whole or one range of it, read a block at a time.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, ETAG, HeaderValue, IF_RANGE, RANGE};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use outgate_brokers::http::{Body, Delivered};
use outgate_brokers::{Permit, storage_failed};
use outgate_policy::Refusal;
use outgate_trace::field;

use crate::store::Verified;

/// The file has just been hashed or written, so a read comes from memory and needs no thread.
struct FileBody {
    file: Verified,
    left: Range<u64>,
}

/// It has no `Last-Modified`, which would tell when another sandbox fetched the file.
pub(crate) fn respond(head: &Parts, file: Verified, permit: Arc<Permit>) -> Response<Body> {
    let size = file.size;
    let tag = format!("\"{}\"", file.seen.record.sha256);
    let is_same_file = head.headers.get(IF_RANGE).is_none_or(|known| *known == *tag);
    let asked = head
        .headers
        .get(RANGE)
        .filter(|_| is_same_file)
        .and_then(|range| range_of(range.to_str().ok()?, size));
    let (status, content_range) = match &asked {
        None => (StatusCode::OK, None),
        Some(range) if range.is_empty() => {
            (StatusCode::RANGE_NOT_SATISFIABLE, Some(format!("bytes */{size}")))
        }
        Some(range) => {
            (StatusCode::PARTIAL_CONTENT, Some(format!("bytes {}-{}/{size}", range.start, range.end - 1)))
        }
    };
    let range = asked.unwrap_or(0..size);
    let headers = [
        (ACCEPT_RANGES, "bytes".to_owned()),
        (ETAG, tag),
        (CONTENT_LENGTH, (range.end - range.start).to_string()),
    ];
    for range in content_range.iter() {
        permit.note(field::RANGE, range.as_str());
    }

    let left = if head.method == Method::HEAD { 0..0 } else { range };
    let mut response =
        super::typed("application/octet-stream", Delivered::body(FileBody { file, left }, permit, "served"));
    *response.status_mut() = status;
    let headers = headers.into_iter().chain(content_range.map(|range| (CONTENT_RANGE, range)));
    response
        .headers_mut()
        .extend(headers.filter_map(|(name, value)| Some((name, HeaderValue::try_from(value).ok()?))));
    response
}

/// Empty if it lies outside the file. `None` for several ranges or a malformed one, which get the whole.
fn range_of(header: &str, size: u64) -> Option<Range<u64>> {
    let (first, last) = header.trim().strip_prefix("bytes=")?.split_once('-')?;
    let number = |digits: &str| digits.parse::<u64>().ok();
    Some(match (first, last) {
        ("", length) => size.saturating_sub(number(length)?)..size,
        (first, "") => number(first)?.min(size)..size,
        (first, last) => {
            let (first, last) = number(first).zip(number(last)).filter(|(first, last)| first <= last)?;
            first.min(size)..last.saturating_add(1).min(size)
        }
    })
}

impl hyper::body::Body for FileBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        const BLOCK: u64 = 128 << 10;
        let mut block = vec![0; (self.left.end - self.left.start).min(BLOCK) as usize];
        let read = self.file.file().read_exact_at(&mut block, self.left.start).map_err(storage_failed);
        self.left.start += block.len() as u64;
        Poll::Ready((!block.is_empty()).then(|| read.map(|()| Frame::data(block.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.left.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left.end - self.left.start)
    }
}
