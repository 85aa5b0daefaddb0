//! The review as plain text and as Markdown.

use outgate_trace::escape;

use crate::{Grade, Review};

#[derive(Clone, Copy, PartialEq)]
enum Markup {
    None,
    Markdown,
}

struct Page(Markup, String);

impl Review {
    pub fn text(&self) -> String {
        self.write(Page(Markup::None, String::new()))
    }

    pub fn markdown(&self) -> String {
        self.write(Page(Markup::Markdown, String::new()))
    }

    fn write(&self, mut page: Page) -> String {
        page.heading(1, "Security review");
        for (label, text) in self.subject() {
            page.item(0, "", &format!("{label}: {text}"));
        }
        for (heading, lines) in self.opening() {
            page.heading(2, heading);
            for line in lines.iter() {
                page.item(0, "", line);
            }
        }
        for area in &self.areas {
            page.heading(2, &format!("{}. {}", area.number, area.title));
            for control in &area.controls {
                page.item(0, control.result.name(), &format!("{} ({})", control.question, control.id));
                for found in control.evidence.iter() {
                    page.item(1, "", &format!("{}: {}", found.source.label(), found.text));
                }
                if control.result != Grade::Pass {
                    page.item(1, "", &format!("remedy: {}", control.remedy));
                }
            }
        }
        page.heading(2, &format!("Verdict: {}", self.verdict.name()));
        let counts = Grade::ALL.map(|grade| {
            format!("{} {}", self.controls().filter(|control| control.result == grade).count(), grade.name())
        });
        page.item(0, "", &format!("Controls: {}.", counts.join(", ")));
        for line in self.because.iter() {
            page.item(0, "", line);
        }
        page.heading(2, "Threat model");
        for threat in &self.threats {
            page.item(0, threat.result.name(), &threat.attack);
            if !threat.weak.is_empty() {
                page.item(1, "", &format!("see: {}", threat.weak.join(", ")));
            }
            page.item(1, "", &format!("remains: {}", threat.remains));
        }
        page.heading(2, "Runbook");
        for procedure in &self.runbook {
            page.item(0, "", &format!("{}:", procedure.to));
            page.commands(&procedure.commands);
        }
        page.1 + "\n"
    }
}

impl Page {
    fn heading(&mut self, level: usize, text: &str) {
        let gap = if self.1.is_empty() { "" } else { "\n" };
        self.1 += &match self.0 {
            Markup::Markdown => format!("{gap}{} {text}\n\n", "#".repeat(level)),
            Markup::None => format!("{gap}{}\n", text.to_uppercase()),
        };
    }

    fn item(&mut self, depth: usize, grade: &str, text: &str) {
        let text = escape(text);
        self.1 += &match (self.0, grade, depth) {
            (Markup::Markdown, "", _) => format!("{}- {}\n", "  ".repeat(depth), inert(&text)),
            (Markup::Markdown, ..) => format!("- **{grade}** {}\n", inert(&text)),
            (Markup::None, "", 0) => format!("  {text}\n"),
            (Markup::None, "", _) => format!("             {text}\n"),
            (Markup::None, ..) => format!("  {grade:8} {text}\n"),
        };
    }

    fn commands(&mut self, commands: &[String]) {
        let lines: String = commands.iter().map(|command| format!("      {}\n", escape(command))).collect();
        self.1 += &if self.0 == Markup::Markdown { format!("\n{lines}\n") } else { lines };
    }
}

/// A sandbox chooses its files' names, so nothing here may become a link, an image, a mention or a tag.
fn inert(text: &str) -> String {
    let escaped = |c: char| "\\`*_[]<>&|~$@".contains(c).then_some('\\').into_iter().chain([c]);
    text.chars().flat_map(escaped).collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}
