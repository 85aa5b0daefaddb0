//! A sandbox's interfaces and routes.
//!
//! Under `run`, the sandbox's `eth0` leads to a second network namespace, the gateway, which has no
//! other link. The brokers' sockets are bound there, so they take none of the sandbox's ports. The
//! gateway owns every address, and so refuses any other connection at once.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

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

/// The two network namespaces of a sandbox.
pub(crate) struct Namespaces {
    sandbox: OwnedFd,
    pub(crate) gateway: OwnedFd,
}

impl Namespaces {
    /// Makes the gateway, and links this process's namespace to it.
    pub(crate) fn create(broker_ranges: &[(IpAddr, u8)]) -> io::Result<Self> {
        let sandbox = current_namespace()?;
        let inside = Netlink::open()?;
        sys::leave_namespace(libc::CLONE_NEWNET)?;
        let namespaces = Self { sandbox, gateway: current_namespace()? };
        let gateway = Netlink::open()?;
        gateway.add_veth(&GATEWAY_END, &SANDBOX_END, namespaces.sandbox.as_fd()).map_err(without_veth)?;

        let addresses: Vec<_> =
            SANDBOX_ADDRESSES.into_iter().filter(|ip| ip.is_ipv4() || has_ipv6()).collect();
        prepare(&gateway, &GATEWAY_END)?;
        if has_ipv6() {
            gateway.add_address(GATEWAY_END.index, GATEWAY_IPV6.into())?;
        }
        move_into_link_name_space(namespaces.sandbox.as_fd(), Some(LinkNameSpaceType::Network))?;
        prepare(&inside, &SANDBOX_END)?;
        set("ipv4/ip_unprivileged_port_start", "0")?;
        for own in addresses {
            let (everything, alone) = match own {
                IpAddr::V4(_) => ((Ipv4Addr::UNSPECIFIED.into(), 0), (own, 32)),
                IpAddr::V6(_) => ((Ipv6Addr::UNSPECIFIED.into(), 0), (own, 128)),
            };
            for (to, interface) in [(everything, LOOPBACK_INDEX), (alone, GATEWAY_END.index)] {
                gateway.add_route(&Route { to, interface, in_local_table: true, source: None })?;
            }
            inside.add_address(SANDBOX_END.index, own)?;
            let out =
                Route { to: everything, interface: SANDBOX_END.index, in_local_table: false, source: None };
            inside.add_route(&out)?;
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

/// Brings up the interfaces of the namespace that this thread is in.
fn prepare(netlink: &Netlink, end: &Interface) -> io::Result<()> {
    set(&format!("ipv4/conf/{}/route_localnet", end.name), "1")?;
    // Every refused datagram gets its ICMP error, however many there are.
    set("ipv4/icmp_ratemask", "0")?;
    if has_ipv6() {
        set("ipv6/icmp/ratemask", "0")?;
        // No link-local address, and so no solicitations.
        set(&format!("ipv6/conf/{}/addr_gen_mode", end.name), "1")?;
    }
    netlink.bring_up(LOOPBACK_INDEX, 0)?;
    netlink.bring_up(end.index, libc::IFF_NOARP)
}

fn set(setting: &str, value: &str) -> io::Result<()> {
    fs::write(Path::new("/proc/sys/net").join(setting), value).doing(format_args!("set net/{setting}"))
}

fn current_namespace() -> io::Result<OwnedFd> {
    Ok(File::open("/proc/self/ns/net")?.into())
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

/// Whether this interface is the one that `run` gives its sandbox, which leads only to the brokers.
pub fn is_link_to_brokers(interface: &str) -> bool {
    let expected = HARDWARE_ADDRESS.map(|byte| format!("{byte:02x}")).join(":");
    fs::read_to_string(format!("/sys/class/net/{interface}/address"))
        .is_ok_and(|found| found.trim() == expected)
}

/// Prepares a namespace that has only loopback for the brokers' addresses, as `attach` needs.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let netlink = Netlink::open()?;
    netlink.bring_up(LOOPBACK_INDEX, 0)?;
    // With only 127.0.0.1, glibc decides that there is no IPv4 and fails look-ups that ask for it.
    if let Err(error) = netlink.add_address(LOOPBACK_INDEX, Ipv4Addr::new(127, 0, 0, 2).into())
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    // A route and not an address, which would make glibc answer `localhost` with `::1` first.
    // Where IPv6 is turned off, clients find it unreachable at once and use IPv4.
    let to = (LOCAL_IPV6.into(), 64);
    _ = netlink.add_route(&Route { to, interface: LOOPBACK_INDEX, in_local_table: true, source: None });
    Ok(())
}
