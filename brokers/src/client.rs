//! A sandbox's connection, at any layer: bare, inside TLS or inside a tunnel.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::SandboxView;
use crate::concurrency_limit::LimitGuard;

/// How long a closed connection keeps discarding input, in all and between reads.
pub(crate) const LINGER: Duration = Duration::from_secs(10);
pub(crate) const LINGER_QUIET: Duration = Duration::from_secs(1);

pub trait Io: std::any::Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub type Stream = Box<dyn Io>;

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
    origin: ClientHandle,
}

/// What every layer of one connection shares.
#[derive(Clone)]
pub struct ClientHandle(Arc<Activity>);

struct Activity {
    /// `None` once the outermost layer has been dropped.
    socket: Mutex<Option<TcpStream>>,
    /// One of the sandbox's connections, held until the descriptor is really closed.
    slot: Mutex<Option<LimitGuard>>,
    local: SocketAddr,
    opened: Instant,
    last_active_ms: AtomicU64,
    client_spoke_last: AtomicBool,
    has_own_tls: AtomicBool,
    /// Held by whoever is working for the client, during which its silence is no fault of its own.
    busy: Arc<()>,
}

impl Client {
    pub const TLS_HANDSHAKE_RECORD: u8 = 0x16;

    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        let (local, opened) = (stream.local_addr()?, Instant::now());
        let origin = ClientHandle(Arc::new(Activity {
            socket: Mutex::new(Some(stream)),
            slot: Mutex::default(),
            local,
            opened,
            last_active_ms: 0.into(),
            client_spoke_last: false.into(),
            has_own_tls: false.into(),
            busy: Arc::default(),
        }));
        Ok(origin.over(Watched { has_ended: false, origin: origin.clone() }))
    }

    pub fn origin(&self) -> ClientHandle {
        self.origin.clone()
    }

    /// Where the broker was reached.
    pub fn local_address(&self) -> SocketAddr {
        SocketAddr::new(self.origin.0.local.ip().to_canonical(), self.origin.0.local.port())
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

    /// Waits for the first byte without consuming it. `None` if none comes, which is recorded if
    /// the client just sat there.
    pub async fn first_byte(&mut self, sandbox: &SandboxView) -> Option<u8> {
        let mut start = Vec::with_capacity(2048);
        if timeout(sandbox.limits().header_timeout, self.read_buf(&mut start)).await.is_err() {
            sandbox.refuse_connection(String::new(), sandbox.too_slow());
        }
        let first = *start.first()?;
        self.put_back(start);
        Some(first)
    }

    /// After [`Client::first_byte`]: whether what has come so far could begin an HTTP request.
    pub fn looks_like_http(&self) -> bool {
        let first_word =
            self.unread.trim_ascii_start().split(|byte| *byte == b' ').next().unwrap_or_default();
        first_word.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-')
    }

    pub async fn starts_tls(&mut self, sandbox: &SandboxView) -> Option<bool> {
        self.first_byte(sandbox).await.map(|byte| byte == Self::TLS_HANDSHAKE_RECORD)
    }
}

impl ClientHandle {
    /// The same connection, one layer further in.
    pub fn over(&self, io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Client {
        Client {
            io: Box::new(io),
            speaks_http2: false,
            tunnel: None,
            is_inside_own_tls: false,
            has_logged_in: false,
            token: None,
            visitor: None,
            unread: Bytes::new(),
            origin: self.clone(),
        }
    }

    /// Outgate's TLS is the only layer that changes or holds back what is written.
    pub(crate) fn note_own_tls(&self) {
        self.0.has_own_tls.store(true, Relaxed);
    }

    pub(crate) fn has_own_tls(&self) -> bool {
        self.0.has_own_tls.load(Relaxed)
    }

    pub(crate) fn write_past_layers(
        &self,
        write: impl FnOnce(&TcpStream) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let written = ready!(
            self.0.socket.lock().as_ref().map_or(Poll::Ready(Err(io::ErrorKind::NotConnected.into())), write)
        );
        self.touch(false);
        Poll::Ready(written)
    }

    /// Without a place, the connection is closed without lingering.
    pub(crate) fn hold(&self, slot: Option<LimitGuard>) {
        *self.0.slot.lock() = slot;
    }

    /// Whether the client has closed its side, even if what it sent before is unread.
    pub(crate) fn has_hung_up(&self) -> bool {
        self.0.socket.lock().as_ref().is_none_or(|socket| {
            rustix::event::poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default()))
                == Ok(1)
        })
    }

    /// Completes once no byte has moved either way for `limit`.
    pub async fn idle_for(&self, limit: Duration) {
        let deadline = || self.0.opened + Duration::from_millis(self.0.last_active_ms.load(Relaxed)) + limit;
        while Instant::now() < deadline() {
            tokio::time::sleep_until(deadline()).await;
            if Arc::strong_count(&self.0.busy) > 1 {
                self.touch(false);
            }
        }
    }

    /// Keeps the connection from counting as idle while `work`, which has limits of its own, goes on.
    pub async fn busy_with<T>(&self, work: impl Future<Output = T>) -> T {
        let _busy = self.0.busy.clone();
        work.await
    }

    /// Tells half a request from a connection that is merely kept alive.
    pub(crate) fn client_spoke_last(&self) -> bool {
        self.0.client_spoke_last.load(Relaxed)
    }

    fn touch(&self, by_client: bool) {
        self.0.last_active_ms.store(self.0.opened.elapsed().as_millis() as u64, Relaxed);
        self.0.client_spoke_last.store(by_client, Relaxed);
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

/// The socket itself, which notes when bytes move and closes gently.
struct Watched {
    has_ended: bool,
    origin: ClientHandle,
}

impl Watched {
    fn poll<T>(&self, step: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        let mut socket = self.origin.0.socket.lock();
        socket
            .as_mut()
            .map_or(Poll::Ready(Err(io::ErrorKind::NotConnected.into())), |socket| step(Pin::new(socket)))
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = ready!(self.poll(|socket| socket.poll_read(cx, buffer)));
        if buffer.filled().len() > before {
            self.origin.touch(true);
        } else {
            self.has_ended = true;
        }
        Poll::Ready(result)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(self.poll(|socket| socket.poll_write_vectored(cx, parts)));
        self.origin.touch(false);
        Poll::Ready(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|socket| socket.poll_shutdown(cx))
    }
}

/// Closing a socket with unread input resets it, and the reset can overtake a refusal. Many clients
/// read nothing until they have sent their whole body, so the rest is discarded first.
impl Drop for Watched {
    fn drop(&mut self) {
        let (Some(mut stream), Some(slot), false) =
            (self.origin.0.socket.lock().take(), self.origin.0.slot.lock().take(), self.has_ended)
        else {
            return;
        };
        tokio::spawn(timeout(LINGER, async move {
            let _held = slot;
            _ = stream.shutdown().await;
            // The buffer is on the stack, since thousands may be waiting at once.
            let discard = || match stream.try_read(&mut [0; 16 << 10]) {
                Err(error) => error.kind() == io::ErrorKind::WouldBlock,
                Ok(count) => count > 0,
            };
            while timeout(LINGER_QUIET, stream.readable()).await.is_ok_and(|ready| ready.is_ok()) && discard()
            {
                tokio::task::coop::consume_budget().await;
            }
        }));
    }
}
