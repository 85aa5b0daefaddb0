//! The table of how far each sandbox's trace has been sent to a collector.

use anyhow::Result;
use outgate_trace::SandboxId;
use rusqlite::params;

use super::Database;

impl Database {
    /// Notes that a trace is owed to `collector`. Returns its cursors as they were last stored, in JSON.
    pub(crate) fn begin_shipment(&self, id: &SandboxId, collector: &str) -> Result<String> {
        let upsert = "INSERT INTO shipments VALUES (?1, ?2, '{}', 0)
            ON CONFLICT DO UPDATE SET collector = ?2, settled = 0 RETURNING cursors";
        Ok(self.connection.query_row(upsert, [id.as_str(), collector], |row| row.get(0))?)
    }

    /// The sandboxes whose traces are still owed to `collector`.
    pub(crate) fn unsettled_shipments(&self, collector: &str) -> Result<Vec<SandboxId>> {
        self.select_ids("SELECT sandbox FROM shipments WHERE settled = 0 AND collector = ?", [collector])
    }

    /// `is_settled` says that all of a trace that has ended has been sent.
    pub(crate) fn advance_shipment(&self, id: &SandboxId, cursors: &str, is_settled: bool) -> Result<()> {
        let update = "UPDATE shipments SET cursors = ?, settled = ? WHERE sandbox = ?";
        self.connection.prepare_cached(update)?.execute(params![cursors, is_settled, id.as_str()])?;
        Ok(())
    }
}
