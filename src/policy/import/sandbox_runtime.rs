//! The settings of sandbox-runtime. `*.x` is any depth below `x`, an entry with no `:port` has every
//! port, and a deny wins.

use std::collections::BTreeSet;

use outgate_policy::{DEFAULT_PROFILE, Host, HostPattern, range_needed};
use serde_json::Value;

use super::{Draft, Effect, Imported, note_misspelt, strings};

const KEYS: [&str; 4] = ["allowedDomains", "deniedDomains", "deniedResolvedAddresses", "deniedDomainReasons"];

/// Keys that change what is allowed, and what to do about each.
const OTHERS: [(&str, Effect, &str); 7] = [
    ("httpProxyPort", Effect::Wider, "another proxy filters there, and its rules are not in this file"),
    ("socksProxyPort", Effect::Wider, "another proxy filters there, and its rules are not in this file"),
    ("mitmProxy", Effect::Wider, "another proxy filters there, and its rules are not in this file"),
    ("parentProxy", Effect::Wider, "connections go out directly until you set upstream.proxy"),
    ("tlsTerminate", Effect::LeftOut, "a rule's `methods`, `paths` or `inspect` turn inspection on"),
    ("allowUnixSockets", Effect::LeftOut, "a policy opens no Unix socket"),
    ("allowAllUnixSockets", Effect::LeftOut, "a policy opens no Unix socket"),
];

const DENIED_ON_ALL: &str = "a deny has no port, so the host is denied on all";

/// `None` is every host.
type Denied = (Option<HostPattern>, Option<u16>, String);

pub(super) fn read(text: &str, imported: &mut Imported) -> Result<(), String> {
    let settings: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
    // An agent's own settings file nests them.
    let settings = settings.get("sandbox").unwrap_or(&settings);
    let Some(network) = settings.get("network").filter(|network| network.is_object()) else {
        return Err("it has no `network` object, so it holds no settings of sandbox-runtime's".to_owned());
    };
    note_misspelt(network, &KEYS, imported);
    for (key, effect, why) in
        OTHERS.into_iter().filter(|(key, ..)| !network[key].is_null() && network[key] != false)
    {
        imported.note(effect, key, why);
    }
    if !settings["credentials"].is_null() {
        imported.note(
            Effect::LeftOut,
            "credentials",
            "write a [credentials] table for each, and name it in its host's rule",
        );
    }

    let mut denies = Vec::new();
    for entry in strings(network, "deniedDomains")? {
        let (host, port) = split_port(&entry);
        match (host, host.parse()) {
            ("*", _) => denies.push((None, port, entry)),
            (_, Ok(host)) => denies.push((Some(host), port, entry)),
            _ => {
                return Err(format!(
                    "the denied domain {entry:?} is no host; correct it, since leaving it out would allow more"
                ));
            }
        }
    }
    imported.deny.extend(
        denies
            .iter()
            .filter(|(_, port, _)| port.is_none())
            .flat_map(|(host, ..)| host)
            .map(ToString::to_string),
    );
    for (host, _, entry) in denies.iter().filter(|(_, port, _)| port.is_some()) {
        // The source holds an address against every name that resolves to it.
        if let Some(HostPattern::Exact(host)) = host
            && host.address().is_some()
        {
            imported.deny.insert(host.to_string());
            imported.note(Effect::Narrowed, entry, DENIED_ON_ALL);
        }
    }
    for entry in strings(network, "deniedResolvedAddresses")?.iter() {
        deny_range(entry, imported);
    }
    for entry in strings(network, "allowedDomains")?.iter() {
        allow(entry, &denies, imported);
    }
    Ok(())
}

fn split_port(entry: &str) -> (&str, Option<u16>) {
    let split = entry.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
    split.and_then(|(host, port)| Some((host, Some(port.parse().ok()?)))).unwrap_or((entry, None))
}

fn allow(entry: &str, denies: &[Denied], imported: &mut Imported) {
    let (name, port) = split_port(entry);
    let Some(host) = imported.pattern(entry, name) else { return };
    let mut ports = port.map_or(BTreeSet::from([80, 443]), |port| [port].into());
    for (denied, port, denial) in denies {
        match (denied, port) {
            (Some(denied), Some(port)) if !denied.covers(&host) => {
                if host.covers(denied) && ports.contains(port) {
                    imported.deny.insert(denied.to_string());
                    imported.note(Effect::Narrowed, denial, DENIED_ON_ALL);
                }
            }
            (_, Some(port)) => _ = ports.remove(port),
            (None, None) => ports.clear(),
            (Some(_), None) => {}
        }
    }
    if ports.is_empty() {
        return imported.note(Effect::LeftOut, entry, "deniedDomains beats it");
    }
    let is_web = ports.iter().all(|port| matches!(port, 80 | 443));
    if port.is_none() {
        imported.note(
            Effect::Narrowed,
            "every host with no port",
            "the source opens any port, and these rules only 80 and 443",
        );
    } else if !is_web && host.is_wildcard() {
        imported.note(Effect::Narrowed, entry, "under a wildcard it carries only HTTP and TLS");
    }
    let protocol = (!is_web && !host.is_wildcard()).then_some("tcp");
    let ports = if ports.len() == 2 { BTreeSet::new() } else { ports };
    imported.allow(DEFAULT_PROFILE, entry, Draft { ports, protocol, ..Draft::new(&host) });
}

/// Non-public ranges are refused already, and a deny entry takes one address.
fn deny_range(entry: &str, imported: &mut Imported) {
    let range = entry.parse().or_else(|_| entry.parse::<std::net::IpAddr>().map(ipnet::IpNet::from)).ok();
    let is_shut = |ip: std::net::IpAddr| {
        range_needed(&Host::from(ip)).is_some() || outgate_policy::is_forbidden(ip.into())
    };
    // Past these sizes, a range whose two ends are shut can have public addresses between them.
    let is_small = |range: &ipnet::IpNet| {
        range.prefix_len()
            >= match range.addr() {
                std::net::IpAddr::V4(ip) if ip.octets()[0] >= 224 => 3,
                std::net::IpAddr::V4(_) => 8,
                std::net::IpAddr::V6(_) => 7,
            }
    };
    match range {
        Some(range) if is_small(&range) && is_shut(range.network()) && is_shut(range.broadcast()) => {}
        Some(range) if range.prefix_len() == range.max_prefix_len() => {
            imported.deny.insert(Host::from(range.addr()).to_string());
        }
        _ => {
            imported.note(Effect::Wider, entry, "a deny takes no range, so allowed names may resolve into it")
        }
    }
}
