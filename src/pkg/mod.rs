//! The commands under `pkg`.

pub(crate) mod destination;
mod pin;
pub(crate) mod projects;
mod resolve;
mod stage;
mod verify;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::{BadInput, State};
use outgate_fence::Needs;
use outgate_launcher::options::ProfileChoice;
use outgate_launcher::policy_edit::PolicyEditor;
use outgate_launcher::settings::{PolicyFile, Settings, read_lockfiles};
use outgate_net::{Dialler, Vault};
use outgate_pkg_broker::{Package, PackageConfig, PackageService, Purge, Status, Used};
use outgate_policy::{Ecosystem, Policy, Profile, Size};
use outgate_trace::{Role, SandboxId};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::CommandResult;
use crate::cli::{self, PkgCommand};
use crate::output::{self, count};

pub(crate) fn run(settings: &Settings, command: &mut PkgCommand) -> Result<CommandResult> {
    match command {
        PkgCommand::List { files, choice } => list(settings, files, choice),
        PkgCommand::Add(options) => pin::add(settings, options),
        PkgCommand::Pin(options) => pin::pin(settings, options),
        PkgCommand::Stage(options) => stage::run(settings, options),
        PkgCommand::Accept(options) => crate::accept::accept_lockfiles(settings, options),
        PkgCommand::Verify(options) => verify::run(settings, options),
        PkgCommand::Sbom { id } => sbom(settings, id),
        PkgCommand::Purge(options) => purge(settings, options),
    }
}

fn list(settings: &Settings, files: &[PathBuf], choice: &ProfileChoice) -> Result<CommandResult> {
    let listing = if files.is_empty() {
        let file = settings.read_policy()?;
        let profile = file.profile(choice)?;
        let mut listing = file.listing(profile, &[])?;
        listing.packages.extend(profile.packages.files.iter().map(Package::from));
        listing
    } else {
        read_lockfiles(files, None)?
    };
    if settings.json {
        return listing.packages.iter().try_for_each(output::json).map(|()| CommandResult::Yes);
    }
    let row = |package: &Package| {
        let about = match (package.note, &package.hashes[..]) {
            (Some(note), _) => note.to_owned(),
            (None, [only]) => format!("{:.23}…", only.to_string()),
            (None, several) => format!("{} hashes", several.len()),
        };
        let status = format!("{:?}", package.status).to_lowercase();
        [
            package.ecosystem.to_string(),
            package.name.clone(),
            package.version.clone().unwrap_or("-".to_owned()),
            status,
            about,
        ]
    };
    output::table(["ECOSYSTEM", "NAME", "VERSION", "STATUS", ""], listing.packages.iter().map(row))?;
    output::note(format_args!(
        "{} pinned, {} unpinned, {} local",
        listing.count(Status::Pinned),
        listing.count(Status::Unpinned),
        listing.count(Status::Local)
    ));
    Ok(CommandResult::Yes)
}

/// Reads the policy for a command that asks registries about every pin. The modules that the host's go keeps
/// from its proxy are excluded from each Go registry that has neither a credential nor an `exclude` of its own.
fn read_policy_with_private_names(settings: &Settings) -> Result<PolicyFile> {
    let mut file = settings.read_policy()?;
    let profiles = file.policy.profiles.values();
    let proxies = profiles.flat_map(|profile| profile.packages.registries_of(Ecosystem::Go));
    let public = Vec::from_iter(proxies.filter(|registry| !registry.may_learn_private_names()));
    let private = if public.is_empty() { Vec::new() } else { crate::init::private_go_modules() };
    if !private.is_empty() {
        let mut editor = PolicyEditor::new(&file.text)?;
        public.iter().try_for_each(|registry| editor.set_exclude(&registry.id, &private))?;
        file.text = editor.text();
        file.policy = Arc::new(Policy::parse(&file.text).map_err(|error| BadInput(error.message))?);
    }
    Ok(file)
}

/// From here on this process reads a registry's bytes, so it is confined as the broker is.
fn confined_package_service(
    settings: &Settings,
    file: &PolicyFile,
    state: &State,
    profile: &Arc<Profile>,
    package_config: PackageConfig,
) -> Result<(PackageService, Runtime)> {
    let credentials = outgate_control::credentials_of(Role::PkgBroker, &file.policy, profile);
    let vault =
        Arc::new(Vault::new(file.secrets(settings, state, &credentials)?.only(credentials.into_iter())));
    let host_network = outgate_control::survey(&file.policy, file.folder(), Vec::new())?;
    let dialler = Dialler::new(file.policy.clone(), host_network, vault.clone());
    let threads = std::thread::available_parallelism()?.get();
    outgate_fence::confine(&Needs {
        folders: vec![state.store()],
        dials: true,
        max_memory: Some(outgate_pkg_broker::MAX_MEMORY),
    })?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    Ok((PackageService::new(profile.clone(), Some(dialler), vault, state.store(), package_config), runtime))
}

/// `None`, after a message, if the trace was altered: pins or a bill made from it would look true.
fn used(settings: &Settings, id: &SandboxId) -> Result<Option<Used>> {
    let (state, record) = settings.find_trace(id)?;
    let status =
        crate::trace::verify(&state, id, record.as_ref(), None, outgate_control::Depth::Signed)?.status;
    if status == outgate_trace::Status::Altered {
        output::note(format_args!(
            "this trace was altered; see `{}`",
            settings.command(&format!("trace verify {id}"))
        ));
        return Ok(None);
    }
    if status == outgate_trace::Status::Open {
        output::note(format_args!("sandbox {id} is still open, so this is what it has used so far"));
    }
    let mut used = Used::default();
    for event in state.evidence().events(id, &[Role::Control, Role::PkgBroker, Role::FetchBroker])? {
        used.add(&event?);
    }
    Ok(Some(used))
}

fn sbom(settings: &Settings, id: &SandboxId) -> Result<CommandResult> {
    let Some(bill) = used(settings, id)?.map(|used| used.bill_of_materials(id)) else {
        return Ok(CommandResult::No);
    };
    if settings.json { output::json(&bill) } else { format!("{bill:#}").lines().try_for_each(output::line) }
        .map(|()| CommandResult::Yes)
}

fn bad_selector(advice: String) -> BadInput {
    BadInput(advice.replace('\n', "; "))
}

fn purge(settings: &Settings, options: &cli::Purge) -> Result<CommandResult> {
    let mut packages = Vec::new();
    let mut hashes = Vec::new();
    for word in &options.chosen {
        let is_bare_digest = outgate_trace::is_sha256_hex(word);
        match if is_bare_digest { format!("sha256:{word}").parse() } else { word.parse() } {
            Ok(hash) => hashes.push(hash),
            Err(why) if word.starts_with("sha") && word.contains(':') => {
                bail!(BadInput(format!("{word}: {why}")))
            }
            Err(_) => packages.push(word.parse().map_err(bad_selector)?),
        }
    }
    let what = if options.all { Purge::All } else { Purge::Matching { packages, hashes } };
    let purged = outgate_pkg_broker::purge(&settings.create_state()?.store(), &what)?;
    for (package, sha256, size) in &purged.files {
        match settings.json {
            true => output::json(&json!({ "package": package, "sha256": sha256, "size": size })),
            false => output::line(format_args!("{}", package.as_ref().unwrap_or(sha256))),
        }?;
    }
    let bytes = Size(purged.files.iter().map(|(.., size)| size).sum());
    output::note(format_args!(
        "removed {} ({bytes}) and {}",
        count(purged.files.len(), "file"),
        count(purged.notes, "listing")
    ));
    Ok(if purged.files.is_empty() && purged.notes == 0 && !options.all {
        CommandResult::No
    } else {
        CommandResult::Yes
    })
}
