//! The report on a batch of sandboxes: its outages, tripwires, commonest refusals and spend.

use anyhow::Result;
use maud::{Markup, html};
use outgate_control::{Batch, Grouping, Overall, Record, SandboxStatus, SummaryRow};
use outgate_policy::Size;
use serde_json::{Value, json};

use crate::{badge, listing, page, text};

/// The figures of the sandboxes that share some labels.
pub struct BatchReport {
    labels: String,
    batch: Batch,
    total: Overall,
    hosts: Vec<SummaryRow>,
    reasons: Vec<SummaryRow>,
    packages: Vec<SummaryRow>,
    tripwires: Vec<SummaryRow>,
}

impl BatchReport {
    pub fn new(labels: &[(String, String)], batch: Batch) -> Result<Self> {
        let mut total = Overall::default();
        for one in batch.sandboxes.iter().filter_map(|(_, overall)| overall.as_ref()) {
            total.outcomes.add(one.outcomes, 1);
            total.tripwires += one.tripwires;
            total.tokens = total.tokens.saturating_add(one.tokens);
            total.bytes_out = total.bytes_out.saturating_add(one.bytes_out);
        }
        Ok(Self {
            labels: Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(", "),
            total,
            hosts: batch.summary(Grouping::Host)?,
            reasons: batch.summary(Grouping::Reason)?,
            packages: batch.summary(Grouping::Package)?,
            tripwires: batch.summary(Grouping::Tripwire)?,
            batch,
        })
    }

    /// The sandboxes in which a figure is above zero, the highest first.
    fn with(&self, figure: fn(&Overall) -> u64) -> Vec<(&Record, &Overall)> {
        let known =
            self.batch.sandboxes.iter().filter_map(|(record, overall)| Some((record, overall.as_ref()?)));
        let mut found = Vec::from_iter(known.filter(|(_, overall)| figure(overall) > 0));
        found.sort_by_key(|(_, overall)| std::cmp::Reverse(figure(overall)));
        found
    }

    pub fn json(&self) -> Value {
        let ids = |figure| Vec::from_iter(self.with(figure).into_iter().map(|(record, _)| &record.id));
        json!({
            "sandboxes": self.batch.sandboxes.len(),
            "unreadable": Vec::from_iter(self.batch.unreadable()),
            "total": self.total,
            "with_outages": ids(|overall| overall.outcomes.failed),
            "with_tripwires": ids(|overall| overall.tripwires),
            "hosts": self.hosts,
            "reasons": self.reasons,
            "packages": self.packages,
            "tripwires": self.tripwires,
        })
    }

    pub fn html(&self) -> String {
        let Overall { outcomes, tokens, bytes_out, .. } = self.total;
        let all = &self.batch.sandboxes;
        let number_with =
            |wanted: fn(&Record) -> bool| all.iter().filter(|(record, _)| wanted(record)).count();
        let warnings = [
            (
                "warn",
                number_with(|record| matches!(record.status, SandboxStatus::Open | SandboxStatus::Paused)),
                "not closed yet",
            ),
            ("fail", number_with(|record| record.status == SandboxStatus::Abandoned), "never sealed"),
            ("fail", number_with(|record| record.stopped), "stopped"),
            ("fail", number_with(|record| record.break_glass), "with BREAK-GLASS"),
            ("fail", self.batch.unreadable().count(), "unreadable, and left out"),
        ];
        let refused = |row: &SummaryRow| row.outcomes.refused;
        let failed = |row: &SummaryRow| row.outcomes.failed;
        let body = html! {
            header {
                h1 { "Batch " (text(&self.labels)) }
                @for (tone, number, what) in warnings { @if number > 0 { (badge(tone, &format!("{number} {what}"))) } }
            }
            p.dim { "These figures come from an index. " code { "outgate trace verify ID" } " checks one sandbox's evidence, and " code { "outgate report ID" } " shows it." }
            div.tiles {
                div { b { (all.len()) } "sandboxes" }
                div { b { (self.with(|overall| overall.outcomes.failed).len()) } "met an outage" }
                div { b { (self.with(|overall| overall.tripwires).len()) } "hit a tripwire" }
                div { b { (outcomes.refused) } "refused, " (outcomes.allowed) " allowed" }
                div { b { (tokens) } "tokens" }
                div { b { (Size(bytes_out)) } "charged to budgets" }
            }
            div.columns {
                (keys("Outages", "Reason", &self.reasons, failed))
                (self.sandboxes("Sandboxes with outages", "#Failures", |overall| overall.outcomes.failed))
            }
            div.columns {
                (keys("Tripwires", "Tripwire", &self.tripwires, refused))
                (self.sandboxes("Sandboxes with tripwires", "#Hits", |overall| overall.tripwires))
            }
            div.columns {
                (keys("Refused hosts", "Host", &self.hosts, refused))
                (keys("Reasons for refusals", "Reason", &self.reasons, refused))
            }
            div.columns {
                (keys("Refused packages", "Package", &self.packages, refused))
                (self.sandboxes("Sandboxes with refusals", "#Refusals", |overall| overall.outcomes.refused))
            }
            div.columns {
                (keys("Allowed hosts", "Host", &self.hosts, |row| row.outcomes.allowed))
                (self.sandboxes("Spend", "#Tokens", |overall| overall.tokens))
            }
        };
        page(&format!("Batch {}", outgate_trace::escape(&self.labels)), body, "")
    }

    fn sandboxes(&self, title: &str, heading: &str, figure: fn(&Overall) -> u64) -> Markup {
        let row = |(record, overall): (&Record, &Overall)| {
            let labels =
                Vec::from_iter(record.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(", ");
            html! { td { code { (text(&record.id)) } div.dim { (text(&labels)) } } td.number { (figure(overall)) } }
        };
        listing(title, &["Sandbox", heading], self.with(figure).into_iter().map(row))
    }
}

fn keys(title: &str, heading: &str, rows: &[SummaryRow], figure: fn(&SummaryRow) -> u64) -> Markup {
    let mut rows = Vec::from_iter(rows.iter().filter(|row| figure(row) > 0));
    rows.sort_by_key(|row| std::cmp::Reverse(figure(row)));
    let cells = |row: &SummaryRow| html! { td { (text(&row.key)) } td.number { (figure(row)) } };
    listing(title, &[heading, "#Times"], rows.into_iter().map(cells))
}
