//! A TCP connection that discards its unsent bytes when it is cut or the broker dies.
//!
//! If it were closed in the usual way, the kernel would go on sending megabytes to a slow reader.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use outgate_policy::Reason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::connection_context::ConnectionContext;
use crate::sandbox_state::SandboxState;

pub(crate) struct Abortable {
    pub(crate) stream: TcpStream,
    pub(crate) sandbox_state: Arc<SandboxState>,
    caller: ConnectionContext,
}

impl Abortable {
    pub(super) fn new(stream: TcpStream, sandbox_state: Arc<SandboxState>) -> io::Result<Self> {
        stream.set_zero_linger().map(|()| Self {
            stream,
            sandbox_state,
            caller: ConnectionContext::current().unwrap_or_default(),
        })
    }
}

impl Drop for Abortable {
    fn drop(&mut self) {
        // A command may well exit as soon as it has sent its last byte.
        if self
            .caller
            .cause()
            .or_else(|| self.sandbox_state.withdrawal())
            .is_none_or(|cause| cause.reason == Reason::SandboxClosed)
        {
            _ = rustix::net::sockopt::set_socket_linger(&self.stream, None);
        }
    }
}

impl AsyncRead for Abortable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Abortable {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
