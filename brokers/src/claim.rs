//! Where a pod's keeper redeems its claim and then renews its lease: one line of JSON each way, at the
//! upload broker, which is the most confined. The keeper may be a stranger, or at a dead sandbox's address.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use outgate_policy::Listen;
use outgate_trace::{Role, SandboxId, random_hex, sha256_hex, to_json};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::link::{FromBroker, Tether};
use crate::roster::Roster;
use crate::strangers::unknown_client;
use crate::{Client, Sandbox, Service};

/// Before the line. Neither HTTP nor TLS begins with it.
pub const CLAIM_MARK: u8 = 0;
const CLAIM_PREFIX: &str = "ogc_";
pub(crate) const ROLE: Role = Role::UploadBroker;
const MAX_LINE_BYTES: u64 = 512;

#[derive(Serialize, Deserialize)]
pub struct Plea {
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
    roster: &Roster<S>,
    sandbox: &Sandbox,
    mut client: Client,
    peer: IpAddr,
) -> Option<()> {
    let (mut line, patience) = (Vec::new(), sandbox.limits().header_timeout);
    let mut reader = BufReader::new((&mut client).take(MAX_LINE_BYTES));
    let read = tokio::time::timeout(patience, reader.read_until(b'\n', &mut line)).await;
    let plea = read.ok().and_then(|_| serde_json::from_slice(line.get(1..)?).ok());
    let standing = plea.and_then(|plea| judge(roster, sandbox, &plea, peer)).unwrap_or_else(|| {
        sandbox.refuse_connection("a claim".to_owned(), unknown_client(Some(peer)));
        Standing::Refused
    });
    client.write_all((to_json(&standing).ok()? + "\n").as_bytes()).await.ok()?;
    client.flush().await.ok()
}

fn judge<S: Service>(roster: &Roster<S>, sandbox: &Sandbox, plea: &Plea, peer: IpAddr) -> Option<Standing> {
    let ((id, known), secret) =
        (roster.with_claim(&sha256_hex(plea.claim.as_bytes()))?, sha256_hex(plea.secret.as_bytes()));
    match known.tether? {
        Tether::Claim { secret_sha256: None, .. } if !plea.is_leaving => {
            roster.hub.tell(FromBroker::Claimed(id, peer, secret));
            Some(Standing::Pending)
        }
        Tether::Claim { secret_sha256: Some(chosen), .. }
            if chosen == secret && known.addresses == [peer] =>
        {
            roster.hub.tell(FromBroker::Kept(id.clone(), !plea.is_leaving));
            let (lapse, authority) = (sandbox.limits().lease_timeout, roster.certificates.authority()?);
            let variables = roster.variables_of(&id).unwrap_or_default();
            Some(Standing::Held { sandbox: id, lapse, authority, brokers: roster.advertised(), variables })
        }
        _ => None,
    }
}
