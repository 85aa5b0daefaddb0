//! Moves a tunnel's download from socket to socket through a pipe, with no copy in this process.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use outgate_net::{Stream, bare_socket};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::{ClientHandle, LimitGuard, SandboxView};

const PIPE_BYTES: usize = 1 << 20;
/// The kernel counts pipes against the user. Further downloads are copied.
const MAX_PIPES: usize = 8;
const MAX_PIPES_OF_A_SANDBOX: usize = 2;

/// An upstream's connection, which both directions of a tunnel can use at once.
pub struct Upstream(Mutex<Stream>);

impl Upstream {
    pub fn new(stream: Stream) -> Self {
        Self(Mutex::new(stream))
    }

    /// `None` if there is any layer over it.
    fn if_bare<T>(&self, work: impl FnOnce(&TcpStream) -> T) -> Option<T> {
        bare_socket(&self.0.lock()).map(work)
    }
}

/// A kernel pipe between an upstream's socket and a client's.
pub struct Pipe<'a> {
    upstream: &'a Upstream,
    client: &'a ClientHandle,
    ends: (OwnedFd, OwnedFd),
    _concurrency_limit: (LimitGuard, LimitGuard),
}

impl<'a> Pipe<'a> {
    /// `None` where a byte is changed on the way, or there is no large pipe to spare.
    pub fn between(upstream: &'a Upstream, client: &'a ClientHandle, sandbox: &SandboxView) -> Option<Self> {
        if client.has_own_tls() || upstream.if_bare(|_| ()).is_none() {
            return None;
        }
        let _concurrency_limit =
            (sandbox.state.pipes.take(MAX_PIPES_OF_A_SANDBOX)?, sandbox.state.shared.pipes.take(MAX_PIPES)?);
        let ends = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&ends.1, PIPE_BYTES).ok().map(|_| Self {
            upstream,
            client,
            ends,
            _concurrency_limit,
        })
    }

    /// Only while it is empty. After 0, an ordinary read must go on: splice stops at TCP's urgent mark
    /// just as it does at the end of the stream, or for want of bytes.
    pub async fn fill(&self) -> io::Result<usize> {
        let take = |socket: &TcpStream| match splice(
            socket,
            None,
            &self.ends.1,
            None,
            PIPE_BYTES,
            SpliceFlags::NONBLOCK,
        ) {
            Err(Errno::AGAIN) => recv(socket, &mut [0; 1], RecvFlags::PEEK).map(|_| 0),
            done => done,
        };
        poll_fn(|cx| {
            let fill = |socket: &TcpStream| until_done(cx, socket, Interest::READABLE, || take(socket));
            self.upstream.if_bare(fill).unwrap_or(Poll::Ready(Ok(0)))
        })
        .await
    }

    pub async fn empty(&self, mut count: usize) -> io::Result<()> {
        while count > 0 {
            let step = |cx: &mut Context<'_>| {
                self.client.write_past_layers(|socket| {
                    until_done(cx, socket, Interest::WRITABLE, || {
                        splice(&self.ends.0, None, socket, None, count, SpliceFlags::NONBLOCK)
                    })
                })
            };
            match poll_fn(step).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                sent => count -= sent,
            }
        }
        Ok(())
    }
}

fn until_done(
    cx: &mut Context<'_>,
    socket: &TcpStream,
    interest: Interest,
    call: impl Fn() -> rustix::io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(if interest.is_readable() {
            socket.poll_read_ready(cx)
        } else {
            socket.poll_write_ready(cx)
        })?;
        match socket.try_io(interest, || Ok(call()?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            done => return Poll::Ready(done),
        }
    }
}

impl AsyncRead for &Upstream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, buffer)
    }
}

impl AsyncWrite for &Upstream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}
