//! The table of sandboxes: which exist, and which instance owns each.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use outgate_trace::{PublicKey, SandboxId};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use super::now;
use crate::error::{Conflict, NotFound};
use crate::{Actor, Database, Instance, Kind, Launch, State};

/// The kind of a sandbox that an operator opens and closes.
pub(crate) const LEASED: &str = "lease";

pub(crate) const SELECT: &str = "
    SELECT sandboxes.*, leases.appliance, leases.addresses, leases.expires, EXISTS (
        SELECT 1 FROM approvals WHERE approvals.sandbox = sandboxes.id AND approvals.kind = 'break-glass'
    ) AS break_glass
    FROM sandboxes LEFT JOIN leases ON leases.sandbox = sandboxes.id";

/// Where a sandbox is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxStatus {
    Open,
    /// It has ended for good, and its trace is sealed.
    Closed,
    /// Its `up` has stopped, and its trace is sealed until the next one.
    Paused,
    /// Its owner died without sealing it.
    Abandoned,
}

/// A sandbox's row in the control database.
#[derive(Debug, Serialize)]
pub struct Record {
    pub id: String,
    pub status: SandboxStatus,
    pub stopped: bool,
    pub profile: String,
    pub labels: BTreeMap<String, String>,
    pub opened: String,
    pub public_key: String,
    pub addresses: Vec<IpAddr>,
    pub expires: Option<String>,
    /// Whether `break-glass` was ever used for it.
    pub break_glass: bool,
    /// When retention removed its trace.
    pub purged: Option<String>,
    /// When it ended for good.
    #[serde(skip)]
    pub(crate) ended: Option<String>,
    #[serde(skip)]
    pub(crate) purge_after: Option<String>,
    /// The file of `trace.signing_key`, if the policy had one.
    #[serde(skip)]
    pub(crate) signing_key: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) kind: String,
    #[serde(skip)]
    first_profile: Option<String>,
    #[serde(skip)]
    pub(crate) instance: Option<String>,
}

impl Record {
    /// An `up` that is started again as it was before must not undo a switch.
    pub fn profile_to_resume<'a>(&'a self, asked: &'a str) -> &'a str {
        if self.first_profile.as_deref() == Some(asked) { &self.profile } else { asked }
    }

    /// Its trace is then no longer there to be read. The row counts only if the signed receipt allowed that.
    pub fn check_not_purged(&self, state: &State) -> Result<()> {
        let Some(time) = self.purged.as_ref().filter(|_| crate::evidence::retention::has_passed(state, self))
        else {
            return Ok(());
        };
        let id = &self.id;
        bail!(NotFound(format!(
            "trace.retention removed the trace of {id} at {time}; `outgate sandbox receipt {id}` prints what is left"
        )))
    }

    /// Whether nothing will go on with it.
    pub fn has_ended(&self) -> bool {
        self.status == SandboxStatus::Closed
            || (self.status == SandboxStatus::Abandoned && self.kind != LEASED)
    }

    /// The instance that is serving it.
    pub(crate) fn owner(&self) -> Result<&str> {
        let why = match self.status {
            SandboxStatus::Closed => "it has been closed",
            _ => "start its `up` again first",
        };
        let owner = self.instance.as_deref().filter(|_| self.status == SandboxStatus::Open);
        Ok(owner.ok_or_else(|| Conflict(format!("{} is not running; {why}", self.id)))?)
    }
}

impl Database {
    pub fn require(state: &State, id: &SandboxId) -> Result<Record> {
        let missing = || {
            let folder = state.root().display();
            NotFound(format!(
                "there is no sandbox {id} in {folder}; `outgate sandbox list` shows those there are"
            ))
        };
        Ok(Self::look_up(state, id)?.ok_or_else(missing)?)
    }

    /// Creates no database if there is none.
    pub fn look_up(state: &State, id: &SandboxId) -> Result<Option<Record>> {
        Self::existing(state)?.map_or(Ok(None), |database| database.find(id))
    }

    /// Makes `launch`'s instance the sandbox's one owner.
    pub(crate) fn claim(&mut self, launch: &Launch, key: &PublicKey) -> Result<()> {
        let id = launch.sandbox.as_str();
        let key = key.to_string();
        let change = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let known = find(&change, &self.state, id)?;
        let has_heads = self.state.evidence().heads_file(&launch.sandbox).exists();
        let refusal = match &known {
            // The database may have lost its last rows to a power cut, or been removed.
            None if has_heads => Some("has been used"),
            None => None,
            Some(known)
                if known.public_key != key && known.kind == launch.kind.name() && launch.kind == Kind::Up =>
            {
                Some("was signed with another key")
            }
            // Going on would begin a new trace, with new budgets.
            Some(known) if known.status == SandboxStatus::Paused && !has_heads => Some("has lost its trace"),
            Some(known) if known.instance.as_ref() == Some(&launch.instance) => None,
            Some(known) if known.status == SandboxStatus::Open => Some("is in use"),
            Some(known) if launch.kind != Kind::Up || known.kind != launch.kind.name() => {
                Some("has been used")
            }
            Some(_) => (!has_heads).then_some("has lost its trace"),
        };
        if let Some(why) = refusal {
            bail!(taken(&launch.sandbox, why));
        }
        change.execute("UPDATE sandboxes SET instance = NULL WHERE instance = ?", [&launch.instance])?;
        change.execute(
            "INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, instance, sealed, first_profile, signing_key)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, 0, ?8, ?9)
             ON CONFLICT DO UPDATE SET profile = ?3, instance = ?7, sealed = 0, first_profile = ?8, signing_key = ?9, ended = NULL",
            params![
                id,
                launch.kind.name(),
                launch.rules.profile,
                serde_json::to_string(&launch.labels)?,
                now(),
                key,
                launch.instance,
                launch.first_profile,
                launch.signing_key.as_deref().map(Path::to_string_lossy)
            ],
        )?;
        Ok(change.commit()?)
    }

    pub(crate) fn mark_sealed(&self, id: &SandboxId) -> Result<()> {
        self.connection.execute("UPDATE sandboxes SET sealed = 1 WHERE id = ?", [id.as_str()])?;
        Ok(())
    }

    pub(crate) fn set_profile(&self, id: &SandboxId, profile: &str) -> Result<()> {
        self.durably(|| {
            self.connection
                .execute("UPDATE sandboxes SET profile = ? WHERE id = ?", [profile, id.as_str()])?;
            Ok(())
        })
    }

    pub(crate) fn record_stop_or_resume<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
        stops: bool,
        by: &Actor,
    ) -> Result<()> {
        // The kill switch doesn't wait for this.
        self.connection.busy_timeout(Duration::from_millis(250))?;
        let change = self.connection.unchecked_transaction()?;
        let action = if stops { "stop" } else { "resume" };
        for id in ids {
            change.execute(
                "INSERT INTO stops VALUES (?, ?, ?, ?, ?)",
                params![id, action, by.operator, by.note, now()],
            )?;
        }
        Ok(change.commit()?)
    }

    pub fn find(&self, id: &SandboxId) -> Result<Option<Record>> {
        find(&self.connection, &self.state, id.as_str())
    }

    /// The IDs of the sandboxes that were opened last, newest first.
    pub fn newest(&self, count: usize) -> Result<Vec<SandboxId>> {
        let query = format!("SELECT id FROM sandboxes WHERE kind != ? ORDER BY opened DESC LIMIT {count}");
        self.select_ids(&query, [Kind::Appliance.name()])
    }

    /// The sandboxes whose traces are past their retention, and have been sent to any collector.
    pub(crate) fn due_for_purging(&self) -> Result<Vec<SandboxId>> {
        let query = "SELECT id FROM sandboxes WHERE purge_after <= ?
            AND NOT EXISTS (SELECT 1 FROM shipments WHERE sandbox = id AND settled = 0)";
        self.select_ids(query, [now()])
    }

    pub(crate) fn recordings_due(&self) -> Result<Vec<SandboxId>> {
        self.select_ids("SELECT id FROM sandboxes WHERE recording_purge_after <= ?", [now()])
    }

    /// Has its recording removed after this long. With `None` it goes only with the trace.
    pub(crate) fn keep_recording(&self, id: &SandboxId, retention: Option<Duration>) -> Result<()> {
        let until = retention.map(|kept| outgate_trace::timestamp(std::time::SystemTime::now() + kept));
        self.connection.execute(
            "UPDATE sandboxes SET recording_purge_after = ? WHERE id = ?",
            params![until, id.as_str()],
        )?;
        Ok(())
    }

    pub(crate) fn begin_purging(&self, id: &SandboxId) -> Result<()> {
        self.connection.execute(
            "UPDATE sandboxes SET purged = coalesce(purged, ?) WHERE id = ?",
            [&now(), id.as_str()],
        )?;
        Ok(())
    }

    pub(crate) fn end_purging(&self, id: &SandboxId) -> Result<()> {
        self.connection.execute("DELETE FROM event_segments WHERE sandbox = ?", [id.as_str()])?;
        self.connection.execute("DELETE FROM shipments WHERE sandbox = ?", [id.as_str()])?;
        self.connection.execute("UPDATE sandboxes SET purge_after = NULL WHERE id = ?", [id.as_str()])?;
        Ok(())
    }
}

pub(crate) fn taken(id: &SandboxId, why: &str) -> Conflict {
    Conflict(format!("the sandbox ID {id} {why}; pick another, since each has its own trace and budgets"))
}

fn find(connection: &Connection, state: &State, id: &str) -> Result<Option<Record>> {
    let mut query = connection.prepare_cached(&format!("{SELECT} WHERE sandboxes.id = ?"))?;
    Ok(query.query_row([id], |row| record(row, state)).optional()?)
}

pub(crate) fn record(row: &rusqlite::Row<'_>, state: &State) -> rusqlite::Result<Record> {
    let kind: String = row.get("kind")?;
    let instance: Option<String> = row.get("instance")?;
    let status = match row.get("sealed")? {
        true if kind == Kind::Up.name() || row.get::<_, Option<String>>("appliance")?.is_some() => {
            SandboxStatus::Paused
        }
        true => SandboxStatus::Closed,
        false if instance.as_ref().is_some_and(|name| Instance::is_alive(state, name)) => SandboxStatus::Open,
        false => SandboxStatus::Abandoned,
    };
    let labels = serde_json::from_str(&row.get::<_, String>("labels")?).unwrap_or_default();
    let id: String = row.get("id")?;
    let addresses: Option<String> = row.get("addresses")?;
    Ok(Record {
        stopped: id.parse().is_ok_and(|id| state.is_stopped(&id)),
        id,
        status,
        profile: row.get("profile")?,
        labels,
        opened: row.get("opened")?,
        public_key: row.get("public_key")?,
        addresses: addresses.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default(),
        expires: row.get("expires")?,
        break_glass: row.get("break_glass")?,
        purged: row.get("purged")?,
        ended: row.get("ended")?,
        purge_after: row.get("purge_after")?,
        signing_key: row.get::<_, Option<String>>("signing_key")?.map(PathBuf::from),
        first_profile: row.get("first_profile")?,
        kind,
        instance,
    })
}
