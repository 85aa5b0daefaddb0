//! The files that a container is given: Outgate's settings, and the host's paths that were asked for.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::OWN_FOLDER;

use super::docker::{self, Container};
use crate::client_settings;
use crate::config::launch_builder::LaunchBuilder;
use crate::folder::is_within;
use crate::run::choices::Choices;
use crate::trust::{Roots, SystemStore};

/// The flags that mount the paths of `--read` and `--write` at their own places.
///
/// Within them, `hidden` is covered. The policy and the `scripts` are read-only, and so is each `.git` above it or at their top.
pub(super) fn mounts(
    choices: &Choices,
    policy: &Path,
    hidden: &[PathBuf],
    scripts: &[PathBuf],
    resolv_conf: &Path,
    working_folder: &Path,
) -> Result<Vec<OsString>> {
    let writable = &choices.writable;
    if let Some(link) = outgate_fence::links_on_the_way(policy).iter().find(|link| is_within(link, writable))
    {
        bail!(BadInput(format!(
            "the policy is reached through {}, a link that the command could replace; name the file itself with --policy",
            link.display()
        )));
    }
    let shown = [&writable[..], &choices.readable].concat();
    let real_within =
        |path: &Path, folders: &[PathBuf]| path.canonicalize().ok().filter(|real| is_within(real, folders));
    let repositories =
        writable.iter().map(PathBuf::as_path).chain(policy.ancestors()).map(|folder| folder.join(".git"));
    let protected = repositories
        .chain([policy.to_owned()])
        .chain(scripts.iter().cloned())
        .filter_map(|path| real_within(&path, writable));
    let read_only: Vec<_> = choices.readable.iter().cloned().chain(protected).collect();
    let hidden: Vec<_> = hidden.iter().filter_map(|path| real_within(path, &shown)).collect();

    // By target, so that each has one mount. The stricter ones come later, and win.
    let mut flags = std::collections::BTreeMap::new();
    // A mount point can't be renamed, and renaming a folder would take a protected path from under its mount.
    let above = read_only.iter().chain(&hidden).flat_map(|path| path.ancestors().skip(1));
    let above = above.filter(|folder| is_within(folder, writable) && !is_within(folder, &read_only));
    for path in writable.iter().map(PathBuf::as_path).chain(above) {
        flags.insert(path, bind_mount(path, path, false)?);
    }
    for path in &read_only {
        flags.insert(path, bind_mount(path, path, true)?);
    }
    for path in &hidden {
        let cover = match path.is_dir() {
            true => format!("--mount=type=tmpfs,{},readonly", field("target", path)?).into(),
            false => bind_mount(Path::new("/dev/null"), path, true)?,
        };
        flags.insert(path, cover);
    }
    // Nothing can be mounted inside a folder that is covered.
    flags.retain(|target, _| !target.parent().is_some_and(|parent| is_within(parent, &hidden)));
    let mut flags: Vec<_> = flags.into_values().collect();
    flags.push(bind_mount(resolv_conf, Path::new("/etc/resolv.conf"), true)?);
    if is_within(working_folder, &shown) {
        flags.extend(["--workdir".into(), working_folder.into()]);
    }
    Ok(flags)
}

pub(super) fn bind_mount(source: &Path, target: &Path, is_read_only: bool) -> Result<OsString> {
    let source = field("source", source)?;
    let target = field("target", target)?;
    Ok(format!("--mount=type=bind,{source},{target},readonly={is_read_only}").into())
}

/// One field of `--mount`, whose value is a line of CSV.
fn field(key: &str, path: &Path) -> Result<String> {
    match path.to_str() {
        Some(text) => Ok(format!("\"{key}={}\"", text.replace('"', "\"\""))),
        None => bail!(BadInput(format!("Docker can't mount {}, whose name is not UTF-8", path.display()))),
    }
}

/// Copies the clients' settings into a container that has yet to start, and adds `roots` to its trust store.
pub(super) fn copy_settings(container: &Container, builder: &LaunchBuilder<'_>, roots: &Roots) -> Result<()> {
    let own = client_settings::steered_files(OWN_FOLDER, &roots.all, &builder.profile, &builder.pins());
    let mut files = Vec::from(own.map(|(name, contents)| (format!("{OWN_FOLDER}/{name}"), contents)));
    let (store, bundle) = SystemStore::find(|path| read(container, path));
    files.push((store.bundle.to_owned(), roots.added_to(&bundle.unwrap_or_default())));
    files.extend(
        roots.anchors().into_iter().map(|(name, text)| (format!("{}/{name}", store.anchors), text.into())),
    );

    let mut archive = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path.trim_start_matches('/'), &contents[..])?;
    }
    docker::call(&["cp", "-", &format!("{}:/", container.name)], &archive.into_inner()?).map(drop)
}

/// The contents of a file in the container, if it has that one.
fn read(container: &Container, path: &str) -> Option<Vec<u8>> {
    let archive =
        docker::call(&["cp", "--follow-link", &format!("{}:{path}", container.name), "-"], &[]).ok()?;
    let mut contents = Vec::new();
    tar::Archive::new(&archive[..]).entries().ok()?.next()?.ok()?.read_to_end(&mut contents).ok()?;
    Some(contents)
}
