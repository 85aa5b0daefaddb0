//! Evidence that travels: `trace export`, and verifying a bundle or a receipt with only a public key.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use outgate_control::{BadInput, Database, DecisionLog, Depth};
use outgate_launcher::settings::Settings;
use outgate_trace::{Document, PublicKey, SandboxId, Status};
use serde_json::{Value, json};

use crate::{CommandResult, output, trace};

const GLASS_WARNING: &str = "BREAK-GLASS was used for this sandbox; its receipt's `grants` say by whom";

pub(crate) fn export(settings: &Settings, id: &SandboxId, to: Option<&Path>) -> Result<CommandResult> {
    let (state, record) = settings.find_trace(id)?;
    let public = trace::public_key(record.as_ref(), None)?;
    let mut decisions = DecisionLog::open(&Database::open(&state)?, id)?;
    decisions.offer_key_file(settings.signing_key_file());
    let key = decisions.key()?;
    let found = outgate_control::verify(&state, id, record.as_ref(), &public, Depth::Everything)?;
    let write = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        state.evidence().export(id, &found, &key, &mut out).and_then(|()| out.flush())
    };
    match to {
        Some(path) => output::replace_file(path, write)?,
        None if io::stdout().is_terminal() => {
            bail!(BadInput("a bundle is a file; redirect it, or add --to FILE".to_owned()))
        }
        None => write(&mut io::stdout()).context("the bundle was cut short")?,
    }
    output::note(format_args!("verify it with `outgate trace verify --bundle FILE --key {public}`"));
    match found.status {
        Status::Altered => output::note("warning: this trace was altered, and so is the bundle"),
        Status::Torn => output::note("warning: this trace was never sealed, so the bundle verifies as torn"),
        Status::Sealed | Status::Open => {}
    }
    Ok(if found.status == Status::Altered { CommandResult::No } else { CommandResult::Yes })
}

pub(crate) fn verify_bundle(settings: &Settings, path: &Path, key: &PublicKey) -> Result<CommandResult> {
    let file = File::open(path).map_err(|error| unreadable(path, &error))?;
    let scratch = tempfile::tempdir()?;
    if file.metadata()?.is_dir() {
        bail!(unreadable(path, &io::ErrorKind::IsADirectory.into()));
    }
    let verified = outgate_trace::verify_bundle(BufReader::new(file), key, scratch.path());
    let (id, verification) = verified.with_context(|| format!("could not unpack {}", path.display()))?;
    if verification.break_glass {
        output::note(GLASS_WARNING);
    }
    trace::print_verification(settings, id.as_ref(), &verification, key)
}

pub(crate) fn verify_receipt(settings: &Settings, path: &Path, key: &PublicKey) -> Result<CommandResult> {
    let opened =
        Document::Receipt.open::<Value>(&fs::read(path).map_err(|error| unreadable(path, &error))?, key);
    let sandbox = opened.as_ref().ok().and_then(|receipt| receipt["sandbox"].as_str());
    if opened.as_ref().is_ok_and(|receipt| receipt["break_glass"] == true) {
        output::note(GLASS_WARNING);
    }
    let printed = match &opened {
        _ if settings.json => output::json(
            &json!({ "sandbox": sandbox, "ok": opened.is_ok(), "key": key.to_string(), "problem": opened.as_ref().err() }),
        ),
        Ok(_) => {
            output::line(format_args!("{}: this receipt is signed by {key}", sandbox.unwrap_or_default()))
        }
        Err(why) => output::line(format_args!("{}: FAILED: {why}", path.display())),
    };
    if opened.is_ok() { printed.map(|()| CommandResult::Yes) } else { Ok(CommandResult::No) }
}

fn unreadable(path: &Path, error: &io::Error) -> BadInput {
    BadInput(format!("{} can't be read: {error}", path.display()))
}
