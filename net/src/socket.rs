//! Writes to a TCP socket with the cheapest call that fits.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;
use tokio::net::TcpStream;

/// Sends one part with `send`, which skips the kernel's file layer, and several with `writev`.
pub fn poll_send(
    socket: Pin<&mut TcpStream>,
    cx: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    match parts {
        [only] => socket.poll_write(cx, only),
        _ => socket.poll_write_vectored(cx, parts),
    }
}
