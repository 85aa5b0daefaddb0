//! One sandbox's report.

use std::collections::BTreeMap;

use anyhow::Result;
use maud::{Markup, PreEscaped, html};
use outgate_control::{Approval, ApprovalStatus, Catalogue, Database, Item, Record, Refused, State, Summary};
use outgate_policy::{HoldKind, Profile, Size};
use outgate_trace::{EventKind, Outcome, Role, RuleUsage, SandboxId, Status, Verification, redact};
use serde_json::{Value, json};

use crate::timeline::Timeline;
use crate::{MAX_ROWS, badge, facts, listing, page, text, word};

pub struct Report {
    id: SandboxId,
    record: Option<Record>,
    verification: Verification,
    /// As a receipt has it.
    account: Value,
    summary: Summary,
    artifacts: Vec<Item>,
    approvals: Vec<Approval>,
    timeline: Timeline,
    command: Option<String>,
}

impl Report {
    /// `profile` gives the budgets of a sandbox that has no receipt. Of an altered trace, as much is shown as can be read.
    pub fn read(
        state: &State,
        id: &SandboxId,
        (record, verification): (Option<Record>, Verification),
        profile: Option<&Profile>,
    ) -> Result<Self> {
        let is_altered = verification.status == Status::Altered;
        fn or_nothing<T: Default>(read: Result<T>, is_altered: bool) -> Result<T> {
            read.or_else(|error| if is_altered { Ok(T::default()) } else { Err(error) })
        }
        let (mut timeline, mut command) = (Timeline::default(), None);
        for event in state.evidence().events(id, &Role::ALL)? {
            // The line that is no event has been passed by now.
            let Some(event) = or_nothing(event.map(Some).map_err(Into::into), is_altered)? else { continue };
            command =
                command.or_else(|| (event.kind() == EventKind::SandboxStart).then(|| event.target.clone()));
            timeline.add(&event);
        }
        let database = Database::existing(state)?.filter(|_| record.is_some());
        let artifacts = database.as_ref().map(|_| Catalogue::open(state, id)?.items()).transpose();
        Ok(Self {
            id: id.clone(),
            account: or_nothing(outgate_control::account_of(state, id, profile, !is_altered), is_altered)?,
            summary: or_nothing(Summary::read(state, id), is_altered)?,
            artifacts: or_nothing(artifacts, is_altered)?.unwrap_or_default(),
            approvals: database
                .map(|database| database.approvals(Some(id), true))
                .transpose()?
                .unwrap_or_default(),
            record,
            verification,
            timeline,
            command,
        })
    }

    /// All but the events, which `trace show --json` has.
    pub fn json(&self) -> Value {
        let artifact = |item: &Item| json!({ "name": item.name(), "kind": item.artifact.kind, "size": item.artifact.size, "sha256": item.artifact.sha256, "verdict": item.verdict(), "status": item.status() });
        json!({
            "sandbox": self.id,
            "trace": self.verification,
            "channels": self.account["channels"],
            "counts": self.account["counts"],
            "rules": self.account["rules"],
            "break_glass": self.summary.break_glass,
            "hosts": self.timeline.hosts,
            "packages": self.summary.packages,
            "artifacts": self.artifacts.iter().map(artifact).collect::<Vec<_>>(),
            "approvals": self.approvals,
            "refusals": self.summary.refusals,
        })
    }

    pub fn html(&self) -> String {
        let Self { summary, timeline, .. } = self;
        let mut hosts: Vec<_> = timeline.hosts.iter().collect();
        hosts.sort_by_key(|(_, traffic)| std::cmp::Reverse(traffic.bytes_out));
        let hosts = hosts.into_iter().map(|(host, traffic)| {
            html! { td { (finder(host)) } td.number { (traffic.requests) } td.number { (Size(traffic.bytes_out)) } td.number { (Size(traffic.bytes_in)) } }
        });
        let mut refusals: Vec<_> = summary.refusals.iter().collect();
        refusals.sort_by_key(|refused| std::cmp::Reverse(refused.count));
        let body = html! {
            (self.head())
            (self.events())
            div.columns {
                section.card #budgets { h2 { "Bytes out, against the budget" } (self.budgets()) }
                (listing("Hosts", &["Host", "#Requests", "#Out", "#In"], hosts))
            }
            (self.rules())
            (listing("Refusals", &["Reason", "Target", "#Times", "Why, and the remedy"], refusals.into_iter().map(refusal)))
            (listing("Approvals", &["Status", "Kind", "Target", "Step", "By"], self.approvals.iter().map(approval)))
            (listing("Artifacts", &["Verdict", "Name", "#Size", "Step", "Status", "SHA-256"], self.artifacts.iter().map(artifact)))
            (listing("Packages", &[], summary.packages.iter().map(|package| html! { td { (finder(package)) } })))
            script #events type="application/json" { (PreEscaped(timeline.json())) }
        };
        page(&format!("Sandbox {}", self.id), body, include_str!("../assets/report.js"))
    }

    fn head(&self) -> Markup {
        let (Verification { status, events, unsigned, problems, .. }, account) =
            (&self.verification, &self.account);
        let (tone, standing) = match status {
            Status::Sealed => ("pass", "trace verified and sealed".to_owned()),
            Status::Open => ("warn", format!("trace verified, still open, {unsigned} events unsigned")),
            Status::Torn => ("fail", format!("TRACE TORN: never sealed, {unsigned} events unsigned")),
            Status::Altered => ("fail", "TRACE ALTERED".to_owned()),
        };
        let pairs = |key: &str| {
            account[key].as_object().into_iter().flatten().map(|(name, value)| (name, word(value)))
        };
        let known = [
            ("Command", self.command.clone().unwrap_or_default()),
            ("Exit code", account["exit_code"].as_u64().map(|code| code.to_string()).unwrap_or_default()),
            ("Opened", account["opened"].as_str().unwrap_or_default().to_owned()),
            ("Last event", account["sealed"].as_str().unwrap_or_default().to_owned()),
            (
                "Profiles",
                account["profiles"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(word)
                    .collect::<Vec<_>>()
                    .join(", then "),
            ),
            (
                "Labels",
                pairs("labels").map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", "),
            ),
            ("Policy", account["policy"].as_str().unwrap_or_default().to_owned()),
            ("Key", self.record.as_ref().map(|record| record.public_key.clone()).unwrap_or_default()),
        ];
        let counts = [
            ("denials", "denials"),
            ("budgets_exhausted", "over a budget"),
            ("holds", "held for a person"),
            ("origin_errors", "errors from origins"),
            ("upstream_failures", "upstream failures"),
            ("broker_failures", "broker failures"),
        ];
        html! {
            header {
                h1 { "Sandbox " (self.id) }
                span #standing { (badge(tone, &standing)) }
                @if self.record.as_ref().is_some_and(|record| record.stopped) { (badge("fail", "stopped")) }
            }
            @if !problems.is_empty() {
                section.card.edged.fail {
                    h2 { "Nothing on this page can be trusted" }
                    ul { @for found in problems.iter().take(MAX_ROWS) { li { (text(&format!("{}:{}: {}", found.file.display(), found.line, found.problem))) } } }
                }
            }
            @for line in &self.summary.break_glass { p.card.edged.fail { strong { "BREAK-GLASS " } (text(line)) } }
            @for (rule, count) in pairs("tripwires") { p.card.edged.warn { strong { "Tripwire " } (text(&format!("{rule}, hit {count}×"))) } }
            (facts(known.iter().filter(|(_, value)| !value.is_empty()).map(|(label, value)| (*label, value.as_str()))))
            div.tiles {
                div { b { (events) } "events" }
                @for (key, label) in counts { div { b { (account["counts"][key].as_u64().map_or("?".to_owned(), |count| count.to_string())) } (label) } }
            }
        }
    }

    fn events(&self) -> Markup {
        html! {
            section.card #timeline {
                h2 { "Timeline" }
                @if self.timeline.left_out > 0 {
                    p.edged.warn { (self.timeline.left_out) " later events are left out of the timeline. " code { "outgate trace show" } " has them all." }
                }
                noscript { "The timeline needs scripts. The tables below don't." }
                div.filters {
                    input #search type="search" placeholder="Search targets, reasons and details" aria-label="Search";
                    @for name in ["broker", "outcome", "step"] { select id=(name) aria-label=(name) { option value="" { "every " (name) } } }
                    button #clear { "Clear" }
                    span.dim #shown role="status" {}
                }
                canvas #lanes role="img" aria-label="Events over time, for each broker" {}
                p.dim.legend { @for (tone, name) in [("pass", "allow"), ("warn", "hold"), ("fail", "deny"), ("unknown", "error")] { span { i class=(tone) {} (name) } } "Drag to zoom in." }
                div.row.heads { span { "Time" } span { "Outcome" } span { "Event" } span { "Target" } span { "Reason" } span.number { "Out" } span.number { "In" } }
                div #list tabindex="0" aria-label="Events" { div #rows {} }
                pre #detail hidden {}
            }
        }
    }

    fn rules(&self) -> Markup {
        let rules: BTreeMap<String, RuleUsage> =
            serde_json::from_value(self.account["rules"].clone()).unwrap_or_default();
        let rows = rules.iter().map(|(rule, usage)| {
            let statuses = usage.statuses.iter().map(|(status, count)| format!("{status} × {count}"));
            let tokens = [usage.tokens.input, usage.tokens.output, usage.tokens.cached, usage.charged];
            html! {
                td { (text(rule)) } td.number { (usage.requests) } td { (text(&Vec::from_iter(statuses).join(", "))) }
                @for count in tokens { td.number { @if usage.charged > 0 { (count) } } }
            }
        });
        listing(
            "Rules",
            &["Rule", "#Requests", "Statuses", "#Input tokens", "#Output", "#Cached", "#Charged"],
            rows,
        )
    }

    fn budgets(&self) -> Markup {
        html! { table { @for channel in self.account["channels"].as_array().into_iter().flatten() {
            @let (spent, limit) = (channel["bytes_out"].as_u64().unwrap_or(0), channel["limit"].as_u64());
            @let budget = channel["budget"].as_str().filter(|name| !matches!(*name, "shared" | "names"));
            tr {
                td { (text(channel["broker"].as_str().unwrap_or_default())) @if let Some(name) = budget { div.dim { (text(name)) } } }
                td.bar { @if let Some(limit) = limit { meter max=(limit.max(1)) high=(limit - limit / 10) optimum="0" value=(spent) {} } }
                td.number { (Size(spent)) span.dim { " of " (limit.map_or("a limit that is not known".to_owned(), |limit| Size(limit).to_string())) } }
            }
        } } }
    }
}

/// Pressing it searches the timeline.
fn finder(target: &str) -> Markup {
    html! { button.find { (text(&redact(target))) } }
}

fn refusal(refused: &Refused) -> Markup {
    html! {
        td.narrow { (badge(if refused.outcome == Outcome::Deny { "fail" } else { "unknown" }, &refused.reason)) }
        td { (finder(&refused.target)) div.dim { (refused.broker) } }
        td.number { (refused.count) }
        td { (text(&refused.message)) @if !refused.fix.is_empty() { div { span.source.remedy { "remedy" } (text(&refused.fix)) } } }
    }
}

fn approval(approval: &Approval) -> Markup {
    let tone = match approval.status {
        ApprovalStatus::Approved | ApprovalStatus::Expired => "pass",
        ApprovalStatus::Pending | ApprovalStatus::Unanswered => "warn",
        ApprovalStatus::Denied | ApprovalStatus::Revoked => "fail",
    };
    let optional = |value: &Option<String>| text(value.as_deref().unwrap_or_default());
    html! {
        td.narrow { (badge(tone, &if approval.status == ApprovalStatus::Expired { "approved, and over".to_owned() } else { approval.status.name() })) }
        td.narrow { @if approval.kind == HoldKind::BreakGlass { (badge("fail", "BREAK-GLASS")) } @else { (approval.kind.name()) } }
        td { (text(&approval.target)) @if let Some(name) = &approval.credential { div.dim { "with the credential " (text(name)) } } }
        td { (optional(&approval.step)) }
        td { (optional(&approval.operator)) div.dim { (optional(&approval.note)) } }
    }
}

fn artifact(item: &Item) -> Markup {
    let verdict = word(&json!(item.verdict()));
    let tone = match verdict.as_str() {
        "clean" => "pass",
        "findings" => "fail",
        _ => "unknown",
    };
    html! {
        td.narrow { (badge(tone, &verdict)) }
        td { span.dim { (text(&item.artifact.kind)) "/" } (text(&redact(item.name()))) }
        td.number { (Size(item.artifact.size)) }
        td { (text(item.artifact.step.as_deref().unwrap_or_default())) }
        td.narrow { (item.status()) }
        td.narrow title=(item.artifact.sha256) { code { (text(item.artifact.sha256.get(..12).unwrap_or_default())) } }
    }
}
