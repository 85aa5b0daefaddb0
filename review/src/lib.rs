//! The security review: eleven areas, answered for one deployment from what was observed, tested,
//! computed from the policy, or declared.

mod answers;
mod assess;
mod catalogue;
mod observe;
mod prose;
mod summing_up;

use serde::Serialize;

pub use answers::Answers;
pub use assess::{Inputs, review};
pub use observe::Observations;

pub const FORMAT_VERSION: u32 = 1;

/// A security review of one sandbox. Its fields are in the order in which it is read.
#[derive(Serialize)]
pub struct Review {
    pub v: u32,
    pub time: String,
    pub deployment: Option<String>,
    pub sandbox: Option<String>,
    /// The sandboxes in which the cases ran.
    pub tested: Option<String>,
    /// The policy's digest.
    pub policy: String,
    pub profile: String,
    pub key: String,
    pub isolated: Vec<String>,
    pub can_leave: Vec<String>,
    pub evidence_remains: Vec<String>,
    pub areas: Vec<Area>,
    pub verdict: Verdict,
    /// What keeps it from a better verdict.
    pub because: Vec<String>,
    pub threats: Vec<Threat>,
    pub runbook: Vec<Procedure>,
}

/// One numbered part of a review.
#[derive(Serialize)]
pub struct Area {
    pub number: usize,
    pub title: String,
    pub controls: Vec<Control>,
}

/// One question of a review, with its result.
#[derive(Serialize)]
pub struct Control {
    pub id: String,
    pub question: String,
    /// The worst of its evidence.
    pub result: Grade,
    pub evidence: Vec<Evidence>,
    pub remedy: String,
}

/// One fact that a control's result rests on.
#[derive(Serialize)]
pub struct Evidence {
    pub source: Source,
    pub result: Grade,
    pub text: String,
}

/// A control's result, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Pass,
    Warn,
    Unknown,
    Fail,
}

/// How a piece of evidence was obtained.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Observed,
    Tested,
    Policy,
    Declared,
}

/// How well a threat is met, from worst to best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Verdict {
    #[serde(rename = "not fit")]
    NotFit,
    #[serde(rename = "non-sensitive work only")]
    NonSensitive,
    #[serde(rename = "fit for sensitive work")]
    Sensitive,
}

/// One attack, and what stands in its way.
#[derive(Serialize)]
pub struct Threat {
    pub attack: String,
    /// The worst of the controls against it.
    pub result: Grade,
    /// Those of them that don't pass.
    pub weak: Vec<String>,
    /// Even if they all do.
    pub remains: String,
}

/// The commands for one response to an incident.
#[derive(Serialize)]
pub struct Procedure {
    pub to: String,
    pub commands: Vec<String>,
}

impl Review {
    pub fn controls(&self) -> impl Iterator<Item = &Control> {
        self.areas.iter().flat_map(|area| &area.controls)
    }

    /// With their headings.
    pub fn opening(&self) -> [(&'static str, &[String]); 3] {
        [
            ("What is isolated", &self.isolated),
            ("What can still leave", &self.can_leave),
            ("What evidence remains", &self.evidence_remains),
        ]
    }

    /// Which deployment it is of, each with its label.
    pub fn subject(&self) -> Vec<(&'static str, &str)> {
        let optional =
            [("Deployment", &self.deployment), ("Sandbox", &self.sandbox), ("Tested in", &self.tested)];
        let known = optional.into_iter().filter_map(|(label, text)| Some((label, text.as_deref()?)));
        known
            .chain([
                ("Profile", &*self.profile),
                ("Policy", &self.policy),
                ("Made", &self.time),
                ("Signed by", &self.key),
            ])
            .collect()
    }
}

impl Grade {
    pub const ALL: [Self; 4] = [Self::Pass, Self::Warn, Self::Unknown, Self::Fail];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Warn => "warn",
            Self::Unknown => "unknown",
            Self::Fail => "fail",
        }
    }
}

impl Source {
    pub fn label(self) -> &'static str {
        match self {
            Self::Observed => "observed",
            Self::Tested => "tested",
            Self::Policy => "policy",
            Self::Declared => "declared, not checked",
        }
    }
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::NotFit => "not fit",
            Self::NonSensitive => "non-sensitive work only",
            Self::Sensitive => "fit for sensitive work",
        }
    }
}

fn in_words(time: std::time::Duration) -> String {
    match time.as_secs() {
        86_400 => "1 day".to_owned(),
        seconds if seconds.is_multiple_of(86_400) => format!("{} days", seconds / 86_400),
        _ => humantime::format_duration(time).to_string(),
    }
}

/// The first few, and how many more there are.
fn some_of<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
