//! cargo's sparse index.

use outgate_policy::{Refusal, Registry};
use serde_json::{Value, json};
use url::Url;

use super::{ListedFile, Release, Route};
use crate::Hash;
use crate::pins::Pin;
use crate::upstream::{self, Document};

pub(super) fn route(segments: &[&str]) -> (Route, usize) {
    let file = |name: &str, version: &str| Route::File {
        name: name.to_owned(),
        version: version.to_owned(),
        file_name: String::new(),
    };
    let Some(last) = segments.last() else { return (Route::Unknown, 0) };
    let in_index = index_path(last);
    let in_index: Vec<_> = in_index.split('/').collect();
    match segments {
        [.., "config.json"] => (Route::CargoConfig, 1),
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

pub(super) fn files(listing: &Document) -> Option<Vec<(String, ListedFile)>> {
    let file = |line: &[u8]| {
        let metadata: Value = serde_json::from_slice(line).ok()?;
        let (version, hash) = (
            metadata.get("vers")?.as_str()?.to_owned(),
            Hash::from_hex("sha256", metadata.get("cksum")?.as_str()?),
        );
        Some((version, ListedFile { name: String::new(), url: None, hash, metadata }))
    };
    // Like cargo, pass over a line that can't be read.
    let files: Vec<_> = listing.bytes.split(|byte| *byte == b'\n').filter_map(file).collect();
    (!files.is_empty()).then_some(files)
}

pub(crate) fn download_template(config: &Document) -> Result<String, Refusal> {
    let value: Value = serde_json::from_slice(&config.bytes).unwrap_or_default();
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

pub(crate) fn download_url(registry: &Registry, template: &str, pin: &Pin) -> Result<Url, Refusal> {
    let url = template
        .replace("{crate}", &pin.name)
        .replace("{version}", &pin.version)
        .replace("{prefix}", &prefix(&pin.name))
        .replace("{lowerprefix}", &prefix(&pin.name).to_ascii_lowercase())
        .replace("{sha256-checksum}", &pin.hashes.first().map(Hash::hex).unwrap_or_default());
    super::join(&registry.url, &url)
}

/// With no `api`, cargo knows that it can't publish or search here.
pub(crate) fn config(base: &str) -> Value {
    json!({ "dl": format!("{base}crates") })
}

/// The registry's own lines, since cargo rewrites a lockfile to fit wrong `deps` or `features`.
/// The checksum is the pin's, so that a changed file is refused here, with its reason on record.
pub(crate) fn listing(releases: &[(&Pin, &Release)]) -> String {
    let line = |(pin, release): &(&Pin, &Release)| {
        let mut entry = release.files.first()?.metadata.as_object()?.clone();
        entry.insert("cksum".to_owned(), pin.hashes.first()?.hex().into());
        Some(format!("{}\n", Value::Object(entry)))
    };
    releases.iter().filter_map(line).collect()
}
