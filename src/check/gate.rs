//! `check --gate`.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fixtures::{Case, Row, Verdict};
use rustix::process::{geteuid, getuid};

use super::inside::Inside;
use super::results;
use crate::CommandResult;
use crate::cli::{Check, CheckFormat};
use crate::output::{self, count};

const GATE_TIMEOUT: Duration = Duration::from_secs(30);
const GATE_PAUSE: Duration = Duration::from_secs(1);

/// A network policy can take hold a moment after its pod starts, so a leak is tried again too.
pub(super) fn run(options: &Check, cases: &[Case], format: CheckFormat) -> Result<CommandResult> {
    if let Some(why) = options.unprivileged.then(privilege).transpose()?.flatten() {
        output::note(format_args!(
            "{why}, so it could get round a fence of rules on users; the agent must not start"
        ));
        return Ok(CommandResult::No);
    }
    let inside = Inside::read(options)?;
    let brokers = inside.brokers(options)?;
    let started = Instant::now();
    let timeout = options.wait.unwrap_or(GATE_TIMEOUT);
    let is_proven = |rows: &Vec<Row>| !rows.is_empty() && rows.iter().all(|row| row.result == Verdict::Pass);
    let found = loop {
        let found = outgate_fixtures::gate(cases, &brokers, &options.node)?;
        if found.as_ref().is_ok_and(is_proven) || started.elapsed() + GATE_PAUSE > timeout {
            break found;
        }
        std::thread::sleep(GATE_PAUSE);
    };
    match (found, options.command.split_first()) {
        (Ok(rows), Some((program, arguments))) if is_proven(&rows) => {
            output::note(format_args!("the fence held against {}", count(rows.len(), "case")));
            let error = std::process::Command::new(program).args(arguments).envs(inside.for_command()).exec();
            bail!(BadInput(format!("{} could not be started: {error}", program.display())))
        }
        (Ok(rows), _) if is_proven(&rows) => results::print(&rows, format).map(|()| CommandResult::Yes),
        (found, _) => {
            _ = found.map(|rows| results::print(&rows, format)).map_err(output::note);
            output::note("the fence is not proven, so the agent must not start");
            Ok(CommandResult::No)
        }
    }
}

fn privilege() -> Result<Option<&'static str>> {
    let held = rustix::thread::capabilities(None)?;
    let faults = [
        (getuid().is_root() || geteuid().is_root(), "this process is root (set runAsUser)"),
        (!(held.permitted | held.inheritable).is_empty(), "this process has capabilities (drop ALL)"),
        (
            !rustix::thread::no_new_privs()?,
            "this process can gain privileges (set allowPrivilegeEscalation: false)",
        ),
    ];
    Ok(faults.into_iter().find(|(is_so, _)| *is_so).map(|(_, why)| why))
}
