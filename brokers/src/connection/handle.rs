//! A client's socket, which all the layers of its connection share.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use outgate_trace::LogError;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::LimitGuard;

/// How long a closed connection keeps discarding input, in all and between reads.
pub(crate) const LINGER: Duration = Duration::from_secs(10);

pub(crate) const LINGER_QUIET: Duration = Duration::from_secs(1);

/// A handle on a client's socket, for its timing and its closing, from any layer of the connection.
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

impl ClientHandle {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        Ok(Self(Arc::new(Activity {
            local: stream.local_addr()?,
            socket: Mutex::new(Some(stream)),
            slot: Mutex::default(),
            opened: Instant::now(),
            last_active_ms: 0.into(),
            client_spoke_last: false.into(),
            has_own_tls: false.into(),
            busy: Arc::default(),
        })))
    }

    /// The outermost layer. Dropping it closes the connection.
    pub(super) fn socket(&self) -> ClientSocket {
        ClientSocket { has_ended: false, handle: self.clone() }
    }

    /// Where the broker was reached.
    pub(crate) fn local_address(&self) -> SocketAddr {
        SocketAddr::new(self.0.local.ip().to_canonical(), self.0.local.port())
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

    /// Without a slot, the connection is closed without lingering.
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

/// The socket itself, which notes when bytes move and closes gently.
pub(super) struct ClientSocket {
    has_ended: bool,
    handle: ClientHandle,
}

impl ClientSocket {
    fn poll<T>(&self, step: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        let mut socket = self.handle.0.socket.lock();
        socket
            .as_mut()
            .map_or(Poll::Ready(Err(io::ErrorKind::NotConnected.into())), |socket| step(Pin::new(socket)))
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = ready!(self.poll(|socket| socket.poll_read(cx, buffer)));
        if buffer.filled().len() > before {
            self.handle.touch(true);
        } else {
            self.has_ended = true;
        }
        Poll::Ready(result)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(self.poll(|socket| outgate_net::poll_send(socket, cx, parts)));
        self.handle.touch(false);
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
impl Drop for ClientSocket {
    fn drop(&mut self) {
        let (Some(mut stream), Some(slot), false) =
            (self.handle.0.socket.lock().take(), self.handle.0.slot.lock().take(), self.has_ended)
        else {
            return;
        };
        tokio::spawn(timeout(LINGER, async move {
            let _held = slot;
            stream.shutdown().await.or_log("could not close a client's connection gently");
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
