//! Tripwires: deny entries that no honest sandbox runs into, and planted values that none sends.

use std::collections::BTreeMap;

use outgate_secrets::CustomRule;
use schemars::JsonSchema;
use serde::Deserialize;

use super::deny::{Denial, is_quiet_entry};
use crate::compile::check_name;
use crate::file::{Spanned, Text};
use crate::{Diagnostic, HostPattern, Packages, Reason, Refusal};

const PREFIX: &str = "tripwires.";
const STOPPING: &str = "tripwires.stop[";
/// Ends the id of a planted value that stops the sandbox.
const STOPPING_VALUE: &str = " (stop)";
/// A shorter value would turn up by chance, and is not found under an encoding.
const SHORTEST_VALUE: usize = 12;
const LONGEST_VALUE: usize = 256;

/// Hosts and paths, written as in `fetch.deny`, that are refused in every profile and named in the receipt.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TripwiresTable {
    /// The sandbox goes on.
    flag: Vec<Spanned<Text<Denial>>>,
    /// The sandbox is stopped, as by `outgate stop`.
    stop: Vec<Spanned<Text<Denial>>>,
    /// Decoy secrets, under any names. A request that has one is refused.
    values: BTreeMap<Spanned<String>, Spanned<ValueEntry>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "ValueSchema")]
struct ValueEntry(ValueTable);

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the two forms to editors")]
enum ValueSchema {
    Plain(String),
    Table(ValueTable),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a string, or a table such as { value = \"…\", stop = true }")]
struct ValueTable {
    /// 12 to 256 bytes.
    value: String,
    /// Whether the sandbox is stopped. Default: it goes on.
    #[serde(default)]
    stop: bool,
    /// Hosts that it may be sent to, such as a model's API.
    #[serde(default)]
    except: Vec<Text<HostPattern>>,
}

/// A decoy secret. The detector has the value itself, in a rule whose name is this `id`.
#[derive(Debug, PartialEq)]
pub struct PlantedValue {
    pub id: String,
    pub except: Vec<HostPattern>,
}

impl TryFrom<toml::Value> for ValueEntry {
    type Error = String;

    fn try_from(entry: toml::Value) -> Result<Self, String> {
        match entry {
            toml::Value::String(value) => Ok(Self(ValueTable { value, stop: false, except: Vec::new() })),
            table => table.try_into().map(Self).map_err(|error| error.message().to_owned()),
        }
    }
}

impl TripwiresTable {
    pub(crate) fn take_values(&mut self) -> Result<Vec<(PlantedValue, CustomRule)>, Diagnostic> {
        let mut values = Vec::new();
        for (name, entry) in std::mem::take(&mut self.values) {
            check_name(&name, "planted value")?;
            let span = entry.span();
            let ValueEntry(table) = entry.into_inner();
            let value = table.value.trim();
            if !(SHORTEST_VALUE..=LONGEST_VALUE).contains(&value.len()) || value.contains('\n') {
                let message =
                    format!("a planted value is one line of {SHORTEST_VALUE} to {LONGEST_VALUE} bytes");
                return Err(Diagnostic::error(
                    span,
                    message,
                    "make one up, or name one line of a longer one",
                ));
            }
            let id =
                format!("{PREFIX}values.{}{}", name.get_ref(), if table.stop { STOPPING_VALUE } else { "" });
            let rule = CustomRule::planted(&id, value);
            let except = table.except.into_iter().map(|host| host.0).collect();
            values.push((PlantedValue { id, except }, rule));
        }
        Ok(values)
    }

    pub(super) fn entries(self, packages: &Packages) -> Result<Vec<(Denial, String)>, Diagnostic> {
        let mut entries = Vec::new();
        for (key, list) in [("stop", self.stop), ("flag", self.flag)] {
            for (position, written) in list.into_iter().enumerate() {
                let (span, Text(denial)) = (written.span(), written.into_inner());
                let mut hosts = packages.registries.iter().flat_map(|registry| registry.hosts());
                if denial.path.is_some() && hosts.any(|host| denial.host.matches(host)) {
                    let message = "a path on a registry's host is never seen, so this could not go off";
                    return Err(Diagnostic::error(span, message, "refuse the package with packages.deny"));
                }
                let id = format!("{PREFIX}{key}[{position}] {denial}");
                entries.push((denial, id));
            }
        }
        Ok(entries)
    }
}

/// Of the entries that match, the lowest decides, so that no ordinary deny hides a tripwire, and no quiet entry a deny.
pub(super) fn rank(entry: &str) -> (bool, bool, bool) {
    (!entry.starts_with(STOPPING), !entry.starts_with(PREFIX), is_quiet_entry(entry))
}

impl Refusal {
    pub fn is_tripwire(&self) -> bool {
        self.rule.as_ref().is_some_and(|rule| is_tripwire(self.reason.code(), rule))
    }
}

/// For a refusal with this reason code and rule.
pub fn is_tripwire(reason: &str, rule: &str) -> bool {
    rule.starts_with(PREFIX)
        && [Reason::HostDenied, Reason::PathDenied, Reason::SecretInRequest]
            .iter()
            .any(|denied| denied.code() == reason)
}

pub fn is_stopping_tripwire(reason: &str, rule: &str) -> bool {
    (rule.starts_with(STOPPING) || rule.ends_with(STOPPING_VALUE)) && is_tripwire(reason, rule)
}
