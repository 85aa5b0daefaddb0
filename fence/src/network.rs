//! The sandbox's network: loopback, and the sockets that the brokers answer on.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use crate::{Doing, Socket, sys};

pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    // With only 127.0.0.1, glibc decides that there is no IPv4 and fails look-ups that ask for it.
    sys::raise_loopback(socket.as_fd(), Ipv4Addr::new(127, 0, 0, 2))
}

impl Socket {
    pub fn address(self) -> SocketAddr {
        let (Self::Tcp(address) | Self::Udp(address)) = self;
        address
    }

    /// Binds in this process's network namespace.
    pub fn bind(self) -> io::Result<OwnedFd> {
        let bound = match self {
            Self::Udp(address) => UdpSocket::bind(address).map(OwnedFd::from),
            Self::Tcp(address) => TcpListener::bind(address).and_then(|listener| {
                // The standard backlog of 128 drops connections when an installer opens hundreds at once.
                rustix::net::listen(&listener, 4096)?;
                Ok(listener.into())
            }),
        };
        bound.doing(format_args!("listen on {}", self.address()))
    }
}
