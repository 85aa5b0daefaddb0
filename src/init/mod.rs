//! `init`: a commented policy for the project in this folder. It touches no network.

mod registries;

use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use outgate_control::BadInput;
use outgate_launcher::lockfile_review::names::LOCKFILES;
use outgate_launcher::settings::{PINS_FILE, Settings, read_lockfiles};
use outgate_pkg_broker::{Listing, Status, unsupported_lockfile};
use outgate_policy::Policy;
use outgate_trace::{LogError, ignore_missing};
use serde_json::json;

use crate::CommandResult;
use crate::cli::Init;
use crate::output::{self, count};

const HEAD: &str = r#"# Outgate's policy. Whatever it doesn't allow is refused.
# Check it with `outgate policy check`, and try a URL with `outgate policy explain URL`.
version = 1

[fetch]
deny = []                   # beats every allow rule
max_bytes_out = "256MiB"    # all that a sandbox may send through the fetch broker in its life

# One table for each host that the sandbox may reach. "*.docs.test" means every name below docs.test.
# [[fetch.allow]]
# host = "docs.test"
# ports = [443]             # default: 80 and 443
# methods = ["GET"]         # default: any

# A key that the broker adds, and that the sandbox never holds.
# [credentials.git]
# from_env = "GIT_TOKEN"
# username = "agent"
#
# [[fetch.allow]]
# host = "code.test"
# git = { repositories = ["team/app"], push = ["agent/*"] }
# credential = "git"

# Without this table, uploads are refused.
# [upload]
# max_file = "100MiB"
# max_total = "1GiB"
# max_files = 1000
# types = ["text", "image"]  # anything else is a finding when it is scanned

# Only files whose hash is in one of these lockfiles are served.
[packages]
# unpinned = "record"       # also serve what they lack, and pin it at its first use
# published_before = 2026-03-01
"#;

pub(crate) fn run(settings: &Settings, options: &Init) -> Result<CommandResult> {
    let path = &settings.policy;
    let shown = settings.policy.display();
    if fs::symlink_metadata(path).is_ok() && !options.force {
        bail!(BadInput(format!("{shown} already exists; edit it, or replace it with --force")));
    }
    let (lockfiles, listing) = usable_lockfiles()?;
    let found = registries::find(&listing.packages);

    // Paths in a policy are relative to its own folder.
    let here = std::env::current_dir()?;
    let is_here = std::path::absolute(path)?
        .parent()
        .is_some_and(|folder| folder.canonicalize().is_ok_and(|folder| folder == here));
    let lockfiles: Vec<_> =
        lockfiles.iter().map(|name| if is_here { name.clone() } else { here.join(name) }).collect();
    let mut text = format!("{HEAD}lockfiles = {}\n", toml::Value::try_from(&lockfiles)?);
    for registry in &found {
        write!(text, "\n{registry}")?;
    }
    Policy::parse(&text).map_err(|error| {
        anyhow!("the policy that was drawn up is not valid\n{}", error.render(&text, "draft"))
    })?;
    // A link in the policy's place is replaced, and not written through.
    ignore_missing(fs::remove_file(path)).or_log("an unfinished policy was not removed");
    fs::write(path, &text).map_err(|error| BadInput(format!("{shown} can't be written: {error}")))?;

    if settings.json {
        output::json(&json!({
            "policy": path,
            "lockfiles": lockfiles,
            "pinned": listing.count(Status::Pinned),
            "unpinned": listing.count(Status::Unpinned),
            "registries": found,
        }))?;
        return Ok(CommandResult::Yes);
    }
    output::note(format_args!(
        "wrote {shown}: {} from {}, no hosts and no uploads",
        count(listing.count(Status::Pinned), "pin"),
        count(lockfiles.len(), "lockfile")
    ));
    for registry in found.iter() {
        output::aside(format_args!("  {:6} {}", registry.name, registry.url));
    }
    if listing.count(Status::Unpinned) > 0 {
        output::aside(format_args!(
            "  {} without a pin will be refused; `outgate pkg list` says why, and `outgate pkg pin` adds pins",
            count(listing.count(Status::Unpinned), "package")
        ));
    }
    if lockfiles.is_empty() && !found.is_empty() {
        output::aside(
            "  with no lockfile, nothing is served: set unpinned = \"record\", or use `outgate pkg pin`",
        );
    }
    let deeper: Vec<_> =
        lockfiles_below(Path::new("."), 3).iter().take(10).map(|path| path.display().to_string()).collect();
    if !deeper.is_empty() {
        output::aside(format_args!(
            "  add those of these that you need to packages.lockfiles: {}",
            deeper.join(", ")
        ));
    }
    output::aside("  next: outgate run -- COMMAND");
    Ok(CommandResult::Yes)
}

/// They are only pointed out, since such a file may be an example or a test's.
fn lockfiles_below(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let is_own = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !name.starts_with('.')
            && !["node_modules", "target", "vendor"].contains(&&*name)
    };
    let mut found = Vec::new();
    for entry in
        fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| depth > 0 && is_own(entry))
    {
        found.extend(
            LOCKFILES.split_whitespace().map(|name| entry.path().join(name)).filter(|path| path.is_file()),
        );
        found.extend(lockfiles_below(&entry.path(), depth - 1));
    }
    found.sort();
    found
}

/// A file that can't be read is named and left out, so that the policy works as written.
fn usable_lockfiles() -> Result<(Vec<PathBuf>, Listing)> {
    let names_in = |folder: &str| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
    };
    let is_requirements =
        |name: &str| name.contains("requirements") && (name.ends_with(".txt") || name.ends_with(".lock"));
    let is_pylock = |name: &str| name.starts_with("pylock.") && name.ends_with(".toml");
    let here = names_in(".").filter(|name| {
        LOCKFILES.split_whitespace().chain([PINS_FILE]).any(|known| known == name)
            || is_requirements(name)
            || is_pylock(name)
            || unsupported_lockfile(name).is_some()
    });
    let below = names_in("requirements")
        .filter(|name| name.ends_with(".txt"))
        .map(|name| Path::new("requirements").join(name));
    let mut lockfiles: Vec<_> = here.map(PathBuf::from).chain(below).collect();
    lockfiles.sort();
    lockfiles.retain(|path| {
        read_lockfiles(std::slice::from_ref(path), None)
            .map_err(|error| output::note(format_args!("left out {error}")))
            .is_ok()
    });
    let listing = read_lockfiles(&lockfiles, None)?;
    Ok((lockfiles, listing))
}
