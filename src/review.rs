//! `review`.

use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fixtures::{Row, Scope};
use outgate_launcher::settings::{Settings, read_input};
use outgate_policy::{DEFAULT_PROFILE, Policy};
use outgate_review::{Answers, FORMAT_VERSION, Inputs, Observations, Verdict};
use outgate_trace::{Document, Event, Role, SandboxId};
use serde_json::{Value, json};

use crate::cli::{Review, ReviewFormat, Work};
use crate::output::{self, quoted};
use crate::{CommandResult, trace};

pub(crate) fn run(settings: &Settings, options: &Review) -> Result<CommandResult> {
    match options {
        Review { observe: true, .. } => output::json(&Observations::collect()).map(|()| CommandResult::Yes),
        Review { questions: true, .. } => {
            output::document(&Answers::blank()?, None).map(|()| CommandResult::Yes)
        }
        Review { verify: Some(path), key, .. } => verify(settings, path, key.as_deref()),
        _ => assess(settings, options),
    }
}

fn assess(settings: &Settings, options: &Review) -> Result<CommandResult> {
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let observed = options.observed.as_deref().map(observations).transpose()?;
    let results =
        options.results.iter().map(|path| results(path, &file.policy)).collect::<Result<Vec<_>>>()?;
    let answers = |path: &Path| {
        Ok(Answers::parse(&read_input("--answers", path)?).map_err(|why| bad("--answers", path, &why))?)
    };
    let answers: Answers = options.answers.as_deref().map_or(anyhow::Ok(Answers::default()), answers)?;

    // Observations may have been brought from a machine whose traces are not here.
    let named = observed.as_ref().and_then(|observed| observed.sandbox.as_ref()?.parse::<SandboxId>().ok());
    let id = options.sandbox.clone().or(named.filter(|id| settings.find_trace(id).is_ok()));
    let events = id.map(|id| control_events(settings, &id, &file.policy)).transpose()?.unwrap_or_default();
    let profile = options.profile.as_deref().or(events.last().map(|event| event.profile.as_str()));

    let supplied = file.policy.signing_key.as_ref().map(|path| file.folder().join(path));
    let key = outgate_control::signing_key(&state, supplied.as_deref())?;
    let place = format!(
        "outgate --policy {} --state {}",
        quoted(&file.path.to_string_lossy()),
        quoted(&state.root().to_string_lossy())
    );
    let review = outgate_review::review(&Inputs {
        policy: &file.policy,
        profile: file.policy.profile(profile.unwrap_or(DEFAULT_PROFILE)).map_err(BadInput)?,
        observed: observed.as_ref(),
        results: &results.into_iter().flatten().collect::<Vec<_>>(),
        answers: &answers,
        opening: events.first(),
        key: key.public().to_string(),
        command: &|words| format!("{place} {words}"),
    })?;

    let signed = match format(settings, options) {
        ReviewFormat::Json => Document::Review.sign(&review, &key)?,
        ReviewFormat::Text => Document::Review.sign_page(&review.text(), &key),
        ReviewFormat::Markdown => Document::Review.sign_page(&review.markdown(), &key),
        ReviewFormat::Html => Document::Review.sign_page(&outgate_pages::review_page(&review), &key),
    };
    let printed = output::document(&signed, options.to.as_deref());
    output::note(format_args!("the verdict is: {}", review.verdict.name()));
    let needed =
        if options.require == Some(Work::Sensitive) { Verdict::Sensitive } else { Verdict::NonSensitive };
    match printed {
        Err(error) if !error.is::<output::ReaderGone>() => Err(error),
        _ => Ok(if review.verdict >= needed { CommandResult::Yes } else { CommandResult::No }),
    }
}

fn format(settings: &Settings, options: &Review) -> ReviewFormat {
    let by_name = match options.to.as_deref().and_then(|path| path.extension()?.to_str()) {
        Some("html") => ReviewFormat::Html,
        Some("md") => ReviewFormat::Markdown,
        Some("json") => ReviewFormat::Json,
        _ => ReviewFormat::Text,
    };
    if settings.json { ReviewFormat::Json } else { options.format.unwrap_or(by_name) }
}

fn bad(flag: &str, path: &Path, why: &dyn std::fmt::Display) -> BadInput {
    BadInput(format!("{flag} {}: {why}", path.display()))
}

fn observations(path: &Path) -> Result<Observations> {
    let unreadable = |error| {
        bad("--observed", path, &format_args!("it is not what `outgate review --observe` printed: {error}"))
    };
    let value: Value = serde_json::from_str(&read_input("--observed", path)?).map_err(unreadable)?;
    if value["outgate_observations"].as_u64().is_some_and(|version| version > FORMAT_VERSION.into()) {
        bail!(bad("--observed", path, &"it is from a newer Outgate; upgrade this one"));
    }
    Ok(serde_json::from_value(value).map_err(unreadable)?)
}

fn results(path: &Path, policy: &Policy) -> Result<Vec<Row>> {
    let text = read_input("--results", path)?;
    let rows = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Row>, _>>();
    let why = match rows {
        Err(error) => format!("it is not what `outgate check --json` printed, with --judge or --self: {error}"),
        Ok(rows) if rows.is_empty() => "it is empty; run the check again".to_owned(),
        Ok(rows) if rows.iter().any(|row| matches!(row.scope, Scope::Proxy | Scope::Gate)) => {
            "these are of --proxy or --gate; give those of --judge and of --self".to_owned()
        }
        Ok(rows) if rows.iter().any(|row| row.scope == Scope::Deployment && row.policy.as_ref() != Some(&policy.digest)) => {
            "they were made under another policy than this; run the check again, or name that one with --policy".to_owned()
        }
        Ok(rows) => return Ok(rows),
    };
    bail!(bad("--results", path, &why))
}

fn control_events(settings: &Settings, id: &SandboxId, policy: &Policy) -> Result<Vec<Event>> {
    let state = trace::unaltered(settings, id)?;
    let events = state.evidence().events(id, &[Role::Control])?.collect::<Result<Vec<_>, _>>()?;
    // `--learn` changes the policy's text, and so its digest.
    let is_learning = events.first().is_some_and(|event| event.has(outgate_trace::field::LEARN));
    if !is_learning && !events.iter().any(|event| event.policy == policy.digest) {
        bail!(BadInput(format!(
            "{id} ran under another policy than this; observe a new sandbox, or name that one with --policy"
        )));
    }
    Ok(events)
}

fn verify(settings: &Settings, path: &Path, key: Option<&str>) -> Result<CommandResult> {
    let text = read_input("--verify", path)?;
    let key = trace::public_key(None, key)?;
    let is_sound = Document::Review.open::<Value>(text.as_bytes(), &key).is_ok()
        || Document::Review.is_signed_page(&text, &key);
    let printed = match is_sound {
        _ if settings.json => output::json(&json!({ "ok": is_sound, "key": key.to_string() })),
        true => output::line(format_args!("{}: this review is signed by {key}", path.display())),
        false => output::line(format_args!(
            "{}: FAILED: it is no review, was edited, or was signed with another key",
            path.display()
        )),
    };
    if is_sound { printed.map(|()| CommandResult::Yes) } else { Ok(CommandResult::No) }
}
