//! The lockfile review's records by path: the policies and lockfiles that sandboxes could write.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use outgate_trace::{SandboxId, timestamp};
use rusqlite::{OptionalExtension, params};

use crate::Database;

/// How long a file's old contents are kept once no watch needs them, in case another soon does.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// A policy or lockfile that a sandbox could write, with its digests.
pub struct Watch {
    pub sandbox: String,
    pub path: PathBuf,
    pub before: String,
    /// `None` until the sandbox's end has been seen.
    pub after: Option<String>,
    /// Whether the file has since been seen as it was before.
    pub was_reverted: bool,
    /// The [`crate::identity`] of the file, if the fence made that read-only.
    pub frozen: Option<String>,
}

impl Database {
    /// What stands for the digest of a file that is missing or can't be read.
    pub const UNREADABLE: &str = "unreadable";

    /// Before the sandbox starts, so that the record is there however it ends. A resumed sandbox is
    /// watched from where it first began, unless what it did then has been undone.
    pub fn watch(&self, id: &SandboxId, path: &Path, sha256: &str, contents: Option<&[u8]>) -> Result<()> {
        let values = params![id.as_str(), path.to_string_lossy(), sha256];
        self.connection.execute(
            "INSERT INTO watched_files VALUES (?1, ?2, ?3, NULL, 0, NULL) ON CONFLICT DO UPDATE
             SET before = iif(reverted AND after != ?3, ?3, before), after = NULL, reverted = 0",
            values,
        )?;
        contents.map_or(Ok(()), |contents| self.keep_version(sha256, contents))
    }

    pub fn mark_frozen(&self, id: &SandboxId, path: &Path, identity: &str) -> Result<()> {
        let values = params![id.as_str(), path.to_string_lossy(), identity];
        self.connection
            .execute("UPDATE watched_files SET frozen = ?3 WHERE sandbox = ?1 AND path = ?2", values)?;
        Ok(())
    }

    pub fn is_watched(&self, sandbox: &str, path: &Path) -> Result<bool> {
        let mut query =
            self.connection.prepare_cached("SELECT 1 FROM watched_files WHERE sandbox = ? AND path = ?")?;
        Ok(query.exists(params![sandbox, path.to_string_lossy()])?)
    }

    fn keep_version(&self, sha256: &str, contents: &[u8]) -> Result<()> {
        let now = SystemTime::now();
        let values = params![sha256, timestamp(now), contents];
        if self.connection.execute("INSERT OR IGNORE INTO file_versions VALUES (?, ?, ?)", values)? > 0 {
            self.connection.execute(
                "DELETE FROM file_versions WHERE stored < ? AND sha256 NOT IN (SELECT before FROM watched_files)",
                [timestamp(now - KEPT_FOR)],
            )?;
        }
        Ok(())
    }

    /// What a watched file held when it had this digest.
    pub fn version(&self, sha256: &str) -> Result<Option<Vec<u8>>> {
        let query = "SELECT contents FROM file_versions WHERE sha256 = ?";
        Ok(self.connection.query_row(query, [sha256], |row| row.get(0)).optional()?)
    }

    /// Notes the digest that a sandbox left a file with, and says whether that is a change. With none,
    /// or with no change, the file is no longer watched.
    pub fn settle(&self, id: &str, path: &Path, left_as: Option<&str>) -> Result<bool> {
        let values = params![id, path.to_string_lossy(), left_as];
        let unchanged =
            "DELETE FROM watched_files WHERE sandbox = ?1 AND path = ?2 AND (?3 IS NULL OR before = ?3)";
        self.connection.execute(unchanged, values)?;
        if let Some(sha256) = left_as.filter(|sha256| *sha256 != Self::UNREADABLE) {
            self.distrust(id, path, sha256)?;
        }
        Ok(self
            .connection
            .execute("UPDATE watched_files SET after = ?3 WHERE sandbox = ?1 AND path = ?2", values)?
            > 0)
    }

    pub fn mark_reverted(&self, watch: &Watch) -> Result<()> {
        let values = params![watch.sandbox, watch.path.to_string_lossy()];
        self.connection
            .execute("UPDATE watched_files SET reverted = 1 WHERE sandbox = ? AND path = ?", values)?;
        Ok(())
    }

    /// A sandbox that is still running stays watched, from these contents on.
    pub fn accept(&self, watch: &Watch, sha256: &str, contents: Option<&[u8]>, operator: &str) -> Result<()> {
        self.note_acceptance(&watch.sandbox, &watch.path, &watch.before, sha256, operator)?;
        if watch.after.is_some() {
            return self.settle(&watch.sandbox, &watch.path, None).map(drop);
        }
        let values = params![sha256, watch.sandbox, watch.path.to_string_lossy()];
        self.connection
            .execute("UPDATE watched_files SET before = ? WHERE sandbox = ? AND path = ?", values)?;
        contents.map_or(Ok(()), |contents| self.keep_version(sha256, contents))
    }

    pub fn note_acceptance(
        &self,
        sandbox: &str,
        path: &Path,
        before: &str,
        after: &str,
        operator: &str,
    ) -> Result<()> {
        let values =
            params![sandbox, path.to_string_lossy(), before, after, operator, crate::database::now()];
        self.connection.execute("INSERT INTO acceptances VALUES (?, ?, ?, ?, ?, ?)", values)?;
        Ok(())
    }

    /// The oldest first.
    pub fn watches(&self) -> Result<Vec<Watch>> {
        self.select_watches("SELECT * FROM watched_files ORDER BY rowid", [])
    }

    /// Those under this very path that began with other contents. It costs no more with thousands that didn't.
    pub fn watches_that_differ(&self, path: &Path, sha256: &str) -> Result<Vec<Watch>> {
        let query = "SELECT * FROM watched_files WHERE path = ?1 AND before < ?2
                     UNION ALL SELECT * FROM watched_files WHERE path = ?1 AND before > ?2";
        self.select_watches(query, params![path.to_string_lossy(), sha256])
    }

    pub fn watches_of(&self, id: &SandboxId) -> Result<Vec<Watch>> {
        self.select_watches("SELECT * FROM watched_files WHERE sandbox = ?", [id.as_str()])
    }

    fn select_watches(&self, query: &str, values: impl rusqlite::Params) -> Result<Vec<Watch>> {
        let watch = |row: &rusqlite::Row<'_>| {
            Ok(Watch {
                sandbox: row.get(0)?,
                path: row.get::<_, String>(1)?.into(),
                before: row.get(2)?,
                after: row.get(3)?,
                was_reverted: row.get(4)?,
                frozen: row.get(5)?,
            })
        };
        Ok(self.connection.prepare_cached(query)?.query_map(values, watch)?.collect::<Result<_, _>>()?)
    }
}
