//! yarn.lock: yarn 1's own syntax, and the YAML of yarn 2 and later ("berry").

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;

use super::package_lock::{hashes_in, located};
use crate::Hash;
use crate::hash::Algorithm;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::Text;
use crate::lockfile::{Fault, Package, Status};

/// One block of a yarn 1 file.
struct Block<'a> {
    line: usize,
    /// One of its patterns. They all lead to the same package.
    pattern: &'a str,
    fields: BTreeMap<&'a str, &'a str>,
    /// That of its fields. Lines further in list its dependencies.
    indent: Option<usize>,
}

pub(super) fn parse_classic(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "yarn install" };
    let mut blocks: Vec<Block<'_>> = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let content = line.trim();
        let indent = line.len() - line.trim_start().len();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        let header = content.strip_suffix(':').filter(|patterns| patterns.contains('@') || indent == 0);
        match (header, blocks.last_mut()) {
            (Some(patterns), _) => {
                blocks.push(Block {
                    line: index + 1,
                    pattern: telling_pattern(patterns),
                    fields: BTreeMap::new(),
                    indent: None,
                });
            }
            (None, Some(block)) if indent > 0 => {
                let (key, value) = content.split_once(char::is_whitespace).unwrap_or((content, ""));
                if indent <= *block.indent.get_or_insert(indent)
                    && block.fields.insert(unquoted(key.trim_end_matches(':')), unquoted(value)).is_some()
                {
                    return Err(advice.fault(Some(index + 1), &format!("this package has a second {key:?}")));
                }
            }
            _ => {
                return Err(advice
                    .fault(Some(index + 1), "this is neither a package's heading nor one of its fields"));
            }
        }
    }
    let row = |block: &Block<'_>| {
        classic(block).and_then(Package::checked).map_err(|what| advice.fault(Some(block.line), &what))
    };
    blocks.iter().map(row).collect()
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches('"')
}

/// An alias has the real name, where `resolutions` has put it in another's place.
fn telling_pattern(patterns: &str) -> &str {
    let mut all = patterns.split(',').map(unquoted);
    all.clone().find(|pattern| pattern.contains("@npm:")).or(all.next()).unwrap_or_default()
}

/// `@scope/name` and what follows its `@`.
fn split_descriptor(descriptor: &str) -> (&str, &str) {
    let at = descriptor.match_indices('@').map(|(at, _)| at).find(|at| *at > 0);
    at.map_or((descriptor, ""), |at| (&descriptor[..at], &descriptor[at + 1..]))
}

fn classic(Block { pattern, fields, .. }: &Block<'_>) -> Result<Package, String> {
    let (name, range) = split_descriptor(pattern);
    let name = range.strip_prefix("npm:").map_or(name, |aliased| split_descriptor(aliased).0);
    let version = *fields.get("version").ok_or("this package has no version")?;
    let mut hashes = hashes_in(fields.get("integrity").copied(), name)?;
    let in_project = || {
        Some(range).filter(|range| ["file:", "link:", ".", "/"].iter().any(|start| range.starts_with(start)))
    };
    let mut address = fields.get("resolved").copied().or_else(in_project);
    // After a git address, the same 40 digits are a commit.
    if let Some((tarball, digits)) = address
        .and_then(|url| url.split_once('#'))
        .filter(|(url, _)| url.ends_with(".tgz") || url.contains("/download/"))
    {
        let hash = Hash::from_hex("sha1", digits).or_else(|| Hash::from_integrity(digits));
        hashes.push(hash.ok_or("what follows the # of this package's address is not a whole hash")?);
        address = Some(tarball);
    }
    Ok(located(name, Some(version), address, hashes))
}

#[derive(Deserialize)]
struct Entry {
    version: Option<String>,
    resolution: Option<String>,
    checksum: Option<String>,
}

pub(super) fn parse_berry(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "yarn install" };
    let documents = text.yaml::<BTreeMap<String, Entry>>()?;
    let row = |(key, entry): (&String, &Entry)| {
        berry(entry).and_then(Package::checked).map_err(|what| text.fault(text.line_of(key), &what))
    };
    documents.iter().flatten().filter(|(key, _)| *key != "__metadata").map(row).collect()
}

fn berry(entry: &Entry) -> Result<Package, String> {
    let (name, reference) =
        split_descriptor(entry.resolution.as_deref().ok_or("this package has no resolution")?.trim());
    let checksum = entry.checksum.as_deref().map(|checksum| {
        // The cache's key comes before the slash.
        Hash::from_hex(Algorithm::YarnZip.name(), checksum.rsplit('/').next().unwrap_or_default())
            .ok_or("this package's checksum is not 128 hex digits")
    });
    let hashes = Vec::from_iter(checksum.transpose()?);
    let from = |version, source| Package::in_registry(Ecosystem::Npm, name, version, source, hashes);
    let (status, note) = match reference.split_once(':').unwrap_or_default() {
        ("npm", version) => return Ok(from(version.split("::").next(), None)),
        ("workspace" | "link" | "portal" | "file" | "exec", _) => (Status::Local, IN_PROJECT),
        ("patch", _) => (Status::Local, "yarn makes it by patching another entry"),
        ("http" | "https", address) if !address.contains("#commit=") => (Status::Unpinned, FROM_URL),
        _ => (Status::Unpinned, FROM_GIT),
    };
    Ok(from(entry.version.as_deref(), Some(reference)).elsewhere(status, note))
}
