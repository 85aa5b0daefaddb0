//! Asks the kernel which user holds the other end of a local TCP connection, as `ss` does.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = 16;
/// In the kernel's `inet_diag_msg`.
const STATE_OFFSET: usize = HEADER_BYTES + 1;
const USER_OFFSET: usize = HEADER_BYTES + 64;
const INODE_OFFSET: usize = HEADER_BYTES + 68;
const TCP_LISTEN: u8 = 10;

/// A netlink socket for asking which user owns a socket. A broker opens it before it is confined.
pub struct SocketOwners(OwnedFd);

/// What the kernel says of a socket's owner.
#[derive(Debug, PartialEq, Eq)]
pub enum SocketOwner {
    User(u32),
    /// Its process has closed it, so its user is no longer known.
    Closed,
    /// This network namespace has no such socket.
    Elsewhere,
}

impl SocketOwners {
    pub fn open() -> io::Result<Self> {
        let protocol = Some(net::netlink::SOCK_DIAG);
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// The owner of the socket at `client` that is connected to `server`.
    pub fn owner(&mut self, client: SocketAddr, server: SocketAddr) -> io::Result<SocketOwner> {
        let padded = |ip: IpAddr| match ip {
            IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let family = if client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let every_state = [0xff; 4];
        let any_interface = [0; 4];
        let no_cookie = [0xff; 8];
        let body = [
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
            &every_state,
            &client.port().to_be_bytes(),
            &server.port().to_be_bytes(),
            &padded(client.ip()),
            &padded(server.ip()),
            &any_interface,
            &no_cookie,
        ]
        .concat();
        let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let flags = (libc::NLM_F_REQUEST as u16).to_ne_bytes();
        let request = [&length[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags, &[0; 8], &body].concat();
        net::send(&self.0, &request, SendFlags::empty())?;

        // The kernel has answered by the time that the request is sent.
        let mut answer = [0; 1024];
        net::recv(&self.0, &mut answer, RecvFlags::DONTWAIT)?;
        let number =
            |at: usize| u32::from_ne_bytes([answer[at], answer[at + 1], answer[at + 2], answer[at + 3]]);
        if u16::from_ne_bytes([answer[4], answer[5]]) != SOCK_DIAG_BY_FAMILY {
            return match (number(HEADER_BYTES) as i32).wrapping_neg() {
                libc::ENOENT => Ok(SocketOwner::Elsewhere),
                error => Err(io::Error::from_raw_os_error(error)),
            };
        }
        Ok(match (answer[STATE_OFFSET], number(INODE_OFFSET)) {
            // Where no connection matches, the kernel gives whatever listens on the client's port.
            (TCP_LISTEN, _) => SocketOwner::Elsewhere,
            (_, 0) => SocketOwner::Closed,
            _ => SocketOwner::User(number(USER_OFFSET)),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    #[allow(clippy::disallowed_methods, reason = "it connects to its own listener")]
    fn a_socket_has_its_user_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let socket = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        let mut owners = SocketOwners::open().unwrap();
        assert_eq!(
            owners.owner(client, server).unwrap(),
            SocketOwner::User(rustix::process::geteuid().as_raw())
        );
        assert_eq!(owners.owner(server, (server.ip(), 1).into()).unwrap(), SocketOwner::Elsewhere);
        drop(socket);
        // A child that another test has just forked may hold it for a moment.
        while owners.owner(client, server).unwrap() != SocketOwner::Closed {
            std::thread::yield_now();
        }
    }
}
