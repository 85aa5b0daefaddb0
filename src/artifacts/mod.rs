//! `artifacts`: list, show, scan, decide about and purge what sandboxes uploaded.

mod decide;
mod purge;
mod scan;
mod show;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Catalogue, Database, Item, ItemStatus, State};
use outgate_launcher::settings::Settings;
use outgate_policy::Size;
use outgate_trace::{Artifact, SandboxId};
use outgate_workers::Verdict;
use serde::Serialize;

use crate::cli::ArtifactsCommand;
use crate::{CommandResult, output};

const SHORT_DIGEST: usize = 12;

pub(crate) fn run(settings: &Settings, command: &ArtifactsCommand) -> Result<CommandResult> {
    match command {
        ArtifactsCommand::List { id: None } => list_waiting(settings),
        ArtifactsCommand::List { id: Some(id) } => crate::trace::if_sound(settings, id, |state| {
            print_rows(settings, id, &scanned_items(settings, state, id)?).map(|()| CommandResult::Yes)
        }),
        ArtifactsCommand::Show { id, chosen } => {
            crate::trace::if_sound(settings, id, |state| show::run(settings, state, id, chosen))
        }
        ArtifactsCommand::Release(options) => decide::release(settings, options),
        ArtifactsCommand::Reject { id, chosen, note } => decide::reject(settings, id, chosen, note),
        ArtifactsCommand::Redact { id, chosen } => decide::redact(settings, id, chosen),
        ArtifactsCommand::Rescan { id, chosen } => scan::again(settings, id, chosen),
        ArtifactsCommand::Scan(options) => scan::local(settings, options),
        ArtifactsCommand::Purge(options) => purge::run(settings, options),
    }
}

/// What `list` gives of an artifact, and the other commands begin with.
#[derive(Serialize)]
struct Row<'a> {
    sandbox: &'a SandboxId,
    #[serde(flatten)]
    artifact: Artifact,
    verdict: Verdict,
    status: ItemStatus,
    #[serde(rename = "type")]
    file_type: Option<&'a str>,
    redacted_from: Option<&'a str>,
    expires: Option<&'a str>,
}

impl<'a> Row<'a> {
    fn new(sandbox: &'a SandboxId, item: &'a Item) -> Self {
        Self {
            sandbox,
            artifact: Artifact { name: item.name().to_owned(), ..item.artifact.clone() },
            verdict: item.verdict(),
            status: item.status(),
            file_type: item.report().and_then(|report| report.file_type.as_deref()),
            redacted_from: item.redacted_from.as_deref(),
            expires: item.expires.as_deref(),
        }
    }
}

fn open(settings: &Settings, state: &State, id: &SandboxId) -> Result<Catalogue> {
    let mut catalogue = Catalogue::open(state, id)?;
    catalogue.offer_key_file(settings.signing_key_file());
    Ok(catalogue)
}

fn scanned_items(settings: &Settings, state: &State, id: &SandboxId) -> Result<Vec<Item>> {
    let mut catalogue = open(settings, state, id)?;
    let mut items = catalogue.items()?;
    items.iter_mut().try_for_each(|item| catalogue.scan_if_pending(item)).map(|()| items)
}

/// Those that still have files in the quarantine, the oldest first.
fn sandboxes_with_files(state: &State) -> Result<Vec<SandboxId>> {
    let records =
        Database::existing(state)?.map(|database| database.list(&Default::default())).transpose()?;
    let ids = records.into_iter().flatten().filter_map(|record| record.id.parse().ok());
    Ok(ids.filter(|id| state.artifacts().files(id).exists()).collect())
}

fn list_waiting(settings: &Settings) -> Result<CommandResult> {
    let mut answer = CommandResult::Yes;
    for id in sandboxes_with_files(&settings.read_state()?)? {
        let listed = crate::trace::if_sound(settings, &id, |state| {
            let mut items = scanned_items(settings, state, &id)?;
            items.retain(|item| item.status() == ItemStatus::Quarantined);
            if !items.is_empty() && !settings.json {
                output::line(format_args!("sandbox {id}"))?;
            }
            if items.is_empty() { Ok(()) } else { print_rows(settings, &id, &items) }
                .map(|()| CommandResult::Yes)
        })?;
        answer = if listed == CommandResult::Yes { answer } else { listed };
    }
    Ok(answer)
}

fn print_rows(settings: &Settings, id: &SandboxId, items: &[Item]) -> Result<()> {
    if settings.json {
        return items.iter().try_for_each(|item| output::json(&Row::new(id, item)));
    }
    let row = |item: &Item| {
        let Artifact { size, kind, name, .. } = Row::new(id, item).artifact;
        [
            short(item).to_owned(),
            Size(size).to_string(),
            item.verdict().to_string(),
            item.status().to_string(),
            kind,
            name,
        ]
    };
    output::table(["SHA256", "SIZE", "VERDICT", "STATUS", "KIND", "NAME"], items.iter().map(row))
}

fn short(item: &Item) -> &str {
    &item.artifact.sha256[..SHORT_DIGEST]
}

/// `None` if the trace was altered. Names and digests come from it, so they are only as good as it is.
fn open_if_sound(settings: &Settings, id: &SandboxId) -> Result<Option<(State, Catalogue)>> {
    let (state, record) = settings.find_trace(id)?;
    if crate::trace::is_altered(&state, id, record.as_ref())? {
        let command = settings.command(&format!("trace verify {id}"));
        output::note(format_args!("nothing was done: the trace doesn't verify; see `{command}`"));
        return Ok(None);
    }
    open(settings, &state, id).map(|catalogue| Some((state, catalogue)))
}

fn frozen(settings: &Settings, id: &SandboxId) -> CommandResult {
    let command = settings.command(&format!("resume {id}"));
    output::note(format_args!("{id} is stopped, so its artifacts are frozen until `{command}`"));
    CommandResult::No
}

/// Whether a word that names several different files is an error.
#[derive(Clone, Copy, PartialEq)]
enum Ambiguity {
    Allowed,
    /// A decision is about bytes that somebody has looked at, and a sandbox can upload a name again.
    Refused,
}

/// All of them, if there are no `words`. A digest goes before a name, so no name can pose as one.
fn choose(
    settings: &Settings,
    id: &SandboxId,
    items: Vec<Item>,
    words: &[String],
    ambiguity: Ambiguity,
) -> Result<Vec<Item>> {
    let mut chosen = BTreeSet::new();
    for word in words {
        let digits = word.strip_prefix("sha256:").unwrap_or(word).to_ascii_lowercase();
        let by_digest =
            |artifact: &Artifact| digits.len() >= SHORT_DIGEST && artifact.sha256.starts_with(&digits);
        let by_name = |artifact: &Artifact| {
            artifact.name == *word || format!("{}/{}", artifact.kind, artifact.name) == *word
        };
        let is_a_digest = items.iter().any(|item| by_digest(&item.artifact));
        let fits =
            |item: &&Item| if is_a_digest { by_digest(&item.artifact) } else { by_name(&item.artifact) };
        let digests: BTreeSet<_> =
            items.iter().filter(fits).map(|item| item.artifact.sha256.as_str()).collect();
        if digests.is_empty() {
            let command = settings.command(&format!("artifacts list {id}"));
            bail!(BadInput(format!(
                "{id} has no artifact {word:?}; `{command}` shows those it has, and a digest needs {SHORT_DIGEST} digits"
            )));
        }
        if digests.len() > 1 && ambiguity == Ambiguity::Refused {
            let length = if is_a_digest { 64 } else { SHORT_DIGEST };
            let some: Vec<_> = digests.iter().take(10).map(|digest| &digest[..length]).collect();
            bail!(BadInput(format!(
                "{word:?} names {} different files; give a digest: {}",
                digests.len(),
                some.join(", ")
            )));
        }
        chosen.extend(items.iter().filter(fits).map(|item| item.artifact.id.clone()));
    }
    if items.is_empty() {
        output::note(format_args!("{id} uploaded nothing"));
    }
    Ok(items.into_iter().filter(|item| words.is_empty() || chosen.contains(&item.artifact.id)).collect())
}
