//! An allow rule that a command writes out.

use std::collections::BTreeSet;

use outgate_policy::{DEFAULT_PROFILE, HostPattern, range_needed};
use serde::Serialize;

/// A rule to be written. An empty or false key is left out.
#[derive(Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Draft {
    pub host: String,
    pub max_depth: Option<u8>,
    pub ports: BTreeSet<u16>,
    pub protocol: Option<&'static str>,
    pub methods: BTreeSet<String>,
    pub paths: BTreeSet<String>,
    pub websocket: bool,
    pub git: Option<Git>,
    pub addresses: BTreeSet<String>,
    /// Why only an operator's own word may add it, if that is so.
    #[serde(skip)]
    pub withheld: Option<&'static str>,
}

/// Its `git` table.
#[derive(Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Git {
    pub repositories: [String; 1],
    /// Only ever `false`, since `true` is the default.
    pub fetch: Option<bool>,
    pub push: BTreeSet<String>,
    pub delete: bool,
}

/// The name of a profile's table, as a header has it.
pub fn table_name(profile: &str, table: &str) -> String {
    match profile {
        DEFAULT_PROFILE => table.to_owned(),
        _ if profile.contains('.') => format!("profiles.\"{profile}\".{table}"),
        _ => format!("profiles.{profile}.{table}"),
    }
}

impl Draft {
    /// A host that is a non-public address needs its range as well.
    pub fn new(host: &HostPattern) -> Self {
        let range = if let HostPattern::Exact(host) = host { range_needed(host) } else { None };
        Self {
            host: host.to_string(),
            addresses: range.iter().map(ToString::to_string).collect(),
            ..Self::default()
        }
    }

    /// The keys that are set, in the order in which they are written.
    pub fn keys(&self) -> Vec<(&'static str, toml::Value)> {
        const ORDER: [&str; 9] =
            ["host", "max_depth", "ports", "protocol", "methods", "paths", "websocket", "git", "addresses"];
        let mut table = without_defaults(toml::Table::try_from(self).unwrap_or_default());
        ORDER.into_iter().filter_map(|key| Some((key, table.remove(key)?))).collect()
    }

    pub fn lines(&self, profile: &str) -> Vec<String> {
        let keys = self.keys().into_iter().map(|(key, value)| format!("{key} = {value}"));
        [format!("[[{}]]", table_name(profile, "fetch.allow"))].into_iter().chain(keys).collect()
    }
}

fn without_defaults(table: toml::Table) -> toml::Table {
    let keep = |(key, value): (String, toml::Value)| match value {
        toml::Value::Array(items) if items.is_empty() => None,
        toml::Value::Boolean(false) if key != "fetch" => None,
        toml::Value::Table(inner) => Some((key, without_defaults(inner).into())),
        value => Some((key, value)),
    };
    table.into_iter().filter_map(keep).collect()
}
