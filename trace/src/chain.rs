//! Walks a trace file, checking each link.

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};

use crate::events::FORMAT_VERSION;
use crate::{Event, Role, SandboxId, sha256_hex};

/// Above any real event: the largest holds a command line, which Linux limits to a few MiB.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// How far a chain has got: its number of lines, and the SHA-256 of the last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub seq: u64,
    pub hash: String,
}

impl Default for Head {
    fn default() -> Self {
        Self { seq: 0, hash: "0".repeat(64) }
    }
}

impl Head {
    pub(crate) fn advance(&mut self, line: &[u8]) {
        *self = Self { seq: self.seq + 1, hash: sha256_hex(line) };
    }
}

/// The whole lines of a file. A last line with no newline was cut short by a crash.
pub(crate) struct Lines<R> {
    reader: R,
    line: Vec<u8>,
    pub(crate) whole_bytes: u64,
    pub(crate) torn_bytes: u64,
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(reader: R) -> Self {
        Self { reader, line: Vec::new(), whole_bytes: 0, torn_bytes: 0 }
    }

    pub(crate) fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let read = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)? as u64;
        match self.line.strip_suffix(b"\n") {
            Some(line) => {
                self.whole_bytes += read;
                Ok(Some(line))
            }
            // No writer made this, and no reader takes it for a line of theirs.
            None if read == MAX_LINE_BYTES => {
                self.whole_bytes += read;
                Ok(Some(&self.line))
            }
            None => {
                self.torn_bytes = read;
                Ok(None)
            }
        }
    }
}

impl<R: Seek> Lines<R> {
    /// Steps back over a torn line, which may be whole by the next read.
    pub(crate) fn retry(&mut self) -> io::Result<()> {
        self.reader.seek(SeekFrom::Start(self.whole_bytes)).map(drop)
    }
}

/// The one problem that a power loss can cause. It leaves no whole event that is out of its place.
pub(crate) const NOT_AN_EVENT: &str = "this line is not an event";

/// Checks that `line` is the one that comes after `head`, and moves `head` past it.
pub(crate) fn follow(head: &mut Head, line: &[u8], role: Role, sandbox: &SandboxId) -> Result<Event, String> {
    let event: Event = serde_json::from_slice(line).map_err(|_| NOT_AN_EVENT.to_owned())?;
    if event.v != FORMAT_VERSION {
        return Err(format!("this event has format {}, and this Outgate reads {FORMAT_VERSION}", event.v));
    }
    if event.broker != role || event.sandbox != *sandbox {
        return Err(format!("this event belongs to {} of {}", event.broker, event.sandbox));
    }
    if event.seq != head.seq + 1 {
        return Err(format!("this is event {}: a line was removed, added or moved", event.seq));
    }
    if event.prev != head.hash {
        return Err(format!("this line doesn't chain to line {}: one of the two was edited", head.seq));
    }
    head.advance(line);
    Ok(event)
}
