//! The project: the folder that a run may write, and that its home is kept for.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_control::BadInput;
use outgate_fence::{OWN_FOLDER, TEMPORARY_FOLDERS};

use crate::settings::Settings;
use crate::workspace::{Git, Repository};

/// Folders that hold the system, or everyone's files.
const TOO_WIDE: [&str; 8] = ["/", "/home", "/usr", "/etc", "/var", "/run", "/dev", "/dev/shm"];

/// The folder that a run may write.
pub struct Project {
    pub root: PathBuf,
    /// Where the command starts: the root, or a folder below it.
    pub(super) working_folder: PathBuf,
    pub(super) git: Option<Git>,
    pub(super) repository: Option<Repository>,
}

impl Project {
    /// The top of the git working tree, or else the folder of a policy that was found above, or else this folder.
    pub fn around(settings: &Settings) -> Result<Self> {
        let working_folder = std::env::current_dir().context("the working folder can't be read")?;
        if working_folder.to_str().is_none() {
            bail!(BadInput(format!(
                "the name of {} is not UTF-8; rename the folder",
                working_folder.display()
            )));
        }
        let owner = working_folder.metadata()?.uid();
        let candidates: Vec<_> =
            working_folder.ancestors().take_while(|folder| could_be_a_project(folder)).collect();
        let is_worktree =
            |folder: &&&Path| folder.join(".git").symlink_metadata().is_ok_and(|found| found.uid() == owner);
        let policy_folder = std::path::absolute(&settings.policy)?
            .parent()
            .map(Path::to_owned)
            .filter(|_| !settings.is_policy_named());
        let with_policy = candidates.iter().find(|folder| policy_folder.as_deref() == Some(**folder));
        // A folder that its repository ignores is no part of that one's work.
        let is_ignored_by = |top: &Path| {
            let below = with_policy.filter(|folder| **folder != top && folder.starts_with(top));
            below.zip(Git::find(&[top.to_owned()])).is_some_and(|(folder, git)| git.is_ignored(top, folder))
        };
        let root = candidates.iter().find(is_worktree).filter(|top| !is_ignored_by(top)).or(with_policy);
        let root = root.map_or(working_folder.clone(), |root| root.to_path_buf());

        let writable = [root.clone()];
        let git = Git::find(&writable);
        let repository = git.as_ref().and_then(|git| Repository::of(&root, git, &writable));
        Ok(Self { root, working_folder, git, repository })
    }

    pub(super) fn check_narrow(&self) -> Result<()> {
        super::choices::check_narrow(&self.root, "writable", "work in a project's folder")
    }

    /// Whether git inside may have to replace this file, which it couldn't if that were read-only.
    pub(super) fn git_may_replace(&self, file: &Path) -> bool {
        let found = self.git.as_ref().zip(self.repository.as_ref());
        found.is_some_and(|(git, repository)| git.may_replace(repository, file))
    }

    /// Whether the repository was cloned, and one of its remotes has had this file.
    pub(crate) fn came_by_clone(&self, file: &Path) -> bool {
        let found = self.git.as_ref().zip(self.repository.as_ref());
        found.is_some_and(|(git, repository)| git.came_by_clone(repository, file))
    }
}

/// The real paths of `HOME` and of the account's home folder, which differ where a harness has set the first.
pub(super) fn homes() -> Vec<PathBuf> {
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let of_account = super::system::own_account(&accounts)
        .and_then(|account| account.split(':').nth(5))
        .map(PathBuf::from);
    std::env::home_dir().into_iter().chain(of_account).filter_map(|home| home.canonicalize().ok()).collect()
}

/// A repository of dotfiles, or a policy in /tmp, must not make all of that folder writable from below it.
fn could_be_a_project(folder: &Path) -> bool {
    !is_too_wide(folder)
        && !TEMPORARY_FOLDERS.iter().any(|shared| folder == Path::new(shared))
        && !homes().iter().any(|home| home.starts_with(folder))
}

pub(super) fn is_too_wide(path: &Path) -> bool {
    TOO_WIDE.iter().any(|wide| path == Path::new(wide))
        || ["/proc", "/sys", OWN_FOLDER].iter().any(|own| path.starts_with(own))
}
