//! A stored file or a spooled document as a response, read a block at a time.

use std::ops::Range;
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
use tokio::sync::OwnedSemaphorePermit;

use crate::spool::Spool;
use crate::store::Verified;

/// The file has just been hashed or written, so a read comes from memory and needs no thread.
struct FileBody {
    contents: Contents,
    left: Range<u64>,
}

enum Contents {
    File(Verified),
    Document { spool: Arc<Spool>, _turn: Option<OwnedSemaphorePermit> },
}

/// The response that carries a document which the broker has rendered. `turn` is held until it has been sent.
pub(crate) fn respond_with_document(
    head: &Parts,
    content_type: &'static str,
    document: Arc<Spool>,
    turn: Option<OwnedSemaphorePermit>,
    permit: Arc<Permit>,
) -> Response<Body> {
    let size = document.size();
    let left = if head.method == Method::HEAD { 0..0 } else { 0..size };
    let body = FileBody { contents: Contents::Document { spool: document, _turn: turn }, left };
    let mut response = super::typed(content_type, Delivered::body(body, permit, "served"));
    response.headers_mut().insert(CONTENT_LENGTH, size.into());
    response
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
    let mut response = super::typed(
        "application/octet-stream",
        Delivered::body(FileBody { contents: Contents::File(file), left }, permit, "served"),
    );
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
        let next = self.left.start..self.left.end.min(self.left.start + BLOCK);
        if next.is_empty() {
            return Poll::Ready(None);
        }
        self.left.start = next.end;
        let block = match &self.contents {
            Contents::Document { spool, .. } => spool.read(next).map(Bytes::from),
            Contents::File(file) => file.contents().read(next),
        };
        Poll::Ready(Some(block.map(Frame::data).map_err(storage_failed)))
    }

    fn is_end_stream(&self) -> bool {
        self.left.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left.end - self.left.start)
    }
}
