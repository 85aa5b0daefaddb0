//! `home list` and `home clear`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use cap_std::fs::MetadataExt;
use outgate_control::{BadInput, State};
use outgate_launcher::folder::{Folder, remove_tree};
use outgate_launcher::home::{HOME, PROJECT_FILE, RUNS, finish_dead_runs, is_alive, runs, take_turn};
use outgate_launcher::settings::Settings;
use outgate_policy::Size;
use serde_json::json;

use crate::cli::{ClearHomes, HomeCommand};
use crate::{CommandResult, output};

/// One project's folder in the state.
struct KeptHome {
    project: PathBuf,
    folder: PathBuf,
}

pub(crate) fn run(settings: &Settings, command: &HomeCommand) -> Result<CommandResult> {
    let state = settings.read_state()?;
    let read = |folder: PathBuf| {
        let project = OsString::from_vec(fs::read(folder.join(PROJECT_FILE)).ok()?).into();
        Some(KeptHome { project, folder })
    };
    let folders = fs::read_dir(state.homes()).into_iter().flatten().flatten();
    let mut homes: Vec<_> = folders.filter_map(|entry| read(entry.path())).collect();
    homes.sort_by(|a, b| a.project.cmp(&b.project));
    match command {
        HomeCommand::List => list(settings, &homes),
        HomeCommand::Clear(options) => clear(settings, &state, options, homes),
    }
}

fn list(settings: &Settings, homes: &[KeptHome]) -> Result<CommandResult> {
    let mut rows = Vec::new();
    for KeptHome { project, folder } in homes.iter().filter(|home| home.folder.join(HOME).exists()) {
        let files = Folder::open(folder)?.tree(Path::new(""), |path| path != Path::new(RUNS));
        let bytes: u64 = files.iter().map(|(_, found)| found.blocks() * 512).sum();
        let used = outgate_trace::timestamp(fs::metadata(folder.join(RUNS))?.modified()?);
        let in_use = runs(folder).any(|run| is_alive(&run));
        let project = project.to_string_lossy().into_owned();
        let home = folder.join(HOME).to_string_lossy().into_owned();
        if settings.json {
            output::json(
                &json!({ "project": project, "home": home, "bytes": bytes, "used": used, "in_use": in_use }),
            )?;
        }
        rows.push([project, Size(bytes).to_string(), if in_use { "now".to_owned() } else { used }, home]);
    }
    if !settings.json {
        output::table(["PROJECT", "SIZE", "USED", "HOME"], rows)?;
    }
    Ok(CommandResult::Yes)
}

fn clear(
    settings: &Settings,
    state: &State,
    options: &ClearHomes,
    mut homes: Vec<KeptHome>,
) -> Result<CommandResult> {
    if options.gone {
        homes.retain(|home| !home.project.exists());
    } else if !options.all {
        let project = match &options.project {
            Some(path) => path.canonicalize().or_else(|_| std::path::absolute(path))?,
            None => outgate_launcher::run::Project::around(settings)?.root,
        };
        homes.retain(|home| home.project == project);
    }
    if homes.is_empty() {
        output::note(format_args!(
            "no such home is kept; `{}` shows those that are",
            settings.command("home list")
        ));
        return Ok(CommandResult::No);
    }
    let mut in_use = Vec::new();
    let mut unfinished = Vec::new();
    for KeptHome { project, folder } in &homes {
        let _turn = take_turn(folder)?;
        finish_dead_runs(state, folder);
        if runs(folder).any(|run| is_alive(&run)) {
            in_use.push(project.display().to_string());
            continue;
        }
        if let Some(run) = runs(folder).next().filter(|_| project.exists()) {
            unfinished.push(run.display().to_string());
            continue;
        }
        remove_tree(folder)?;
        match settings.json {
            true => output::json(&json!({ "project": project.to_string_lossy(), "cleared": true }))?,
            false => output::note(format_args!("cleared the home of {}", project.display())),
        }
    }
    if !unfinished.is_empty() {
        bail!(BadInput(format!(
            "a home with unfinished work was not cleared; put the cause right, or give the work up by removing {}",
            unfinished.join(" and ")
        )));
    }
    if !in_use.is_empty() {
        bail!(BadInput(format!(
            "a run is using the home of {}; clear it once that has ended",
            in_use.join(", ")
        )));
    }
    Ok(CommandResult::Yes)
}
