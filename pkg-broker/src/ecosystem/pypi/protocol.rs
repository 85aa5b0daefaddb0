//! Python's simple repository API, as HTML (PEP 503) and as JSON (PEP 691).

use html_escape::decode_html_entities;
use outgate_policy::Ecosystem;
use pep440_rs::Version;
use pep508_rs::{Requirement, VersionOrUrl};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use crate::Hash;
use crate::hash::Algorithm;
use crate::metadata::Metadata;
use crate::protocol::{ListedFile, Route};
use crate::upstream::Document;

pub(crate) const JSON: &str = "application/vnd.pypi.simple.v1+json";
pub(super) const ACCEPT: &str = "application/vnd.pypi.simple.v1+json, text/html;q=0.1";

pub(crate) const ACCEPT_PROVENANCE: &str = "application/vnd.pypi.integrity.v1+json, application/json;q=0.1";

const SOURCE_SUFFIXES: [&str; 5] = [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"];
/// The key by which a file's entry says that its metadata can be had by itself (PEP 658).
pub(super) const CORE_METADATA: &str = "core-metadata";
/// What is passed on of a file's entry.
const ATTRIBUTES: [&str; 5] = [CORE_METADATA, "requires-python", "yanked", "size", "upload-time"];

pub(crate) fn normalise(name: &str) -> String {
    Ecosystem::Pypi.canonical_name(name)
}

pub(crate) fn is_archive(file_name: &str) -> bool {
    file_name.ends_with(".whl") || SOURCE_SUFFIXES.iter().any(|suffix| file_name.ends_with(suffix))
}

/// The library panics on a name that ends in a separator, recurses on each bracket, and adds one to
/// any number, so such lines stop here.
pub(crate) fn requirement(line: &str) -> Option<Requirement> {
    const LONGEST: usize = 4096;
    const MOST_BRACKETS: usize = 64;
    const MOST_DIGITS: usize = 18;
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let names = line.split(['<', '>', '=', '!', '~', '@', ';', '(']).next().unwrap_or_default();
    let is_safe = line.len() <= LONGEST
        && line.matches('(').count() <= MOST_BRACKETS
        && names.split(|c| !is_in_name(c)).all(|name| !name.ends_with(['-', '_', '.']))
        && line
            .split('@')
            .next()
            .unwrap_or_default()
            .split(|c: char| !c.is_ascii_digit())
            .all(|digits| digits.len() <= MOST_DIGITS);
    is_safe.then(|| line.parse().ok()).flatten()
}

/// Whether `version` satisfies a line of a requirements file.
pub(crate) fn admits(line: &str, version: &str) -> bool {
    let (Some(requirement), Ok(version)) = (requirement(line), version.parse()) else { return false };
    match requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(wanted)) => wanted.contains(&version),
        other => other.is_none(),
    }
}

pub(crate) fn name_and_version(file_name: &str) -> Option<(&str, &str)> {
    if !file_name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+!".contains(&byte)) {
        return None;
    }
    if let Some(stem) = file_name.strip_suffix(".whl") {
        let mut parts = stem.split('-');
        return parts.next().zip(parts.next());
    }
    // Old source archives have hyphens in both the name and the version.
    let stem = SOURCE_SUFFIXES.iter().find_map(|suffix| file_name.strip_suffix(suffix))?;
    let mut splits = stem.match_indices('-').map(|(at, _)| (&stem[..at], &stem[at + 1..]));
    splits.find(|(_, version)| version.parse::<Version>().is_ok()).or_else(|| stem.rsplit_once('-'))
}

pub(super) fn route(segments: &[&str]) -> (Route, usize) {
    let route = match segments {
        [] | ["simple"] => Route::Unknown,
        [.., "pypi", name, "json"] => return (Route::Details { name: normalise(name), version: None }, 3),
        [.., "pypi", name, version, "json"] => {
            return (Route::Details { name: normalise(name), version: Some((*version).to_owned()) }, 4);
        }
        [.., last] if last.ends_with(".whl.metadata") => {
            Route::Custom { path: last.trim_end_matches(".metadata").to_owned() }
        }
        [.., last] if last.strip_suffix(".metadata").is_some_and(is_archive) => Route::Aside,
        [.., last] => match name_and_version(last) {
            Some((name, version)) => Route::file(&normalise(name), version, last),
            None => Route::Listing { name: normalise(last) },
        },
    };
    (route, 1)
}

pub(super) fn files(listing: &Document) -> Option<Vec<ListedFile>> {
    #[derive(serde::Deserialize)]
    struct Project {
        files: Vec<Map<String, Value>>,
    }
    let entries = match serde_json::from_str::<Project>(&listing.text) {
        Ok(project) => project.files,
        Err(_) => entries_in_html(&listing.text)?,
    };
    let file = |mut entry: Map<String, Value>| {
        let mut url = listing.url.join(entry.get("url")?.as_str()?).ok()?;
        let in_fragment = url.fragment().and_then(|fragment| fragment.split_once('='));
        let in_entry = entry.get("hashes").and_then(Value::as_object).into_iter().flatten();
        let in_entry =
            in_entry.filter_map(|(algorithm, digits)| Some((algorithm.as_str(), digits.as_str()?)));
        let hashes =
            in_entry.chain(in_fragment).filter_map(|(algorithm, digits)| Hash::from_hex(algorithm, digits));
        // Lockfiles hold SHA-256, so that is the claim that can be compared with them.
        let hash = hashes
            .filter(Hash::is_of_the_bytes)
            .max_by_key(|hash| (hash.algorithm == Algorithm::Sha256, hash.algorithm));
        url.set_fragment(None);
        let in_url =
            || Some(percent_decode_str(url.path_segments()?.next_back()?).decode_utf8_lossy().into_owned());
        let name = entry.get("filename").and_then(Value::as_str).map(str::to_owned).or_else(in_url)?;
        let text = |key: &str| entry.get(key).and_then(Value::as_str);
        let published = text("upload-time").and_then(|time| time.parse().ok());
        let provenance = text("provenance").and_then(|address| listing.url.join(address).ok());
        let separate = [CORE_METADATA, "dist-info-metadata"].into_iter().find_map(|key| entry.remove(key));
        let separate = separate.filter(|_| name.ends_with(".whl")).and_then(metadata_hashes);
        entry.extend(separate.map(|hashes| (CORE_METADATA.to_owned(), hashes)));
        entry.retain(|key, value| ATTRIBUTES.contains(&key.as_str()) && !value.is_null());
        Some(ListedFile {
            version: name_and_version(&name)?.1.to_owned(),
            metadata: Metadata::of(&entry),
            url: Some(url),
            name,
            hash,
            published,
            provenance,
        })
    };
    Some(entries.into_iter().filter_map(file).collect())
}

/// The value of [`CORE_METADATA`] in its JSON form: its SHA-256, or else `true`. `None` if there is no such file.
fn metadata_hashes(stated: Value) -> Option<Value> {
    let digits = stated["sha256"].as_str().or_else(|| stated.as_str()?.strip_prefix("sha256="));
    match digits.and_then(|digits| Hash::from_hex("sha256", digits)) {
        Some(hash) => Some(serde_json::json!({ "sha256": hash.hex() })),
        None => (stated != false && stated != "false" && !stated.is_null()).then_some(true.into()),
    }
}

/// Each link as the JSON form would have it.
fn entries_in_html(page: &str) -> Option<Vec<Map<String, Value>>> {
    let document = tl::parse(page, tl::ParserOptions::default()).ok()?;
    let links = document
        .nodes()
        .iter()
        .filter_map(tl::Node::as_tag)
        .filter(|tag| tag.name().as_bytes().eq_ignore_ascii_case(b"a"));
    let entry = |link: &tl::HTMLTag<'_>| {
        let attributes = link.attributes().iter().filter_map(|(name, value)| {
            let value = decode_html_entities(value.as_deref().unwrap_or_default()).into_owned();
            match name.to_ascii_lowercase().as_str() {
                "href" => Some(("url".to_owned(), value.into())),
                "data-yanked" if value.is_empty() => Some(("yanked".to_owned(), true.into())),
                "data-size" => None,
                other => Some((other.strip_prefix("data-")?.to_owned(), value.into())),
            }
        });
        attributes.collect()
    };
    Some(links.map(entry).collect())
}

/// PEP 740's usual place, beside the simple API, for a listing that names none.
pub(crate) fn provenance_path(id: &crate::naming::FileId) -> String {
    format!("../integrity/{}/{}/{}/provenance", id.name, id.version, id.file)
}
