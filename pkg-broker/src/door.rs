//! The two doors to the store: a mirror under `/NAME/`, and each registry's own names.

use std::cmp::Reverse;

use outgate_policy::{Profile, Registry, Target};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::protocol::{self, Route};

/// One way to read a request. There can be several, since registries may share a host.
pub(crate) struct Reading<'a> {
    pub(crate) registry: &'a Registry,
    pub(crate) route: Route,
    pub(crate) is_mirror: bool,
    /// The registry's root as this client reaches it, ending in a slash.
    pub(crate) base: String,
}

/// The likeliest comes first.
pub(crate) fn readings<'a>(profile: &'a Profile, target: &Target) -> Vec<Reading<'a>> {
    let path = percent_decode_str(&target.path).decode_utf8_lossy();
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let shared_path =
        |registry: &'a Registry| Some(registry.url.path()).filter(|own| target.path.starts_with(own));
    let read = |registry: &'a Registry, is_mirror: bool| {
        let own_path = shared_path(registry).unwrap_or_default();
        let skipped =
            if is_mirror { 1 } else { own_path.split('/').filter(|segment| !segment.is_empty()).count() };
        let (route, prefix) =
            protocol::route(registry.ecosystem, segments.get(skipped..).unwrap_or_default());
        let kept = if is_mirror { 1 } else { skipped + prefix };
        let prefix: String =
            segments.iter().take(kept).map(|segment| format!("{}/", encode(segment))).collect();
        Reading {
            registry,
            route,
            is_mirror,
            base: format!("{}://{}/{prefix}", target.scheme, target.destination.authority(target.scheme)),
        }
    };

    let registries = || profile.packages.registries.iter().map(|registry| &**registry);
    let host = &target.destination.host;
    // A registry given by address may share that address with this broker, as on loopback.
    let is_at_host = |registry: &&Registry| {
        if host.name().is_some_and(|name| name != "localhost") {
            registry.answers_to(host)
        } else {
            registry.destination == target.destination
        }
    };
    let mut at_host: Vec<_> = registries().filter(is_at_host).collect();
    if at_host.is_empty() {
        return registries()
            .filter(|registry| segments.first() == Some(&registry.name.as_str()))
            .map(|registry| read(registry, true))
            .collect();
    }
    at_host.sort_by_key(|registry| Reverse(shared_path(registry).map(str::len)));
    at_host.into_iter().map(|registry| read(registry, false)).collect()
}

fn encode(segment: &str) -> impl std::fmt::Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'+');
    utf8_percent_encode(segment, RESERVED)
}
