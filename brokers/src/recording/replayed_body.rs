//! Sends a recorded response again, in the pieces in which it came.

use std::fs::File;
use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{CONTENT_LENGTH, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use outgate_policy::{Reason, Refusal};
use outgate_trace::recording::{BlobFolder, Headers, RecordedResponse};
use tokio::task::block_in_place;
use tokio::time::Sleep;

use super::player::damaged;

const BLOCK: u64 = 128 << 10;
const MAX_PIECE: u64 = 16 << 20;
/// How long a body that was broken off stays open, for a client that will leave at the same point again.
const CUT_DELAY: Duration = Duration::from_secs(1);

/// The body of a recorded response.
pub struct ReplayedBody {
    file: Option<File>,
    left: u64,
    pieces: std::vec::IntoIter<u32>,
    trailers: Option<HeaderMap>,
    has_length: bool,
    /// Whether the last piece is yet to be flushed, so that the next is not joined to it.
    must_yield: bool,
    cut: Option<Option<Pin<Box<Sleep>>>>,
    has_failed: bool,
}

impl ReplayedBody {
    /// All of the body has matched its digest by the time that this returns.
    pub fn response(folder: &BlobFolder, recorded: RecordedResponse) -> Result<Response<Self>, Refusal> {
        let RecordedResponse { status, headers, body, pieces, trailers, is_cut, has_failed, .. } = recorded;
        let file =
            body.map(|blob| block_in_place(|| folder.open(&blob.sha256))).transpose().map_err(damaged)?;
        let left =
            file.as_ref().map_or(Ok(0), |file| file.metadata().map(|found| found.len())).map_err(damaged)?;
        let headers = header_map(headers).map_err(damaged)?;
        let mut response = Response::new(Self {
            file,
            left,
            pieces: pieces.into_iter(),
            trailers: Some(header_map(trailers).map_err(damaged)?).filter(|trailers| !trailers.is_empty()),
            has_length: headers.contains_key(CONTENT_LENGTH) && !is_cut,
            must_yield: false,
            cut: is_cut.then_some(None),
            has_failed,
        });
        let status = StatusCode::from_u16(status).ok().filter(|status| !status.is_informational());
        *response.status_mut() =
            status.ok_or_else(|| damaged(io::Error::other("a response has no status")))?;
        *response.headers_mut() = headers;
        Ok(response)
    }

    pub fn bytes_left(&self) -> u64 {
        self.left
    }

    fn next_piece(&mut self) -> io::Result<Bytes> {
        let length = self.pieces.next().map_or(BLOCK, u64::from).clamp(1, MAX_PIECE).min(self.left);
        let mut piece = vec![0; length as usize];
        self.file.as_ref().ok_or(io::ErrorKind::NotFound)?.read_exact(&mut piece)?;
        self.left -= length;
        Ok(piece.into())
    }
}

fn header_map(headers: Headers) -> io::Result<HeaderMap> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        let bytes = Vec::from_iter(value.chars().map(|character| character as u8));
        let name = HeaderName::try_from(name).map_err(io::Error::other)?;
        map.try_append(name, HeaderValue::try_from(bytes).map_err(io::Error::other)?)
            .map_err(io::Error::other)?;
    }
    Ok(map)
}

/// The refusal that the recorded sandbox got.
pub fn recorded_refusal(reason: &str, message: String, fix: String) -> Refusal {
    let known = Reason::ALL.iter().find(|known| known.code() == reason);
    Refusal::new(
        known.copied().unwrap_or(Reason::UpstreamFailed),
        outgate_trace::shorten(message),
        outgate_trace::shorten(fix),
    )
}

impl Body for ReplayedBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if std::mem::take(&mut self.must_yield) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if self.left > 0 {
            self.must_yield = true;
            return Poll::Ready(Some(self.next_piece().map(Frame::data).map_err(damaged)));
        }
        let Some(delay) = &mut self.cut else {
            return Poll::Ready(self.trailers.take().map(Frame::trailers).map(Ok));
        };
        ready!(delay.get_or_insert_with(|| Box::pin(tokio::time::sleep(CUT_DELAY))).as_mut().poll(cx));
        if self.has_failed {
            let message = "the origin broke its response off here, when this was recorded";
            return Poll::Ready(Some(Err(Refusal::new(Reason::UpstreamFailed, message, "record it again"))));
        }
        let message = "the recorded client stopped reading here";
        Poll::Ready(Some(Err(Refusal::new(
            Reason::NotRecorded,
            message,
            "record it again, and read it to its end",
        ))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0 && self.trailers.is_none() && self.cut.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.has_length { SizeHint::with_exact(self.left) } else { SizeHint::new() }
    }
}
