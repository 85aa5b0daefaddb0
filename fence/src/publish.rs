//! Published ports. The sandbox's first process accepts each visitor on the host's loopback, connects
//! to the same port inside, and hands both connections to the fetch broker, which moves the bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::SANDBOX_ADDRESSES;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed accept, which is most likely for want of descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// One client of a published port.
pub struct Visit {
    /// Its connection, on the host.
    pub visitor: TcpStream,
    /// The connection to the sandbox's server.
    pub server: TcpStream,
}

pub(crate) struct Publisher {
    listeners: Vec<TcpListener>,
    to_broker: OwnedFd,
}

impl Publisher {
    /// Also returns the broker's end, for [`receive_visit`].
    pub(crate) fn new(listeners: Vec<OwnedFd>) -> io::Result<(Self, OwnedFd)> {
        let (to_broker, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let listeners: Vec<_> = listeners.into_iter().map(TcpListener::from).collect();
        listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        Ok((Self { listeners, to_broker }, theirs))
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// Never returns.
    pub(crate) fn serve(self) {
        loop {
            let mut waiting: Vec<_> =
                self.listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)).collect();
            _ = poll(&mut waiting, None);
            for listener in &self.listeners {
                match listener.accept() {
                    // If nothing listens inside, the visitor's connection is closed.
                    Ok((visitor, _)) => drop(self.hand_over(&visitor)),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(_) => std::thread::sleep(RETRY_PAUSE),
                }
            }
        }
    }

    #[allow(clippy::disallowed_methods, reason = "this connection stays inside the sandbox")]
    fn hand_over(&self, visitor: &TcpStream) -> io::Result<()> {
        let port = visitor.local_addr()?.port();
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let connect = |ip| TcpStream::connect_timeout(&SocketAddr::new(ip, port), CONNECT_TIMEOUT).ok();
        let server = loopback.into_iter().chain(SANDBOX_ADDRESSES).find_map(connect);
        let server = server.ok_or(io::ErrorKind::ConnectionRefused)?;

        let pair = [visitor.as_fd(), server.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&pair));
        net::sendmsg(&self.to_broker, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(())
    }
}

/// Takes the next visit from a [`crate::Socket::Visits`]. Both of its connections are non-blocking.
pub fn receive_visit(socket: BorrowedFd<'_>) -> io::Result<Visit> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let mut streams = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            streams.extend(descriptors.map(TcpStream::from));
        }
    }
    for stream in &streams {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
    }
    let [visitor, server] =
        streams.try_into().map_err(|_| io::Error::other("a visitor's descriptors were lost"))?;
    Ok(Visit { visitor, server })
}
