//! The launcher: the process that `run`, `attach` and `up` are. It reads the configuration, opens the listeners, sets
//! up the sandbox's files and trust stores, starts `control`, and serves the API.

pub mod allowing;
pub mod api;
pub mod asking;
pub mod attach;
pub mod client_settings;
pub mod config;
pub mod console;
mod control_process;
pub mod folder;
pub mod handover;
pub mod home;
pub mod lockfile_review;
pub mod network;
pub mod open;
pub mod options;
pub mod policy_edit;
mod receipt;
pub mod recording;
pub mod releasing;
pub mod run;
pub mod settings;
pub mod suggest;
pub mod summary;
pub mod trust;
pub mod up;
pub mod web;
pub mod workspace;

/// The result of a command that did its work, which decides its exit code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommandResult {
    Yes,
    /// Denied, or failed verification.
    No,
    /// The exit code of the sandbox's command.
    Exit(u8),
}

/// The exit code for a failure of Outgate itself.
pub const OWN_FAILURE: u8 = 3;

/// The exit code of a `run` whose command could not be started. Every other code is the command's.
pub const NOT_STARTED: u8 = 125;
