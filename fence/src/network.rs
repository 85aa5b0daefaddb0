//! A sandbox's interfaces and routes.
//!
//! The sandbox's one link leads to a second network namespace, the gateway, which has no other link.
//! The brokers' sockets are bound there, so they take none of the sandbox's ports. The gateway owns
//! every address, and so refuses any other connection at once.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::netlink::{Interface, LOOPBACK_INDEX, Netlink, Route};
use crate::{Doing, sys};

/// The start of the /64 in which the brokers have their IPv6 addresses.
pub const LOCAL_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0x6761, 0, 0, 0, 0, 0);
/// The sandbox's own addresses. The first is from a range that RFC 7335 keeps within one host.
pub const SANDBOX_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 2)),
    IpAddr::V6(Ipv6Addr::new(0xfd6f, 0x7574, 0x6761, 1, 0, 0, 0, 2)),
];

/// The source of the gateway's ICMPv6 errors, which Linux sends only from an address that an interface has.
const GATEWAY_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0x6761, 1, 0, 0, 0, 1);

/// Both ends have it. With ARP off, each sends its frames to its own address, and no first packet waits.
const HARDWARE_ADDRESS: [u8; 6] = *b"\x02outga";
const SANDBOX_END: Interface =
    Interface { index: 1000, name: "eth0", hardware_address: HARDWARE_ADDRESS, mtu: 65520 };
const GATEWAY_END: Interface = Interface { index: 1001, name: "sandbox", ..SANDBOX_END };
/// Takes the place of [`SANDBOX_END`] in a container, whose engine keeps the name `eth0` for its own networks.
const CONTAINER_END: Interface = Interface { name: "outgate0", ..SANDBOX_END };

/// The two network namespaces of a sandbox.
pub(crate) struct Namespaces {
    sandbox: OwnedFd,
    pub(crate) gateway: OwnedFd,
}

impl Namespaces {
    /// Makes the gateway for a sandbox of `run`, and routes every address to it.
    pub(crate) fn create(broker_ranges: &[(IpAddr, u8)]) -> io::Result<Self> {
        let addresses: Vec<_> =
            SANDBOX_ADDRESSES.into_iter().filter(|ip| ip.is_ipv4() || has_ipv6()).collect();
        let namespaces = Self::link(&SANDBOX_END, &addresses, broker_ranges, true)?;
        set("ipv4/ip_unprivileged_port_start", "0")?;
        lift_icmp_rate_limits()?;
        namespaces.in_gateway(lift_icmp_rate_limits)?;
        Ok(namespaces)
    }

    /// Makes the gateway for a container, in place of any that a killed `attach` left.
    ///
    /// It has IPv4 alone. Engines often turn IPv6 off, and an IPv6 address would make glibc answer
    /// `localhost` with `::1` first.
    pub(crate) fn create_for_container(
        broker_ranges: &[(IpAddr, u8)],
        has_default_route: bool,
    ) -> io::Result<Self> {
        remove_container_link()?;
        Self::link(&CONTAINER_END, &SANDBOX_ADDRESSES[..1], broker_ranges, has_default_route)
    }

    /// Makes a gateway, and joins this thread's namespace to it by `end`.
    fn link(
        end: &Interface,
        addresses: &[IpAddr],
        broker_ranges: &[(IpAddr, u8)],
        has_default_route: bool,
    ) -> io::Result<Self> {
        let sandbox = current_namespace()?;
        let inside = Netlink::open()?;
        sys::leave_namespace(libc::CLONE_NEWNET)?;
        let namespaces = Self { sandbox, gateway: current_namespace()? };
        let gateway = Netlink::open()?;
        move_into_link_name_space(namespaces.sandbox.as_fd(), Some(LinkNameSpaceType::Network))?;
        gateway.add_veth(&GATEWAY_END, end, namespaces.sandbox.as_fd()).map_err(without_veth)?;

        prepare(&gateway, &GATEWAY_END)?;
        prepare(&inside, end)?;
        for &own in addresses {
            let (everything, alone) = match own {
                IpAddr::V4(_) => ((Ipv4Addr::UNSPECIFIED.into(), 0), (own, 32)),
                IpAddr::V6(_) => ((Ipv6Addr::UNSPECIFIED.into(), 0), (own, 128)),
            };
            if own.is_ipv6() {
                gateway.add_address(GATEWAY_END.index, GATEWAY_IPV6.into())?;
            }
            for (to, interface) in [(everything, LOOPBACK_INDEX), (alone, GATEWAY_END.index)] {
                gateway.add_route(&Route { to, interface, in_local_table: true, source: None })?;
            }
            inside.add_address(end.index, own)?;
            let out = Route { to: everything, interface: end.index, in_local_table: false, source: None };
            if has_default_route {
                inside.add_route(&out)?;
            }
            for range in broker_ranges.iter().filter(|(ip, _)| ip.is_ipv4() == own.is_ipv4()) {
                inside.add_route(&Route { to: *range, in_local_table: true, source: Some(own), ..out })?;
            }
        }
        Ok(namespaces)
    }

    /// Does `work` with this thread in the gateway.
    pub(crate) fn in_gateway<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        move_into_link_name_space(self.gateway.as_fd(), Some(LinkNameSpaceType::Network))?;
        let result = work();
        move_into_link_name_space(self.sandbox.as_fd(), Some(LinkNameSpaceType::Network))?;
        result
    }
}

/// Brings up loopback and `end`, in the namespace of `netlink`.
fn prepare(netlink: &Netlink, end: &Interface) -> io::Result<()> {
    netlink.route_loopback_addresses(end.index)?;
    if has_ipv6() {
        netlink.forgo_link_local_address(end.index)?;
    }
    netlink.bring_up(LOOPBACK_INDEX, 0)?;
    netlink.bring_up(end.index, libc::IFF_NOARP)
}

/// Gives every refused datagram its ICMP error, however many there are.
fn lift_icmp_rate_limits() -> io::Result<()> {
    set("ipv4/icmp_ratemask", "0")?;
    if has_ipv6() {
        set("ipv6/icmp/ratemask", "0")?;
    }
    Ok(())
}

fn set(setting: &str, value: &str) -> io::Result<()> {
    fs::write(Path::new("/proc/sys/net").join(setting), value).doing(format_args!("set net/{setting}"))
}

fn current_namespace() -> io::Result<OwnedFd> {
    Ok(File::open("/proc/thread-self/ns/net")?.into())
}

fn without_veth(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => io::Error::new(
            io::ErrorKind::Unsupported,
            "the kernel has no veth driver, which the sandbox's network needs; load it: sudo modprobe veth",
        ),
        _ => error,
    }
}

/// Whether the kernel has IPv6 at all.
pub fn has_ipv6() -> bool {
    Path::new("/proc/net/if_inet6").exists()
}

/// Whether this interface is the one that Outgate gives a sandbox, which leads only to the brokers.
pub fn is_link_to_brokers(interface: &str) -> bool {
    query_socket().is_ok_and(|socket| leads_to_gateway(socket.as_fd(), interface))
}

/// The same, in the network namespace in which `socket` was opened.
pub(crate) fn leads_to_gateway(socket: BorrowedFd<'_>, interface: &str) -> bool {
    sys::hardware_address(socket, interface) == Some(HARDWARE_ADDRESS)
}

/// A socket for questions about the interfaces of this thread's namespace.
pub(crate) fn query_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn raise_loopback() -> io::Result<()> {
    Netlink::open()?.bring_up(LOOPBACK_INDEX, 0)
}

/// Removes a container's link to its gateway, if it has one.
pub(crate) fn remove_container_link() -> io::Result<()> {
    match Netlink::open()?.delete_link(CONTAINER_END.name) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        removed => removed,
    }
}
