//! DNS questions that clients ask by themselves on the way to a connection. They get no answer, and are no refusal.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Host, Profile, Reason, Refusal};

/// The labels in front of a host, and the record type that is asked for there: by apt, and by gRPC.
const SERVICE_QUESTIONS: [(&str, &str); 4] =
    [("_http._tcp.", "SRV"), ("_https._tcp.", "SRV"), ("_grpclb._tcp.", "SRV"), ("_grpc_config.", "TXT")];

/// The host that a question about its services is about.
pub fn without_service_labels<'a>(name: &'a str, record_type: &str) -> Option<&'a str> {
    let mut known = SERVICE_QUESTIONS.iter().filter(|(_, asked)| *asked == record_type);
    known.find_map(|(labels, _)| name.strip_prefix(labels))
}

fn reversed_address(name: &str) -> Option<IpAddr> {
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return Some(Ipv4Addr::from_bits(octets.parse::<Ipv4Addr>().ok()?.to_bits().swap_bytes()).into());
    }
    let digits: String = name.strip_suffix(".ip6.arpa")?.rsplit('.').collect();
    let bits = u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32)?;
    Some(Ipv6Addr::from_bits(bits).into())
}

impl Profile {
    /// `refusal`, unless the question is about the services of an allowed host, or the name of a local address.
    pub fn unless_housekeeping(&self, name: &str, record_type: &str, refusal: Refusal) -> Refusal {
        let is_allowed = |host: &str| Host::parse(host).is_some_and(|host| self.decide_name(&host).is_ok());
        let is_local = |ip: IpAddr| crate::address::range_needed(&Host::from(ip)).is_some();
        let is_housekeeping = without_service_labels(name, record_type).is_some_and(is_allowed)
            || (record_type == "PTR" && reversed_address(name).is_some_and(is_local));
        if !is_housekeeping || refusal.reason != Reason::HostNotAllowed {
            return refusal;
        }
        Refusal::new(
            Reason::Housekeeping,
            "clients ask this by themselves, and go on without an answer",
            "none is needed",
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::{DEFAULT_PROFILE, Host, Policy};

    #[test]
    fn only_what_clients_ask_by_themselves_is_housekeeping() {
        let text = "version = 1\n[fetch]\ndeny = ['*.no.test']\n[[fetch.allow]]\nhost = 'ok.test'\n[[fetch.allow]]\nhost = 'no.test'";
        let policy = Policy::parse(text).unwrap();
        let profile = &policy.profiles[DEFAULT_PROFILE];
        let loopback = format!("1{}.ip6.arpa", ".0".repeat(31));
        for (name, record_type, expected) in [
            ("_http._tcp.ok.test", "SRV", "housekeeping"),
            ("_grpc_config.ok.test", "TXT", "housekeeping"),
            ("1.0.0.127.in-addr.arpa", "PTR", "housekeeping"),
            ("3.2.1.10.in-addr.arpa", "PTR", "housekeeping"),
            (&loopback, "PTR", "housekeeping"),
            ("_http._tcp.ok.test", "A", "host-not-allowed"),
            ("_secret._tcp.ok.test", "SRV", "host-not-allowed"),
            ("_http._tcp.other.test", "SRV", "host-not-allowed"),
            ("_http._tcp.no.test", "SRV", "host-denied"),
            ("10.9.9.9.in-addr.arpa", "PTR", "host-not-allowed"),
        ] {
            let refusal = profile.decide_name(&Host::parse(name).unwrap()).err().unwrap();
            assert_eq!(
                profile.unless_housekeeping(name, record_type, refusal).reason.code(),
                expected,
                "{name}"
            );
        }
    }
}
