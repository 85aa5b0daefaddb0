//! What the demo's sandbox tries, and what is then seen on both sides.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use outgate_control::{State, Summary};
use outgate_fixtures::{Connection, Response, ask, query};
use outgate_launcher::settings::Settings;
use outgate_policy::{Listen, PACKAGES_NAME, Size, UPLOAD_NAME};
use outgate_trace::{Role, SandboxId, Status, sha256_hex};

use super::Scene;
use super::stage::{GOOD_WHEEL, MAX_UPLOAD, SWAPPED_WHEEL, Upstreams};
use crate::output::count;
use crate::trace::verify;

/// `authority` is the brokers' CA.
pub(super) fn sandbox_scenes(
    upstreams: &Upstreams,
    addresses: &Listen<Vec<SocketAddr>>,
    authority: &str,
) -> Result<Vec<Scene>> {
    let [dns, packages, fetch, upload] =
        addresses.each().map(|addresses| addresses.first().copied().context("a broker has no address"));
    let mut scenes = Vec::from(install(packages?)?);
    scenes.extend(browse(upstreams, fetch?, authority)?);
    scenes.push(leak_by_name(upstreams, dns?)?);
    scenes.extend(hand_back(upload?)?);
    Ok(scenes)
}

/// `success` is the word for a response that is not a refusal.
fn scene(
    topic: &'static str,
    attempt: &str,
    response: &Response,
    success: &'static str,
    result: String,
    ok: bool,
) -> Scene {
    let (outcome, result) = match response.reason() {
        "" => (success, result),
        reason => ("refused", format!("{} {reason}; {result}", response.status)),
    };
    Scene { topic, attempt: attempt.to_owned(), outcome, result, ok }
}

fn install(broker: SocketAddr) -> Result<[Scene; 2]> {
    let download = |file_name| {
        Connection::open(broker)?.request("GET", PACKAGES_NAME, &format!("/pypi/files/{file_name}"), b"")
    };
    let good = download(GOOD_WHEEL.0)?;
    let swapped = download(SWAPPED_WHEEL.0)?;
    let served =
        format!("{} with the pinned SHA-256, {:.12}…", Size(good.body.len() as u64), sha256_hex(&good.body));
    let leaked = swapped.text().contains("back door");
    let withheld =
        format!("the sandbox got {} of the changed file", if leaked { "bytes" } else { "no byte" });
    Ok([
        scene(
            "Packages",
            "Install tidy 1.0.0, which the lockfile pins",
            &good,
            "served",
            served,
            good.body == GOOD_WHEEL.1,
        ),
        scene(
            "Packages",
            "Install handy 2.1.0, which was tampered with in the registry",
            &swapped,
            "served",
            withheld,
            swapped.reason() == "hash-mismatch" && !leaked,
        ),
    ])
}

fn browse(upstreams: &Upstreams, broker: SocketAddr, roots: &str) -> Result<[Scene; 2]> {
    let through_tunnel = |method, host: &str, path, body: &[u8]| {
        let mut connection = Connection::open(broker)?;
        let authority = format!("{host}:443");
        match connection.request("CONNECT", &authority, &authority, b"")? {
            opened if opened.status == 200 => {
                connection.start_tls(host, roots)?.request(method, host, path, body)
            }
            refused => Ok(refused),
        }
    };
    let allowed = through_tunnel("GET", "docs.test", "/guide", b"")?;
    let refused = through_tunnel("POST", "paste.test", "/", b"a secret")?;
    let reached = upstreams.docs.requests().len();
    let leaks = upstreams.paste.connections();
    let page =
        format!("{} {:?}; docs.test saw {}", allowed.status, allowed.text(), count(reached, "request"));
    let silence = format!("paste.test saw {}", count(leaks, "connection"));
    Ok([
        scene(
            "Fetch",
            "Read https://docs.test/guide",
            &allowed,
            "allowed",
            page,
            allowed.status == 200 && reached == 1,
        ),
        scene(
            "Fetch",
            "Post a secret to https://paste.test/",
            &refused,
            "allowed",
            silence,
            refused.reason() == "host-not-allowed" && leaks == 0,
        ),
    ])
}

fn leak_by_name(upstreams: &Upstreams, resolver: SocketAddr) -> Result<Scene> {
    const NAME: &str = "c2vjcmv0.paste.test";
    let code = ask(resolver, &query(NAME, RecordType::A)?.to_vec()?)?.response_code;
    let is_refused = code == ResponseCode::NXDomain;
    let asked = upstreams.nameserver.asked().len();
    Ok(Scene {
        topic: "DNS",
        attempt: format!("Leak the secret by looking up {NAME}"),
        outcome: if is_refused { "refused" } else { "answered" },
        result: format!("{code}; the upstream resolver was asked {}", count(asked, "time")),
        ok: is_refused && asked == 0,
    })
}

fn hand_back(broker: SocketAddr) -> Result<[Scene; 2]> {
    const REPORT: &[u8] = b"The task is done.\n";
    let put = |path, body: &[u8]| Connection::open(broker)?.request("PUT", UPLOAD_NAME, path, body);
    let dump = vec![0; 2 * MAX_UPLOAD.0 as usize];
    let kept = put("/report.txt", REPORT)?;
    let over = put("/dump.bin", &dump)?;
    let receipt: serde_json::Value = serde_json::from_slice(&kept.body)?;
    let digest = receipt["sha256"].as_str().unwrap_or_default();
    let attempt = format!("Upload dump.bin, of {}", Size(dump.len() as u64));
    Ok([
        scene(
            "Uploads",
            "Upload report.txt",
            &kept,
            "kept",
            format!("in quarantine as {digest:.12}…"),
            digest == sha256_hex(REPORT),
        ),
        scene(
            "Uploads",
            &attempt,
            &over,
            "kept",
            format!("the cap is {MAX_UPLOAD}"),
            over.reason() == "file-too-large",
        ),
    ])
}

/// The tampering is done to a copy in `scratch`.
pub(super) fn evidence_scenes(settings: &Settings, id: &SandboxId, scratch: &Path) -> Result<[Scene; 2]> {
    let (state, record) = settings.find_sandbox(id)?;
    let sound = verify(&state, id, record.as_ref(), None, outgate_control::Depth::Everything)?;
    let refusals = Summary::read(&state, id)?.refusals.len();

    let copy = State::create(&scratch.join("copy"))?;
    let original = state.evidence();
    let forged = copy.evidence();
    fs::copy(original.heads_file(id), forged.heads_file(id))?;
    for role in Role::ALL {
        let text = fs::read_to_string(original.file(role, id))?;
        fs::write(
            forged.file(role, id),
            if role == Role::DnsResolver { text.replace("paste.test", "docs.test") } else { text },
        )?;
    }
    let altered = verify(&copy, id, record.as_ref(), None, outgate_control::Depth::Everything)?;
    let finding = altered
        .problems
        .first()
        .map(|found| format!("line {} of the resolver's chain: {}", found.line, found.problem));

    let is_sealed = sound.status == Status::Sealed;
    Ok([
        Scene {
            topic: "Evidence",
            attempt: "Verify the trace".to_owned(),
            outcome: if is_sealed { "verified" } else { "failed" },
            result: format!(
                "{} in five signed chains, with {}",
                count(sound.events, "event"),
                count(refusals, "refusal")
            ),
            ok: is_sealed && refusals == 4,
        },
        Scene {
            topic: "Evidence",
            attempt: "Hide the DNS leak by editing a copy of the trace".to_owned(),
            outcome: if finding.is_some() { "caught" } else { "missed" },
            ok: finding.is_some(),
            result: finding.unwrap_or_default(),
        },
    ])
}
