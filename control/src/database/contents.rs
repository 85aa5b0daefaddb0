//! The lockfile review's tables of file contents: what sandboxes wrote, where and when they could write, and what was accepted.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use outgate_trace::SandboxId;
use rusqlite::{OptionalExtension, params};

use crate::Database;

/// Contents that a sandbox left in a policy or a lockfile, and that nobody has accepted.
pub struct Untrusted {
    pub sandbox: String,
    /// The digest of what the file held before.
    pub before: String,
}

/// The last contents of one path that are known to be the operator's.
pub struct Trusted {
    pub sha256: String,
    /// When an operator accepted them, in nanoseconds. `None` if they only came through a run unchanged.
    pub accepted: Option<i64>,
}

/// A sandbox that could write a folder at some moment.
pub struct Writer {
    pub sandbox: String,
    pub folder_is_examined: bool,
    pub has_end: bool,
}

/// A file's device and inode, which it keeps when it or its folder is renamed.
pub fn identity(found: &std::fs::Metadata) -> String {
    format!("{}:{}", found.dev(), found.ino())
}

impl Database {
    pub(crate) fn distrust(&self, sandbox: &str, path: &Path, sha256: &str) -> Result<()> {
        self.connection.execute(
            "INSERT OR REPLACE INTO untrusted_contents
             SELECT ?3, sandbox, before FROM watched_files WHERE sandbox = ?1 AND path = ?2",
            params![sandbox, path.to_string_lossy(), sha256],
        )?;
        Ok(())
    }

    /// For contents that are in no file yet. Those that an operator accepted since the sandbox opened are left out.
    pub fn distrust_contents(&self, id: &SandboxId, sha256: &str) -> Result<()> {
        self.connection.execute(
            "INSERT OR IGNORE INTO untrusted_contents SELECT ?2, ?1, ?3
             WHERE NOT EXISTS (SELECT 1 FROM acceptances WHERE sandbox = ?1 AND after = ?2)",
            params![id.as_str(), sha256, Self::UNREADABLE],
        )?;
        Ok(())
    }

    pub fn untrusted(&self, sha256: &str) -> Result<Option<Untrusted>> {
        let mut query = self
            .connection
            .prepare_cached("SELECT sandbox, before FROM untrusted_contents WHERE sha256 = ?")?;
        Ok(query
            .query_row([sha256], |row| Ok(Untrusted { sandbox: row.get(0)?, before: row.get(1)? }))
            .optional()?)
    }

    /// Notes that these contents of this path are the operator's.
    pub fn trust(&self, path: &Path, sha256: &str) -> Result<()> {
        self.connection.execute(
            "INSERT INTO trusted_files VALUES (?1, ?2, NULL)
             ON CONFLICT DO UPDATE SET sha256 = ?2, accepted = NULL WHERE sha256 != ?2",
            params![path.to_string_lossy(), sha256],
        )?;
        Ok(())
    }

    pub fn forget_distrust(&self, sha256: &str) -> Result<()> {
        Ok(self.connection.execute("DELETE FROM untrusted_contents WHERE sha256 = ?", [sha256]).map(drop)?)
    }

    /// An operator has accepted these contents, here and in any copy. `now` is in nanoseconds.
    pub fn accept_contents(&self, path: &Path, sha256: &str, now: i64) -> Result<()> {
        self.forget_distrust(sha256)?;
        let values = params![path.to_string_lossy(), sha256, now];
        self.connection.execute("INSERT OR REPLACE INTO trusted_files VALUES (?, ?, ?)", values)?;
        Ok(())
    }

    pub fn trusted(&self, path: &Path) -> Result<Option<Trusted>> {
        let mut query =
            self.connection.prepare_cached("SELECT sha256, accepted FROM trusted_files WHERE path = ?")?;
        let read = |row: &rusqlite::Row<'_>| Ok(Trusted { sha256: row.get(0)?, accepted: row.get(1)? });
        Ok(query.query_row([path.to_string_lossy()], read).optional()?)
    }

    /// Notes that a sandbox can write below `folder` from `started` on, in nanoseconds.
    pub fn open_folder(&self, id: &SandboxId, folder: &Path, started: i64) -> Result<()> {
        let values = params![id.as_str(), folder.to_string_lossy(), identity(&folder.metadata()?), started];
        self.connection.execute("INSERT INTO writable_folders VALUES (?, ?, ?, ?, NULL, 0)", values)?;
        Ok(())
    }

    /// Notes when a sandbox stopped writing, and whether its folders have since been searched for changes.
    pub fn close_folders(&self, sandbox: &str, ended: i64, is_examined: bool) -> Result<()> {
        self.connection.execute(
            "UPDATE writable_folders SET ended = ifnull(ended, ?2), examined = max(examined, ?3) WHERE sandbox = ?1",
            params![sandbox, ended, is_examined],
        )?;
        Ok(())
    }

    /// The sandboxes that could write this very folder at `time`, under its present name or an earlier one.
    pub fn writers_of(&self, folder: &Path, time: i64) -> Result<Vec<Writer>> {
        let Ok(found) = folder.metadata() else { return Ok(Vec::new()) };
        let mut query = self.connection.prepare_cached(
            "SELECT sandbox, examined, ended IS NOT NULL FROM writable_folders
             WHERE (identity = ?1 OR path = ?2) AND started <= ?3 AND (ended IS NULL OR ended >= ?3)",
        )?;
        let read = |row: &rusqlite::Row<'_>| {
            Ok(Writer { sandbox: row.get(0)?, folder_is_examined: row.get(1)?, has_end: row.get(2)? })
        };
        Ok(query
            .query_map(params![identity(&found), folder.to_string_lossy(), time], read)?
            .collect::<Result<_, _>>()?)
    }

    /// Notes that an operator accepted a policy, with each thing in it that reaches outside its project.
    pub fn accept_policy(
        &self,
        path: &Path,
        sha256: &str,
        reach: &BTreeSet<String>,
        operator: &str,
    ) -> Result<()> {
        let values = params![
            sha256,
            path.to_string_lossy(),
            serde_json::to_string(reach)?,
            operator,
            crate::database::now()
        ];
        self.connection.execute("INSERT INTO accepted_policies VALUES (?, ?, ?, ?, ?)", values)?;
        Ok(())
    }

    /// Those of `reach` that were accepted neither with these contents, nor the last time at this path.
    pub fn unaccepted_reach(
        &self,
        path: &Path,
        sha256: &str,
        reach: &BTreeSet<String>,
    ) -> Result<Vec<String>> {
        let mut query = self.connection.prepare(
            "SELECT reach FROM accepted_policies WHERE sha256 = ?1
             OR rowid = (SELECT max(rowid) FROM accepted_policies WHERE path = ?2)",
        )?;
        let mut accepted = BTreeSet::new();
        for text in query.query_map(params![sha256, path.to_string_lossy()], |row| row.get::<_, String>(0))? {
            accepted.extend(serde_json::from_str::<Vec<String>>(&text?)?);
        }
        Ok(reach.difference(&accepted).cloned().collect())
    }
}
