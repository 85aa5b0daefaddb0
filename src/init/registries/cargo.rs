//! The registries of cargo.

use std::fs;
use std::path::PathBuf;

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::{Package, sparse_index_of};
use outgate_trace::LogError;
use url::Url;

use super::{Tool, parse};

fn cargo_home() -> Option<PathBuf> {
    std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")))
}

/// Follows `replace-with` through the configuration files, the nearest first.
pub(super) fn settings(used: &[&Package]) -> Tool {
    let here = std::env::current_dir().unwrap_or_default();
    let folders = here.ancestors().map(|folder| folder.join(".cargo")).chain(cargo_home());
    let read = |path: PathBuf| fs::read_to_string(path).ok()?.parse::<toml::Table>().ok();
    let configs: Vec<_> = folders
        .filter_map(|folder| read(folder.join("config.toml")).or_else(|| read(folder.join("config"))))
        .collect();
    let get = |table: &str, name: &str, key: &str| {
        configs.iter().find_map(|config| config.get(table)?.get(name)?.get(key)?.as_str())
    };

    let source = std::iter::successors(Some("crates-io"), |name| get("source", name, "replace-with"))
        .take(16)
        .last()
        .unwrap_or_default();
    let mirror = get("source", source, "registry")
        .or(get("registries", source, "index"))
        .filter(|index| index.starts_with("sparse+"));
    let in_lockfile = || used.iter().find_map(|package| sparse_index_of(package.source.as_deref()?));
    let default = cargo_default_index().or_else(in_lockfile);
    let defaults = default.iter().cloned().chain(default.as_ref().and_then(cargo_downloads)).collect();
    Tool { configured: Vec::from_iter(mirror.and_then(parse).or(default)), defaults, ..Tool::default() }
}

/// The host and the `config.json` of each sparse index that cargo has used on this machine.
fn cargo_indexes() -> Vec<(String, serde_json::Value)> {
    let read = |folder: fs::DirEntry| {
        let host = folder.file_name().to_str()?.rsplit_once('-')?.0.to_owned();
        let config = serde_json::from_slice(&fs::read(folder.path().join("config.json")).ok()?).ok()?;
        Some((host, config))
    };
    let folders = cargo_home().and_then(|home| fs::read_dir(home.join("registry/index")).ok());
    folders.into_iter().flatten().flatten().filter_map(read).collect()
}

/// cargo's default index. cargo has no command that prints it, but it names the registry's host, as in
/// `location searched: HOST index`, when it is offline and a dependency is missing.
fn cargo_default_index() -> Option<Url> {
    let folder = tempfile::tempdir().or_log("no temporary folder was made")?;
    let manifest = folder.path().join("Cargo.toml");
    let text =
        "package = { name = 'a', version = '0.0.0' }\nlib.path = 'a.rs'\ndependencies.b = '1'\n[workspace]\n";
    fs::write(&manifest, text).or_log("a temporary manifest was not written")?;
    // From the root and with an empty home, so that no setting replaces the registry.
    let mut cargo = host_tool("cargo", None);
    cargo.args(["generate-lockfile", "--offline", "--color=never", "--manifest-path"]).arg(manifest);
    let output =
        cargo.current_dir("/").env("CARGO_HOME", folder.path()).output().or_log("cargo was not run")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let searched = errors.lines().find_map(|line| line.strip_prefix("location searched: "))?;
    parse(&format!("https://index.{}/", searched.strip_suffix(" index")?))
}

/// Where an index keeps its files, from the copy of its `config.json` that cargo has kept.
pub(super) fn cargo_downloads(index: &Url) -> Option<Url> {
    let mut copies = cargo_indexes().into_iter().filter(|(host, _)| Some(host.as_str()) == index.host_str());
    copies.find_map(|(_, config)| parse(config.get("dl")?.as_str()?))
}
