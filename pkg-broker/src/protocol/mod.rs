//! What differs between ecosystems: a client's routes, a registry's listing, and our own listing.

pub(crate) mod cargo;
pub(crate) mod npm;
pub(crate) mod pypi;

use std::collections::HashMap;

use outgate_policy::{Ecosystem, Reason, Refusal, Registry};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::Hash;
use crate::pins::Pin;
use crate::upstream::{self, Document};

/// What a client asks for. Routes are known by how a path ends, because a client that comes by an
/// alias starts its paths differently from the registry's `url`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route {
    CargoConfig,
    Listing {
        name: String,
    },
    File {
        name: String,
        version: String,
        file_name: String,
    },
    /// Something that clients ask in passing, and do without.
    Aside,
    Unknown,
}

/// Also returns how many leading segments are not part of the route.
pub(crate) fn route(ecosystem: Ecosystem, segments: &[&str]) -> (Route, usize) {
    let (route, used) = match ecosystem {
        Ecosystem::Cargo => cargo::route(segments),
        Ecosystem::Pypi => pypi::route(segments),
        Ecosystem::Npm => npm::route(segments),
        Ecosystem::Go | Ecosystem::Apt => (Route::Unknown, 0),
    };
    (route, segments.len().saturating_sub(used))
}

/// Clients look for a newer version of themselves without being asked to.
pub(crate) fn is_update_check(ecosystem: Ecosystem, name: &str) -> bool {
    matches!((ecosystem, name), (Ecosystem::Pypi, "pip") | (Ecosystem::Npm, "npm" | "pnpm"))
}

pub(crate) fn same_version(ecosystem: Ecosystem, a: &str, b: &str) -> bool {
    a == b || (ecosystem == Ecosystem::Pypi && pypi::same_version(a, b))
}

/// What a registry says of one version. The store keeps it in this form.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Release {
    pub(crate) files: Vec<ListedFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ListedFile {
    pub(crate) name: String,
    pub(crate) url: Option<Url>,
    /// The registry's claim. It can rule a file out, but never in.
    pub(crate) hash: Option<Hash>,
    /// The registry's own entry: an index line, a manifest or a file's attributes.
    pub(crate) metadata: Value,
}

impl Release {
    /// The files that may match the pin.
    pub(crate) fn candidates(&self, pin: &Pin) -> impl Iterator<Item = &ListedFile> {
        self.files.iter().filter(|file| file.hash.as_ref().is_none_or(|claimed| !pin.contradicts(claimed)))
    }
}

/// The URL and the `Accept` header.
pub(crate) fn listing_request(registry: &Registry, name: &str) -> Result<(Url, &'static str), Refusal> {
    let (path, accept) = match registry.ecosystem {
        Ecosystem::Cargo => (cargo::index_path(name), "*/*"),
        Ecosystem::Pypi => (format!("{name}/"), pypi::ACCEPT),
        _ => (name.replace('/', "%2f"), "application/json"),
    };
    Ok((join(&registry.url, &path)?, accept))
}

/// Keeps the pinned versions of a registry's listing.
pub(crate) fn narrow(
    ecosystem: Ecosystem,
    listing: &Document,
    versions: &[&Pin],
) -> Result<HashMap<String, Release>, Refusal> {
    let files = match ecosystem {
        Ecosystem::Cargo => cargo::files(listing),
        Ecosystem::Pypi => pypi::files(listing),
        _ => npm::files(listing, versions),
    };
    let mut releases = HashMap::new();
    for (version, file) in
        files.ok_or_else(|| upstream::failed(&listing.url, &format!("is not a {ecosystem} listing")))?
    {
        if let Some(pin) = versions.iter().find(|pin| same_version(ecosystem, &pin.version, &version)) {
            releases.entry(pin.version.clone()).or_insert(Release { files: Vec::new() }).files.push(file);
        }
    }
    Ok(releases)
}

pub(crate) fn join(base: &Url, path: &str) -> Result<Url, Refusal> {
    base.join(path).map_err(|_| upstream::failed(base, "gives an address that is not a URL"))
}

pub(crate) fn unlisted(pin: &Pin) -> Refusal {
    Refusal::new(
        Reason::UpstreamFailed,
        format!("{} is pinned, but the registry doesn't list it", pin.url()),
        "check the registry's url in the policy",
    )
}

pub(crate) fn mismatch(pin: &Pin, found: Option<&Hash>) -> Refusal {
    let found = found.map(|hash| format!(": the registry's is {hash}")).unwrap_or_default();
    let fix = "nothing was served; find out why the file changed before you pin it again";
    Refusal::new(Reason::HashMismatch, format!("{} doesn't match its pinned hash{found}", pin.url()), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_known_under_any_prefix() {
        let listing = |name: &str| Route::Listing { name: name.into() };
        let file = |name: &str, version: &str, file_name: &str| Route::File {
            name: name.into(),
            version: version.into(),
            file_name: file_name.into(),
        };
        for (ecosystem, path, expected) in [
            (Ecosystem::Cargo, "config.json", Route::CargoConfig),
            (Ecosystem::Cargo, "3/s/syn", listing("syn")),
            (Ecosystem::Cargo, "do/wn/download", listing("download")),
            (Ecosystem::Cargo, "a-b/1.0.1+x/download", file("a-b", "1.0.1+x", "")),
            (Ecosystem::Cargo, "a-b/a-b-1.0.0-rc.1.crate", file("a-b", "1.0.0-rc.1", "")),
            (Ecosystem::Pypi, "Zope.Interface", listing("zope-interface")),
            (Ecosystem::Pypi, "a_b-1.0-py3-none-any.whl", file("a-b", "1.0", "a_b-1.0-py3-none-any.whl")),
            (Ecosystem::Pypi, "a-b-1.0.post1.tar.gz", file("a-b", "1.0.post1", "a-b-1.0.post1.tar.gz")),
            (Ecosystem::Npm, "@scope/a", listing("@scope/a")),
            (Ecosystem::Npm, "@scope/a/-/a-1.0.0-rc.1.tgz", file("@scope/a", "1.0.0-rc.1", "")),
            (Ecosystem::Npm, "@scope/a/-/@scope/a-1.0.0.tgz", file("@scope/a", "1.0.0", "")),
            (Ecosystem::Npm, "-/npm/v1/security/advisories/bulk", Route::Aside),
        ] {
            let segments: Vec<_> = ["company", "mirror"].into_iter().chain(path.split('/')).collect();
            assert_eq!(route(ecosystem, &segments), (expected, 2), "{path}");
        }
    }
}
