//! One artifact and what has become of it.

use std::fmt;

use outgate_trace::Artifact;
use outgate_workers::{Report, Verdict};
use serde::Serialize;

use crate::{Actor, ArtifactRef};

/// One artifact, with its scan and the decisions about it.
#[derive(Debug, Clone)]
pub struct Item {
    pub artifact: Artifact,
    /// The original's digest, for a redacted copy.
    pub redacted_from: Option<String>,
    /// When the retention period ends.
    pub expires: Option<String>,
    /// The oldest first.
    pub decisions: Vec<Decision>,
    pub(super) scan: Option<Scan>,
}

#[derive(Debug, Clone)]
pub(crate) struct Scan {
    /// The digest of the policy that it was made under.
    pub(crate) policy: String,
    pub(crate) time: String,
    pub(crate) report: Report,
    pub(crate) is_signed: bool,
}

/// One decision about an artifact.
#[derive(Debug, Clone, Serialize)]
pub struct Decision {
    pub action: Action,
    pub operator: String,
    pub time: String,
    /// As it was when this was decided.
    pub verdict: Option<String>,
    pub note: Option<String>,
    pub destination: Option<String>,
    /// Where the copy is. A release without one failed or was cut off.
    pub location: Option<String>,
    pub error: Option<String>,
    /// Otherwise only a row of the database says so.
    pub signed: bool,
}

/// What was decided about an artifact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Release,
    Reject,
    Purge,
}

/// Where an artifact is now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ItemStatus {
    Quarantined,
    Released,
    Rejected,
    Purged,
}

impl Item {
    pub fn report(&self) -> Option<&Report> {
        self.scan.as_ref().map(|scan| &scan.report)
    }

    /// For showing and releasing: without any secret that its scan found there.
    pub fn name(&self) -> &str {
        self.report().and_then(|report| report.masked_name.as_ref()).unwrap_or(&self.artifact.name)
    }

    pub(super) fn about(&self, by: &Actor) -> ArtifactRef {
        ArtifactRef {
            artifact: self.artifact.id.clone(),
            sha256: self.artifact.sha256.clone(),
            verdict: self.report().map(|report| report.verdict().to_string()),
            by: by.clone(),
        }
    }

    pub fn was_ever_rejected(&self) -> bool {
        self.decisions.iter().any(|decision| decision.action == Action::Reject)
    }

    pub fn scanned(&self) -> Option<&str> {
        self.scan.as_ref().map(|scan| scan.time.as_str())
    }

    pub fn verdict(&self) -> Verdict {
        self.report().map_or(Verdict::Uninspected, Report::verdict)
    }

    pub fn status(&self) -> ItemStatus {
        self.decisions.iter().fold(ItemStatus::Quarantined, |status, decision| match decision.action {
            _ if status == ItemStatus::Purged => status,
            Action::Purge => ItemStatus::Purged,
            Action::Reject => ItemStatus::Rejected,
            Action::Release if decision.location.is_some() => ItemStatus::Released,
            Action::Release => status,
        })
    }
}

impl Decision {
    pub(super) fn new(action: Action, ArtifactRef { verdict, by, .. }: ArtifactRef, time: String) -> Self {
        let Actor { operator, note } = by;
        Self {
            action,
            operator,
            time,
            verdict,
            note,
            destination: None,
            location: None,
            error: None,
            signed: false,
        }
    }
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::Reject => "reject",
            Self::Purge => "purge",
        }
    }
}

impl fmt::Display for ItemStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Quarantined => "quarantined",
            Self::Released => "released",
            Self::Rejected => "rejected",
            Self::Purged => "purged",
        })
    }
}
