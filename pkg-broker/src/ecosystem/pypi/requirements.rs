//! pip's requirements files, with their includes.

use std::path::{Path, PathBuf};

use outgate_policy::Ecosystem;

use super::protocol::is_archive;
use crate::Hash;
use crate::ecosystem::pypi::normalise;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT, without_secrets};
use crate::lockfile::{Listing, LockfileError, Package, Status, at};
use crate::naming::{is_name, is_version};

/// Each says how to install, and none changes which bytes are meant.
const OTHER_OPTIONS: &str = "--no-index --require-hashes --pre --prefer-binary --no-binary --only-binary --trusted-host \
    -f --find-links --use-feature --config-settings -C --global-option --all-releases --only-final";

enum Line {
    Requirement(Box<Package>),
    /// Hashes that a blank line or a comment has parted from their requirement.
    Hashes(Vec<Hash>),
    Include {
        path: String,
        is_constraints: bool,
    },
    Index(String),
    ExtraIndex(String),
    Nothing,
}

pub(crate) fn read(
    listing: &mut Listing,
    path: &Path,
    text: &str,
    project: &Path,
) -> Result<(), LockfileError> {
    let mut packages = Vec::new();
    let mut index = None;
    let mut has_extra_index = false;
    let mut pending = vec![(path.to_owned(), text.to_owned(), false)];
    let mut first_error = None;
    while let Some((path, text, is_constraints)) = pending.pop() {
        let mut here: Vec<Package> = Vec::new();
        let mut take = |number: usize, line: &str| {
            let located = |message: String| at(&path, (Some(number), message));
            match parse_line(line).map_err(located)? {
                Line::Requirement(package) => here.push(*package),
                Line::Hashes(hashes) => match here.last_mut() {
                    Some(package) => package.hashes.extend(hashes),
                    None => return Err(located("this hash has no requirement before it".to_owned())),
                },
                Line::Include { path: included, is_constraints: by_constraint } => {
                    let included = locate(listing, &path, &included, project).map_err(located)?;
                    let text = listing.load(&included, is_constraints || by_constraint)?;
                    pending.extend(text.map(|text| (included, text, is_constraints || by_constraint)));
                }
                Line::Index(url) => {
                    listing.indexes.push(without_secrets(&url));
                    index = Some(without_secrets(&url));
                }
                Line::ExtraIndex(url) => {
                    listing.indexes.push(without_secrets(&url));
                    has_extra_index = true;
                }
                Line::Nothing => {}
            }
            Ok(())
        };
        // It goes on past a bad line, so that the gate learns of every include.
        for (number, line) in logical_lines(&text) {
            first_error = first_error.or(take(number, &line).err());
        }
        // A constraint asks for nothing to be installed, so it counts only for its hashes.
        if is_constraints {
            for package in here.iter_mut() {
                listing.constraints.append(&mut package.requirements);
            }
            here.retain(|package| !package.hashes.is_empty());
        }
        packages.append(&mut here);
    }
    // With several indexes, pip may take a package from any of them.
    for package in packages.iter_mut().filter(|package| package.from_registry && !has_extra_index) {
        package.source.clone_from(&index);
    }
    listing.packages.extend(packages);
    first_error.map_or(Ok(()), Err)
}

fn locate(
    listing: &mut Listing,
    including: &Path,
    included: &str,
    project: &Path,
) -> Result<PathBuf, String> {
    if included.contains("://") {
        return Err("an include from a URL is never fetched; save that file in the project".to_owned());
    }
    let path = including.parent().unwrap_or(Path::new("")).join(included.replace('\\', "/"));
    listing.includes.extend(std::path::absolute(&path));
    match path.canonicalize() {
        Ok(real) if real.starts_with(project) => Ok(path),
        Ok(_) => Err(format!(
            "the include {included:?} is outside the project ({}); move it inside",
            project.display()
        )),
        Err(error) => {
            Err(format!("the include {included:?} can't be read: {error}; it is relative to this file"))
        }
    }
}

/// Continuations joined and comments removed, each with the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::<(usize, String)>::new();
    let mut continues = false;
    for (index, line) in text.lines().enumerate() {
        let line = split_at_word(line, '#').0.trim_end();
        let content = line.strip_suffix('\\').unwrap_or(line);
        match lines.last_mut() {
            Some((_, joined)) if continues => joined.push_str(content),
            _ => lines.push((index + 1, content.to_owned())),
        }
        continues = line.ends_with('\\');
    }
    lines
}

/// Splits before the first word that starts with `mark`. Inside a word, it is an ordinary character.
fn split_at_word(line: &str, mark: char) -> (&str, &str) {
    let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    line.split_at(line.match_indices(mark).map(|(at, _)| at).find(starts_word).unwrap_or(line.len()))
}

fn parse_line(line: &str) -> Result<Line, String> {
    let (requirement, options) = split_at_word(line.trim(), '-');

    let mut words = words(options).into_iter().peekable();
    let mut hashes = Vec::new();
    let mut meaning = Line::Nothing;
    while let Some(word) = words.next() {
        let (option, attached) = match word.strip_prefix("--") {
            Some(_) => word.split_once('=').map_or((&*word, None), |(option, value)| (option, Some(value))),
            None => word.split_at_checked(2).map_or((&*word, None), |(option, value)| {
                (option, Some(value).filter(|value| !value.is_empty()))
            }),
        };
        let value = attached.map(str::to_owned).or_else(|| words.next_if(|next| !next.starts_with('-')));
        let value = || value.ok_or(format!("{option} needs a value"));
        match option {
            "--hash" => hashes.push(value()?.parse()?),
            "-r" | "--requirement" => meaning = Line::Include { path: value()?, is_constraints: false },
            "-c" | "--constraint" => meaning = Line::Include { path: value()?, is_constraints: true },
            "-e" | "--editable" => {
                meaning = Line::Requirement(by_address(None, &value()?, Vec::new()).into())
            }
            "-i" | "--index-url" => meaning = Line::Index(value()?),
            "--extra-index-url" => meaning = Line::ExtraIndex(value()?),
            _ if OTHER_OPTIONS.split_whitespace().any(|known| known == option) => {}
            _ => {
                return Err(format!(
                    "{option:?} is not an option of a requirements file; check for a missing line break"
                ));
            }
        }
    }
    match (requirement.trim(), meaning) {
        ("", Line::Nothing) if !hashes.is_empty() => Ok(Line::Hashes(hashes)),
        ("", meaning) => Ok(meaning),
        (requirement, Line::Nothing) => {
            parse_requirement(requirement, hashes).map(Box::new).map(Line::Requirement)
        }
        _ => Err("this option needs a line of its own".to_owned()),
    }
}

/// Split at spaces outside quotes. A backslash is left alone, since it is a Windows path's separator.
fn words(text: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut quote = None;
    for c in text.chars() {
        match c {
            _ if quote == Some(c) => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote.is_none() && c.is_whitespace() => words.push(String::new()),
            _ => words.last_mut().into_iter().for_each(|word| word.push(c)),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

fn parse_requirement(line: &str, hashes: Vec<Hash>) -> Result<Package, String> {
    // A marker only decides where the package is installed, so its pin holds either way.
    let text = line.split(';').next().unwrap_or_default().trim();
    let (name, rest) = text.split_at(
        text.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).unwrap_or(text.len()),
    );
    let rest = rest.trim_start();
    let rest = rest
        .strip_prefix('[')
        .and_then(|extras| extras.split_once(']'))
        .map_or(rest, |(_, rest)| rest.trim_start());
    if let Some(address) = rest.strip_prefix('@').filter(|_| is_name(Ecosystem::Pypi, name)) {
        return Ok(by_address(Some(name), address.trim(), hashes));
    }
    if text.starts_with('.') || text.contains(['/', '\\']) || (rest.is_empty() && is_archive(name)) {
        return Ok(by_address(None, text, hashes));
    }

    let invalid = || "this is not a requirement; write it as name==version --hash=sha256:…".to_owned();
    let mut exact = None;
    for clause in rest.trim_matches(['(', ')']).split(',').map(str::trim).filter(|clause| !clause.is_empty())
    {
        let version = clause.trim_start_matches(['=', '<', '>', '!', '~']);
        let operator = &clause[..clause.len() - version.len()];
        let version = version.trim();
        if !["==", "===", "<", "<=", ">", ">=", "!=", "~="].contains(&operator)
            || !is_version(version.trim_end_matches(".*"))
        {
            return Err(invalid());
        }
        exact =
            exact.or(Some(version).filter(|version| operator.starts_with("==") && !version.ends_with('*')));
    }
    is_name(Ecosystem::Pypi, name)
        .then(|| Package {
            requirements: vec![line.to_owned()],
            ..Package::in_registry(Ecosystem::Pypi, &normalise(name), exact, None, hashes)
        })
        .ok_or_else(invalid)
}

fn by_address(name: Option<&str>, address: &str, hashes: Vec<Hash>) -> Package {
    let egg = address.split_once("#egg=").and_then(|(_, rest)| rest.split(['&', '[']).next());
    let name = name.or(egg).map_or_else(|| without_secrets(address), normalise);
    let in_fragment = address
        .split_once("#sha256=")
        .and_then(|(_, rest)| Hash::from_hex("sha256", rest.split('&').next()?));
    let hashes = hashes.into_iter().chain(in_fragment).collect();
    let package = Package::in_registry(Ecosystem::Pypi, &name, None, Some(address), hashes);
    match address.split_once("://").map(|(scheme, _)| scheme) {
        None | Some("file") => package.elsewhere(Status::Local, IN_PROJECT),
        Some("http" | "https") => package.elsewhere(Status::Unpinned, FROM_URL),
        Some(_) => package.elsewhere(Status::Unpinned, FROM_GIT),
    }
}
