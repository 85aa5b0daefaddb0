//! Tripwires: deny entries that no honest sandbox runs into.

use schemars::JsonSchema;
use serde::Deserialize;

use super::deny::{Denial, is_quiet_entry};
use crate::file::{Spanned, Text};
use crate::{Diagnostic, Packages, Reason};

const PREFIX: &str = "tripwires.";
const STOPPING: &str = "tripwires.stop[";

/// Hosts and paths, written as in `fetch.deny`, that are refused in every profile and named in the receipt.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TripwiresTable {
    /// The sandbox goes on.
    flag: Vec<Spanned<Text<Denial>>>,
    /// The sandbox is stopped, as by `outgate stop`.
    stop: Vec<Spanned<Text<Denial>>>,
}

impl TripwiresTable {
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

/// For a refusal with this reason code and rule.
pub fn is_tripwire(reason: &str, rule: &str) -> bool {
    rule.starts_with(PREFIX)
        && [Reason::HostDenied, Reason::PathDenied].iter().any(|denied| denied.code() == reason)
}

pub fn is_stopping_tripwire(reason: &str, rule: &str) -> bool {
    rule.starts_with(STOPPING) && is_tripwire(reason, rule)
}
