//! The one order in which the events of all sandboxes are streamed. A chain has an order only of its own, so each
//! piece by which a sandbox's chains have grown is given a number here, once, when a stream first finds it.

use anyhow::Result;
use rusqlite::{OptionalExtension, params, params_from_iter};

use crate::Database;

/// A position in each of a sandbox's chains, in bytes and in the order of `Role::ALL`.
pub(crate) type Offsets = [u64; 5];

/// The events of one sandbox between two positions.
pub(crate) struct Segment {
    pub(crate) number: i64,
    pub(crate) sandbox: String,
    pub(crate) starts: Offsets,
    pub(crate) ends: Offsets,
}

impl Database {
    /// Where the sandbox's last segment ends.
    pub(crate) fn segmented_to(&self, sandbox: &str) -> Result<Offsets> {
        let mut query = self
            .connection
            .prepare_cached("SELECT ends FROM event_segments WHERE sandbox = ? ORDER BY id DESC LIMIT 1")?;
        let ends: Option<String> = query.query_row([sandbox], |row| row.get(0)).optional()?;
        Ok(ends.map(|ends| serde_json::from_str(&ends)).transpose()?.unwrap_or_default())
    }

    /// Gives each sandbox a segment up to these positions, unless another stream has got that far.
    pub(crate) fn add_segments(&self, grown: &[(String, Offsets)]) -> Result<()> {
        let add = || {
            for (sandbox, found) in grown {
                let starts = self.segmented_to(sandbox)?;
                let ends: Offsets = std::array::from_fn(|chain| found[chain].max(starts[chain]));
                if ends != starts {
                    let mut insert = self.connection.prepare_cached(
                        "INSERT INTO event_segments (sandbox, starts, ends) VALUES (?, ?, ?)",
                    )?;
                    insert.execute(params![
                        sandbox,
                        serde_json::to_string(&starts)?,
                        serde_json::to_string(&ends)?
                    ])?;
                }
            }
            Ok(())
        };
        // A number that a client has seen must not be given again after a power cut.
        if grown.is_empty() { Ok(()) } else { self.durably(|| self.together(add)) }
    }

    /// The highest number that has been given.
    pub(crate) fn last_segment(&self) -> Result<i64> {
        let query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'event_segments'";
        Ok(self.connection.query_row(query, [], |row| row.get(0))?)
    }

    /// The next few segments from `first` on, of the sandboxes that have all of `labels`.
    pub(crate) fn segments_from(&self, first: i64, labels: &[(String, String)]) -> Result<Vec<Segment>> {
        let has_label =
            " AND EXISTS (SELECT 1 FROM labels WHERE key = ? AND value = ? AND labels.sandbox = own.sandbox)";
        let query = format!(
            "SELECT id, sandbox, starts, ends FROM event_segments AS own WHERE id >= {first}{} ORDER BY id LIMIT 500",
            has_label.repeat(labels.len())
        );
        let read = |row: &rusqlite::Row<'_>| {
            let offsets = |column| anyhow::Ok(serde_json::from_str(&row.get::<_, String>(column)?)?);
            anyhow::Ok(Segment {
                number: row.get(0)?,
                sandbox: row.get(1)?,
                starts: offsets(2)?,
                ends: offsets(3)?,
            })
        };
        let values = labels.iter().flat_map(|(key, value)| [key, value]);
        self.connection.prepare(&query)?.query_and_then(params_from_iter(values), read)?.collect()
    }
}
