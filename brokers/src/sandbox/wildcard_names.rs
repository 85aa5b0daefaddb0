//! Counts the distinct names that wildcard rules have let through, since a look-up carries its name out.

use std::collections::HashSet;

use outgate_policy::{Host, Profile, Reason, Refusal};
use outgate_trace::{Entry, Event, Outcome, field, redact};

/// The distinct names that wildcard rules have let through, each as the trace spells it.
#[derive(Default)]
pub struct WildcardNames(HashSet<String>);

/// A name that there is room for, and that counts once its decision is recorded.
pub struct NewName(String);

impl WildcardNames {
    pub fn replay(&mut self, event: &Event) {
        self.0.extend(
            event.get(field::WILDCARD_NAME).filter(|_| event.outcome == Outcome::Allow).map(str::to_owned),
        );
    }

    /// `None` for a name that has been counted. A new one is noted in `decision`.
    pub fn check(
        &self,
        profile: &Profile,
        host: &Host,
        decision: &mut Entry,
    ) -> Result<Option<NewName>, Refusal> {
        let name = redact(host.name().unwrap_or_default());
        if self.0.contains(&*name) {
            return Ok(None);
        }
        if self.0.len() >= profile.max_names() {
            let message =
                format!("the sandbox has already used {} names under wildcards", profile.max_names());
            let fix = "give this host a rule of its own, or raise dns.max_names";
            return Err(Refusal::new(Reason::TooManyNames, message, fix).by(profile.key("dns.max_names")));
        }
        decision.set(field::WILDCARD_NAME, &*name);
        Ok(Some(NewName(name.into_owned())))
    }

    pub fn count(&mut self, name: Option<NewName>) {
        self.0.extend(name.map(|name| name.0));
    }
}
