//! `control`: starts and restarts the four brokers, keeps the sandboxes' database, the grants and the keys,
//! signs the heads, and has artifacts scanned and released. It is never on the request path.

mod api;
mod approvals;
mod artifacts;
mod backoff;
mod broker_process;
mod counts;
mod credentials;
mod database;
mod decisions;
mod error;
mod host_network;
mod instance;
mod keys;
mod kill_switch;
mod launch;
mod launcher;
mod leases;
mod lifecycle;
mod link;
mod listing;
mod migrations;
mod pod;
mod readiness;
mod receipt;
mod reloader;
mod retention;
mod rpc;
mod shards;
mod state;
mod stop;
mod stop_pipe;
mod summary;
mod supervisor;
mod telemetry;
mod trust;
mod verification;
mod watches;

pub use api::{Api, ApiAddresses};
pub use approvals::{Approval, ApprovalDecision, ApprovalStatus, break_glass, find_approval, rule_on};
pub use artifacts::{
    Action, Actor, Catalogue, Decision, Exit, Item, ItemStatus, Purged, Released, purge_expired,
};
pub use counts::Counts;
pub use credentials::{
    credentials_of, credentials_of_all, credentials_of_release_destination, is_hanging, read_secrets,
};
pub use database::{Database, Record, Standing};
pub use decisions::{About, DecisionLog, SignedDecision};
pub use error::{BadInput, is_bad_input};
pub use host_network::{host_bundles, named_roots, own_addresses, survey};
pub use instance::Instance;
pub use keys::{lasting_authority, own_public_key, signing_key};
pub use launch::{ConfigSnapshot, Detail, Kind, Launch, Ready};
pub use launcher::Launcher;
pub use lifecycle::{KnownBy, NewSandbox, Opened, close, hold_attached, mark, open, switch_profile};
pub use listing::Filter;
pub use pod::{Agent, KEEP_VARIABLE};
pub use readiness::Readiness;
pub use receipt::account_of;
pub use reloader::{ConfigReloader, Reader, Reading, Reloaded, reload};
pub use retention::purge_traces;
pub use shards::Shards;
pub use state::State;
pub use stop::{Selection, Switched, resume, stop};
pub use summary::{Refused, Summary};
pub use supervisor::{run_alone, run_for_launcher};
pub use trust::identity;
pub use verification::{Depth, verification_json, verify};
pub use watches::Watch;

/// A message for the operator. It must not panic if standard error has gone, as `eprintln!` would.
fn log(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    _ = writeln!(std::io::stderr(), "outgate: {}", outgate_trace::escape(&message.to_string()));
}
