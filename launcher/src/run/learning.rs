//! Writes the rules that a `run --learn` needed.

use std::io::Write;

use anyhow::{Context, Result};
use outgate_control::State;
use outgate_trace::SandboxId;

use crate::console::count;
use crate::settings::{PolicyFile, Settings};
use crate::suggest::Suggestions;

const LEARNED_FILE: &str = "outgate.learned.toml";

/// The summary's lines on what was learned, each with its label.
pub(super) fn save(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    id: &SandboxId,
) -> Vec<(&'static str, String)> {
    write(settings, state, file, id).unwrap_or_else(|error| {
        let command = settings.policy_command(&format!("policy suggest {id}"));
        crate::console::note(format_args!("{error:#}; `{command}` prints the rules"));
        Vec::new()
    })
}

fn write(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    id: &SandboxId,
) -> Result<Vec<(&'static str, String)>> {
    let found = Suggestions::read(&file.policy, state, id)?;
    let command = settings.policy_command(&format!("allow --from {id}"));
    let head = format!(
        "# The rules that sandbox {id} needed, beside those of the policy. It chose these hosts and paths, so read each.\n\
         # Then append them to the policy, or run: outgate allow --from {id}\n"
    );
    let text = found.lines().iter().fold(head, |text, line| text + line + "\n");
    let path = file.folder().join(LEARNED_FILE);
    // Whatever the sandbox left at that path, a link too, is replaced and not written through.
    let replace = || {
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut draft = tempfile::Builder::new().permissions(readable).tempfile_in(file.folder())?;
        draft.write_all(text.as_bytes())?;
        draft.persist(&path).map(drop).map_err(std::io::Error::from)
    };
    replace().with_context(|| format!("{} could not be written", path.display()))?;

    let shown = settings.policy.with_file_name(LEARNED_FILE);
    let mut lines =
        vec![("learned", format!("{}, in {}", count(found.rules.len(), "new rule"), shown.display()))];
    lines.extend(
        (found.left_out > 0).then(|| ("", format!("{} beyond the limit", count(found.left_out, "attempt")))),
    );
    lines.extend((!found.rules.is_empty()).then(|| ("", format!("read them, then: {command}"))));
    Ok(lines)
}
