//! `pkg pin`.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::read_lockfile;
use outgate_launcher::config::packages;
use outgate_launcher::lockfile_review;
use outgate_launcher::settings::{
    PINS_FILE, PolicyFile, Settings, bad_lockfile, host_tool, is_same_file, read_lockfiles,
};
use outgate_pkg_broker::{Listing, Pinner, Pinning, Pins, PinsFile, Project, PythonTarget, Status};
use outgate_policy::{Ecosystem, Profile, Selector, decode_text};

use crate::CommandResult;
use crate::cli::Pin;
use crate::output::{self, count};

const PYPROJECT: &str = "pyproject.toml";
const MANIFESTS: [&str; 3] = [PYPROJECT, "setup.py", "setup.cfg"];

pub(super) fn run(settings: &Settings, options: &Pin) -> Result<CommandResult> {
    // Freezing needs only the trace.
    let has_policy = options.from.is_none() || settings.policy.exists();
    let file = has_policy.then(|| settings.read_policy()).transpose()?;
    let beside_policy = || settings.policy.with_file_name(PINS_FILE);
    let path =
        Some(options.output.clone().unwrap_or_else(beside_policy)).filter(|path| path != Path::new("-"));
    let mut pins = PinsFile::default();
    let mut trusted = lockfile_review::Files::new();
    if let Some(path) = path.as_ref().filter(|path| path.exists()) {
        let bytes = read_lockfile(path).map_err(|error| BadInput(format!("{}: {error}", path.display())))?;
        pins = PinsFile::read(path, &bytes).map_err(bad_lockfile)?;
        trusted.insert(std::path::absolute(path)?, bytes);
    }
    let needs_naming =
        path.as_ref().is_some_and(|path| !file.as_ref().is_some_and(|file| file.names_lockfile(path)));

    let (output, pinning) = match (&options.from, &file) {
        (Some(id), _) => {
            let Some(used) = super::used(settings, id)? else { return Ok(CommandResult::No) };
            file.iter().try_for_each(|file| {
                lockfile_review::check(settings, &settings.read_state()?, file, &trusted)
            })?;
            (open(path.as_deref(), &pins)?, Pinning { pins: used.frozen(id), ..Pinning::default() })
        }
        (None, Some(file)) => from_registries(settings, options, file, path.as_deref(), &pins, trusted)?,
        (None, None) => bail!("there is no policy"),
    };

    let gained = pins.add(&pinning.pins);
    let text = pins.to_string();
    if let Some(output) = output {
        output.write_all_at(text.as_bytes(), 0)?;
        output.set_len(text.len() as u64)?;
    } else if !settings.json {
        text.lines().try_for_each(output::line)?;
    }
    pinning.notes.iter().for_each(output::note);
    for (subject, refusal) in &pinning.failures {
        output::note(format_args!("could not pin {subject}: {refusal}"));
    }
    if let Some(path) = &path {
        let naming = if needs_naming { ", and add it to the policy's packages.lockfiles" } else { "" };
        let next = if gained > 0 { format!("; review it{naming}") } else { String::new() };
        output::note(format_args!("{} in {}{next}", count(gained, "new pin"), path.display()));
    }
    if settings.json {
        pinning.pins.rows().try_for_each(|row| output::json(&row))?;
    }
    Ok(if pinning.failures.is_empty() { CommandResult::Yes } else { CommandResult::No })
}

/// Opened ahead, since the process can open nothing once it is confined. A new file is valid at once.
fn open(path: Option<&Path>, pins: &PinsFile) -> Result<Option<File>> {
    let Some(path) = path else { return Ok(None) };
    // A sandbox could have left a link here, to a file that it wants overwritten.
    let no_link = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
    let opened = File::options().write(true).create(true).truncate(false).custom_flags(no_link).open(path);
    let file = opened.map_err(|error| {
        BadInput(format!("{} can't be written: {error}; name a plain file with --output", path.display()))
    })?;
    if file.metadata()?.len() == 0 {
        file.write_all_at(pins.to_string().as_bytes(), 0)?;
    }
    Ok(Some(file))
}

fn from_registries(
    settings: &Settings,
    options: &Pin,
    file: &PolicyFile,
    output: Option<&Path>,
    existing: &PinsFile,
    mut trusted: lockfile_review::Files,
) -> Result<(Option<File>, Pinning)> {
    let state = settings.create_state()?;
    let profile = file.profile(&options.choice)?;
    if let Some(name) = options
        .registry
        .as_ref()
        .filter(|name| !profile.packages.registries.iter().any(|known| known.name == **name))
    {
        bail!(BadInput(format!(
            "the policy has no registry named {name:?}; `outgate policy check` lists them"
        )));
    }
    let Wanted { mut lockfiles, manifests, packages } = Wanted::read(options, file, profile)?;
    // The policy may name the pins file before it has first been written.
    let is_unwritten = |path: &Path| path.ends_with(PINS_FILE) && !path.exists();
    lockfiles.retain(|path| !is_unwritten(path) && output.is_none_or(|output| !is_same_file(path, output)));
    let listing = read_lockfiles(&lockfiles, Some(file.folder()))?;
    trusted.extend(listing.files.clone());
    lockfile_review::check(settings, &state, file, &trusted)?;
    for package in listing
        .packages
        .iter()
        .filter(|package| package.status == Status::Unpinned && !package.can_be_pinned())
    {
        output::note(format_args!("left out {}: {}", package.name, package.note.unwrap_or_default()));
    }

    let projects = projects(&listing, &manifests)?;
    let python = options.python.clone().or_else(|| host_python(file));
    let package_config =
        packages::gather(file, &state, profile, Pins::new(&listing, &profile.packages), true)?;
    let output = open(output, existing)?;
    let (package_service, runtime) = super::confined_package_service(file, &state, profile, package_config)?;
    let registry = options.registry.as_deref();
    let pinner = Pinner {
        package_service: &package_service,
        runtime: &runtime,
        python,
        registry,
        builds_all: options.all_builds,
        existing,
    };
    Ok((output, pinner.pin(&listing, &packages, &projects)))
}

#[derive(Default)]
struct Wanted {
    lockfiles: Vec<PathBuf>,
    manifests: Vec<PathBuf>,
    packages: Vec<Selector>,
}

impl Wanted {
    fn read(options: &Pin, file: &PolicyFile, profile: &Profile) -> Result<Self> {
        let mut wanted = Self::default();
        if options.wanted.is_empty() {
            wanted.lockfiles = file.lockfiles(profile);
        }
        for word in &options.wanted {
            let path = PathBuf::from(word);
            match path.is_file() {
                true if MANIFESTS.iter().any(|name| path.ends_with(name)) => wanted.manifests.push(path),
                true => wanted.lockfiles.push(path),
                false if word.contains([':', '@']) => {
                    wanted.packages.push(word.parse().map_err(super::bad_selector)?)
                }
                false => bail!(BadInput(format!(
                    "there is no file {word:?}; for a package, write ECOSYSTEM:NAME@VERSION"
                ))),
            }
        }
        Ok(wanted)
    }
}

/// Those that were named, and those beside a lockfile of a project that installs itself.
fn projects(listing: &Listing, named: &[PathBuf]) -> Result<Vec<Project>> {
    let local: Vec<_> = listing
        .packages
        .iter()
        .filter(|package| package.ecosystem == Ecosystem::Pypi && package.status == Status::Local)
        .collect();
    // A requirements file says `-e .`, and leaves the rest to pip.
    let needs_dependencies =
        local.iter().any(|package| package.name == "." || package.name.starts_with(".["));
    let is_python = |path: &&PathBuf| path.ends_with("poetry.lock") || !local.is_empty();
    let beside = listing.files.keys().filter(is_python).filter_map(|path| {
        MANIFESTS.iter().map(|name| path.with_file_name(name)).find(|path| path.is_file())
    });
    let mut all: std::collections::BTreeMap<_, _> = beside.map(|path| (path, needs_dependencies)).collect();
    for path in named {
        all.insert(std::path::absolute(path)?, true);
    }
    let here = std::env::current_dir()?;
    let project = |(path, needs_dependencies): (PathBuf, bool)| {
        let file = path.strip_prefix(&here).unwrap_or(&path).display().to_string();
        // With no pyproject.toml, a project has the usual build and states nothing.
        let stated = Some(path.with_file_name(PYPROJECT))
            .filter(|path| path.exists())
            .map(|path| read_lockfile(&path));
        let bytes =
            stated.transpose().map_err(|error| BadInput(format!("{file}: {error}")))?.unwrap_or_default();
        Ok(Project { file, text: decode_text(&bytes), needs_dependencies })
    };
    all.into_iter().map(project).collect()
}

fn host_python(file: &PolicyFile) -> Option<PythonTarget> {
    // An active environment's own program is never run, since a sandbox may have written it.
    if let Some(folder) = std::env::var_os("VIRTUAL_ENV") {
        let settings = decode_text(&read_lockfile(&Path::new(&folder).join("pyvenv.cfg")).ok()?);
        let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
        let (_, version) = pairs.find(|(key, _)| matches!(key.trim(), "version" | "version_info"))?;
        return version.split(".final").next()?.parse().ok();
    }
    // From the root, so that no `.python-version` of the project chooses which program runs.
    let answer = host_tool("python3", Some(file.folder())).arg("--version").current_dir("/").output().ok()?;
    String::from_utf8_lossy(&answer.stdout).strip_prefix("Python ")?.parse().ok()
}
