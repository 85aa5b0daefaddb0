//! Opens the place to which an operator releases a sandbox's artifacts.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{BadInput, Exit, State};
use outgate_policy::DestinationKind;
use outgate_trace::{Role, SandboxId, field};

use crate::settings::Settings;

pub fn to_folder(state: &State, id: &SandboxId, folder: &Path) -> Result<Exit> {
    check_not_planted(state, id, folder).and_then(|()| Exit::folder(folder))
}

/// One of the policy's `artifacts.destinations`.
pub fn to_destination(settings: &Settings, state: &State, id: &SandboxId, name: &str) -> Result<Exit> {
    let file = settings.read_policy()?;
    let destination = file.policy.artifacts.release_destination(name).map_err(BadInput)?;
    if let DestinationKind::Folder(folder) = &destination.place {
        check_not_planted(state, id, &file.folder().join(folder))?;
    }
    let credentials = outgate_control::credentials_of_release_destination(&file.policy, destination);
    let secrets = file.secrets(settings, state, &credentials)?;
    Exit::named(
        &file.terms(),
        destination,
        &outgate_control::survey(&file.policy, file.folder(), Vec::new())?,
        &secrets,
    )
}

/// A sandbox that could write the project folder could make `results` a link to `~/.ssh`.
fn check_not_planted(state: &State, id: &SandboxId, folder: &Path) -> Result<()> {
    let builder = state.evidence().events(id, &[Role::Control])?.next().transpose()?;
    let writable = builder.and_then(|event| event.get(field::WRITABLE));
    let is_exposed = |link: &PathBuf| writable.iter().flatten().any(|root| link.starts_with(root));
    if let Some(link) =
        outgate_fence::links_on_the_way(&std::path::absolute(folder)?).into_iter().find(is_exposed)
    {
        let (link, target) = (link.display(), link.read_link()?);
        bail!(BadInput(format!(
            "{link} is a link to {}, in a folder that the sandbox could write; if you mean that place, name it directly",
            target.display()
        )));
    }
    Ok(())
}
