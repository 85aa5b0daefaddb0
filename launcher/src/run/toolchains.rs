//! Finds the toolchains that `PATH`, the toolchain variables and the command's own name lead to.
//!
//! Only the parts of an installation that hold programs are shown, since its folder often has logins,
//! caches or a whole other project beside them. No link in a writable folder is followed, but for a
//! virtual environment's link to its Python: a sandbox could have made it.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::own_folders::{Base, from_variable};
use crate::folder::is_within;
use crate::home::OwnFolder;

/// The names of a folder that holds only programs.
const PROGRAM_FOLDERS: [&str; 6] = ["bin", "sbin", "libexec", "shims", "condabin", ".bin"];
/// What is shown of a folder such as `~/.local`, which many things share.
const SHARED_PARTS: &str = "lib lib32 lib64 libexec";
/// What is shown of one program's installation.
const PARTS: &str = "bin sbin lib lib32 lib64 libexec include share man";
/// An entry that marks a kind of installation, and the further parts that it has.
const MARKED_PARTS: [(&str, &str); 7] = [
    ("pyvenv.cfg", "pyvenv.cfg"),
    ("shims", "shims versions installs plugins completions version pyenv.d rbenv.d nodenv.d"),
    ("nvm.sh", "nvm.sh nvm-exec alias versions"),
    ("pkg/tool", "VERSION go.env api misc pkg src"),
    ("lib/modules", "release conf jmods"),
    ("Cellar", "Cellar opt Homebrew etc"),
    ("tools/image", "tools"),
];
/// conda's packages put files anywhere in an environment, so it is shown whole but for these.
const NOT_IN_CONDA: [&str; 3] = ["pkgs", "conda-bld", "envs"];

/// Each names an installation.
const INSTALLATION_VARIABLES: [&str; 7] =
    ["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME", "PYENV_ROOT", "NVM_DIR", "GOROOT", "JAVA_HOME"];
/// Each names a program.
const PROGRAM_VARIABLES: [&str; 5] = ["CONDA_EXE", "CC", "CXX", "SHELL", "EDITOR"];
/// Each lists folders, of which those with the names below are shown. Any other may be a project.
const LIBRARY_VARIABLES: [&str; 4] = ["LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "NODE_PATH", "PYTHONPATH"];
const LIBRARY_FOLDERS: [&str; 6] =
    ["lib", "lib64", "pkgconfig", "node_modules", "site-packages", "dist-packages"];

/// WSL puts Windows's folders on the path, with thousands of programs that can't run here.
const PLAN_9_FILE_SYSTEM: i128 = 0x0102_1997;
/// How much of a script is searched for the programs that it starts.
const SCRIPT_HEAD_BYTES: u64 = 4096;

#[derive(Default)]
pub(super) struct Toolchains {
    /// Real paths, to be read-only.
    pub(super) shown: BTreeSet<PathBuf>,
    /// What is in those, but is no part of a program.
    pub(super) hidden: Vec<PathBuf>,
    /// The links on the way to them.
    pub(super) links: BTreeSet<PathBuf>,
}

pub(super) struct Search<'a> {
    pub(super) home: &'a Path,
    pub(super) system: &'a [PathBuf],
    pub(super) own: &'a [OwnFolder],
    /// The project first.
    pub(super) writable: &'a [PathBuf],
    pub(super) found: Toolchains,
    /// The real paths that have been dealt with, and the programs' paths as they were named.
    pub(super) visited: HashSet<OsString>,
    pub(super) followed: HashSet<OsString>,
}

impl Search<'_> {
    pub(super) fn run(mut self, command: Option<&OsStr>) -> Toolchains {
        let listed = |name: &str| {
            std::env::var_os(name)
                .map(|list| Vec::from_iter(std::env::split_paths(&list)))
                .unwrap_or_default()
        };
        let path = listed("PATH");
        for folder in path.iter().filter(|folder| folder.is_absolute()) {
            self.search_folder(folder);
            self.python_behind(&folder.join("python"));
        }
        for installation in INSTALLATION_VARIABLES.into_iter().flat_map(listed) {
            if let Some(real) = self.resolve(&installation) {
                self.installation(&real);
            }
            self.python_behind(&installation.join("bin/python"));
        }
        for environment in self
            .writable
            .first()
            .into_iter()
            .flat_map(|project| entries(project))
            .filter(|folder| folder.join("pyvenv.cfg").exists())
        {
            self.python_behind(&environment.join("bin/python"));
        }
        let command = command.map(Path::new).filter(|command| command.components().count() > 1);
        for program in PROGRAM_VARIABLES
            .into_iter()
            .flat_map(listed)
            .chain(command.and_then(|path| std::path::absolute(path).ok()))
        {
            self.program(&program);
        }
        for folder in
            LIBRARY_VARIABLES.into_iter().flat_map(listed).filter(|folder| is_named(folder, &LIBRARY_FOLDERS))
        {
            self.show(&folder);
        }

        let is_on_path = |name: &str| path.iter().any(|folder| folder.join(name).is_file());
        if is_on_path("rustup") || is_on_path("cargo") {
            self.show(&Base::RustupHome.path(self.home).join("toolchains"));
        }
        if is_on_path("uv") {
            let pythons = from_variable("UV_PYTHON_INSTALL_DIR", self.home)
                .unwrap_or(Base::DataHome.path(self.home).join("uv/python"));
            for python in entries(&pythons).filter(|python| python.join("bin").is_dir()) {
                self.show(&python);
            }
        }
        self.found
    }

    /// The real path, unless a sandbox could have chosen it. The links on the way are noted.
    fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let real = path.canonicalize().ok().filter(|real| path.is_absolute() && real.to_str().is_some())?;
        let links = outgate_fence::links_on_the_way(path);
        if links.iter().chain([&real]).any(|step| is_within(step, self.writable)) {
            return None;
        }
        self.found.links.extend(links);
        Some(real)
    }

    fn show(&mut self, path: &Path) {
        // A part that is a link to the home folder, say, is no part of a program.
        if let Some(real) =
            self.resolve(path).filter(|real| !self.is_shared(real) && !self.is_the_systems(real))
        {
            self.found.shown.insert(real);
        }
    }

    /// Shows a folder without its hidden files, such as `.env`.
    fn show_visible(&mut self, folder: &Path) {
        self.show(folder);
        self.found.hidden.extend(entries(folder).filter(|entry| is_hidden(entry)));
    }

    /// Whether the system's folders show it already. A toolchain's home in one, such as /usr/local/cargo, is replaced.
    fn is_the_systems(&self, path: &Path) -> bool {
        is_within(path, self.system) && !self.own.iter().any(|own| path.starts_with(&own.target))
    }

    /// Whether a program, by its real path, needs nothing beyond the system's folders.
    fn is_packaged_program(&self, real: &Path) -> bool {
        self.is_the_systems(real) && !real.starts_with("/usr/local/bin")
    }

    /// Whether a folder holds more than one program's things.
    fn is_shared(&self, folder: &Path) -> bool {
        let is_above = |path: &Path| path.starts_with(folder);
        folder.components().count() <= 2
            || folder.parent() == Some(Path::new("/home"))
            || is_above(self.home)
            || self.writable.iter().any(|path| is_above(path))
            || folder == self.home.join(".local")
            || Base::MOVABLE.iter().any(|base| base.path(self.home) == folder)
    }

    /// Whether a folder is where one application was unpacked: below /opt, or well below `~/.local`.
    fn is_application(&self, folder: &Path) -> bool {
        let depth_below = |base: &Path| folder.strip_prefix(base).map_or(0, |rest| rest.components().count());
        let is_project = || {
            folder
                .ancestors()
                .take_while(|above| !self.is_shared(above))
                .any(|above| above.join(".git").exists())
        };
        !self.is_shared(folder)
            && (depth_below(Path::new("/opt")) >= 1 || depth_below(&self.home.join(".local")) >= 3)
            && !is_project()
    }

    /// A folder on the path.
    fn search_folder(&mut self, folder: &Path) {
        let is_foreign = rustix::fs::statfs(folder)
            .is_ok_and(|found| i128::from(found.f_type) == PLAN_9_FILE_SYSTEM && folder.starts_with("/mnt"));
        let Some(real) =
            self.resolve(folder).filter(|real| !is_foreign && self.visited.insert(real.join("*").into()))
        else {
            return;
        };
        let is_packaged = self.is_the_systems(&real) && !real.starts_with("/usr/local");
        for entry in fs::read_dir(&real).into_iter().flatten().flatten() {
            let leads_elsewhere = || {
                entry.file_type().is_ok_and(|kind| kind.is_symlink())
                    && fs::read_link(entry.path()).is_ok_and(|text| text.components().count() > 1)
            };
            let path = entry.path();
            if !is_packaged && entry.file_type().is_ok_and(|kind| kind.is_file()) {
                // Its folder's path is real, so its own is too.
                let is_wanted = !self.is_packaged_program(&path) && !is_within(&path, self.writable);
                if is_wanted && path.to_str().is_some() && is_program(&path) {
                    self.real_program(&path);
                }
            } else if !is_packaged || leads_elsewhere() {
                self.program(&path);
            }
        }
        if real == Base::PnpmHome.path(self.home) {
            for part in ["global", "nodejs", ".tools"].iter() {
                self.show(&real.join(part));
            }
        }
    }

    fn program(&mut self, path: &Path) {
        // Hundreds of shims start the same few programs.
        if !self.followed.insert(path.into()) || !is_program(path) {
            return;
        }
        if self.is_the_systems(path) && path.canonicalize().is_ok_and(|real| self.is_packaged_program(&real))
        {
            return;
        }
        if let Some(real) = self.resolve(path) {
            self.real_program(&real);
        }
    }

    /// A program by its real path, which no sandbox could have chosen.
    fn real_program(&mut self, real: &Path) {
        let Some(folder) = real.parent().filter(|_| self.visited.insert(real.into())) else { return };
        if let Some(packages) = real.ancestors().filter(|above| above.ends_with("node_modules")).last() {
            self.show(packages);
        } else if is_named(folder, &PROGRAM_FOLDERS) {
            if self.visited.insert(folder.into()) {
                self.show_visible(folder);
                self.installation(folder.parent().unwrap_or(folder));
            }
        } else if self.is_application(folder) {
            if self.visited.insert(folder.into()) {
                self.show_visible(folder);
            }
        } else if !self.is_the_systems(real) {
            self.found.shown.insert(real.to_owned());
        }
        for started in programs_started_by(real, self.home) {
            self.program(&started);
        }
    }

    fn installation(&mut self, prefix: &Path) {
        if !self.visited.insert(prefix.join("**").into()) {
            return;
        }
        if prefix.join("conda-meta").is_dir() && prefix != self.home {
            // `conda env config vars` keeps its values in the last of these.
            let secrets = [".condarc", "condarc", "conda-meta/state", "pkgs"].map(|name| prefix.join(name));
            self.found.hidden.extend(secrets);
            for part in entries(prefix).filter(|part| !is_hidden(part) && !is_named(part, &NOT_IN_CONDA)) {
                self.show(&part);
            }
            for environment in entries(&prefix.join("envs")).filter(|environment| !environment.is_symlink()) {
                self.installation(&environment);
            }
            return;
        }
        let mut parts = vec![if self.is_shared(prefix) { SHARED_PARTS } else { PARTS }];
        if prefix != self.home {
            parts.extend(
                MARKED_PARTS.iter().filter(|(mark, _)| prefix.join(mark).exists()).map(|(_, parts)| *parts),
            );
        }
        for part in parts.into_iter().flat_map(str::split_whitespace) {
            self.show(&prefix.join(part));
        }
        if prefix.join("pyvenv.cfg").exists() {
            self.program(&prefix.join("bin/python"));
        }
    }

    /// Follows the link of a virtual environment in a writable folder, if it leads to an installation of Python.
    fn python_behind(&mut self, link: &Path) {
        let Some(real) = link.canonicalize().ok().filter(|_| is_within(link, self.writable)) else { return };
        let library = real.ancestors().nth(2).map(|prefix| prefix.join("lib")).unwrap_or_default();
        let is_python = real.parent().is_some_and(|folder| folder.ends_with("bin"))
            && entries(&library).any(|version| version.join("os.py").is_file());
        if is_python && !is_within(&real, self.writable) {
            self.found.links.extend(
                outgate_fence::links_on_the_way(link)
                    .into_iter()
                    .filter(|step| !is_within(step, self.writable)),
            );
            self.program(&real);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.to_str().is_some())
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// A script's interpreter, and the programs that it hands over to with `exec`, as wrappers and shims do.
fn programs_started_by(script: &Path, home: &Path) -> Vec<PathBuf> {
    let mut head = Vec::with_capacity(SCRIPT_HEAD_BYTES as usize);
    if fs::File::open(script).and_then(|file| file.take(SCRIPT_HEAD_BYTES).read_to_end(&mut head)).is_err()
        || !head.starts_with(b"#!")
    {
        return Vec::new();
    }
    let head = String::from_utf8_lossy(&head);
    let starts_one = |line: &&str| {
        line.starts_with("#!") || line.trim_start_matches([' ', '\t', '\'']).starts_with("exec")
    };
    let words = head.lines().filter(starts_one).flat_map(|line| line.split([' ', '\t', '"', '\'', '!']));
    let in_home = |word: &str| {
        ["$HOME/", "${HOME}/", "~/"].iter().find_map(|start| Some(home.join(word.strip_prefix(start)?)))
    };
    words.map(|word| in_home(word).unwrap_or(word.into())).filter(|path| path.is_absolute()).collect()
}
