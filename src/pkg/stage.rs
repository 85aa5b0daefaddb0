//! `pkg stage`.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use outgate_launcher::config::packages;
use outgate_launcher::lockfile_review;
use outgate_launcher::options::{PinChoice, ProfileChoice};
use outgate_launcher::settings::Settings;
use outgate_pkg_broker::{Platforms, Staged};
use outgate_policy::Size;
use serde_json::json;

use crate::CommandResult;
use crate::cli::Stage;
use crate::output::{self, count};

pub(super) fn run(settings: &Settings, options: &Stage) -> Result<CommandResult> {
    let file = super::read_policy_with_private_names(settings)?;
    let state = settings.create_state()?;
    let choice = ProfileChoice { profile: options.pins.choice.profile.clone() };
    let choice = PinChoice { choice, lockfiles: [&options.files[..], &options.pins.lockfiles].concat() };
    let platforms = if options.all_platforms { Platforms::All } else { Platforms::This };
    let (profile, (_, pins)) =
        (file.profile(&choice.choice)?, lockfile_review::trusted_pins(settings, &state, &file, &choice)?);
    let bar = ProgressBar::new(pins.count() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")?);
    let (package_service, runtime) = super::confined_package_service(
        settings,
        &file,
        &state,
        profile,
        packages::gather(&file, &state, profile, pins, false)?,
    )?;

    let mut total = Staged::default();
    let mut denied = 0;
    let mut failed = 0;
    let report = |staged: Staged| {
        bar.set_message(staged.package.clone());
        bar.inc(1);
        (total.fetched, total.already_stored) =
            (total.fetched + staged.fetched, total.already_stored + staged.already_stored);
        total.bytes += staged.bytes;
        if let Some(refusal) = &staged.refusal {
            *(if refusal.reason.is_denial() { &mut denied } else { &mut failed }) += 1;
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
    runtime.block_on(outgate_pkg_broker::stage(package_service.into(), platforms, report));
    bar.finish_and_clear();

    let files = count(total.fetched + total.already_stored, "file");
    output::note(format_args!(
        "{files} staged ({}), {} newly fetched; {denied} refused, {failed} failed",
        Size(total.bytes),
        total.fetched
    ));
    Ok(if denied + failed == 0 { CommandResult::Yes } else { CommandResult::No })
}
