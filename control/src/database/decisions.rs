//! The table that has the digest of each signed decision, by which the removal of a chain's last lines is noticed.

use anyhow::Result;
use outgate_trace::{Head, SandboxId};
use rusqlite::params;

use crate::Database;

/// The database's digest of one line.
pub(crate) struct DecisionDigest {
    pub(crate) head: Head,
    /// Otherwise the line was about to be written, and a crash may have come between.
    pub(crate) is_written: bool,
}

impl Database {
    /// From line `first` on, in order.
    pub(crate) fn anchors(&self, id: &SandboxId, first: u64) -> Result<Vec<DecisionDigest>> {
        let mut query = self.connection.prepare_cached(
            "SELECT seq, sha256, is_written FROM decisions WHERE sandbox = ? AND seq >= ? ORDER BY seq",
        )?;
        let read = |row: &rusqlite::Row<'_>| {
            let head = Head { seq: row.get::<_, i64>(0)?.cast_unsigned(), hash: row.get(1)? };
            Ok(DecisionDigest { head, is_written: row.get(2)? })
        };
        Ok(query.query_map(params![id.as_str(), first.cast_signed()], read)?.collect::<Result<_, _>>()?)
    }

    pub(crate) fn set_anchor(&self, id: &SandboxId, head: &Head, is_written: bool) -> Result<()> {
        let values = params![id.as_str(), head.seq.cast_signed(), head.hash, is_written];
        self.connection
            .prepare_cached("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?, ?)")?
            .execute(values)?;
        Ok(())
    }
}
