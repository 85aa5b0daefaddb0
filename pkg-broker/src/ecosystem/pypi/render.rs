//! The listings that Python's clients are given.

use std::collections::BTreeSet;
use std::fmt::Write;

use html_escape::encode_double_quoted_attribute as escape;
use outgate_policy::{Host, Reason, Registry};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use url::Url;

use super::protocol::CORE_METADATA;
use crate::metadata::Metadata;
use crate::protocol::ListedFile;

const STAND_IN: &str = "0+outgate.";

/// Where a listing sends its client for files.
pub(crate) struct Links<'a> {
    pub(crate) base: &'a str,
    /// The registry, if the client came by its own host. Its file addresses go into some clients' lockfiles.
    pub(crate) own_host: Option<&'a Registry>,
}

impl Links<'_> {
    fn to(&self, file: &ListedFile) -> String {
        let is_steered = |url: &&Url| {
            let host = url.domain().and_then(Host::parse);
            let registry =
                self.own_host.filter(|registry| host.is_some_and(|host| registry.answers_to(&host)));
            let is_served = registry.is_some_and(|registry| {
                url.port().is_none_or(|port| port == registry.destination.port)
                    && (url.scheme() == "https" || url.origin() == registry.url.origin())
            });
            is_served
                && percent_decode_str(url.path()).decode_utf8_lossy().ends_with(&file.name)
                && url.query().is_none()
                && !url.authority().contains('@')
        };
        file.url
            .as_ref()
            .filter(is_steered)
            .map_or_else(|| format!("{}files/{}", self.base, file.name), Url::to_string)
    }
}

/// pip says nothing of a refused listing. It does print the versions that it found, and why a
/// download failed, so it is shown one file whose version is the reason and whose download is refused.
pub(crate) fn stand_in(name: &str, reason: Reason) -> ListedFile {
    let version = format!("{STAND_IN}{}", reason.code().replace('-', "."));
    let name = format!("{}-{version}-py3-none-any.whl", name.replace('-', "_"));
    ListedFile { version, name, ..ListedFile::default() }
}

/// A yanked file, which pip never takes. pip names it when it finds no version that fits.
pub(crate) fn mark_of_hidden(name: &str, reason: Reason) -> ListedFile {
    let version = format!("{STAND_IN}hides.other.versions.{}", reason.code().replace('-', "."));
    let name = format!("{}-{version}-py3-none-any.whl", name.replace('-', "_"));
    ListedFile { version, name, metadata: Metadata::of(&json!({ "yanked": true })), ..ListedFile::default() }
}

pub(crate) fn is_stand_in(version: &str) -> bool {
    version.starts_with(STAND_IN)
}

fn hashes(file: &ListedFile) -> Map<String, Value> {
    file.hash.iter().map(|hash| (hash.algorithm.name().to_owned(), hash.hex().into())).collect()
}

pub(crate) fn json_listing(links: &Links<'_>, name: &str, files: &[ListedFile]) -> Value {
    let entry = |file: &ListedFile| {
        let mut entry: Map<String, Value> = file.read_metadata();
        entry.extend([
            ("filename".to_owned(), file.name.as_str().into()),
            ("url".to_owned(), links.to(file).into()),
            ("hashes".to_owned(), hashes(file).into()),
        ]);
        entry
    };
    let entries: Vec<_> = files.iter().map(entry).collect();
    // Version 1.1 promises a size for every file.
    let api_version = if entries.iter().all(|entry| entry.contains_key("size")) { "1.1" } else { "1.0" };
    json!({
        "meta": { "api-version": api_version },
        "name": name,
        "versions": files.iter().map(|file| &file.version).collect::<BTreeSet<_>>(),
        "files": entries,
    })
}

pub(crate) fn html_listing(links: &Links<'_>, files: &[ListedFile]) -> String {
    let mut page = String::from("<!DOCTYPE html>\n<html><body>\n");
    for file in files {
        let fragment = file.hash.as_ref().map(|hash| format!("#{}={}", hash.algorithm.name(), hash.hex()));
        _ = write!(page, "<a href=\"{}{}\"", escape(&links.to(file)), fragment.unwrap_or_default());
        let attributes: Value = file.read_metadata();
        for key in ["requires-python", "yanked", "upload-time"] {
            if let Some(value) = attributes.get(key).filter(|value| **value != false) {
                _ = write!(page, " data-{key}=\"{}\"", escape(value.as_str().unwrap_or_default()));
            }
        }
        if let Some(stated) = attributes.get(CORE_METADATA) {
            let value =
                stated["sha256"].as_str().map_or("true".to_owned(), |digits| format!("sha256={digits}"));
            _ = write!(page, " data-{CORE_METADATA}=\"{}\"", escape(&value));
        }
        _ = writeln!(page, ">{}</a><br>", escape(&file.name));
    }
    page + "</body></html>\n"
}

/// One version in the older JSON API, as far as Poetry reads it. With no `requires_dist`, Poetry
/// takes the dependencies from the file itself.
pub(crate) fn details(links: &Links<'_>, name: &str, version: &str, files: &[ListedFile]) -> Value {
    let entry = |file: &ListedFile| {
        let attributes: Value = file.read_metadata();
        json!({
            "filename": file.name,
            "url": links.to(file),
            "digests": hashes(file),
            "packagetype": if file.name.ends_with(".whl") { "bdist_wheel" } else { "sdist" },
            "size": attributes["size"],
            "upload_time_iso_8601": attributes["upload-time"],
            "requires_python": attributes["requires-python"],
            "yanked": attributes.get("yanked").is_some_and(|yanked| *yanked != false),
        })
    };
    let urls: Vec<_> = files.iter().map(entry).collect();
    let info = json!({
        "name": name,
        "version": version,
        "summary": "",
        "requires_dist": null,
        "requires_python": urls.first().map(|first| &first["requires_python"]),
        "yanked": urls.iter().all(|entry| entry["yanked"] == true),
    });
    json!({ "info": info, "urls": urls })
}
