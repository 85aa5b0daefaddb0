//! The folders that tools write in: the home folder, those that variables move elsewhere, and package caches.

use std::path::{Path, PathBuf};

use outgate_fence::TEMPORARY_FOLDERS;

use super::project::is_too_wide;

/// For a user who has no home folder that could be given one of its own.
const STAND_IN_HOME: &str = "/home/sandbox";

/// A folder that a variable can move.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Base {
    Home,
    ConfigHome,
    CacheHome,
    DataHome,
    CargoHome,
    RustupHome,
    GoPath,
    GoCache,
    PnpmHome,
}

use Base::*;

/// A client takes what it finds in these without asking the broker, so no pin or rule would judge it.
const CACHES: [(Base, &str); 7] = [
    (
        Home,
        ".npm .yarn/berry .pnpm-store .bun/install/cache .m2/repository .gradle/caches .conda/pkgs .mamba/pkgs micromamba/pkgs",
    ),
    (
        CacheHome,
        "pip uv pypoetry/cache pypoetry/artifacts pdm pipenv pip-tools pnpm yarn deno node/corepack .bun rattler conda",
    ),
    (DataHome, "pnpm/store yarn/berry mamba/pkgs"),
    (CargoHome, "registry git"),
    (GoPath, "pkg/mod pkg/sumdb"),
    (PnpmHome, "store"),
    (RustupHome, "downloads"),
];
/// Each names a cache itself.
pub(super) const CACHE_VARIABLES: [&str; 4] =
    ["PIP_CACHE_DIR", "UV_CACHE_DIR", "npm_config_cache", "GOMODCACHE"];

impl Base {
    pub(super) const MOVABLE: [Self; 8] =
        [ConfigHome, CacheHome, DataHome, CargoHome, RustupHome, GoPath, GoCache, PnpmHome];

    /// Its variable, and where it is in the home folder otherwise.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match self {
            Home => ("HOME", ""),
            ConfigHome => ("XDG_CONFIG_HOME", ".config"),
            CacheHome => ("XDG_CACHE_HOME", ".cache"),
            DataHome => ("XDG_DATA_HOME", ".local/share"),
            CargoHome => ("CARGO_HOME", ".cargo"),
            RustupHome => ("RUSTUP_HOME", ".rustup"),
            GoPath => ("GOPATH", "go"),
            GoCache => ("GOCACHE", ".cache/go-build"),
            PnpmHome => ("PNPM_HOME", ".local/share/pnpm"),
        }
    }

    /// Where the sandbox has it. `home` is from [`home`].
    pub(super) fn path(self, home: &Path) -> PathBuf {
        let (variable, usual) = self.names();
        match self {
            Home => home.to_owned(),
            _ => from_variable(variable, home).unwrap_or_else(|| home.join(usual)),
        }
    }
}

/// The real path of the home folder. It need not exist on the host.
pub(super) fn home() -> PathBuf {
    let named = std::env::home_dir().filter(|home| home.is_absolute() && home.to_str().is_some());
    named
        .map(|home| home.canonicalize().unwrap_or(home))
        .filter(|home| can_be_replaced(home))
        .unwrap_or(STAND_IN_HOME.into())
}

/// The folder that a variable names, or the first of them. One in the home folder is given below its real path.
pub(super) fn from_variable(name: &str, home: &Path) -> Option<PathBuf> {
    let path = std::env::split_paths(&std::env::var_os(name)?)
        .next()
        .filter(|path| path.is_absolute() && path.to_str().is_some())?;
    let in_home = std::env::home_dir().and_then(|named| Some(home.join(path.strip_prefix(named).ok()?)));
    let path: PathBuf = in_home.unwrap_or_else(|| path.canonicalize().unwrap_or(path)).components().collect();
    let is_plain = !path.components().any(|part| part == std::path::Component::ParentDir);
    (is_plain && can_be_replaced(&path) && (path == home || !home.starts_with(&path))).then_some(path)
}

fn can_be_replaced(path: &Path) -> bool {
    let is_shared = TEMPORARY_FOLDERS
        .iter()
        .chain(&["/usr/local", "/usr/share", "/opt", "/bin", "/usr/sbin"])
        .any(|shared| path == Path::new(shared));
    !is_too_wide(path) && !is_shared && !path.starts_with("/dev")
}

/// Every package cache, outermost first, with none inside another.
pub(super) fn caches(home: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = CACHE_VARIABLES
        .iter()
        .filter_map(|name| from_variable(name, home))
        .filter(|path| path != home)
        .collect();
    for (base, names) in CACHES {
        paths.extend(names.split_whitespace().map(|name| base.path(home).join(name)));
    }
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}

/// The one of the caches in which Yarn 2 and later keep their packages.
pub(super) fn yarn_folder(home: &Path) -> PathBuf {
    match from_variable(DataHome.names().0, home) {
        Some(data) => data.join("yarn/berry"),
        None => home.join(".yarn/berry"),
    }
}
