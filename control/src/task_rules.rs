//! A sandbox's own rules in the trace, which is where a restart takes them from.

use anyhow::{Result, bail};
use outgate_link::SandboxRules;
use outgate_policy::{Policy, TaskRules};
use outgate_trace::{Detail, Event, field, redact};
use serde_json::{Value, json};

use crate::BadInput;

/// Fails unless the policy has the profile, and the sandbox's own rules are valid and under its ceiling.
pub fn check_sandbox_rules(rules: &SandboxRules, policy: &Policy) -> Result<()> {
    policy
        .profile(&rules.profile)
        .and_then(|profile| profile.check_task_rules(&rules.task))
        .map_err(BadInput)?;
    if has_secret(&json!(rules.task.rules)) {
        bail!(BadInput(
            "a sandbox's own rules go into its trace, and one seems to hold a secret; write * in its place"
                .to_owned()
        ));
    }
    Ok(())
}

fn has_secret(value: &Value) -> bool {
    match value {
        Value::String(text) => redact(text) != *text,
        Value::Array(items) => items.iter().any(has_secret),
        Value::Object(members) => members.values().any(has_secret),
        _ => false,
    }
}

/// The fields that record them in the event that opens, resumes or switches a sandbox.
pub(crate) fn detail_of(task: &TaskRules) -> Detail {
    let mut detail = Detail::default();
    if !task.is_empty() {
        detail.set(field::ALLOW, json!(task.rules));
        detail.set(field::ONLY_ALLOWED, task.is_exclusive);
    }
    detail
}

/// Those that such an event records.
pub(crate) fn recorded_in(event: &Event) -> TaskRules {
    let rules = event.get(field::ALLOW).and_then(|rules| serde_json::from_value(rules).ok());
    TaskRules {
        rules: rules.unwrap_or_default(),
        is_exclusive: event.get(field::ONLY_ALLOWED).unwrap_or(false),
    }
}
