//! Replaces hyper's bare response to a request that it can't parse with a refusal that explains itself.
//!
//! hyper has no hook for that response.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{raw_refusal, request};
use crate::Client;

pub(super) struct ParseErrorRewriter {
    client: Client,
    /// Set when a request reaches the handler: the next head to be written is then the handler's.
    is_handled: Arc<AtomicBool>,
    replacement: Bytes,
}

impl ParseErrorRewriter {
    pub(super) fn new(client: Client, is_handled: Arc<AtomicBool>) -> Self {
        Self { client, is_handled, replacement: Bytes::new() }
    }

    fn replacement_for(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let status = bytes.strip_prefix(b"HTTP/1.1 ")?;
        if status.starts_with(b"100") || self.is_handled.swap(false, Relaxed) {
            return None;
        }
        let endings: [&[u8]; 2] = [
            b"\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            b"\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
        ];
        match endings.iter().find_map(|ending| status.strip_suffix(*ending))? {
            b"400 Bad Request" => Some(raw_refusal(&request::bad("the request is not valid HTTP/1.1"))),
            b"414 URI Too Long" | b"431 Request Header Fields Too Large" => {
                Some(raw_refusal(&request::too_large()))
            }
            _ => None,
        }
    }
}

impl AsyncRead for ParseErrorRewriter {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ParseErrorRewriter {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let first = parts.first().map_or(&[][..], |part| part);
        let was_handled = self.is_handled.load(Relaxed);
        if let Some(replacement) = self.replacement_for(first) {
            self.replacement = replacement.into();
            return Poll::Ready(Ok(first.len()));
        }
        let written = Pin::new(&mut self.client).poll_write_vectored(cx, parts);
        if written.is_pending() {
            // The same head will be offered again.
            self.is_handled.store(was_handled, Relaxed);
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.client.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { client, replacement, .. } = self.get_mut();
        while !replacement.is_empty() {
            match ready!(Pin::new(&mut *client).poll_write(cx, replacement))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => replacement.advance(count),
            }
        }
        Pin::new(client).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.client).poll_shutdown(cx)
    }
}
