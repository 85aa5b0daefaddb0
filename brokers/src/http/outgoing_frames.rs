//! Records the HTTP/2 streams that h2 resets by itself, and sends `100 Continue`, since hyper has no interface for either. It records the streams that the h2 library rejects by
//! itself, which no handler hears of, and it sends `100 Continue`.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use outgate_policy::{Reason, Refusal};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::http2::MAX_STREAMS;
use super::odd_targets::{ENDS_HEADERS, FRAME_HEADER_BYTES, HEADERS};
use super::request;
use crate::{Client, SandboxView};

const RESET: u8 = 3;
const RESET_FRAME_BYTES: usize = FRAME_HEADER_BYTES + 4;

/// `:status: 100`, written so that it changes no table.
const CONTINUE: &[u8] = b"\x08\x03100";

/// What a connection's handlers tell its [`OutgoingFrames`].
#[derive(Default)]
pub(super) struct FrameSignals {
    /// The heads and trailers that handlers have given, and that have not been written.
    pub(super) heads: AtomicU64,
    /// The streams whose clients wait for `100 Continue`.
    pub(super) continues: Mutex<Vec<u32>>,
}

/// A client's connection, whose outgoing frames are read as they pass.
pub(super) struct OutgoingFrames {
    client: Client,
    sandbox: Arc<SandboxView>,
    /// What the connection was opened to, for the trace.
    target: String,
    announced: Arc<FrameSignals>,
    /// Frames of `100 Continue` that must be written before any other.
    own_frames: Vec<u8>,
    /// The start of the frame that is being written.
    frame: Vec<u8>,
    /// What is left of a frame whose start has been read.
    to_skip: usize,
    /// The IDs of the streams that were answered last. Resetting one of them rejects nothing: curl, for one, ends an
    /// upload short of its declared length once it has a 413.
    answered: VecDeque<u32>,
}

impl OutgoingFrames {
    pub(super) fn new(
        client: Client,
        sandbox: Arc<SandboxView>,
        target: String,
        announced: Arc<FrameSignals>,
    ) -> Self {
        Self {
            client,
            sandbox,
            target,
            announced,
            own_frames: Vec::new(),
            frame: Vec::new(),
            to_skip: 0,
            answered: VecDeque::new(),
        }
    }

    fn poll_own_frames(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.own_frames.is_empty() {
            match ready!(Pin::new(&mut self.client).poll_write(cx, &self.own_frames))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(self.own_frames.drain(..count)),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn observe(&mut self, mut written: &[u8]) {
        while !written.is_empty() {
            let skipped = self.to_skip.min(written.len());
            self.to_skip -= skipped;
            let Some((byte, rest)) = written[skipped..].split_first() else { return };
            written = rest;
            self.frame.push(*byte);
            match self.frame[..] {
                [_, _, _, RESET, ..] if self.frame.len() < RESET_FRAME_BYTES => continue,
                [_, _, _, RESET, _, a, b, c, d, e, f, g, h] => {
                    if !self.answered.contains(&u32::from_be_bytes([a, b, c, d])) {
                        self.note_reset(u32::from_be_bytes([e, f, g, h]).into());
                    }
                }
                [high, middle, low, kind, _, a, b, c, d] => {
                    self.to_skip = u32::from_be_bytes([0, high, middle, low]) as usize;
                    if kind == HEADERS {
                        self.note_head(u32::from_be_bytes([a, b, c, d]));
                    }
                }
                _ => continue,
            }
            self.frame.clear();
        }
    }

    /// The library's only answer of its own is 431.
    fn note_head(&mut self, stream: u32) {
        if self.answered.len() >= 2 * MAX_STREAMS as usize {
            self.answered.pop_front();
        }
        self.answered.push_back(stream);
        if self.announced.heads.fetch_update(Relaxed, Relaxed, |heads| heads.checked_sub(1)).is_err() {
            self.sandbox.refuse_connection(self.client.context(), self.target.clone(), request::too_large());
        }
    }

    fn note_reset(&self, code: h2::Reason) {
        let refusal = match code {
            // These follow a stream's end, or a failure that its handler has recorded.
            h2::Reason::NO_ERROR
            | h2::Reason::CANCEL
            | h2::Reason::INTERNAL_ERROR
            | h2::Reason::STREAM_CLOSED => return,
            h2::Reason::REFUSED_STREAM => Refusal::new(
                Reason::TooManyConnections,
                format!("the connection already has {MAX_STREAMS} requests open"),
                "wait for one to end, or open another connection",
            ),
            code => Refusal::new(
                Reason::BadRequest,
                format!("a request broke the rules of HTTP/2, and was reset with {code:?}"),
                "send well-formed HTTP/2, with any space in the URL percent-encoded",
            ),
        };
        self.sandbox.refuse_connection(self.client.context(), self.target.clone(), refusal);
    }
}

impl AsyncRead for OutgoingFrames {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_read(cx, buffer)
    }
}

impl AsyncWrite for OutgoingFrames {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_own_frames(cx))?;
        let count = ready!(Pin::new(&mut self.client).poll_write_vectored(cx, parts))?;
        let mut left = count;
        for part in parts {
            let written = &part[..part.len().min(left)];
            self.observe(written);
            left -= written.len();
        }
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        self.client.is_write_vectored()
    }

    /// The library flushes each time that it is polled, and only between whole frames.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { announced, answered, own_frames, .. } = &mut *self;
        for stream in announced.continues.lock().drain(..).filter(|stream| !answered.contains(stream)) {
            own_frames.extend([0, 0, CONTINUE.len() as u8, HEADERS, ENDS_HEADERS]);
            own_frames.extend(stream.to_be_bytes().iter().chain(CONTINUE));
        }
        ready!(self.poll_own_frames(cx))?;
        Pin::new(&mut self.client).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_shutdown(cx)
    }
}
