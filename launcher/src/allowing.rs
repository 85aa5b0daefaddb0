//! Adds tables to the policy's file, and gives them to whatever is running with it.

use anyhow::Result;
use outgate_control::{Actor, Reloaded, State};

use crate::policy_edit::PolicyEditor;
use crate::settings::{PolicyFile, Settings};

/// What came of adding to a policy.
#[derive(Default)]
pub struct Added {
    pub is_changed: bool,
    /// How many running instances have the new policy.
    pub reloaded: usize,
    /// What else the operator should know.
    pub notes: Vec<String>,
}

/// Fails, and leaves the file as it is, if a sandbox has changed it.
pub fn add_to_policy(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    tables: &str,
    by: &Actor,
) -> Result<Added> {
    crate::lockfile_review::check(settings, state, file, &Default::default())?;
    let mut editor = PolicyEditor::of_file(file)?;
    let is_changed = editor.merge(tables)?;
    if is_changed {
        editor.save(settings, state, file)?;
    }
    // Also if it had them, since what is running may have read it before that.
    let mut added = Added { is_changed, ..Added::default() };
    for reply in outgate_control::reload(state, &file.path, by) {
        let retry = settings.policy_command("policy reload");
        let Reloaded { policy, notes, .. } = reply.map_err(|error| {
            error.context(format!(
                "the policy is saved, but a running sandbox lacks it until `{retry}` succeeds"
            ))
        })?;
        added.notes.extend(notes);
        added.reloaded += usize::from(policy.is_some());
    }
    Ok(added)
}
