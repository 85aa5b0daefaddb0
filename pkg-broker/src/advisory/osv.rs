//! Reads OSV records into the little that a decision needs.

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_policy::{Ecosystem, decode_text};
use outgate_trace::{LogError, StagedFile, sha256_hex};
use serde::Deserialize;

use super::{Advisories, Affected, Span, Unusable, Why};
use crate::ecosystem::properties;
use crate::pins::name_key;

/// Part of the cache's fingerprint, so that a cache of another shape is simply made again.
const CACHE_VERSION: u32 = 3;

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
            "packages.advisories, {}: {why}; name an OSV export's zip or folder, or a file of JSON or YAML",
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
        advisories.add_file(file, file == path).map_err(|error| failed(file, &error))?;
    }
    // That is more likely a failed or mistaken download than good news.
    if advisories.by_name.is_empty() {
        return Err(failed(
            path,
            &"it holds no advisory for cargo, Python, npm, go, Maven, Debian or Ubuntu",
        ));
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
        // A link to a folder is not followed, since it may lead in a circle.
        let is_linked_folder = entry.file_type()?.is_symlink() && entry.path().is_dir();
        if !name.starts_with('.')
            && !is_linked_folder
            && (entry.path().is_dir() || entry.path().is_file() || syntax_of(&name).is_some())
        {
            find(&entry.path(), files, stamps)?;
        }
    }
    Ok(())
}

/// How a file of records is written.
#[derive(Clone, Copy)]
enum Syntax {
    /// One record, an array of them, or one a line.
    Json,
    Yaml,
}

fn syntax_of(file_name: &str) -> Option<Syntax> {
    match file_name.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
        "json" | "jsonl" | "ndjson" => Some(Syntax::Json),
        "yaml" | "yml" => Some(Syntax::Yaml),
        _ => None,
    }
}

impl Advisories {
    /// `is_named` says that the policy names this very file, which is then JSON whatever it is called.
    fn add_file(&mut self, path: &Path, is_named: bool) -> io::Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.to_ascii_lowercase().ends_with(".zip") {
            return self.add_zip(path);
        }
        match syntax_of(&name).or(is_named.then_some(Syntax::Json)) {
            Some(syntax) => self.add_records(&fs::read(path)?, syntax),
            None => {
                self.note_other_file(&name);
                Ok(())
            }
        }
    }

    fn add_zip(&mut self, path: &Path) -> io::Result<()> {
        crate::archive::walk_zip(
            File::open(path)?,
            |_| true,
            |path, contents| {
                let path = String::from_utf8_lossy(path);
                let name = path.rsplit('/').next().unwrap_or_default();
                // macOS adds a hidden file beside each that it zips.
                if name.is_empty() || path.split('/').any(|part| part.starts_with('.') && part != ".") {
                    return Ok(());
                }
                let Some(syntax) = syntax_of(name) else {
                    self.note_other_file(name);
                    return Ok(());
                };
                let mut bytes = Vec::new();
                contents.read_to_end(&mut bytes)?;
                self.add_records(&bytes, syntax).map_err(|error| io::Error::other(format!("{path}: {error}")))
            },
        )
    }

    /// Notes a file that is not read, unless it is one that every repository has.
    fn note_other_file(&mut self, name: &str) {
        let upper = name.to_ascii_uppercase();
        if !["README", "LICENSE", "CONTRIBUTING"].iter().any(|usual| upper.starts_with(usual)) {
            self.unusable.push(Unusable { name: name.to_owned(), why: Why::UnknownFormat, package: None });
        }
    }

    fn add_records(&mut self, bytes: &[u8], syntax: Syntax) -> io::Result<()> {
        let text = decode_text(bytes);
        let records: Vec<Record> = match syntax {
            Syntax::Json if text.trim_start().starts_with('[') => serde_json::from_str(&text)?,
            Syntax::Json => {
                serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>()?
            }
            Syntax::Yaml => {
                let options = serde_saphyr::options! { with_snippet: false };
                serde_saphyr::from_multiple_with_options(&text, options)
                    .map_err(|error| io::Error::other(error.to_string()))?
            }
        };
        for record in records.into_iter().filter(|record| record.withdrawn.is_none()) {
            self.add_record(record);
        }
        Ok(())
    }

    fn add_record(&mut self, Record { id, aliases, affected, .. }: Record) {
        let ids: Vec<_> = [id.clone()].into_iter().chain(aliases.into_iter().flatten()).collect();
        let unusable = |why, package| Unusable { name: id.clone(), why, package };
        let entries = affected.unwrap_or_default();
        if entries.iter().all(|entry| entry.package.is_none()) {
            self.unusable.push(unusable(Why::NoPackage, None));
        }
        for Entry { package, ranges, versions } in entries {
            let Some(package) = package else { continue };
            let stated = package.ecosystem.trim().to_ascii_lowercase();
            // A distribution's ecosystem is written as `Debian:12` or `Ubuntu:Pro:22.04:LTS`.
            let release = stated.split(':').find(|part| part.starts_with(|c: char| c.is_ascii_digit()));
            let release = release.map(str::to_owned);
            // No package of any other ecosystem is served, so its advisories lose nothing.
            let Some(ecosystem) = ecosystem_named(&stated) else { continue };
            let key = name_key(ecosystem, package.name.trim());
            let ranges = ranges.into_iter().flatten().filter(|range| range.kind != "GIT");
            let spans: Vec<_> = ranges.flat_map(|range| spans(ecosystem, range.events)).collect();
            let mut versions = versions.unwrap_or_default();
            if spans.is_empty() && versions.is_empty() {
                self.unusable.push(unusable(Why::NoVersions, Some(key.clone())));
            }
            versions.retain(|version| !spans.iter().any(|span| span.holds(ecosystem, version)));
            self.by_name.entry(key).or_default().push(Affected {
                ids: ids.clone(),
                spans,
                versions,
                release,
            });
        }
    }
}

/// The ecosystem that an advisory names, in lower case, if its advisories can be applied.
fn ecosystem_named(stated: &str) -> Option<Ecosystem> {
    let stem = stated.split(['.', ':']).next().unwrap_or_default().replace("ubuntu", "debian");
    let is_stated = |known: &Ecosystem| {
        properties(*known)
            .osv_name
            .is_some_and(|name| name == stem || Ecosystem::named(stated) == Some(*known))
    };
    Ecosystem::with_registries().find(is_stated)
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
