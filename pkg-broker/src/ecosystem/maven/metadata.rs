//! `maven-metadata.xml`, which lists an artifact's versions or a group's plug-ins.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;

use crate::naming::{is_plain, is_version};
use crate::protocol::latest;

pub(super) const FILE_NAME: &str = "maven-metadata.xml";

/// What a folder of a repository says of itself.
#[derive(Default)]
pub(super) struct Folder {
    pub(super) versions: Vec<String>,
    /// Each plug-in's artifact, by the prefix that its goals are called with.
    pub(super) plugins: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    versioning: Versioning,
    plugins: Plugins,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Versioning {
    versions: Versions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Versions {
    version: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Plugins {
    plugin: Vec<Plugin>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Plugin {
    prefix: String,
    artifact_id: String,
}

impl Folder {
    pub(super) fn read(text: &str) -> Option<Self> {
        let Metadata { versioning, plugins } = quick_xml::de::from_str(text).ok()?;
        let plugins = plugins.plugin.into_iter().map(|plugin| (plugin.prefix, plugin.artifact_id));
        Some(Self { versions: versioning.versions.version, plugins: plugins.collect() })
    }

    /// Leaves out whatever is not a plain word, so nothing needs escaping.
    pub(super) fn render(&self, name: &str) -> String {
        let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<metadata>\n");
        let versions = || self.versions.iter().map(String::as_str).filter(|version| is_version(version));
        if let Some(latest) = latest(Ecosystem::Maven, versions()) {
            let (group, artifact) = name.split_once('/').unwrap_or_default();
            xml += &format!("<groupId>{group}</groupId><artifactId>{artifact}</artifactId>\n");
            xml += &format!("<versioning><latest>{latest}</latest><release>{latest}</release><versions>\n");
            xml.extend(versions().map(|version| format!("<version>{version}</version>\n")));
            xml += "</versions></versioning>\n";
        }
        xml += "<plugins>\n";
        for (prefix, artifact) in &self.plugins {
            if is_plain(prefix, "-_.") && is_plain(artifact, "-_.") {
                xml += &format!(
                    "<plugin><prefix>{prefix}</prefix><artifactId>{artifact}</artifactId></plugin>\n"
                );
            }
        }
        xml + "</plugins>\n</metadata>\n"
    }
}
