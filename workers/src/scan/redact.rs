//! Text with its secrets taken out: a redacted copy, a preview, or a name.

use std::io::{self, BufWriter, Read, Write};

use outgate_secrets::{Detector, Hit, Source, WINDOW_OVERLAP, redacted_secrets};
use serde::{Deserialize, Serialize};

use super::sniff::{self, TextCheck};
use super::walk::Watched;

const PREVIEW_BYTES: usize = 8 << 10;
const PREVIEW_LINES: usize = 40;
const PREVIEW_COLUMNS: usize = 200;
/// Their places are held in memory.
const MAX_REDACTIONS: usize = 1_000_000;

/// The start of a text file. Its lines are the sandbox's, so never to be printed raw.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Preview {
    pub lines: Vec<String>,
    pub is_cut: bool,
}

/// What a worker says of a copy that it has made.
#[derive(Debug, Serialize, Deserialize)]
pub struct Redacted {
    /// The original's, without its own secrets.
    pub name: String,
    /// How many were taken out of the contents.
    pub secrets: usize,
    pub sha256: String,
}

pub(super) fn in_text(secrets: &Detector, text: &[u8]) -> String {
    let mut redacted = Vec::new();
    // Neither a slice nor a vector can fail.
    _ = replace(&secrets.hits_in(text), text, &mut redacted);
    String::from_utf8_lossy(&redacted).into_owned()
}

/// The same for an upload's name, in which the upload broker has replaced tokens by their fingerprints.
pub(super) fn in_name(secrets: &Detector, name: &str) -> String {
    let mut shown = String::new();
    let mut copied = 0;
    for secret in redacted_secrets(name) {
        shown.extend([&name[copied..secret.range.start.max(copied)], "[redacted:", secret.kind, "]"]);
        copied = secret.range.end;
    }
    in_text(secrets, (shown + &name[copied..]).as_bytes())
}

pub(super) fn preview(secrets: &Detector, contents: impl Read) -> io::Result<Preview> {
    // A secret that begins in the part that is shown must be seen whole.
    let mut start = Vec::new();
    contents.take((PREVIEW_BYTES + WINDOW_OVERLAP) as u64).read_to_end(&mut start)?;
    let shown = &start[..start.len().min(PREVIEW_BYTES)];
    let mut redacted = Vec::new();
    let mut hits = secrets.hits_in(&start);
    hits.retain(|hit| hit.range.start < shown.len() as u64);
    replace(&hits, shown, &mut redacted)?;
    if matches!(redacted[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        redacted = redacted.into_iter().skip(2).filter(|byte| *byte != 0).collect();
    }
    let text = String::from_utf8_lossy(&redacted);
    let cut = |line: &str| match line.char_indices().nth(PREVIEW_COLUMNS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.to_owned(),
    };
    Ok(Preview {
        lines: text.lines().take(PREVIEW_LINES).map(cut).collect(),
        is_cut: start.len() > shown.len() || text.lines().count() > PREVIEW_LINES,
    })
}

/// `open` gives the file from its start. Returns how many secrets were taken out.
pub(super) fn copy<R: Read>(
    secrets: &Detector,
    name: &str,
    open: impl Fn() -> R,
    out: impl Write,
) -> io::Result<usize> {
    let mut search = secrets.search(name.as_bytes(), MAX_REDACTIONS);
    let mut text = TextCheck::default();
    let mut head = Vec::new();
    open().take(sniff::HEAD_BYTES).read_to_end(&mut head)?;
    let watch = |bytes: &[u8]| {
        search.feed(bytes);
        text.feed(bytes);
        Ok(())
    };
    io::copy(&mut Watched(open(), watch), &mut io::sink())?;
    if !text.is_text() || text.is_utf16() || sniff::container(&head).or(sniff::opaque(&head)).is_some() {
        return Err(io::Error::other("only a text file can be redacted, and not one in UTF-16"));
    }
    let hits = search.finish();
    let mut out = BufWriter::new(out);
    let count = replace(&hits, open(), &mut out)?;
    out.flush().map(|()| count)
}

fn replace(hits: &[Hit], mut source: impl Read, out: &mut impl Write) -> io::Result<usize> {
    let mut position = 0;
    let mut count = 0;
    for hit in hits.iter().filter(|hit| hit.finding.source != Source::Archive) {
        if hit.range.start >= position {
            io::copy(&mut (&mut source).take(hit.range.start - position), out)?;
            write!(out, "[redacted:{}]", hit.finding.kind)?;
            (position, count) = (hit.range.start, count + 1);
        }
        io::copy(&mut (&mut source).take(hit.range.end.saturating_sub(position)), &mut io::sink())?;
        position = position.max(hit.range.end);
    }
    io::copy(&mut source, out).map(|_| count)
}
