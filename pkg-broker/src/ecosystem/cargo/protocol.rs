//! cargo's sparse index.

use outgate_policy::{Refusal, Registry};
use serde_json::{Value, json};
use url::Url;

use crate::Hash;
use crate::naming::FileId;
use crate::protocol::{Fields, ListedFile, Route, set};
use crate::upstream::{self, Document};

pub(super) const CONFIG_FILE: &str = "config.json";

pub(super) fn route(segments: &[&str]) -> (Route, usize) {
    let file = |name: &str, version: &str| Route::file(name, version, "");
    let Some(last) = segments.last() else { return (Route::Unknown, 0) };
    let in_index = index_path(last);
    let in_index: Vec<_> = in_index.split('/').collect();
    match segments {
        [.., CONFIG_FILE] => (Route::Custom { path: CONFIG_FILE.to_owned() }, 1),
        _ if segments.ends_with(&in_index) => (Route::Listing { name: (*last).to_owned() }, in_index.len()),
        [.., name, version, "download"] => (file(name, version), 3),
        [.., name, _] => {
            match last.strip_suffix(".crate").and_then(|stem| stem.strip_prefix(name)?.strip_prefix('-')) {
                Some(version) => (file(name, version), 2),
                None => (Route::Unknown, 0),
            }
        }
        _ => (Route::Unknown, 0),
    }
}

/// The folders that a name is filed under.
fn prefix(name: &str) -> String {
    let letters = |skip, take| name.chars().skip(skip).take(take).collect::<String>();
    match name.chars().count() {
        count @ ..=2 => count.to_string(),
        3 => format!("3/{}", letters(0, 1)),
        _ => format!("{}/{}", letters(0, 2), letters(2, 2)),
    }
}

pub(super) fn index_path(name: &str) -> String {
    format!("{}/{name}", prefix(name)).to_ascii_lowercase()
}

pub(super) fn files(listing: &Document) -> Option<Vec<ListedFile>> {
    #[derive(serde::Deserialize)]
    struct Line {
        vers: String,
        cksum: String,
        pubtime: Option<String>,
    }
    let file = |text: &str| {
        let line: Line = serde_json::from_str(text).ok()?;
        Some(ListedFile {
            version: line.vers,
            hash: Hash::from_hex("sha256", &line.cksum),
            published: line.pubtime.and_then(|time| time.parse().ok()),
            metadata: serde_json::from_str(text).ok(),
            ..ListedFile::default()
        })
    };
    // Like cargo, pass over a line that can't be read.
    let files: Vec<_> = listing.text.lines().filter_map(file).collect();
    (!files.is_empty()).then_some(files)
}

pub(crate) fn download_template(config: &Document) -> Result<String, Refusal> {
    let value: Value = serde_json::from_str(&config.text).unwrap_or_default();
    let template = value
        .get("dl")
        .and_then(Value::as_str)
        .ok_or_else(|| upstream::failed(&config.url, "has no `dl`"))?;
    Ok(if template.contains('{') {
        template.to_owned()
    } else {
        format!("{}/{{crate}}/{{version}}/download", template.trim_end_matches('/'))
    })
}

pub(crate) fn download_url(
    registry: &Registry,
    template: &str,
    id: &FileId,
    hashes: &[Hash],
) -> Result<Url, Refusal> {
    let url = template
        .replace("{crate}", &id.name)
        .replace("{version}", &id.version)
        .replace("{prefix}", &prefix(&id.name))
        .replace("{lowerprefix}", &prefix(&id.name).to_ascii_lowercase())
        .replace("{sha256-checksum}", &hashes.first().map(Hash::hex).unwrap_or_default());
    crate::protocol::join(&registry.url, &url)
}

/// With no `api`, cargo knows that it can't publish or search here.
pub(crate) fn config(base: &str) -> Value {
    json!({ "dl": format!("{base}crates") })
}

/// The registry's own lines, since cargo rewrites a lockfile to fit wrong `deps` or `features`.
pub(crate) fn listing(files: &[ListedFile]) -> String {
    let line = |file: &ListedFile| {
        let mut entry: Fields = file.read_metadata();
        set(&mut entry, "cksum", &file.hash.as_ref()?.hex());
        serde_json::to_string(&entry).ok().map(|line| line + "\n")
    };
    files.iter().filter_map(line).collect()
}
