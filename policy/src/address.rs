//! The address guard: the last check, made on the address that is about to be dialled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{Destination, Host, HostPattern, Policy, Profile, Reason, Refusal, Registry, Rule};

/// An address that passed the guard. Nothing else can build one, and the dialler takes nothing else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VettedAddress(SocketAddr);

impl VettedAddress {
    pub fn get(self) -> SocketAddr {
        self.0
    }
}

/// Where the brokers listen. Dialling one of these would loop, or borrow another broker's powers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OwnAddresses {
    pub listeners: Vec<SocketAddr>,
    /// The host's addresses, all of which reach a listener on `0.0.0.0` or `::`.
    pub interfaces: Vec<IpAddr>,
}

/// The ports of loopback on which `outgate console` listens. No broker connects to them, whichever state folder it serves.
pub const CONSOLE_PORTS: std::ops::RangeInclusive<u16> = 29170..=29199;

impl OwnAddresses {
    fn contains(&self, ip: IpAddr, port: u16) -> bool {
        let is_local = ip.is_loopback() || self.interfaces.contains(&ip);
        let reaches =
            |listener: IpAddr| listener.to_canonical() == ip || (listener.is_unspecified() && is_local);
        self.listeners.iter().any(|listener| listener.port() == port && reaches(listener.ip()))
    }
}

/// The guard as it stands for one allowed destination.
#[derive(Debug, Clone, Copy)]
pub struct Guard<'a> {
    /// Whose denies hold. `None` where nothing is done for a sandbox.
    profile: Option<&'a Profile>,
    own: &'a OwnAddresses,
    rule: &'a str,
    /// `None` opens every range that can be opened.
    opened: Option<&'a [IpNet]>,
    /// Whether the rule is for every public host.
    is_for_any_host: bool,
    /// Whether the sandbox chose the name, as it does under a wildcard.
    pub sandbox_chose_name: bool,
}

impl<'a> Guard<'a> {
    pub fn for_rule(profile: &'a Profile, rule: &'a Rule, own: &'a OwnAddresses) -> Self {
        Self {
            profile: Some(profile),
            own,
            rule: &rule.id,
            opened: Some(&rule.addresses),
            is_for_any_host: rule.host == HostPattern::Any,
            sandbox_chose_name: rule.host.is_wildcard(),
        }
    }

    /// A company mirror is usually on a private network. The operator named its exact host and the
    /// sandbox chooses none of the request, so a registry needs no `addresses`.
    pub fn for_registry(profile: &'a Profile, registry: &'a Registry, own: &'a OwnAddresses) -> Self {
        Self { profile: Some(profile), rule: &registry.id, ..Self::for_operator(own) }
    }

    /// For a host that a registry redirects to. The policy doesn't name it, so it must be public.
    pub fn for_registry_redirect(
        profile: &'a Profile,
        registry: &'a Registry,
        own: &'a OwnAddresses,
    ) -> Self {
        Self { opened: Some(&[]), ..Self::for_registry(profile, registry, own) }
    }

    /// For a port of the host's loopback that the operator forwarded.
    pub fn for_host_port(profile: &'a Profile, own: &'a OwnAddresses) -> Self {
        Self { profile: Some(profile), rule: "run.forward", ..Self::for_operator(own) }
    }

    /// For a bucket to release to, or clamd. They are often private, and denied to the sandbox itself.
    pub fn for_operator(own: &'a OwnAddresses) -> Self {
        Self {
            profile: None,
            own,
            rule: "the policy",
            opened: None,
            is_for_any_host: false,
            sandbox_chose_name: false,
        }
    }

    /// The parent proxy is the operator's choice too, and no deny of the sandbox's is about it.
    pub fn vet_parent(&self, address: SocketAddr) -> Result<VettedAddress, Refusal> {
        let literal = address.ip().to_canonical();
        let guard = Self { opened: None, ..*self };
        meanings(literal)
            .try_for_each(|ip| guard.check(ip, address.port()))
            .map_err(|refusal| refusal.by("upstream.proxy"))?;
        Ok(VettedAddress(SocketAddr::new(literal, address.port())))
    }

    /// The address of a destination that needs no look-up: one in `connect_to`, or a literal.
    pub fn without_lookup(
        &self,
        policy: &Policy,
        destination: &Destination,
    ) -> Option<Result<VettedAddress, Refusal>> {
        match policy.upstream.connect_to.get(destination) {
            Some(address) if self.is_route_for_others(policy, &destination.host) => {
                Some(self.vet(*address).map_err(|refusal| needs_own_rule(refusal, &destination.host)))
            }
            Some(address) => Some(Self { opened: None, ..*self }.vet(*address)),
            None => destination.host.address().map(|ip| self.vet(SocketAddr::new(ip, destination.port))),
        }
    }

    /// Whether the policy routes `host` for another profile or for Outgate's own use, and this sandbox comes to it
    /// only by a rule for every public host.
    fn is_route_for_others(&self, policy: &Policy, host: &Host) -> bool {
        self.is_for_any_host
            && !self.profile.is_some_and(|profile| profile.has_rule_naming(host))
            && policy.names(host)
    }

    pub fn vet(&self, address: SocketAddr) -> Result<VettedAddress, Refusal> {
        let literal = address.ip().to_canonical();
        for ip in meanings(literal) {
            self.profile.map_or(Ok(()), |profile| profile.check_not_denied(&Host::from(ip)))?;
            self.check(ip, address.port()).map_err(|refusal| refusal.by(self.rule))?;
        }
        Ok(VettedAddress(SocketAddr::new(literal, address.port())))
    }

    fn check(&self, ip: IpAddr, port: u16) -> Result<(), Refusal> {
        if ip.is_loopback() && CONSOLE_PORTS.contains(&port) {
            let message = format!("{} is kept for Outgate's console", SocketAddr::new(ip, port));
            return Err(Refusal::new(Reason::OwnAddress, message, "give that server another port"));
        }
        if self.own.contains(ip, port) {
            let message = format!("{} is a broker's own address", SocketAddr::new(ip, port));
            return Err(Refusal::new(
                Reason::OwnAddress,
                message,
                "use that broker by its own name, not through another",
            ));
        }
        match classify(ip) {
            Class::Public => Ok(()),
            Class::NonPublic
                if self.opened.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&ip))) =>
            {
                Ok(())
            }
            Class::NonPublic => Err(Refusal::new(
                Reason::AddressNotAllowed,
                format!("{ip} is not a public address"),
                format!("if the host belongs there, add addresses = [\"{}\"] to its rule", IpNet::from(ip)),
            )),
            Class::Forbidden => Err(forbidden(ip)),
        }
    }
}

/// Rewords the refusal of a non-public address in `connect_to`, which no `addresses` would open.
fn needs_own_rule(refusal: Refusal, host: &Host) -> Refusal {
    if refusal.reason != Reason::AddressNotAllowed {
        return refusal;
    }
    let message = format!("{host} is not a public host");
    Refusal { message, fix: "if the sandbox should reach it, add a rule that names it".to_owned(), ..refusal }
}

/// The range that a rule for `host` needs, if that is a non-public address.
pub fn range_needed(host: &Host) -> Option<IpNet> {
    meanings(host.address()?).find(|ip| classify(*ip) == Class::NonPublic).map(IpNet::from)
}

pub(crate) fn forbidden(ip: IpAddr) -> Refusal {
    let message = format!("{ip} is a link-local, metadata, multicast or unspecified address");
    Refusal::new(Reason::AddressForbidden, message, "no rule can open it")
}

/// Whether nothing in `range` can ever be dialled.
pub fn is_forbidden(range: IpNet) -> bool {
    let single = range.prefix_len() == range.max_prefix_len();
    FORBIDDEN.iter().any(|forbidden| forbidden.contains(&range))
        || (single && meanings(range.addr().to_canonical()).any(|ip| classify(ip) == Class::Forbidden))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Class {
    Public,
    NonPublic,
    Forbidden,
}

fn classify(ip: IpAddr) -> Class {
    let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&ip));
    if within(FORBIDDEN) {
        Class::Forbidden
    } else if within(NON_PUBLIC) || (ip.is_ipv6() && !within(GLOBAL_IPV6)) {
        Class::NonPublic
    } else {
        Class::Public
    }
}

/// Every address that a packet to `ip` could end up at. All of them must pass.
fn meanings(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    let IpAddr::V6(v6) = ip else { return [Some(ip), None, None].into_iter().flatten() };
    let v4 = |high: u16, low: u16| Some(IpAddr::from(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))));
    let all = match v6.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => [Some(ip), None, None],
        // NAT64 and 6to4 are only another way to spell the IPv4 address.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => [v4(high, low), None, None],
        // Teredo holds a server and an inverted client.
        [0x2001, 0, a, b, _, _, c, d] => [v4(a, b), v4(!c, !d), Some(ip)],
        // IPv4-compatible, SIIT, local-use NAT64 and ISATAP.
        [0, 0, 0, 0, 0 | 0xffff, 0, high, low]
        | [0x64, 0xff9b, 1, _, _, _, high, low]
        | [_, _, _, _, 0 | 0x200, 0x5efe, high, low] => [v4(high, low), Some(ip), None],
        _ => [Some(ip), None, None],
    };
    all.into_iter().flatten()
}

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix))
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix))
}

const FORBIDDEN: &[IpNet] = &[
    v4([0, 0, 0, 0], 8),                           // "this host": Linux dials it as loopback
    v4([169, 254, 0, 0], 16),                      // link-local, and most clouds' metadata
    v4([100, 100, 100, 200], 32),                  // Alibaba metadata
    v4([168, 63, 129, 16], 32),                    // Azure's host agent
    v4([192, 0, 0, 192], 32),                      // Oracle metadata
    v4([224, 0, 0, 0], 4),                         // multicast
    v4([255, 255, 255, 255], 32),                  // broadcast
    v6([0; 8], 128),                               // unspecified
    v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10),         // link-local
    v6([0xff00, 0, 0, 0, 0, 0, 0, 0], 8),          // multicast
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32),     // AWS metadata and pod identity
    v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128), // Google metadata
    v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128), // Oracle metadata
    v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128), // Linode metadata
    v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128),  // Scaleway metadata
];

/// IPv6 outside this range is loopback, unique-local, site-local or unassigned.
const GLOBAL_IPV6: &[IpNet] = &[v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3)];

const NON_PUBLIC: &[IpNet] = &[
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10), // carrier-grade NAT
    v4([127, 0, 0, 0], 8),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),   // protocol assignments
    v4([192, 0, 2, 0], 24),   // documentation
    v4([192, 88, 99, 0], 24), // 6to4 relays
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),                   // benchmarking
    v4([198, 51, 100, 0], 24),                 // documentation
    v4([203, 0, 113, 0], 24),                  // documentation
    v4([240, 0, 0, 0], 4),                     // reserved
    v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 23),     // protocol assignments
    v6([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0], 32), // documentation
    v6([0x3fff, 0, 0, 0, 0, 0, 0, 0], 20),     // documentation
];
