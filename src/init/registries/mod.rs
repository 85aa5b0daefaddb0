//! Finds the registries that a project uses, from its lockfiles and the host's own package tools.
//! Outgate has no registry built in.

mod cargo;
mod conda;
mod go;
mod maven;
mod node;
mod python;

use std::collections::BTreeSet;
use std::fmt;
use std::process::{Command, Stdio};

use outgate_pkg_broker::{Listing, Package};
use outgate_policy::{Ecosystem, Host};
use serde::Serialize;
use url::Url;

use self::cargo::cargo_downloads;
pub(crate) use self::go::private_go_modules;
use super::lockfiles;
use crate::output;

/// A registry, as the policy will have it.
#[derive(Serialize)]
pub(super) struct Found {
    pub(super) name: String,
    pub(super) ecosystem: Ecosystem,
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
    /// The variables that it needs in the sandbox in order to find its registry, each as `NAME=VALUE`.
    variables: Vec<String>,
}

/// A function that asks one of the host's tools, given the project's packages of its ecosystem.
type AskTool = fn(&[&Package]) -> Tool;

/// For each ecosystem, its manifests and its tool. A project with a manifest and no lockfile still
/// needs its registry, for `pkg pin`.
const TOOLS: [(Ecosystem, &[&str], AskTool); 7] = [
    (Ecosystem::Cargo, &["Cargo.toml"], cargo::settings),
    (Ecosystem::Pypi, &["pyproject.toml", "setup.py", "Pipfile"], python::settings),
    (Ecosystem::Npm, &["package.json"], node::settings),
    (Ecosystem::Go, &["go.mod"], go::settings),
    (Ecosystem::Apt, &[], |_| Tool::default()),
    (Ecosystem::Conda, conda::MANIFESTS, conda::settings),
    (Ecosystem::Maven, maven::MANIFESTS, maven::settings),
];

/// The registries, and the variables that the sandbox needs for them.
pub(super) fn find(listing: &Listing) -> (Vec<Found>, Vec<String>) {
    let packages = &listing.packages;
    let mut all = Vec::new();
    let mut variables = Vec::new();
    for (ecosystem, manifests, ask_tool) in TOOLS {
        let used: Vec<_> = packages
            .iter()
            .filter(|package| package.ecosystem == ecosystem && package.from_registry)
            .collect();
        if used.is_empty() && lockfiles::named(manifests).is_empty() {
            continue;
        }
        let tool = ask_tool(&used);
        let is_default = |url: &Url| tool.defaults.iter().any(|default| default.host() == url.host());
        // cargo's git indexes are not served.
        let sources = used
            .iter()
            .filter_map(|package| package.source.as_deref())
            .filter(|source| !source.starts_with("registry+"));
        let indexes = listing.indexes.iter().map(String::as_str).filter(|_| ecosystem == Ecosystem::Pypi);
        let in_lockfiles: BTreeSet<_> =
            sources.chain(indexes).filter_map(parse).filter(|url| !is_default(url)).collect();

        let names_another = |package: &&Package| {
            package.source.as_deref().and_then(parse).is_some_and(|url| in_lockfiles.contains(&url))
        };
        let tool = if !used.is_empty() && used.iter().all(names_another) { Tool::default() } else { tool };
        variables.extend_from_slice(&tool.variables);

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
    (all, variables)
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
