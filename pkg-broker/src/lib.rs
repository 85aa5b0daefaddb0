//! The package broker: pins from lockfiles, a store that holds only verified files, and two doors
//! to it. It never forwards a request. What goes upstream is built from a pin and the policy alone.

mod door;
mod file_body;
mod hash;
mod lockfile;
mod pins;
mod protocol;
mod serve;
mod stage;
mod store;
mod supply;
mod upstream;

pub use hash::Hash;
pub use lockfile::{DEFAULT_CARGO_INDEX, Listing, LockfileError, Package, Status, read_lockfile};
pub use pins::Pins;
pub use serve::PkgBroker;
pub use stage::{Platforms, Staged, stage};
