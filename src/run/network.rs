//! The brokers' addresses inside the fence.

use std::net::{Ipv4Addr, SocketAddr};

use outgate_fence::Socket;
use outgate_policy::{Listen, Profile};

/// Where every C library looks when it has no `resolv.conf`.
pub(super) const RESOLVER: Ipv4Addr = Ipv4Addr::LOCALHOST;
const FETCH: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const PACKAGES: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
const UPLOAD: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 4);

/// For a client that is given a proxy by hand.
const PROXY_PORT: u16 = 3128;

pub(super) fn sockets(profile: &Profile) -> Listen<Vec<Socket>> {
    let on = |ip: Ipv4Addr, ports: std::collections::BTreeSet<u16>| {
        ports.into_iter().map(|port| Socket::Tcp((ip, port).into())).collect()
    };
    let resolver = SocketAddr::from((RESOLVER, 53));
    Listen {
        dns: vec![Socket::Udp(resolver), Socket::Tcp(resolver)],
        fetch: on(FETCH, profile.fetch_ports().into_iter().chain([PROXY_PORT]).collect()),
        packages: on(PACKAGES, profile.registry_ports()),
        upload: on(UPLOAD, [80, 443].into()),
    }
}
