//! `[run]`: what `outgate run` gives its command, so that the flags needn't be typed each time.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::file::{Amount, Port, Spanned, Text, value};
use crate::{Diagnostic, Size};

/// Below this, not even a shell starts.
const LEAST_MEMORY: Size = Size::mib(16);

/// The `[run]` table, checked. Paths are as written: relative to the policy file, or starting with `~`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunSettings {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// Each is `NAME`, to pass the host's value on, or `NAME=VALUE`.
    pub env: Vec<String>,
    pub home: Option<HomeKind>,
    /// The text of each file that is put in the home folder, by its path there.
    pub home_files: BTreeMap<PathBuf, String>,
    pub max_memory: Option<Size>,
    pub max_processes: Option<NonZeroU32>,
    pub publish: Vec<u16>,
    pub forward: Vec<u16>,
}

impl RunSettings {
    /// What the published ports may send to the host together. A development server sends its whole site at each
    /// reload, which would soon use up the shared budget.
    pub const PUBLISHED_BUDGET: Size = Size::mib(16 << 10);
}

/// Which home folder the command gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HomeKind {
    /// One that is kept between this project's runs.
    #[default]
    Project,
    /// An empty one, which is discarded at the end.
    Fresh,
}

impl FromStr for HomeKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "project" => Ok(Self::Project),
            "fresh" => Ok(Self::Fresh),
            _ => Err("write project, to keep it between runs, or fresh".to_owned()),
        }
    }
}

/// Reads the value of `max_memory`, or of its flag.
pub fn parse_memory(text: &str) -> Result<Size, String> {
    match text.parse()? {
        size if size < LEAST_MEMORY => {
            Err(format!("no command starts in {size}\nwrite {LEAST_MEMORY} or more, with its unit"))
        }
        size => Ok(size),
    }
}

value!(Memory(Size), |text| parse_memory(text));
value!(Assignment(String), |text| {
    let name = text.split('=').next().unwrap_or_default();
    let is_name = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c == '$');
    let advice =
        "write \"NAME\" to pass the host's value on, or \"NAME=VALUE\", with no $ and no space before the =";
    (is_name && !text.contains('\0'))
        .then(|| text.to_owned())
        .ok_or(format!("this is not a variable\n{advice}"))
});
value!(NamedPath(PathBuf), |text| match text {
    "" => Err("this path is empty\nname a file or a folder, or remove it".to_owned()),
    _ if text.starts_with('$') =>
        Err("variables are not expanded here\nwrite the path, with ~ for the home folder".to_owned()),
    _ => Ok(PathBuf::from(text)),
});

/// What `outgate run` gives its command. Each key but `home_files` has a flag of the same name.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RunTable {
    /// Paths that are visible and read-only, beside the system, the toolchains and the project.
    read: Vec<Text<NamedPath>>,
    /// Paths that are writable, beside the project.
    write: Vec<Text<NamedPath>>,
    /// Variables to pass on, as "NAME", or to set, as "NAME=VALUE".
    env: Vec<Text<Assignment>>,
    /// "project" keeps the home folder between this project's runs, and "fresh" doesn't. Default: "project".
    home: Option<HomeKind>,
    /// Files for the command's home folder, such as an agent's settings: the text of each, by its path there.
    home_files: BTreeMap<Spanned<String>, String>,
    /// The command's memory. A third of it bounds the in-memory folders. Default: three quarters of the host's.
    max_memory: Option<Amount<Memory>>,
    /// Processes and threads together. Default: 8192.
    max_processes: Option<NonZeroU32>,
    /// Ports of the sandbox that are opened on the host's loopback.
    publish: Vec<Spanned<Amount<Port>>>,
    /// Ports of the host's loopback that the sandbox reaches, through the fetch broker.
    forward: Vec<Amount<Port>>,
}

pub(crate) fn compile(table: RunTable) -> Result<RunSettings, Diagnostic> {
    let forward: Vec<_> = table.forward.into_iter().map(|port| port.0.0).collect();
    if let Some(port) = table.publish.iter().find(|port| forward.contains(&port.get_ref().0.0)) {
        let fix =
            "keep it in `publish` if its server is in the sandbox, and in `forward` if it is on the host";
        return Err(Diagnostic::error(port.span(), "this port is both published and forwarded", fix));
    }
    let mut home_files = BTreeMap::new();
    for (name, text) in table.home_files {
        let path = PathBuf::from(name.get_ref().trim_start_matches("~/"));
        if path.file_name().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
            let fix = "write it from the home folder on, with no `..`, as in \".tool/config.toml\"";
            return Err(Diagnostic::error(name.span(), "this is not a path in the home folder", fix));
        }
        home_files.insert(path, text);
    }
    Ok(RunSettings {
        home_files,
        read: table.read.into_iter().map(|path| path.0.0).collect(),
        write: table.write.into_iter().map(|path| path.0.0).collect(),
        env: table.env.into_iter().map(|variable| variable.0.0).collect(),
        home: table.home,
        max_memory: table.max_memory.map(|size| size.0.0),
        max_processes: table.max_processes,
        publish: table.publish.into_iter().map(|port| port.into_inner().0.0).collect(),
        forward,
    })
}
