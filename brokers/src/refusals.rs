//! The refusals that the runtime itself makes, whichever the broker.

use std::io;
use std::net::IpAddr;

use outgate_policy::{Reason, Refusal};

pub(crate) fn closed() -> Refusal {
    Refusal::new(
        Reason::SandboxClosed,
        "this sandbox has been closed or paused",
        "start it again, or start a new one",
    )
}

pub(crate) fn stopped() -> Refusal {
    let message = "this sandbox has been stopped, by an operator or a tripwire";
    Refusal::new(Reason::SandboxStopped, message, "an operator can lift that with `outgate resume`")
}

pub(crate) fn shutting_down() -> Refusal {
    Refusal::new(Reason::ShuttingDown, "Outgate is stopping", "try again once it is back")
}

pub(crate) fn evidence_lost(what: &str) -> Refusal {
    let message = format!("some of this sandbox's evidence is lost: {what}");
    Refusal::new(
        Reason::TraceFailed,
        message,
        "close it and start a new one; nothing may remove a live trace",
    )
}

pub(crate) fn trace_failed(error: io::Error) -> Refusal {
    let message = format!("the trace could not be written: {error}");
    Refusal::new(Reason::TraceFailed, message, "make room on the disk that holds Outgate's state folder")
}

pub(crate) fn unknown_client(peer: Option<IpAddr>) -> Refusal {
    let address = peer.map_or("this client's address".to_owned(), |ip| format!("the address {ip}"));
    let fix = "an operator opens one with `outgate sandbox open`";
    Refusal::new(Reason::UnknownClient, format!("no open sandbox has {address}, or this client's token"), fix)
}

pub(crate) fn client_gone() -> Refusal {
    Refusal::new(Reason::ClientGone, "the client stopped before the end of its request", "send it again")
}

/// For a stream that the new rules would allow too, but not on the terms on which it began.
pub fn tightened() -> Refusal {
    let message = "the rules changed, and now put other limits or checks on this";
    Refusal::new(Reason::RuleWithdrawn, message, "send it again")
}

pub fn storage_failed(error: io::Error) -> Refusal {
    let message = format!("the broker could not use its storage: {error}");
    Refusal::new(Reason::StorageFailed, message, "check the disk that holds Outgate's state folder")
}
