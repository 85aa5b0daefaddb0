//! Finds sandboxes by label and status, at a cost that doesn't grow with those that don't match.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use outgate_trace::timestamp;
use rusqlite::params_from_iter;

use super::sandboxes::{SELECT, record};
use crate::{Database, Kind, Record, SandboxStatus};

/// The conditions that a listed sandbox must all meet.
#[derive(Default)]
pub struct Filter {
    pub labels: Vec<(String, String)>,
    pub status: Option<SandboxStatus>,
    /// Leaves out those that ended for good before this.
    pub ended_since: Option<SystemTime>,
}

/// An indexed query for the IDs that meet one condition, with its parameters.
type Index = (&'static str, Vec<String>);

impl Filter {
    fn indexes(&self) -> Vec<Index> {
        let by_label = "SELECT sandbox FROM labels WHERE key = ? AND value = ?";
        let mut all = Vec::from_iter(
            self.labels.iter().map(|(key, value)| (by_label, vec![key.clone(), value.clone()])),
        );
        match self.status {
            Some(SandboxStatus::Open | SandboxStatus::Abandoned) => {
                all.push(("SELECT id FROM sandboxes WHERE sealed = 0", Vec::new()))
            }
            Some(SandboxStatus::Paused) => {
                all.push(("SELECT id FROM sandboxes WHERE ended IS NULL", Vec::new()))
            }
            Some(SandboxStatus::Closed) | None => {}
        }
        let recent = "SELECT id FROM sandboxes WHERE ended IS NULL UNION ALL SELECT id FROM sandboxes WHERE ended >= ?";
        all.extend(self.ended_since.map(|time| (recent, vec![timestamp(time)])));
        all
    }

    fn admits(&self, record: &Record) -> bool {
        let ended = record.ended.as_ref().zip(self.ended_since);
        has_labels(&record.labels, self.labels.iter().map(|(key, value)| (key, value)))
            && self.status.is_none_or(|status| status == record.status)
            && ended.is_none_or(|(ended, since)| *ended >= timestamp(since))
    }
}

pub(crate) fn has_labels<'a>(
    labels: &BTreeMap<String, String>,
    mut wanted: impl Iterator<Item = (&'a String, &'a String)>,
) -> bool {
    wanted.all(|(key, value)| labels.get(key) == Some(value))
}

impl Database {
    /// The oldest first. An appliance's own trace is no sandbox, and is left out.
    pub fn list(&self, filter: &Filter) -> Result<Vec<Record>> {
        let (condition, values) = match self.narrowest(filter.indexes())? {
            Some((ids, values)) => (format!("WHERE sandboxes.id IN ({ids})"), values),
            None => Default::default(),
        };
        let mut query = self.connection.prepare(&format!("{SELECT} {condition}"))?;
        let mut found: Vec<_> = query
            .query_map(params_from_iter(values), |row| record(row, &self.state))?
            .collect::<Result<_, _>>()?;
        found.retain(|record| record.kind != Kind::Appliance.name() && filter.admits(record));
        found.sort_by(|a, b| a.opened.cmp(&b.opened));
        Ok(found)
    }

    /// The one with the fewest sandboxes, give or take. None is counted much further than that one.
    fn narrowest(&self, mut indexes: Vec<Index>) -> Result<Option<Index>> {
        let mut limit: i64 = 256;
        while indexes.len() > 1 {
            for (position, (ids, values)) in indexes.iter().enumerate() {
                let query = format!("SELECT count(*) FROM ({ids} LIMIT {limit})");
                if self.connection.query_row(&query, params_from_iter(values), |row| row.get::<_, i64>(0))?
                    < limit
                {
                    return Ok(Some(indexes.swap_remove(position)));
                }
            }
            limit *= 4;
        }
        Ok(indexes.pop())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;
    use crate::State;

    /// How many hundreds of SQLite's instructions each filter takes, beside so many old sandboxes of one batch.
    fn work(closed: usize) -> Vec<u64> {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(&State::create(folder.path()).unwrap()).unwrap();
        let rows = format!(
            r#"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {closed})
            INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, sealed, ended)
                SELECT 's' || i, 'run', 'p', json_object('batch', 'old', 'task', 't' || i), '2001', 'k', 1, '2001' FROM n;
            INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, sealed)
                VALUES ('live', 'up', 'p', '{{"batch":"old","task":"new"}}', '2002', 'k', 0)"#
        );
        database.connection.execute_batch(&rows).unwrap();
        let steps = Arc::new(AtomicU64::new(0));
        let counted = steps.clone();
        database
            .connection
            .progress_handler(100, Some(move || counted.fetch_add(1, Relaxed) == u64::MAX))
            .unwrap();
        let label = |key: &str, value: &str| (key.to_owned(), value.to_owned());
        let batch = || vec![label("batch", "old")];
        let filters = [
            Filter { labels: vec![label("batch", "old"), label("task", "new")], ..Filter::default() },
            Filter { labels: batch(), status: Some(SandboxStatus::Abandoned), ..Filter::default() },
            Filter { labels: batch(), ended_since: Some(SystemTime::now()), ..Filter::default() },
            Filter { ended_since: Some(SystemTime::now()), ..Filter::default() },
        ];
        let measure = |filter| {
            let ids = Vec::from_iter(database.list(filter).unwrap().into_iter().map(|record| record.id));
            assert_eq!(ids, ["live"]);
            steps.swap(0, Relaxed)
        };
        filters.iter().map(measure).collect()
    }

    #[test]
    fn old_sandboxes_add_no_work() {
        assert_eq!(work(30_000), work(1000));
    }
}
