//! Puts links, copies of settings and mount points in a folder that earlier sandboxes have written in.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use outgate_trace::sha256_hex;

use crate::folder::Folder;

/// A folder that the sandbox has as its own, such as its home.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct OwnFolder {
    /// Where the sandbox sees it.
    pub target: PathBuf,
    /// Where it is on the host.
    pub store: PathBuf,
}

/// Something that Outgate puts in an [`OwnFolder`].
pub(crate) enum Seed {
    /// A link to one of the host's tools. If the sandbox has installed its own there, that stays.
    Link(PathBuf),
    /// A link to a folder that lasts for one run. Whatever is in its place is removed.
    Cache(PathBuf),
    /// A copy of the host's settings. The sandbox's edits stay until the host's settings change.
    Copy(String),
    MountPoint {
        is_folder: bool,
    },
}

/// The signature of each seed of the last run, by its path. It is kept beside the folder.
type Manifest = BTreeMap<PathBuf, String>;

const EMPTY_FOLDER: &str = "folder";

impl OwnFolder {
    /// A mount point that is removed here goes from every live sandbox, so that is done only if this run `is_alone`.
    pub(super) fn seed(&self, seeds: &[(PathBuf, Seed)], is_alone: bool) -> io::Result<()> {
        if self.store.exists() {
            std::fs::set_permissions(&self.store, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        }
        let folder = Folder::create(&self.store)?;
        let manifest_file = self.store.with_extension("json");
        let before: Manifest = std::fs::read(&manifest_file)
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok())
            .unwrap_or_default();

        let mut manifest = Manifest::new();
        for (path, signature) in
            before.iter().rev().filter(|(path, _)| !seeds.iter().any(|(now, _)| now == *path))
        {
            if !is_alone {
                manifest.insert(path.clone(), signature.clone());
            } else if signature_at(&folder, path).as_ref() == Some(signature) {
                // A folder goes only if it is empty, and so do the folders that it leaves empty.
                _ = folder.dir().remove_file(path).or_else(|_| folder.dir().remove_dir(path));
                _ = path.ancestors().skip(1).try_for_each(|parent| folder.dir().remove_dir(parent));
            }
        }
        for (path, seed) in seeds {
            plant(&folder, path, seed, before.get(path))?;
            manifest.insert(path.clone(), seed.signature());
        }
        if manifest != before {
            std::fs::write(manifest_file, serde_json::to_vec(&manifest)?)?;
        }
        Ok(())
    }
}

impl Seed {
    fn signature(&self) -> String {
        match self {
            Self::Link(text) | Self::Cache(text) => format!("link {}", text.display()),
            Self::Copy(text) => sha256_hex(text.as_bytes()),
            Self::MountPoint { is_folder: true } => EMPTY_FOLDER.to_owned(),
            Self::MountPoint { is_folder: false } => sha256_hex(b""),
        }
    }
}

/// `None` if there is nothing at `path`.
fn signature_at(folder: &Folder, path: &Path) -> Option<String> {
    let found = folder.find(path)?;
    Some(if found.is_dir() {
        EMPTY_FOLDER.to_owned()
    } else if let Ok(text) = folder.dir().read_link_contents(path) {
        Seed::Link(text).signature()
    } else {
        folder.read(path).map_or("unreadable".to_owned(), |contents| sha256_hex(&contents))
    })
}

/// `last` is the signature of what the last run was given there.
fn plant(folder: &Folder, path: &Path, seed: &Seed, last: Option<&String>) -> io::Result<()> {
    let mut parents: Vec<_> =
        path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()).collect();
    parents.reverse();
    for parent in parents {
        match folder.find(parent) {
            Some(found) if found.is_dir() => folder.unlock(parent)?,
            Some(_) => folder.set_aside(parent)?,
            None => break,
        }
    }
    let wanted = seed.signature();
    match (signature_at(folder, path), seed) {
        (None, _) => {}
        (Some(found), _) if found == wanted => return Ok(()),
        (Some(found), _) if Some(&found) == last && found != EMPTY_FOLDER => folder.remove(path)?,
        (Some(_), Seed::Cache(_)) => folder.remove(path)?,
        (Some(_), Seed::Link(_)) => return Ok(()),
        (Some(_), Seed::Copy(_)) if last == Some(&wanted) => return Ok(()),
        (Some(_), Seed::Copy(_) | Seed::MountPoint { .. }) => folder.set_aside(path)?,
    }
    folder.make_parent(path)?;
    match seed {
        Seed::Link(text) | Seed::Cache(text) => folder.dir().symlink_contents(text, path),
        Seed::Copy(text) => folder.write(path, text.as_bytes()),
        Seed::MountPoint { is_folder: true } => folder.dir().create_dir(path),
        Seed::MountPoint { is_folder: false } => folder.write(path, b""),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_planted_link_is_not_written_through_and_an_edit_stays_until_the_hosts_settings_change() {
        let root = tempfile::tempdir().unwrap();
        let outside = root.path().join("outside");
        let store = root.path().join("home");
        for path in [&outside, &store] {
            fs::create_dir(path).unwrap();
        }
        std::os::unix::fs::symlink(&outside, store.join(".config")).unwrap();
        let home = OwnFolder { target: "/home/me".into(), store: store.clone() };
        let give = |text: &str| home.seed(&[(".config/tool".into(), Seed::Copy(text.into()))], true).unwrap();
        let read = |name: &str| fs::read_to_string(store.join(name)).unwrap();

        give("first");
        assert_eq!((read(".config/tool").as_str(), fs::read_dir(&outside).unwrap().count()), ("first", 0));
        fs::write(store.join(".config/tool"), "edited").unwrap();
        give("first");
        assert_eq!(read(".config/tool"), "edited");
        give("second");
        assert_eq!([read(".config/tool"), read(".config/tool.from-sandbox")], ["second", "edited"]);
        home.seed(&[], true).unwrap();
        assert!(!store.join(".config/tool").exists());
    }
}
