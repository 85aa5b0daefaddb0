//! The repositories of Maven and Gradle. Each tool is asked in an empty project, so that no code of this one runs.

use std::fs;

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::Package;
use outgate_trace::LogError;
use serde::Deserialize;
use url::Url;

use super::{Tool, ask, parse};
use crate::init::lockfiles;

pub(super) const MANIFESTS: &[&str] =
    &["pom.xml", "build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"];
/// The functions by which a Gradle script names a well-known repository. Plug-ins come from the last unless it says otherwise.
const SHORTHANDS: [&str; 3] = ["mavenCentral", "google", "gradlePluginPortal"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Pom {
    repositories: Repositories,
    plugin_repositories: Repositories,
}

#[derive(Default, Deserialize)]
struct Repositories {
    #[serde(default, alias = "pluginRepository")]
    repository: Vec<Repository>,
}

#[derive(Deserialize)]
struct Repository {
    url: String,
}

pub(super) fn settings(_: &[&Package]) -> Tool {
    let mut tool = Tool::default();
    let poms = lockfiles::named(&MANIFESTS[..1]);
    if !poms.is_empty() {
        tool.configured.extend(maven_central(true));
        tool.defaults.extend(maven_central(false));
    }
    for path in poms {
        let pom: Pom = quick_xml::de::from_str(&lockfiles::text_of(path)).unwrap_or_default();
        let all = pom.repositories.repository.iter().chain(&pom.plugin_repositories.repository);
        tool.configured.extend(all.filter_map(|repository| parse(&repository.url)));
    }
    let scripts: String = lockfiles::named(&MANIFESTS[1..]).iter().map(lockfiles::text_of).collect();
    if !scripts.is_empty() {
        let used = SHORTHANDS
            .iter()
            .filter(|name| **name == SHORTHANDS[2] || scripts.contains(&format!("{name}()")));
        tool.configured.extend(gradle_repositories(used).unwrap_or_default());
        tool.configured.extend(named_in_scripts(&scripts));
    }
    tool
}

/// The URL in each `maven { … }` or `maven(…)`.
fn named_in_scripts(scripts: &str) -> impl Iterator<Item = Url> {
    let after_keyword =
        scripts.match_indices("maven").map(|(at, word)| scripts[at + word.len()..].trim_start());
    let blocks = after_keyword.filter_map(|rest| rest.strip_prefix(['{', '('])?.split(['}', ')']).next());
    blocks.filter_map(|block| block.split(['"', '\'']).find_map(parse))
}

/// Where Maven goes for its default repository, with or without the user's mirrors. Its debug output says so.
fn maven_central(is_configured: bool) -> Option<Url> {
    let folder = tempfile::tempdir().or_log("no temporary folder was made")?;
    let pom = "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId>\
               <version>1</version><packaging>pom</packaging></project>";
    fs::write(folder.path().join("pom.xml"), pom).or_log("a temporary project was not written")?;
    fs::write(folder.path().join("none.xml"), "<settings/>").or_log("temporary settings were not written")?;
    let mut maven = host_tool("mvn", None);
    maven
        .args(["--offline", "--batch-mode", "-X", "-Dmaven.repo.local=repository", "validate"])
        .current_dir(folder.path());
    if !is_configured {
        maven.args(["--settings", "none.xml", "--global-settings", "none.xml"]);
    }
    let printed = ask(&mut maven);
    let line = printed.lines().find(|line| line.contains("Repositories (dependencies)"))?;
    line.split(['(', ',']).filter_map(parse).next_back()
}

fn gradle_repositories<'a>(shorthands: impl Iterator<Item = &'a &'a str>) -> Option<Vec<Url>> {
    let folder = tempfile::tempdir().or_log("no temporary folder was made")?;
    let script: String =
        shorthands.map(|name| format!("println(buildscript.repositories.{name}().url)\n")).collect();
    fs::write(folder.path().join("settings.gradle"), script).or_log("a temporary project was not written")?;
    let mut gradle = host_tool("gradle", None);
    gradle
        .args(["--offline", "--quiet", "--no-daemon", "--gradle-user-home", "home", "help"])
        .current_dir(folder.path());
    Some(ask(&mut gradle).lines().take(SHORTHANDS.len()).filter_map(parse).collect())
}
