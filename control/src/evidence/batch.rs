//! Answers questions over many sandboxes: from the index for those that have closed, and from the trace for the others.

use std::collections::HashMap;

use anyhow::Result;
use outgate_trace::{LogError, SandboxId};
use serde::{Deserialize, Serialize};

use super::receipt::Receipt;
use super::totals::{Outcomes, Overall, Totals};
use crate::{Database, Filter, Record, SandboxStatus, State};

/// How many sandboxes from before the index are added to it in one transaction.
const INDEXED_AT_ONCE: usize = 200;

/// What the rows of a summary are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    Host,
    Reason,
    Package,
    Tripwire,
    Sandbox,
}

/// One row of a summary.
#[derive(Debug, Default, Serialize)]
pub struct SummaryRow {
    pub key: String,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    /// How many sandboxes have this key.
    pub sandboxes: u64,
}

/// The sandboxes that meet a filter, with their totals.
#[derive(Default)]
pub struct Batch {
    /// Oldest first. The figures are missing for one whose trace can't be read.
    pub sandboxes: Vec<(Record, Option<Overall>)>,
    database: Option<Database>,
    /// For each list of [`Totals`]: how many sandboxes have each stored one.
    indexed: [HashMap<i64, u64>; 4],
    /// The same for the sandboxes that the index lacks, already summed.
    unindexed: [Rows; 4],
}

#[derive(Clone, Default)]
struct Rows(HashMap<String, (Outcomes, u64)>);

impl Rows {
    fn add(&mut self, key: &str, outcomes: Outcomes, sandboxes: u64) {
        let row = match self.0.get_mut(key) {
            Some(row) => row,
            None => self.0.entry(key.to_owned()).or_default(),
        };
        row.0.add(outcomes, sandboxes);
        row.1 += sandboxes;
    }
}

impl Batch {
    pub fn read(state: &State, filter: &Filter) -> Result<Self> {
        let Some(database) = Database::existing(state)? else { return Ok(Self::default()) };
        let records = database.list(filter)?;
        Self::of(state, database, records)
    }

    /// The same for sandboxes that have been chosen already, in their order.
    pub fn of(state: &State, database: Database, records: Vec<Record>) -> Result<Self> {
        let mut batch = Self::default();
        let mut to_index = Vec::new();
        for record in records {
            let overall = match database.totals_of(&record.id)? {
                Some(indexed) => {
                    for (uses, list) in batch.indexed.iter_mut().zip(indexed.lists) {
                        *uses.entry(list).or_default() += 1;
                    }
                    Some(indexed.overall)
                }
                None => read_totals(state, &record).map(|(id, totals)| {
                    let overall = batch.add_unindexed(&totals);
                    to_index.extend((record.status == SandboxStatus::Closed).then_some((id, totals)));
                    overall
                }),
            };
            batch.sandboxes.push((record, overall));
            if to_index.len() == INDEXED_AT_ONCE {
                index(&database, std::mem::take(&mut to_index));
            }
        }
        index(&database, to_index);
        Ok(Self { database: Some(database), ..batch })
    }

    fn add_unindexed(&mut self, totals: &Totals) -> Overall {
        for (rows, list) in self.unindexed.iter_mut().zip(totals.lists()) {
            list.iter().for_each(|(key, outcomes)| rows.add(key, *outcomes, 1));
        }
        totals.overall
    }

    /// The sandboxes whose figures are missing from every summary.
    pub fn unreadable(&self) -> impl Iterator<Item = &str> {
        self.sandboxes.iter().filter(|(_, overall)| overall.is_none()).map(|(record, _)| record.id.as_str())
    }

    /// The most refused first.
    pub fn summary(&self, grouping: Grouping) -> Result<Vec<SummaryRow>> {
        let mut rows = Rows::default();
        if grouping == Grouping::Sandbox {
            for (record, overall) in &self.sandboxes {
                overall.iter().for_each(|overall| rows.add(&record.id, overall.outcomes, 1));
            }
        } else if let Some(database) = &self.database {
            rows.clone_from(&self.unindexed[grouping as usize]);
            for (list, sandboxes) in &self.indexed[grouping as usize] {
                database.read_list(*list, |key, outcomes| rows.add(key, outcomes, *sandboxes))?;
            }
        }
        let row = |(key, (outcomes, sandboxes))| SummaryRow { key, outcomes, sandboxes };
        let mut rows = Vec::from_iter(rows.0.into_iter().map(row));
        let weight = |row: &SummaryRow| (row.outcomes.refused, row.outcomes.failed, row.outcomes.allowed);
        rows.sort_by(|a, b| weight(b).cmp(&weight(a)).then_with(|| a.key.cmp(&b.key)));
        Ok(rows)
    }
}

fn read_totals(state: &State, record: &Record) -> Option<(SandboxId, Totals)> {
    let id: SandboxId = record.id.parse().ok()?;
    let has_trace = state.evidence().file(outgate_trace::Role::Control, &id).exists();
    let receipt =
        Receipt::as_of_now(state, &id, None).or_log("a trace can't be summed").filter(|_| has_trace)?;
    Some((id, receipt.totals))
}

/// The answer doesn't depend on this, so a database that can't be written is no failure.
fn index(database: &Database, closed: Vec<(SandboxId, Totals)>) {
    if !closed.is_empty() {
        let store = || closed.iter().try_for_each(|(id, totals)| database.store_totals(id, totals));
        database.together(store).or_log("some totals were not indexed");
    }
}
