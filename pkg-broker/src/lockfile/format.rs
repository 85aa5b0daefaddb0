//! Tells a lockfile's format by its content where that is clear, since people rename these files.

use std::path::Path;

use super::pins_file::VERSION_KEY;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Cargo,
    GoSum,
    Npm,
    Pins,
    Pnpm,
    Poetry,
    Pylock,
    Requirements,
    Uv,
    YarnBerry,
    YarnClassic,
}

const SUPPORTED: &str =
    "use the lockfile of cargo, uv, Poetry, npm, pnpm, yarn or go, a pylock.toml or a requirements file";

impl Format {
    pub(super) fn of(path: &Path, text: &str) -> Result<Self, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let lines = || text.lines().map(str::trim);
        let has_line = |start: &str| lines().any(|line| line.starts_with(start));
        // Not `==`, since a Python package can have any of these names.
        let has_key = |key: &str, mark: char| {
            let mut values =
                lines().filter_map(|line| line.trim_start_matches(['"', '\'']).strip_prefix(key));
            values.any(|rest| {
                rest.trim_start_matches(['"', '\'', ' ', '\t'])
                    .strip_prefix(mark)
                    .is_some_and(|value| !value.starts_with('='))
            })
        };
        let first = lines().find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
        let is_go_line = first.split_whitespace().nth(2).is_some_and(|hash| hash.starts_with("h1:"));
        Ok(match () {
            _ if first.starts_with('{') || name.ends_with(".json") => Self::Npm,
            _ if is_go_line || name.ends_with(".sum") => Self::GoSum,
            _ if has_key(VERSION_KEY, '=') || has_line("[[pin]]") => Self::Pins,
            _ if has_key("__metadata", ':') => Self::YarnBerry,
            _ if has_key("lockfileVersion", ':') || name.starts_with("pnpm-lock") => Self::Pnpm,
            _ if has_line("# yarn lockfile") || has_line("resolved \"") || name == "yarn.lock" => {
                Self::YarnClassic
            }
            _ if has_key("content_hash", '=') => {
                return Err("this is PDM's lockfile; run `pdm export -f pylock`".to_owned());
            }
            _ if has_line("[project]") || has_line("[build-system]") || has_line("[package]") => {
                return Err(format!("this is a manifest, not a lockfile; {SUPPORTED}"));
            }
            _ if has_key("content-hash", '=') || has_key("python-versions", '=') => Self::Poetry,
            _ if has_key("lock-version", '=') || has_line("[[packages]]") => Self::Pylock,
            _ if has_key("requires-python", '=') || has_line("source = {") || name == "uv.lock" => Self::Uv,
            _ if name == "poetry.lock" => Self::Poetry,
            _ if name == "cargo.lock" || has_line("[[package]]") => Self::Cargo,
            _ if name.ends_with(".toml") || name.ends_with(".yaml") || name == "go.mod" => {
                return Err(format!("this is not a lockfile; {SUPPORTED}"));
            }
            _ => Self::Requirements,
        })
    }
}
