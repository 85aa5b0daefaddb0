//! The brokers' addresses inside a sandbox of `run` or `attach`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use outgate_fence::{LOCAL_IPV6, RejectionKind, Socket, has_ipv6};
use outgate_link::Brokers;
use outgate_link::{FetchListeners, HostPorts};
use outgate_policy::{Host, Listen, Profile, RunSettings};
use parking_lot::Mutex;

use crate::config::ListenerPlan;
use crate::options::Run;

/// Under `attach`. It is where every C library looks when it has no `resolv.conf`.
pub const ATTACHED_RESOLVER: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Under `run`, which leaves every port of 127.0.0.1 to the sandbox.
pub(crate) const FENCED_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// Counted from 127.0.0.0, and from the start of the fence's IPv6 range.
const FETCH: u32 = 2;
const PACKAGES: u32 = 3;
const UPLOAD: u32 = 4;
const FIRST_TCP_HOST: u32 = 0x201;
/// The range of the plain TCP hosts' IPv4 addresses.
const TCP_HOSTS: (u32, u8) = (0x200, 23);

/// For a client that is given a proxy by hand.
const PROXY_PORT: u16 = 3128;

pub fn brokers(resolver: Ipv4Addr) -> Brokers {
    let at = |number, port| Some((ipv4(number), port).into());
    Brokers {
        dns: Some((resolver, 53).into()),
        fetch: at(FETCH, PROXY_PORT),
        packages: at(PACKAGES, 80),
        upload: at(UPLOAD, 80),
        login: None,
    }
}

/// Without `search .`, glibc would search the domain of the machine's name.
pub fn resolv_conf(resolver: Ipv4Addr) -> String {
    format!("nameserver {resolver}\nsearch .\noptions edns0\n")
}

fn ipv4(number: u32) -> IpAddr {
    Ipv4Addr::from(0x7f00_0000 + number).into()
}

/// Where the brokers listen for one sandbox.
#[derive(Default)]
pub struct Network {
    /// A container's link has IPv4 alone.
    has_ipv6: bool,
    /// The hosts that have been given an address of their own. Each keeps it through every switch and reload.
    tcp_hosts: Mutex<Vec<Host>>,
    /// `None` under `attach`.
    host_ports: Option<HostPorts>,
    /// The ports among those that flags gave, which no reload takes away.
    by_flag: BTreeSet<u16>,
}

impl Network {
    /// For `run`.
    pub fn fenced(host_ports: HostPorts, options: &Run) -> Self {
        let by_flag = options.publish.iter().chain(&options.forward).copied().collect();
        let has_ipv6 = has_ipv6() && options.image.is_none();
        Self { has_ipv6, host_ports: Some(host_ports), by_flag, ..Self::default() }
    }

    /// The addresses that are routed to the gateway, although they look like loopback.
    pub(crate) fn broker_ranges(&self) -> Vec<(IpAddr, u8)> {
        let resolver = self.host_ports.is_some().then_some(FENCED_RESOLVER.into());
        let single = [FETCH, PACKAGES, UPLOAD].map(ipv4).into_iter().chain(resolver);
        single.map(|ip| (ip, 32)).chain([(ipv4(TCP_HOSTS.0), TCP_HOSTS.1)]).collect()
    }

    /// Takes away the ports that a reloaded policy no longer has.
    pub(crate) fn withdraw_ports(&self, ports: &mut HostPorts, table: &RunSettings) {
        ports.published.retain(|port| self.by_flag.contains(port) || table.publish.contains(port));
        ports.forwarded.retain(|port| self.by_flag.contains(port) || table.forward.contains(port));
    }

    fn number_of(&self, host: &Host) -> u32 {
        let mut known = self.tcp_hosts.lock();
        let position = known.iter().position(|other| other == host).unwrap_or_else(|| {
            known.push(host.clone());
            known.len() - 1
        });
        FIRST_TCP_HOST + position as u32
    }

    pub(crate) fn listeners<'a>(&self, profiles: impl IntoIterator<Item = &'a Profile>) -> ListenerPlan {
        let mut web_ports = BTreeSet::new();
        let mut registry_ports = BTreeSet::new();
        let mut tcp_hosts = BTreeMap::<_, BTreeSet<_>>::new();
        for profile in profiles {
            web_ports.extend(profile.fetch_ports());
            registry_ports.extend(profile.registry_ports());
            for (host, ports) in profile.tcp_hosts() {
                tcp_hosts.entry(host).or_default().extend(ports);
            }
        }
        let addresses = |number: u32| {
            let ipv6 =
                self.has_ipv6.then(|| Ipv6Addr::from(LOCAL_IPV6.to_bits() + u128::from(number)).into());
            [ipv4(number)].into_iter().chain(ipv6)
        };
        let on = |number: u32, ports: BTreeSet<u16>| -> Vec<Socket> {
            addresses(number)
                .flat_map(|ip| ports.iter().map(move |port| Socket::Tcp((ip, *port).into())))
                .collect()
        };

        let mut listeners = FetchListeners::default();
        let mut fetch = on(FETCH, web_ports.iter().copied().chain([PROXY_PORT]).collect());
        for (host, ports) in tcp_hosts {
            let number = self.number_of(host);
            // The host's other rules are reached at this address too.
            fetch.extend(on(number, &ports | &web_ports));
            listeners.tcp_hosts.extend(addresses(number).map(|ip| (host.to_string(), ip)));
        }
        if let Some(ports) = &self.host_ports {
            fetch.extend(self.fence_sockets(ports));
            listeners.host_ports = ports.clone();
        }
        let resolver = if self.host_ports.is_some() { FENCED_RESOLVER } else { ATTACHED_RESOLVER };
        let resolver = SocketAddr::from((resolver, 53));
        let sockets = Listen {
            dns: vec![Socket::Udp(resolver), Socket::Tcp(resolver)],
            fetch,
            packages: on(PACKAGES, registry_ports),
            upload: on(UPLOAD, [80, 443].into()),
        };
        ListenerPlan { sockets, fetch: listeners }
    }

    /// The fetch broker's sockets that only `run` has.
    fn fence_sockets(&self, ports: &HostPorts) -> Vec<Socket> {
        let mut sockets: Vec<_> = RejectionKind::all().into_iter().map(Socket::Rejections).collect();
        for port in &ports.ever_forwarded {
            let addresses = loopback_addresses().filter(|ip| ip.is_ipv4() || self.has_ipv6);
            sockets.extend(addresses.map(|ip| Socket::Forwarded((ip, *port).into())));
        }
        if !ports.published.is_empty() {
            sockets.push(Socket::Visits);
        }
        sockets
    }
}

/// Both addresses of `localhost`, or the one that this kernel has.
pub(crate) fn loopback_addresses() -> impl Iterator<Item = IpAddr> {
    [Ipv4Addr::LOCALHOST.into()].into_iter().chain(has_ipv6().then_some(Ipv6Addr::LOCALHOST.into()))
}
