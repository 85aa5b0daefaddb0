//! The four answers to a question, as the prompt and the console give them.

use anyhow::{Result, bail};
use outgate_control::{
    Actor, Approval, ApprovalDecision, ApprovalStatus, Conflict, State, find_approval, rule_on,
};
use outgate_policy::{Destination, HoldKind, HostPattern, Target, is_rule_for_unknown};
use serde::Deserialize;

use crate::allowing::add_to_policy;
use crate::settings::{SandboxPolicy, Settings};
use crate::suggest::Draft;

/// A person's answer.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// The requests that are waiting, and no later one.
    Once,
    /// The same target, for the rest of the sandbox's life.
    Sandbox,
    /// The host is added to the policy.
    Always,
    No,
}

impl Answer {
    /// Those that a question can have.
    pub fn all_for(question: &Approval) -> Vec<Self> {
        let mut answers = vec![Self::Once];
        answers.extend(
            (!matches!(question.kind, HoldKind::Release | HoldKind::Install)).then_some(Self::Sandbox),
        );
        answers.extend(unknown_host(question).map(|_| Self::Always));
        answers.push(Self::No);
        answers
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Once => "once",
            Self::Sandbox => "sandbox",
            Self::Always => "always",
            Self::No => "no",
        }
    }
}

/// The host, if the question is only there because no rule names it.
fn unknown_host(question: &Approval) -> Option<Destination> {
    let is_unknown =
        question.kind == HoldKind::Host && question.rule.as_deref().is_some_and(is_rule_for_unknown);
    Some(Target::parse(&format!("https://{}/", question.target)).ok().filter(|_| is_unknown)?.destination)
}

/// Returns what was done, as a sentence. If the policy can't be edited, the question stays open.
pub fn give(settings: &Settings, state: &State, id: &str, answer: Answer, by: &Actor) -> Result<String> {
    let question = find_approval(state, id)?;
    if question.status != ApprovalStatus::Pending {
        bail!(Conflict(format!("{id} is {} already", question.status.name())));
    }
    if !Answer::all_for(&question).contains(&answer) {
        bail!(Conflict(format!("{id} can't be answered with `{}`", answer.name())));
    }
    let Approval { target, sandbox, .. } = &question;
    // A client needs several requests for one repository or package.
    let uses = matches!(question.kind, HoldKind::Host).then_some(question.requests.max(1));
    let (decision, done) = match (answer, unknown_host(&question)) {
        (Answer::Always, Some(destination)) => {
            // The rule admits later requests. A lasting grant would outlive its removal, and revoking it would close nothing.
            let done = allow_always(settings, state, &question, destination, by)?;
            (ApprovalDecision::Approve { ttl: None, uses }, done)
        }
        (Answer::Sandbox | Answer::Always, _) => {
            (ApprovalDecision::ApproveForSandbox, format!("allowed {target} for {sandbox}"))
        }
        (Answer::Once, _) => {
            (ApprovalDecision::Approve { ttl: None, uses }, format!("allowed {target} once"))
        }
        (Answer::No, _) => (ApprovalDecision::Deny, format!("refused {target}")),
    };
    rule_on(state, id, decision, by).map(|_| done)
}

/// Edits the policy that the sandbox runs under, which need not be this folder's.
fn allow_always(
    settings: &Settings,
    state: &State,
    question: &Approval,
    destination: Destination,
    by: &Actor,
) -> Result<String> {
    let SandboxPolicy { settings, profile, .. } = settings.of_sandbox(state, &question.sandbox)?;
    let file = settings.read_policy_quietly()?;
    let rule = Draft::new(&HostPattern::Exact(destination.host));
    let tables = format!("\n{}\n", rule.lines(&profile).join("\n"));
    add_to_policy(&settings, state, &file, &tables, by)?;
    Ok(format!("added {} to {}", rule.host, file.path.display()))
}
