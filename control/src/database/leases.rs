//! The database's table of the sandboxes that are open on an appliance, which outlasts any restart.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use outgate_link::OpenOptions;
use outgate_trace::{Detail, SandboxId, timestamp};
use rusqlite::{OptionalExtension, params};

use super::sandboxes::{LEASED, taken};
use crate::database::{now, time_of};
use crate::evidence::totals::Totals;
use crate::{Database, Launch};

#[derive(Debug, Clone)]
pub(crate) struct Lease {
    /// Tells a request that was sent again from another that wants the same ID.
    pub(crate) nonce: String,
    pub(crate) open_options: OpenOptions,
    pub(crate) expires: Option<SystemTime>,
}

/// A sandbox with its lease.
pub(crate) struct LeasedSandbox {
    pub(crate) id: SandboxId,
    pub(crate) profile: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) public_key: String,
    pub(crate) lease: Lease,
    /// The detail of its closing event, if it had begun to close.
    pub(crate) closing: Option<Detail>,
}

/// What is stored of a sandbox that has ended for good.
pub(crate) struct SandboxEnd {
    pub(crate) is_sealed: bool,
    /// How long its trace is kept, if that is sealed.
    pub(crate) retention: Option<Duration>,
    pub(crate) recording_retention: Option<Duration>,
    pub(crate) totals: Option<Box<Totals>>,
}

impl Database {
    /// The caller holds a transaction.
    pub(crate) fn add_lease(
        &self,
        appliance: &str,
        key_file: Option<&Path>,
        new: &LeasedSandbox,
        pins: Option<&str>,
    ) -> Result<()> {
        let LeasedSandbox {
            id,
            profile,
            labels,
            public_key,
            lease: Lease { nonce, open_options, expires },
            ..
        } = new;
        // The database may have lost its last rows to a power cut, or been removed.
        if self.find(id)?.is_some() || self.state.evidence().heads_file(id).exists() {
            bail!(taken(id, "has been used"));
        }
        self.connection
            .prepare_cached(
                "INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, instance, sealed, signing_key)
                 VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?)",
            )?
            .execute(params![
                id.as_str(),
                LEASED,
                profile,
                &serde_json::to_string(labels)?,
                &now(),
                public_key,
                appliance,
                key_file.map(Path::to_string_lossy),
            ])?;
        self.connection
            .prepare_cached("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?)")?
            .execute(params![
                id.as_str(),
                appliance,
                nonce,
                serde_json::to_string(&open_options.addresses)?,
                open_options.token_sha256,
                open_options.pins,
                open_options.is_offline,
                expires.map(timestamp),
                serde_json::to_string(&open_options.liveness)?
            ])?;
        if let Some(text) = pins {
            self.connection
                .execute("INSERT OR IGNORE INTO own_pins VALUES (?, ?)", params![open_options.pins, text])?;
        }
        Ok(())
    }

    pub(crate) fn leases_of(&self, appliance: &str) -> Result<Vec<LeasedSandbox>> {
        let mut query = self
            .connection
            .prepare("SELECT * FROM leases JOIN sandboxes ON id = sandbox WHERE appliance = ?")?;
        let read = |row: &rusqlite::Row<'_>| -> Result<LeasedSandbox> {
            let text = |column| row.get::<_, String>(column);
            let maybe = |column| row.get::<_, Option<String>>(column);
            let open_options = OpenOptions {
                addresses: serde_json::from_str(&text("addresses")?)?,
                token_sha256: maybe("token_sha256")?,
                pins: maybe("pins")?,
                is_offline: row.get("offline")?,
                liveness: serde_json::from_str(&text("tether")?)?,
            };
            Ok(LeasedSandbox {
                id: text("id")?.parse().map_err(anyhow::Error::msg)?,
                profile: text("profile")?,
                labels: serde_json::from_str(&text("labels")?)?,
                public_key: text("public_key")?,
                lease: Lease {
                    nonce: text("nonce")?,
                    open_options,
                    expires: maybe("expires")?.as_deref().map(time_of),
                },
                closing: maybe("closing")?.as_deref().map(serde_json::from_str).transpose()?,
            })
        };
        query.query_and_then([appliance], read)?.collect()
    }

    /// A claim can be redeemed once, so this must outlast a power cut.
    pub(crate) fn rebind(&self, id: &SandboxId, open_options: &OpenOptions) -> Result<()> {
        let values = [
            serde_json::to_string(&open_options.addresses)?,
            serde_json::to_string(&open_options.liveness)?,
            id.to_string(),
        ];
        let update = "UPDATE leases SET addresses = ?, tether = ? WHERE sandbox = ?";
        self.durably(|| Ok(self.connection.execute(update, values.clone()).map(drop)?))
    }

    pub(crate) fn own_pins(&self, digest: &str) -> Result<Option<String>> {
        Ok(self
            .connection
            .query_row("SELECT text FROM own_pins WHERE sha256 = ?", [digest], |row| row.get(0))
            .optional()?)
    }

    pub(crate) fn resume_lease(&self, id: &SandboxId, launch: &Launch, profile: &str) -> Result<()> {
        let update =
            "UPDATE sandboxes SET instance = ?, sealed = 0, profile = ?, signing_key = ? WHERE id = ?";
        let key_file = launch.signing_key.as_deref().map(Path::to_string_lossy);
        self.connection.prepare_cached(update)?.execute(params![
            launch.instance,
            profile,
            key_file,
            id.as_str()
        ])?;
        Ok(())
    }

    /// From here on no restart gives them access again. Each has the detail of its closing event.
    pub(crate) fn begin_closing(&self, closing: &[(SandboxId, Detail)]) -> Result<()> {
        let store = || {
            let mut update =
                self.connection.prepare_cached("UPDATE leases SET closing = ? WHERE sandbox = ?")?;
            for (id, detail) in closing {
                update.execute([&serde_json::to_string(detail)?, id.as_str()])?;
            }
            Ok(())
        };
        if closing.is_empty() { Ok(()) } else { self.durably(|| self.together(store)) }
    }

    /// It has ended for good.
    pub(crate) fn end(&self, id: &SandboxId, end: &SandboxEnd) -> Result<()> {
        let SandboxEnd { is_sealed, retention, .. } = *end;
        let change = self.connection.unchecked_transaction()?;
        if let Some(totals) = end.totals.as_ref().filter(|_| is_sealed) {
            self.store_totals(id, totals)?;
        }
        if end.recording_retention.is_some() {
            self.keep_recording(id, end.recording_retention)?;
        }
        let id = id.as_str();
        change.execute(
            "UPDATE sandboxes SET sealed = ?2, instance = NULL, purge_after = ?3, ended = ?5,
             kind = iif(kind = 'up', ?4, kind) WHERE id = ?1",
            params![
                id,
                is_sealed,
                retention.filter(|_| is_sealed).map(|kept| timestamp(SystemTime::now() + kept)),
                LEASED,
                now()
            ],
        )?;
        let pins: Option<Option<String>> = change
            .query_row("DELETE FROM leases WHERE sandbox = ? RETURNING pins", [id], |row| row.get(0))
            .optional()?;
        change.execute(
            "DELETE FROM own_pins WHERE sha256 = ?1 AND NOT EXISTS (SELECT 1 FROM leases WHERE pins = ?1)",
            [pins.flatten()],
        )?;
        // An artifact outlives its sandbox, and so does the question of its release.
        change.execute(
            "UPDATE approvals SET expires = ?2 WHERE sandbox = ?1 AND expires > ?2 AND kind != 'release'",
            [id, &now()],
        )?;
        Ok(change.commit()?)
    }
}
