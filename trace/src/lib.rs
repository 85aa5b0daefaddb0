//! The evidence: one hash-chained file of events for each sandbox and role, and the signed heads
//! that fix how far each chain had got.

mod bundle;
mod chain;
mod decisions;
mod digest;
mod document;
mod escape;
mod event;
mod flush;
mod folder;
mod heads;
mod key;
mod line;
mod line_file;
mod notes;
mod redact;
mod sharing;
mod signed;
mod verify;
mod writer;

pub use bundle::verify_bundle;
pub use chain::Head;
pub use decisions::{Decided, DecisionChain, NextDecision};
pub use digest::{copy_hashed, is_sha256_hex, random_hex, sha256_hex};
pub use document::Document;
pub use escape::{escape, escape_bytes, to_json};
pub use event::{Entry, Event, Outcome, Role, SandboxId, shorten, timestamp};
pub use flush::{Flusher, Unflushed, check_exists, is_loss};
pub use folder::{Events, Evidence, Tail};
pub use heads::HeadLog;
pub use key::{PublicKey, SigningKey};
pub use line_file::REPAIR_EVENT;
pub use notes::Notes;
pub use redact::{TOKEN_PREFIX, is_recorded_as, redact};
pub use sharing::{file_mode, is_shared};
pub use signed::{Problem, SignedHeads};
pub use verify::{Expected, GLASS_EVENT, LOST_EVENT, Status, Verification, check_digest};
pub use writer::{Stamp, When, Writer};

#[cfg(test)]
mod tests;
