//! The console's routes that list, show, stop and resume sandboxes, and group their refusals.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use axum::extract::State;
use axum::response::Response;
use outgate_control::{
    BadInput, Batch, Database, Filter, Record, SandboxStatus, Selection, Summary, Switched, account_of,
};
use outgate_trace::{EventKind, Role, SandboxId, sha256_hex};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Console, Shared, shown};
use crate::api::reply::{ApiResult, Body, Id, Note, Parameters, aside, at_once};
use crate::settings::{PolicyFile, SandboxPolicy};

const PAGE: usize = 50;
/// The page of refusals reads the traces of this many sandboxes.
const MAX_READ: usize = 50;
const MAX_GROUPS: usize = 200;
const MAX_TARGETS: usize = 5;

/// The filter of a page.
#[derive(Deserialize)]
pub(super) struct Wanted {
    /// Words: each is `KEY=VALUE` for a label, or else a part of the ID.
    #[serde(default)]
    search: String,
    #[serde(default)]
    state: String,
    #[serde(default)]
    page: usize,
}

impl Wanted {
    /// The newest first.
    fn records(&self, database: &Database) -> Result<Vec<Record>> {
        let (labels, words): (Vec<_>, Vec<_>) =
            self.search.split_whitespace().partition(|word| word.contains('='));
        let labels = labels
            .into_iter()
            .map(crate::options::label)
            .collect::<Result<_, _>>()
            .map_err(|advice| BadInput(advice.to_owned()))?;
        let status = serde_json::from_value::<SandboxStatus>(json!(self.state)).ok();
        let mut records = database.list(&Filter { labels, status, ended_since: None })?;
        records.retain(|record| {
            words.iter().all(|word| record.id.contains(word)) && (self.state != "stopped" || record.stopped)
        });
        records.reverse();
        Ok(records)
    }
}

pub(super) async fn list(State(console): Shared, Parameters(wanted): Parameters<Wanted>) -> ApiResult {
    aside(move || {
        let database = Database::open(&console.state)?;
        let records = wanted.records(&database)?;
        let total = records.len();
        let page = records.into_iter().skip(wanted.page.saturating_mul(PAGE)).take(PAGE).collect();
        let rows = Batch::of(&console.state, database, page)?.sandboxes.into_iter();
        let rows = Vec::from_iter(rows.map(|(record, counts)| json!({ "record": record, "counts": counts })));
        shown(json!({ "total": total, "page_size": PAGE, "rows": rows }))
    })
    .await
}

/// The policy that the sandbox last had, if its file still holds that.
pub(super) fn policy_of(console: &Console, id: &SandboxId) -> Option<PolicyFile> {
    let SandboxPolicy { settings, sha256, .. } = console.settings.of_sandbox(&console.state, id).ok()?;
    let file = settings.policy.is_file().then(|| settings.read_policy_quietly().ok())??;
    (sha256 == sha256_hex(&file.bytes)).then_some(file)
}

pub(super) async fn show(State(console): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        let state = &console.state;
        let record = Database::require(state, &id)?;
        record.check_not_purged(state)?;
        let file = policy_of(&console, &id);
        let profile = file.as_ref().and_then(|file| file.policy.profile(&record.profile).ok());
        let account = account_of(state, &id, profile.map(|profile| &**profile), record.status == SandboxStatus::Closed)?;
        let rules = profile.into_iter().flat_map(|profile| &profile.rules);
        let token_limits = BTreeMap::from_iter(rules.filter_map(|rule| Some((&rule.id, rule.max_tokens?))));
        let mut own_events = state.evidence().events(&id, &[Role::Control])?.map_while(Result::ok);
        let command = own_events.find(|event| event.kind() == EventKind::SandboxStart).map(|event| event.target);
        let mut groups = RefusalGroups::default();
        groups.add(&console, &id)?;
        let parts = ["channels", "counts", "rules", "learn", "exit_code"].map(|key| (key, &account[key]));
        shown(json!({ "record": record, "account": BTreeMap::from(parts), "token_limits": token_limits, "command": command, "refusals": groups.rows() }))
    })
    .await
}

/// Refusals with the same reason and remedy.
#[derive(Default)]
struct RefusalGroups(BTreeMap<(String, String), RefusalGroup>);

#[derive(Default, serde::Serialize)]
struct RefusalGroup {
    is_failure: bool,
    message: String,
    count: u64,
    /// The first few.
    targets: BTreeSet<String>,
    sandboxes: BTreeSet<String>,
}

impl RefusalGroups {
    fn add(&mut self, console: &Console, id: &SandboxId) -> Result<()> {
        let refusals = Summary::read(&console.state, id)?.refusals;
        if refusals.is_empty() {
            return Ok(());
        }
        let own = console.settings.of_sandbox(&console.state, id);
        let settings = own.as_ref().map_or(&console.settings, |own| &own.settings);
        for refused in refusals {
            let group = self.0.entry((refused.reason.clone(), settings.remedy(&refused.fix))).or_default();
            group.is_failure = refused.outcome == outgate_trace::Outcome::Error;
            group.count += refused.count;
            group.sandboxes.insert(id.to_string());
            if group.targets.len() < MAX_TARGETS {
                group.targets.insert(crate::summary::subject(&refused).to_owned());
            }
            if group.message.is_empty() {
                group.message = refused.message;
            }
        }
        Ok(())
    }

    /// The most frequent first.
    fn rows(self) -> Value {
        let total = self.0.len();
        let mut groups = Vec::from_iter(self.0);
        groups.sort_by_key(|(_, group)| Reverse(group.count));
        let row = |((reason, fix), group)| json!({ "reason": reason, "fix": fix, "group": group });
        json!({ "total": total, "rows": Vec::from_iter(groups.into_iter().take(MAX_GROUPS).map(row)) })
    }
}

pub(super) async fn refusals(State(console): Shared, Parameters(wanted): Parameters<Wanted>) -> ApiResult {
    aside(move || {
        let records = wanted.records(&Database::open(&console.state)?)?;
        let mut groups = RefusalGroups::default();
        let ids = records.iter().take(MAX_READ).filter(|record| record.purged.is_none()).filter_map(|record| record.id.parse().ok());
        let unreadable = ids.filter(|id| groups.add(&console, id).is_err()).count();
        shown(json!({ "matching": records.len(), "read": records.len().min(MAX_READ), "unreadable": unreadable, "refusals": groups.rows() }))
    })
    .await
}

pub(super) async fn stop(State(console): Shared, Id(id): Id, Body(Note { note }): Body<Note>) -> ApiResult {
    at_once(move || {
        outcome(outgate_control::stop(&console.state, &Selection::One(id), &console.actor(note)), "stopped")
    })
    .await
}

pub(super) async fn resume(State(console): Shared, Id(id): Id, Body(Note { note }): Body<Note>) -> ApiResult {
    aside(move || {
        outcome(outgate_control::resume(&console.state, &Selection::One(id), &console.actor(note)), "resumed")
    })
    .await
}

fn outcome(Switched { sandboxes, mut failures }: Switched, verb: &str) -> Result<Response> {
    failures.pop().map_or(Ok(()), Err)?;
    let (id, _) = sandboxes
        .first_key_value()
        .ok_or_else(|| outgate_control::Conflict(format!("nothing was {verb}")))?;
    shown(json!({ "done": format!("{verb} {id}") }))
}
