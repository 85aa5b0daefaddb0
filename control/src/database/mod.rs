//! The control database. Every SQL statement of `control` is in this module.

pub(crate) mod approvals;
pub(crate) mod artifacts;
pub(crate) mod contents;
pub(crate) mod decisions;
pub(crate) mod leases;
pub(crate) mod listing;
pub(crate) mod migrations;
pub(crate) mod sandboxes;
pub(crate) mod segments;
pub(crate) mod shipments;
mod totals;
pub(crate) mod watches;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_trace::{LogError, SandboxId, timestamp};
use rusqlite::{Connection, ErrorCode};

use self::migrations::{CURRENT_FORMAT, OLDEST_FORMAT};
use crate::{BadInput, State};

/// A connection to `control.db`.
pub struct Database {
    pub(crate) state: State,
    connection: Connection,
}

impl Database {
    /// How long a change waits for another process's.
    pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

    /// `None` if no sandbox has ever been opened in this state folder.
    pub fn existing(state: &State) -> Result<Option<Self>> {
        state.database().exists().then(|| Self::open(state)).transpose()
    }

    pub fn open(state: &State) -> Result<Self> {
        let path = state.database();
        let connection =
            connect(state, &path).with_context(|| format!("could not open {}", path.display()))?;
        Ok(Self { state: state.clone(), connection })
    }

    /// Makes several changes as one.
    pub fn together<T>(&self, changes: impl FnOnce() -> Result<T>) -> Result<T> {
        let behaviour = rusqlite::TransactionBehavior::Immediate;
        let transaction = rusqlite::Transaction::new_unchecked(&self.connection, behaviour)?;
        let result = changes()?;
        transaction.commit()?;
        Ok(result)
    }

    /// Sets how long a change waits for another process's lock.
    pub(crate) fn set_lock_timeout(&self, timeout: Duration) {
        self.connection.busy_timeout(timeout).or_log("could not set control.db's timeout");
    }

    /// Whether a change that failed with `error` may work later, once a lock has gone or the disk has room.
    pub(crate) fn is_transient(error: &anyhow::Error) -> bool {
        let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
        matches!(code, Some(ErrorCode::DatabaseBusy | ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
    }

    /// Runs a query whose first column is a sandbox's ID.
    fn select_ids(&self, query: &str, values: impl rusqlite::Params) -> Result<Vec<SandboxId>> {
        let mut query = self.connection.prepare(query)?;
        let ids: Vec<String> = query.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    /// For a change that takes something away, which a power loss must not give back.
    pub(crate) fn durably<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.connection.pragma_update(None, "synchronous", "FULL")?;
        let changed = change();
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        changed
    }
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

pub(crate) fn now() -> String {
    timestamp(SystemTime::now())
}

/// One that can't be read has passed.
pub(crate) fn time_of(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use outgate_trace::{Entry, EventKind, Role, Stamp, Writer, field};

    use super::migrations::{MIGRATIONS, OLDEST_SCHEMA};
    use super::*;
    use crate::{Catalogue, ItemStatus, SandboxStatus};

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
            assert_eq!((run.status, run.labels["k"].as_str()), (SandboxStatus::Closed, "v"));
            assert_eq!((up.status, up.profile_to_resume("other")), (SandboxStatus::Paused, "other"));
        }
    }

    #[test]
    fn an_upload_and_its_release_from_format_4_still_show() {
        let folder = tempfile::tempdir().unwrap();
        let sha256 = "ab".repeat(32);
        let state = State::create(folder.path()).unwrap();
        let id = "box".parse::<SandboxId>().unwrap();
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
        let end = Entry {
            bytes_out: 5,
            ..Entry::new(EventKind::UploadEnd, "a").reason("stored").with(field::SHA256, sha256)
        };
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
