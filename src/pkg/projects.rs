//! What a project needs that its lockfiles leave out: build backends, its package manager and its Go toolchain.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use outgate_control::BadInput;
use outgate_fence::read_lockfile;
use outgate_launcher::settings::{PolicyFile, host_tool};
use outgate_pkg_broker::{GoMod, Listing, Need, Project, PythonTarget, Status};
use outgate_policy::{Ecosystem, decode_text};

const PYPROJECT: &str = "pyproject.toml";
pub(super) const MANIFESTS: [&str; 3] = [PYPROJECT, "setup.py", "setup.cfg"];

/// The tools that the manifests beside the lockfiles have their clients download.
pub(crate) fn tools(listing: &Listing) -> Vec<Need> {
    let mut needs = Vec::new();
    for path in listing.files.keys() {
        let beside =
            |name: &str| read_lockfile(&path.with_file_name(name)).ok().map(|bytes| decode_text(&bytes));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".sum") {
            let module = beside("go.mod").or_else(|| beside("go.work")).map(|text| GoMod::parse(&text));
            needs.extend(module.and_then(|module| module.toolchain_beyond(&host_go())));
        } else if ["yarn.lock", "pnpm-lock.yaml", "package-lock.json"].contains(&&*name) {
            needs.extend(beside("package.json").and_then(|text| package_manager(&text)).unwrap_or_default());
        }
    }
    needs.sort();
    needs.dedup();
    needs
}

/// The npm packages that hold the program which a `package.json` names as its `packageManager`.
fn package_manager(manifest: &str) -> Option<Vec<Need>> {
    let manifest: serde_json::Value = serde_json::from_str(manifest).ok()?;
    let (name, version) = manifest["packageManager"].as_str()?.split('+').next()?.split_once('@')?;
    let need = |package: &str| Need::of_spec(Ecosystem::Npm, &format!("{package}@{version}"));
    Some(match name {
        "yarn" if !version.starts_with("1.") => vec![need("@yarnpkg/cli-dist")],
        // A pnpm that was installed as one binary switches to that form of the other version.
        "pnpm" => vec![need("pnpm"), need("@pnpm/exe").optional()],
        "yarn" | "npm" => vec![need(name)],
        _ => return None,
    })
}

/// The version of the host's go, such as `1.22.1`. It is empty if there is none.
fn host_go() -> String {
    let answer = host_tool("go", None).args(["env", "GOVERSION"]).current_dir("/").output();
    answer.map(|answer| String::from_utf8_lossy(&answer.stdout).trim().replace("go", "")).unwrap_or_default()
}

/// The Python projects that were named, and those beside a lockfile of a project that installs itself.
pub(crate) fn python_projects(listing: &Listing, named: &[PathBuf]) -> Result<Vec<Project>> {
    let local: Vec<_> = listing
        .packages
        .iter()
        .filter(|package| package.ecosystem == Ecosystem::Pypi && package.status == Status::Local)
        .collect();
    // A requirements file says `-e .`, and leaves the rest to pip.
    let needs_dependencies =
        local.iter().any(|package| package.name == "." || package.name.starts_with(".["));
    let installs_itself = |path: &Path| ["poetry.lock", "pdm.lock"].iter().any(|name| path.ends_with(name));
    let is_python = |path: &&PathBuf| installs_itself(path) || !local.is_empty();
    let manifest_in =
        |folder: &Path| MANIFESTS.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    // A workspace's members are built too, each with its own backend.
    let members = local.iter().filter_map(|package| package.source.as_deref().map(Path::new));
    let members = Vec::from_iter(
        members.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_)))),
    );
    let folders = listing.files.keys().filter(is_python).filter_map(|path| path.parent());
    let beside = folders
        .flat_map(|folder| members.iter().map(|member| folder.join(member)).chain([folder.to_owned()]));
    let beside = beside.filter_map(|folder| manifest_in(&folder));
    let mut all: std::collections::BTreeMap<_, _> = beside.map(|path| (path, needs_dependencies)).collect();
    for path in named {
        all.insert(std::path::absolute(path)?, true);
    }
    let here = std::env::current_dir()?;
    let project = |(path, needs_dependencies): (PathBuf, bool)| {
        let file = path.strip_prefix(&here).unwrap_or(&path).display().to_string();
        // With no pyproject.toml, a project has the usual build and states nothing.
        let stated = Some(path.with_file_name(PYPROJECT))
            .filter(|path| path.exists())
            .map(|path| read_lockfile(&path));
        let bytes =
            stated.transpose().map_err(|error| BadInput(format!("{file}: {error}")))?.unwrap_or_default();
        Ok(Project { file, text: decode_text(&bytes), needs_dependencies })
    };
    all.into_iter().map(project).collect()
}

pub(super) fn host_python(file: &PolicyFile) -> Option<PythonTarget> {
    // An active environment's own program is never run, since a sandbox may have written it.
    if let Some(folder) = std::env::var_os("VIRTUAL_ENV") {
        let settings = decode_text(&read_lockfile(&Path::new(&folder).join("pyvenv.cfg")).ok()?);
        let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
        let (_, version) = pairs.find(|(key, _)| matches!(key.trim(), "version" | "version_info"))?;
        return version.split(".final").next()?.parse().ok();
    }
    // From the root, so that no `.python-version` of the project chooses which program runs.
    let answer = host_tool("python3", Some(file.folder())).arg("--version").current_dir("/").output().ok()?;
    String::from_utf8_lossy(&answer.stdout).strip_prefix("Python ")?.parse().ok()
}
