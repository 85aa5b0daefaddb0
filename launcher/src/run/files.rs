//! Puts the sandbox's file system together: the system, the toolchains, the project and a home of its own.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_control::BadInput;
use outgate_fence::{Files, Mount, OWN_FOLDER, Source, TEMPORARY_FOLDERS, links_on_the_way};

use super::choices::Choices;
use super::own_folders::{self, Base};
use super::project::Project;
use super::toolchains::{Search, Toolchains};
use super::{system, tool_settings};
use crate::folder::{Folder, is_within, key_of};
use crate::home::{OwnFolder, Seed, Storage};
use crate::settings::PolicyFile;
use crate::trust;
use crate::workspace::{Prepared, state_folders_in};

/// Where the sandbox has the folders that last for one run, and that links in its home lead to.
const CACHES: &str = "/var/cache/outgate";

/// Where the sandbox has a folder of the host's whose own place is taken by a writable one.
pub(crate) fn host_view(path: &Path) -> PathBuf {
    Path::new(OWN_FOLDER).join("host").join(path.strip_prefix("/").unwrap_or(path))
}

/// The file system while it is being planned.
pub(super) struct View<'a> {
    choices: &'a Choices,
    storage: &'a Storage,
    home: PathBuf,
    /// The home folder first.
    pub(super) own_folders: Vec<OwnFolder>,
    /// Otherwise only the gate stands between the sandbox's edit of the policy and its use.
    pub(super) is_policy_frozen: bool,
    files: Files,
    seeds: Vec<(PathBuf, Seed)>,
}

impl<'a> View<'a> {
    /// All that doesn't depend on what is in the project.
    pub(super) fn new(
        project: &Project,
        file: &PolicyFile,
        choices: &'a Choices,
        storage: &'a Storage,
        command: Option<&std::ffi::OsStr>,
    ) -> Result<Self> {
        let home = own_folders::home();
        let mut view = Self {
            choices,
            storage,
            own_folders: vec![storage.home(&home)],
            home,
            is_policy_frozen: !project.git_may_replace(&file.path),
            files: Files::default(),
            seeds: Vec::new(),
        };
        for folder in Base::MOVABLE.map(|base| base.path(&view.home)).into_iter().collect::<BTreeSet<_>>() {
            if view.own_folder_of(&folder).is_none() && !view.is_given(&folder) {
                view.own_folders.push(storage.elsewhere(&folder));
            }
        }
        for OwnFolder { target, store } in &view.own_folders {
            view.files.mounts.push(Mount { target: target.clone(), source: Source::Writable(store.clone()) });
        }
        view.files.mounts.extend(choices.writable.iter().map(|path| Mount::writable(path)));
        view.files.mounts.extend(choices.readable.iter().map(|path| Mount::read_only(path)));
        view.files.frozen.extend(
            choices
                .readable
                .iter()
                .filter(|path| is_within(path, &choices.writable) && !choices.writable.contains(path))
                .cloned(),
        );
        view.files.hidden.extend(choices.readable.iter().flat_map(|path| state_folders_in(path)));

        let named = system::folders();
        let real: Vec<_> = named.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
        view.files.mounts.extend(real.iter().map(|folder| Mount::read_only(folder)));

        let search = Search {
            home: &view.home,
            system: &real,
            own: &view.own_folders,
            writable: &choices.writable,
            found: Toolchains::default(),
            visited: HashSet::new(),
            followed: HashSet::new(),
        };
        // Each half makes some thousands of calls to the kernel.
        let (toolchains, replacements, unreadable, copies) = std::thread::scope(|scope| {
            let searching = std::thread::Builder::new().spawn_scoped(scope, || search.run(command))?;
            let replacements = system::replacements(project.git.as_ref(), &view.home);
            let unreadable = system::hidden();
            let copies = tool_settings::copies(project, &view.home);
            let toolchains = searching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            anyhow::Ok((toolchains, replacements, unreadable, copies))
        })?;
        view.files
            .mounts
            .extend(replacements.into_iter().filter(|mount| !is_within(&mount.target, &choices.writable)));
        view.hide_unless_given(unreadable);
        let Toolchains { shown, hidden, mut links } = toolchains;
        view.hide_unless_given(hidden);
        for path in shown.iter() {
            view.show_toolchain(path);
        }
        let variables = Base::MOVABLE
            .iter()
            .chain(&[Base::Home])
            .filter_map(|base| std::env::var_os(base.names().0))
            .map(PathBuf::from);
        for path in named
            .into_iter()
            .chain(choices.named.iter().cloned())
            .chain(variables.filter(|path| path.is_absolute()))
        {
            links.extend(links_on_the_way(&path));
        }
        view.add_links(links);
        let mut copies = std::collections::BTreeMap::from_iter(copies);
        copies.extend(
            file.policy.run.home_files.iter().map(|(path, text)| (view.home.join(path), text.clone())),
        );
        view.seeds.extend(copies.into_iter().map(|(path, text)| (path, Seed::Copy(text))));
        view.add_caches()?;
        view.close_projects_parent();
        Ok(view)
    }

    /// Whether the operator has asked for the host's own folder at this path. The sandbox's home overrules a folder above it.
    fn is_given(&self, path: &Path) -> bool {
        let mut given = self.choices.writable.iter().chain(&self.choices.readable);
        given.any(|folder| {
            path.starts_with(folder) && !(path.starts_with(&self.home) && self.home.starts_with(folder))
        })
    }

    fn own_folder_of(&self, path: &Path) -> Option<&OwnFolder> {
        self.own_folders
            .iter()
            .filter(|own| path.starts_with(&own.target))
            .max_by_key(|own| own.target.as_os_str().len())
    }

    fn hide_unless_given(&mut self, paths: Vec<PathBuf>) {
        let paths: Vec<_> =
            paths.into_iter().filter(|path| !self.is_given(path) && !path.is_symlink()).collect();
        self.files.hidden.extend(paths);
    }

    /// The folders that installers write to stay the sandbox's own, with a link to each of the host's entries.
    fn show_toolchain(&mut self, path: &Path) {
        let local = self.home.join(".local");
        let mut install_folders =
            [Base::CargoHome, Base::GoPath].map(|base| base.path(&self.home).join("bin")).to_vec();
        install_folders.extend([local.join("bin"), local.join("lib")]);
        if self.is_given(path) {
            return;
        }
        if !install_folders.iter().any(|folder| folder == path) {
            if !is_within(path, &install_folders) {
                self.files.mounts.push(Mount::read_only(path));
            }
            return;
        }
        self.files.mounts.push(Mount { target: host_view(path), source: Source::ReadOnly(path.to_owned()) });
        for entry in fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let packages = entry.join("site-packages");
            if entry.to_str().is_none() || self.files.hidden.contains(&entry) {
                continue;
            } else if packages.is_dir() && !entry.join("os.py").exists() {
                // Python reads the host's `pip install --user` packages after the sandbox's own.
                self.seeds.push((
                    packages.join("outgate-host.pth"),
                    Seed::Copy(format!("{}\n", host_view(&packages).display())),
                ));
            } else {
                let text = fs::read_link(&entry).unwrap_or_else(|_| host_view(&entry));
                self.seeds.push((entry, Seed::Link(text)));
            }
        }
    }

    /// Repeats the host's links on the way to what is shown, so that each is found by its usual name.
    fn add_links(&mut self, links: BTreeSet<PathBuf>) {
        for link in links.into_iter().filter(|link| link.to_str().is_some() && link != Path::new("/var/run"))
        {
            let is_taken = self.files.mounts.iter().any(|mount| mount.target.starts_with(&link))
                || self.seeds.iter().any(|(path, seed)| {
                    path.starts_with(&link) || (link.starts_with(path) && matches!(seed, Seed::Link(_)))
                });
            if let Some(text) = fs::read_link(&link).ok().filter(|_| !is_taken && !self.is_given(&link)) {
                self.files.mounts.push(Mount { target: link, source: Source::Link(text) });
            }
        }
    }

    /// Each cache is a link to a folder that lasts for this run, so that the home has no mount that `rm -r` would stop at.
    fn add_caches(&mut self) -> Result<()> {
        let store = self.storage.scratch.join("caches");
        let folder = Folder::create(&store)?;
        let browser_roots = self.browser_database().0;
        for path in own_folders::caches(&self.home).into_iter().chain([browser_roots]) {
            let holds_a_mount = self.files.mounts.iter().any(|mount| mount.target.starts_with(&path));
            if self.is_given(&path) || holds_a_mount {
                continue;
            }
            let key = key_of(&path);
            folder.dir().create_dir(&key)?;
            if path == own_folders::yarn_folder(&self.home) {
                // Yarn's Plug'n'Play loses track of packages whose folder is behind a link.
                self.files.mounts.push(Mount { target: path, source: Source::Writable(store.join(key)) });
            } else {
                self.seeds.push((path, Seed::Cache(Path::new(CACHES).join(key))));
            }
        }
        self.files.mounts.push(Mount { target: CACHES.into(), source: Source::Writable(store) });
        Ok(())
    }

    /// The folder of Chromium's trust store in the sandbox, and the store's file on the host.
    pub(super) fn browser_database(&self) -> (PathBuf, PathBuf) {
        let file = self.home.join(trust::NSS_DATABASE);
        let folder = file.parent().unwrap_or(&file);
        (
            folder.to_owned(),
            self.storage
                .scratch
                .join("caches")
                .join(key_of(folder))
                .join(file.file_name().unwrap_or_default()),
        )
    }

    /// A write to `../result` must fail, and not land in the sandbox's home or in its /tmp.
    fn close_projects_parent(&mut self) {
        let Some(parent) = self.choices.writable.first().and_then(|project| project.parent()) else { return };
        let is_in_temporary =
            TEMPORARY_FOLDERS.iter().any(|folder| parent.starts_with(folder) && parent != Path::new(folder));
        let is_in_own = self.own_folder_of(parent).is_some_and(|own| own.target != parent);
        let is_for_tools = is_in_own
            && (parent.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
                || self.seeds.iter().any(|(path, _)| path.starts_with(parent)));
        let is_mounted =
            self.is_given(parent) || self.files.mounts.iter().any(|mount| mount.target == parent);
        if (is_in_temporary || is_in_own) && !is_for_tools && !is_mounted {
            self.files.mounts.push(Mount { target: parent.to_owned(), source: Source::Empty });
        }
    }

    /// Makes these files read-only.
    pub(super) fn freeze(&mut self, paths: Vec<PathBuf>) {
        self.files.frozen.extend(paths);
    }

    /// Adds what protects the policy, the secrets and git, and makes the sandbox's own folders ready.
    pub(super) fn finish(
        &mut self,
        file: &PolicyFile,
        secrets: Vec<PathBuf>,
        prepared: &Prepared,
    ) -> Result<Files> {
        check_single_name(&file.path, &self.choices.writable)?;
        self.files.mounts.extend(prepared.mounts.iter().cloned());
        self.files.frozen.extend(
            prepared
                .frozen
                .iter()
                .cloned()
                .chain(file.rule_files())
                .chain(self.is_policy_frozen.then(|| file.path.clone()))
                .chain(binary()),
        );
        self.files.guarded.extend(secrets.iter().cloned().chain(binary()));
        self.files.hidden.extend(secrets.into_iter().chain(prepared.other_state_folders.iter().cloned()));
        self.files.host_sockets =
            outgate_fence::host_sockets().context("could not list the host's sockets")?;
        self.seed_own_folders()?;
        Ok(std::mem::take(&mut self.files))
    }

    /// What lies directly in one of the sandbox's own folders is made there by the launcher, and the rest by the fence.
    fn seed_own_folders(&mut self) -> Result<()> {
        let mounts = std::mem::take(&mut self.files.mounts);
        let around = |path: &Path| {
            let folders =
                mounts.iter().filter(|mount| path.starts_with(&mount.target) && mount.target != path);
            folders.max_by_key(|mount| mount.target.as_os_str().len())
        };
        let mut seeds = Vec::new();
        for (path, seed) in std::mem::take(&mut self.seeds) {
            match (around(&path), seed) {
                (_, _) if self.is_given(&path) => {}
                (Some(outer), seed) if self.own_folders.iter().any(|own| own.target == outer.target) => {
                    seeds.push((outer.target.clone(), path, seed))
                }
                (_, Seed::Cache(text)) => {
                    self.files.mounts.push(Mount { target: path, source: Source::Link(text) })
                }
                _ => {}
            }
        }
        for mount in &mounts {
            let own = around(&mount.target)
                .filter(|outer| self.own_folders.iter().any(|own| own.target == outer.target));
            match (own, &mount.source) {
                (Some(own), Source::Link(text)) => {
                    seeds.push((own.target.clone(), mount.target.clone(), Seed::Link(text.clone())));
                    continue;
                }
                (Some(own), source) => {
                    let is_folder =
                        !matches!(source, Source::ReadOnly(path) | Source::Writable(path) if path.is_file());
                    seeds.push((own.target.clone(), mount.target.clone(), Seed::MountPoint { is_folder }));
                }
                (None, _) => {}
            }
            self.files.mounts.push(mount.clone());
        }
        for own in &self.own_folders {
            let inside = seeds.extract_if(.., |(folder, ..)| *folder == own.target);
            let inside = inside
                .filter_map(|(_, path, seed)| Some((path.strip_prefix(&own.target).ok()?.to_owned(), seed)));
            self.storage.seed(own, &inside.collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

/// A mount protects one name of a file, and a hard link is another.
fn check_single_name(policy: &Path, writable: &[PathBuf]) -> Result<()> {
    let found = fs::metadata(policy)?;
    let is_exposed =
        writable.iter().any(|path| fs::metadata(path).is_ok_and(|other| other.dev() == found.dev()));
    if found.nlink() > 1 && found.uid() == rustix::process::geteuid().as_raw() && is_exposed {
        bail!(BadInput(format!(
            "{} has other hard links, through which the command could change it; use a copy",
            policy.display()
        )));
    }
    Ok(())
}

/// The running file, and the name that it was started by, which may be a link to it.
fn binary() -> impl Iterator<Item = PathBuf> {
    let named =
        std::env::args_os().next().map(PathBuf::from).and_then(|name| match name.components().count() {
            1 => std::env::split_paths(&std::env::var_os("PATH")?)
                .map(|folder| folder.join(&name))
                .find(|path| path.is_file()),
            _ => Some(name),
        });
    std::env::current_exe().into_iter().chain(named.and_then(|path| std::path::absolute(path).ok()))
}
