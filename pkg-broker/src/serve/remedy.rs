//! The refusal of a package that has no pin, with the command that pins it.

use outgate_policy::{DEFAULT_PROFILE, Ecosystem, Reason, Refusal, Registry, Subject};
use outgate_trace::Entry;

use super::{PackageRequest, PkgBroker};
use crate::ecosystem::adapter;
use crate::naming::{is_name, is_version};

impl PkgBroker {
    /// Records the refusal. `version` may be empty.
    pub(crate) fn not_pinned(
        &self,
        request: &PackageRequest<'_>,
        entry: Entry,
        name: &str,
        version: &str,
    ) -> Refusal {
        let refusal = self.unpinned_refusal(&entry.target, request.registry, name, version);
        self.sandbox.refuse(request.context, entry, refusal)
    }

    pub(super) fn unpinned_refusal(
        &self,
        package: &str,
        registry: &Registry,
        name: &str,
        version: &str,
    ) -> Refusal {
        let fix = self.how_to_pin(registry.ecosystem, name, version);
        Refusal::new(Reason::PackageNotPinned, format!("{package} is not pinned"), fix).by(&registry.id)
    }

    pub(super) fn how_to_pin(&self, ecosystem: Ecosystem, name: &str, version: &str) -> String {
        let profile = &self.sandbox.profile;
        if profile.packages.records_unpinned {
            return "nothing can be pinned at first use while offline".to_owned();
        }
        let flag = if profile.name == DEFAULT_PROFILE {
            String::new()
        } else {
            format!(" --profile {}", profile.name)
        };
        // The sandbox chose the name, and the operator may paste the command.
        let is_plain = is_name(ecosystem, name)
            && (version.is_empty() || is_version(version))
            && !format!("{name}{version}").contains(['!', '*', '\'', '(', ')']);
        if is_plain && adapter(ecosystem).finds_dependencies() {
            format!("run `outgate pkg add {}{flag}` on the host", Subject { ecosystem, name, version })
        } else {
            format!(
                "on the host, run `outgate run --unpinned record{flag} -- COMMAND` once, then `outgate pkg pin --from last{flag}`"
            )
        }
    }
}
