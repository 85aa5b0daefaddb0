//! Sets up the diagnostics of every role, from `OUTGATE_LOG` and `OUTGATE_LOG_FORMAT`.
//!
//! They go to standard error. Each line is searched for secrets and escaped, since it may quote a sandbox.

use std::fmt;
use std::time::SystemTime;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::{LOG_FORMAT_VARIABLE, LOG_VARIABLE};
use outgate_trace::{Role, escape, redact, timestamp, to_json};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// The start of the target of each of Outgate's own modules.
const OWN_TARGETS: &str = "outgate";
/// The names of the processes that write no trace.
const OTHER_ROLES: [&str; 5] = ["launcher", "worker", "workspace", "fence", "command"];

#[derive(Clone, Copy)]
enum Style {
    /// Like a command's other messages. This is the default, under which only warnings and errors appear.
    Plain,
    /// With the time, the level, the role and the module.
    Text,
    Json,
}

struct LineFormat {
    style: Style,
    role: &'static str,
}

/// `role` names this process in each line.
pub(crate) fn start(role: &'static str) -> Result<()> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let filter = variable(LOG_VARIABLE);
    let style = match variable(LOG_FORMAT_VARIABLE).as_deref().map(str::trim) {
        None if filter.is_none() => Style::Plain,
        None | Some("text") => Style::Text,
        Some("json") => Style::Json,
        Some(other) => bail!(BadInput(format!("{LOG_FORMAT_VARIABLE} is {other:?}; set it to text or json"))),
    };
    let level = level_for(role, filter.as_deref().unwrap_or_default())?;
    // Libraries' own diagnostics are left out at every level, since they show headers and so credentials.
    let is_wanted =
        filter_fn(move |event| event.target().starts_with(OWN_TARGETS) && *event.level() <= level);
    let lines = tracing_subscriber::fmt::layer()
        .event_format(LineFormat { style, role })
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let subscriber = tracing_subscriber::registry().with(lines).with(is_wanted.with_max_level_hint(level));
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// The level for `role` in a list such as `info,fetch-broker=debug`. A role that it doesn't cover logs its warnings.
fn level_for(role: &str, text: &str) -> Result<LevelFilter> {
    let is_role =
        |name: &str| OTHER_ROLES.contains(&name) || Role::ALL.iter().any(|known| known.name() == name);
    let mut for_all = LevelFilter::WARN;
    let mut for_this_role = None;
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (name, level) =
            part.split_once('=').map_or((None, part), |(name, level)| (Some(name.trim()), level.trim()));
        match (name, level.parse::<LevelFilter>().ok().filter(|_| !level.is_empty())) {
            (None, Some(level)) => for_all = level,
            (Some(name), Some(level)) if name == role => for_this_role = Some(level),
            (Some(name), Some(_)) if is_role(name) => {}
            _ => bail!(BadInput(format!(
                "{LOG_VARIABLE} has {part:?}; give a level (off, error, warn, info or debug), \
                 or a role and its level, such as fetch-broker=debug"
            ))),
        }
    }
    Ok(for_this_role.unwrap_or(for_all))
}

/// A field's value, in quotes if it could be taken for more than one field.
fn quoted(value: &str) -> String {
    if value.is_empty() || value.contains([' ', '"']) {
        format!("\"{}\"", value.replace('"', "%22"))
    } else {
        value.to_owned()
    }
}

/// An event's message and its other fields, without secrets.
#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, String)>,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        let value = redact(value).into_owned();
        match field.name() {
            "message" => self.message = value,
            name => self.others.push((name, value)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for LineFormat
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let Fields { message, others } = fields;
        let time = timestamp(SystemTime::now());
        let level = event.metadata().level();
        let module = event.metadata().target();
        let line = match self.style {
            Style::Plain => format!("outgate: {message}"),
            Style::Text => {
                let others: String =
                    others.iter().map(|(name, value)| format!(" {name}={}", quoted(value))).collect();
                format!("{time} {level:5} {} {module}: {message}{others}", self.role)
            }
            Style::Json => {
                let always = [
                    ("time", time),
                    ("level", level.as_str().to_lowercase()),
                    ("role", self.role.to_owned()),
                    ("module", module.to_owned()),
                    ("message", message),
                ];
                let members = others
                    .into_iter()
                    .chain(always)
                    .map(|(name, value)| (name.to_owned(), Value::from(value)));
                to_json(&Map::from_iter(members)).map_err(|_| fmt::Error)?
            }
        };
        writeln!(out, "{}", escape(&line))
    }
}
