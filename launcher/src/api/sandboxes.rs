//! The API's routes that open, list, switch, mark, close, stop and resume sandboxes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Component, PathBuf};

use anyhow::{Result, bail};
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use outgate_control::{
    BadInput, Conflict, Database, KnownBy, NewSandbox, Recording, RecordingSource, SandboxStatus, Selection,
    Switched,
};
use outgate_link::SandboxRules;
use outgate_pkg_broker::Listing;
use outgate_policy::{DEFAULT_PROFILE, TaskRules};
use outgate_trace::SandboxId;
use serde::Deserialize;
use serde_json::json;

use super::Shared;
use super::pod::{Agent, PodDraft};
use super::reply::{
    ApiResult, Body, Id, JSON, Lifetime, Note, Operator, Parameters, aside, at_once, json, typed,
};
use crate::config::own_pins;
use crate::recording::RecordingPlan;
use outgate_control::Filter;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Open {
    id: Option<SandboxId>,
    profile: Option<String>,
    #[serde(default)]
    allow: Vec<toml::Table>,
    #[serde(default)]
    only_allowed: bool,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    ttl: Option<Lifetime>,
    #[serde(default)]
    addresses: Vec<IpAddr>,
    /// Their contents, by name. An operator on another machine must not name this one's files.
    #[serde(default)]
    lockfiles: BTreeMap<PathBuf, String>,
    #[serde(default)]
    offline: bool,
    #[serde(default)]
    record: bool,
    /// A sandbox of this state folder. An operator on another machine must not name this one's files.
    replay: Option<SandboxId>,
    #[serde(default)]
    claim: bool,
    /// It implies `claim`.
    pod: Option<Agent>,
}

pub(super) async fn open(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Body(new): Body<Open>,
) -> ApiResult {
    aside(move || {
        let Open {
            id,
            profile,
            allow,
            only_allowed,
            labels,
            ttl,
            addresses,
            lockfiles,
            offline,
            record,
            replay,
            claim,
            pod,
        } = new;
        let profile = profile.unwrap_or(DEFAULT_PROFILE.to_owned());
        let ttl = ttl.map(|ttl| ttl.0);
        let draft = pod.map(|agent| PodDraft::new(&reloader, &profile, agent)).transpose()?;
        let (pins, lockfiles) = own_pins(&read(&reloader.state, &lockfiles)?);
        let id = id.map_or_else(SandboxId::generate, Ok)?;
        let replayed = replay
            .map(|id| Recording::open(&reloader.state, &RecordingSource::Sandbox(id), None))
            .transpose()?;
        let recording = RecordingPlan::of(&reloader.state, &id, record, replayed)?;
        let new = NewSandbox {
            id: Some(id),
            rules: SandboxRules { profile, task: TaskRules { rules: allow, is_exclusive: only_allowed } },
            detail: recording.detail(),
            labels,
            ttl,
            addresses,
            pins,
            lockfiles,
            is_offline: offline,
            known_by: if claim || draft.is_some() { KnownBy::Claim } else { KnownBy::Token },
        };
        let opened = outgate_control::open(&reloader.state, &reloader.instance, new, &operator.says(None))?;
        recording.hand_over();
        let mut answer = json!(opened);
        if let Some(draft) = draft {
            answer["pod"] = draft.finish(&opened);
        }
        Ok((StatusCode::CREATED, json(&answer)?).into_response())
    })
    .await
}

/// In a folder of their own, which their includes can't leave.
fn read(state: &outgate_control::State, lockfiles: &BTreeMap<PathBuf, String>) -> Result<Listing> {
    if lockfiles.is_empty() {
        return Ok(Listing::default());
    }
    let scratch = state.scratch()?;
    let mut paths = Vec::new();
    for (name, text) in lockfiles {
        let path = scratch.path().join(name);
        let written = match name.components().all(|part| matches!(part, Component::Normal(_))) {
            true => std::fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| std::fs::write(&path, text)),
            false => Err(std::io::ErrorKind::InvalidFilename.into()),
        };
        match written {
            Err(error) if error.kind() != std::io::ErrorKind::StorageFull => {
                bail!(BadInput(format!(
                    "{name:?} can't be a lockfile's name; use a relative path with no `..`"
                )))
            }
            written => written.map(|()| paths.push(path))?,
        }
    }
    let within = format!("{}/", scratch.path().display());
    let listing = Listing::read(&paths, &[scratch.path().to_owned()]);
    let mut listing = listing.map_err(|error| BadInput(error.to_string().replace(&within, "")))?;
    let as_named =
        |(path, bytes): (PathBuf, _)| (path.strip_prefix(scratch.path()).unwrap_or(&path).to_owned(), bytes);
    listing.files = std::mem::take(&mut listing.files).into_iter().map(as_named).collect();
    Ok(listing)
}

pub(super) async fn list(
    State(reloader): Shared,
    Parameters(wanted): Parameters<Vec<(String, String)>>,
) -> ApiResult {
    aside(move || {
        let mut filter = Filter::default();
        for (key, value) in &wanted {
            match (key.as_str(), value.split_once('='), serde_json::from_value(json!(value))) {
                ("label", Some((key, value)), _) => filter.labels.push((key.to_owned(), value.to_owned())),
                ("status", _, Ok(status)) if filter.status.is_none() => filter.status = Some(status),
                _ => bail!(BadInput(
                    "filter by label=KEY=VALUE, or by status=open, closed, paused or abandoned".to_owned()
                )),
            }
        }
        json(&Database::open(&reloader.state)?.list(&filter)?)
    })
    .await
}

pub(super) async fn show(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || json(&Database::require(&reloader.state, &id)?)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Switch {
    profile: String,
    #[serde(default)]
    allow: Vec<toml::Table>,
    #[serde(default)]
    only_allowed: bool,
    kill_since: Option<String>,
}

pub(super) async fn switch(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id,
    Body(to): Body<Switch>,
) -> ApiResult {
    aside(move || {
        let rules = SandboxRules {
            profile: to.profile,
            task: TaskRules { rules: to.allow, is_exclusive: to.only_allowed },
        };
        outgate_control::switch_profile(
            &reloader.state,
            &id,
            rules,
            to.kill_since.as_deref(),
            &operator.says(None),
        )?;
        Ok(StatusCode::NO_CONTENT.into_response())
    })
    .await
}

pub(super) async fn processes(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        let is_open = Database::require(&reloader.state, &id)?.status == SandboxStatus::Open;
        let Some(found) = outgate_control::processes_of(&reloader.state, &id)?.filter(|_| is_open) else {
            bail!(Conflict(format!(
                "only the processes of an open sandbox of `run` or `attach` can be seen, and {id} is none"
            )));
        };
        json(&Vec::from_iter(found.iter().map(|process| json!({ "pid": process.pid, "name": process.name }))))
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mark {
    step: String,
}

pub(super) async fn mark(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id,
    Body(mark): Body<Mark>,
) -> ApiResult {
    aside(move || {
        outgate_control::mark(&reloader.state, &id, &mark.step, &operator.says(None))?;
        Ok(StatusCode::NO_CONTENT.into_response())
    })
    .await
}

pub(super) async fn close(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id,
    Body(Note { note }): Body<Note>,
) -> ApiResult {
    aside(move || Ok(typed(JSON, outgate_control::close(&reloader.state, &id, &operator.says(note))?))).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SandboxSelector {
    id: Option<SandboxId>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    all: bool,
    note: Option<String>,
}

pub(super) async fn stop(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Body(which): Body<SandboxSelector>,
) -> ApiResult {
    at_once(move || stop_or_resume(&reloader.state, which, true, operator)).await
}

pub(super) async fn resume(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Body(which): Body<SandboxSelector>,
) -> ApiResult {
    aside(move || stop_or_resume(&reloader.state, which, false, operator)).await
}

fn stop_or_resume(
    state: &outgate_control::State,
    which: SandboxSelector,
    stops: bool,
    operator: Operator,
) -> Result<axum::response::Response> {
    let selection = match (which.id, which.labels.is_empty(), which.all) {
        (Some(id), true, false) => Selection::One(id),
        (None, false, false) => Selection::Labelled(which.labels),
        (None, true, true) => Selection::All,
        _ => bail!(BadInput("give exactly one of `id`, `labels` and `all`".to_owned())),
    };
    let change = if stops { outgate_control::stop } else { outgate_control::resume };
    let Switched { sandboxes, mut failures } = change(state, &selection, &operator.says(which.note));
    failures.pop().map_or(Ok(()), Err)?;
    if let (Selection::One(id), true) = (&selection, sandboxes.is_empty()) {
        Database::require(state, id)?;
    }
    let row = |(id, is_running)| json!({ "sandbox": id, "stopped": stops, "running": is_running });
    json(&Vec::from_iter(sandboxes.into_iter().map(row)))
}
