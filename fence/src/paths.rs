//! What a path on the host really involves: the links it passes through, and its other names.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

/// The Unix sockets that are bound to a path in this network namespace.
pub fn host_sockets() -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/net/unix")?;
    let path_in = |line: &[u8]| {
        Some(PathBuf::from(OsString::from_vec(line[line.iter().position(|b| *b == b'/')?..].to_vec())))
    };
    let mut paths: Vec<_> = table.split(|byte| *byte == b'\n').filter_map(path_in).collect();
    paths.sort();
    paths.dedup();
    paths.retain(|path| {
        fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) && path.to_str().is_some()
    });
    Ok(paths)
}

/// The symbolic links that the kernel follows for an absolute `path`, each by its real location.
pub fn links_on_the_way(path: &Path) -> Vec<PathBuf> {
    Route::to(path).into_iter().flat_map(|route| route.steps).filter(|step| step.is_symlink()).collect()
}

/// Every folder and link that the kernel visits on its way to a file. Replacing any one of them
/// would make the same path name another file.
pub(crate) struct Route {
    pub(crate) steps: Vec<PathBuf>,
    pub(crate) end: PathBuf,
}

impl Route {
    /// `None` if there is nothing at `path` that this user can reach.
    pub(crate) fn to(path: &Path) -> Option<Self> {
        let mut route = Self { steps: Vec::new(), end: PathBuf::from("/") };
        route.walk(path, &mut 40).map(|()| route)
    }

    fn walk(&mut self, path: &Path, links_left: &mut u32) -> Option<()> {
        for component in path.components() {
            match component {
                Component::RootDir => self.end = PathBuf::from("/"),
                Component::ParentDir => _ = self.end.pop(),
                Component::Normal(name) => {
                    let step = self.end.join(name);
                    self.steps.push(step.clone());
                    if fs::symlink_metadata(&step).ok()?.is_symlink() {
                        *links_left = links_left.checked_sub(1)?;
                        self.walk(&fs::read_link(&step).ok()?, links_left)?;
                    } else {
                        self.end = step;
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(())
    }
}

pub(crate) struct MountTable(Vec<Mount>);

struct Mount {
    device: Vec<u8>,
    /// The folder of its file system that the mount shows.
    root: PathBuf,
    point: PathBuf,
}

impl MountTable {
    pub(crate) fn read() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        let mount = |line: &[u8]| {
            let mut fields = line.split(|byte| *byte == b' ').skip(2);
            Some(Mount {
                device: fields.next()?.to_vec(),
                root: unescape(fields.next()?),
                point: unescape(fields.next()?),
            })
        };
        Ok(Self(table.split(|byte| *byte == b'\n').filter_map(mount).collect()))
    }

    /// The other paths at which bind mounts show the same file.
    pub(crate) fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let rebase = |path: &Path, from: &Path, to: &Path| {
            Some(to.join(path.strip_prefix(from).ok()?).components().collect::<PathBuf>())
        };
        let identity = |path: &Path| fs::symlink_metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let holders = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        let Some(holder) = holders.max_by_key(|mount| mount.point.as_os_str().len()) else {
            return Vec::new();
        };
        let Some(inside) = rebase(path, &holder.point, &holder.root) else { return Vec::new() };
        let same_device = self.0.iter().filter(|mount| mount.device == holder.device);
        let candidates = same_device.filter_map(|mount| rebase(&inside, &mount.root, &mount.point));
        candidates.filter(|alias| alias != path && identity(alias) == identity(path)).collect()
    }
}

/// The table writes spaces, tabs, newlines and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

/// Reads a policy or a lockfile. A sandbox can put anything in its place, and a named pipe would block for ever.
pub fn read_lockfile(path: &Path) -> std::io::Result<Vec<u8>> {
    const MAX_MIB: u64 = 256;
    let found = fs::metadata(path)?;
    if !found.is_file() || found.len() > MAX_MIB << 20 {
        return Err(std::io::Error::other(format!("it is not a regular file of up to {MAX_MIB} MiB")));
    }
    fs::read(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_includes_each_link_and_what_it_points_at() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("real/deep")).unwrap();
        fs::write(root.join("real/policy"), "").unwrap();
        std::os::unix::fs::symlink("real/deep", root.join("link")).unwrap();

        let route = Route::to(&root.join("link/../policy")).unwrap();
        assert_eq!(route.end, root.join("real/policy"));
        assert!(
            route.steps.ends_with(&["link", "real", "real/deep", "real/policy"].map(|step| root.join(step)))
        );

        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        assert!(Route::to(&root.join("loop")).is_none());
        assert_eq!(unescape(br"/a\040b\134"), Path::new("/a b\\"));
    }
}
