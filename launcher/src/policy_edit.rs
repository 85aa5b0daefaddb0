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
use crate::settings::{Overrides, PolicyFile, Settings, operator};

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

    /// Under `--unpinned`, an approval covers a whole install, unless the policy says what it covers.
    pub(crate) fn apply(&mut self, Overrides { profile, unpinned, unknown }: &Overrides) -> Result<()> {
        if let Some(mode) = unpinned {
            let packages = self.table(profile, &["packages"])?;
            packages.insert("unpinned", value(mode));
            packages.entry("approve").or_insert(value("install"));
        }
        if let Some(mode) = unknown {
            self.table(profile, &["fetch"])?.insert("unknown", value(*mode));
        }
        Ok(())
    }

    /// Adds the tables of another document, with their comments. Lists gain the items that they lack, and a key that is set stays as it is.
    ///
    /// Returns whether that changed anything.
    pub fn merge(&mut self, text: &str) -> Result<bool> {
        let before = self.text();
        let mut other: DocumentMut = text.parse()?;
        // After every table that the file has.
        move_tables(other.as_table_mut(), before.len() as isize);
        merge_item(self.0.as_item_mut(), std::mem::take(other.as_item_mut()))?;
        // A comment at the end of a file belongs to what was above it.
        if let Some(ending) = self.0.trailing().as_str().filter(|ending| !ending.trim().is_empty()) {
            let ending = ending.to_owned();
            if let Some(added) = self
                .text()
                .strip_prefix(before.strip_suffix(&ending).unwrap_or(&before))
                .and_then(|rest| rest.strip_suffix(&ending))
            {
                let line_end = if before.ends_with('\n') || added.is_empty() { "" } else { "\n" };
                self.0 = format!("{before}{line_end}{added}").parse()?;
            }
        }
        Ok(self.text() != before)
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
        // Under the database's lock, so that of two commands at once, the second sees the first one's edit.
        database.together(|| {
            if std::fs::read(&file.path).ok().as_ref() != Some(&file.bytes) {
                bail!(BadInput(format!("{shown} changed meanwhile; try again")));
            }
            Ok(write().map_err(|error| BadInput(format!("{shown} can't be written: {error}")))?)
        })?;
        if was_accepted && !reach.is_empty() {
            database.accept_policy(&real(&file.path), &sha256_hex(text.as_bytes()), &reach, &operator())?;
        }
        accepting::own_write(settings, state, &file.path, text.as_bytes())
    }
}

fn move_tables(table: &mut Table, distance: isize) {
    table.set_position(table.position().map(|position| position + distance));
    for (_, item) in table.iter_mut() {
        match item {
            Item::Table(inner) => move_tables(inner, distance),
            Item::ArrayOfTables(tables) => tables.iter_mut().for_each(|inner| move_tables(inner, distance)),
            Item::None | Item::Value(_) => {}
        }
    }
}

/// An item without its comments and layout.
fn meaning(item: Item) -> Option<toml::Value> {
    use serde::Deserialize;
    let mut plain = item.into_value().ok()?;
    plain.decor_mut().clear();
    toml::Value::deserialize(toml::de::ValueDeserializer::parse(&plain.to_string()).ok()?).ok()
}

fn merge_item(own: &mut Item, new: Item) -> Result<()> {
    let is_inline = own.is_inline_table();
    if let (Some(own), Some(new)) = (own.as_table_like_mut(), new.as_table_like()) {
        for (key, item) in new.iter().filter_map(|(name, _)| new.get_key_value(name)) {
            match own.get_mut(key.get()) {
                Some(known) => merge_item(known, item.clone())?,
                None if is_inline => {
                    _ = own.insert(key.get(), item.clone().into_value().map_or(Item::None, Item::Value))
                }
                None => _ = own.entry_format(key).or_insert(item.clone()),
            }
        }
        return Ok(());
    }
    let items = |list: &Item| match list {
        Item::ArrayOfTables(tables) => Vec::from_iter(tables.iter().cloned().map(Item::Table)),
        _ => Vec::from_iter(list.as_array().into_iter().flatten().cloned().map(Item::Value)),
    };
    let known = Vec::from_iter(items(own).into_iter().map(meaning));
    for item in items(&new).into_iter().filter(|item| !known.contains(&meaning(item.clone()))) {
        match (&mut *own, item) {
            (Item::ArrayOfTables(tables), Item::Table(table)) => tables.push(table),
            (Item::Value(toml_edit::Value::Array(list)), item) => {
                list.extend(item.into_value().map(|value| value.decorated(" ", "")))
            }
            _ => bail!("the policy has another kind of value where a list belongs"),
        }
    }
    Ok(())
}
