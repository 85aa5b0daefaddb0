//! `approvals` and `break-glass`.

use anyhow::Result;
use outgate_control::{Approval, ApprovalDecision, ApprovalStatus, Database};
use outgate_launcher::settings::{Settings, actor};
use outgate_policy::HoldKind;
use serde_json::Value;

use crate::cli::{ApprovalsCommand, BreakGlass, Note};
use crate::{CommandResult, output};

pub(crate) fn run(settings: &Settings, command: &ApprovalsCommand) -> Result<CommandResult> {
    let state = settings.read_state()?;
    let rule = |id, approval_decision, note: &Note| {
        outgate_control::rule_on(&state, id, approval_decision, &actor(note.note.clone()))
    };
    let approval = match command {
        ApprovalsCommand::List { sandbox, all } => {
            sandbox.as_ref().map(|id| settings.find_sandbox(id)).transpose()?;
            let listed =
                Database::existing(&state)?.map(|database| database.approvals(sandbox.as_ref(), *all));
            return list(settings, &listed.transpose()?.unwrap_or_default());
        }
        ApprovalsCommand::Watch { sandbox } => {
            return outgate_launcher::asking::watch(settings, sandbox.as_ref()).map(|()| CommandResult::Yes);
        }
        ApprovalsCommand::Show { id } => outgate_control::find_approval(&state, id)?,
        ApprovalsCommand::Approve { id, ttl, uses, note } => {
            rule(id, ApprovalDecision::Approve { ttl: *ttl, uses: *uses }, note)?
        }
        ApprovalsCommand::Deny { id, note } => rule(id, ApprovalDecision::Deny, note)?,
        ApprovalsCommand::Revoke { id, note } => rule(id, ApprovalDecision::Revoke, note)?,
    };
    show(settings, &approval)
}

pub(crate) fn break_glass(
    settings: &Settings,
    BreakGlass { id, reason, ttl, host }: &BreakGlass,
) -> Result<CommandResult> {
    let scope = host.clone().unwrap_or_default();
    let by = actor(Some(reason.clone()));
    let glass = outgate_control::break_glass(&settings.read_state()?, id, &scope, *ttl, &by)?;
    let revoke = settings.command(&format!("approvals revoke {}", glass.id));
    output::note(format_args!(
        "BREAK-GLASS: {id} can reach {scope} until {}; end it sooner with `{revoke}`",
        glass.expires
    ));
    show(settings, &glass)
}

fn kind(approval: &Approval) -> String {
    let name = approval.kind.name();
    if approval.kind == HoldKind::BreakGlass { name.to_uppercase() } else { name.to_owned() }
}

fn list(settings: &Settings, approvals: &[Approval]) -> Result<CommandResult> {
    if settings.json {
        return approvals.iter().try_for_each(output::json).map(|()| CommandResult::Yes);
    }
    let row = |approval: &Approval| {
        let Approval { id, sandbox, status, step, credential, target, .. } = approval;
        let optional = |text: &Option<String>| text.clone().unwrap_or("-".to_owned());
        [
            id.clone(),
            sandbox.to_string(),
            optional(step),
            status.name(),
            kind(approval),
            optional(credential),
            match approval.facts.get("query").and_then(Value::as_str) {
                Some(query) => format!("{target} (query: {query})"),
                None => target.clone(),
            },
        ]
    };
    output::table(
        ["ID", "SANDBOX", "STEP", "STATUS", "KIND", "CREDENTIAL", "TARGET"],
        approvals.iter().map(row),
    )?;
    if approvals.iter().any(|approval| approval.status == ApprovalStatus::Pending) {
        output::note("`outgate approvals show ID` has all that the broker saw; then approve or deny it");
    }
    Ok(CommandResult::Yes)
}

fn show(settings: &Settings, approval: &Approval) -> Result<CommandResult> {
    if settings.json {
        return output::json(approval).map(|()| CommandResult::Yes);
    }
    let Approval { id, sandbox, status, target, credential, rule, step, facts, requests, .. } = approval;
    let Approval { asked, expires, uses, operator, note, .. } = approval;
    let fact = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => "not known".to_owned(),
        Value::Array(none) if none.is_empty() => "none".to_owned(),
        other => other.to_string(),
    };
    let seen = [
        ("sandbox", Some(sandbox.to_string())),
        ("step", step.clone()),
        ("target", Some(target.clone())),
        ("credential", credential.clone()),
        ("rule", rule.clone()),
    ];
    let answer = [
        ("asked", (*requests > 0).then(|| format!("{asked}, by {}", output::count(*requests, "request")))),
        ("until", Some(expires.clone())),
        ("uses", uses.map(|uses| uses.to_string())),
        ("operator", operator.clone()),
        ("note", note.clone()),
    ];
    output::line(format_args!("{id}: {}, {}", kind(approval), status.name()))?;
    let facts = facts.iter().map(|(key, value)| (key.as_str(), Some(fact(value))));
    for (key, text) in seen.into_iter().chain(facts).chain(answer) {
        text.map_or(Ok(()), |text| output::line(format_args!("  {key:12} {text}")))?;
    }
    if (approval.kind, *status) == (HoldKind::Request, ApprovalStatus::Pending) {
        output::note("a grant is for this method, URL, query and body, and no other");
    }
    Ok(CommandResult::Yes)
}
