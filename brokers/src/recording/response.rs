//! Copies a response into the recording as it goes to the sandbox.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::http::response::Parts;
use outgate_trace::recording::{BlobWriter, RecordedResponse, RecordedResult};

use super::PendingExchange;
use super::request::headers_as_recorded;

/// Past this many pieces, the rest of a body is replayed in blocks.
const MAX_PIECES: usize = 1 << 20;

/// A response's body that is recorded piece by piece. Its exchange is in the trace before its last piece goes out.
pub struct RecordedBody<B> {
    body: B,
    recording: Option<Box<Recording>>,
}

struct Recording {
    exchange: Box<PendingExchange>,
    response: RecordedResponse,
    writer: Option<BlobWriter>,
    bytes: u64,
}

impl PendingExchange {
    /// The head of its response, for [`RecordedBody::new`].
    pub fn response_of(head: &Parts) -> RecordedResponse {
        let mut headers = headers_as_recorded(&head.headers);
        // A replay compares no cookie, so its client does as well with a stand-in as with the live session.
        for (_, cookie) in headers.iter_mut().filter(|(name, _)| name == "set-cookie") {
            let (pair, attributes) = cookie.split_at(cookie.find(';').unwrap_or(cookie.len()));
            if let Some((name, _)) = pair.split_once('=').filter(|(_, value)| !value.is_empty()) {
                *cookie = format!("{name}=redacted{attributes}");
            }
        }
        RecordedResponse { status: head.status.as_u16(), headers, ..Default::default() }
    }
}

impl<B: Body> RecordedBody<B> {
    pub fn new(body: B, exchange: Box<PendingExchange>, response: RecordedResponse) -> Self {
        let mut this = Self {
            body,
            recording: Some(Box::new(Recording { exchange, response, writer: None, bytes: 0 })),
        };
        if this.body.is_end_stream() {
            this.finish(false);
        }
        this
    }
}

impl<B> RecordedBody<B> {
    fn push(&mut self, data: &[u8]) {
        let Some(recording) = &mut self.recording else { return };
        if let Err(error) = recording.push(data)
            && let Some(recording) = self.recording.take()
        {
            recording.exchange.finish(Err(error));
        }
    }

    fn finish(&mut self, is_cut: bool) {
        let Some(recording) = self.recording.take() else { return };
        let Recording { exchange, response, writer, .. } = *recording;
        let body = writer.map(BlobWriter::finish).transpose();
        exchange
            .finish(body.map(|body| RecordedResult::Response(RecordedResponse { body, is_cut, ..response })));
    }
}

impl Recording {
    /// Whether it has all that its head announced, after which hyper asks for no more.
    fn is_as_long_as_declared(&self) -> bool {
        let declared = self.response.headers.iter().find(|(name, _)| name == "content-length");
        declared.is_some_and(|(_, length)| length.parse() == Ok(self.bytes))
    }

    fn push(&mut self, data: &[u8]) -> io::Result<()> {
        self.exchange.take_room(data.len() as u64)?;
        self.bytes += data.len() as u64;
        if self.response.pieces.len() < MAX_PIECES {
            self.response.pieces.push(data.len().try_into().unwrap_or(u32::MAX));
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            absent => absent.insert(self.exchange.folder().begin()?),
        };
        writer.write(data)
    }
}

impl<B> Drop for RecordedBody<B> {
    fn drop(&mut self) {
        self.finish(true);
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for RecordedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &next {
            Some(Ok(frame)) => {
                if let Some(data) = frame.data_ref().filter(|data| !data.is_empty()) {
                    self.push(data);
                }
                if let Some((trailers, recording)) = frame.trailers_ref().zip(self.recording.as_mut()) {
                    recording.response.trailers = headers_as_recorded(trailers);
                }
                let is_whole =
                    self.recording.as_ref().is_some_and(|recording| recording.is_as_long_as_declared());
                if frame.is_trailers() || self.body.is_end_stream() || is_whole {
                    self.finish(false);
                }
            }
            Some(Err(_)) => {
                self.recording.iter_mut().for_each(|recording| recording.response.has_failed = true);
                self.finish(true)
            }
            None => self.finish(false),
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
