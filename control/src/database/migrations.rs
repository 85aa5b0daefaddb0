//! The control database's schema: that of the oldest release, and the changes since.

/// The format of the oldest release. A database's `user_version` is its format, and 0 if it is new.
pub(crate) const OLDEST_FORMAT: u32 = 4;
pub(crate) const CURRENT_FORMAT: u32 = OLDEST_FORMAT + MIGRATIONS.len() as u32;

/// The statements that bring a database from `format` to the current one. `None` if no release had that format.
pub(crate) fn statements_from(format: u32) -> Option<String> {
    match format {
        0 => Some(OLDEST_SCHEMA.to_owned() + &MIGRATIONS.concat()),
        _ => Some(MIGRATIONS.get(format.checked_sub(OLDEST_FORMAT)? as usize..)?.concat()),
    }
}

pub(crate) const OLDEST_SCHEMA: &str = "
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        profile TEXT NOT NULL,
        labels TEXT NOT NULL,
        opened TEXT NOT NULL,
        public_key TEXT NOT NULL,
        instance TEXT,
        sealed INTEGER NOT NULL,
        first_profile TEXT,
        purge_after TEXT,
        purged TEXT
    ) STRICT;
    CREATE INDEX sandboxes_by_instance ON sandboxes (instance);
    CREATE TABLE watched_files (
        sandbox TEXT NOT NULL,
        path TEXT NOT NULL,
        before TEXT NOT NULL,
        after TEXT,
        reverted INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (sandbox, path)
    ) STRICT;
    CREATE TABLE file_versions (
        sha256 TEXT PRIMARY KEY,
        stored TEXT NOT NULL,
        contents BLOB NOT NULL
    ) STRICT;
    CREATE TABLE acceptances (
        sandbox TEXT NOT NULL,
        path TEXT NOT NULL,
        before TEXT NOT NULL,
        after TEXT NOT NULL,
        operator TEXT NOT NULL,
        time TEXT NOT NULL
    ) STRICT;
    CREATE TABLE policies (digest TEXT PRIMARY KEY, text TEXT NOT NULL) STRICT;
    CREATE TABLE upload_terms (
        sandbox TEXT NOT NULL,
        policy TEXT NOT NULL,
        folder TEXT NOT NULL,
        next_purge TEXT,
        PRIMARY KEY (sandbox, policy)
    ) STRICT;
    CREATE INDEX upload_terms_by_purge ON upload_terms (next_purge);
    CREATE TABLE scans (
        sandbox TEXT NOT NULL,
        artifact TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        policy TEXT NOT NULL,
        time TEXT NOT NULL,
        report TEXT NOT NULL,
        PRIMARY KEY (sandbox, artifact)
    ) STRICT;
    CREATE TABLE redactions (
        sandbox TEXT NOT NULL,
        artifact TEXT NOT NULL,
        source TEXT NOT NULL,
        name TEXT NOT NULL,
        size INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        operator TEXT NOT NULL,
        time TEXT NOT NULL,
        PRIMARY KEY (sandbox, artifact)
    ) STRICT;
    CREATE TABLE decisions (
        sandbox TEXT NOT NULL,
        artifact TEXT,
        sha256 TEXT NOT NULL,
        action TEXT NOT NULL,
        verdict TEXT,
        destination TEXT,
        location TEXT,
        error TEXT,
        operator TEXT NOT NULL,
        note TEXT,
        time TEXT NOT NULL
    ) STRICT;
    CREATE INDEX decisions_by_digest ON decisions (sandbox, sha256);
    CREATE TABLE stops (
        sandbox TEXT NOT NULL,
        action TEXT NOT NULL,
        operator TEXT NOT NULL,
        note TEXT,
        time TEXT NOT NULL
    ) STRICT;
    CREATE INDEX sandboxes_by_purge ON sandboxes (purge_after);
    CREATE INDEX watched_files_by_path ON watched_files (path, before);
    CREATE INDEX file_versions_by_age ON file_versions (stored);
    CREATE TABLE leases (
        sandbox TEXT PRIMARY KEY,
        appliance TEXT NOT NULL,
        nonce TEXT NOT NULL,
        addresses TEXT NOT NULL,
        token_sha256 TEXT,
        pins TEXT,
        offline INTEGER NOT NULL,
        expires TEXT,
        closing TEXT,
        tether TEXT
    ) STRICT;
    CREATE INDEX leases_by_pins ON leases (pins);
    CREATE TABLE own_pins (sha256 TEXT PRIMARY KEY, text TEXT NOT NULL) STRICT;
    CREATE TABLE approvals (
        id TEXT PRIMARY KEY,
        sandbox TEXT NOT NULL,
        status TEXT NOT NULL,
        kind TEXT NOT NULL,
        target TEXT NOT NULL,
        credential TEXT,
        rule TEXT,
        step TEXT,
        facts TEXT NOT NULL,
        requests INTEGER NOT NULL,
        asked TEXT NOT NULL,
        expires TEXT NOT NULL,
        uses INTEGER,
        operator TEXT,
        note TEXT,
        decided TEXT
    ) STRICT;
    CREATE INDEX approvals_by_sandbox ON approvals (sandbox, expires);
    CREATE INDEX approvals_by_expiry ON approvals (expires);
    CREATE TABLE shipments (
        sandbox TEXT PRIMARY KEY,
        collector TEXT NOT NULL,
        cursors TEXT NOT NULL,
        settled INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX shipments_by_collector ON shipments (settled, collector);
";

/// Each makes the next format of the one before.
pub(crate) const MIGRATIONS: [&str; 3] = [
    "
    CREATE INDEX sandboxes_by_age ON sandboxes (opened);
    ALTER TABLE watched_files ADD COLUMN frozen TEXT;
    CREATE TABLE untrusted_contents (sha256 TEXT PRIMARY KEY, sandbox TEXT NOT NULL, before TEXT NOT NULL) STRICT;
    INSERT OR IGNORE INTO untrusted_contents
        SELECT after, sandbox, before FROM watched_files WHERE after NOT IN (before, 'unreadable');
    CREATE TABLE trusted_files (path TEXT PRIMARY KEY, sha256 TEXT NOT NULL, accepted INTEGER) STRICT;
    CREATE TABLE writable_folders (
        sandbox TEXT NOT NULL,
        path TEXT NOT NULL,
        identity TEXT NOT NULL,
        started INTEGER NOT NULL,
        ended INTEGER,
        examined INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX writable_folders_by_sandbox ON writable_folders (sandbox);
    CREATE INDEX writable_folders_by_path ON writable_folders (path, started);
    CREATE INDEX writable_folders_by_identity ON writable_folders (identity, started);
    CREATE TABLE accepted_policies (
        sha256 TEXT NOT NULL,
        path TEXT NOT NULL,
        reach TEXT NOT NULL,
        operator TEXT NOT NULL,
        time TEXT NOT NULL
    ) STRICT;
",
    "
    ALTER TABLE decisions RENAME TO unsigned_decisions;
    CREATE TABLE decisions (
        sandbox TEXT NOT NULL,
        seq INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        is_written INTEGER NOT NULL,
        PRIMARY KEY (sandbox, seq)
    ) STRICT;
    ALTER TABLE sandboxes ADD COLUMN signing_key TEXT;
    ALTER TABLE sandboxes ADD COLUMN ended TEXT;
    UPDATE sandboxes SET ended = opened
        WHERE sealed AND kind != 'up' AND id NOT IN (SELECT sandbox FROM leases);
    CREATE INDEX sandboxes_by_end ON sandboxes (ended);
    CREATE INDEX sandboxes_by_seal ON sandboxes (sealed);
    CREATE TABLE labels (
        key TEXT NOT NULL,
        value TEXT NOT NULL,
        sandbox TEXT NOT NULL,
        PRIMARY KEY (key, value, sandbox)
    ) STRICT, WITHOUT ROWID;
    INSERT INTO labels SELECT label.key, label.value, sandboxes.id FROM sandboxes, json_each(labels) AS label;
    CREATE TRIGGER index_labels AFTER INSERT ON sandboxes BEGIN
        INSERT OR IGNORE INTO labels SELECT key, value, new.id FROM json_each(new.labels);
    END;
",
    "
    ALTER TABLE sandboxes ADD COLUMN recording_purge_after TEXT;
    CREATE INDEX sandboxes_by_recording_purge ON sandboxes (recording_purge_after);
    CREATE TABLE totals (
        sandbox TEXT PRIMARY KEY,
        overall TEXT NOT NULL,
        hosts INTEGER NOT NULL,
        reasons INTEGER NOT NULL,
        packages INTEGER NOT NULL,
        tripwires INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE total_lists (id INTEGER PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, rows TEXT NOT NULL) STRICT;
    CREATE TABLE event_segments (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        sandbox TEXT NOT NULL,
        starts TEXT NOT NULL,
        ends TEXT NOT NULL
    ) STRICT;
    CREATE INDEX event_segments_by_sandbox ON event_segments (sandbox, id);
",
];
