//! Python's simple repository API, as HTML (PEP 503) and as JSON (PEP 691).

use std::collections::HashMap;
use std::fmt::Write;

use html_escape::{decode_html_entities, encode_double_quoted_attribute as escape};
use outgate_policy::{Host, Reason, Refusal, Registry};
use pep440_rs::Version;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use url::Url;

use super::{ListedFile, Release, Route};
use crate::Hash;
use crate::pins::Pin;
use crate::upstream::Document;

pub(crate) const JSON: &str = "application/vnd.pypi.simple.v1+json";
pub(super) const ACCEPT: &str = "application/vnd.pypi.simple.v1+json, text/html;q=0.1";

const SOURCE_SUFFIXES: [&str; 5] = [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"];
/// What is passed on of a file's entry. Separate metadata files are left out, since none is pinned.
const ATTRIBUTES: [&str; 4] = ["requires-python", "yanked", "size", "upload-time"];

pub(crate) fn normalise(name: &str) -> String {
    name.split(['-', '_', '.'])
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("-")
        .to_ascii_lowercase()
}

pub(crate) fn is_archive(file_name: &str) -> bool {
    file_name.ends_with(".whl") || SOURCE_SUFFIXES.iter().any(|suffix| file_name.ends_with(suffix))
}

/// `1.0` and `1.0.0` are one version.
pub(super) fn same_version(a: &str, b: &str) -> bool {
    matches!((a.parse::<Version>(), b.parse::<Version>()), (Ok(a), Ok(b)) if a == b)
}

fn name_and_version(file_name: &str) -> Option<(&str, &str)> {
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
        [.., "pypi", _, "json"] | [.., "pypi", _, _, "json"] => Route::Aside,
        [.., last] if last.strip_suffix(".metadata").is_some_and(is_archive) => Route::Aside,
        [.., last] => match name_and_version(last) {
            Some((name, version)) => Route::File {
                name: normalise(name),
                version: version.to_owned(),
                file_name: (*last).to_owned(),
            },
            None => Route::Listing { name: normalise(last) },
        },
    };
    (route, 1)
}

pub(super) fn files(listing: &Document) -> Option<Vec<(String, ListedFile)>> {
    #[derive(serde::Deserialize)]
    struct Project {
        files: Vec<Map<String, Value>>,
    }
    let entries = match serde_json::from_slice::<Project>(&listing.bytes) {
        Ok(project) => project.files,
        Err(_) => entries_in_html(&String::from_utf8_lossy(&listing.bytes))?,
    };
    let file = |mut entry: Map<String, Value>| {
        let mut url = listing.url.join(entry.get("url")?.as_str()?).ok()?;
        let in_fragment = url.fragment().and_then(|fragment| fragment.split_once('='));
        let in_entry =
            entry.get("hashes").and_then(|hashes| Some(("sha256", hashes.get("sha256")?.as_str()?)));
        let hash = in_entry.or(in_fragment).and_then(|(algorithm, digits)| Hash::from_hex(algorithm, digits));
        url.set_fragment(None);
        let in_url =
            || Some(percent_decode_str(url.path_segments()?.next_back()?).decode_utf8_lossy().into_owned());
        let name = entry.get("filename").and_then(Value::as_str).map(str::to_owned).or_else(in_url)?;
        entry.retain(|key, value| ATTRIBUTES.contains(&key.as_str()) && !value.is_null());
        Some((
            name_and_version(&name)?.1.to_owned(),
            ListedFile { name, url: Some(url), hash, metadata: entry.into() },
        ))
    };
    Some(entries.into_iter().filter_map(file).collect())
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

/// Where the registry keeps `file_name`, if it lists it and doesn't itself say that it differs.
pub(crate) fn locate(
    releases: &HashMap<String, Release>,
    pin: &Pin,
    file_name: &str,
) -> Result<Url, Refusal> {
    let release = releases.get(&pin.version).ok_or_else(|| super::unlisted(pin))?;
    if let Some(url) =
        release.candidates(pin).find(|file| file.name == file_name).and_then(|file| file.url.clone())
    {
        return Ok(url);
    }
    match release.files.iter().find(|file| file.name == file_name) {
        Some(file) if release.candidates(pin).next().is_none() => {
            Err(super::mismatch(pin, file.hash.as_ref()))
        }
        _ => Err(Refusal::new(
            Reason::PackageNotPinned,
            format!("{} is pinned, but not this file of it", pin.url()),
            "add the file's hash to the lockfile",
        )),
    }
}

pub(crate) fn for_this_platform(names: Vec<&str>) -> Vec<&str> {
    let fits = |name: &&str| {
        let platforms =
            name.strip_suffix(".whl").and_then(|stem| stem.rsplit('-').next()).unwrap_or_default();
        platforms == "any" || (platforms.contains("linux") && platforms.contains(std::env::consts::ARCH))
    };
    let (wheels, others): (Vec<_>, Vec<_>) = names.into_iter().partition(fits);
    if wheels.is_empty() {
        others.into_iter().filter(|name| !name.ends_with(".whl")).collect()
    } else {
        wheels
    }
}

/// Where a listing sends its client for files.
pub(crate) struct Links<'a> {
    pub(crate) base: &'a str,
    /// At the registry's own door, whose file addresses some clients copy into their lockfile.
    pub(crate) own_door: Option<&'a Registry>,
}

impl Links<'_> {
    fn to(&self, file: &ListedFile) -> String {
        let is_steered = |url: &&Url| {
            let host = url.domain().and_then(Host::parse);
            let registry =
                self.own_door.filter(|registry| host.is_some_and(|host| registry.answers_to(&host)));
            let is_served = registry
                .is_some_and(|registry| url.port().is_none_or(|port| port == registry.destination.port));
            is_served
                && url.scheme() == "https"
                && url.path().ends_with(&file.name)
                && url.query().is_none()
                && !url.authority().contains('@')
        };
        file.url
            .as_ref()
            .filter(is_steered)
            .map_or_else(|| format!("{}files/{}", self.base, file.name), Url::to_string)
    }
}

/// If no file can match, all are listed: pip shows a refusal's reason only for a download.
fn listed<'a>(releases: &[(&'a Pin, &'a Release)]) -> Vec<&'a ListedFile> {
    let of = |(pin, release): &(&'a Pin, &'a Release)| match release.candidates(pin).collect::<Vec<_>>() {
        none if none.is_empty() => release.files.iter().collect(),
        candidates => candidates,
    };
    releases.iter().flat_map(of).collect()
}

pub(crate) fn json_listing(links: &Links<'_>, releases: &[(&Pin, &Release)]) -> Value {
    let entry = |file: &&ListedFile| {
        let mut entry = file.metadata.as_object().cloned().unwrap_or_default();
        let hashes: Map<_, _> =
            file.hash.iter().map(|hash| (hash.algorithm.name().to_owned(), hash.hex().into())).collect();
        entry.extend([
            ("filename".to_owned(), file.name.as_str().into()),
            ("url".to_owned(), links.to(file).into()),
            ("hashes".to_owned(), hashes.into()),
        ]);
        entry
    };
    let files = listed(releases);
    // Version 1.1 promises a size for every file.
    let api_version =
        if files.iter().all(|file| file.metadata.get("size").is_some()) { "1.1" } else { "1.0" };
    json!({
        "meta": { "api-version": api_version },
        "name": releases.first().map(|(pin, _)| &pin.name),
        "versions": releases.iter().map(|(pin, _)| &pin.version).collect::<Vec<_>>(),
        "files": files.iter().map(entry).collect::<Vec<_>>(),
    })
}

pub(crate) fn html_listing(links: &Links<'_>, releases: &[(&Pin, &Release)]) -> String {
    let mut page = String::from("<!DOCTYPE html>\n<html><body>\n");
    for file in listed(releases) {
        let fragment = file
            .hash
            .as_ref()
            .map(|hash| format!("#{}={}", hash.algorithm.name(), hash.hex()))
            .unwrap_or_default();
        _ = write!(page, "<a href=\"{}{fragment}\"", escape(&links.to(file)));
        for key in ["requires-python", "yanked"] {
            if let Some(value) = file.metadata.get(key).filter(|value| **value != false) {
                _ = write!(page, " data-{key}=\"{}\"", escape(value.as_str().unwrap_or_default()));
            }
        }
        _ = writeln!(page, ">{}</a><br>", escape(&file.name));
    }
    page + "</body></html>\n"
}
