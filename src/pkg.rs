//! `pkg list` and `stage`.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use outgate_brokers::{Dialler, Service};
use outgate_fence::Needs;
use outgate_pkg_broker::{Package, PkgBroker, Platforms, Staged, Status};
use outgate_policy::{DEFAULT_PROFILE, Size};
use serde_json::json;

use crate::Answer;
use crate::cli::{PinChoice, PkgCommand, ProfileChoice};
use crate::output::{self, count};
use crate::settings::{Settings, read_lockfiles};

pub(crate) fn run(settings: &Settings, command: &PkgCommand) -> Result<Answer> {
    match command {
        PkgCommand::List { files } => list(settings, files),
        PkgCommand::Stage { files, pins, all_platforms } => {
            let choice = ProfileChoice { profile: pins.choice.profile.clone() };
            let pins = PinChoice { choice, lockfiles: [&files[..], &pins.lockfiles].concat() };
            stage(settings, &pins, if *all_platforms { Platforms::All } else { Platforms::This })
        }
    }
}

fn list(settings: &Settings, files: &[PathBuf]) -> Result<Answer> {
    let listing = if files.is_empty() {
        let file = settings.read_policy()?;
        file.listing(file.profile(&ProfileChoice { profile: DEFAULT_PROFILE.to_owned() })?, &[])?
    } else {
        read_lockfiles(files, None)?
    };
    if settings.json {
        return listing.packages.iter().try_for_each(output::json).map(|()| Answer::Yes);
    }
    let row = |package: &Package| {
        let about = match (package.note, &package.hashes[..]) {
            (Some(note), _) => note.to_owned(),
            (None, [only]) => format!("{:.23}…", only.to_string()),
            (None, several) => format!("{} hashes", several.len()),
        };
        let status = format!("{:?}", package.status).to_lowercase();
        [
            package.ecosystem.to_string(),
            package.name.clone(),
            package.version.clone().unwrap_or("-".to_owned()),
            status,
            about,
        ]
    };
    output::table(["ECOSYSTEM", "NAME", "VERSION", "STATUS", ""], listing.packages.iter().map(row))?;
    output::note(format_args!(
        "{} pinned, {} unpinned, {} local",
        listing.count(Status::Pinned),
        listing.count(Status::Unpinned),
        listing.count(Status::Local)
    ));
    Ok(Answer::Yes)
}

fn stage(settings: &Settings, choice: &PinChoice, platforms: Platforms) -> Result<Answer> {
    let (file, state) = (settings.read_policy()?, settings.create_state()?);
    let (profile, (_, pins)) = (file.profile(&choice.choice)?.clone(), file.pins(choice)?);
    let dialler =
        Dialler::new(file.policy.clone(), outgate_control::survey(&file.policy, file.folder(), Vec::new())?);
    let bar = ProgressBar::new(pins.count() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")?);
    let threads = std::thread::available_parallelism()?.get();
    // From here on this process reads a registry's bytes, so it is confined as the broker is.
    outgate_fence::confine(&Needs {
        folders: vec![state.store()],
        dials: true,
        max_memory: PkgBroker::MAX_MEMORY,
    })?;

    let (mut total, mut denied, mut failed) = (Staged::default(), 0, 0);
    let report = |staged: Staged| {
        bar.set_message(staged.package.clone());
        bar.inc(1);
        (total.fetched, total.already_stored) =
            (total.fetched + staged.fetched, total.already_stored + staged.already_stored);
        total.bytes += staged.bytes;
        if let Some(refusal) = &staged.refusal {
            *(if refusal.reason.fault().is_denial() { &mut denied } else { &mut failed }) += 1;
            bar.suspend(|| output::note(format_args!("{}: {refusal}", staged.package)));
        }
        if settings.json {
            let (reason, message) =
                staged.refusal.as_ref().map(|refusal| (refusal.reason.code(), &refusal.message)).unzip();
            let row = json!({
                "package": staged.package,
                "ok": reason.is_none(),
                "fetched": staged.fetched,
                "stored": staged.already_stored,
                "bytes": staged.bytes,
                "reason": reason,
                "message": message,
            });
            // The rest are still staged if nobody is reading.
            _ = bar.suspend(|| output::json(&row));
        }
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    runtime.block_on(outgate_pkg_broker::stage(profile, dialler, state.store(), pins, platforms, report));
    bar.finish_and_clear();

    let files = count(total.fetched + total.already_stored, "file");
    output::note(format_args!(
        "{files} staged ({}), {} newly fetched; {denied} refused, {failed} failed",
        Size(total.bytes),
        total.fetched
    ));
    Ok(if denied + failed == 0 { Answer::Yes } else { Answer::No })
}
