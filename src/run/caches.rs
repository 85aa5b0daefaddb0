//! The host's package caches. A client takes what it finds there without asking the broker, so no
//! pin or rule would judge it and no trace would have it.

use std::path::{Path, PathBuf};

use outgate_policy::Ecosystem::{self, Cargo, Go, Npm, Pypi};
use outgate_policy::Packages;

/// The variable that names a folder, where that is in the home folder otherwise, and the caches in it.
const CACHES: [(Ecosystem, &str, &str, &str); 11] = [
    (Cargo, "CARGO_HOME", ".cargo", "registry"),
    (Pypi, "XDG_CACHE_HOME", ".cache", "pip uv pypoetry/cache pypoetry/artifacts"),
    (Pypi, "PIP_CACHE_DIR", ".cache/pip", "."),
    (Pypi, "UV_CACHE_DIR", ".cache/uv", "."),
    (Npm, "npm_config_cache", ".npm", "."),
    (Npm, "HOME", "", ".yarn/berry .pnpm-store"),
    (Npm, "XDG_CACHE_HOME", ".cache", "pnpm yarn"),
    (Npm, "XDG_DATA_HOME", ".local/share", "pnpm/store yarn/berry"),
    (Npm, "PNPM_HOME", ".local/share/pnpm", "store"),
    (Go, "GOPATH", "go", "pkg/mod"),
    (Go, "GOMODCACHE", "go/pkg/mod", "."),
];

/// Those of the ecosystems that the broker serves. One that was made writable is the operator's choice.
pub(super) fn to_empty(packages: &Packages, writable: &[PathBuf]) -> Vec<PathBuf> {
    let (home, mut found) = (super::files::home(), Vec::new());
    for (ecosystem, variable, usual, caches) in CACHES {
        if packages.registries_of(ecosystem).next().is_some() {
            let moved = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
            for base in home.iter().map(|home| home.join(usual)).chain(moved) {
                found.extend(
                    caches.split_whitespace().filter_map(|cache| base.join(cache).canonicalize().ok()),
                );
            }
        }
    }
    found.retain(|path| {
        path.is_dir() && path != Path::new("/") && !writable.iter().any(|root| path.starts_with(root))
    });
    found.sort();
    found.dedup();
    found
}
