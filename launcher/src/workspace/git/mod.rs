//! Lets git work in a sandbox without leaving anything that the host's git would run.
//!
//! Whoever can write a git folder can make the host's git run a program, through its settings, its
//! hooks and several other files. So the sandbox never gets the host's folder. It gets a private copy
//! in the same place, and only data is carried between the two while it runs.

mod config;
mod copy;
mod data;
mod disarm;
mod index;
mod locate;
mod mirror;
mod program;
mod protect;
mod settings;
mod side;

pub use self::config::Config;
pub(crate) use self::data::is_object;
pub(crate) use self::disarm::RepositorySanitiser;
pub use self::locate::Repository;
pub(crate) use self::mirror::{Mirror, MirrorState, Phase};
pub use self::program::Git;
pub(crate) use self::protect::{Protection, Substitute};

/// Carries every change over once. Returns whether anything was written.
pub(crate) fn synchronise(mirrors: &mut [Mirror], git: &Git, sandbox: &str, phase: Phase) -> bool {
    let plans: Vec<_> = mirrors.iter_mut().map(|mirror| mirror.plan(phase)).collect();
    // A linked worktree's `HEAD` names an object of another folder, so no ref moves until all objects have.
    for mirror in mirrors.iter_mut() {
        if let Err(error) = mirror.send_objects() {
            mirror.failure = Some(format!("its objects: {error}"));
            return false;
        }
    }
    let mut has_written = false;
    for (mirror, transfers) in mirrors.iter_mut().zip(plans) {
        has_written |= mirror.apply(transfers, git, sandbox, phase);
        match mirror.sync_settings(git, phase) {
            Ok(has_changed) => has_written |= has_changed,
            Err(error) => mirror.failure = Some(format!("config: {error}")),
        }
    }
    has_written
}
