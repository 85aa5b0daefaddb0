//! `pkg pin` and `pkg add`: they write the pins file, and have the policy name it.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{BadInput, Reloaded, State};
use outgate_fence::read_lockfile;
use outgate_launcher::lockfile_review::{self, accepting};
use outgate_launcher::policy_edit::PolicyEditor;
use outgate_launcher::settings::{
    PINS_FILE, PolicyFile, Settings, actor, bad_lockfile, is_same_file, read_lockfiles,
};
use outgate_pkg_broker::PinsFile;
use outgate_policy::DEFAULT_PROFILE;

use super::destination;
use super::resolve::{self, Request, Resolved};
use crate::CommandResult;
use crate::cli::{Add, Pin};
use crate::output::{self, count};

pub(super) fn pin(settings: &Settings, options: &mut Pin) -> Result<CommandResult> {
    let file = settings.policy.exists().then(|| settings.read_policy_quietly()).transpose()?;
    let choice = &mut options.resolving.choice;
    let mut is_for_any_profile = false;
    if let Some(id) = &mut options.from {
        destination::resolve_last(settings, id)?;
        if let Some(file) = file.as_ref().filter(|_| choice.profile == DEFAULT_PROFILE) {
            match destination::profile_of_sandbox(settings, file, id)? {
                Some(profile) => choice.profile = profile,
                None => is_for_any_profile = true,
            }
        }
    }
    let own_name = match file.as_ref().filter(|_| !is_for_any_profile) {
        Some(file) => destination::pins_file_name(file, file.profile(choice)?),
        None => PINS_FILE.to_owned(),
    };
    let path = options.output.clone().unwrap_or_else(|| settings.policy.with_file_name(&own_name));
    run(settings, Request::Pin(options), Some(&*path).filter(|path| *path != Path::new("-")), &own_name)
}

pub(super) fn add(settings: &Settings, options: &Add) -> Result<CommandResult> {
    let file = settings.read_policy_quietly()?;
    let own_name = destination::pins_file_name(&file, file.profile(&options.resolving.choice)?);
    run(settings, Request::Add(options), Some(&settings.policy.with_file_name(&own_name)), &own_name)
}

/// With no `path`, the pins go to standard output. `own_name` is the name of the profile's own pins file.
fn run(
    settings: &Settings,
    request: Request<'_>,
    path: Option<&Path>,
    own_name: &str,
) -> Result<CommandResult> {
    let mut pins = PinsFile::default();
    let mut existing = lockfile_review::Files::new();
    if let Some(path) = path.filter(|path| path.symlink_metadata().is_ok()) {
        // A sandbox could have left a link here, to a file that it wants overwritten.
        if path.is_symlink() {
            bail!(BadInput(format!(
                "{} can't be written: it is a link; name a plain file with --output",
                path.display()
            )));
        }
        let bytes = read_lockfile(path).map_err(|error| BadInput(format!("{}: {error}", path.display())))?;
        pins = PinsFile::read(path, &bytes).map_err(bad_lockfile)?;
        existing.insert(std::path::absolute(path)?, bytes);
    }
    if resolve::is_child() {
        return resolve::as_child(settings, request, path, &pins);
    }
    let from = match request {
        Request::Pin(options) => options.from.as_ref(),
        Request::Add(_) => None,
    };
    let (new, is_complete) = match from {
        Some(id) => match super::used(settings, id)? {
            Some(used) => (used.frozen(id), true),
            None => return Ok(CommandResult::No),
        },
        None => match resolve::in_child()? {
            Resolved::Pins { pins, is_complete } => (pins, is_complete),
            Resolved::Failed(code) => return Ok(CommandResult::Exit(code)),
        },
    };
    // Freezing needs only the trace.
    let file = settings.policy.exists().then(|| settings.read_policy()).transpose()?;
    let state = settings.create_state()?;
    file.iter().try_for_each(|file| lockfile_review::check(settings, &state, file, &existing))?;

    let gained = pins.add(&new);
    match path {
        None if settings.json => {}
        None => pins.to_string().lines().try_for_each(output::line)?,
        Some(path) => {
            let is_named = file.as_ref().is_some_and(|file| file.names_lockfile(path));
            let is_own = is_same_file(path, &settings.policy.with_file_name(own_name));
            if is_named || !is_own || !pins.is_empty() {
                write(settings, &state, path, &pins)?;
            }
            let naming = if is_named || (is_own && file.is_some()) {
                ""
            } else {
                ", and add it to the policy's packages.lockfiles"
            };
            let next = if gained > 0 { format!("; review it{naming}") } else { String::new() };
            let source = from.map(|id| format!(", from sandbox {id}")).unwrap_or_default();
            output::note(format_args!("{} in {}{source}{next}", count(gained, "new pin"), path.display()));
            // Frozen pins are often for a profile of their own, which names them already.
            let should_be_named = is_own && !pins.is_empty() && !(is_named && from.is_some());
            let to_name = should_be_named.then_some(own_name);
            file.iter().try_for_each(|file| edit_policy(settings, &state, file, request, to_name))?;
        }
    }
    if settings.json {
        new.rows().try_for_each(|row| output::json(&row))?;
    }
    if matches!(request, Request::Add(_)) {
        reload(settings, &state)?;
    }
    Ok(if is_complete { CommandResult::Yes } else { CommandResult::No })
}

/// Replaces the file in one step, so that a reload never reads half of it.
fn write(settings: &Settings, state: &State, path: &Path, pins: &PinsFile) -> Result<()> {
    let text = pins.to_string();
    if read_lockfile(path).is_ok_and(|bytes| bytes == text.as_bytes()) {
        return Ok(());
    }
    let replace = || {
        let whole = std::path::absolute(path)?;
        let usual = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let permissions = path.metadata().map_or(usual, |found| found.permissions());
        let mut draft = tempfile::Builder::new()
            .permissions(permissions)
            .tempfile_in(whole.parent().unwrap_or(&whole))?;
        draft.write_all(text.as_bytes())?;
        draft.persist(whole).map(drop).map_err(std::io::Error::from)
    };
    replace().map_err(|error| {
        BadInput(format!("{} can't be written: {error}; name another file with --output", path.display()))
    })?;
    accepting::own_write(settings, state, path, text.as_bytes())
}

/// Adds the pins file to the profile, and an entry for each hashed package that its lockfiles take from a URL.
fn edit_policy(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    request: Request<'_>,
    pins_file: Option<&str>,
) -> Result<()> {
    let profile = file.profile(&request.resolving().choice)?;
    let lockfiles = file.lockfiles(profile);
    let mut editor = PolicyEditor::of_file(file)?;
    let mut added = Vec::new();
    let is_named = |name: &&str| lockfiles.iter().any(|named| is_same_file(named, &file.folder().join(name)));
    if let Some(name) = pins_file.filter(|name| !is_named(name)) {
        editor.add_lockfile(&profile.name, name)?;
        added.push(format!("{name} to {}", profile.key("packages.lockfiles")));
    }
    if matches!(request, Request::Pin(options) if options.wanted.is_empty() && options.from.is_none()) {
        let present: Vec<PathBuf> = lockfiles.into_iter().filter(|path| path.exists()).collect();
        let listing = read_lockfiles(&present, Some(file.folder()))?;
        lockfile_review::check(settings, state, file, &listing.files)?;
        let missing = listing.packages.iter().filter(|package| !package.is_provided_for(profile));
        for (url, hash) in missing.filter_map(|package| package.as_single_file()) {
            editor.add_file(&profile.name, url.as_str(), &hash.to_string())?;
            added.push(format!("{url} to {}", profile.key("packages.files")));
        }
    }
    if !added.is_empty() {
        let by_hand = |_: &_| added.iter().for_each(|what| output::note(format_args!("add {what} yourself")));
        editor.save(settings, state, file).inspect_err(by_hand)?;
    }
    for what in added {
        output::note(format_args!("added {what} in {}", settings.policy.display()));
    }
    Ok(())
}

/// Gives the new pins to whatever is running with this policy.
fn reload(settings: &Settings, state: &State) -> Result<()> {
    let path = std::path::absolute(&settings.policy)?;
    let mut reloaded = 0;
    for reply in outgate_control::reload(state, &path, &actor(Some("pkg add".to_owned()))) {
        let retry = || {
            format!(
                "the pins are written, but a running sandbox lacks them until `{}`",
                settings.policy_command("policy reload")
            )
        };
        let Reloaded { policy, notes, .. } = reply.inspect_err(|_| output::note(retry()))?;
        notes.iter().for_each(output::note);
        reloaded += usize::from(policy.is_some());
    }
    if reloaded > 0 {
        output::note(format_args!("reloaded {}", count(reloaded, "running instance")));
    }
    Ok(())
}
