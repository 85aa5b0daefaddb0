//! Prints for the user. Every line is escaped on the way.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use outgate_trace::{escape, to_json};
use serde::Serialize;

/// Standard output was closed, as by `| head`. That is no failure.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("standard output was closed")
    }
}

impl std::error::Error for ReaderGone {}

/// One line of data. A newline inside it is escaped too, so that it can't forge another.
pub fn line(text: impl Display) -> Result<()> {
    written(writeln!(io::stdout(), "{}", escape(text.to_string().trim_end_matches(' '))))
}

/// Turns a closed standard output into [`ReaderGone`].
pub fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => Ok(result?),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(to_json(value)?)
}

/// One line for the operator.
pub fn note(text: impl Display) {
    aside(format_args!("outgate: {text}"));
}

/// A line on standard error, as it is. If that is closed, there is nowhere left to say so.
pub fn aside(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", escape(&text.to_string()));
}

/// Our own text of several lines, such as a policy's diagnostic. The line that it quotes may hold a
/// pasted secret.
pub fn block(text: &str) {
    outgate_trace::redact(text).lines().for_each(aside);
}

pub fn error(error: &anyhow::Error) {
    let text = format!("{error:#}");
    block(&if text.starts_with("error: ") { text } else { format!("outgate: {text}") });
}

/// "1 file", "2 files".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number if noun.ends_with('x') => format!("{number} {noun}es"),
        number => format!("{number} {noun}s"),
    }
}

/// Safe to paste into a POSIX shell.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:=,@+".contains(&byte));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}

/// Tells the user what a reload changed.
pub fn report_reload(outgate_control::Reloaded { instance, policy, notes, .. }: &outgate_control::Reloaded) {
    for text in notes {
        note(text);
    }
    note(format_args!(
        "the instance {instance} now has the policy {}",
        policy.as_deref().unwrap_or_default()
    ));
}
