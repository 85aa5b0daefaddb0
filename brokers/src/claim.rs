//! The protocol by which `outgate lease` redeems a pod's claim and then renews its lease.
//!
//! It is one line of JSON each way, at the upload broker, which is the most confined. The client may be unknown, or
//! at the address of a sandbox that has died.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use outgate_policy::Listen;
use outgate_trace::{Role, SandboxId, random_hex, sha256_hex, to_json};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::link::{FromBroker, Liveness};
use crate::sandbox_table::SandboxTable;
use crate::unknown_clients::unknown_client;
use crate::{Client, SandboxView, Service};

/// Before the line. Neither HTTP nor TLS begins with it.
pub const CLAIM_MARK: u8 = 0;
const CLAIM_PREFIX: &str = "ogc_";
pub(crate) const ROLE: Role = Role::UploadBroker;
const MAX_LINE_BYTES: u64 = 512;

#[derive(Serialize, Deserialize)]
pub struct ClaimRequest {
    pub claim: String,
    /// The keeper's own choice. Since only it knows this, a claim that leaks later is worth nothing.
    pub secret: String,
    pub is_leaving: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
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

/// `sandbox` is whoever the client's address makes it, and is where a refusal is recorded.
pub(crate) async fn answer<S: Service>(
    sandbox_table: &SandboxTable<S>,
    sandbox: &SandboxView,
    mut client: Client,
    peer: IpAddr,
) -> Option<()> {
    let (mut line, timeout) = (Vec::new(), sandbox.limits().header_timeout);
    let mut reader = BufReader::new((&mut client).take(MAX_LINE_BYTES));
    let read = tokio::time::timeout(timeout, reader.read_until(b'\n', &mut line)).await;
    let claim_request = read.ok().and_then(|_| serde_json::from_slice(line.get(1..)?).ok());
    let standing = claim_request
        .and_then(|claim_request| judge(sandbox_table, sandbox, &claim_request, peer))
        .unwrap_or_else(|| {
            sandbox.refuse_connection("a claim".to_owned(), unknown_client(Some(peer)));
            Standing::Refused
        });
    client.write_all((to_json(&standing).ok()? + "\n").as_bytes()).await.ok()?;
    client.flush().await.ok()
}

fn judge<S: Service>(
    sandbox_table: &SandboxTable<S>,
    sandbox: &SandboxView,
    claim_request: &ClaimRequest,
    peer: IpAddr,
) -> Option<Standing> {
    let ((id, known), secret) = (
        sandbox_table.with_claim(&sha256_hex(claim_request.claim.as_bytes()))?,
        sha256_hex(claim_request.secret.as_bytes()),
    );
    match known.liveness? {
        Liveness::Claim { secret_sha256: None, .. } if !claim_request.is_leaving => {
            sandbox_table.broker_shared.tell(FromBroker::Claimed(id, peer, secret));
            Some(Standing::Pending)
        }
        Liveness::Claim { secret_sha256: Some(chosen), .. }
            if chosen == secret && known.addresses == [peer] =>
        {
            sandbox_table.broker_shared.tell(FromBroker::Kept(id.clone(), !claim_request.is_leaving));
            let (lapse, authority) =
                (sandbox.limits().lease_timeout, sandbox_table.certificates.authority()?);
            let variables = sandbox_table.variables_of(&id).unwrap_or_default();
            Some(Standing::Held {
                sandbox: id,
                lapse,
                authority,
                brokers: sandbox_table.advertised(),
                variables,
            })
        }
        _ => None,
    }
}
