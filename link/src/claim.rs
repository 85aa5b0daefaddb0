//! The protocol by which `outgate lease` redeems a pod's claim and then renews its lease.
//!
//! It is one line of JSON each way, at the upload broker, which is the most confined. The client may be unknown, or
//! at the address of a sandbox that has died.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use outgate_policy::Listen;
use outgate_trace::{SandboxId, random_hex};
use serde::{Deserialize, Serialize};

/// Before the line. Neither HTTP nor TLS begins with it.
pub const CLAIM_MARK: u8 = 0;

const CLAIM_PREFIX: &str = "ogc_";

/// A pod's request to redeem its claim, or to renew or end its lease.
#[derive(Serialize, Deserialize)]
pub struct ClaimRequest {
    pub claim: String,
    /// The keeper's own choice. Since only it knows this, a claim that leaks later is worth nothing.
    pub secret: String,
    pub is_leaving: bool,
}

/// A broker's response to a [`ClaimRequest`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimResponse {
    /// `control` has been asked. Try again in a moment.
    Pending,
    Held {
        sandbox: SandboxId,
        lapse: Duration,
        authority: String,
        brokers: Listen<Vec<IpAddr>>,
        /// Those of the sandbox's profile. They hold no secret.
        variables: BTreeMap<String, String>,
    },
    Refused,
}

pub fn new_claim() -> std::io::Result<String> {
    Ok(format!("{CLAIM_PREFIX}{}", random_hex(20)?))
}
