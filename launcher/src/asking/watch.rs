//! `approvals watch`: asks each question on this terminal as it comes.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use outgate_control::{Approval, ApprovalStatus, BadInput, Database, SandboxStatus, State, find_approval};
use outgate_policy::HoldKind;
use outgate_trace::{SandboxId, escape};

use super::keyboard::{Input, Keyboard};
use super::{answer, prompt};
use crate::settings::{Settings, actor};

pub(super) const INTERVAL: Duration = Duration::from_millis(100);

/// Whether an answer can still do anything. A release outlasts its sandbox.
pub(crate) fn is_answerable(database: &Database, question: &Approval) -> bool {
    let is_open = || {
        database
            .find(&question.sandbox)
            .is_ok_and(|found| found.is_some_and(|found| found.status == SandboxStatus::Open))
    };
    question.status == ApprovalStatus::Pending && (question.kind == HoldKind::Release || is_open())
}

/// The oldest of those.
pub(super) fn next_question(database: &Database, sandbox: Option<&SandboxId>) -> Result<Option<Approval>> {
    Ok(database.approvals(sandbox, false)?.into_iter().find(|question| is_answerable(database, question)))
}

pub(super) fn is_pending(state: &State, question: &Approval) -> bool {
    find_approval(state, &question.id).is_ok_and(|now| now.status == ApprovalStatus::Pending)
}

/// Returns at Ctrl-C or `q`.
pub fn watch(settings: &Settings, sandbox: Option<&SandboxId>) -> Result<()> {
    if !std::io::stdin().is_terminal() {
        bail!(BadInput("this asks on a terminal, and has none; in a script, use `approvals list --json` and `approvals approve`".to_owned()));
    }
    let state = settings.create_state()?;
    let database = Database::open(&state)?;
    // A signal must not leave the terminal raw.
    let mut signals =
        signal_hook::iterator::Signals::new([signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT])?;
    let keyboard = Keyboard::open()?;
    let say = |line: &str| write!(&keyboard.device, "{}\r\n", escape(line));
    say("outgate: waiting for questions; press q to stop")?;
    while signals.pending().next().is_none() {
        let Some(question) = next_question(&database, sandbox)? else {
            if matches!(keyboard.read_within(INTERVAL)?[..], [b'q' | 3]) {
                break;
            }
            continue;
        };
        say("")?;
        prompt::lines(&question).iter().try_for_each(|line| say(line))?;
        let mut is_armed = false;
        let mut has_choices = false;
        let outcome = loop {
            match keyboard.next(&question, &mut is_armed)? {
                _ if signals.pending().next().is_some() => return Ok(()),
                Input::Interrupt => return Ok(()),
                Input::Other(bytes) if bytes == b"q" => return Ok(()),
                Input::Answer(chosen) => {
                    break answer::give(settings, &state, &question.id, chosen, &actor(None));
                }
                _ if next_question(&database, Some(&question.sandbox))?.is_none()
                    || !is_pending(&state, &question) =>
                {
                    break Ok("that no longer needs an answer".to_owned());
                }
                Input::Nothing if !std::mem::replace(&mut has_choices, true) => {
                    say(&prompt::choices(&question))?
                }
                Input::Nothing | Input::Other(_) => {}
            }
        };
        say(&format!(
            "outgate: {}",
            outcome.unwrap_or_else(|error| format!("{error:#}").replace('\n', " "))
        ))?;
    }
    Ok(())
}
