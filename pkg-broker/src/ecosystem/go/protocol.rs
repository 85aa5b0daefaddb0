//! Go's module proxy protocol, and the lines of go.sum.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Hash;
use crate::hash::Algorithm;
use crate::naming::{FileId, is_version};
use crate::protocol::{ListedFile, Route};

/// A version's second file, beside its zip, whose name is empty.
pub(crate) const MOD_FILE: &str = "go.mod";

pub(super) fn route(segments: &[&str]) -> Route {
    let name = |segments: &[&str]| unescape(&segments.join("/"));
    match segments {
        ["sumdb", super::toolchains::DATABASE, path @ ..] => Route::Custom { path: path.join("/") },
        ["sumdb", ..] => Route::Aside,
        [module @ .., "@latest"] => Route::Details { name: name(module), version: None },
        [module @ .., "@v", "list"] => Route::Listing { name: name(module) },
        [module @ .., "@v", last] => match last.rsplit_once('.') {
            Some((version, "info")) => {
                Route::Details { name: name(module), version: Some(unescape(version)) }
            }
            Some((version, "mod")) => Route::file(&name(module), &unescape(version), MOD_FILE),
            Some((version, "zip")) => Route::file(&name(module), &unescape(version), ""),
            _ => Route::Unknown,
        },
        _ => Route::Unknown,
    }
}

/// A capital is written as `!` and its lower case, for file systems that ignore case.
pub(crate) fn escape(text: &str) -> String {
    let written = |c: char| c.is_ascii_uppercase().then_some('!').into_iter().chain([c.to_ascii_lowercase()]);
    text.chars().flat_map(written).collect()
}

fn unescape(text: &str) -> String {
    let mut after_mark = false;
    let read = |c: char| {
        let is_capital = std::mem::replace(&mut after_mark, c == '!');
        (c != '!').then(|| if is_capital { c.to_ascii_uppercase() } else { c })
    };
    text.chars().filter_map(read).collect()
}

pub(crate) fn file_path(id: &FileId) -> String {
    format!(
        "{}/@v/{}.{}",
        escape(&id.name),
        escape(&id.version),
        if id.file == MOD_FILE { "mod" } else { "zip" }
    )
}

/// `query` is a version, a branch or a commit. With none, the latest version is meant.
pub(crate) fn info_path(name: &str, query: Option<&str>) -> String {
    match query {
        Some(query) => format!("{}/@v/{}.info", escape(name), escape(query)),
        None => format!("{}/@latest", escape(name)),
    }
}

/// In a checksum database, whose answer holds the version's two lines of go.sum.
pub(crate) fn lookup_path(id: &FileId) -> String {
    format!("lookup/{}@{}", escape(&id.name), escape(&id.version))
}

pub(super) fn versions(list: &str) -> Vec<ListedFile> {
    let versions = list.lines().filter_map(|line| line.split_whitespace().next());
    versions.map(|version| ListedFile { version: version.to_owned(), ..ListedFile::default() }).collect()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<Timestamp>,
}

pub(crate) fn read_info(text: &str) -> Option<ListedFile> {
    let Info { version, time } = serde_json::from_str(text).ok()?;
    // Go writes the year 1 for a time that it doesn't know.
    let published = time.filter(|time| *time > Timestamp::UNIX_EPOCH);
    is_version(&version).then(|| ListedFile { version, published, ..ListedFile::default() })
}

pub(crate) fn info(listed: &ListedFile) -> String {
    serde_json::to_string(&Info { version: listed.version.clone(), time: listed.published })
        .unwrap_or_default()
}

/// The module, its version, and the hash of its zip or of its `go.mod`.
pub(crate) fn parse_sum_line(line: &str) -> Option<(&str, &str, Hash)> {
    let [name, version, hash] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (version, algorithm) = match version.strip_suffix("/go.mod") {
        Some(version) => (version, Algorithm::GoMod),
        None => (version, Algorithm::GoModule),
    };
    Some((name, version, Hash::from_base64(algorithm, hash.strip_prefix("h1:")?)?))
}

pub(crate) fn algorithm_of(file: &str) -> Algorithm {
    if file == MOD_FILE { Algorithm::GoMod } else { Algorithm::GoModule }
}
