//! What is mounted, what can be written, and what lies about.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, StatVfsMountFlags, StatxFlags};
use serde::{Deserialize, Serialize};

use super::{entries, read, shown, variable};

const MAX_ENTRIES: usize = 500_000;
const TMPFS: u64 = 0x0102_1994;
const OVERLAY: u64 = 0x794c_7630;
/// They hold no files of anybody's.
const VIRTUAL: &str = "proc sysfs devpts devtmpfs mqueue cgroup cgroup2 nsfs bpf debugfs tracefs securityfs pstore configfs \
    hugetlbfs fusectl binfmt_misc autofs efivarfs selinuxfs";
const RUNTIME_SOCKETS: [&str; 8] =
    ["docker", "containerd", "crio", "podman", "buildkit", "libvirt", "kubelet", "lxd"];
/// In the home folder.
pub(super) const KEYS: &str = ".ssh .gnupg .aws .azure .config/gcloud .oci .kube .docker/config.json .config/gh .netrc .git-credentials .pypirc \
    .cargo/credentials.toml .mozilla .config/google-chrome .config/chromium /var/run/secrets/kubernetes.io/serviceaccount/token";
const CACHES: &str =
    ".cargo/registry .npm .cache/pip .cache/uv .cache/yarn .local/share/pnpm go/pkg/mod .m2 .gradle";

#[derive(Serialize, Deserialize)]
pub(crate) struct Folder {
    pub(crate) path: String,
    pub(crate) is_writable: bool,
    /// For every user.
    pub(crate) is_read_only: bool,
    /// In memory, or an overlay.
    pub(crate) is_a_layer: bool,
    /// One that `outgate run` made for the sandbox, and for how long.
    #[serde(default)]
    pub(crate) given_for: Option<GivenFor>,
    /// Its device and inode, by which a reviewer on the same host knows it for the host's own.
    pub(crate) identity: (u64, u64),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GivenFor {
    Run,
    Project,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Files {
    pub(crate) usr: Option<Folder>,
    pub(crate) workspace: Option<Folder>,
    pub(crate) home: Option<Folder>,
    pub(crate) caches: Vec<Folder>,
    /// `None` if they can't be listed.
    pub(crate) mounts: Option<Vec<Folder>>,
    pub(crate) keys: Vec<String>,
    pub(crate) other_homes: Vec<String>,
    pub(crate) runtime_sockets: Vec<String>,
    pub(crate) agent_sockets: Vec<String>,
    pub(crate) links_out: Vec<String>,
    pub(crate) workspace_entries: usize,
    /// Whether the workspace was too large to look at all of it.
    pub(crate) is_partial: bool,
}

impl Folder {
    pub(crate) fn at(path: &Path) -> Option<Self> {
        let facts = path.metadata().ok().filter(|facts| facts.is_dir())?;
        Some(Self {
            path: shown(path),
            is_writable: rustix::fs::access(path, Access::WRITE_OK).is_ok(),
            is_read_only: rustix::fs::statvfs(path)
                .is_ok_and(|facts| facts.f_flag.contains(StatVfsMountFlags::RDONLY)),
            is_a_layer: matches!(kind_of(path), Some(TMPFS | OVERLAY)),
            given_for: given_for(path),
            identity: (facts.dev(), facts.ino()),
        })
    }
}

/// Told by where the folder's mount comes from: `homes/PROJECT/` in a state folder.
fn given_for(path: &Path) -> Option<GivenFor> {
    let mount =
        rustix::fs::statx(rustix::fs::CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?.stx_mnt_id;
    let table = read("/proc/self/mountinfo").filter(|_| variable("OUTGATE_SANDBOX").is_some())?;
    let source = table.lines().find(|line| line.starts_with(&format!("{mount} ")))?.split(' ').nth(3)?;
    match source.rsplit_once("/homes/")?.1.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["runs", _, "caches" | "fresh", ..] => Some(GivenFor::Run),
        ["home" | "elsewhere", ..] => Some(GivenFor::Project),
        _ => None,
    }
}

fn kind_of(path: &Path) -> Option<u64> {
    rustix::fs::statfs(path).ok()?.f_type.try_into().ok()
}

/// Only a tmpfs shows a size that is the sandbox's own.
pub(super) fn size_of_workspace() -> Option<u64> {
    let facts = rustix::fs::statvfs(".").ok().filter(|_| kind_of(Path::new(".")) == Some(TMPFS))?;
    Some(facts.f_blocks.saturating_mul(facts.f_frsize))
}

/// A hidden file or folder is often there, and empty.
pub(super) fn has_contents(path: &Path) -> bool {
    let is_readable = |path: &Path| rustix::fs::access(path, Access::READ_OK).is_ok();
    match path.metadata() {
        Ok(facts) if facts.is_dir() => entries(path).any(|entry| is_readable(&entry.path())),
        facts => facts.is_ok_and(|facts| facts.is_file() && facts.len() > 0) && is_readable(path),
    }
}

impl Files {
    pub(super) fn here() -> Self {
        let workspace = std::env::current_dir().ok();
        let home = variable("HOME").map(PathBuf::from);
        let in_home = |names: &'static str| {
            names
                .split_whitespace()
                .map(|name| home.as_deref().unwrap_or(Path::new("/nonexistent")).join(name))
        };
        let is_anothers =
            |path: &PathBuf| ![&home, &workspace].into_iter().flatten().any(|own| own.starts_with(path));
        let homes = entries("/home").map(|entry| entry.path()).chain(["/root".into()]);
        let mut files = Self {
            usr: Folder::at(Path::new("/usr")),
            workspace: workspace.as_deref().and_then(Folder::at),
            home: home.as_deref().and_then(Folder::at),
            caches: in_home(CACHES).filter_map(|path| Folder::at(&path)).collect(),
            mounts: read("/proc/self/mountinfo").map(|table| table.lines().filter_map(mount).collect()),
            keys: in_home(KEYS).filter(|path| has_contents(path)).map(shown).collect(),
            other_homes: homes.filter(|path| is_anothers(path) && has_contents(path)).map(shown).collect(),
            runtime_sockets: Vec::new(),
            agent_sockets: Vec::new(),
            links_out: Vec::new(),
            workspace_entries: 0,
            is_partial: false,
        };
        let named = ["DOCKER_HOST", "CONTAINER_HOST"].into_iter().filter(|name| variable(name).is_some());
        files.runtime_sockets.extend(named.map(str::to_owned));
        files
            .agent_sockets
            .extend(variable("SSH_AUTH_SOCK").filter(|path| Path::new(path).exists()).map(shown));
        // A socket that is mounted by itself can be anywhere.
        let mounted = read("/proc/self/mountinfo").unwrap_or_default();
        for path in mounted.lines().filter_map(mount_point) {
            files.note_socket(&path);
        }
        for (folder, depth) in ["/run", "/var/run", "/tmp", "/var/lib"]
            .into_iter()
            .map(|path| (Path::new(path), 3))
            .chain(home.as_deref().map(|home| (home, 2)))
        {
            walk(folder, depth, &mut |entry| files.note_socket(&entry.path()));
        }
        for workspace in workspace.iter() {
            files.walk_workspace(workspace);
        }
        files
    }

    fn note_socket(&mut self, path: &Path) {
        let real = path
            .canonicalize()
            .ok()
            .filter(|real| real.metadata().is_ok_and(|facts| facts.file_type().is_socket()));
        let name = real.map(shown).filter(|name| RUNTIME_SOCKETS.iter().any(|word| name.contains(word)));
        self.runtime_sockets.extend(name.filter(|name| !self.runtime_sockets.contains(name)));
    }

    fn walk_workspace(&mut self, workspace: &Path) {
        self.is_partial = !walk(workspace, usize::MAX, &mut |entry| {
            self.workspace_entries += 1;
            let path = entry.path();
            let kind = entry.file_type();
            if kind.as_ref().is_ok_and(|kind| kind.is_socket()) {
                self.note_socket(&path);
            }
            let Some(target) = kind.ok().filter(|kind| kind.is_symlink()).and_then(|_| path.read_link().ok())
            else {
                return;
            };
            // One that dangles here may not on the host.
            let real = path.canonicalize().unwrap_or_else(|_| tidied(&path.with_file_name(&target)));
            self.links_out.extend(
                (!real.starts_with(workspace)).then(|| format!("{} to {}", shown(&path), shown(target))),
            );
        });
    }
}

fn tidied(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut tidy, part| {
        if part == std::path::Component::ParentDir {
            _ = tidy.pop()
        } else {
            tidy.push(part)
        }
        tidy
    })
}

/// It follows no link, and returns whether it saw everything.
fn walk(root: &Path, depth: usize, visit: &mut dyn FnMut(&std::fs::DirEntry)) -> bool {
    let mut pending = vec![(root.to_owned(), 1)];
    let mut seen = 0;
    while let Some((folder, level)) = pending.pop() {
        for entry in entries(folder) {
            seen += 1;
            if seen > MAX_ENTRIES {
                return false;
            }
            visit(&entry);
            pending.extend(
                (level < depth && entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .then(|| (entry.path(), level + 1)),
            );
        }
    }
    true
}

fn mount_point(line: &str) -> Option<PathBuf> {
    Some(line.split(' ').nth(4)?.replace("\\040", " ").into())
}

/// The table also has mounts that others cover, so the path itself is asked.
fn mount(line: &str) -> Option<Folder> {
    let path = mount_point(line)?;
    let kind = line.split(" - ").nth(1)?.split(' ').next()?;
    let is_real = !VIRTUAL.split_whitespace().any(|known| known == kind)
        && !path.starts_with("/proc")
        && !path.starts_with("/sys");
    is_real.then(|| Folder::at(&path))?
}
