//! Finds the registry and the route of a request, which comes to a mirror under `/NAME/` or to a registry's own host.

use std::cmp::Reverse;

use outgate_policy::{FILES_MIRROR, Profile, Registry, Target};
use percent_encoding::percent_decode_str;

use crate::ecosystem::adapter;
use crate::naming::encode;
use crate::protocol::Route;

/// One way to read a request. There can be several, since registries may share a host.
pub(crate) struct RouteMatch<'a> {
    pub(crate) registry: &'a Registry,
    pub(crate) route: Route,
    pub(crate) is_mirror: bool,
    /// The registry's root as this client reaches it, ending in a slash.
    pub(crate) base: String,
}

/// Every way to read a request. The likeliest comes first.
pub(crate) fn matches<'a>(profile: &'a Profile, target: &Target) -> Vec<RouteMatch<'a>> {
    let path = percent_decode_str(&target.path).decode_utf8_lossy();
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let shared_path =
        |registry: &'a Registry| Some(registry.url.path()).filter(|own| target.path.starts_with(own));
    let read = |registry: &'a Registry, is_mirror: bool| {
        let is_at_own_host = registry.destination.host == target.destination.host;
        let by_alias = adapter(registry.ecosystem).alias_root_length(&segments);
        let skipped = match shared_path(registry) {
            _ if is_mirror => 1,
            Some(own_path) if is_at_own_host || by_alias == 0 => {
                own_path.split('/').filter(|segment| !segment.is_empty()).count()
            }
            _ => by_alias,
        };
        let inside = segments.get(skipped..).unwrap_or_default();
        let is_root_known = is_mirror || (shared_path(registry).is_some() && is_at_own_host);
        let adapter = adapter(registry.ecosystem);
        let (route, used) =
            if is_root_known { adapter.route_from_root(inside) } else { adapter.route(inside) };
        let prefix = inside.len().saturating_sub(used);
        let kept = if is_mirror { 1 } else { skipped + prefix };
        let prefix: String =
            segments.iter().take(kept).map(|segment| format!("{}/", encode(segment))).collect();
        RouteMatch {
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
            .chain(single_file(profile, &segments))
            .collect();
    }
    if let Some(found) = file_at_own_url(profile, target) {
        return vec![found];
    }
    at_host.retain(|registry| {
        shared_path(registry).is_some() || adapter(registry.ecosystem).may_come_by_alias(registry, &segments)
    });
    at_host.sort_by_key(|registry| Reverse(shared_path(registry).map(str::len)));
    at_host.into_iter().map(|registry| read(registry, false)).collect()
}

/// A single file is served as `/files/NAME`, and as `/files/HOST/PATH` for tools that take a mirror's root.
fn single_file<'a>(profile: &'a Profile, segments: &[&str]) -> Option<RouteMatch<'a>> {
    let asked = segments.strip_prefix(&[FILES_MIRROR])?.join("/");
    let is_it = |origin: &&Registry| {
        let path = percent_decode_str(origin.url.path()).decode_utf8_lossy();
        origin.name == asked || format!("{}{path}", origin.destination.host) == asked
    };
    profile.packages.files.iter().map(|file| &*file.origin).find(is_it).map(match_of_file)
}

/// A pinned file that is on a registry's host, and is asked for by its own URL.
fn file_at_own_url<'a>(profile: &'a Profile, target: &Target) -> Option<RouteMatch<'a>> {
    let served = profile.packages.files.iter().filter(|file| file.is_served_at_url);
    let mut origins = served.map(|file| &*file.origin);
    origins
        .find(|origin| origin.destination == target.destination && origin.url.path() == target.path)
        .map(match_of_file)
}

fn match_of_file(registry: &Registry) -> RouteMatch<'_> {
    RouteMatch { registry, route: Route::file(&registry.name, "", ""), is_mirror: true, base: String::new() }
}
