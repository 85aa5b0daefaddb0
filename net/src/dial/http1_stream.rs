//! The stream under an HTTP/1.1 connection to an origin.
//!
//! It adds two things to hyper: a request's target goes out as the client sent it, and an origin may close without
//! ending its TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::Request;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::early::HearsEarlyAnswers;
use crate::RawTarget;

/// Tells an [`Http1Stream`] what the target of its next request is to be replaced by.
#[derive(Clone, Default)]
pub(super) struct NextTarget(Arc<Mutex<Option<(String, RawTarget)>>>);

impl NextTarget {
    /// Call it just before `request` is sent, on a connection that is ready.
    pub(super) fn expect<B>(&self, request: &Request<B>) {
        let replacement = request.extensions().get::<RawTarget>().zip(request.uri().path_and_query());
        *self.0.lock() = replacement.map(|(raw, encoded)| (encoded.to_string(), raw.clone()));
    }
}

pub(super) struct Http1Stream {
    stream: HearsEarlyAnswers,
    next_target: NextTarget,
    /// What is left to write of a request's head, and how many of hyper's bytes it stands for.
    replacement: Option<(Bytes, usize)>,
}

impl Http1Stream {
    pub(super) fn new(stream: HearsEarlyAnswers, next_target: NextTarget) -> Self {
        Self { stream, next_target, replacement: None }
    }
}

impl AsyncRead for Http1Stream {
    /// Many servers close without TLS's alert, and clients take that for the end. hyper still notices a body
    /// that is cut short of its length or its last chunk.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

impl AsyncWrite for Http1Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, next_target, replacement } = self.get_mut();
        // hyper writes a head from one buffer. It goes out in one write too, since some origins read only once.
        if let Some((encoded, RawTarget(raw))) = next_target.0.lock().take()
            && let Some(head) = parts.first()
            && let Some(start) = memchr::memmem::find(head, encoded.as_bytes())
        {
            let whole = [&head[..start], &raw, &head[start + encoded.len()..]].concat();
            *replacement = Some((whole.into(), head.len()));
        }
        let Some((unwritten, replaced)) = replacement else {
            return Pin::new(stream).poll_write_vectored(cx, parts);
        };
        while !unwritten.is_empty() {
            match ready!(Pin::new(&mut *stream).poll_write(cx, unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => unwritten.advance(count),
            }
        }
        let replaced = *replaced;
        *replacement = None;
        Poll::Ready(Ok(replaced))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
