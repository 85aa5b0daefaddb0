//! The kernel, the namespaces, the privileges and the network, as `/proc` and `/sys` show them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use outgate_fixtures::Network;
use serde::{Deserialize, Serialize};

use super::{entries, read, shown, variable};

/// gVisor gives this build date whatever its release.
const GVISOR_BUILD: &str = "#1 SMP Sun Jan 10 15:06:54 PST 2016";
const METADATA_IPV4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
const METADATA_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
const ROUTE_REJECTS: u32 = 0x200;
const LISTENING: &str = "0A";
const PRIVILEGED_DEVICES: [&str; 8] =
    ["mem", "kmem", "port", "kmsg", "kvm", "vsock", "vhost-net", "mapper/control"];

#[derive(Serialize, Deserialize)]
pub(crate) struct Kernel {
    pub(crate) boot_id: Option<String>,
    /// Each one's inode.
    pub(crate) namespaces: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Boundary {
    pub(crate) kernel: Kernel,
    pub(crate) is_gvisor: bool,
    /// The one whose marks were found.
    pub(crate) runtime: Option<String>,
    /// The effective and the permitted ones together.
    pub(crate) capabilities: Option<u64>,
    pub(crate) has_seccomp: bool,
    pub(crate) gains_no_privileges: bool,
    pub(crate) devices: Vec<String>,
    pub(crate) displays: Vec<String>,
    pub(crate) network: Network,
    /// `None` if there is a routing table that can't be read.
    pub(crate) metadata_routes: Option<Vec<String>>,
    pub(crate) has_a_real_interface: bool,
    pub(crate) listening: Option<Vec<String>>,
    pub(crate) nameservers: Vec<String>,
    /// Outgate's, by `OUTGATE_BROKERS`.
    pub(crate) resolver: Option<String>,
}

impl Kernel {
    pub(crate) fn here() -> Self {
        let inode = |name: &str| {
            Some((name.to_owned(), std::fs::metadata(format!("/proc/self/ns/{name}")).ok()?.ino()))
        };
        Self {
            boot_id: read("/proc/sys/kernel/random/boot_id").map(|id| id.trim().to_owned()),
            namespaces: ["pid", "mnt", "net", "user"].into_iter().filter_map(inode).collect(),
        }
    }
}

impl Boundary {
    pub(super) fn here() -> Self {
        let status = read("/proc/self/status").unwrap_or_default();
        let field = |name: &str| {
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(name)?.trim(), 16).ok())
        };
        let exists = |path: &str| Path::new(path).exists();
        let marks = [
            ("outgate run", variable("OUTGATE_SANDBOX").is_some() && exists("/run/outgate/ca.pem")),
            ("a Kubernetes pod", variable("KUBERNETES_SERVICE_HOST").is_some()),
            ("a Podman container", exists("/run/.containerenv")),
            ("a Docker container", exists("/.dockerenv")),
        ];
        let disks =
            entries("/dev").filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_block_device()));
        let others =
            PRIVILEGED_DEVICES.iter().map(|name| Path::new("/dev").join(name)).filter(|path| path.exists());
        let displays = ["DISPLAY", "WAYLAND_DISPLAY"]
            .into_iter()
            .filter(|name| variable(name).is_some())
            .map(str::to_owned);
        let resolv_conf = read("/etc/resolv.conf").unwrap_or_default();
        let brokers = variable(outgate_link::BROKERS_VARIABLE)
            .and_then(|text| text.parse::<outgate_link::Brokers>().ok());
        Self {
            kernel: Kernel::here(),
            is_gvisor: read("/proc/version").is_some_and(|version| version.contains(GVISOR_BUILD)),
            runtime: marks.into_iter().find(|(_, is_there)| *is_there).map(|(name, _)| name.to_owned()),
            capabilities: field("CapEff:")
                .zip(field("CapPrm:"))
                .map(|(effective, permitted)| effective | permitted),
            has_seccomp: field("Seccomp:").is_some_and(|mode| mode > 0),
            gains_no_privileges: field("NoNewPrivs:") == Some(1),
            devices: disks.map(|entry| entry.path()).chain(others).map(shown).collect(),
            displays: displays.chain(entries("/tmp/.X11-unix").map(|entry| shown(entry.path()))).collect(),
            network: Network::here(),
            metadata_routes: read("/proc/net/route")
                .filter(|_| {
                    !read("/proc/net/fib_trie")
                        .is_some_and(|tables| tables.lines().any(|line| line.starts_with("Id ")))
                })
                .map(|ipv4| metadata_routes(&ipv4, &read("/proc/net/ipv6_route").unwrap_or_default())),
            has_a_real_interface: !exists("/sys/class/net/lo")
                || entries("/sys/class/net").any(|entry| entry.path().join("device").exists()),
            listening: read("/proc/net/tcp")
                .map(|ipv4| listening(&(ipv4 + &read("/proc/net/tcp6").unwrap_or_default()))),
            nameservers: resolv_conf
                .lines()
                .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next())
                .map(str::to_owned)
                .collect(),
            resolver: brokers
                .and_then(|brokers| brokers.dns)
                .filter(|address| address.port() == 53)
                .map(|address| address.ip().to_string()),
        }
    }
}

/// For each family, the interface of the most specific route that covers the address, unless it rejects.
fn metadata_routes(ipv4: &str, ipv6: &str) -> Vec<String> {
    let number = |text: &str| u32::from_str_radix(text, 16).ok();
    let of_ipv4 = ipv4.lines().filter_map(|line| {
        let [interface, network, _, flags, _, _, _, mask, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let wanted = u32::from_ne_bytes(METADATA_IPV4.octets());
        let mask = number(mask)?;
        (wanted & mask == number(network)?).then_some((mask.count_ones(), number(flags)?, interface))
    });
    let of_ipv6 = ipv6.lines().filter_map(|line| {
        let [network, length, .., flags, interface] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let differing = (u128::from_str_radix(network, 16).ok()? ^ METADATA_IPV6.to_bits()).leading_zeros();
        (differing >= number(length)?).then_some((number(length)?, number(flags)?, interface))
    });
    // A black hole has no interface.
    let leads_on = |(_, flags, interface): &(u32, u32, &str)| {
        flags & ROUTE_REJECTS == 0
            && !matches!(*interface, "*" | "lo")
            && !outgate_fence::is_link_to_brokers(interface)
    };
    let rank = |route: &(u32, u32, &str)| (route.0, leads_on(route));
    let best = [("IPv4", of_ipv4.max_by_key(rank)), ("IPv6", of_ipv6.max_by_key(rank))];
    best.into_iter()
        .filter_map(|(family, route)| Some(format!("{family} by {}", route.filter(leads_on)?.2)))
        .collect()
}

/// The TCP ports that aren't on loopback alone.
fn listening(table: &str) -> Vec<String> {
    let port = |line: &str| {
        let [_, local, _, LISTENING, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (address, port) = local.split_once(':')?;
        let words =
            address.as_bytes().chunks(8).map(|word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok());
        let bytes: Vec<u8> =
            words.collect::<Option<Vec<_>>>()?.into_iter().flat_map(u32::to_ne_bytes).collect();
        let ip = <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()?;
        // `attach` puts the brokers on a range that never leaves loopback.
        let is_local = ip.to_canonical().is_loopback() || ip.to_string().starts_with("fd6f:7574:6761:");
        (!is_local).then_some(std::net::SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?).to_string())
    };
    table.lines().filter_map(port).collect()
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_route_decides_whether_metadata_is_in_reach() {
        let default = "Iface Destination Gateway Flags RefCnt Use Metric Mask\neth0 00000000 0100000A 0003 0 0 0 00000000 0 0 0\n";
        let subnet = "eth0 0000000A 00000000 0001 0 0 0 00FFFFFF 0 0 0\n";
        let black_hole = "* 0000FEA9 00000000 0001 0 0 0 0000FFFF 0 0 0\n";
        let ipv6 = |flags: &str, interface: &str| {
            format!("{0} 00 {0} 00 {0} 00000400 00000001 00000000 {flags} {interface}\n", "0".repeat(32))
        };
        let nowhere = ipv6("00200200", "lo");
        assert_eq!(metadata_routes(default, &nowhere), ["IPv4 by eth0"]);
        assert_eq!(metadata_routes(subnet, &(ipv6("00000003", "eth1") + &nowhere)), ["IPv6 by eth1"]);
        assert!(metadata_routes(&format!("{default}{black_hole}"), "").is_empty());
    }

    #[test]
    fn only_ports_beyond_loopback_are_listed() {
        let table = "0: 0100007F:0035 00000000:0000 0A\n1: 00000000:1F90 00000000:0000 0A\n2: 0200000A:0050 0100000A:9999 01\n\
            3: 00000000000000000000000001000000:0016 0:0 0A\n4: 00000000000000000000000000000000:0016 0:0 0A";
        assert_eq!(listening(table), ["0.0.0.0:8080", "[::]:22"]);
    }
}
