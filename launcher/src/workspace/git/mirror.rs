//! Keeps the sandbox's copy of a git folder and the host's own alike.
//!
//! Each file is compared with what it was when the two last agreed, and goes from the side that
//! changed it to the other. Objects go only to the host, since the sandbox reads the host's in place.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use outgate_trace::sha256_hex;
use serde::{Deserialize, Serialize};

use super::Git;
use super::data::{Scope, is_object, is_valid_head, scope_of, without_commands};
use super::index::merge_indexes;
use super::settings::SettingsMirror;
use super::side::{Side, Version};

/// A file of the copy's own. Once it has gone, the sandbox has deleted the repository, whatever it made in its place.
pub(super) const MARK_FILE: &str = "outgate-copy";
/// How long a file must have been gone inside before the host's goes. `rm -r .git` reaches the mark within this.
const REMOVAL_DELAY: Duration = Duration::from_secs(1);
const EXCLUDE_FILE: &str = "info/exclude";

/// The digests that a file had on each side when they last agreed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct SyncedFile {
    host: Option<String>,
    copy: Option<String>,
}

/// What is saved of a [`Mirror`], so that another process can finish its work.
#[derive(Serialize, Deserialize)]
pub(crate) struct MirrorState {
    pub host: PathBuf,
    pub copy: PathBuf,
    /// Where the sandbox's own hooks and settings are kept between runs.
    pub kept: PathBuf,
    /// Whether the sandbox has this folder's working tree. If not, its `HEAD` and index are only shown.
    pub has_worktree: bool,
    /// That working tree, if it is checked out.
    pub worktree: Option<PathBuf>,
    /// The submodules, relative to the working tree, in which the sandbox can plant no repository.
    pub submodules: BTreeSet<PathBuf>,
    /// The other git folders inside this one that the sandbox was shown.
    pub inner_folders: BTreeSet<PathBuf>,
    /// Where the refs pointed at the start.
    pub first_tips: BTreeMap<String, String>,
    /// A line that only the copy's `info/exclude` has.
    pub exclusion: Option<String>,
    pub settings: SettingsMirror,
    agreed: BTreeMap<String, SyncedFile>,
}

pub(crate) struct Mirror {
    pub state: MirrorState,
    pub(super) host: Side,
    pub(super) copy: Side,
    sent_objects: HashSet<PathBuf>,
    /// The digest of an index that waits for the end of the run.
    held_index: Option<String>,
    /// The index that both sides' present ones come from.
    common_index: Option<Version>,
    /// Since when each file has been gone from the copy alone.
    removed_since: BTreeMap<String, Instant>,
    /// Whether a change that could have taken a ref away has gone to the host.
    pub has_removed_refs: bool,
    /// What the operator should be told.
    pub notes: BTreeSet<String>,
    /// Why the last pass left something undone.
    pub failure: Option<String>,
}

/// When a pass is made.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Running,
    /// The sandbox has ended, and the repositories that it made have been made safe.
    Ended,
    /// The same, but long ago, so what the host has done since is the newer work.
    Recovering,
}

/// One file on its way from one side to the other. A version of `None` is a removal.
pub(crate) struct Transfer {
    name: String,
    is_outward: bool,
    version: Option<Version>,
    /// What the other side has now.
    replaces: Option<String>,
    /// What the sandbox had in its place, if the host's version has to overrule that.
    overruled: Option<Version>,
    /// Whether both sides have changed the file.
    is_conflict: bool,
}

impl MirrorState {
    pub(crate) fn new(host: PathBuf, copy: PathBuf, kept: PathBuf, has_worktree: bool) -> Self {
        let settings = SettingsMirror::default();
        Self {
            host,
            copy,
            kept,
            has_worktree,
            worktree: None,
            submodules: BTreeSet::new(),
            inner_folders: BTreeSet::new(),
            first_tips: BTreeMap::new(),
            exclusion: None,
            settings,
            agreed: BTreeMap::new(),
        }
    }
}

impl Mirror {
    pub(crate) fn open(state: MirrorState) -> io::Result<Self> {
        Ok(Self {
            host: Side::open(&state.host)?,
            copy: Side::open(&state.copy)?,
            state,
            sent_objects: HashSet::new(),
            held_index: None,
            common_index: None,
            removed_since: BTreeMap::new(),
            has_removed_refs: false,
            notes: BTreeSet::new(),
            failure: None,
        })
    }

    /// Fills a new copy, which nothing else is using yet.
    pub(super) fn fill(&mut self) -> io::Result<()> {
        for name in self
            .host
            .scan()
            .into_keys()
            .filter(|name| self.state.has_worktree || is_shown_without_worktree(name))
        {
            let Some(version) = self.host.read(&name)? else { continue };
            let mut file = self.copy.folder.create_file(&name, 0o666)?;
            io::Write::write_all(&mut file, &version.contents)?;
            file.set_modified(version.modified)?;
            let digest = Some(version.digest());
            if name == "index" {
                self.common_index = Some(version);
            }
            self.state.agreed.insert(name, SyncedFile { host: digest.clone(), copy: digest });
        }
        if let Some(line) = &self.state.exclusion {
            let contents =
                [line.as_bytes(), &self.copy.folder.read(EXCLUDE_FILE).unwrap_or_default()].concat();
            self.copy.folder.write(EXCLUDE_FILE, &contents)?;
            self.state.agreed.entry(EXCLUDE_FILE.to_owned()).or_default().copy = Some(sha256_hex(&contents));
        }
        self.copy.folder.write(MARK_FILE, b"")
    }

    pub(crate) fn watched_folders(&self) -> impl Iterator<Item = PathBuf> {
        let tables = self.state.host.join("reftable");
        self.host.scanned.iter().chain(&self.copy.scanned).cloned().chain([tables])
    }

    /// Whether the copy is still the repository that it began as. If the sandbox has deleted it, the host's is left alone.
    pub(crate) fn is_whole(&self) -> bool {
        self.copy.folder.find(MARK_FILE).is_some() && self.is_repository()
    }

    /// Whether git would take the copy for a repository, which may be a new one.
    pub(crate) fn is_repository(&self) -> bool {
        self.copy.folder.read("HEAD").is_ok_and(|head| is_valid_head(&head))
    }

    pub(crate) fn has_new_objects(&self) -> bool {
        !self.sent_objects.is_empty()
    }

    /// Reads what has changed on either side, in the order in which it is to be written.
    pub(crate) fn plan(&mut self, phase: Phase) -> Vec<Transfer> {
        self.failure = None;
        let on_host = self.host.scan();
        let in_copy = self.copy.scan();
        let names: BTreeSet<_> =
            on_host.keys().chain(in_copy.keys()).chain(self.state.agreed.keys()).cloned().collect();
        let mut transfers = Vec::new();
        for name in names
            .into_iter()
            .filter(|name| self.state.has_worktree || is_shown_without_worktree(name))
            .collect::<Vec<_>>()
        {
            let digest = |side: &BTreeMap<String, io::Result<String>>| match side.get(&name) {
                Some(Err(error)) => Err(io::Error::other(error.to_string())),
                found => Ok(found.and_then(|digest| digest.as_ref().ok().cloned())),
            };
            let now = digest(&on_host).and_then(|host| Ok(SyncedFile { host, copy: digest(&in_copy)? }));
            match now.and_then(|now| self.plan_one(&name, now, phase)) {
                Ok(transfer) => transfers.extend(transfer),
                Err(error) => self.failure = Some(format!("{name}: {error}")),
            }
        }
        if !self.is_whole() {
            return Vec::new();
        }
        let removed_before = std::mem::take(&mut self.removed_since);
        transfers.retain(|Transfer { name, is_outward, version, .. }| {
            if phase != Phase::Running || !is_outward || version.is_some() {
                return true;
            }
            let since = removed_before.get(name).copied().unwrap_or_else(Instant::now);
            self.removed_since.insert(name.clone(), since);
            since.elapsed() > REMOVAL_DELAY
        });
        // A commit on top of a new ref with the old index would undo that ref's commit, so the index goes first.
        transfers.sort_by_key(|Transfer { name, version, .. }| {
            (version.is_none(), !name.starts_with("sharedindex."), name != "index", name != "packed-refs")
        });
        transfers
    }

    fn plan_one(&mut self, name: &str, now: SyncedFile, phase: Phase) -> io::Result<Option<Transfer>> {
        let agreed = self.state.agreed.get(name).cloned().unwrap_or_default();
        if now == agreed || now.host == now.copy {
            self.agree(name, now);
            return Ok(None);
        }
        // The second half of a split index is named by its hash, and so never changes.
        let may_send = (self.state.has_worktree || scope_of(name) == Some(Scope::Shared))
            && !(name.starts_with("sharedindex.") && now.host.is_some() && now.copy.is_some());
        let has_sandbox_changed = may_send && now.copy != agreed.copy;
        let is_conflict = has_sandbox_changed && now.host != agreed.host;
        let is_ref = name.starts_with("refs/") || name == "packed-refs";
        let host_prevails = is_ref || name.starts_with("logs/") || phase == Phase::Recovering;
        let is_outward = has_sandbox_changed && !(is_conflict && host_prevails && now.host.is_some());
        if !is_outward && now.host == agreed.host {
            return Ok(None);
        }
        let (from, replaces) = if is_outward { (&self.copy, now.host) } else { (&self.host, now.copy) };
        let overruled = if is_conflict && is_ref && !is_outward { self.copy.read(name)? } else { None };
        Ok(Some(Transfer {
            name: name.to_owned(),
            is_outward,
            version: from.read(name)?,
            replaces,
            overruled,
            is_conflict,
        }))
    }

    fn agree(&mut self, name: &str, now: SyncedFile) {
        match now == SyncedFile::default() {
            true => drop(self.state.agreed.remove(name)),
            false => drop(self.state.agreed.insert(name.to_owned(), now)),
        }
    }

    /// Copies the sandbox's new objects to the host. No object that the host has is replaced or removed.
    pub(crate) fn send_objects(&mut self) -> io::Result<()> {
        let list =
            |folder: &str| self.copy.folder.tree(Path::new(folder), |path| !self.sent_objects.contains(path));
        // git packs an object before it removes its file, so the packs are listed again after the files.
        let mut files: Vec<_> =
            ["objects", "objects/pack", "lfs/objects"].into_iter().flat_map(list).collect();
        files.retain(|(path, found)| found.is_file() && path.to_str().is_some_and(is_object));
        // git takes a pack to be whole once it has an index.
        files.sort_by_key(|(path, _)| path.extension().is_some_and(|extension| extension == "idx"));
        for (path, _) in files {
            if self.host.folder.find(&path).is_none() {
                let mut source = self.copy.folder.open_file(&path)?;
                self.host.folder.replace(&path, 0o444, |copy| {
                    io::copy(&mut source, copy)?;
                    if path.starts_with("objects/pack") { copy.sync_data() } else { Ok(()) }
                })?;
            }
            self.sent_objects.insert(path);
        }
        Ok(())
    }

    /// Call it once the objects that the transfers may name have been sent. Returns whether any file was written.
    pub(crate) fn apply(&mut self, transfers: Vec<Transfer>, git: &Git, sandbox: &str, phase: Phase) -> bool {
        let mut has_written = false;
        let mut has_packed_refs = true;
        let mut has_index = true;
        for transfer in transfers {
            if !has_index && phase == Phase::Running {
                break;
            }
            // Until the packed refs have gone over, the removal of a ref's file would lose the ref.
            if transfer.version.is_none() && !has_packed_refs {
                continue;
            }
            match self.apply_one(&transfer, git, sandbox, phase) {
                Ok(is_written) => has_written |= is_written,
                Err(error) => {
                    has_packed_refs &= transfer.name != "packed-refs";
                    has_index &= transfer.name != "index";
                    self.failure = Some(format!("{}: {error}", transfer.name));
                }
            }
        }
        has_written
    }

    fn apply_one(&mut self, transfer: &Transfer, git: &Git, sandbox: &str, phase: Phase) -> io::Result<bool> {
        let Transfer { name, version, replaces, .. } = transfer;
        let digest = version.as_ref().map(Version::digest);
        if !transfer.is_outward {
            if let Some(overruled) = &transfer.overruled {
                self.save_overruled(transfer, overruled, sandbox)?;
            }
            let mut copy = replaces.clone();
            // After the end, nothing reads the copy.
            if phase == Phase::Running {
                let mut version = version.clone();
                if let (Some(version), Some(line), EXCLUDE_FILE) =
                    (&mut version, &self.state.exclusion, &**name)
                {
                    version.contents.splice(..0, line.bytes());
                }
                let staged = version.as_ref().map(|version| self.copy.stage(version)).transpose()?;
                self.copy.swap(name, replaces.as_deref(), staged)?;
                copy = version.as_ref().map(Version::digest);
                if name == "index" {
                    self.common_index = version;
                }
            }
            self.agree(name, SyncedFile { host: digest, copy });
            return Ok(true);
        }

        let mut version = version.clone();
        let is_held =
            name == "index" && phase == Phase::Running && digest.is_some() && self.held_index == digest;
        if is_held || (name == "HEAD" && !version.as_ref().is_some_and(|head| is_valid_head(&head.contents)))
        {
            return Ok(false);
        }
        // The note is taken back when git has run the commands, or has ended the rebase.
        let note = format!("the commands in {name} were left out, since the host's git would run them");
        self.notes.remove(&note);
        if let Some(version) = &mut version
            && let Some(safe) = without_commands(name, &version.contents)
        {
            version.contents = safe;
            self.notes.insert(note);
        }
        if let (Some(version), Some(line), EXCLUDE_FILE) = (&mut version, &self.state.exclusion, &**name) {
            let others = version.contents.split_inclusive(|byte| *byte == b'\n');
            version.contents = others.filter(|other| *other != line.as_bytes()).flatten().copied().collect();
        }
        let mut is_merged = false;
        if let (true, "index", Some(own), Some(common)) =
            (transfer.is_conflict, &**name, &version, &self.common_index)
            && let Some(hosts) = self.host.read(name)?
            // If git can't read one of the three, the sandbox's index is taken as it is.
            && let Ok(merged) = merge_indexes(git, &self.host, common, &hosts, own)
        {
            version = Some(merged);
            is_merged = true;
        }
        let staged = version.as_ref().map(|version| self.host.stage(version)).transpose()?;
        if let (Some(staged), Some(index), "index", Phase::Running) =
            (&staged, &version, name.as_str(), phase)
        {
            // The host's `git status` runs git in each submodule, with that one's settings.
            let submodules = git.submodules(&self.state.host, &staged.name, &index.contents);
            if !submodules.is_ok_and(|paths| paths.iter().all(|path| self.state.submodules.contains(path))) {
                self.held_index = digest;
                return Ok(false);
            }
        }
        self.host.swap(name, replaces.as_deref(), staged)?;
        self.has_removed_refs |= name == "packed-refs" || (name.starts_with("refs/") && version.is_none());
        if name == "index" {
            self.common_index.clone_from(&transfer.version);
        }
        // A merged index counts as a change of the host's, which the next pass carries inside.
        let host = if is_merged { digest.clone() } else { version.as_ref().map(Version::digest) };
        self.agree(name, SyncedFile { host, copy: digest });
        Ok(true)
    }

    /// Both sides moved a ref at the same moment. The host's stays, and the sandbox's gets another name.
    fn save_overruled(&mut self, transfer: &Transfer, overruled: &Version, sandbox: &str) -> io::Result<()> {
        let text = String::from_utf8_lossy(&overruled.contents);
        let prevailing =
            String::from_utf8_lossy(transfer.version.as_ref().map_or(&[], |version| &version.contents));
        let refs: Vec<_> = match transfer.name.as_str() {
            "packed-refs" => {
                let on_host: HashSet<_> = prevailing.lines().collect();
                text.lines()
                    .filter(|line| !on_host.contains(line))
                    .filter_map(|line| line.split_once(' '))
                    .collect()
            }
            name => vec![(text.trim(), name)],
        };
        for (commit, name) in refs {
            let is_plain = !name.contains("..")
                && commit.len() >= 40
                && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
            let Some(short) = name.strip_prefix("refs/").filter(|_| is_plain) else { continue };
            let saved = format!("refs/outgate/{sandbox}/{short}-{commit:.8}");
            self.host.folder.write(&saved, format!("{commit}\n").as_bytes())?;
            self.notes.insert(format!(
                "the host and the sandbox both moved {name}; the sandbox's commit is {saved}"
            ));
        }
        Ok(())
    }
}

/// `HEAD` is needed to make the folder a repository, and tells git which branch is checked out there.
fn is_shown_without_worktree(name: &str) -> bool {
    name == "HEAD" || scope_of(name) == Some(Scope::Shared)
}
