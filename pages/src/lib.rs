//! Self-contained HTML pages. They load nothing, and their own script is the only one that can run.

mod batch;
mod report;
mod review;
mod timeline;

use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use outgate_trace::{escape, sha256_hex};

pub use batch::BatchReport;
pub use report::Report;
pub use review::review_page;

const STYLE: &str = concat!(include_str!("../assets/colours.css"), include_str!("../assets/page.css"));
/// Of each table. The timeline has the rest.
const MAX_ROWS: usize = 1000;

fn page(title: &str, body: Markup, script: &str) -> String {
    let digest = base64::engine::general_purpose::STANDARD
        .encode(hex::decode(sha256_hex(script.as_bytes())).unwrap_or_default());
    let allowed = format!(
        "default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(allowed);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                main { (body) }
                script { (PreEscaped(script)) }
            }
        }
    };
    page.into_string() + "\n"
}

/// maud keeps it from being markup, and this from hiding or reordering its neighbours.
fn text(chosen: &str) -> Markup {
    html! { (escape(chosen)) }
}

/// A string without its quotes, and anything else as JSON.
fn word(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// `tone` is `pass`, `warn`, `unknown` or `fail`.
fn badge(tone: &str, label: &str) -> Markup {
    html! { span class={ "badge " (tone) } { (text(label)) } }
}

fn facts<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { dl.facts { @for (label, value) in pairs { div { dt { (text(label)) } dd { (text(value)) } } } } }
}

/// A heading that begins with `#` is of a column of numbers.
fn listing(title: &str, headings: &[&str], rows: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let count = rows.len();
    html! {
        section.card id=(title.to_lowercase().replace(' ', "-")) {
            h2 { (title) " " span.dim { (count) } }
            @if count > 0 {
                div.scroll { table {
                    tr { @for heading in headings { th.number[heading.starts_with('#')] { (heading.trim_start_matches('#')) } } }
                    @for row in rows.take(MAX_ROWS) { tr { (row) } }
                } }
            }
            @if count == 0 { p.dim { "None." } }
            @if count > MAX_ROWS { p.dim { "The first " (MAX_ROWS) " are listed." } }
        }
    }
}
