//! Notices the connections that lead nowhere, by the TCP resets and ICMP errors that come back for them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};
use serde::{Deserialize, Serialize};

use crate::{SANDBOX_ADDRESSES, sys};

/// The kernel sends these packets with no IP options, so their header has this length.
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const ICMP_HEADER: usize = 8;
const RESET_AND_ACK: u32 = 0x14;
/// Enough of a packet for every header that is read.
const KEPT_BYTES: u32 = 128;

/// One raw socket's share of those packets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RejectionKind {
    Tcp4,
    Tcp6,
    Icmp4,
    Icmp6,
}

/// A connection or a datagram that the sandbox sent to an address where nothing listens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rejection {
    pub protocol: &'static str,
    pub destination: SocketAddr,
}

impl RejectionKind {
    /// The kinds that this kernel can give.
    pub fn all() -> Vec<Self> {
        let mut kinds = vec![Self::Tcp4, Self::Icmp4];
        if crate::has_ipv6() {
            kinds.extend([Self::Tcp6, Self::Icmp6]);
        }
        kinds
    }

    pub(crate) fn open(self) -> io::Result<OwnedFd> {
        let (family, protocol) = match self {
            Self::Tcp4 => (AddressFamily::INET, ipproto::TCP),
            Self::Icmp4 => (AddressFamily::INET, ipproto::ICMP),
            Self::Tcp6 => (AddressFamily::INET6, ipproto::TCP),
            Self::Icmp6 => (AddressFamily::INET6, ipproto::ICMPV6),
        };
        let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(protocol))?;
        sys::attach_socket_filter(socket.as_fd(), &self.filter())?;
        Ok(socket)
    }

    /// Keeps "destination unreachable", and the reset that answers a SYN, whose sequence number is zero.
    /// A raw IPv4 socket sees the IP header, and a raw IPv6 socket doesn't.
    fn filter(self) -> Vec<sock_filter> {
        const AFTER_HEADER: u32 = IPV4_HEADER as u32;
        let tests: &[(u32, u32, u32)] = match self {
            Self::Tcp4 => &[(BPF_B, AFTER_HEADER + 13, RESET_AND_ACK), (BPF_W, AFTER_HEADER + 4, 0)],
            Self::Tcp6 => &[(BPF_B, 13, RESET_AND_ACK), (BPF_W, 4, 0)],
            Self::Icmp4 => &[(BPF_B, AFTER_HEADER, 3)],
            Self::Icmp6 => &[(BPF_B, 0, 1)],
        };
        let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
        let mut program = Vec::new();
        for (width, offset, value) in tests {
            program.push(step(BPF_LD | width | BPF_ABS, *offset, 0));
            program.push(step(BPF_JMP | BPF_JEQ | BPF_K, *value, 1));
            program.push(step(BPF_RET | BPF_K, 0, 0));
        }
        program.push(step(BPF_RET | BPF_K, KEPT_BYTES, 0));
        program
    }

    /// What a packet from `sender` turned away. `None` if that was an attempt on the sandbox's own
    /// address, as when a script waits for its server to start.
    pub fn read(self, packet: &[u8], sender: IpAddr) -> Option<Rejection> {
        let port_at =
            |bytes: &[u8], offset: usize| Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?));
        let (protocol, address, port) = match self {
            Self::Tcp4 => (libc::IPPROTO_TCP, sender, port_at(packet, IPV4_HEADER)?),
            Self::Tcp6 => (libc::IPPROTO_TCP, sender, port_at(packet, 0)?),
            // An ICMP error quotes the start of the packet that caused it.
            Self::Icmp4 => {
                let quoted = packet.get(IPV4_HEADER + ICMP_HEADER..)?;
                let address: [u8; 4] = *quoted.get(16..)?.first_chunk()?;
                let header = usize::from(quoted.first()? & 0xf) * 4;
                ((*quoted.get(9)?).into(), address.into(), port_at(quoted, header + 2)?)
            }
            Self::Icmp6 => {
                let quoted = packet.get(ICMP_HEADER..)?;
                let address: [u8; 16] = *quoted.get(24..)?.first_chunk()?;
                ((*quoted.get(6)?).into(), address.into(), port_at(quoted, IPV6_HEADER + 2)?)
            }
        };
        if address == Ipv4Addr::LOCALHOST
            || address == Ipv6Addr::LOCALHOST
            || SANDBOX_ADDRESSES.contains(&address)
        {
            return None;
        }
        let protocol = match protocol {
            libc::IPPROTO_TCP => "tcp",
            libc::IPPROTO_UDP => "udp",
            _ => "other",
        };
        Some(Rejection { protocol, destination: SocketAddr::new(address, port) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_icmp_error_names_the_datagram_that_it_quotes_and_a_cut_one_names_nothing() {
        let mut packet = vec![0; IPV4_HEADER + ICMP_HEADER];
        packet
            .extend([0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 0, 2, 203, 0, 113, 9, 0x80, 0, 0, 53]);
        let sender = Ipv4Addr::LOCALHOST.into();
        let expected = Rejection { protocol: "udp", destination: "203.0.113.9:53".parse().unwrap() };
        assert_eq!(RejectionKind::Icmp4.read(&packet, sender), Some(expected));
        for length in 0..packet.len() {
            assert_eq!(RejectionKind::Icmp4.read(&packet[..length], sender), None);
        }
    }
}
