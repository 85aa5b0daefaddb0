//! Finds the secret in a labelled setting: a variable, a member of JSON or YAML, a form's field or a command's option.

use std::ops::Range;

use super::labels::{Label, classify, is_in_label};
use super::values::{self, JUDGED_BYTES, SHORTEST_KEY, is_stand_in, is_strong};
use super::{ASSIGNMENT, OPENING_QUOTE, SPACES, finding};
use crate::Finding;
use crate::builtin::Pattern;
use crate::key_lines::is_base64;
use crate::randomness::{is_filler, is_words, looks_random};
use crate::tokens::{AWS_SECRET, AWS_SECRET_BYTES};

const LONGEST_LABEL: usize = 64;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// What comes before the password in a connection string of ADO.NET, ODBC, libpq or JDBC.
static CONNECTION_STRING: Pattern = Pattern::new(
    r#"(?i)(?:\b(?:server|data source|host|dsn|driver|endpoint)=[^\n&"]*[; ]|jdbc:[^\s"]*[?&;])$"#,
);
/// What starts the next field of a form or a connection string, or ends an XML element.
static NEXT_FIELD: Pattern = Pattern::new(r"[&;][A-Za-z][\w.-]{0,40}(?: \w{1,16}){0,3}=|</");
/// Between a key and a short string in a pickle. The string's length follows.
static PICKLED_STRING: Pattern = Pattern::new(r"\x94\x8c[\x00-\xff]|q[\x00-\xff]X[\x00-\xff]\x00{3}");
/// The address of a contract or a wallet, which is public.
static CHAIN_ADDRESS: Pattern = Pattern::new(r"^0x[0-9A-Fa-f]{40}$");

/// How a value is written.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    /// `NAME=value`, as in a `.env` file.
    Variable,
    ConnectionString,
    /// `name=value` among other fields.
    Form,
    /// `--name value`
    Option,
    Other,
}

/// A label and the place of its value.
struct Setting<'a> {
    bytes: &'a [u8],
    name: Range<usize>,
    label: Label,
    syntax: Syntax,
    /// Whether more than a space stands between the label and the value.
    is_assigned: bool,
    /// The quotation mark before the value, with any backslashes.
    quote: Option<&'a [u8]>,
    start: usize,
}

pub(super) fn in_setting(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    match bytes.get(anchor.end)? {
        0x94 | b'q' => in_pickle(bytes, anchor.end),
        next if b"\\\"'] \t:=>\r\n".contains(next) => Setting::read(bytes, anchor.end)?.into_finding(),
        _ => None,
    }
}

fn in_pickle(bytes: &[u8], name_end: usize) -> Option<Finding> {
    let start = PICKLED_STRING.end_from(bytes, name_end)?;
    let length = bytes[name_end + if bytes[name_end] == b'q' { 3 } else { 2 }];
    let text = bytes.get(start..start + usize::from(length))?;
    let (kind, is_secret) = match classify(&bytes[name_before(bytes, name_end)])? {
        Label::Password => ("password", is_strong(text)),
        _ => ("labelled-secret", is_key(text)),
    };
    (is_secret && !is_stand_in(text)).then(|| finding(kind, false, bytes, start..start + text.len()))
}

fn name_before(bytes: &[u8], end: usize) -> Range<usize> {
    let length = bytes[..end].iter().rev().take(LONGEST_LABEL).take_while(|byte| is_in_label(**byte)).count();
    // The letter of an escape such as `\n` is no part of it.
    end - length + usize::from(bytes[..end - length].ends_with(b"\\"))..end
}

fn is_key(text: &[u8]) -> bool {
    text.len() >= SHORTEST_KEY && looks_random(text) && CHAIN_ADDRESS.end_from(text, 0).is_none()
}

impl<'a> Setting<'a> {
    fn read(bytes: &'a [u8], name_end: usize) -> Option<Self> {
        let name = name_before(bytes, name_end);
        let text = &bytes[name.clone()];
        let assigned = ASSIGNMENT.end_from(bytes, name_end);
        let is_option = text.starts_with(b"--");
        let may_follow_a_space = is_option || text.contains(&b'_');
        let after = assigned.or_else(|| SPACES.end_from(bytes, name_end).filter(|_| may_follow_a_space))?;
        let label = classify(text)?;

        let before = &bytes[..name.start];
        let line = name.start.saturating_sub(JUDGED_BYTES)..name.start;
        let starts_a_line = before.last().is_none_or(|last| b"\0\n\t \"'+=".contains(last))
            || before.ends_with(b"\\n")
            || before.ends_with(BYTE_ORDER_MARK);
        let syntax = match before.last() {
            _ if is_option => Syntax::Option,
            _ if bytes[name_end..after] != *b"=" => Syntax::Other,
            Some(b';' | b' ' | b'&' | b'?') if CONNECTION_STRING.find_in(bytes, line.clone()).is_some() => {
                Syntax::ConnectionString
            }
            Some(b'&' | b'?') => Syntax::Form,
            _ if starts_a_line && !text.iter().any(u8::is_ascii_lowercase) => Syntax::Variable,
            _ => Syntax::Other,
        };
        let quote = OPENING_QUOTE.end_from(bytes, after).map(|end| &bytes[after..end]);
        let start = after + quote.map_or(0, <[u8]>::len);
        Some(Self { bytes, name, label, syntax, is_assigned: assigned.is_some(), quote, start })
    }

    /// Where the value ends, as far as `limit` bytes show. What may be a part of it is taken for one.
    fn end(&self, limit: usize) -> usize {
        let bytes = &self.bytes[..self.bytes.len().min(self.start.saturating_add(limit))];
        if let Some(end) = self.quote.and_then(|quote| values::closing_quote(bytes, self.start, quote)) {
            return end;
        }
        let ends_it = |place: &usize| {
            let starts_a_field =
                b"&;<".contains(&bytes[*place]) && NEXT_FIELD.end_from(bytes, *place).is_some();
            !values::is_in_word(bytes[*place]) || (starts_a_field && self.syntax != Syntax::Variable)
        };
        let end = (self.start..bytes.len()).find(ends_it).unwrap_or(bytes.len());
        if self.syntax == Syntax::Variable {
            return end;
        }
        end - bytes[self.start..end].iter().rev().take_while(|byte| b",;&)]}>".contains(byte)).count()
    }

    /// Whether the value is a call, a type or the like. `first` is its start, up to any punctuation.
    fn is_code(&self, first: &[u8]) -> bool {
        let after = &self.bytes[self.start + first.len()..];
        let is_in_element = self.bytes[self.start - 1] == b'>';
        let is_call = after.first().is_some_and(|next| b"([<".contains(next) && !is_in_element);
        let is_type = self.bytes[self.name.end] == b':'
            && [&b" = "[..], b",\n", b",\r"].iter().any(|end| after.starts_with(end));
        match self.syntax {
            _ if self.quote.is_some() => false,
            Syntax::Variable | Syntax::ConnectionString => {
                is_call && (first.contains(&b'.') || is_words(first))
            }
            Syntax::Form | Syntax::Option | Syntax::Other => is_call || is_type,
        }
    }

    fn into_finding(self) -> Option<Finding> {
        let Self { bytes, label, syntax, start, .. } = self;
        let whole = &bytes[start..self.end(JUDGED_BYTES)];
        let first_part = |is_part| &whole[..values::end_of_run(whole, 0, is_part)];
        let first = first_part(if label == Label::Password { values::is_in_name } else { values::is_in_key });
        let is_configuration = matches!(syntax, Syntax::Variable | Syntax::ConnectionString);
        let text = match syntax {
            _ if is_configuration && label == Label::Password => whole,
            _ if is_configuration || self.quote.is_some() => first_part(values::is_in_word),
            Syntax::Option if label == Label::Password => whole,
            _ => first,
        };
        if self.is_code(first) {
            return None;
        }
        let is_key = is_key(text);
        let is_sentence = self.quote.is_some() && whole.get(text.len()) == Some(&b' ');
        let is_literal = self.is_assigned && (self.quote.is_some() || syntax == Syntax::Option);
        let (kind, is_secret) = match label {
            Label::AwsSecret if first.len() == AWS_SECRET_BYTES && first.iter().all(is_base64) => {
                let range = start..start + first.len();
                return (!is_filler(first)).then(|| finding(AWS_SECRET, true, bytes, range));
            }
            Label::Password if is_configuration || syntax == Syntax::Form => ("password", true),
            Label::Password if is_sentence => ("password", is_strong(text)),
            Label::Password if is_literal => ("password", !values::is_plain_word(text)),
            Label::Password if self.is_assigned || syntax == Syntax::Option => {
                ("password", is_strong(text) || syntax == Syntax::Option && is_words(text))
            }
            Label::Password => ("password", is_key),
            Label::Key | Label::AwsSecret => ("labelled-secret", is_key),
            Label::OtherKey => ("labelled-secret", is_key && syntax == Syntax::Variable),
            Label::Auth => ("registry-login", is_key),
        };
        if !is_secret || is_stand_in(text) {
            return None;
        }
        let name = &bytes[self.name.clone()];
        let is_storage_key = is_key && name.ends_with(b"AccountKey");
        // A form's field is often a login, and a line of a `.env` file or a part of a connection string never is.
        let is_sure = match (syntax, label) {
            _ if is_storage_key || (is_key && name.ends_with(b"SharedAccessKey")) => true,
            (_, Label::OtherKey) => false,
            (_, Label::Auth) => self.is_in_docker_configuration(),
            (Syntax::Variable, _) => {
                is_key && (self.quote.is_some() || NEXT_FIELD.find_in(text, 0..text.len()).is_none())
            }
            (Syntax::ConnectionString, _) => is_strong(text) && !values::has_stand_in_word(text),
            _ => false,
        };
        let kind = if is_storage_key { "azure-storage-key" } else { kind };
        Some(finding(kind, is_sure, bytes, start..self.end(usize::MAX)))
    }

    fn is_in_docker_configuration(&self) -> bool {
        let before = &self.bytes[self.name.start.saturating_sub(JUDGED_BYTES)..self.name.start];
        memchr::memmem::find(before, b"\"auths").is_some()
    }
}
