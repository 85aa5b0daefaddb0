//! Lists the paths to hide from the sandbox even in a folder that it is given: Outgate's own files, and the policy's secrets.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail};
use outgate_control::{BadInput, State};
use outgate_net::Secrets;
use outgate_policy::{DestinationKind, SecretSource};

use super::choices::{Choices, check_not_planted};
use super::commands::CommandFiles;
use super::project::homes;
use crate::folder::is_within;
use crate::settings::{PolicyFile, default_state_folder};

/// Each variable names a file or folder of secrets, which may be in the project.
const SECRETS_BY_VARIABLE: [&str; 8] = [
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "DOCKER_CONFIG",
    "GNUPGHOME",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
];

/// Those that exist, as they are named. Fails if a path that the command is to have is inside one.
pub(super) fn paths(
    file: &PolicyFile,
    state: &State,
    choices: &Choices,
    commands: &CommandFiles,
) -> Result<Vec<PathBuf>> {
    let policy = &file.policy;
    let mut hidden = Vec::from_iter([state.root().to_owned()].into_iter().chain(default_state_folder()));
    let tls_key = policy.tls_listeners.iter().flat_map(|listeners| &listeners.files).map(|(_, key)| key);
    let keys =
        policy.signing_key.iter().chain(&policy.token_file).chain(policy.api.secret_files()).chain(tls_key);
    hidden.extend(keys.map(|path| file.folder().join(path)));
    for credential in &policy.credentials {
        if let SecretSource::File(path) = &credential.source {
            let path = file.folder().join(path);
            if path.exists() {
                check_not_planted(&format!("credentials.{}", credential.name), &path, &choices.writable)?;
            }
            hidden.push(path);
        }
    }
    hidden.extend_from_slice(&commands.secrets);
    hidden.extend(destinations(file, &choices.writable)?);
    hidden.extend(SECRETS_BY_VARIABLE.into_iter().filter_map(std::env::var_os).map(PathBuf::from));
    // `KUBECONFIG=/dev/null` is a common way to say "none".
    hidden.retain(|path| path.is_absolute() && path.parent().is_some() && (path.is_file() || path.is_dir()));

    for secret in hidden.iter().filter_map(|path| path.canonicalize().ok()) {
        if let Some(path) =
            choices.writable.iter().chain(&choices.readable).find(|path| path.starts_with(&secret))
        {
            let path = path.display();
            let secret = secret.display();
            bail!(BadInput(format!(
                "{path} can't be writable or shown: {secret} is hidden from the sandbox; use another folder"
            )));
        }
    }
    // The home of `HOME` is covered by the sandbox's own. That of the account may be another.
    let given = [&choices.writable[..], &choices.readable].concat();
    let own_home = super::own_folders::home();
    hidden.extend(homes().into_iter().filter(|home| {
        *home != own_home && is_within(home, &given) && !given.iter().any(|path| path.starts_with(home))
    }));
    Ok(hidden)
}

/// The folders that artifacts are released to. They would show a sandbox its verdicts, and the work of
/// others. Only one that exists can be hidden.
fn destinations(file: &PolicyFile, writable: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for release_destination in &file.policy.artifacts.release_destinations {
        let DestinationKind::Folder(folder) = &release_destination.place else { continue };
        let path = file.folder().join(folder);
        let key = format!("artifacts.destinations.{}", release_destination.name);
        match fs::create_dir_all(&path) {
            Ok(()) => check_not_planted(&key, &path, writable).map(|()| folders.push(path))?,
            // It may be for a reviewer with other rights.
            Err(error)
                if error.kind() == std::io::ErrorKind::PermissionDenied && !is_within(&path, writable) => {}
            Err(error) => bail!(BadInput(format!("{key}, {}: {error}; make it a folder", path.display()))),
        }
    }
    Ok(folders)
}

/// The usual way in is a shell that expands the credential's variable before Outgate starts.
pub(super) fn check_not_given(
    secrets: &Secrets,
    command: &[OsString],
    variables: &[(OsString, OsString)],
) -> Result<()> {
    let holds = |text: &OsString| secrets.found_in(&text.to_string_lossy());
    if let Some(name) = command.iter().find_map(holds) {
        bail!(BadInput(format!(
            "the command line holds the secret of the credential `{name}`, which the sandbox must not have; \
             leave it out, or put the variable in single quotes so that it becomes the placeholder inside"
        )));
    }
    match variables.iter().find_map(|(variable, value)| Some((variable.display(), holds(value)?))) {
        Some((variable, name)) => bail!(BadInput(format!(
            "{variable} holds the secret of the credential `{name}`, which the sandbox must not have; leave it out"
        ))),
        None => Ok(()),
    }
}
