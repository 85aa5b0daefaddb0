//! An event's line, written straight from its parts. It is byte for byte what serde makes of an [`Event`].
//!
//! [`Event`]: crate::Event

use std::io::{self, Write};
use std::time::SystemTime;

use serde_json::Value;

use crate::escape::write_json;
use crate::events::FORMAT_VERSION;
use crate::{Entry, Stamp};

/// The fields that change only with a switch, a reload or a step.
pub(crate) fn lasting_fields(stamp: &Stamp, step: Option<&str>) -> io::Result<Vec<u8>> {
    let mut line = Line(Vec::new());
    line.raw(r#"","broker":"#).text(stamp.role.name())?;
    line.raw(r#","sandbox":"#).text(stamp.sandbox.as_str())?;
    line.raw(r#","profile":"#).text(&stamp.profile)?;
    line.raw(r#","policy":"#).text(&stamp.policy)?;
    line.raw(r#","step":"#).optional(step).map(|()| line.0)
}

#[derive(Default)]
pub(crate) struct Line(pub(crate) Vec<u8>);

impl Line {
    pub(crate) fn fill(
        &mut self,
        (seq, prev): (u64, &[u8]),
        lasting: &[u8],
        request: &str,
        entry: &Entry,
    ) -> io::Result<()> {
        self.0.clear();
        self.raw(r#"{"v":"#).number(FORMAT_VERSION.into()).raw(r#","seq":"#).number(seq);
        self.raw(r#","prev":""#).raw(prev).raw(r#"","time":""#);
        write!(
            self.0,
            "{}",
            humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH))
        )?;
        self.raw(lasting).raw(r#","request":"#).text(request)?;
        self.raw(r#","event":"#).text(entry.kind.name())?;
        self.raw(r#","target":"#).text(&entry.target)?;
        self.raw(r#","outcome":"#).text(entry.outcome.name())?;
        self.raw(r#","reason":"#).text(entry.reason)?;
        self.raw(r#","rule":"#).optional(entry.rule.as_deref())?;
        self.raw(r#","bytes_out":"#).number(entry.bytes_out).raw(r#","bytes_in":"#).number(entry.bytes_in);
        self.raw(r#","detail":{"#);
        for (position, (key, value)) in entry.detail.0.iter().enumerate() {
            self.raw(if position == 0 { "" } else { "," }).text(key)?;
            match value {
                Value::String(text) => self.raw(":").text(text)?,
                other => write_json(&mut self.raw(":").0, other)?,
            }
        }
        self.raw("}}");
        Ok(())
    }

    fn raw(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    fn number(&mut self, number: u64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    fn text(&mut self, text: &str) -> io::Result<()> {
        // With no early exit, so that it is done many bytes at a time.
        let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\');
        if !text.bytes().fold(true, |all, byte| all & is_plain(byte)) {
            return write_json(&mut self.0, &text);
        }
        self.raw("\"").raw(text).raw("\"");
        Ok(())
    }

    fn optional(&mut self, text: Option<&str>) -> io::Result<()> {
        match text {
            Some(text) => self.text(text),
            None => self.0.write_all(b"null"),
        }
    }
}
