//! Provides for what a project takes from outside any registry: git repositories, and single files with a hash.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::Result;
use outgate_launcher::policy_edit::PolicyEditor;
use outgate_pkg_broker::Listing;
use outgate_policy::{DEFAULT_PROFILE, Ecosystem, Host};
use toml::Value;
use url::Url;

use super::lockfiles;
use crate::output;

/// Adds a rule that lets each repository be fetched, and returns their URLs.
pub(super) fn add_git_rules(policy: &mut String, listing: &Listing) -> Result<BTreeSet<String>> {
    let mut repositories: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    let mut archives: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    let mut urls = BTreeSet::new();
    for package in &listing.packages {
        let Some(git) = &package.git else { continue };
        // An address needs its range opened too, which is the operator's to decide.
        if git.commit.is_none() || Host::parse(&git.host).is_none_or(|host| host.name().is_none()) {
            output::note(format_args!(
                "{} is from git, with no commit or no host name in its lockfile; lock it, or add a git rule for {}",
                package.name,
                git.url()
            ));
            continue;
        }
        urls.insert(git.url());
        repositories.entry((&git.host, git.port.unwrap_or(443))).or_default().insert(git.repository.clone());
        if let Some((host, path)) = git.archive().filter(|_| package.ecosystem == Ecosystem::Npm) {
            archives.entry(host).or_default().insert(path);
        }
    }
    for ((host, port), names) in repositories {
        let names = Value::from(Vec::from_iter(names));
        writeln!(
            policy,
            "\n# The lockfiles take these from git, each at a commit. They can be fetched, and not pushed to."
        )?;
        writeln!(
            policy,
            "[[fetch.allow]]\nhost = \"{host}\"\nports = [{port}]\ngit = {{ repositories = {names} }}"
        )?;
    }
    for (host, paths) in archives {
        let paths = Value::from(Vec::from_iter(paths));
        writeln!(policy, "\n# npm, pnpm and yarn take those commits as archives.")?;
        writeln!(
            policy,
            "[[fetch.allow]]\nhost = \"{host}\"\nports = [443]\nmethods = [\"GET\"]\npaths = {paths}"
        )?;
    }
    Ok(urls)
}

/// Adds an entry for each hashed package from a URL, and for what the wrappers of Gradle and Maven download.
/// Returns their URLs.
pub(super) fn add_single_files(policy: &mut String, listing: &Listing) -> Result<Vec<Url>> {
    let packages = listing.packages.iter().filter_map(|package| package.as_single_file());
    let mut files = Vec::from_iter(packages.map(|(url, hash)| (url, hash.to_string())));
    let wrappers = lockfiles::named(&["gradle-wrapper.properties"])
        .into_iter()
        .chain([".mvn/wrapper/maven-wrapper.properties".into()]);
    for path in wrappers {
        let text = lockfiles::text_of(&path);
        let property = |key: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(known, _)| known.trim() == key).map(|(_, value)| value.trim().replace('\\', ""))
        };
        let hash = property("distributionSha256Sum").filter(|digits| outgate_trace::is_sha256_hex(digits));
        match (property("distributionUrl").and_then(|url| Url::parse(&url).ok()), hash) {
            (Some(url), Some(hash)) => files.push((url, format!("sha256:{hash}"))),
            (Some(_), None) => output::note(format_args!(
                "{} has no hash of what it downloads; add its distributionSha256Sum, then run `outgate init --force`",
                path.display()
            )),
            (None, _) => {}
        }
    }
    let mut editor = PolicyEditor::new(policy)?;
    let mut added = Vec::new();
    for (url, hash) in files {
        if url.scheme() == "https" && url.domain().is_some_and(|name| name != "localhost") {
            editor.add_file(DEFAULT_PROFILE, url.as_str(), &hash)?;
            added.push(url);
        } else {
            output::note(format_args!(
                "{url} is not https at a host name, so it is left out; if you trust it, add it under [[packages.files]]"
            ));
        }
    }
    *policy = editor.text();
    Ok(added)
}
