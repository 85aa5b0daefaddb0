//! `control`: starts and restarts the four brokers, keeps the sandboxes' database, the grants and the keys,
//! signs the heads, and has artifacts scanned and released. It is never on the request path.
//!
//! `supervisor` is the process itself. `client` is how commands reach it, and the other modules serve both.

mod approvals;
mod artifacts;
mod backoff;
mod client;
mod credentials;
mod database;
mod error;
mod evidence;
mod host_network;
mod instance;
mod keys;
mod launch;
mod recording;
mod state;
mod stop_files;
mod stop_pipe;
mod supervisor;
mod task_rules;
mod telemetry;

pub use approvals::{Approval, ApprovalDecision, ApprovalStatus, break_glass, find_approval, rule_on};
pub use artifacts::{
    Action, Actor, Catalogue, Decision, Exit, Item, ItemStatus, Purged, Released, purge_expired,
};
pub use backoff::Backoff;
pub use client::lifecycle::{KnownBy, NewSandbox, Opened, close, hold_attached, mark, open};
pub use client::readiness::{Readiness, brokers_serving, metrics};
pub use client::reload::{
    LauncherRequest, Reloaded, apply_config, record_failed_reload, reload, serve_launcher_requests,
};
pub use client::shards::Shards;
pub use client::stop::{Selection, Switched, resume, stop};
pub use client::switching::{ProfileSwitch, SwitchOutcome, describe_process, processes_of, switch_profile};
pub use credentials::{
    NamedFile, command_code_paths, credentials_of, credentials_of_all, credentials_of_release_destination,
    host_path, is_hanging, named_files, read_command_files, read_secrets,
};
pub use database::Database;
pub use database::contents::identity;
pub use database::listing::Filter;
pub use database::sandboxes::{Record, SandboxStatus};
pub use database::watches::Watch;
pub use error::{BadInput, Conflict, Failure, Incomplete, NotFound, is_bad_input};
pub use evidence::batch::{Batch, Grouping, SummaryRow};
pub use evidence::counts::Counts;
pub use evidence::decisions::{ArtifactRef, DecisionLog, SignedDecision};
pub use evidence::feed::{Cursor, EventFeed};
pub use evidence::receipt::account_of;
pub use evidence::retention::purge_traces;
pub use evidence::summary::{Refused, Summary};
pub use evidence::totals::{Outcomes, Overall};
pub use evidence::verification::{Depth, verification_json, verify};
pub use host_network::{host_bundles, named_roots, own_addresses, survey};
pub use instance::Instance;
pub use keys::{lasting_authority, own_public_key, signing_key};
pub use launch::{ConfigSnapshot, FromControl, Kind, Launch, Ready, ToControl};
pub use recording::{PreparedReplay, Recording, RecordingSource, purge_recordings, remove_recording};
pub use state::State;
pub use supervisor::operator::operator_detail;
pub use supervisor::{run_alone, run_for_launcher};
pub use task_rules::check_sandbox_rules;
pub use telemetry::METRICS_TYPE;
