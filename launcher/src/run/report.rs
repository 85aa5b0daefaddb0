//! How a run ended: the facts for its trace and receipt, and the same in words for its summary.

use std::path::Path;
use std::time::Duration;

use outgate_fence::{ControlGroup, Observations};
use outgate_policy::{HomeKind, Size};
use outgate_trace::{Detail, field};
use serde_json::json;

use super::choices::Choices;
use crate::console::count;
use crate::home::OwnFolder;
use crate::workspace::{Outcome, listed};

/// A program that starts a sandbox of its own, and how to tell it not to.
const NESTING_ADVICE: [(&str, &str); 3] = [
    ("codex", "start Codex with --sandbox danger-full-access"),
    ("claude", "set sandbox.enabled to false in Claude Code's settings"),
    ("chrom", "start Chromium with --no-sandbox"),
];

pub(super) struct Report<'a> {
    pub(super) choices: &'a Choices,
    pub(super) group: &'a ControlGroup,
    pub(super) home: &'a OwnFolder,
    pub(super) code: u8,
    pub(super) elapsed: Duration,
    pub(super) timed_out: bool,
    pub(super) seen: &'a Observations,
    /// `None` if the project's files could not be examined.
    pub(super) outcome: Option<&'a Outcome>,
}

/// The limits that are in force, for `sandbox.start`. One that isn't is null.
pub(super) fn limits_in_force(choices: &Choices, group: &ControlGroup) -> serde_json::Value {
    json!({
        "max_memory": group.limits_memory.then_some(choices.max_memory),
        "max_processes": limits_processes(group).then_some(choices.max_processes),
        "max_folder_bytes": choices.max_folder_bytes(),
        "control_group": group.limits_memory || group.limits_processes,
    })
}

/// The kernel doesn't hold the host's root to the limit that needs no control group.
pub(super) fn limits_processes(group: &ControlGroup) -> bool {
    let is_roots = |line: &str| line.split_whitespace().take(2).eq(["0", "0"]);
    let is_host_root = rustix::process::getuid().is_root()
        && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.lines().any(is_roots));
    group.limits_processes || !is_host_root
}

impl Report<'_> {
    pub(super) fn facts(&self) -> Detail {
        Detail::default()
            .with(field::EXIT_CODE, self.code)
            .with(field::DURATION_MS, self.elapsed.as_millis() as u64)
            .with(field::TIMED_OUT, self.timed_out)
            .with(field::EXPOSED, self.seen.exposed.as_ref().map(|path| path.to_string_lossy().into_owned()))
            .with(
                field::LIMITS_REACHED,
                Vec::from_iter(self.limits_reached().into_iter().map(|(name, _)| name.to_owned())),
            )
            .with(field::NESTED_SANDBOX, self.seen.nesting_programs.first().cloned())
            .with(field::DISCARDED, Vec::from_iter(self.discarded().into_iter().cloned()))
            .with(field::FILES, json!(self.outcome.map(|outcome| &outcome.files)))
            .with(field::GIT, self.outcome.map(|outcome| outcome.git_notes.clone()))
            .with(field::NOT_SAVED, self.outcome.map(|outcome| outcome.failures.clone()))
    }

    pub(super) fn headline(&self) -> String {
        let ending = match &self.seen.exposed {
            Some(path) => format!(
                "was killed, because the host replaced or removed {} and so lifted its protection,",
                path.display()
            ),
            None if self.timed_out => "was killed at its --ttl".to_owned(),
            None => format!("exited with {}", self.code),
        };
        format!("{ending} after {:.1?}", self.elapsed)
    }

    /// Each limit's name, and what to say of it.
    fn limits_reached(&self) -> Vec<(&'static str, String)> {
        let mut reached = Vec::new();
        if self.group.ran_out_of_memory() {
            let limit = Size(self.choices.max_memory);
            reached.push((
                "memory",
                format!("a process was killed at the memory limit of {limit}; raise --max-memory"),
            ));
        }
        if self.group.ran_out_of_processes() || (self.seen.reached_processes && limits_processes(self.group))
        {
            let limit = self.choices.max_processes;
            reached.push((
                "processes",
                format!("it reached the limit of {limit} processes and threads; raise --max-processes"),
            ));
        }
        if self.seen.filled_folders {
            let limit = Size(self.choices.max_folder_bytes());
            let text = format!(
                "it filled /tmp and the other in-memory folders, which hold {limit}; raise --max-memory, of which they get a third"
            );
            reached.push(("folders", text));
        }
        reached
    }

    /// What the command wrote that is now gone.
    fn discarded(&self) -> Vec<&String> {
        let in_home = self
            .outcome
            .filter(|_| self.choices.home == HomeKind::Fresh)
            .map(|outcome| &outcome.written_in_home);
        // Every JVM leaves this folder, which is nobody's work.
        let left_behind = self.seen.left_behind.iter().filter(|path| !path.starts_with("/tmp/hsperfdata_"));
        in_home.into_iter().flatten().chain(left_behind).collect()
    }

    /// The summary's lines about files and limits, each with its label.
    pub(super) fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::from_iter(self.limits_reached().into_iter().map(|(_, text)| ("limit", text)));
        if let Some(program) = self.seen.nesting_programs.first() {
            let is_involved =
                |name: &str| self.seen.nesting_programs.iter().any(|program| program.starts_with(name));
            let advice = NESTING_ADVICE.iter().find(|(name, _)| is_involved(name)).map(|(_, advice)| *advice);
            lines.push(("nested", format!("{program} could not start a sandbox of its own inside this one")));
            lines.push((
                "",
                format!(
                    "{}; Outgate's sandbox holds all the same",
                    advice.unwrap_or("turn its own sandbox off")
                ),
            ));
        }
        if let Some(Outcome { files, git_notes, written_in_home, failures, .. }) = self.outcome {
            if files.total() > 0 {
                lines.push(("files", format!("{} changed", count(files.total(), "file"))));
            }
            if !files.run_by_host.is_empty() {
                let more = if files.run_by_host_unlisted > 0 { ", and more that are not listed" } else { "" };
                lines.push((
                    "check",
                    format!(
                        "tools on the host may run these by themselves: {}{more}",
                        listed(files.run_by_host.iter().cloned())
                    ),
                ));
            }
            lines.extend(git_notes.iter().map(|note| ("git", note.clone())));
            lines.extend(failures.iter().map(|failure| ("FAILED", failure.clone())));
            if !failures.is_empty() {
                lines.push((
                    "",
                    "nothing is lost; put that right, and the next run here finishes the work".to_owned(),
                ));
            }
            let in_home: Vec<_> = written_in_home
                .iter()
                .filter(|path| Path::new(path).parent() == Some(&self.home.target))
                .cloned()
                .collect();
            if self.choices.home == HomeKind::Project && !in_home.is_empty() {
                lines.push((
                    "home",
                    format!(
                        "it wrote {} in its own home, which is {}",
                        listed(in_home.into_iter()),
                        self.home.store.display()
                    ),
                ));
            }
        }
        if !self.discarded().is_empty() {
            lines.push((
                "lost",
                format!("discarded with the sandbox: {}", listed(self.discarded().into_iter().cloned())),
            ));
        }
        lines
    }
}
