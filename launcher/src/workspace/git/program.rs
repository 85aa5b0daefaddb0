//! The host's own `git`, which reads configurations and indexes for Outgate.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::Repository;
use super::config::{Config, Setting};
use crate::folder::is_within;

/// The variables by which git finds the user's settings.
const VARIABLES: [&str; 5] =
    ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];

/// The host's `git` program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Git {
    program: PathBuf,
    variables: Vec<(String, OsString)>,
}

/// A setting, and where git found it.
pub struct Found {
    /// `system`, `global`, `local` or `worktree`.
    pub scope: String,
    pub file: PathBuf,
    pub setting: Setting,
}

impl Git {
    /// The first on the path that the sandbox could not have written.
    pub fn find(writable: &[PathBuf]) -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders =
            std::env::split_paths(&path).chain(["/usr/bin".into()]).filter(|folder| folder.is_absolute());
        let program = folders.map(|folder| folder.join("git")).find(|program| {
            !is_within(program, writable)
                && program.canonicalize().is_ok_and(|real| real.is_file() && !is_within(&real, writable))
        })?;
        let variables = VARIABLES.iter().filter_map(|name| Some((name.to_string(), std::env::var_os(name)?)));
        Some(Self { program, variables: variables.collect() })
    }

    /// What `~` means in a setting.
    pub fn home(&self) -> Option<&Path> {
        self.variables.iter().find(|(name, _)| name == "HOME").map(|(_, value)| Path::new(value))
    }

    /// Outside any repository but the one that is named, so that no other's settings apply.
    fn command(&self, folder: Option<&Path>) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .envs(self.variables.iter().cloned())
            .env("PATH", "/usr/bin:/bin")
            .current_dir("/");
        // A partial clone fetches no missing object, and no file monitor is started.
        command.env("GIT_NO_LAZY_FETCH", "1").args(["-c", "core.fsmonitor="]);
        command.envs(folder.map(|folder| ("GIT_DIR", folder)));
        command
    }

    /// Every setting that holds in the repository of this git folder, or outside any, with includes followed.
    pub fn settings(&self, folder: Option<&Path>) -> io::Result<Vec<Found>> {
        let words = ["config", "--list", "--includes", "--show-scope", "--show-origin", "-z"];
        let listed = output(self.command(folder).args(words), b"")?;
        let fields: Vec<_> = listed.split(|byte| *byte == 0).collect();
        let describe = |[scope, origin, setting]: &[&[u8]; 3]| Found {
            scope: String::from_utf8_lossy(scope).into_owned(),
            file: std::ffi::OsStr::from_bytes(origin.strip_prefix(b"file:").unwrap_or(origin)).into(),
            setting: Setting::from_listing(setting),
        };
        Ok(fields.as_chunks().0.iter().map(describe).collect())
    }

    /// Reads a configuration that a sandbox wrote, and follows none of its includes.
    pub(crate) fn parse_config(&self, text: &[u8]) -> io::Result<Config> {
        let listed = output(
            self.command(None).args(["config", "--file", "-", "--no-includes", "--list", "-z"]),
            text,
        )?;
        Ok(listed
            .split(|byte| *byte == 0)
            .filter(|field| !field.is_empty())
            .map(Setting::from_listing)
            .collect())
    }

    /// Sets a key in a file of the host's, or with `None` removes it.
    pub fn set(&self, file: &Path, key: &str, value: Option<&str>) -> io::Result<()> {
        let mut command = self.command(None);
        command.args(["config", "--file"]).arg(file);
        command.args([if value.is_some() { "--replace-all" } else { "--unset-all" }, "--", key]).args(value);
        output(&mut command, b"").map(drop)
    }

    pub(crate) fn is_ignored(&self, worktree: &Path, path: &Path) -> bool {
        let mut command = self.command(Some(&worktree.join(".git")));
        output(
            command
                .env("GIT_WORK_TREE", worktree)
                .args(["check-ignore", "--quiet", "--no-index", "--"])
                .arg(path),
            b"",
        )
        .is_ok()
    }

    /// Whether a file is tracked and has uncommitted changes, or differs between recent branches or commits, so
    /// that `git stash` or `git checkout` would have to replace it.
    pub(crate) fn may_replace(&self, repository: &Repository, file: &Path) -> bool {
        let Some(path) = file.strip_prefix(&repository.worktree).ok().and_then(Path::to_str) else {
            return false;
        };
        let ask =
            |words: &[&str], input: &str| self.ask(&repository.folder, words, input).unwrap_or_default();
        let recent = [
            "for-each-ref",
            "--format=%(objectname)",
            "--sort=-committerdate",
            "--count=100",
            "refs/heads",
            "refs/remotes",
        ];
        let tips = ask(&recent, "") + &ask(&["rev-list", "--max-count=200", "HEAD"], "");
        let names: String =
            ["", "HEAD"].into_iter().chain(tips.lines()).map(|tip| format!("{tip}:{path}\n")).collect();
        let versions = ask(&["cat-file", "--batch-check=%(objectname)"], &names);
        let is_tracked = versions.lines().take(2).any(|line| !line.ends_with(" missing"));
        is_tracked && {
            let on_disk = ask(&["hash-object", "--no-filters", "--", &file.to_string_lossy()], "");
            versions.lines().any(|version| version != on_disk.trim_end())
        }
    }

    /// The object that each ref of a repository points at.
    pub(crate) fn tips(&self, folder: &Path) -> io::Result<BTreeMap<String, String>> {
        let listed = self.ask(folder, &["for-each-ref", "--format=%(refname) %(objectname)"], "")?;
        let pairs = listed.lines().filter_map(|line| line.split_once(' '));
        Ok(pairs.map(|(name, object)| (name.to_owned(), object.to_owned())).collect())
    }

    /// The paths and contents of the wanted files that are staged, or are in a commit that none of the earlier `tips` leads to.
    pub(crate) fn new_files(
        &self,
        folder: &Path,
        tips: &BTreeMap<String, String>,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
        const RAW: [&str; 4] = ["--raw", "-z", "--no-abbrev", "--no-renames"];
        let excluded: String = tips.values().map(|tip| format!("^{tip}\n")).collect();
        let commits = self.ask(folder, &["rev-list", "--all", "--ignore-missing", "--stdin"], &excluded)?;
        let committed = self.ask(
            folder,
            &[&["diff-tree", "--stdin", "-r", "-m", "--root", "--no-commit-id"][..], &RAW].concat(),
            &commits,
        )?;
        // It fails where nothing has been committed yet.
        let staged = self
            .ask(folder, &[&["diff-index", "--cached"][..], &RAW, &["HEAD"]].concat(), "")
            .unwrap_or_default();

        // Each change is its two modes, its two hashes and a letter, and then its path.
        let listed = committed + &staged;
        let fields: Vec<_> = listed.split('\0').collect();
        let changes = fields
            .as_chunks()
            .0
            .iter()
            .filter(|[change, path]| !change.ends_with('D') && is_wanted(Path::new(path)));
        let blobs: BTreeSet<_> =
            changes.filter_map(|[change, path]| Some((*path, change.split(' ').nth(3)?))).collect();
        let read = |(path, blob): (&str, &str)| {
            Some((
                path.into(),
                output(self.command(Some(folder)).args(["cat-file", "blob", blob]), b"").ok()?,
            ))
        };
        Ok(blobs.into_iter().filter_map(read).collect())
    }

    fn ask(&self, folder: &Path, words: &[&str], input: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&output(self.command(Some(folder)).args(words), input.as_bytes())?)
            .into_owned())
    }

    /// Whether a repository began as a clone, and a branch of one of its remotes has had this file.
    pub(crate) fn came_by_clone(&self, repository: &Repository, file: &Path) -> bool {
        let finds =
            |words: &[&str]| self.ask(&repository.common, words, "").is_ok_and(|found| !found.is_empty());
        // A clone has this ref from the start, and its log begins so until that expires.
        let log = std::fs::read(repository.common.join("logs/HEAD")).unwrap_or_default();
        let is_clone = finds(&["for-each-ref", "refs/remotes/*/HEAD"])
            || memchr::memmem::find(&log, b"\tclone: from ").is_some();
        let path = file.strip_prefix(&repository.worktree).map(Path::to_string_lossy);
        is_clone
            && path
                .is_ok_and(|path| finds(&["--literal-pathspecs", "rev-list", "-1", "--remotes", "--", &path]))
    }

    /// The paths of the submodules in an index, whose `contents` are in the file `index` of this git folder.
    pub(crate) fn submodules(&self, folder: &Path, index: &str, contents: &[u8]) -> io::Result<Vec<PathBuf>> {
        // Most indexes have neither a submodule's mode nor the mark of a split index anywhere in them.
        let has = |bytes: &[u8]| memchr::memmem::find(contents, bytes).is_some();
        if !has(&0o160000u32.to_be_bytes()) && !has(b"link\0") && contents.len() < 1 << 24 {
            return Ok(Vec::new());
        }
        let listed = self.list_index(folder, index)?;
        let path_of = |line: &[u8]| {
            let tab = line.strip_prefix(b"160000 ").and(line.iter().position(|byte| *byte == b'\t'))?;
            Some(PathBuf::from(std::ffi::OsStr::from_bytes(&line[tab + 1..])))
        };
        Ok(listed.split(|byte| *byte == 0).filter_map(path_of).collect())
    }

    /// The records of the file `index` in this git folder, each ending in a zero byte.
    pub(super) fn list_index(&self, folder: &Path, index: &str) -> io::Result<Vec<u8>> {
        output(self.on_index(folder, index).args(["ls-files", "--stage", "-z"]), b"")
    }

    /// Puts records of that form in it.
    pub(super) fn update_index(&self, folder: &Path, index: &str, records: &[u8]) -> io::Result<()> {
        output(self.on_index(folder, index).args(["update-index", "-z", "--index-info"]), records).map(drop)
    }

    fn on_index(&self, folder: &Path, index: &str) -> Command {
        let mut command = self.command(Some(folder));
        command.env("GIT_INDEX_FILE", folder.join(index)).env("GIT_WORK_TREE", "/");
        command.args(["-c", "core.hooksPath=/dev/null"]);
        command
    }

    /// Sets a key for the working tree of this git folder alone.
    pub(super) fn set_for_worktree(&self, folder: &Path, key: &str, value: &str) -> io::Result<()> {
        self.ask(folder, &["config", "--local", "extensions.worktreeConfig", "true"], "")?;
        self.set(&folder.join("config.worktree"), key, Some(value))
    }

    /// Whether a file is neither tracked nor ignored, so that `git clean` and `git stash -u` would remove it.
    pub(super) fn is_untracked(&self, folder: &Path, worktree: &Path, path: &str) -> bool {
        let mut command = self.command(Some(folder));
        command.env("GIT_WORK_TREE", worktree).current_dir(worktree);
        let words = ["--literal-pathspecs", "ls-files", "--others", "--exclude-standard", "--", path];
        output(command.args(words), b"").is_ok_and(|listed| !listed.is_empty())
    }
}

fn output(command: &mut Command, input: &[u8]) -> io::Result<Vec<u8>> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut pipe = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let done = std::thread::scope(|scope| {
        // If git stops reading, its status says why.
        scope.spawn(move || pipe.write_all(input));
        child.wait_with_output()
    })?;
    match done.status.success() {
        true => Ok(done.stdout),
        false => Err(io::Error::other(format!("git said: {}", String::from_utf8_lossy(&done.stderr).trim()))),
    }
}
