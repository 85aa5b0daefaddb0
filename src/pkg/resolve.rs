//! The part of `pkg pin` and `pkg add` that reads registries. It runs in a confined process of its own, which can
//! write neither the policy nor the pins file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_launcher::config::packages;
use outgate_launcher::lockfile_review;
use outgate_launcher::settings::{
    PINS_FILE, PolicyFile, Settings, bad_lockfile, is_same_file, read_lockfiles,
};
use outgate_pkg_broker::{Need, Pinner, Pins, PinsFile, Status};
use outgate_policy::{Ecosystem, Profile, Selector};

use super::projects::{self, MANIFESTS};
use crate::CommandResult;
use crate::cli::{Add, Pin, Resolving};
use crate::output;

/// Set in the confined process, which is started with the command's own arguments.
const CHILD_VARIABLE: &str = "OUTGATE_RESOLVE_PINS";

/// The command that wants pins.
#[derive(Clone, Copy)]
pub(super) enum Request<'a> {
    Pin(&'a Pin),
    Add(&'a Add),
}

impl Request<'_> {
    pub(super) fn resolving(&self) -> &Resolving {
        match self {
            Self::Pin(options) => &options.resolving,
            Self::Add(options) => &options.resolving,
        }
    }
}

/// What the confined process came back with.
pub(super) enum Resolved {
    Pins {
        pins: PinsFile,
        is_complete: bool,
    },
    /// It has said why, and ended with this code.
    Failed(u8),
}

pub(super) fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

pub(super) fn in_child() -> Result<Resolved> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(CHILD_VARIABLE, "1").stderr(Stdio::inherit());
    let answer = command.output()?;
    match answer.status.code() {
        Some(code @ (0 | 1)) => {
            let pins = PinsFile::read(Path::new("the new pins"), &answer.stdout).map_err(bad_lockfile)?;
            Ok(Resolved::Pins { pins, is_complete: code == 0 })
        }
        Some(code @ (2 | 3)) => Ok(Resolved::Failed(code as u8)),
        _ => bail!("the process that reads the registries ended with {}", answer.status),
    }
}

/// Prints the new pins as a pins file. `existing` is what the file at `output` holds.
pub(super) fn as_child(
    settings: &Settings,
    request: Request<'_>,
    output: Option<&Path>,
    existing: &PinsFile,
) -> Result<CommandResult> {
    let file = super::read_policy_with_private_names(settings)?;
    let state = settings.create_state()?;
    let Resolving { python, registry, choice } = request.resolving();
    let profile = file.profile(choice)?;
    if let Some(name) =
        registry.as_ref().filter(|name| !profile.packages.registries.iter().any(|known| known.name == **name))
    {
        bail!(BadInput(format!(
            "the policy has no registry named {name:?}; `outgate policy check` lists them"
        )));
    }
    let Wanted { mut lockfiles, manifests, packages, mut needs } = match request {
        Request::Pin(options) => Wanted::read(options, &file, profile)?,
        Request::Add(options) => Wanted::of_specs(&options.specs, &file, profile)?,
    };
    // The policy may name the pins file before it has first been written.
    let is_unwritten = |path: &Path| path.ends_with(PINS_FILE) && !path.exists();
    let is_output = |path: &Path| output.is_some_and(|output| is_same_file(path, output));
    lockfiles.retain(|path| !is_unwritten(path) && !is_output(path));
    let listing = read_lockfiles(&lockfiles, Some(file.folder()))?;
    // The pins file goes through the gate with them, since it may hold what a changed lockfile has gained.
    let mut files = listing.files.clone();
    if let Some(path) = output.filter(|path| path.exists()) {
        files.insert(std::path::absolute(path)?, outgate_fence::read_lockfile(path)?);
    }
    lockfile_review::check(settings, &state, &file, &files)?;

    let completes_listing = matches!(request, Request::Pin(_));
    let mut projects = Vec::new();
    if completes_listing {
        for package in listing.packages.iter().filter(|package| package.status == Status::Unpinned) {
            if !package.can_be_pinned()
                && !package.is_provided_for(profile)
                && package.as_single_file().is_none()
            {
                output::note(format_args!("left out {}: {}", package.name, package.note.unwrap_or_default()));
            }
        }
        projects = projects::python_projects(&listing, &manifests)?;
        needs.extend(projects::tools(&listing));
    }
    let python = python.clone().or_else(|| projects::host_python(&file));
    let package_config =
        packages::gather(&file, &state, profile, Pins::new(&listing, &profile.packages), true)?;
    let (package_service, runtime) =
        super::confined_package_service(settings, &file, &state, profile, package_config)?;
    let pinner = Pinner {
        package_service: &package_service,
        runtime: &runtime,
        python,
        registry: registry.as_deref(),
        builds_all: matches!(request, Request::Pin(options) if options.all_builds),
        existing,
        listing: &listing,
        completes_listing,
        needs: &needs,
    };
    let pinning = pinner.pin(&packages, &projects);
    pinning.notes.iter().for_each(output::note);
    for (subject, refusal) in &pinning.failures {
        output::note(format_args!("could not pin {subject}: {refusal}"));
    }
    pinning.pins.to_string().lines().try_for_each(output::line)?;
    Ok(if pinning.failures.is_empty() { CommandResult::Yes } else { CommandResult::No })
}

#[derive(Default)]
struct Wanted {
    lockfiles: Vec<PathBuf>,
    manifests: Vec<PathBuf>,
    packages: Vec<Selector>,
    /// Those that are wanted with their dependencies.
    needs: Vec<Need>,
}

impl Wanted {
    fn of_specs(specs: &[String], file: &PolicyFile, profile: &Profile) -> Result<Self> {
        let kinds =
            BTreeSet::from_iter(profile.packages.registries.iter().map(|registry| registry.ecosystem));
        let need = |spec: &String| {
            let named = spec.split_once(':').and_then(|(kind, rest)| Some((Ecosystem::named(kind)?, rest)));
            let only = kinds
                .first()
                .filter(|_| kinds.len() == 1 && !spec.contains(':'))
                .map(|only| (*only, spec.as_str()));
            let unclear =
                || BadInput(format!("{spec:?} has no ecosystem; start it with npm:, pypi:, cargo: or go:"));
            named.or(only).map(|(ecosystem, rest)| Need::of_spec(ecosystem, rest)).ok_or_else(unclear)
        };
        let needs = specs.iter().map(need).collect::<Result<_, _>>()?;
        Ok(Self { lockfiles: file.lockfiles(profile), needs, ..Self::default() })
    }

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
