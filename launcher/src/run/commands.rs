//! Keeps a sandbox from changing what a credential's `from_command` runs, since the host runs it again while the sandbox lives.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{BadInput, command_code_paths};
use outgate_policy::{Credential, SecretSource};

use super::choices::check_not_planted;
use crate::lockfile_review::real;
use crate::settings::PolicyFile;

/// The programs that load nothing from beside the file that they are given. Python, node and most others do.
const PLAIN_READERS: [&str; 5] = ["bash", "cat", "dash", "head", "sh"];

/// The command's own files in the `writable` folders. Fails where hiding those would not be enough.
pub(super) fn files_to_hide(
    file: &PolicyFile,
    credential: &Credential,
    writable: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    let SecretSource::Command(words) = &credential.source else { return Ok(Vec::new()) };
    let key = format!("credentials.{}", credential.name);
    let is_writable = |path: &Path| writable.iter().any(|folder| real(path).starts_with(folder));
    if let Some((variable, path)) = command_code_paths(file.folder()).find(|(_, path)| is_writable(path)) {
        bail!(BadInput(format!(
            "{key} would run code from {}, which the sandbox can write; take it out of {variable}, or out of the writable folders",
            path.display()
        )));
    }
    let program = words.first().map_or("", String::as_str);
    let mut hidden = Vec::new();
    for word in credential.command_paths() {
        let path = file.folder().join(word);
        if path.exists() {
            check_not_planted(&key, &path, writable)?;
        }
        if !is_writable(&path) {
            continue;
        }
        let reader = if word == program { interpreter(&path) } else { program.to_owned() };
        if !path.is_file() || !PLAIN_READERS.contains(&reader.rsplit('/').next().unwrap_or_default()) {
            bail!(BadInput(format!(
                "{key} runs with {word}, and the sandbox can write that file's folder; move it outside the project, or make it a shell script"
            )));
        }
        hidden.push(path);
    }
    Ok(hidden)
}

/// The last word of a script's `#!` line that is not an option. Empty for any other file.
fn interpreter(script: &Path) -> String {
    let text = outgate_fence::read_lockfile(script)
        .map(|bytes| outgate_policy::decode_text(&bytes))
        .unwrap_or_default();
    let line = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    line.split_whitespace().rfind(|word| !word.starts_with('-')).unwrap_or_default().to_owned()
}
