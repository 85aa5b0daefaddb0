//! Errors and warnings that point into the policy file.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// An error or a warning about a policy, with its place and its fix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    pub is_error: bool,
    pub message: String,
    pub fix: String,
    span: Range<usize>,
}

impl Diagnostic {
    pub(crate) fn error(span: Range<usize>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_error: true, message: message.into(), fix: fix.into(), span }
    }

    pub(crate) fn warning(span: Range<usize>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(span, message, fix) }
    }

    /// Our own parsers put the fix on a second line, since serde carries only one string.
    pub(crate) fn from_toml(error: &toml::de::Error, text: &str) -> Self {
        let span = error.span().unwrap_or(0..0);
        let message = error.message();
        if let Some(rest) =
            message.strip_prefix("unknown field ").or(message.strip_prefix("unknown variant "))
        {
            let what = if message.starts_with("unknown field") { "key" } else { "value" };
            let mut names = rest.split('`').skip(1).step_by(2);
            let unknown = names.next().unwrap_or_default();
            return Self::error(
                span,
                format!("unknown {what} `{unknown}`"),
                suggest(unknown, &names.collect::<Vec<_>>()),
            );
        }
        if let Some(key) = message.strip_prefix("missing field ") {
            return Self::error(
                span,
                format!("the key {key} is missing"),
                format!("add {key} to this table"),
            );
        }
        match message.split_once('\n') {
            Some((message, fix)) => Self::error(span, message, fix),
            None => Self::error(span.clone(), message, syntax_advice(message, line_at(text, span.start))),
        }
    }

    pub fn line(&self, text: &str) -> usize {
        1 + text.bytes().take(self.span.start).filter(|byte| *byte == b'\n').count()
    }

    /// The message, the line it is about with a marker under it, and the fix.
    pub fn render(&self, text: &str, file: &str) -> String {
        let level = if self.is_error { Level::ERROR } else { Level::WARNING };
        let first_line_end = text.get(self.span.start..).and_then(|rest| rest.find('\n'));
        let end = first_line_end.map_or(text.len(), |end| self.span.start + end).min(self.span.end);
        let span = text.floor_char_boundary(self.span.start)..text.ceil_char_boundary(end);
        let snippet = Snippet::source(text).path(file).annotation(AnnotationKind::Primary.span(span));
        let report =
            level.primary_title(&self.message).element(snippet).element(Level::HELP.message(&self.fix));
        Renderer::plain().render(&[report])
    }
}

pub(crate) fn suggest(unknown: &str, known: &[&str]) -> String {
    let typed = unknown.to_lowercase().replace('-', "_");
    let scored = known.iter().map(|name| (strsim::jaro_winkler(&typed, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.8 => format!("did you mean `{name}`?"),
        Some(_) => format!("use one of: {}", known.join(", ")),
        None => "remove it".to_owned(),
    }
}

fn line_at(text: &str, offset: usize) -> &str {
    let start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |newline| newline + 1);
    text[start..].lines().next().unwrap_or_default()
}

fn syntax_advice(message: &str, line: &str) -> &'static str {
    if ["<<<<<<<", "=======", ">>>>>>>"].iter().any(|marker| line.starts_with(marker)) {
        "this is a merge conflict marker: resolve the conflict"
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones (\")"
    } else if line.contains(['\u{A0}', '\u{200B}', '\u{FEFF}']) {
        "this line has a no-break or invisible space: type it again with ordinary spaces"
    } else if message.contains("map, expected a sequence")
        && !line.trim_start().starts_with('[')
        && line.contains('.')
    {
        "a dot in a key makes a table: put the key in quotes, as in \"tools.type\""
    } else if message.contains("map, expected a sequence") {
        "this is a list of tables: double the brackets, as in [[fetch.allow]]"
    } else if message.contains("expected a sequence") {
        "put the value in square brackets, as a list"
    } else if message.contains("expected a rule") {
        "give each rule a table: [[fetch.allow]], then host = \"docs.test\""
    } else if message.contains("duplicate key") {
        "keep one of the two; a second rule needs its own [[fetch.allow]] line"
    } else if message.contains("expected an address") {
        "write the address too, such as \"127.0.0.1:3128\""
    } else if message.contains("expected a table") {
        "write a table in braces, with its keys inside"
    } else if message.contains("sequence, expected") {
        "this key takes one value; for several hosts, write one [[fetch.allow]] table each"
    } else if message.starts_with("invalid type") || message.starts_with("invalid value") {
        "write the kind of value that is expected; numbers, true and false take no quotes"
    } else {
        "the file is TOML: one `key = value` a line, with text in double quotes"
    }
}
