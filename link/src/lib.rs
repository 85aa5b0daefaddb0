//! The protocols between a broker and Outgate's other processes: `control`'s messages, tokens, claims and process
//! look-ups. With these in a crate of their own, `control` depends on no broker's code.

mod addresses;
pub mod claim;
mod messages;
mod pins_text;
mod process_lookup;
mod token;

pub use addresses::{BROKERS_VARIABLE, Brokers};
pub use messages::{
    FetchListeners, FromBroker, Grant, GrantStatus, HEARTBEAT_INTERVAL, HostPorts, Liveness,
    MAX_SILENT_SECONDS, OpenOptions, Question, Report, Rules, SandboxRules, SandboxSpec, Snapshot, Steering,
    ToBroker,
};
pub use pins_text::{PackedPins, PinsEntry, PinsText};
pub use process_lookup::{PeerProcessLookup, Process, start_process_lookup};
pub use token::{TOKEN_LENGTH, is_token, new_token};
