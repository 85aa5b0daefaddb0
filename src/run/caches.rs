//! The host's package caches. A client takes what it finds there without asking the broker, so no
//! rule would judge it and no trace would have it.

use std::path::{Path, PathBuf};

use outgate_policy::Packages;

const IN_HOME: &str = ".cargo/registry .npm .yarn/berry .pnpm-store .local/share/pnpm/store go/pkg/mod";
const IN_CACHE_HOME: &str = "pip uv pypoetry/cache pypoetry/artifacts pnpm yarn";

/// Each variable moves the caches that follow it.
const BY_VARIABLE: [(&str, &str); 9] = [
    ("XDG_CACHE_HOME", IN_CACHE_HOME),
    ("XDG_DATA_HOME", "pnpm/store"),
    ("CARGO_HOME", "registry"),
    ("PIP_CACHE_DIR", "."),
    ("UV_CACHE_DIR", "."),
    ("npm_config_cache", "."),
    ("PNPM_HOME", "store"),
    ("GOPATH", "pkg/mod"),
    ("GOMODCACHE", "."),
];

/// With only pins, a warm cache saves time and the client checks it against the same lockfile. One
/// that was made writable is the operator's choice.
pub(super) fn to_empty(packages: &Packages, writable: &[PathBuf]) -> Vec<PathBuf> {
    if !packages.records_unpinned && !packages.has_rules() {
        return Vec::new();
    }
    let home = super::files::home();
    let usual = [(home.as_ref().map(|home| home.join(".cache")), IN_CACHE_HOME), (home, IN_HOME)];
    let moved = BY_VARIABLE.map(|(name, folders)| (std::env::var_os(name).map(PathBuf::from), folders));
    let below = |(base, folders): (Option<PathBuf>, &'static str)| {
        folders.split_whitespace().filter_map(move |folder| base.as_ref()?.join(folder).canonicalize().ok())
    };
    let is_to_go = |path: &PathBuf| {
        path.is_dir() && path != Path::new("/") && !writable.iter().any(|root| path.starts_with(root))
    };
    usual.into_iter().chain(moved).flat_map(below).filter(is_to_go).collect()
}
