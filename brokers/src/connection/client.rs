//! A sandbox's connection, at any layer: bare, inside TLS or inside a tunnel.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use outgate_net::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::context::ConnectionContext;
use super::handle::ClientHandle;

/// A sandbox's connection, as a stream of bytes at one of its layers.
pub struct Client {
    io: Stream,
    /// What its TLS handshake settled on.
    pub(crate) speaks_http2: bool,
    /// The host whose TLS the broker has ended, if it stands in for one.
    pub(crate) tunnel: Option<String>,
    /// What the token handshake has done with it: the TLS handshake, the SOCKS login, or reading a request's token.
    pub(crate) is_inside_own_tls: bool,
    pub(crate) has_logged_in: bool,
    pub(crate) token: Option<String>,
    /// If this is the server of a published port: the connection of the client on the host.
    pub(crate) visitor: Option<Box<TcpStream>>,
    /// Bytes that were looked at, and are to be read again.
    unread: Bytes,
    handle: ClientHandle,
    context: ConnectionContext,
}

impl Client {
    pub const TLS_HANDSHAKE_RECORD: u8 = 0x16;

    pub(crate) fn new(handle: ClientHandle, context: ConnectionContext) -> Self {
        Self::over(handle.socket(), handle, context)
    }

    /// The connection of `handle`, one layer further in.
    pub fn over(
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        handle: ClientHandle,
        context: ConnectionContext,
    ) -> Self {
        Self {
            io: Box::new(io),
            speaks_http2: false,
            tunnel: None,
            is_inside_own_tls: false,
            has_logged_in: false,
            token: None,
            visitor: None,
            unread: Bytes::new(),
            handle,
            context,
        }
    }

    /// The same connection, once its token has shown whose it is.
    pub(crate) fn with_context(self, context: ConnectionContext) -> Self {
        Self { context, ..self }
    }

    pub fn context(&self) -> &ConnectionContext {
        &self.context
    }

    pub fn handle(&self) -> ClientHandle {
        self.handle.clone()
    }

    /// Where the broker was reached.
    pub fn local_address(&self) -> SocketAddr {
        self.handle.local_address()
    }

    pub fn take_visitor(&mut self) -> Option<TcpStream> {
        self.visitor.take().map(|visitor| *visitor)
    }

    pub fn speaks_http2(&self) -> bool {
        self.speaks_http2
    }

    /// Whether its SOCKS login is over.
    pub fn has_logged_in(&self) -> bool {
        self.has_logged_in
    }

    /// A byte of length, and that many more.
    pub async fn read_counted(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.read_u8().await?.into()];
        self.read_exact(&mut bytes).await.map(|_| bytes)
    }

    pub fn put_back(&mut self, bytes: Vec<u8>) {
        self.unread =
            if self.unread.is_empty() { bytes.into() } else { [&bytes[..], &self.unread].concat().into() };
    }

    /// Whether what has come so far could begin an HTTP request.
    pub fn looks_like_http(&self) -> bool {
        let first_word =
            self.unread.trim_ascii_start().split(|byte| *byte == b' ').next().unwrap_or_default();
        first_word.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-')
    }
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buffer);
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
