//! The policy file and every decision made from it.
//!
//! Nothing here does I/O or reads a clock, so `policy explain`, the tests and the brokers all run
//! the same code.

mod address;
mod clients;
mod compile;
mod control;
mod credential;
mod decide;
mod detector;
mod error;
mod fetch;
mod file;
mod hold;
mod host;
mod housekeeping;
mod lint;
mod model;
mod packages;
mod path;
mod reason;
mod run;
mod target;
mod text;
mod units;
mod uploads;
mod upstream;

pub use address::CONSOLE_PORTS;
pub use address::{Guard, OwnAddresses, VettedAddress, is_forbidden, range_needed};
pub use clients::GO_CHECKSUM_DATABASE;
pub use control::OperatorRole;
pub use control::{Api, Approvals, Recipient, RemoteApi};
pub use credential::{AwsKeys, Credential, OauthClient, SecretSource};
pub use decide::NameDecision;
pub use detector::GitleaksFiles;
pub use error::Diagnostic;
pub use fetch::{ALLOW_REMEDY, BRANCH_TO_FILL_IN, UnknownHosts, is_rule_for_unknown};
pub use fetch::{
    ApiRule, Endpoint, FetchAttempt, GitRequest, GitRule, GraphqlRule, JsonFilter, Keys, McpRule, Meter,
    NamePatterns, OnReach, OnSecret, Overrides, Placeholders, PlantedValue, Provider, Push, RefUpdate,
    Request, Rule, TaskRules, could_be_a_push, is_quiet, is_stopping_tripwire, is_tripwire, name_matches,
    needs_tls,
};
pub use file::schema;
pub use hold::{GlassScope, Hold, HoldKind};
pub use host::{AllowedHost, FETCH_NAME, Host, HostPattern, PACKAGES_NAME, UPLOAD_NAME};
pub use housekeeping::without_service_labels;
pub use lint::{Channel, Finding};
pub use model::{DEFAULT_PROFILE, Limits, Listen, Policy, Profile, TlsListeners};
pub use packages::{
    Ecosystem, FILES_MIRROR, PackageUrl, Packages, PinnedFile, ProvenanceNeed, Registry, Selector, Subject,
};
pub use reason::{Fault, Reason, Refusal};
pub use run::{HomeKind, RunSettings, parse_memory};
pub use target::{Destination, Scheme, Target};
pub use text::decode_text;
pub use units::{Rate, Size, parse_age, parse_duration};
pub use uploads::{
    Artifacts, Bucket, BucketLogin, Clamd, DEFAULT_KIND, DestinationKind, FileType, Kind, ReleaseDestination,
    Scan, Uploads, WebIdentity,
};
pub use upstream::{Parent, Upstream, Zone};

#[cfg(test)]
mod tests;
