//! Removes the traces whose retention has passed. The receipt stays, and so do the decisions and the ID.

use std::io::ErrorKind;

use anyhow::Result;
use outgate_trace::{Document, LogError, Role, SandboxId, ignore_missing};
use serde::Deserialize;

use crate::database::now;
use crate::{Database, Record, State};

/// The part of a receipt that says how long its trace is kept.
#[derive(Deserialize)]
struct Retention {
    v: u32,
    sandbox: String,
    keep_until: Option<String>,
}

/// Whether the sandbox's signed receipt lets its trace go by now. One of format 1 doesn't say, so the row decides.
pub(crate) fn has_passed(state: &State, record: &Record) -> bool {
    let signed = || {
        let text = std::fs::read(state.evidence().receipt_file(&record.id.parse().ok()?)).ok()?;
        Document::Receipt.open::<Retention>(&text, &record.public_key.parse().ok()?).ok()
    };
    signed().is_some_and(|receipt| {
        receipt.sandbox == record.id
            && (receipt.v == 1 || receipt.keep_until.is_some_and(|time| time <= now()))
    })
}

/// A trace stays for as long as it is evidence of a stop, the index of artifacts, or owed to a collector.
pub fn purge_traces(state: &State) -> Result<Vec<SandboxId>> {
    let Some(database) = Database::existing(state)? else { return Ok(Vec::new()) };
    let evidence = state.evidence();
    let mut purged = Vec::new();
    for id in database.due_for_purging()? {
        let mut folders = [state.artifacts().files(&id), state.artifacts().redacted(&id)].into_iter();
        if state.is_stopped(&id)
            || !database.find(&id)?.is_some_and(|record| has_passed(state, &record))
            || folders.any(|folder| folder.read_dir().is_ok_and(|mut files| files.next().is_some()))
        {
            continue;
        }
        // Said first, so that what a crash leaves of it is not taken for tampering.
        database.begin_purging(&id)?;
        for path in
            Role::ALL.map(|role| evidence.file(role, &id)).into_iter().chain([evidence.heads_file(&id)])
        {
            std::fs::remove_file(path)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        for role in Role::ALL {
            ignore_missing(std::fs::remove_dir_all(evidence.set_aside_folder(role, &id)))
                .or_log("set-aside evidence was not removed");
        }
        crate::remove_recording(state, &id)?;
        database.end_purging(&id)?;
        purged.push(id);
    }
    Ok(purged)
}
