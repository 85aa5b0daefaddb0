//! The console's routes for artifacts. No file's bytes are ever served: a confined worker makes the preview's text.

use std::path::PathBuf;

use anyhow::{Result, bail};
use axum::extract::State;
use outgate_control::{BadInput, Catalogue, Conflict, Database, Depth, Item, ItemStatus, NotFound, Released};
use outgate_trace::{SandboxId, Status};
use serde::Deserialize;
use serde_json::{Value, json};

use super::sandboxes::policy_of;
use super::{Console, Shared, shown};
use crate::api::reply::{ApiResult, Body, Id, Parameters, aside};
use crate::releasing;

const MAX_LISTED: usize = 200;

#[derive(Deserialize)]
pub(super) struct Scope {
    /// With none, the artifacts of every sandbox that wait for a decision.
    sandbox: Option<SandboxId>,
}

fn row(id: &SandboxId, item: &Item) -> Value {
    let artifact = &item.artifact;
    json!({
        "sandbox": id,
        "id": artifact.id,
        "name": item.name(),
        "kind": artifact.kind,
        "size": artifact.size,
        "sha256": artifact.sha256,
        "time": artifact.time,
        "step": artifact.step,
        "verdict": item.report().map(|_| item.verdict()),
        "status": item.status(),
    })
}

pub(super) async fn list(
    State(console): Shared,
    Parameters(Scope { sandbox }): Parameters<Scope>,
) -> ApiResult {
    aside(move || {
        let state = &console.state;
        let ids = match &sandbox {
            Some(id) => vec![id.clone()],
            None => Database::open(state)?.newest(i32::MAX as usize)?,
        };
        let mut rows = Vec::new();
        let mut unreadable = Vec::new();
        for id in ids.into_iter().filter(|id| sandbox.is_some() || state.artifacts().files(id).exists()) {
            if rows.len() > MAX_LISTED {
                break;
            }
            match Catalogue::open(state, &id).and_then(|mut catalogue| catalogue.items()) {
                Ok(items) => {
                    let wanted = items.iter().rev().filter(|item| sandbox.is_some() || item.status() == ItemStatus::Quarantined);
                    rows.extend(wanted.map(|item| row(&id, item)));
                }
                Err(_) => unreadable.push(id),
            }
        }
        shown(json!({ "has_more": rows.len() > MAX_LISTED, "rows": rows[..rows.len().min(MAX_LISTED)], "unreadable": unreadable }))
    })
    .await
}

/// One artifact, with the digest of the bytes that the operator has looked at.
#[derive(Deserialize)]
pub(super) struct Chosen {
    artifact: String,
    sha256: String,
}

/// Names and digests come from the trace, so they are only as good as it is.
fn open(console: &Console, id: &SandboxId, chosen: &Chosen) -> Result<(Catalogue, Item)> {
    let state = &console.state;
    let record = Database::require(state, id)?;
    let key = record.public_key.parse().map_err(anyhow::Error::msg)?;
    if outgate_control::verify(state, id, Some(&record), &key, Depth::Signed)?.status == Status::Altered {
        bail!(Conflict(format!(
            "the trace doesn't verify; see `{}`",
            console.settings.command(&format!("trace verify {id}"))
        )));
    }
    let mut catalogue = Catalogue::open(state, id)?;
    let is_chosen =
        |item: &Item| item.artifact.id == chosen.artifact && item.artifact.sha256 == chosen.sha256;
    let mut item = catalogue
        .items()?
        .into_iter()
        .find(is_chosen)
        .ok_or_else(|| NotFound(format!("{id} has no such artifact")))?;
    catalogue.scan_if_pending(&mut item).map(|()| (catalogue, item))
}

pub(super) async fn show(
    State(console): Shared,
    Id(id): Id,
    Parameters(chosen): Parameters<Chosen>,
) -> ApiResult {
    aside(move || {
        let (mut catalogue, item) = open(&console, &id, &chosen)?;
        let mut preview = catalogue.preview(&item).unwrap_or_default();
        preview
            .iter_mut()
            .flat_map(|preview| &mut preview.lines)
            .for_each(|line| *line = line.replace('\t', "    "));
        let file = policy_of(&console, &id);
        let destinations = file.iter().flat_map(|file| &file.policy.artifacts.release_destinations);
        shown(json!({
            "artifact": row(&id, &item),
            "report": item.report(),
            "preview": preview,
            "decisions": item.decisions,
            "destinations": Vec::from_iter(destinations.map(|destination| &destination.name)),
            "folder": std::env::current_dir()?.join("results").join(id.as_str()).to_string_lossy(),
        }))
    })
    .await
}

#[derive(Deserialize)]
pub(super) struct Decision {
    #[serde(flatten)]
    chosen: Chosen,
    note: Option<String>,
    /// For a release: one of the policy's destinations, or else a folder.
    destination: Option<String>,
    folder: Option<PathBuf>,
    /// Whether to release it although it isn't clean.
    #[serde(default)]
    force: bool,
}

pub(super) async fn release(State(console): Shared, Id(id): Id, Body(decision): Body<Decision>) -> ApiResult {
    aside(move || {
        let state = &console.state;
        let (mut catalogue, mut item) = open(&console, &id, &decision.chosen)?;
        let mut exit = match (decision.destination.filter(|name| !name.is_empty()), decision.folder) {
            (Some(name), _) => releasing::to_destination(
                &console.settings.of_sandbox(state, &id)?.settings,
                state,
                &id,
                &name,
            )?,
            (None, Some(folder)) if folder.is_absolute() => releasing::to_folder(state, &id, &folder)?,
            (None, _) => bail!(BadInput("give the folder's whole path, starting with /".to_owned())),
        };
        match catalogue.release(&mut item, &mut exit, &console.actor(decision.note), decision.force)? {
            Released::At(place) => shown(json!({ "done": format!("released to {place}") })),
            Released::Failed(why) => bail!("it was not released: {why}"),
            Released::Frozen => {
                bail!(Conflict(format!("{id} is stopped, so its artifacts are frozen; resume it first")))
            }
            Released::Withheld if item.status() == ItemStatus::Purged => {
                bail!(Conflict("it has been purged".to_owned()))
            }
            Released::Withheld => bail!(Conflict(
                "it isn't clean, or was rejected; to release it all the same, tick the box".to_owned()
            )),
        }
    })
    .await
}

pub(super) async fn reject(State(console): Shared, Id(id): Id, Body(decision): Body<Decision>) -> ApiResult {
    aside(move || {
        let (mut catalogue, item) = open(&console, &id, &decision.chosen)?;
        catalogue.reject(&item, &console.actor(decision.note))?;
        shown(json!({ "done": format!("rejected {}", item.name()) }))
    })
    .await
}
