//! Edits a policy's text, keeping its comments and its layout.

use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database, State};
use outgate_policy::{DEFAULT_PROFILE, Policy, decode_text};
use outgate_trace::sha256_hex;
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table, TableLike, value};

use crate::lockfile_review::reach::reach_of;
use crate::lockfile_review::{accepting, real};
use crate::settings::{PolicyFile, Settings, operator};

/// The text of a valid policy, open for editing.
pub struct PolicyEditor(DocumentMut);

impl PolicyEditor {
    pub fn new(text: &str) -> Result<Self> {
        Ok(Self(text.parse()?))
    }

    /// The policy as its file has it.
    pub fn of_file(file: &PolicyFile) -> Result<Self> {
        Self::new(&decode_text(&file.bytes))
    }

    pub fn text(&self) -> String {
        self.0.to_string()
    }

    /// The table at `keys` within a profile, which is made if need be.
    fn table(&mut self, profile: &str, keys: &[&str]) -> Result<&mut dyn TableLike> {
        let above = if profile == DEFAULT_PROFILE { Vec::new() } else { vec!["profiles", profile] };
        let mut item = self.0.as_item_mut();
        for key in above.iter().chain(keys) {
            let mut empty = Table::new();
            empty.set_implicit(true);
            let empty = if item.is_inline_table() { value(InlineTable::new()) } else { Item::Table(empty) };
            let Some(table) = item.as_table_like_mut() else { bail!("the policy has no table above {key}") };
            item = table.entry(key).or_insert(empty);
        }
        item.as_table_like_mut().ok_or_else(|| anyhow::anyhow!("{} is not a table", keys.join(".")))
    }

    pub fn add_lockfile(&mut self, profile: &str, path: &str) -> Result<()> {
        let list = self.table(profile, &["packages"])?.entry("lockfiles").or_insert(value(Array::new()));
        list.as_array_mut().into_iter().for_each(|list| list.push(path));
        Ok(())
    }

    /// Adds a `[[packages.files]]` entry that is served at its own URL, in place of any other for that URL.
    pub fn add_file(&mut self, profile: &str, url: &str, hash: &str) -> Result<()> {
        let last_segment = url.split('?').next().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        let plain = last_segment.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.+".contains(c), "_");
        let mut entry = InlineTable::new();
        entry.insert("url", url.into());
        entry.insert("hash", hash.into());
        // Two URLs may end alike.
        entry.insert("name", format!("{:.8}-{plain}", sha256_hex(url.as_bytes())).into());
        entry.insert("serve_at_url", true.into());
        let is_other = |table: &dyn TableLike| table.get("url").and_then(Item::as_str) != Some(url);
        match self
            .table(profile, &["packages"])?
            .entry("files")
            .or_insert(Item::ArrayOfTables(ArrayOfTables::new()))
        {
            Item::ArrayOfTables(tables) => {
                tables.retain(|table| is_other(table));
                tables.push(entry.into_table());
            }
            list => {
                let Some(list) = list.as_array_mut() else { bail!("packages.files is not a list") };
                list.retain(|known| known.as_inline_table().is_none_or(|table| is_other(table)));
                list.push(entry);
            }
        }
        Ok(())
    }

    /// Sets `packages.unpinned`. An approval then covers a whole install, unless the policy says what it covers.
    pub(crate) fn set_unpinned(&mut self, profile: &str, mode: &str) -> Result<()> {
        let packages = self.table(profile, &["packages"])?;
        packages.insert("unpinned", value(mode));
        packages.entry("approve").or_insert(value("install"));
        Ok(())
    }

    /// Sets the `exclude` of the registry that has this ID.
    pub fn set_exclude(&mut self, registry_id: &str, patterns: &[String]) -> Result<()> {
        let keys = Vec::from_iter(registry_id.split('.'));
        self.table(DEFAULT_PROFILE, &keys)?.insert("exclude", value(Array::from_iter(patterns)));
        Ok(())
    }

    /// Writes the edited policy over `file`, which must have passed the gate. What was accepted of it stays accepted.
    pub fn save(&self, settings: &Settings, state: &State, file: &PolicyFile) -> Result<()> {
        let shown = file.path.display();
        let is_crlf = file.bytes.contains(&b'\r');
        let text =
            if is_crlf { self.text().replace("\r\n", "\n").replace('\n', "\r\n") } else { self.text() };
        if let Err(error) = Policy::parse(&text) {
            bail!(BadInput(format!(
                "{shown} was left as it is, since the edit isn't valid: {}",
                error.message
            )));
        }
        let database = Database::open(state)?;
        let reach = reach_of(settings, file)?;
        let was_accepted =
            database.unaccepted_reach(&real(&file.path), &sha256_hex(&file.bytes), &reach)?.is_empty();

        // In place, since a running sandbox has this very file read-only.
        let write = || {
            let mut output = std::fs::File::options().write(true).open(&file.path)?;
            // The new end comes first, so that a full disk fails before any old byte is replaced.
            let kept = file.bytes.len().min(text.len());
            if let Err(error) = output.write_all_at(&text.as_bytes()[kept..], kept as u64) {
                return output.set_len(file.bytes.len() as u64).and(Err(error));
            }
            output.write_all(text.as_bytes())?;
            output.set_len(text.len() as u64)
        };
        if std::fs::read(&file.path).ok().as_ref() != Some(&file.bytes) {
            bail!(BadInput(format!("{shown} changed meanwhile; try again")));
        }
        write().map_err(|error| BadInput(format!("{shown} can't be written: {error}")))?;
        if was_accepted && !reach.is_empty() {
            database.accept_policy(&real(&file.path), &sha256_hex(text.as_bytes()), &reach, &operator())?;
        }
        accepting::own_write(settings, state, &file.path, text.as_bytes())
    }
}
