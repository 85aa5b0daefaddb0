//! Error types that say whose fault an error is, also after it has crossed from one process to another.

use anyhow::{Error, anyhow};
use serde::{Deserialize, Serialize};

/// Marks an error as the operator's input, and not a failure of Outgate.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Input that is well formed, but doesn't fit how things stand.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Conflict(pub String);

/// Marks an error as about something that doesn't exist.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(pub String);

/// A request has taken effect, but part of it could not be confirmed or stored.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Incomplete(pub String);

impl Incomplete {
    pub(crate) fn unstored(effect: &str) -> Self {
        Self(format!("{effect}, but control.db doesn't show it yet"))
    }

    pub(crate) fn hung(role: outgate_trace::Role) -> Self {
        Self(format!("that is on record, but {role} did not answer; kill it, which cuts its streams"))
    }
}

pub fn is_bad_input(error: &Error) -> bool {
    error.is::<BadInput>() || error.is::<Conflict>() || error.is::<NotFound>()
}

/// An error in a form that can be sent to another process, with its kind.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Failure {
    BadInput(String),
    Conflict(String),
    NotFound(String),
    Incomplete(String),
    Own(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match () {
            _ if error.is::<BadInput>() => Self::BadInput,
            _ if error.is::<Conflict>() => Self::Conflict,
            _ if error.is::<NotFound>() => Self::NotFound,
            _ if error.is::<Incomplete>() => Self::Incomplete,
            _ => Self::Own,
        };
        kind(format!("{error:#}"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::BadInput(message) => BadInput(message).into(),
            Failure::Conflict(message) => Conflict(message).into(),
            Failure::NotFound(message) => NotFound(message).into(),
            Failure::Incomplete(message) => Incomplete(message).into(),
            Failure::Own(message) => anyhow!(message),
        }
    }
}
