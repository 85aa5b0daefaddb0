//! Keeps a repository's settings in step between the host and the sandbox's copy. The host's git is given only what a branch follows.

use std::collections::BTreeSet;
use std::io;

use serde::{Deserialize, Serialize};

use super::Git;
use super::config::Config;
use super::mirror::{Mirror, Phase};
use super::program::Found;
use super::side::Version;

const FILE: &str = "config";
const WORKTREE_FILE: &str = "config.worktree";
/// The keys that `git sparse-checkout` sets. Without them the host's git would not know why files are missing.
const SPARSE_KEYS: [&str; 3] = ["core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse"];
/// In the folder that is kept between runs.
const KEPT_FILE: &str = "settings.json";

/// A repack in the background would still be running when the sandbox ends, and can't shrink the host's objects.
/// The other working trees are out of sight, so they look as if they had been removed.
const OVERRIDES: [(&str, &str); 3] =
    [("gc.auto", "0"), ("maintenance.auto", "false"), ("gc.worktreepruneexpire", "never")];

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SettingsMirror {
    /// The host's settings, without those that the sandbox isn't shown.
    shown: Config,
    /// The sandbox's changes that the host's git isn't given.
    own: Config,
    /// What the copy's file had when it was last read or written.
    last: Config,
    /// The settings of this working tree alone, as the sandbox was given them.
    for_worktree: Config,
    host_digest: Option<String>,
    copy_digest: Option<String>,
    /// The keys of `own` that this run changed.
    pub withheld: BTreeSet<String>,
}

impl SettingsMirror {
    fn combined(&self) -> Config {
        let mut config = self.shown.clone();
        config.0.extend(OVERRIDES.map(|(key, value)| (key.to_owned(), vec![value.to_owned()])));
        config.0.extend(self.own.0.clone());
        config.0.retain(|_, values| !values.is_empty());
        config
    }
}

/// The settings of one scope as the sandbox gets them.
fn shown(settings: &[Found], scope: &str) -> Config {
    settings
        .iter()
        .filter(|found| found.scope == scope)
        .filter_map(|found| found.setting.clone().for_sandbox())
        .collect()
}

impl Mirror {
    fn has_settings(&self) -> bool {
        self.state.settings.copy_digest.is_some()
    }

    pub(super) fn give_settings(&mut self, settings: &[Found]) -> io::Result<()> {
        let kept = std::fs::read(self.state.kept.join(KEPT_FILE)).ok();
        self.state.settings.own =
            kept.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        self.state.settings.host_digest = self.host.read(FILE)?.map(|version| version.digest());
        self.state.settings.shown = shown(settings, "local");
        self.write_settings()
    }

    pub(super) fn give_worktree_settings(&mut self, settings: &[Found]) -> io::Result<()> {
        let given = &mut self.state.settings.for_worktree;
        *given = shown(settings, "worktree");
        if given.0.is_empty() {
            Ok(())
        } else {
            self.copy.folder.write(WORKTREE_FILE, given.render().as_bytes())
        }
    }

    /// Gives the host a change of the sparse checkout. Returns the working tree's other keys that were changed.
    pub(crate) fn take_worktree_settings(&self, git: &Git) -> io::Result<Vec<String>> {
        let Some(version) = self.copy.read(WORKTREE_FILE)?.filter(|_| self.state.has_worktree) else {
            return Ok(Vec::new());
        };
        let mut others = Vec::new();
        for (key, values) in git.parse_config(&version.contents).unwrap_or_default().0 {
            match &values[..] {
                _ if values == self.state.settings.for_worktree.values(&key) => {}
                [value] if SPARSE_KEYS.contains(&&*key) && ["true", "false"].contains(&&**value) => {
                    git.set_for_worktree(&self.state.host, &key, value)?;
                }
                _ => others.push(key),
            }
        }
        Ok(others)
    }

    /// Returns whether either side had changed.
    pub(crate) fn sync_settings(&mut self, git: &Git, phase: Phase) -> io::Result<bool> {
        if !self.has_settings() || !self.is_whole() {
            return Ok(false);
        }
        let mut has_changed = false;
        if let Some(version) =
            self.copy.read(FILE)?.filter(|now| Some(now.digest()) != self.state.settings.copy_digest)
        {
            // git inside can't read such a file either, and says so to whoever wrote it.
            if let Ok(now) = git.parse_config(&version.contents) {
                self.take_settings(git, now)?;
            }
            self.state.settings.copy_digest = Some(version.digest());
            has_changed = true;
        }
        let on_host = self.host.read(FILE)?.map(|version| version.digest());
        if phase == Phase::Running && on_host != self.state.settings.host_digest {
            self.state.settings.shown = shown(&git.settings(Some(&self.state.host))?, "local");
            if self.state.settings.combined() != self.state.settings.last {
                self.write_settings()?;
            }
            self.state.settings.host_digest = on_host;
            has_changed = true;
        }
        Ok(has_changed)
    }

    fn take_settings(&mut self, git: &Git, now: Config) -> io::Result<()> {
        let file = self.state.host.join(FILE);
        let settings = &mut self.state.settings;
        let keys: BTreeSet<_> = now.0.keys().chain(settings.last.0.keys()).cloned().collect();
        for key in keys.into_iter().filter(|key| now.values(key) != settings.last.values(key)) {
            let values = now.values(&key).to_vec();
            if values == settings.shown.values(&key) || settings.shown.may_take(&key, &values) {
                if values != settings.shown.values(&key) {
                    git.set(&file, &key, values.first().map(String::as_str))?;
                    settings.shown.0.insert(key.clone(), values);
                }
                settings.own.0.remove(&key);
                settings.withheld.remove(&key);
            } else {
                settings.own.0.insert(key.clone(), values);
                settings.withheld.insert(key);
            }
        }
        settings.last = now;
        Ok(())
    }

    fn write_settings(&mut self) -> io::Result<()> {
        let config = self.state.settings.combined();
        let version = Version { contents: config.render().into(), modified: std::time::SystemTime::now() };
        self.copy.swap(FILE, self.state.settings.copy_digest.as_deref(), Some(self.copy.stage(&version)?))?;
        self.state.settings.copy_digest = Some(version.digest());
        self.state.settings.last = config;
        Ok(())
    }

    /// Saves the sandbox's own settings for the project's next run.
    pub(super) fn keep_settings(&self) -> io::Result<()> {
        let file = self.state.kept.join(KEPT_FILE);
        if self.has_settings() && (!self.state.settings.own.0.is_empty() || file.exists()) {
            crate::folder::Folder::create(&self.state.kept)?
                .write(KEPT_FILE, &serde_json::to_vec(&self.state.settings.own)?)?;
        }
        Ok(())
    }
}
