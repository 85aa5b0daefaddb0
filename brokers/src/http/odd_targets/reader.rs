//! A connection whose incoming bytes go through a [`Rewriter`].

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Follows a stream, and says what becomes of its bytes.
pub(in crate::http) trait Rewriter {
    /// `bytes` are the next of the stream, and there is at least one.
    fn next(&mut self, bytes: &[u8]) -> Step;
}

pub(in crate::http) enum Step {
    /// So many bytes stay as they are.
    Pass(usize),
    /// So many bytes are replaced by these.
    Replace(usize, Vec<u8>),
    NeedMore,
}

/// Bytes that stay as they are, as nearly all do, are not copied.
pub(in crate::http) struct Rewritten<T, R> {
    connection: T,
    rewriter: R,
    /// Read, and waiting for what follows them.
    undecided: Vec<u8>,
    /// Decided, and waiting to be read.
    decided: Vec<u8>,
}

impl<T, R: Rewriter> Rewritten<T, R> {
    pub(in crate::http) fn new(connection: T, rewriter: R) -> Self {
        Self { connection, rewriter, undecided: Vec::new(), decided: Vec::new() }
    }

    /// Takes bytes that were just read. Returns how many at their start can be read where they are.
    fn take(&mut self, new: &[u8]) -> usize {
        let mut bytes = std::mem::take(&mut self.undecided);
        let mut is_in_place = bytes.is_empty();
        if !is_in_place {
            bytes.extend_from_slice(new);
        }
        let mut rest = if is_in_place { new } else { &bytes[..] };
        let mut in_place = 0;
        while !rest.is_empty() {
            let length = match self.rewriter.next(rest) {
                Step::Pass(length) if is_in_place => {
                    in_place += length;
                    length
                }
                Step::Pass(length) => {
                    self.decided.extend_from_slice(&rest[..length]);
                    length
                }
                Step::Replace(length, replacement) => {
                    is_in_place = false;
                    self.decided.extend(replacement);
                    length
                }
                Step::NeedMore => break,
            };
            rest = &rest[length..];
        }
        self.undecided = rest.to_vec();
        in_place
    }
}

impl<T: AsyncRead + Unpin, R: Rewriter + Unpin> AsyncRead for Rewritten<T, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        while self.decided.is_empty() {
            ready!(Pin::new(&mut self.connection).poll_read(cx, buffer))?;
            let new = &buffer.filled()[before..];
            if new.is_empty() {
                self.decided = std::mem::take(&mut self.undecided);
                break;
            }
            let in_place = self.take(new);
            buffer.set_filled(before + in_place);
            if in_place > 0 {
                return Poll::Ready(Ok(()));
            }
        }
        let count = self.decided.len().min(buffer.remaining());
        buffer.put_slice(&self.decided[..count]);
        self.decided = self.decided.split_off(count);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, R: Unpin> AsyncWrite for Rewritten<T, R> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(cx)
    }
}
