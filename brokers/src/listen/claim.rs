//! Answers `outgate lease`, which redeems a pod's claim and then renews its lease.

use std::net::IpAddr;

use outgate_link::claim::{ClaimRequest, ClaimResponse};
use outgate_link::{FromBroker, Liveness};
use outgate_trace::{sha256_hex, to_json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::refusals::unknown_client;
use crate::table::SandboxTable;
use crate::{Client, SandboxView, Service};

const MAX_LINE_BYTES: u64 = 512;

/// `sandbox` is whoever the client's address makes it, and is where a refusal is recorded.
pub(crate) async fn answer<S: Service>(
    table: &SandboxTable<S>,
    sandbox: &SandboxView,
    mut client: Client,
) -> Option<()> {
    let peer = client.context().peer().address;
    let mut line = Vec::new();
    let timeout = sandbox.limits().header_timeout;
    let mut reader = BufReader::new((&mut client).take(MAX_LINE_BYTES));
    let read = tokio::time::timeout(timeout, reader.read_until(b'\n', &mut line)).await;
    let claim_request = read.ok().and_then(|_| serde_json::from_slice(line.get(1..)?).ok());
    let response = claim_request
        .and_then(|claim_request| judge(table, sandbox, &claim_request, peer))
        .unwrap_or_else(|| {
            sandbox.refuse_connection(client.context(), "a claim".to_owned(), unknown_client(Some(peer)));
            ClaimResponse::Refused
        });
    client.write_all((to_json(&response).ok()? + "\n").as_bytes()).await.ok()?;
    client.flush().await.ok()
}

fn judge<S: Service>(
    table: &SandboxTable<S>,
    sandbox: &SandboxView,
    claim_request: &ClaimRequest,
    peer: IpAddr,
) -> Option<ClaimResponse> {
    let ((id, known), secret) = (
        table.with_claim(&sha256_hex(claim_request.claim.as_bytes()))?,
        sha256_hex(claim_request.secret.as_bytes()),
    );
    match known.liveness? {
        Liveness::Claim { secret_sha256: None, .. } if !claim_request.is_leaving => {
            table.shared.tell(FromBroker::Claimed(id, peer, secret));
            Some(ClaimResponse::Pending)
        }
        Liveness::Claim { secret_sha256: Some(chosen), .. }
            if chosen == secret && known.addresses == [peer] =>
        {
            table.shared.tell(FromBroker::Kept(id.clone(), !claim_request.is_leaving));
            let lapse = sandbox.limits().lease_timeout;
            let authority = table.certificates.authority()?;
            let variables = table.variables_of(&id).unwrap_or_default();
            Some(ClaimResponse::Held {
                sandbox: id,
                lapse,
                authority,
                brokers: table.advertised(),
                variables,
            })
        }
        _ => None,
    }
}
