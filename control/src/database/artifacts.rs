//! The tables about artifacts: the policies that uploads came under, when they are to be purged, and the scans and
//! decisions from before those were signed.

use std::time::SystemTime;

use anyhow::Result;
use outgate_trace::{SandboxId, timestamp};
use outgate_workers::UploadPolicy;
use rusqlite::{OptionalExtension, params};

use super::now;
use crate::artifacts::history::RedactedCopy;
use crate::artifacts::item::Scan;
use crate::artifacts::{Action, Decision};
use crate::{ArtifactRef, Database};

/// A decision that only a row records.
pub(crate) struct UnsignedDecision {
    pub(crate) artifact: Option<String>,
    pub(crate) sha256: String,
    pub(crate) decision: Decision,
}

/// A scan that only a row records.
pub(crate) struct UnsignedScan {
    pub(crate) artifact: String,
    pub(crate) sha256: String,
    pub(crate) scan: Scan,
}

impl Database {
    /// Keeps the policy that a sandbox's uploads come under, for scans and purges after it has gone.
    pub(crate) fn keep_upload_policy(&self, id: &SandboxId, upload_policy: &UploadPolicy) -> Result<()> {
        let UploadPolicy { policy, text, folder } = upload_policy;
        let next_purge = policy.artifacts.retention.map(|kept| timestamp(SystemTime::now() + kept));
        self.connection.execute("INSERT OR IGNORE INTO policies VALUES (?, ?)", [&policy.digest, text])?;
        self.connection.execute(
            "INSERT INTO upload_terms VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET folder = ?3, next_purge = coalesce(next_purge, ?4)",
            params![id.as_str(), policy.digest, folder.to_string_lossy(), next_purge],
        )?;
        Ok(())
    }

    pub(crate) fn upload_policy(&self, id: &SandboxId, digest: &str) -> Result<Option<UploadPolicy>> {
        let query = "SELECT text, folder FROM upload_terms JOIN policies ON digest = policy
            WHERE sandbox = ? AND policy = ?";
        let stored: Option<(String, String)> =
            self.connection.query_row(query, [id.as_str(), digest], |row| row.try_into()).optional()?;
        Ok(stored.map(|(text, folder)| UploadPolicy::parse(text, folder.into())).transpose()?)
    }

    /// Has the first sweep after `time` look at the sandbox's artifacts, unless an earlier one will.
    pub(crate) fn purge_artifacts_by(&self, id: &SandboxId, time: &str) -> Result<()> {
        let update =
            "UPDATE upload_terms SET next_purge = min(coalesce(next_purge, ?2), ?2) WHERE sandbox = ?1";
        self.connection.execute(update, [id.as_str(), time])?;
        Ok(())
    }

    pub(crate) fn set_next_artifact_purge(&self, id: &SandboxId, time: Option<&str>) -> Result<()> {
        self.connection
            .execute("UPDATE upload_terms SET next_purge = ? WHERE sandbox = ?", (time, id.as_str()))?;
        Ok(())
    }

    /// The sandboxes whose artifacts a sweep is to look at now.
    pub(crate) fn with_artifacts_due(&self) -> Result<Vec<SandboxId>> {
        self.select_ids("SELECT DISTINCT sandbox FROM upload_terms WHERE next_purge <= ?", [now()])
    }

    pub(crate) fn add_unsigned_purge(&self, id: &SandboxId, about: &ArtifactRef, time: &str) -> Result<()> {
        let ArtifactRef { artifact, sha256, verdict, by } = about;
        self.connection.execute(
            "INSERT INTO unsigned_decisions (sandbox, artifact, sha256, action, verdict, operator, note, time)
             VALUES (?, ?, ?, 'purge', ?, ?, ?, ?)",
            params![id.as_str(), artifact, sha256, verdict, by.operator, by.note, time],
        )?;
        Ok(())
    }

    /// The oldest first. Without `all`, only the purges.
    pub(crate) fn unsigned_decisions(&self, id: &SandboxId, all: bool) -> Result<Vec<UnsignedDecision>> {
        let mut query = self.connection.prepare(
            "SELECT * FROM unsigned_decisions WHERE sandbox = ? AND (? OR action = 'purge') ORDER BY rowid",
        )?;
        let read = |row: &rusqlite::Row<'_>| {
            Ok(UnsignedDecision {
                artifact: row.get("artifact")?,
                sha256: row.get("sha256")?,
                decision: decision_from(row)?,
            })
        };
        query.query_and_then((id.as_str(), all), read)?.collect()
    }

    pub(crate) fn unsigned_scans(&self, id: &SandboxId) -> Result<Vec<UnsignedScan>> {
        let mut query = self.connection.prepare("SELECT * FROM scans WHERE sandbox = ?")?;
        let read = |row: &rusqlite::Row<'_>| {
            let report = serde_json::from_str(&row.get::<_, String>("report")?)?;
            let scan = Scan { policy: row.get("policy")?, time: row.get("time")?, report, is_signed: false };
            Ok(UnsignedScan { artifact: row.get("artifact")?, sha256: row.get("sha256")?, scan })
        };
        query.query_and_then([id.as_str()], read)?.collect()
    }

    /// The oldest first.
    pub(crate) fn unsigned_redactions(&self, id: &SandboxId) -> Result<Vec<RedactedCopy>> {
        let mut query =
            self.connection.prepare("SELECT * FROM redactions WHERE sandbox = ? ORDER BY rowid")?;
        let read = |row: &rusqlite::Row<'_>| {
            Ok(RedactedCopy {
                id: row.get("artifact")?,
                source: row.get("source")?,
                name: row.get("name")?,
                size: row.get::<_, i64>("size")?.unsigned_abs(),
                sha256: row.get("sha256")?,
                time: row.get("time")?,
            })
        };
        query.query_and_then([id.as_str()], read)?.collect()
    }
}

fn decision_from(row: &rusqlite::Row<'_>) -> rusqlite::Result<Decision> {
    let name: String = row.get("action")?;
    let action = [Action::Release, Action::Purge].into_iter().find(|action| action.name() == name);
    Ok(Decision {
        action: action.unwrap_or(Action::Reject),
        operator: row.get("operator")?,
        time: row.get("time")?,
        verdict: row.get("verdict")?,
        note: row.get("note")?,
        destination: row.get("destination")?,
        location: row.get("location")?,
        error: row.get("error")?,
        signed: false,
    })
}
