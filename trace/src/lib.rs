//! The evidence: one hash-chained file of events for each sandbox and role, and the signed heads
//! that fix how far each chain had got.

mod bundle;
mod chain;
mod decisions;
mod diagnostics;
mod digest;
mod document;
mod escape;
mod events;
mod flush;
mod folder;
mod heads;
mod key;
mod line;
mod line_file;
mod quarantine;
pub mod recording;
mod redact;
mod role;
mod sandbox_id;
mod sharing;
mod signed;
mod staged;
mod verify;
mod writer;

pub use bundle::{bundle_signer, verify_bundle};
pub use chain::Head;
pub use decisions::{Decided, DecisionChain, NextDecision};
pub use diagnostics::{LogError, ignore_missing};
pub use digest::{copy_hashed, is_sha256_hex, random_hex, sha256_hex};
pub use document::Document;
pub use escape::{escape, escape_bytes, to_json};
pub use events::field::{BuiltFrom, FoundSecret, GitDependency, SecretAction};
pub use events::usage::{RuleUsage, Tokens, UsageChange};
pub use events::{
    Artifact, Data, Detail, Entry, Event, EventKind, Field, FieldType, FieldValue, Flag, NAMES_BUDGET,
    Number, Outcome, SHARED_BUDGET, Text, charged_bytes, field, reason, recorded_upload_name, shorten,
    timestamp,
};
pub use flush::{Flusher, Unflushed, check_exists, is_loss};
pub use folder::{Events, Evidence, Tail};
pub use heads::HeadLog;
pub use key::{PublicKey, SigningKey};
pub use quarantine::{Quarantine, create_folder_durably, paths_in};
pub use redact::{TOKEN_PREFIX, is_recorded_as, redact};
pub use role::Role;
pub use sandbox_id::SandboxId;
pub use sharing::{file_mode, is_shared};
pub use signed::{Problem, SignedHeads};
pub use staged::StagedFile;
pub use verify::{Expected, Status, Verification, check_digest};
pub use writer::{Stamp, When, Writer};

#[cfg(test)]
mod tests;
