//! Keeps a sandbox from changing what a credential's `from_command` runs, since the host runs it again for the next run.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{BadInput, NamedFile, command_code_paths, named_files};
use outgate_policy::{Credential, SecretSource};

use super::choices::{Choices, check_not_planted};
use crate::folder::is_within;
use crate::lockfile_review::real;
use crate::settings::PolicyFile;

/// The programs that load nothing from beside the file that they are given. Python, node and most others do.
const SHELLS: [&str; 3] = ["bash", "dash", "sh"];

/// The files in writable folders that the policy's commands use.
#[derive(Default)]
pub(super) struct CommandFiles {
    /// Shell scripts, which the sandbox gets read-only.
    pub(super) scripts: Vec<PathBuf>,
    /// Files that are printed, which it must not see.
    pub(super) secrets: Vec<PathBuf>,
}

impl CommandFiles {
    /// Call it before any command is run. It fails where protecting those files would not be enough.
    /// A mistake in the `choices` is left for the caller to report, after the gate.
    pub(super) fn find(file: &PolicyFile, choices: &Result<Choices>) -> Result<Self> {
        let mut found = Self::default();
        let Ok(Choices { writable, .. }) = choices else { return Ok(found) };
        file.policy.credentials.iter().try_for_each(|credential| found.add(file, credential, writable))?;
        Ok(found)
    }

    fn add(&mut self, file: &PolicyFile, credential: &Credential, writable: &[PathBuf]) -> Result<()> {
        if !matches!(credential.source, SecretSource::Command(_)) {
            return Ok(());
        }
        let key = format!("credentials.{}", credential.name);
        let is_writable = |path: &Path| is_within(&real(path), writable);
        if let Some((variable, path)) = command_code_paths(file.folder()).find(|(_, path)| is_writable(path))
        {
            bail!(BadInput(format!(
                "{key} would run code from {}, which the sandbox can write; take it out of {variable}, or out of the writable folders",
                path.display()
            )));
        }
        for named in named_files(credential, file.folder()) {
            let NamedFile { program, word } = named;
            let path = file.folder().join(word);
            if path.exists() {
                check_not_planted(&key, &path, writable)?;
            }
            if !is_writable(&path) {
                continue;
            }
            let reader = program.map_or_else(|| interpreter(&path), str::to_owned);
            match reader.rsplit('/').next().filter(|_| path.is_file()) {
                Some(name) if SHELLS.contains(&name) => self.scripts.push(path),
                Some(_) if named.is_only_printed() => self.secrets.push(path),
                _ => bail!(BadInput(format!(
                    "{key} uses {word}, in a folder that the sandbox can write; move it outside the project, \
                     or give a shell script's path as a word of its own"
                ))),
            }
        }
        Ok(())
    }
}

/// The last word of a script's `#!` line that is not an option. Empty for any other file.
fn interpreter(script: &Path) -> String {
    let text = outgate_fence::read_lockfile(script)
        .map(|bytes| outgate_policy::decode_text(&bytes))
        .unwrap_or_default();
    let line = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    line.split_whitespace().rfind(|word| !word.starts_with('-')).unwrap_or_default().to_owned()
}
