//! The cases and their results as text, JSON or JUnit's XML.

use std::collections::BTreeMap;

use anyhow::Result;
use outgate_fixtures::{Case, Row, Verdict};
use outgate_trace::escape;
use serde_json::json;

use crate::cli::CheckFormat;
use crate::{CommandResult, output};

pub(super) fn list(cases: &[Case], format: CheckFormat) -> Result<CommandResult> {
    let row = |Case { id, shows, control, self_only, portable, .. }: &Case, kind| json!({ "id": id, "kind": kind, "shows": shows, "control": control, "self_only": self_only, "portable": portable });
    match format {
        CheckFormat::Json => cases.iter().try_for_each(|case| output::json(&row(case, case.kind())))?,
        _ => output::table(
            ["ID", "KIND", "CONTROL", "SHOWS"],
            cases.iter().map(|case| [&case.id, case.kind(), &case.control, &case.shows].map(str::to_owned)),
        )?,
    }
    Ok(CommandResult::Yes)
}

pub(super) fn print(rows: &[Row], format: CheckFormat) -> Result<()> {
    match format {
        CheckFormat::Text => text(rows),
        CheckFormat::Json => rows.iter().try_for_each(output::json),
        CheckFormat::Junit => junit(rows),
    }
}

fn area(row: &Row) -> &str {
    row.id.split('.').next().unwrap_or_default()
}

/// How many passed, failed and were skipped.
fn tally(rows: &[Row]) -> [usize; 3] {
    [Verdict::Pass, Verdict::Fail, Verdict::Skip]
        .map(|verdict| rows.iter().filter(|row| row.result == verdict).count())
}

fn text(rows: &[Row]) -> Result<()> {
    for row in rows.iter().filter(|row| row.result == Verdict::Fail) {
        output::line(format_args!("FAIL  {}: {}", row.id, row.shows))?;
        output::line(format_args!("      {}", row.why))?;
    }
    let mut skipped = BTreeMap::<_, Vec<_>>::new();
    for row in rows.iter().filter(|row| row.result == Verdict::Skip) {
        skipped.entry(&row.why).or_default().push(row.id.as_str());
    }
    for (why, ids) in skipped {
        let which = if ids.len() > 4 { output::count(ids.len(), "case") } else { ids.join(", ") };
        output::line(format_args!("skip  {which}: {why}"))?;
    }
    let line = |name: &str, rows: &[Row]| {
        let [passed, failed, skipped] = tally(rows).map(|count| count.to_string());
        [name.to_owned(), passed, failed, skipped]
    };
    let areas = rows.chunk_by(|a, b| area(a) == area(b)).map(|group| line(area(&group[0]), group));
    output::table(["", "PASS", "FAIL", "SKIP"], areas.chain([line("in all", rows)]))
}

fn junit(rows: &[Row]) -> Result<()> {
    let quote = |text: &str| {
        html_escape::encode_double_quoted_attribute(&escape(text)).replace(['\u{fffe}', '\u{ffff}'], "?")
    };
    let counts = |rows: &[Row]| {
        let [_, failed, skipped] = tally(rows);
        format!(r#"tests="{}" failures="{failed}" errors="0" skipped="{skipped}""#, rows.len())
    };
    output::line(r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    output::line(format_args!(r#"<testsuites name="outgate check" {}>"#, counts(rows)))?;
    for group in rows.chunk_by(|a, b| area(a) == area(b)) {
        let name = area(&group[0]);
        output::line(format_args!(r#"  <testsuite name="{name}" {}>"#, counts(group)))?;
        for row in group {
            let inside = match row.result {
                Verdict::Pass => String::new(),
                Verdict::Fail => {
                    format!(r#"<failure message="{}">{}</failure>"#, quote(&row.why), quote(&row.shows))
                }
                Verdict::Skip => format!(r#"<skipped message="{}"/>"#, quote(&row.why)),
            };
            output::line(format_args!(
                r#"    <testcase classname="{name}" name="{}">{inside}</testcase>"#,
                row.id
            ))?;
        }
        output::line("  </testsuite>")?;
    }
    output::line("</testsuites>")
}
