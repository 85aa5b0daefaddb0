//! Lays files over a running container's own. Its paths are its own choice, so none may lead out of its root.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Doing, sys};

/// Any folder that is sure to exist will do, in a namespace that nobody else sees.
const WORKBENCH: &str = "/proc";

/// `table` is the container's `mountinfo`. This process is of no further use afterwards.
pub(crate) fn cover(
    files: &[(Vec<PathBuf>, String)],
    mounts: BorrowedFd<'_>,
    root: BorrowedFd<'_>,
    table: &OwnedFd,
) -> io::Result<()> {
    let table = io::read_to_string(File::from(table.try_clone()?))?;
    sys::leave_namespace(libc::CLONE_NEWNS).doing("make a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount(
        "outgate",
        WORKBENCH,
        "tmpfs",
        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        None,
    )?;

    let mut covers = Vec::new();
    for (number, (paths, text)) in files.iter().enumerate() {
        let source = format!("{WORKBENCH}/{number}");
        fs::write(&source, text)?;
        fs::set_permissions(&source, fs::Permissions::from_mode(0o644))?;
        for path in paths {
            let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            let Ok(target) =
                rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), within)
            else {
                continue;
            };
            let facts =
                rustix::fs::statx(&target, "", AtFlags::EMPTY_PATH, StatxFlags::TYPE | StatxFlags::MNT_ID)?;
            let line = table.lines().find(|line| line.starts_with(&format!("{} ", facts.stx_mnt_id)));
            if line.is_some_and(|line| line.contains(" shared:")) {
                return Err(io::Error::other(format!(
                    "a mount on its {} could spread to the host",
                    path.display()
                )));
            }
            if FileType::from_raw_mode(facts.stx_mode.into()) == FileType::RegularFile {
                let cover = mount::open_tree(
                    CWD,
                    &source,
                    OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
                )?;
                covers.push((cover, target, path));
            }
        }
    }
    let lacking =
        files.iter().find(|(paths, _)| !covers.iter().any(|(_, _, covered)| paths.contains(covered)));
    let lacking = lacking.and_then(|(paths, _)| paths.first());
    move_into_link_name_space(mounts, Some(LinkNameSpaceType::Mount)).doing("enter the sandbox's mounts")?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    covers.into_iter().try_for_each(|(cover, target, path)| {
        mount::move_mount(cover.as_fd(), "", target.as_fd(), "", by_descriptor)
            .doing(format_args!("cover its {}", path.display()))
    })?;
    lacking.map_or(Ok(()), |path| Err(io::Error::other(format!("it has no {}", path.display()))))
}
