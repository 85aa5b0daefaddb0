//! Builds the sandbox's file system from a plan.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::stdio;

use crate::paths::{MountTable, Route};
use crate::root::{INERT, READ_ONLY, Root, WRITABLE, by_descriptor, clone_host, clone_tree, is_folder};
use crate::{Doing, Files, Limits, Mount, OWN_FOLDER, Source, Start, TEMPORARY_FOLDERS, layout};

pub(crate) const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// A device still takes writes on a read-only mount, but root can't change its mode on the host.
const DEVICE: u64 = libc::MOUNT_ATTR_RDONLY;

/// Holds mounts that the sandbox must not reach. Its /proc is mounted over them last.
const BACKSTAGE: &str = "/proc";
/// An inode takes about 1 KiB of the kernel's memory, which a folder's size doesn't count.
const BYTES_PER_INODE: u64 = 4096;

pub(crate) struct View {
    root: Root,
    /// Where writes are allowed.
    pub(crate) writable: Vec<PathBuf>,
    /// The paths whose protection the host could lift by replacing them.
    pub(crate) guarded: Vec<PathBuf>,
}

impl View {
    pub(crate) fn build(files: &Files, limits: &Limits) -> io::Result<Self> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .doing("detach from the host's mounts")?;
        let table = MountTable::read()?;
        let hidden = routes(&files.hidden, &table);
        let hidden_ends: BTreeSet<_> = hidden.iter().map(|route| route.end.clone()).collect();
        let steps = layout::steps(&files.mounts, &hidden_ends).map_err(io::Error::other)?;

        let mut root = Root::new()?;
        mount_dev(&root).doing("set up /dev")?;
        mount_temporary(&root, limits.folder_bytes).doing("set up the temporary folders")?;
        mount_sys(&root).doing("set up /sys")?;
        root.empty_folder(Path::new(OWN_FOLDER))?;
        for step in &steps {
            make(&mut root, step).doing(format_args!("set up {}", step.target.display()))?;
        }
        let shared = SharedFolders(&steps);
        shared.protect(&root, &hidden, &routes(&files.frozen, &table))?;
        for socket in routes(&files.host_sockets, &table) {
            // A host's socket can go away at any moment.
            if let Err(error) = shared.cover(&root, &socket.end)
                && socket.end.exists()
            {
                return Err(error);
            }
        }

        let mut writable =
            Vec::from_iter(["/dev", "/proc"].into_iter().chain(TEMPORARY_FOLDERS).map(PathBuf::from));
        let takes_writes = |step: &&Mount| matches!(step.source, Source::Writable(_));
        writable.extend(steps.iter().filter(takes_writes).map(|step| step.target.clone()));
        let mut guarded = files.guarded.clone();
        guarded.retain(|path| Route::to(path).is_some_and(|route| shared.around(&route.end).is_some()));
        Ok(Self { root, writable, guarded })
    }

    /// Adds Outgate's own files, and makes the view this process's root.
    pub(crate) fn enter(self, start: &Start) -> io::Result<()> {
        for (name, contents) in &start.own_files {
            self.root.write(&Path::new(OWN_FOLDER).join(name), contents)?;
        }
        mount_proc(&self.root)?;
        self.root.enter().doing("enter the new root")
    }
}

/// The routes to these paths, and to the other names that bind mounts give them.
fn routes(paths: &[PathBuf], table: &MountTable) -> Vec<Route> {
    let direct: Vec<_> = paths.iter().filter_map(|path| Route::to(path)).collect();
    let aliases: Vec<_> = direct.iter().flat_map(|route| table.aliases(&route.end)).collect();
    direct.into_iter().chain(aliases.iter().filter_map(|alias| Route::to(alias))).collect()
}

fn make(root: &mut Root, Mount { target, source }: &Mount) -> io::Result<()> {
    match source {
        Source::ReadOnly(path) => match clone_host(path, READ_ONLY) {
            // The host removed it a moment ago, or this user can't reach it there either.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) =>
            {
                Ok(())
            }
            tree => root.attach(&tree?, target),
        },
        Source::Writable(path) => root.attach(&clone_host(path, WRITABLE)?, target),
        Source::Empty => root.empty_folder(target),
        Source::Link(text) => root.link(text, target),
        Source::Text(text) => root.write(target, text.as_bytes()),
    }
}

/// The steps of a layout, for the host's own folders among them that take the sandbox's writes.
struct SharedFolders<'a>(&'a [Mount]);

impl SharedFolders<'_> {
    /// The innermost mount that `path` is in, or is.
    fn showing(&self, path: &Path) -> Option<&Mount> {
        let at = |folder: &Path| self.0.binary_search_by(|mount| mount.target.as_path().cmp(folder)).ok();
        self.0.get(path.ancestors().find_map(at)?)
    }

    /// The writable folder of the host's that holds `path`.
    fn around(&self, path: &Path) -> Option<&Path> {
        let mount = self.showing(path.parent()?)?;
        (mount.is_in_place() && matches!(mount.source, Source::Writable(_))).then_some(&mount.target)
    }

    fn protect(&self, root: &Root, hidden: &[Route], frozen: &[Route]) -> io::Result<()> {
        let mut fixed: BTreeSet<&Path> = BTreeSet::new();
        for route in hidden.iter().chain(frozen) {
            fixed.extend(route.steps.iter().map(PathBuf::as_path));
        }
        for mount in self.0.iter().filter(|mount| self.around(&mount.target).is_some()) {
            fixed.extend(mount.target.ancestors());
        }
        self.fix_in_place(root, &fixed)?;
        for path in frozen.iter().map(|route| &route.end) {
            if self.showing(path).is_some_and(|mount| mount.is_in_place()) {
                let freeze =
                    root.open(path).and_then(|file| root.attach(&clone_tree(&file, READ_ONLY)?, path));
                freeze.doing(format_args!("make {} read-only", path.display()))?;
            }
        }
        let mut secrets: Vec<_> = hidden.iter().map(|route| &route.end).collect();
        secrets.sort();
        secrets.dedup_by(|inner, outer| inner.starts_with(outer));
        secrets
            .into_iter()
            .filter(|path| self.around(path).is_some())
            .try_for_each(|path| self.cover(root, path))
    }

    /// Keeps these folders and links from being renamed or removed.
    ///
    /// The kernel refuses that for a mount point, under whichever name it is reached. The mounts are
    /// made in a second copy of the folder, so that in the first a file can still be renamed past them.
    fn fix_in_place(&self, root: &Root, paths: &BTreeSet<&Path>) -> io::Result<()> {
        let mut copies: Vec<&Path> = Vec::new();
        for path in paths {
            let Some(folder) = self.around(path) else { continue };
            let known = copies.iter().position(|copied| *copied == folder);
            let copy = Path::new(BACKSTAGE).join(known.unwrap_or(copies.len()).to_string());
            if known.is_none() {
                root.attach(&clone_host(folder, READ_ONLY)?, &copy)?;
                copies.push(folder);
            }
            let twin = copy.join(path.strip_prefix(folder).map_err(io::Error::other)?);
            let fixed = root.open(&twin).and_then(|file| root.attach(&clone_tree(&file, READ_ONLY)?, &twin));
            fixed.doing(format_args!("keep {} in its place", path.display()))?;
        }
        Ok(())
    }

    /// Mounts an empty file or folder over a path, if the sandbox sees the host's there.
    fn cover(&self, root: &Root, path: &Path) -> io::Result<()> {
        if !self.showing(path).is_some_and(Mount::is_in_place) {
            return Ok(());
        }
        let cover = || {
            let name = if is_folder(&root.open(path)?)? { "empty-folder" } else { "empty-file" };
            let empty = root.open(&Path::new(BACKSTAGE).join(name))?;
            root.attach(&clone_tree(&empty, READ_ONLY)?, path)
        };
        cover().doing(format_args!("hide {}", path.display()))
    }
}

/// One file system holds them all, so that one size bounds them together.
fn mount_temporary(root: &Root, bytes: u64) -> io::Result<()> {
    let backstage = Path::new(BACKSTAGE);
    root.folder(&backstage.join("empty-folder"))?;
    root.write(&backstage.join("empty-file"), b"")?;
    let memory = backstage.join("memory");
    let options = format!("mode=700,size={bytes},nr_inodes={}", (bytes / BYTES_PER_INODE).max(1024));
    root.mount_new("tmpfs", &memory, INERT, &options)?;
    for (number, target) in TEMPORARY_FOLDERS.iter().enumerate() {
        let folder = root.folder(&memory.join(number.to_string()))?;
        rustix::fs::chmod(by_descriptor(&folder), Mode::from(0o1777))?;
        root.attach(&clone_tree(&folder, WRITABLE)?, Path::new(target))?;
    }
    root.link(Path::new("/run"), Path::new("/var/run"))
}

fn mount_proc(root: &Root) -> io::Result<()> {
    let proc = Path::new("/proc");
    root.mount_new("proc", proc, INERT | MountFlags::NOEXEC, "")
        .doing("mount /proc (in Docker, add --security-opt systempaths=unconfined)")?;
    // Root needs no capability to write /proc/sys/kernel/core_pattern, which runs a program on the host.
    for entry in std::fs::read_dir(by_descriptor(&root.open(proc)?))? {
        let entry = entry?;
        if !entry.file_type()?.is_symlink() && entry.file_name() != "1" {
            let path = proc.join(entry.file_name());
            root.attach(&clone_tree(&root.open(&path)?, READ_ONLY)?, &path)?;
        }
    }
    Ok(())
}

/// A fresh /sys lists this namespace's interfaces. Runtimes still read their limits from the cgroups.
fn mount_sys(root: &Root) -> io::Result<()> {
    let sys = Path::new("/sys");
    let from_the_host = match root.mount_new("sysfs", sys, INERT | MountFlags::RDONLY, "") {
        Ok(()) => Path::new("/sys/fs/cgroup"),
        // The kernel refuses a new one where parts of the host's are masked.
        Err(_) => sys,
    };
    clone_host(from_the_host, READ_ONLY).map_or(Ok(()), |tree| root.attach(&tree, from_the_host))
}

fn mount_dev(root: &Root) -> io::Result<()> {
    let dev = Path::new("/dev");
    let mut sources = Vec::from(DEVICES.map(|name| (name, dev.join(name))));
    // Our terminal is not in the sandbox's /dev/pts, and programs that ask for its name look here next.
    let terminal =
        [stdio::stdin(), stdio::stdout(), stdio::stderr()].into_iter().find(IsTerminal::is_terminal);
    if let Some(path) = terminal.and_then(|stream| std::fs::read_link(by_descriptor(&stream)).ok()) {
        sources.push(("console", path));
    }
    for (name, source) in sources {
        if let Ok(device) = clone_host(&source, DEVICE) {
            root.attach(&device, &dev.join(name))?;
        }
    }
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    root.mount_new("devpts", &dev.join("pts"), flags, "newinstance,ptmxmode=0666,mode=620")?;
    let links = [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ];
    links.into_iter().try_for_each(|(name, text)| root.link(Path::new(text), &dev.join(name)))
}
