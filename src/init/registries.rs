//! Finds the registries that a project uses, from its lockfiles and the host's own package tools.
//! Outgate has no registry built in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fmt, fs};

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::{Package, sparse_index_of};
use outgate_policy::{Ecosystem, Host};
use outgate_trace::LogError;
use serde::Serialize;
use url::Url;

use crate::output;

#[derive(Serialize)]
pub(super) struct Found {
    pub(super) name: String,
    ecosystem: Ecosystem,
    pub(super) url: Url,
    aliases: BTreeSet<String>,
    exclude: Vec<String>,
}

/// What one of the host's tools says.
#[derive(Default)]
struct Tool {
    /// The registries that it is set to use, the main one first.
    configured: Vec<Url>,
    /// Where it would go unconfigured. Lockfiles name these even behind a mirror.
    defaults: Vec<Url>,
    /// The patterns of the names that it never sends to a registry.
    private: Vec<String>,
}

/// A function that asks one of the host's tools, given the project's packages of its ecosystem.
type AskTool = fn(&[&Package]) -> Tool;

/// For each ecosystem, its manifests and its tool. A project with a manifest and no lockfile still
/// needs its registry, for `pkg pin`.
const TOOLS: [(Ecosystem, &[&str], AskTool); 5] = [
    (Ecosystem::Cargo, &["Cargo.toml"], cargo),
    (Ecosystem::Pypi, &["pyproject.toml", "setup.py", "Pipfile"], |_| pip()),
    (Ecosystem::Npm, &["package.json"], |_| npm()),
    (Ecosystem::Go, &["go.mod"], |_| go()),
    (Ecosystem::Apt, &[], |_| Tool::default()),
];

pub(super) fn find(packages: &[Package]) -> Vec<Found> {
    let mut all = Vec::new();
    for (ecosystem, manifests, ask_tool) in TOOLS {
        let used: Vec<_> = packages
            .iter()
            .filter(|package| package.ecosystem == ecosystem && package.from_registry)
            .collect();
        if used.is_empty() && !manifests.iter().any(|name| Path::new(name).exists()) {
            continue;
        }
        let tool = ask_tool(&used);
        let is_default = |url: &Url| tool.defaults.iter().any(|default| default.host() == url.host());
        // cargo's git indexes are not served.
        let sources = used
            .iter()
            .filter_map(|package| package.source.as_deref())
            .filter(|source| !source.starts_with("registry+"));
        let in_lockfiles: BTreeSet<_> = sources.filter_map(parse).filter(|url| !is_default(url)).collect();

        let names_another = |package: &&Package| {
            package.source.as_deref().and_then(parse).is_some_and(|url| in_lockfiles.contains(&url))
        };
        let tool = if !used.is_empty() && used.iter().all(names_another) { Tool::default() } else { tool };

        let mut urls = Vec::new();
        for url in tool.configured.iter().chain(&in_lockfiles) {
            urls.extend(Some(url.clone()).filter(|url| !urls.contains(url)));
        }
        if urls.is_empty() {
            output::note(format_args!(
                "no {ecosystem} registry was found; install its client and use --force, \
                 or add [packages.registries.{ecosystem}]"
            ));
        }
        for (position, url) in urls.into_iter().enumerate() {
            let name =
                if position == 0 { ecosystem.to_string() } else { format!("{ecosystem}-{}", position + 1) };
            let downloads = (ecosystem == Ecosystem::Cargo).then(|| cargo_downloads(&url)).flatten();
            if ecosystem == Ecosystem::Cargo && downloads.is_none() {
                output::note(format_args!(
                    "cargo has never used {url} here, so the host of its files may be missing; \
                     run `cargo fetch`, then `outgate init --force`"
                ));
            }
            let is_from_here = |package: &&&Package| match package.source.as_deref().and_then(parse) {
                Some(source) if in_lockfiles.contains(&source) => source == url,
                _ => position == 0,
            };
            let of_files =
                used.iter().filter(is_from_here).filter_map(|package| package.file_host.as_deref());
            let others =
                tool.defaults.iter().filter(|_| position == 0).chain(&downloads).filter_map(Url::host_str);
            let others = others.chain(of_files).filter(|other| Some(*other) != url.host_str());
            let aliases = others.filter_map(Host::parse).map(|host| host.to_string()).collect();
            all.push(Found { name, ecosystem, url, aliases, exclude: tool.private.clone() });
        }
    }
    all
}

/// Without any password, which doesn't belong in a policy.
fn parse(text: &str) -> Option<Url> {
    let mut url = Url::parse(text.trim().trim_start_matches("sparse+"))
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))?;
    url.set_username("").and(url.set_password(None)).ok()?;
    url.set_query(None);
    url.set_fragment(None);
    url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Host::parse(url.host_str()?).map(|_| url)
}

fn ask(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).stderr(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

fn pip() -> Tool {
    // From the root and without PYTHONPATH, so that no file of the project can stand in for one of pip's modules.
    let python =
        |arguments: &[&str]| ask(host_tool("python3", None).arg("-E").args(arguments).current_dir("/"));
    let script = "from pip._internal.models.index import PyPI as index; \
                  print(index.simple_url, 'https://' + index.file_storage_domain)";
    let defaults: Vec<_> = python(&["-c", script]).split_whitespace().filter_map(parse).collect();

    let settings = python(&["-m", "pip", "config", "list"]);
    let values = |key: &str| {
        let sections = [":env:", "install", "global"].iter();
        let value = sections
            .filter_map(|section| {
                settings.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")))
            })
            .next();
        value
            .unwrap_or_default()
            .trim_matches('\'')
            .replace("\\n", " ")
            .split_whitespace()
            .filter_map(parse)
            .collect::<Vec<_>>()
    };
    let main = values("index-url").into_iter().chain(defaults.first().cloned()).next();
    Tool {
        configured: main.into_iter().chain(values("extra-index-url")).collect(),
        defaults,
        ..Tool::default()
    }
}

fn npm() -> Tool {
    let query = || {
        let mut command = host_tool("npm", None);
        command.args(["config", "get", "registry", "--no-update-notifier", "--no-workspaces"]);
        command
    };
    let mut bare = query();
    bare.args(["--userconfig=/dev/null", "--globalconfig=/dev/null/none"]).current_dir("/");
    bare.env_remove("npm_config_registry").env_remove("NPM_CONFIG_REGISTRY");
    let mut tool = Tool {
        configured: Vec::from_iter(parse(&ask(&mut query()))),
        defaults: Vec::from_iter(parse(&ask(&mut bare))),
        ..Tool::default()
    };
    if Path::new("yarn.lock").exists() {
        let settings = fs::read_to_string(".yarnrc.yml").unwrap_or_default();
        let servers = settings.lines().filter_map(|line| line.trim().strip_prefix("npmRegistryServer:"));
        tool.configured.extend(servers.filter_map(|server| parse(server.trim().trim_matches(['"', '\'']))));
        tool.defaults.extend(yarn_default());
    }
    tool
}

/// yarn has a name of its own for npm's registry. It is asked from the root, since in a project it
/// would run whatever program that project names.
fn yarn_default() -> Option<Url> {
    let query = |key: &str| {
        let mut yarn = host_tool("yarn", None);
        let path = yarn.get_envs().find_map(|(_, path)| path.map(std::ffi::OsStr::to_owned));
        yarn.args(["config", "get", key]).current_dir("/").env_clear().envs(path.map(|path| ("PATH", path)));
        yarn.envs([("COREPACK_ENABLE_NETWORK", "0"), ("YARN_RC_FILENAME", "none")]);
        parse(&ask(yarn.args((key == "registry").then_some("--no-default-rc"))))
    };
    query("registry").or_else(|| query("npmRegistryServer"))
}

fn go() -> Tool {
    let setting = |name| ask(host_tool("go", None).args(["env", name]).current_dir("/"));
    // go reports `GOPRIVATE` here, unless this one is set too.
    let private = setting("GONOPROXY");
    let private = private
        .split(',')
        .map(|pattern| pattern.trim().trim_end_matches('/'))
        .filter(|pattern| !["", "none"].contains(pattern));
    Tool {
        configured: setting("GOPROXY").split([',', '|']).filter_map(parse).collect(),
        defaults: Vec::new(),
        private: private.map(with_only_stars).collect(),
    }
}

/// Replaces each segment that has other pattern characters than `*` with `*`, which keeps at least as many names private.
fn with_only_stars(pattern: &str) -> String {
    let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "*@-_.+~".contains(c));
    let segments = pattern.split('/').filter(|part| !part.is_empty());
    Vec::from_iter(segments.map(|part| if is_plain(part) { part } else { "*" })).join("/")
}

fn cargo_home() -> Option<PathBuf> {
    std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")))
}

/// Follows `replace-with` through the configuration files, the nearest first.
fn cargo(used: &[&Package]) -> Tool {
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
fn cargo_downloads(index: &Url) -> Option<Url> {
    let mut copies = cargo_indexes().into_iter().filter(|(host, _)| Some(host.as_str()) == index.host_str());
    copies.find_map(|(_, config)| parse(config.get("dl")?.as_str()?))
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "[packages.registries.{}]", self.name)?;
        if self.name != self.ecosystem.name() {
            writeln!(f, "ecosystem = \"{}\"", self.ecosystem)?;
        }
        writeln!(f, "url = {}", toml::Value::from(self.url.as_str()))?;
        if !self.exclude.is_empty() {
            let exclude = toml::Value::from(self.exclude.clone());
            writeln!(
                f,
                "exclude = {exclude}    # never sent here; allow their repositories' hosts under [[fetch.allow]]"
            )?;
        }
        let aliases = toml::Value::from(Vec::from_iter(self.aliases.iter().cloned()));
        writeln!(f, "aliases = {aliases}    # other names that its files and its clients use")
    }
}
