//! A stream that lets an origin's early response be read after a write has failed.
//!
//! An origin may answer an upload early and close. Our next write then fails, usually before its answer has been
//! read, so that failure is held back for a moment.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

use crate::Stream;

const GRACE: Duration = Duration::from_secs(5);

pub(super) struct HearsEarlyAnswers {
    stream: Stream,
    /// Why a write failed, and when to say so.
    failure: Option<(io::ErrorKind, Pin<Box<Sleep>>)>,
}

impl HearsEarlyAnswers {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, failure: None }
    }

    fn write<T>(
        &mut self,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let (kind, grace) = match &mut self.failure {
            Some(failure) => failure,
            None => match ready!(attempt(Pin::new(&mut self.stream), cx)) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => self.failure.insert((error.kind(), Box::pin(tokio::time::sleep(GRACE)))),
            },
        };
        grace.as_mut().poll(cx).map(|()| Err((*kind).into()))
    }
}

impl AsyncRead for HearsEarlyAnswers {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for HearsEarlyAnswers {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.write(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |stream, cx| stream.poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
