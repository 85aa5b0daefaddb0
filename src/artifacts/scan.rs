//! `artifacts scan` and `rescan`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_control::{BadInput, ItemStatus};
use outgate_launcher::settings::Settings;
use outgate_policy::DEFAULT_KIND;
use outgate_trace::SandboxId;
use outgate_workers::{Report, Scanner, Subject, UploadPolicy, Verdict};
use serde_json::json;

use super::{Ambiguity, choose, open_if_sound, print_rows, show};
use crate::CommandResult;
use crate::cli::ScanFiles;
use crate::output::{self, count};

pub(super) fn again(settings: &Settings, id: &SandboxId, chosen: &[String]) -> Result<CommandResult> {
    let terms = settings.read_policy()?.terms();
    let Some((_, mut catalogue)) = open_if_sound(settings, id)? else { return Ok(CommandResult::No) };
    let mut items = choose(settings, id, catalogue.items()?, chosen, Ambiguity::Allowed)?;
    items.retain(|item| item.status() != ItemStatus::Purged);
    for item in &mut items {
        let before = item.report().map(Report::verdict);
        catalogue.rescan(item, &terms)?;
        if let Some(before) = before.filter(|before| *before != item.verdict()) {
            output::note(format_args!(
                "the verdict of {} was {before}, and is now {}",
                item.name(),
                item.verdict()
            ));
        }
    }
    print_rows(settings, id, &items)?;
    Ok(if items.iter().all(|item| item.verdict() == Verdict::Clean) {
        CommandResult::Yes
    } else {
        CommandResult::No
    })
}

/// Needs no policy, but heeds one that is there.
pub(super) fn local(settings: &Settings, options: &ScanFiles) -> Result<CommandResult> {
    let has_policy = settings.is_policy_named() || settings.policy.exists();
    let terms = if has_policy { settings.read_policy()?.terms() } else { UploadPolicy::defaults()? };
    let profile = terms.policy.profile(&options.choice.profile).map_err(BadInput)?;
    let kind = match (&options.kind, &profile.upload) {
        (Some(kind), _) if terms.policy.kind(&profile.name, kind).is_none() => {
            return Err(BadInput(format!(
                "the policy has no kind {kind:?}; see {}",
                profile.key("upload.kinds")
            ))
            .into());
        }
        (Some(kind), _) => kind.as_str(),
        (None, uploads) => uploads.as_ref().map_or(DEFAULT_KIND, |uploads| uploads.default_kind()),
    };
    let mut files = Vec::new();
    for path in &options.paths {
        collect(path, &mut files)
            .map_err(|error| BadInput(format!("{} can't be read: {error}", path.display())))?;
    }

    let mut scanner = Scanner::new(&terms);
    let mut verdicts = Vec::new();
    let mut findings = 0;
    for path in files {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let report = scanner.scan(
            Subject { name, profile: profile.name.clone(), kind: kind.to_owned(), sha256: None },
            &path,
        );
        verdicts.push(report.verdict());
        findings += report.findings.len();
        if settings.json {
            let mut row = json!(report);
            (row["path"], row["verdict"]) = (path.to_string_lossy().into(), json!(report.verdict()));
            output::json(&row)?;
        } else if report.verdict() != Verdict::Clean {
            output::line(format_args!("{}: {}", path.display(), report.verdict()))?;
            show::print_report(&report)?;
        }
    }
    let [clean, flagged, uninspected] = [Verdict::Clean, Verdict::Findings, Verdict::Uninspected]
        .map(|wanted| verdicts.iter().filter(|verdict| **verdict == wanted).count());
    output::note(format_args!(
        "{}: {clean} clean, {uninspected} uninspected, {flagged} with {}",
        count(verdicts.len(), "file"),
        count(findings, "finding")
    ));
    Ok(if clean == verdicts.len() { CommandResult::Yes } else { CommandResult::No })
}

/// Within a folder, links and devices are passed over.
fn collect(path: &Path, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    let found = fs::metadata(path)?;
    if found.is_file() {
        files.push(path.to_owned());
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    entries.retain(|entry| entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()));
    entries.iter().try_for_each(|entry| collect(&entry.path(), files))
}
