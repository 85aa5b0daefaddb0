//! Chooses the sandbox that `--from last` means, and the file that a profile's pins go to.

use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database};
use outgate_launcher::settings::{PINS_FILE, PolicyFile, Settings, is_same_file};
use outgate_policy::{DEFAULT_PROFILE, Profile};
use outgate_trace::{Role, SandboxId, field, sha256_hex};

/// How many of the latest sandboxes are searched for one of this project.
const SEARCHED: usize = 200;

/// Replaces `last` with the newest sandbox that was not run in another project, unless a sandbox has that name.
pub(crate) fn resolve_last(settings: &Settings, id: &mut SandboxId) -> Result<()> {
    let state = settings.read_state()?;
    let Some(database) = Database::existing(&state)?.filter(|_| id.as_str() == "last") else { return Ok(()) };
    let candidates = database.newest(SEARCHED)?;
    let (None, Some(newest)) = (database.find(id)?, candidates.first()) else { return Ok(()) };
    let here = std::env::current_dir()?;
    let project = settings.policy.canonicalize().ok().and_then(|path| path.parent().map(Path::to_owned));
    let digest = std::fs::read(&settings.policy).ok().map(|bytes| sha256_hex(&bytes));
    for candidate in &candidates {
        let opened =
            state.evidence().events(candidate, &[Role::Control]).ok().and_then(|mut events| events.next());
        let Some(Ok(opened)) = opened else { continue };
        let is_ours = match opened.get(field::FOLDER) {
            Some(folder) => {
                folder == here || project.as_ref().is_some_and(|project| folder.starts_with(project))
            }
            None => true,
        };
        // Two projects may have equal policies, so that counts only where this one is kept apart from both.
        let is_kept_apart = project.as_ref().is_some_and(|project| !here.starts_with(project));
        if is_ours || (is_kept_apart && opened.get(field::POLICY_SHA256) == digest.as_deref()) {
            *id = candidate.clone();
            return Ok(());
        }
    }
    bail!(BadInput(format!(
        "no recent sandbox was run in this project; to use the last one of another, give --from {newest}"
    )))
}

/// The profile that a sandbox's pins are for, when the command names none.
///
/// One that always records has no use for them. They are then for the default profile, or for whichever names the file.
pub(super) fn profile_of_sandbox(
    settings: &Settings,
    file: &PolicyFile,
    id: &SandboxId,
) -> Result<Option<String>> {
    let (_, record) = settings.find_trace(id)?;
    let profile = record.and_then(|record| file.policy.profiles.get(&record.profile));
    Ok(profile.filter(|profile| !profile.packages.records_unpinned).map(|profile| profile.name.clone()))
}

/// The name of the file for a profile's pins. A profile has one of its own unless `outgate-pins.toml` is its to change.
pub(super) fn pins_file_name(file: &PolicyFile, profile: &Profile) -> String {
    let shared = file.folder().join(PINS_FILE);
    let names_it =
        |profile: &Profile| file.lockfiles(profile).iter().any(|named| is_same_file(named, &shared));
    let is_its_own = match profile.name == DEFAULT_PROFILE {
        true => names_it(profile) || !file.names_lockfile(&shared),
        false => {
            names_it(profile)
                && !file.policy.profiles.get(DEFAULT_PROFILE).is_some_and(|other| names_it(other))
        }
    };
    if is_its_own { PINS_FILE.to_owned() } else { format!("outgate-pins.{}.toml", profile.name) }
}
