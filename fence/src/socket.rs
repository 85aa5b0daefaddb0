//! The sockets that a broker is given.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::{Doing, LOCAL_IPV6, RejectionKind};

/// The standard backlog of 128 drops connections when an installer opens hundreds at once.
const BACKLOG: i32 = 4096;
/// The kernel doubles it, which makes room for about 5,000 DNS questions.
const RECEIVE_QUEUE_BYTES: usize = 2 << 20;

/// A socket that is to be opened in a sandbox's network namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Socket {
    Tcp(SocketAddr),
    Udp(SocketAddr),
    /// A TCP listener whose clients must speak TLS to the broker itself.
    Tls(SocketAddr),
    /// A TCP listener on the sandbox's own loopback, for a port that leads to the host's.
    Forwarded(SocketAddr),
    /// Receives the packets with which the kernel turns away a sandbox's connections.
    Rejections(RejectionKind),
    /// Receives a pair of connections for each visitor of a published port. See [`crate::receive_visit`].
    Visits,
}

impl Socket {
    /// The address of the broker that listens on it, if it is at one.
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(address) | Self::Udp(address) | Self::Tls(address) => Some(address),
            Self::Forwarded(_) | Self::Rejections(_) | Self::Visits => None,
        }
    }

    /// Opens it in this thread's network namespace.
    pub fn bind(self) -> io::Result<OwnedFd> {
        match self {
            Self::Udp(address) => {
                let socket = UdpSocket::bind(address).doing(format_args!("listen on {address}"))?;
                // Only root may pass `net.core.rmem_max`.
                _ = sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_QUEUE_BYTES)
                    .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_QUEUE_BYTES));
                Ok(socket.into())
            }
            Self::Tcp(address) | Self::Tls(address) | Self::Forwarded(address) => {
                listen(address).doing(format_args!("listen on {address}"))
            }
            Self::Rejections(kind) => kind.open().doing("watch for rejected connections"),
            Self::Visits => Err(io::Error::other("only `outgate run` can publish a port")),
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if let SocketAddr::V6(address) = address {
        sockopt::set_ipv6_v6only(&socket, false)?;
        sockopt::set_ipv6_freebind(&socket, address.ip().segments()[..4] == LOCAL_IPV6.segments()[..4])?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}
