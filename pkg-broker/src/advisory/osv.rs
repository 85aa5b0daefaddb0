//! Reads OSV records into the little that a decision needs.

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_policy::{Ecosystem, decode_text};
use outgate_trace::{LogError, StagedFile, sha256_hex};
use serde::Deserialize;

use super::{Advisories, Affected, Span};
use crate::ecosystem::properties;
use crate::pins::name_key;

/// Part of the cache's fingerprint, so that a cache of another shape is simply made again.
const CACHE_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Record {
    id: String,
    aliases: Option<Vec<String>>,
    withdrawn: Option<String>,
    affected: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    package: Option<Package>,
    ranges: Option<Vec<Range>>,
    versions: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Package {
    ecosystem: String,
    name: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(rename = "type")]
    kind: String,
    /// Each sets one end.
    events: Vec<Span>,
}

pub(super) fn read_cached(path: &Path, cache: &Path) -> Result<Advisories, String> {
    let failed = |file: &Path, why: &dyn std::fmt::Display| {
        format!(
            "packages.advisories, {}: {why}; name an OSV export's zip, folder or JSON file",
            file.display()
        )
    };
    let mut files = Vec::new();
    let mut stamps = format!("{CACHE_VERSION}");
    find(path, &mut files, &mut stamps).map_err(|error| failed(path, &error))?;
    let name = sha256_hex(path.as_os_str().as_encoded_bytes());
    let fingerprint = sha256_hex(stamps.as_bytes());
    let kept = fs::read(cache.join(&name)).ok();
    if let Some(known) =
        kept.and_then(|kept| serde_json::from_slice(kept.strip_prefix(fingerprint.as_bytes())?).ok())
    {
        return Ok(known);
    }

    let mut advisories = Advisories::default();
    for file in &files {
        advisories.add_file(file).map_err(|error| failed(file, &error))?;
    }
    // That is more likely a failed or mistaken download than good news.
    if advisories.0.is_empty() {
        return Err(failed(path, &"it holds no advisory for cargo, Python, npm or go"));
    }
    // Without the cache, the next start is only slower.
    if let Ok(table) = serde_json::to_vec(&advisories) {
        StagedFile::put(cache, &name, &[fingerprint.as_bytes(), &table].concat())
            .or_log("the advisories' cache was not written");
    }
    Ok(advisories)
}

/// `stamps` changes whenever one of the files does.
fn find(path: &Path, files: &mut Vec<PathBuf>, stamps: &mut String) -> io::Result<()> {
    let found = fs::metadata(path)?;
    if found.is_file() {
        *stamps += &format!(" {} {} {} {}", found.ino(), found.len(), found.ctime(), found.ctime_nsec());
        files.push(path.to_owned());
        return Ok(());
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.')
            && (entry.file_type()?.is_dir() || name.ends_with(".json") || name.ends_with(".zip"))
        {
            find(&entry.path(), files, stamps)?;
        }
    }
    Ok(())
}

impl Advisories {
    fn add_file(&mut self, path: &Path) -> io::Result<()> {
        if path.extension().is_none_or(|extension| extension != "zip") {
            return self.add_json(&fs::read(path)?);
        }
        // macOS adds a hidden file beside each that it zips.
        let is_a_record =
            |name: &[u8]| name.ends_with(b".json") && !String::from_utf8_lossy(name).contains("/._");
        crate::archive::walk_zip(File::open(path)?, is_a_record, |name, contents| {
            let mut bytes = Vec::new();
            contents.read_to_end(&mut bytes)?;
            let named = |error| io::Error::other(format!("{}: {error}", String::from_utf8_lossy(name)));
            self.add_json(&bytes).map_err(named)
        })
    }

    /// One record, an array of them, or one a line.
    fn add_json(&mut self, bytes: &[u8]) -> io::Result<()> {
        let text = decode_text(bytes);
        let records: Vec<Record> = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(&text)?,
            false => serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>()?,
        };
        for record in records.into_iter().filter(|record| record.withdrawn.is_none()) {
            let ids: Vec<_> = [record.id].into_iter().chain(record.aliases.into_iter().flatten()).collect();
            for (key, affected) in
                record.affected.into_iter().flatten().filter_map(|entry| affected(&ids, entry))
            {
                self.0.entry(key).or_default().push(affected);
            }
        }
        Ok(())
    }
}

fn affected(ids: &[String], entry: Entry) -> Option<(String, Affected)> {
    let package = entry.package?;
    let stated = package.ecosystem.trim().to_ascii_lowercase();
    let stem = stated.split('.').next().unwrap_or_default();
    let is_stated = |known: &Ecosystem| {
        properties(*known)
            .osv_name
            .is_some_and(|name| name == stem || Ecosystem::named(&stated) == Some(*known))
    };
    let ecosystem = Ecosystem::with_registries().find(is_stated)?;
    let ranges = entry.ranges.into_iter().flatten().filter(|range| range.kind != "GIT");
    let spans: Vec<_> = ranges.flat_map(|range| spans(ecosystem, range.events)).collect();
    let mut versions = entry.versions.unwrap_or_default();
    versions.retain(|version| !spans.iter().any(|span| span.holds(ecosystem, version)));
    Some((name_key(ecosystem, package.name.trim()), Affected { ids: ids.to_vec(), spans, versions }))
}

/// Pairs each `introduced` with the nearest end above it. OSV doesn't promise the events in order.
fn spans(ecosystem: Ecosystem, events: Vec<Span>) -> Vec<Span> {
    fn end_of(event: &Span) -> Option<&str> {
        event.fixed.as_deref().or(event.last_affected.as_deref())
    }
    let span = |introduced: &String| {
        let start = Some(introduced).filter(|introduced| *introduced != "0");
        let closes = |event: &&Span| {
            end_of(event).is_some_and(|end| match start.map(|start| ecosystem.compare_versions(end, start)) {
                Some(Some(Ordering::Less)) => false,
                Some(Some(Ordering::Equal)) => event.fixed.is_none(),
                _ => true,
            })
        };
        let order = |a: &&Span, b: &&Span| {
            end_of(a).zip(end_of(b)).and_then(|(a, b)| ecosystem.compare_versions(a, b))
        };
        let end = events.iter().filter(closes).min_by(|a, b| order(a, b).unwrap_or(Ordering::Equal));
        Span {
            introduced: start.cloned(),
            fixed: end.and_then(|end| end.fixed.clone()),
            last_affected: end.and_then(|end| end.last_affected.clone()),
        }
    };
    events.iter().filter_map(|event| event.introduced.as_ref()).map(span).collect()
}
