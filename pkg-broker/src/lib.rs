//! The package broker: pins from lockfiles, a store that holds only verified files, and an HTTP
//! server for it. It never forwards a request. What goes upstream is built from a pin and the policy, or
//! where a profile records unpinned packages, from a checked and counted name.

// The compiler follows a request's futures to their full depth, to see that they can change threads.
#![recursion_limit = "256"]

mod admit;
mod advisory;
mod archive;
mod cache;
mod ecosystem;
mod fetcher;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hash;
mod lockfile;
mod metadata;
mod naming;
mod offer;
mod package_config;
mod pinning;
mod pins;
mod protocol;
mod provenance;
mod serve;
mod spool;
mod stage;
mod store;
mod upstream;
mod used;

pub use admit::PackageService;
pub use advisory::Advisories;
pub use ecosystem::cargo::sparse_index_of;
pub use ecosystem::go::GoMod;
pub use ecosystem::pypi::{Project, PythonTarget};
pub use hash::Hash;
pub use lockfile::{GitSource, Listing, LockfileError, Package, PinsFile, Status, unsupported_lockfile};
pub use package_config::{PackageConfig, PackageConfigs};
pub use pinning::{Need, Pinner, Pinning};
pub use pins::Pins;
pub use provenance::{Attested, Signed, Signer, TrustedRoot};
pub use serve::{MAX_MEMORY, run};
pub use stage::{Platforms, Staged, stage};
pub use store::{Purge, Purged, purge};
pub use used::Used;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
