//! A TCP connection that discards its unsent bytes when it is cut or the broker dies.
//!
//! If it were closed in the usual way, the kernel would go on sending megabytes to a slow reader.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use outgate_trace::LogError;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::{AbortCondition, Recorded, Stream};

pub(super) struct Abortable {
    stream: TcpStream,
    condition: Arc<dyn AbortCondition>,
}

impl Abortable {
    /// An operator's own connection is left as it is.
    pub(super) fn wrap(stream: TcpStream, recorded: &Recorded) -> io::Result<Stream> {
        let Some(condition) = recorded.0.clone() else { return Ok(Box::new(stream)) };
        stream.set_zero_linger()?;
        Ok(Box::new(Self { stream, condition }))
    }
}

/// The socket of a sandbox's upstream connection. `None` if there is any layer over it.
pub fn bare_socket(stream: &Stream) -> Option<&TcpStream> {
    (&**stream as &dyn std::any::Any).downcast_ref::<Abortable>().map(|abortable| &abortable.stream)
}

impl Drop for Abortable {
    fn drop(&mut self) {
        if !self.condition.must_abort() {
            rustix::net::sockopt::set_socket_linger(&self.stream, None)
                .or_log("could not close an upstream connection gently");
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
        crate::poll_send(Pin::new(&mut self.stream), cx, parts)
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
