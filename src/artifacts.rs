//! `artifacts list` and `release`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_control::{BadInput, Registry, State};
use outgate_policy::Size;
use outgate_trace::{Role, SandboxId, Status};
use outgate_upload_broker::Artifact;
use serde_json::json;

use crate::cli::ArtifactsCommand;
use crate::settings::Settings;
use crate::{Answer, output};

/// Leaves room for a digest before it, within a file system's 255 bytes.
const MAX_FILE_NAME_BYTES: usize = 180;
const SHORTEST_DIGEST: usize = 12;

pub(crate) fn run(settings: &Settings, command: &ArtifactsCommand) -> Result<Answer> {
    match command {
        ArtifactsCommand::List { id } => {
            crate::trace::if_sound(settings, id, |state| list(settings, state, id))
        }
        ArtifactsCommand::Release { id, chosen, to } => release(settings, id, chosen, to),
    }
}

fn artifacts(state: &State, id: &SandboxId) -> Result<Vec<Artifact>> {
    let events = state.evidence().events(id, &[Role::UploadBroker])?;
    Ok(events
        .filter_map(|event| event.map(|event| Artifact::from_event(&event)).transpose())
        .collect::<Result<_, _>>()?)
}

fn list(settings: &Settings, state: &State, id: &SandboxId) -> Result<Answer> {
    let artifacts = artifacts(state, id)?;
    if settings.json {
        artifacts.iter().try_for_each(output::json)?;
    } else {
        let row = |artifact: Artifact| {
            [artifact.sha256, Size(artifact.size).to_string(), artifact.verdict.to_owned(), artifact.name]
        };
        output::table(["SHA256", "SIZE", "VERDICT", "NAME"], artifacts.into_iter().map(row))?;
    }
    Ok(Answer::Yes)
}

fn release(settings: &Settings, id: &SandboxId, chosen: &[String], folder: &Path) -> Result<Answer> {
    let (state, record) = settings.find_sandbox(id)?;
    // Names and digests come from the trace, so they are only as good as it is.
    if crate::trace::verify(&state, id, record.as_ref(), None)?.status == Status::Altered {
        output::note(format_args!(
            "nothing was released: the trace doesn't verify; see `{}`",
            settings.command(&format!("trace verify {id}"))
        ));
        return Ok(Answer::No);
    }
    let is = |artifact: &Artifact, word: &String| {
        artifact.name == *word || (word.len() >= SHORTEST_DIGEST && artifact.sha256.starts_with(word))
    };
    let mut artifacts = artifacts(&state, id)?;
    if let Some(word) = chosen.iter().find(|word| !artifacts.iter().any(|artifact| is(artifact, word))) {
        bail!(BadInput(format!(
            "{id} has no artifact {word:?}; `{}` shows those it has",
            settings.command(&format!("artifacts list {id}"))
        )));
    }
    artifacts.retain(|artifact| chosen.is_empty() || chosen.iter().any(|word| is(artifact, word)));
    // The last upload of a name is the one that gets it.
    artifacts.reverse();
    let mut distinct = std::collections::HashSet::new();
    artifacts.retain(|artifact| distinct.insert((artifact.name.clone(), artifact.sha256.clone())));
    if artifacts.is_empty() {
        output::note(format_args!("{id} uploaded nothing"));
    }
    fs::create_dir_all(folder)
        .map_err(|error| BadInput(format!("{} can't be used as a folder: {error}", folder.display())))?;

    let (registry, source) = (Registry::open(&state)?, Artifact::folder(&state.quarantine(), id));
    let operator = crate::settings::operator();
    let mut answer = Answer::Yes;
    for artifact in &artifacts {
        let copied = copy(&source.join(&artifact.sha256), artifact, folder)
            .with_context(|| format!("could not release {:?}", artifact.name))?;
        let Some(path) = copied else {
            output::note(format_args!(
                "{} was not released: the stored file no longer matches its digest",
                artifact.name
            ));
            answer = Answer::No;
            continue;
        };
        registry.record_release(id, &artifact.sha256, &std::path::absolute(&path)?, &operator)?;
        // The rest are still released if nobody is reading.
        _ = match settings.json {
            true => output::json(&json!({
                "name": artifact.name,
                "size": artifact.size,
                "sha256": artifact.sha256,
                "path": path,
            })),
            false => output::line(path.display()),
        };
    }
    Ok(answer)
}

/// `None` if the stored file is damaged. Nothing in `folder` is replaced, and no link is followed.
fn copy(source: &Path, artifact: &Artifact, folder: &Path) -> io::Result<Option<PathBuf>> {
    let mut copy = tempfile::Builder::new()
        .prefix(".partial-")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    if digest(source, &mut copy)? != artifact.sha256 {
        return Ok(None);
    }
    let name = file_name(&artifact.name);
    for path in [
        name.clone(),
        format!("{}-{name}", &artifact.sha256[..SHORTEST_DIGEST]),
        format!("{}-{name}", artifact.sha256),
    ]
    .map(|name| folder.join(name))
    {
        match copy.persist_noclobber(&path) {
            Ok(_) => return Ok(Some(path)),
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => return Err(failed.error),
            Err(_)
                if fs::symlink_metadata(&path)?.is_file()
                    && digest(&path, &mut io::sink())? == artifact.sha256 =>
            {
                return Ok(Some(path));
            }
            Err(failed) => copy = failed.file,
        }
    }
    Err(io::Error::other("other files have every name that it could take; use an empty folder"))
}

fn digest(path: &Path, copy: &mut impl Write) -> io::Result<String> {
    let (mut file, mut context, mut block) =
        (File::open(path)?, aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256), vec![0; 256 << 10]);
    while let length @ 1.. = file.read(&mut block)? {
        context.update(&block[..length]);
        copy.write_all(&block[..length])?;
    }
    Ok(hex::encode(context.finish()))
}

/// One plain component: never a path, a hidden file such as `.bashrc`, or something like an option.
fn file_name(name: &str) -> String {
    let keep = |(position, c): (usize, char)| {
        if c.is_alphanumeric() || (position > 0 && "._-+".contains(c)) { c } else { '_' }
    };
    let safe: String = name.chars().enumerate().map(keep).collect();
    match safe.len().checked_sub(MAX_FILE_NAME_BYTES) {
        // The end is kept, since it has the extension.
        Some(excess @ 1..) => format!("_{}", &safe[safe.ceil_char_boundary(excess)..]),
        _ => safe,
    }
}
