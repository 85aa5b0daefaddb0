//! The stream under an HTTP/1.1 connection to an origin.
//!
//! It adds three things to hyper: a request's target goes out as the client sent it, a credential's header as the policy
//! spells it, and an origin may close without ending its TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::Request;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::early::HearsEarlyAnswers;
use crate::{HeaderSpelling, RawTarget};

/// Tells an [`Http1Stream`] what to change in the head of its next request.
#[derive(Clone, Default)]
pub(super) struct NextHead(Arc<Mutex<HeadChanges>>);

#[derive(Default)]
struct HeadChanges {
    /// The target as hyper writes it, and as it is to go out.
    target: Option<(String, RawTarget)>,
    header: Option<HeaderSpelling>,
}

impl NextHead {
    /// Call it just before `request` is sent, on a connection that is ready.
    pub(super) fn expect<B>(&self, request: &Request<B>) {
        let target = request.extensions().get::<RawTarget>().zip(request.uri().path_and_query());
        *self.0.lock() = HeadChanges {
            target: target.map(|(raw, encoded)| (encoded.to_string(), raw.clone())),
            header: request.extensions().get().cloned(),
        };
    }
}

impl HeadChanges {
    /// `None` if `head` can go out as it is. The start of the body may follow it.
    fn apply(self, head: &[u8]) -> Option<Vec<u8>> {
        let with_target = self.target.and_then(|(encoded, RawTarget(raw))| {
            let start = memchr::memmem::find(head, encoded.as_bytes())?;
            Some([&head[..start], &raw, &head[start + encoded.len()..]].concat())
        });
        let head = with_target.as_deref().unwrap_or(head);
        let with_header = self.header.and_then(|HeaderSpelling(name)| {
            let wanted = format!("{name}:").into_bytes();
            let mut starts = memchr::memchr_iter(b'\n', head)
                .map(|end| end + 1)
                .take_while(|start| head.get(*start) != Some(&b'\r'));
            let written = |start: usize| head.get(start..start + wanted.len()).unwrap_or_default();
            let start = starts
                .find(|start| written(*start).eq_ignore_ascii_case(&wanted))
                .filter(|start| written(*start) != wanted)?;
            Some([&head[..start], &wanted, &head[start + wanted.len()..]].concat())
        });
        with_header.or(with_target)
    }
}

pub(super) struct Http1Stream {
    stream: HearsEarlyAnswers,
    next_head: NextHead,
    /// What is left to write of a request's head, and how many of hyper's bytes it stands for.
    replacement: Option<(Bytes, usize)>,
}

impl Http1Stream {
    pub(super) fn new(stream: HearsEarlyAnswers, next_head: NextHead) -> Self {
        Self { stream, next_head, replacement: None }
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
        let Self { stream, next_head, replacement } = self.get_mut();
        // hyper writes a head from one buffer. It goes out in one write too, since some origins read only once.
        let changes = std::mem::take(&mut *next_head.0.lock());
        if let Some(head) = parts.first()
            && let Some(changed) = changes.apply(head)
        {
            *replacement = Some((changed.into(), head.len()));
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
