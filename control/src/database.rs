//! The control database, and its table of sandboxes: which exist, and which instance owns each.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_trace::{PublicKey, SandboxId, timestamp};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use crate::error::{Conflict, NotFound};
use crate::migrations::{self, CURRENT_FORMAT, OLDEST_FORMAT};
use crate::{Actor, BadInput, Instance, Kind, Launch, State};

/// The kind of a sandbox that an operator opens and closes.
pub(crate) const LEASED: &str = "lease";

pub(crate) const SELECT: &str = "
    SELECT sandboxes.*, leases.appliance, leases.addresses, leases.expires, EXISTS (
        SELECT 1 FROM approvals WHERE approvals.sandbox = sandboxes.id AND approvals.kind = 'break-glass'
    ) AS break_glass
    FROM sandboxes LEFT JOIN leases ON leases.sandbox = sandboxes.id";

pub struct Database {
    pub(crate) state: State,
    pub(crate) connection: Connection,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Open,
    /// It has ended for good, and its trace is sealed.
    Closed,
    /// Its `up` has stopped, and its trace is sealed until the next one.
    Paused,
    /// Its owner died without sealing it.
    Abandoned,
}

#[derive(Debug, Serialize)]
pub struct Record {
    pub id: String,
    pub status: Standing,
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
        let Some(time) = self.purged.as_ref().filter(|_| crate::retention::has_passed(state, self)) else {
            return Ok(());
        };
        let id = &self.id;
        bail!(NotFound(format!(
            "trace.retention removed the trace of {id} at {time}; `outgate sandbox receipt {id}` prints what is left"
        )))
    }

    /// The instance that is serving it.
    pub(crate) fn owner(&self) -> Result<&str> {
        let why = match self.status {
            Standing::Closed => "it has been closed",
            _ => "start its `up` again first",
        };
        let owner = self.instance.as_deref().filter(|_| self.status == Standing::Open);
        Ok(owner.ok_or_else(|| Conflict(format!("{} is not running; {why}", self.id)))?)
    }
}

impl Database {
    /// How long a change waits for another process's.
    pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

    pub fn require(state: &State, id: &SandboxId) -> Result<Record> {
        let missing = || {
            let folder = state.root().display();
            NotFound(format!(
                "there is no sandbox {id} in {folder}; `outgate sandbox list` shows those there are"
            ))
        };
        Ok(Self::look_up(state, id)?.ok_or_else(missing)?)
    }

    /// `None` if no sandbox has ever been opened in this state folder.
    pub fn existing(state: &State) -> Result<Option<Self>> {
        state.database().exists().then(|| Self::open(state)).transpose()
    }

    /// Creates no database if there is none.
    pub fn look_up(state: &State, id: &SandboxId) -> Result<Option<Record>> {
        Self::existing(state)?.map_or(Ok(None), |database| database.find(id))
    }

    pub fn open(state: &State) -> Result<Self> {
        let path = state.database();
        let connection =
            connect(state, &path).with_context(|| format!("could not open {}", path.display()))?;
        Ok(Self { state: state.clone(), connection })
    }

    /// Makes `launch`'s instance the sandbox's one owner.
    pub(crate) fn claim(&mut self, launch: &Launch, key: &PublicKey) -> Result<()> {
        let (id, key) = (launch.sandbox.as_str(), key.to_string());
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
            Some(known) if known.status == Standing::Paused && !has_heads => Some("has lost its trace"),
            Some(known) if known.instance.as_ref() == Some(&launch.instance) => None,
            Some(known) if known.status == Standing::Open => Some("is in use"),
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
                launch.profile,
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

    /// For a change that takes something away, which a power loss must not give back.
    pub(crate) fn durably<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.connection.pragma_update(None, "synchronous", "FULL")?;
        let changed = change();
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        changed
    }

    pub(crate) fn record_switch<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
        stops: bool,
        by: &Actor,
    ) -> Result<()> {
        // The kill switch doesn't wait for this.
        self.connection.busy_timeout(Duration::from_millis(250))?;
        let (change, action) =
            (self.connection.unchecked_transaction()?, if stops { "stop" } else { "resume" });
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

    /// The ID of the sandbox that was opened last.
    pub fn newest(&self) -> Result<Option<String>> {
        let query = "SELECT id FROM sandboxes WHERE kind != ? ORDER BY opened DESC LIMIT 1";
        Ok(self.connection.query_row(query, [Kind::Appliance.name()], |row| row.get(0)).optional()?)
    }
}

pub(crate) fn taken(id: &SandboxId, why: &str) -> Conflict {
    Conflict(format!("the sandbox ID {id} {why}; pick another, since each has its own trace and budgets"))
}

fn connect(state: &State, path: &Path) -> Result<Connection> {
    // SQLite doesn't wait its turn when two processes switch a new database to WAL at once.
    let _alone = state.lock()?;
    if !path.exists() {
        std::fs::OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    }
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(Database::LOCK_TIMEOUT)?;
    let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let Some(pending) = migrations::statements_from(format) else {
        let fix = if format > CURRENT_FORMAT { "upgrade Outgate" } else { "use another state folder" };
        bail!(BadInput(format!(
            "it has format {format}, and this Outgate reads formats {OLDEST_FORMAT} to {CURRENT_FORMAT}; {fix}"
        )));
    };
    if !pending.is_empty() {
        connection.pragma_update(None, "journal_mode", "WAL")?;
        let change = connection.transaction()?;
        change.execute_batch(&pending)?;
        change.pragma_update(None, "user_version", CURRENT_FORMAT)?;
        change.commit()?;
    }
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    Ok(connection)
}

fn find(connection: &Connection, state: &State, id: &str) -> Result<Option<Record>> {
    let mut query = connection.prepare_cached(&format!("{SELECT} WHERE sandboxes.id = ?"))?;
    Ok(query.query_row([id], |row| record(row, state)).optional()?)
}

pub(crate) fn record(row: &rusqlite::Row<'_>, state: &State) -> rusqlite::Result<Record> {
    let (kind, instance): (String, Option<String>) = (row.get("kind")?, row.get("instance")?);
    let status = match row.get("sealed")? {
        true if kind == Kind::Up.name() || row.get::<_, Option<String>>("appliance")?.is_some() => {
            Standing::Paused
        }
        true => Standing::Closed,
        false if instance.as_ref().is_some_and(|name| Instance::is_alive(state, name)) => Standing::Open,
        false => Standing::Abandoned,
    };
    let labels = serde_json::from_str(&row.get::<_, String>("labels")?).unwrap_or_default();
    let (id, addresses): (String, Option<String>) = (row.get("id")?, row.get("addresses")?);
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

pub(crate) fn now() -> String {
    timestamp(SystemTime::now())
}

/// One that can't be read has passed.
pub(crate) fn time_of(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use outgate_trace::{Entry, Role, Stamp, Writer};

    use super::*;
    use crate::migrations::{MIGRATIONS, OLDEST_SCHEMA};
    use crate::{Catalogue, ItemStatus};

    #[test]
    fn a_database_of_format_4_keeps_its_watches() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::create(folder.path()).unwrap();
        let rows = "INSERT INTO watched_files VALUES ('box', '/p/Cargo.lock', 'aa', 'bb', 0); PRAGMA user_version = 4";
        Connection::open(state.database()).unwrap().execute_batch(&[OLDEST_SCHEMA, rows].concat()).unwrap();

        let database = Database::open(&state).unwrap();
        let [watch] = &database.watches().unwrap()[..] else { panic!("one watch was stored") };
        assert_eq!(
            (watch.before.as_str(), watch.after.as_deref(), watch.was_reverted),
            ("aa", Some("bb"), false)
        );
        database.accept(watch, "bb", None, "operator").unwrap();
        assert!(database.watches().unwrap().is_empty());
    }

    #[test]
    fn a_change_that_waited_in_format_4_is_untrusted_by_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::create(folder.path()).unwrap();
        let rows =
            "INSERT INTO watched_files VALUES ('box', '/p/a', 'aa', 'bb', 0), ('box', '/p/b', 'cc', 'cc', 0),
            ('box', '/p/c', 'dd', 'unreadable', 0), ('live', '/p/d', 'ee', NULL, 0); PRAGMA user_version = 4";
        Connection::open(state.database()).unwrap().execute_batch(&[OLDEST_SCHEMA, rows].concat()).unwrap();

        let database = Database::open(&state).unwrap();
        assert_eq!(database.watches().unwrap().len(), 4);
        let writers = ["aa", "bb", "cc", "unreadable", "ee"]
            .map(|digest| database.untrusted(digest).unwrap().map(|found| found.sandbox));
        assert_eq!(writers, [None, Some("box".to_owned()), None, None, None]);
    }

    #[test]
    fn sandboxes_of_every_earlier_format_keep_their_standing() {
        for format in OLDEST_FORMAT..CURRENT_FORMAT {
            let folder = tempfile::tempdir().unwrap();
            let state = State::create(folder.path()).unwrap();
            let rows = format!(
                "INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, instance, sealed)
                 VALUES ('a', 'run', 'p', '{{\"k\":\"v\"}}', '1', 'key', NULL, 1),
                 ('b', 'up', 'p', '{{}}', '2', 'key', NULL, 1); PRAGMA user_version = {format}"
            );
            let old =
                OLDEST_SCHEMA.to_owned() + &MIGRATIONS[..(format - OLDEST_FORMAT) as usize].concat() + &rows;
            Connection::open(state.database()).unwrap().execute_batch(&old).unwrap();

            let [run, up] = &Database::open(&state).unwrap().list(&Default::default()).unwrap()[..] else {
                panic!("two were stored")
            };
            assert_eq!((run.status, run.labels["k"].as_str()), (Standing::Closed, "v"));
            assert_eq!((up.status, up.profile_to_resume("other")), (Standing::Paused, "other"));
        }
    }

    #[test]
    fn an_upload_and_its_release_from_format_4_still_show() {
        let (folder, sha256) = (tempfile::tempdir().unwrap(), "ab".repeat(32));
        let (state, id) = (State::create(folder.path()).unwrap(), "box".parse::<SandboxId>().unwrap());
        let rows = format!(
            "INSERT INTO decisions (sandbox, sha256, action, destination, location, operator, time)
             VALUES ('box', '{sha256}', 'release', '/out', '/out/a', 'operator', 't'); PRAGMA user_version = 4"
        );
        Connection::open(state.database()).unwrap().execute_batch(&[OLDEST_SCHEMA, &rows].concat()).unwrap();
        let stamp = Stamp {
            role: Role::UploadBroker,
            sandbox: id.clone(),
            profile: "default".into(),
            policy: "p".into(),
        };
        let end =
            Entry { bytes_out: 5, ..Entry::new("upload.end", "a").reason("stored").with("sha256", sha256) };
        Writer::open(&state.evidence(), stamp, &Default::default(), |_| {}).unwrap().append(end).unwrap();

        let [item] = &Catalogue::open(&state, &id).unwrap().items().unwrap()[..] else {
            panic!("one was stored")
        };
        assert_eq!(
            (item.artifact.kind.as_str(), item.artifact.size, item.status()),
            ("artifacts", 5, ItemStatus::Released)
        );
        assert_eq!(item.decisions[0].location.as_deref(), Some("/out/a"));
    }
}
