//! `policy import`: another tool's allowlist as a policy.
//!
//! What can't be said exactly is left out or narrowed, and always named.

mod harbor;
mod inspect;
mod sandbox_runtime;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_launcher::settings::Settings;
use outgate_launcher::suggest::Draft;
use outgate_policy::{DEFAULT_PROFILE, Host, HostPattern, Policy, decode_text};
use serde::Serialize;
use serde_json::{Value, json};

use crate::CommandResult;
use crate::cli::{Import, Source};
use crate::output::{self, count};

#[derive(Default)]
struct Imported {
    /// By profile.
    rules: BTreeMap<String, Vec<Draft>>,
    deny: BTreeSet<String>,
    notes: Vec<Note>,
}

#[derive(PartialEq, Serialize)]
struct Note {
    effect: Effect,
    entry: String,
    why: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Effect {
    LeftOut,
    Narrowed,
    /// The source refuses something that the policy doesn't.
    Wider,
}

pub(super) fn run(settings: &Settings, options: &Import) -> Result<CommandResult> {
    let shown = options.file.display();
    let bad = |why: &dyn std::fmt::Display| {
        BadInput(format!("{shown}: {}", outgate_trace::escape(why.to_string().trim())))
    };
    let text = decode_text(&std::fs::read(&options.file).map_err(|error| bad(&error))?);
    let Some(source) = options.from.or_else(|| guess(&options.file)) else {
        bail!(bad(&"its name doesn't say whose it is; add --from harbor, inspect or sandbox-runtime"));
    };
    let mut imported = Imported::default();
    let read = match source {
        Source::Harbor => harbor::read,
        Source::Inspect => inspect::read,
        Source::SandboxRuntime => sandbox_runtime::read,
    };
    read(&text, &mut imported).map_err(|why| bad(&why))?;

    let lines = imported.lines(&options.file.file_name().unwrap_or_default().to_string_lossy());
    if settings.json {
        let escaped: Vec<_> = lines.iter().map(|line| outgate_trace::escape(line) + "\n").collect();
        output::json(&json!({ "policy": escaped.concat(), "notes": imported.notes }))?;
    } else {
        lines.iter().try_for_each(output::line)?;
        imported.notes.iter().for_each(output::note);
        let rules = count(imported.rules.values().map(Vec::len).sum::<usize>(), "rule");
        output::note(format_args!(
            "{rules} from {shown}; a package registry among them belongs under [packages.registries]"
        ));
    }
    Ok(if imported.notes.iter().any(|note| note.effect == Effect::Wider) {
        CommandResult::No
    } else {
        CommandResult::Yes
    })
}

fn guess(file: &std::path::Path) -> Option<Source> {
    match file.extension()?.to_str()?.to_ascii_lowercase().as_str() {
        "toml" => Some(Source::Harbor),
        "yaml" | "yml" => Some(Source::Inspect),
        "json" => Some(Source::SandboxRuntime),
        _ => None,
    }
}

impl Imported {
    fn note(&mut self, effect: Effect, entry: impl Into<String>, why: impl Into<String>) {
        let note = Note { effect, entry: entry.into(), why: why.into() };
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Leaves out a rule that no policy may have, such as one for a metadata address.
    fn allow(&mut self, profile: &str, entry: &str, rule: Draft) {
        match Policy::parse(&format!("version = 1\n{}", rule.lines(DEFAULT_PROFILE).join("\n"))) {
            Err(error) => self.note(Effect::LeftOut, entry, error.message),
            Ok(_) => {
                let rules = self.rules.entry(profile.to_owned()).or_default();
                rules.extend(Some(rule).filter(|rule| !rules.contains(rule)));
            }
        }
    }

    /// `None`, with a note, unless `text` is one host or `*.` and a name. Another tool would not read
    /// a number such as `127.1` as an address.
    fn pattern(&mut self, entry: &str, text: &str) -> Option<HostPattern> {
        let is_as_written = |pattern: &HostPattern| match pattern {
            HostPattern::Exact(host) => {
                host.address().is_none() || text.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
            }
            HostPattern::Below(_) | HostPattern::Any => true,
        };
        let pattern = text.parse().ok().filter(is_as_written);
        if pattern.is_none() {
            let why = match text {
                "*" => {
                    "every host is not imported; name those that are needed, or add a rule with host = \"*\""
                }
                _ if text.contains('*') => "a wildcard can only be a whole first label",
                _ => "it is not a host name",
            };
            self.note(Effect::LeftOut, entry, why);
        }
        pattern
    }

    /// A range is a host only if it has one address.
    fn address(&mut self, entry: &str) -> Option<HostPattern> {
        let single =
            entry.parse::<ipnet::IpNet>().ok().filter(|range| range.prefix_len() == range.max_prefix_len());
        if single.is_none() {
            self.note(
                Effect::LeftOut,
                entry,
                "rules name hosts and not ranges; name each host, with the range in its `addresses`",
            );
        }
        single.map(|range| HostPattern::Exact(Host::from(range.addr())))
    }

    fn lines(&self, file: &str) -> Vec<String> {
        let mut lines = vec![format!("# Imported from {file}.")];
        lines.extend(self.notes.iter().map(|note| format!("# {note}")));
        lines.push("version = 1".to_owned());
        if !self.deny.is_empty() {
            let hosts = toml::Value::from(Vec::from_iter(self.deny.iter().cloned()));
            lines.extend([String::new(), "[fetch]".to_owned(), format!("deny = {hosts}")]);
        }
        let (top, named): (Vec<_>, Vec<_>) =
            self.rules.iter().partition(|(profile, _)| *profile == DEFAULT_PROFILE);
        for (profile, rules) in top.into_iter().chain(named) {
            if rules.is_empty() && profile != DEFAULT_PROFILE {
                lines.extend([
                    String::new(),
                    format!("[{}]", outgate_launcher::suggest::table_name(profile, "fetch")),
                ]);
            }
            lines
                .extend(rules.iter().flat_map(|rule| [String::new()].into_iter().chain(rule.lines(profile))));
        }
        lines
    }
}

impl std::fmt::Display for Note {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let effect = match self.effect {
            Effect::LeftOut => "left out",
            Effect::Narrowed => "narrowed",
            Effect::Wider => "WIDER than the source",
        };
        write!(f, "{effect}: {}: {}", self.entry, self.why)
    }
}

/// A missing list is empty.
fn strings(table: &Value, key: &str) -> Result<Vec<String>, String> {
    let list = serde_json::from_value::<Option<Vec<String>>>(table[key].clone());
    let list =
        list.map_err(|_| format!("`{key}` is not a list of text; write one such as [\"docs.test\"]"))?;
    Ok(list.into_iter().flatten().map(|entry| entry.trim().to_owned()).collect())
}

/// The other tool ignores a misspelt key as well, but its author meant something by it.
fn note_misspelt(table: &Value, known: &[&str], imported: &mut Imported) {
    let fold = |key: &str| key.to_lowercase().replace(['_', '-'], "");
    for key in table
        .as_object()
        .into_iter()
        .flat_map(|table| table.keys())
        .filter(|key| !known.contains(&key.as_str()))
    {
        let likeness =
            |known: &&&str| (strsim::normalized_damerau_levenshtein(&fold(known), &fold(key)) * 100.0) as u8;
        if let Some(meant) = known.iter().max_by_key(likeness).filter(|known| likeness(known) > 65) {
            imported.note(
                Effect::LeftOut,
                key,
                format!("the source has no such key; did you mean `{meant}`?"),
            );
        }
    }
}
