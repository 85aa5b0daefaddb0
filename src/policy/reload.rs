//! `policy reload`.

use anyhow::Result;
use outgate_control::Reloaded;
use outgate_launcher::settings::{Settings, actor};

use crate::{CommandResult, output};

pub(super) fn run(settings: &Settings, note: Option<String>) -> Result<CommandResult> {
    let state = settings.read_state()?;
    let path = std::path::absolute(&settings.policy)?;
    let mut failures = Vec::new();
    let mut others = Vec::new();
    let mut count = 0;
    for reply in outgate_control::reload(&state, &path, &actor(note)) {
        match reply {
            Ok(Reloaded { policy: None, policy_file, .. }) => others.push(policy_file),
            Ok(reloaded) => {
                count += 1;
                // A reader that stops early must not hide a failure.
                if settings.json {
                    drop(output::json(&reloaded))
                } else {
                    outgate_launcher::console::report_reload(&reloaded)
                }
            }
            Err(error) => failures.push(error),
        }
    }
    if let Some(last) = failures.pop() {
        failures.iter().for_each(output::error);
        if outgate_control::is_bad_input(&last) {
            output::note(format_args!(
                "{} kept the old policy",
                output::count(failures.len() + 1, "instance")
            ));
        }
        return Err(last);
    }
    if count == 0 {
        output::note(format_args!(
            "nothing in {} is running with {}",
            state.root().display(),
            path.display()
        ));
        others.sort();
        others.dedup();
        for other in others.iter() {
            output::aside(format_args!("  one has --policy {}", other.display()));
        }
    }
    Ok(if count == 0 { CommandResult::No } else { CommandResult::Yes })
}
