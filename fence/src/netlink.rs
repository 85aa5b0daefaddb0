//! The few rtnetlink requests that set up a sandbox's interfaces and routes.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub(crate) const LOOPBACK_INDEX: u32 = 1;
const VETH_INFO_PEER: u16 = 1;
/// `IFLA_INET_CONF`, and `IPV4_DEVCONF_ROUTE_LOCALNET` within it.
const IPV4_SETTINGS: u16 = 1;
const ROUTE_LOCALNET: u16 = 26;
/// `IFLA_INET6_ADDR_GEN_MODE`, and its value `IN6_ADDR_GEN_MODE_NONE`.
const IPV6_ADDRESS_MODE: u16 = 8;
const NO_LINK_LOCAL_ADDRESS: u8 = 1;
const HEADER_BYTES: usize = 16;

/// A socket that configures the network namespace in which it was opened.
pub(crate) struct Netlink(OwnedFd);

/// One end of a veth pair.
pub(crate) struct Interface {
    pub(crate) index: u32,
    pub(crate) name: &'static str,
    pub(crate) hardware_address: [u8; 6],
    pub(crate) mtu: u32,
}

pub(crate) struct Route {
    pub(crate) to: (IpAddr, u8),
    pub(crate) interface: u32,
    /// The local table is read first, and has loopback's own routes.
    pub(crate) in_local_table: bool,
    pub(crate) source: Option<IpAddr>,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Makes a pair with one end here, and the other in `peer_namespace`.
    pub(crate) fn add_veth(
        &self,
        own: &Interface,
        peer: &Interface,
        peer_namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let peer =
            [peer.encode(), attribute(libc::IFLA_NET_NS_FD, &peer_namespace.as_raw_fd().to_ne_bytes())];
        let info = [
            attribute(libc::IFLA_INFO_KIND, b"veth"),
            attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer.concat())),
        ];
        let body = [own.encode(), attribute(libc::IFLA_LINKINFO, &info.concat())];
        self.request(libc::RTM_NEWLINK, libc::NLM_F_CREATE, &body.concat())
    }

    /// `flags` are `IFF_*` flags to turn on beside `IFF_UP`.
    pub(crate) fn bring_up(&self, index: u32, flags: i32) -> io::Result<()> {
        self.request(libc::RTM_NEWLINK, 0, &link_header(index, (libc::IFF_UP | flags) as u32))
    }

    /// Removes the interface with this name. A veth's peer goes with it.
    pub(crate) fn delete_link(&self, name: &str) -> io::Result<()> {
        let body = [link_header(0, 0), attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())];
        self.request(libc::RTM_DELLINK, 0, &body.concat())
    }

    /// Lets packets with addresses in 127.0.0.0/8 cross the interface.
    pub(crate) fn route_loopback_addresses(&self, index: u32) -> io::Result<()> {
        let setting = attribute(IPV4_SETTINGS, &attribute(ROUTE_LOCALNET, &1u32.to_ne_bytes()));
        self.configure(index, libc::AF_INET, &setting)
    }

    /// Keeps the interface from taking a link-local IPv6 address, and so from sending solicitations.
    pub(crate) fn forgo_link_local_address(&self, index: u32) -> io::Result<()> {
        self.configure(index, libc::AF_INET6, &attribute(IPV6_ADDRESS_MODE, &[NO_LINK_LOCAL_ADDRESS]))
    }

    /// Changes an interface's settings for one address family. In a container, `/proc/sys` is read-only.
    fn configure(&self, index: u32, family: i32, settings: &[u8]) -> io::Result<()> {
        let body =
            [link_header(index, 0), attribute(libc::IFLA_AF_SPEC, &attribute(family as u16, settings))];
        self.request(libc::RTM_NEWLINK, 0, &body.concat())
    }

    /// Adds one address with no subnet, usable at once.
    pub(crate) fn add_address(&self, index: u32, address: IpAddr) -> io::Result<()> {
        let (family, bytes) = encode(address);
        let header = [family, bytes.len() as u8 * 8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let body = [&header[..], &index.to_ne_bytes(), &attribute(libc::IFA_LOCAL, &bytes)];
        self.request(libc::RTM_NEWADDR, libc::NLM_F_CREATE, &body.concat())
    }

    /// A route to loopback makes its addresses this namespace's own.
    pub(crate) fn add_route(&self, route: &Route) -> io::Result<()> {
        let (address, prefix) = route.to;
        let (family, bytes) = encode(address);
        let table = if route.in_local_table { libc::RT_TABLE_LOCAL } else { libc::RT_TABLE_MAIN };
        let (scope, kind) = match route.interface {
            LOOPBACK_INDEX => (libc::RT_SCOPE_HOST, libc::RTN_LOCAL),
            _ => (libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
        };
        let mut body = vec![family, prefix, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
        body.extend(attribute(libc::RTA_DST, &bytes));
        body.extend(attribute(libc::RTA_OIF, &route.interface.to_ne_bytes()));
        if let Some(source) = route.source {
            body.extend(attribute(libc::RTA_PREFSRC, &encode(source).1));
        }
        self.request(libc::RTM_NEWROUTE, libc::NLM_F_CREATE, &body)
    }

    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
        net::send(&self.0, &message.concat(), SendFlags::empty())?;

        // The acknowledgement has a header, and then zero or a negative error number.
        let mut answer = [0; HEADER_BYTES + 4];
        net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }
}

impl Interface {
    fn encode(&self) -> Vec<u8> {
        [
            link_header(self.index, 0),
            attribute(libc::IFLA_IFNAME, format!("{}\0", self.name).as_bytes()),
            attribute(libc::IFLA_ADDRESS, &self.hardware_address),
            attribute(libc::IFLA_MTU, &self.mtu.to_ne_bytes()),
        ]
        .concat()
    }
}

/// An `ifinfomsg` that turns `flags` on and leaves the others as they are.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn encode(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}
