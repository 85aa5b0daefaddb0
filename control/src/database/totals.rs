//! The index of closed sandboxes' totals. It can be made again from their traces, and verification compares the two.
//! A change to how attempts are counted therefore needs a migration that empties it.
//!
//! The sandboxes of a batch often install the same packages, so each distinct list is stored, and later read, once.

use anyhow::Result;
use outgate_trace::{SandboxId, sha256_hex};
use rusqlite::{OptionalExtension, params};

use crate::Database;
use crate::evidence::totals::{ByKey, Outcomes, Overall, Totals};

/// A sandbox's row.
pub(crate) struct IndexedTotals {
    pub(crate) overall: Overall,
    /// The numbers of its lists of hosts, reasons, packages and tripwires.
    pub(crate) lists: [i64; 4],
}

impl Database {
    /// The caller holds a transaction.
    pub(crate) fn store_totals(&self, id: &SandboxId, totals: &Totals) -> Result<()> {
        let [hosts, reasons, packages, tripwires] = totals.lists().map(|list| self.store_list(list));
        self.connection.prepare_cached("INSERT OR REPLACE INTO totals VALUES (?, ?, ?, ?, ?, ?)")?.execute(
            params![
                id.as_str(),
                serde_json::to_string(&totals.overall)?,
                hosts?,
                reasons?,
                packages?,
                tripwires?
            ],
        )?;
        Ok(())
    }

    fn store_list(&self, list: &ByKey) -> Result<i64> {
        let rows = list.iter().map(|(key, counts)| (key, counts.allowed, counts.refused, counts.failed));
        let text = serde_json::to_string(&Vec::from_iter(rows))?;
        let digest = sha256_hex(text.as_bytes());
        self.connection
            .prepare_cached("INSERT OR IGNORE INTO total_lists (sha256, rows) VALUES (?, ?)")?
            .execute([&digest, &text])?;
        Ok(self
            .connection
            .prepare_cached("SELECT id FROM total_lists WHERE sha256 = ?")?
            .query_row([&digest], |row| row.get(0))?)
    }

    pub(crate) fn totals_of(&self, id: &str) -> Result<Option<IndexedTotals>> {
        let mut query = self.connection.prepare_cached(
            "SELECT overall, hosts, reasons, packages, tripwires FROM totals WHERE sandbox = ?",
        )?;
        let read = |row: &rusqlite::Row<'_>| {
            Ok((row.get::<_, String>(0)?, [row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?]))
        };
        let Some((overall, lists)) = query.query_row([id], read).optional()? else { return Ok(None) };
        Ok(Some(IndexedTotals { overall: serde_json::from_str(&overall)?, lists }))
    }

    /// Whether the index has these totals for the sandbox.
    pub(crate) fn has_totals(&self, indexed: &IndexedTotals, totals: &Totals) -> Result<bool> {
        let mut lists = Vec::new();
        for number in indexed.lists {
            let mut rows = Vec::new();
            self.read_list(number, |key, outcomes| rows.push((key.to_owned(), outcomes)))?;
            lists.push(rows);
        }
        let wanted = totals.lists().map(|list| Vec::from_iter(list.clone()));
        Ok(indexed.overall == totals.overall && lists == wanted)
    }

    pub(crate) fn read_list(&self, number: i64, mut each: impl FnMut(&str, Outcomes)) -> Result<()> {
        let text: String = self
            .connection
            .prepare_cached("SELECT rows FROM total_lists WHERE id = ?")?
            .query_row([number], |row| row.get(0))?;
        for (key, allowed, refused, failed) in serde_json::from_str::<Vec<(String, _, _, _)>>(&text)? {
            each(&key, Outcomes { allowed, refused, failed });
        }
        Ok(())
    }
}
