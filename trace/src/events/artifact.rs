//! Reads uploads from their events. The trace is the only index of the quarantine, so the two can't differ.

use outgate_secrets::{Confidence, Detector, Finding};
use serde::Serialize;

use super::{Event, EventKind, Outcome, field, reason};
use crate::{SandboxId, is_sha256_hex};

/// The kind of an upload whose event states none.
const UNSTATED_KIND: &str = "artifacts";

/// An upload that was stored, as its `upload.end` event describes it.
#[derive(Debug, Clone, Serialize)]
pub struct Artifact {
    /// The `request` of its events.
    pub id: String,
    pub kind: String,
    /// Chosen by the sandbox, so never a path and never to be printed raw.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub time: String,
    pub step: Option<String>,
    pub profile: String,
    /// The digest of the policy that it came under.
    pub policy: String,
}

impl Artifact {
    pub fn from_event(event: &Event) -> Option<Self> {
        let is_stored = event.kind() == EventKind::UploadEnd
            && event.outcome == Outcome::Allow
            && event.reason == reason::STORED;
        let sha256 = event.get(field::SHA256).filter(|text| is_stored && is_sha256_hex(text))?.to_owned();
        // It becomes a folder's name on release, and a broker that was taken over could record anything.
        let is_plain = |kind: &&str| kind.parse::<SandboxId>().is_ok();
        Some(Self {
            id: event.request.clone(),
            kind: Some(event.get(field::KIND).unwrap_or(UNSTATED_KIND)).filter(is_plain)?.to_owned(),
            name: event.target.clone(),
            size: event.get(field::SIZE).unwrap_or(event.bytes_out),
            sha256,
            time: event.time.clone(),
            step: event.step.clone(),
            profile: event.profile.clone(),
            policy: event.policy.clone(),
        })
    }
}

/// An upload's name as the trace has it. A token is replaced by its fingerprint, which keeps names apart.
pub fn recorded_upload_name(name: &str) -> String {
    let is_sure =
        |finding: &Finding| finding.confidence == Confidence::High && finding.fingerprint().is_some();
    Detector::builtin().redact_where(name, is_sure).into_owned()
}

/// What an event of the upload broker took from `upload.max_total` for good.
pub fn charged_bytes(event: &Event) -> u64 {
    let name_bytes = || recorded_upload_name(&event.target).len() as u64;
    let metadata_bytes = || {
        let metadata = event.get(field::METADATA).unwrap_or_default();
        metadata.iter().map(|(name, value)| (name.len() + value.len()) as u64).sum::<u64>()
    };
    if let Some(artifact) = Artifact::from_event(event) {
        return artifact.size.saturating_add(name_bytes() + metadata_bytes());
    }
    match event.kind() {
        _ if event.outcome != Outcome::Allow => 0,
        EventKind::UploadRelabel => metadata_bytes(),
        EventKind::UploadFolder if event.reason != reason::REMOVED => name_bytes() + metadata_bytes(),
        _ => 0,
    }
}
