//! Reads the events of many sandboxes in one order, from a position that a client can come back with.

use std::fmt;
use std::io;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use outgate_trace::{Evidence, Role, SandboxId};

use crate::database::segments::{Offsets, Segment};
use crate::{BadInput, Database, Filter, State};

/// A sandbox is looked at for this long after it has ended, since its end is stored a moment after its last event.
const ENDED_MARGIN: Duration = Duration::from_secs(10);

/// The position after one event: its segment's number, and how many events of that segment have been read.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cursor {
    segment: i64,
    read: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.segment, self.read)
    }
}

impl FromStr for Cursor {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let parse = |(segment, read): (&str, &str)| {
            Some(Self { segment: segment.parse().ok()?, read: read.parse().ok()? })
        };
        text.trim().split_once('-').and_then(parse).ok_or(BadInput(format!(
            "{text:?} is no event's ID; give the `id` of the last event that you got"
        )))
    }
}

/// The events of the sandboxes that have some labels.
pub struct EventFeed {
    database: Database,
    evidence: Evidence,
    filter: Filter,
    cursor: Cursor,
}

impl EventFeed {
    /// With no `after`, it begins with each sandbox's first event.
    pub fn open(state: &State, labels: Vec<(String, String)>, after: Option<Cursor>) -> Result<Self> {
        let database = Database::open(state)?;
        let cursor = after.unwrap_or_default();
        if cursor.segment > database.last_segment()? {
            bail!(BadInput(format!(
                "no event here has the ID {cursor}; it is another state folder's, so start without it"
            )));
        }
        Ok(Self {
            database,
            evidence: state.evidence(),
            filter: Filter { labels, ..Filter::default() },
            cursor,
        })
    }

    /// Shows `each` every event that has been written and not yet shown, as its line, with the position after it.
    pub fn read_on(&mut self, mut each: impl FnMut(Cursor, &[u8]) -> io::Result<()>) -> Result<()> {
        self.find_new_events()?;
        loop {
            let segments = self.database.segments_from(self.cursor.segment, &self.filter.labels)?;
            if segments.is_empty() {
                return Ok(());
            }
            for segment in segments {
                let skipped = if segment.number == self.cursor.segment { self.cursor.read } else { 0 };
                let mut read = 0;
                self.read_segment(&segment, |line| {
                    read += 1;
                    if read > skipped { each(Cursor { segment: segment.number, read }, line) } else { Ok(()) }
                })?;
                self.cursor = Cursor { segment: segment.number + 1, read: 0 };
            }
        }
    }

    fn find_new_events(&mut self) -> Result<()> {
        let started = SystemTime::now();
        let mut grown = Vec::new();
        for record in self.database.list(&self.filter)? {
            let Ok(id) = record.id.parse::<SandboxId>() else { continue };
            let known = self.database.segmented_to(&record.id)?;
            let mut ends: Offsets = known;
            for (end, role) in ends.iter_mut().zip(Role::ALL) {
                *end = self.evidence.flushed_end(&id, role, *end)?;
            }
            grown.extend((ends != known).then_some((record.id, ends)));
        }
        self.database.add_segments(&grown)?;
        self.filter.ended_since = Some(started - ENDED_MARGIN);
        Ok(())
    }

    /// Merges its chains by time, which gives the same order whenever it is read.
    fn read_segment(&self, segment: &Segment, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let id: SandboxId = segment.sandbox.parse().map_err(anyhow::Error::msg)?;
        let mut chains = Vec::new();
        for ((role, start), end) in Role::ALL.into_iter().zip(segment.starts).zip(segment.ends) {
            match (start < end).then(|| self.evidence.tail(&id, role, start)) {
                // Retention has just removed it.
                Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                Some(tail) => chains.push((tail?, end, None::<(String, Vec<u8>)>)),
                None => {}
            }
        }
        loop {
            for (tail, end, next) in chains.iter_mut() {
                if next.is_some() || tail.offset() >= *end {
                    continue;
                }
                *next = match tail.read() {
                    Ok(read) => read.map(|(event, line)| (event.time, line.to_vec())),
                    // One damaged trace must not hold up the events of every other sandbox.
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        *end = 0;
                        let notice = serde_json::json!({ "sandbox": id, "event": "trace.unreadable" });
                        Some((String::new(), notice.to_string().into_bytes()))
                    }
                    Err(error) => return Err(error.into()),
                };
            }
            let waiting = chains.iter_mut().map(|(_, _, next)| next).filter(|next| next.is_some());
            let Some((_, line)) = waiting
                .min_by(|a, b| a.as_ref().map(|a| &a.0).cmp(&b.as_ref().map(|b| &b.0)))
                .and_then(Option::take)
            else {
                return Ok(());
            };
            each(&line)?;
        }
    }
}
