//! Changes files in a running container. Its paths are its own choice, so none may lead out of its root.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxFlags, Uid,
};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Doing, sys};

/// Where a new mount is prepared. Any folder that is sure to exist will do, in a namespace that nobody else sees.
const SCRATCH: &str = "/dev";
const SCRATCH_OPTIONS: &std::ffi::CStr = c"size=64m,nr_inodes=16384";
const MAX_COPIED_DEPTH: u32 = 8;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

/// A running container's files. After a method has mounted something, this process is of no further use.
pub(crate) struct Container {
    mounts: OwnedFd,
    root: OwnedFd,
    /// The text of its `mountinfo`.
    mount_table: String,
}

impl Container {
    pub(crate) fn new(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let [mounts, root, table] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        Ok(Self { mounts, root, mount_table: io::read_to_string(File::from(table))? })
    }

    /// Mounts `text` over the file at `path`.
    pub(crate) fn cover(&self, path: &Path, text: &str) -> io::Result<()> {
        let target = self.open(path, OFlags::PATH, ResolveFlags::empty());
        let target = target.doing(format_args!("find its {}", path.display()))?;
        mount_scratch()?;
        let source = Path::new(SCRATCH).join("file");
        fs::write(&source, text)?;
        fs::set_permissions(&source, fs::Permissions::from_mode(0o644))?;
        self.mount_over(&source, &target).doing(format_args!("cover its {}", path.display()))
    }

    /// See [`crate::Namespace::open_folder_of`].
    pub(crate) fn open_folder_of(&self, file: &Path) -> io::Result<OwnedFd> {
        let path = file.parent().unwrap_or(file);
        let is_in_the_layer = self.has_own_layer()?
            && self.open(file, OFlags::PATH | OFlags::NOFOLLOW, ResolveFlags::NO_XDEV).err()
                != Some(Errno::XDEV);
        let opened = if is_in_the_layer { self.make_folder(path) } else { self.mount_copy(path) };
        opened.doing(format_args!("write in its {}", path.display()))
    }

    /// Whether its root is a writable overlay other than ours, as an engine makes for each container.
    fn has_own_layer(&self) -> io::Result<bool> {
        let kind = rustix::fs::fstatfs(&self.root)?.f_type;
        Ok(i128::from(kind) == i128::from(libc::OVERLAYFS_SUPER_MAGIC)
            && !rustix::fs::fstatvfs(&self.root)?.f_flag.contains(StatVfsMountFlags::RDONLY)
            && rustix::fs::fstat(&self.root)?.st_dev != fs::metadata("/")?.dev())
    }

    /// Opens a folder of the root's own file system, and makes what is missing of it.
    fn make_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let opened = self.open(path, FOLDER, ResolveFlags::NO_XDEV);
        let (Err(Errno::NOENT), Some(parent), Some(name)) = (&opened, path.parent(), path.file_name()) else {
            return Ok(opened?);
        };
        let parent = self.make_folder(parent)?;
        rustix::fs::mkdirat(&parent, name, Mode::RWXU)?;
        let folder = self.open(path, FOLDER, ResolveFlags::NO_XDEV)?;
        copy_owner_and_mode(&self.root, &folder)?;
        Ok(folder)
    }

    /// Mounts a copy of the folder over it, in memory, and opens that.
    fn mount_copy(&self, path: &Path) -> io::Result<OwnedFd> {
        let original = self.open(path, FOLDER, ResolveFlags::empty())?;
        mount_scratch()?;
        let copy = rustix::fs::open(SCRATCH, FOLDER | OFlags::CLOEXEC, Mode::empty())?;
        copy_folder(&original, &copy, MAX_COPIED_DEPTH)?;
        self.mount_over(Path::new(SCRATCH), &original)?;
        Ok(copy)
    }

    fn open(&self, path: &Path, flags: OFlags, more: ResolveFlags) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | more;
        rustix::fs::openat2(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty(), within)
    }

    fn mount_over(&self, source: &Path, target: &OwnedFd) -> io::Result<()> {
        let id = rustix::fs::statx(target, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
        let line = self.mount_table.lines().find(|line| line.starts_with(&format!("{id} ")));
        if line.is_some_and(|line| line.contains(" shared:")) {
            return Err(io::Error::other("a mount there could spread to the host"));
        }
        let tree =
            mount::open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(mount::move_mount(&tree, "", target, "", by_descriptor)?)
    }
}

/// Mounts an empty file system on [`SCRATCH`], in a mount namespace of this process's own.
fn mount_scratch() -> io::Result<()> {
    sys::leave_namespace(libc::CLONE_NEWNS).doing("make a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(mount::mount("outgate", SCRATCH, "tmpfs", flags, SCRATCH_OPTIONS)?)
}

/// Copies files, links and folders, and follows no link. The container may be changing them meanwhile.
fn copy_folder(from: &OwnedFd, to: &OwnedFd, depth: u32) -> io::Result<()> {
    for entry in Dir::read_from(from)? {
        let entry = entry?;
        let name = entry.file_name();
        if [c".", c".."].contains(&name) {
            continue;
        }
        let found =
            rustix::fs::openat(from, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let reopen = || File::open(format!("/proc/self/fd/{}", found.as_raw_fd()));
        match FileType::from_raw_mode(rustix::fs::fstat(&found)?.st_mode) {
            FileType::Symlink => rustix::fs::symlinkat(rustix::fs::readlinkat(&found, "", [])?, to, name)?,
            FileType::RegularFile => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut copy = File::from(rustix::fs::openat(to, name, flags, Mode::RUSR)?);
                io::copy(&mut reopen()?, &mut copy)?;
                copy_owner_and_mode(&found, &copy)?;
            }
            FileType::Directory => {
                let depth = depth.checked_sub(1).ok_or(Errno::LOOP)?;
                rustix::fs::mkdirat(to, name, Mode::RWXU)?;
                let copy = rustix::fs::openat(to, name, FOLDER | OFlags::CLOEXEC, Mode::empty())?;
                copy_folder(&reopen()?.into(), &copy, depth)?;
            }
            _ => {}
        }
    }
    copy_owner_and_mode(from, to)
}

fn copy_owner_and_mode(from: impl AsFd, to: impl AsFd) -> io::Result<()> {
    let facts = rustix::fs::fstat(from)?;
    match rustix::fs::fchown(&to, Some(Uid::from_raw(facts.st_uid)), Some(Gid::from_raw(facts.st_gid))) {
        // A rootless container has no such user, and the copy stays its root's.
        Ok(()) | Err(Errno::INVAL | Errno::PERM) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(rustix::fs::fchmod(&to, Mode::from_raw_mode(facts.st_mode & 0o777))?)
}
