//! The console's route for a sandbox's latest events.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};

use axum::extract::State;
use outgate_control::Database;
use outgate_trace::{Event, Evidence, Role, SandboxId};
use serde::Deserialize;
use serde_json::json;

use super::{Shared, shown};
use crate::api::reply::{ApiResult, Id, Parameters, aside};

/// Of each chain, only this much of the end is read, however long it is.
const TAIL_BYTES: u64 = 256 << 10;
const MAX_EVENTS: usize = 300;

#[derive(Deserialize)]
pub(super) struct Position {
    /// Where each chain had got to in the last answer, with commas between.
    #[serde(default)]
    after: String,
}

pub(super) async fn events(
    State(console): Shared,
    Id(id): Id,
    Parameters(Position { after }): Parameters<Position>,
) -> ApiResult {
    aside(move || {
        Database::require(&console.state, &id)?.check_not_purged(&console.state)?;
        let evidence = console.state.evidence();
        let mut known = after.split(',').map(|offset| offset.parse().unwrap_or(0));
        let mut events = Vec::new();
        let mut ends = Vec::new();
        let mut has_gap = false;
        for role in Role::ALL {
            let read = ChainEnd::read(&evidence, &id, role, known.next().unwrap_or(0))?;
            has_gap |= read.has_gap;
            ends.push(read.end.to_string());
            events.extend(read.events);
        }
        events.sort_by(|a, b| a.time.cmp(&b.time));
        let skipped = events.len().saturating_sub(MAX_EVENTS);
        shown(json!({ "events": events[skipped..], "after": ends.join(","), "has_gap": has_gap || skipped > 0 }))
    })
    .await
}

/// The newest events of one chain.
struct ChainEnd {
    events: Vec<Event>,
    end: u64,
    /// Whether some after the known position were left out.
    has_gap: bool,
}

impl ChainEnd {
    fn read(evidence: &Evidence, id: &SandboxId, role: Role, known: u64) -> io::Result<Self> {
        let mut file = match File::open(evidence.file(role, id)) {
            // A broker makes it when it first serves the sandbox.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self { events: Vec::new(), end: known, has_gap: false });
            }
            opened => BufReader::new(opened?),
        };
        let length = file.get_ref().metadata()?.len();
        let mut start = known;
        if length.saturating_sub(known) > TAIL_BYTES {
            start = file.seek(SeekFrom::Start(length - TAIL_BYTES))? + file.skip_until(b'\n')? as u64;
        }
        let mut tail = evidence.tail(id, role, start)?;
        let mut events = Vec::new();
        while tail.offset() < length
            && let Some((event, _)) = tail.read()?
        {
            events.push(event);
        }
        Ok(Self { events, end: tail.offset(), has_gap: start > known })
    }
}
