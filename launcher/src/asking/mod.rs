//! Asks a person about held requests: on the terminal of `run --ask`, or on that of `approvals watch`.

pub mod answer;
mod keyboard;
mod prompt;
pub(crate) mod relay;
mod screen;
mod watch;

pub(crate) use self::watch::is_answerable;
pub use self::watch::watch;
