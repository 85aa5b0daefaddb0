//! What a scan found, and what it could not see. Reports are stored, so fields are only ever added.

use std::fmt;

use serde::{Deserialize, Serialize};

pub(super) const MAX_FINDINGS: usize = 100;
const MAX_GAPS: usize = 20;
pub(super) const MAX_MEMBERS: usize = 40;

/// The result of a scan, in one word.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Clean,
    Findings,
    Uninspected,
}

/// All that a scan found in one file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// By content. `None` if the scan didn't get that far.
    #[serde(rename = "type")]
    pub file_type: Option<String>,
    /// The file's name without its secrets, if it has any.
    pub masked_name: Option<String>,
    pub findings: Vec<Finding>,
    /// Whether there are findings beyond those listed.
    pub more_findings: bool,
    pub gaps: Vec<Gap>,
    /// The first few files inside an archive, and how many there are at all depths.
    pub members: Vec<String>,
    pub member_count: u64,
    /// Whether clamd read all of it.
    pub clamd: bool,
}

/// One thing that a scan found. All of its text may come from the file, with any secret masked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub category: Category,
    pub rule: String,
    pub place: String,
    pub value: String,
    /// The start of a token's SHA-256, as in the trace.
    pub fingerprint: Option<String>,
}

/// The kind of a finding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    Secret,
    Type,
    Malware,
}

/// A part that was not inspected.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub place: String,
    pub why: String,
}

impl Report {
    /// For a file of which nothing is known.
    pub(crate) fn unseen(why: impl fmt::Display) -> Self {
        let mut report = Self::default();
        report.add_gap(WHOLE.to_owned(), why);
        report
    }

    /// A finding is the surer news, so it goes before a gap.
    pub fn verdict(&self) -> Verdict {
        match (&self.findings[..], &self.gaps[..]) {
            ([], []) => Verdict::Clean,
            ([], _) => Verdict::Uninspected,
            _ => Verdict::Findings,
        }
    }

    pub(super) fn add(&mut self, finding: Finding) {
        match self.findings.len() {
            MAX_FINDINGS.. => self.more_findings = true,
            _ => self.findings.push(finding),
        }
    }

    /// For something that keeps the whole file from counting as inspected.
    pub fn add_whole_gap(&mut self, why: impl fmt::Display) {
        self.add_gap(WHOLE.to_owned(), why);
    }

    pub(crate) fn add_gap(&mut self, place: String, why: impl fmt::Display) {
        let gap = Gap { place, why: super::setup(&why.to_string()) };
        if self.gaps.len() < MAX_GAPS && !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }
}

pub(crate) const WHOLE: &str = "the file";

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::Findings => "findings",
            Self::Uninspected => "uninspected",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
