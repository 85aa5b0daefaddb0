//! Prints documents and tables, and passes on the launcher's functions for single lines.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use outgate_control::BadInput;
use outgate_launcher::console::written;
pub(crate) use outgate_launcher::console::{ReaderGone, aside, count, error, json, line, note, quoted};
use outgate_trace::escape;

/// A document whose own writer has escaped what is in it. A file appears whole or not at all.
pub(crate) fn document(text: &str, to: Option<&Path>) -> Result<()> {
    match to {
        Some(path) => replace_file(path, |file| file.write_all(text.as_bytes())),
        None => written(io::stdout().write_all(text.as_bytes())),
    }
}

pub(crate) fn replace_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let unusable = |error: io::Error| BadInput(format!("{} can't be written: {error}", path.display()));
    // Replacing a device or a pipe, such as /dev/stdout, is never what is meant.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(write(&mut std::fs::File::create(path).map_err(unusable)?)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))
        .map_err(unusable)?;
    write(&mut file)?;
    Ok(file.persist(path).map(drop).map_err(|failed| unusable(failed.error))?)
}

/// Columns as wide as their contents, within reason. The last runs free.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    const WIDEST: usize = 64;
    let escaped = rows.into_iter().map(|row| row.map(|cell| escape(&cell).into_owned()));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(escaped).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        line(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>())
    })
}

/// The lines under a decision. An empty one is left out.
pub(crate) fn explanation(why: &str, rule: &str, fix: &str) -> Result<()> {
    let mut stated =
        [("why ", why), ("rule", rule), ("fix ", fix)].into_iter().filter(|(_, text)| !text.is_empty());
    stated.try_for_each(|(label, text)| line(format_args!("  {label}  {text}")))
}
