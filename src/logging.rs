//! Sets up the diagnostics of every role, from `OUTGATE_LOG` and `OUTGATE_LOG_FORMAT`.
//!
//! They go to standard error. Each line is searched for secrets and escaped, since it may quote a sandbox.

use std::fmt;
use std::time::SystemTime;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::{LOG_FORMAT_VARIABLE, LOG_VARIABLE};
use outgate_trace::{escape, redact, timestamp, to_json};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// The start of the target of each of Outgate's own modules.
const OWN_TARGETS: &str = "outgate";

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
    let targets = parse_filter(filter.as_deref().unwrap_or("warn"))?;
    let highest = targets.iter().map(|(_, level)| level).chain(targets.default_level()).max();
    // Libraries' own diagnostics are left out at every level, since they show headers and so credentials.
    let is_wanted = filter_fn(move |event| {
        event.target().starts_with(OWN_TARGETS) && targets.would_enable(event.target(), event.level())
    });
    let lines = tracing_subscriber::fmt::layer()
        .event_format(LineFormat { style, role })
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let subscriber = tracing_subscriber::registry()
        .with(lines)
        .with(is_wanted.with_max_level_hint(highest.unwrap_or(LevelFilter::WARN)));
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// Reads a list such as `info,outgate_net=debug`. A module that it doesn't cover logs its warnings.
fn parse_filter(text: &str) -> Result<Targets> {
    let mut targets = Targets::new().with_default(LevelFilter::WARN);
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (module, level) =
            part.split_once('=').map_or((None, part), |(module, level)| (Some(module.trim()), level));
        targets = match (module, level.trim().parse::<LevelFilter>()) {
            (None, Ok(level)) => targets.with_default(level),
            (Some(module), Ok(level)) if module.starts_with(OWN_TARGETS) => {
                targets.with_target(module.replace('-', "_"), level)
            }
            _ => bail!(BadInput(format!(
                "{LOG_VARIABLE} has {part:?}; give a level (off, error, warn, info, debug or trace), \
                 or a module and its level, such as outgate_net=debug"
            ))),
        };
    }
    Ok(targets)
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
                let others: String = others.iter().map(|(name, value)| format!(" {name}={value}")).collect();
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
