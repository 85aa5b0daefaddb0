//! `lease`: a pod's keeper. It runs beside the agent and out of its reach, and ends with the pod.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_launcher::client_settings;
use outgate_launcher::handover::{self, Variables};
use outgate_link::claim::{CLAIM_MARK, ClaimRequest, ClaimResponse};
use outgate_link::{BROKERS_VARIABLE, Brokers};
use outgate_pkg_broker::Pins;
use outgate_policy::{DEFAULT_PROFILE, Listen};
use outgate_trace::{LogError, SandboxId, StagedFile, random_hex};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::cli::Lease;
use crate::{CommandResult, output};

const CLAIM_VARIABLE: &str = "OUTGATE_CLAIM";
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a shard that is starting, or a network policy that has yet to take hold.
const FIRST_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RENEWALS_IN_A_LAPSE: u32 = 5;

pub(crate) fn run(options: &Lease) -> Result<CommandResult> {
    let missing = || {
        BadInput(format!("{CLAIM_VARIABLE} is not set; give it what `outgate sandbox open --claim` printed"))
    };
    let claim = std::env::var(CLAIM_VARIABLE).ok().filter(|claim| !claim.is_empty()).ok_or_else(missing)?;
    let mut claim_request =
        ClaimRequest { claim: claim.trim().to_owned(), secret: secret(&options.keep)?, is_leaving: false };
    if let Some(delay) = options.release_after {
        std::thread::sleep(delay);
        claim_request.is_leaving = true;
        ask(options.broker, &claim_request)?;
        return Ok(CommandResult::Yes);
    }
    let ((told, to_leave), mut signals) = (mpsc::channel(), Signals::new([SIGINT, SIGTERM])?);
    std::thread::Builder::new().spawn(move || signals.forever().for_each(|_| _ = told.send(())))?;

    let started = Instant::now();
    let mut pause = Duration::ZERO;
    let mut is_held = false;
    while to_leave.recv_timeout(pause).is_err() {
        match ask(options.broker, &claim_request) {
            Ok(ClaimResponse::Held { sandbox, lapse, authority, brokers, variables }) => {
                if !std::mem::replace(&mut is_held, true) {
                    output::note(format_args!("this address is the sandbox {sandbox}"));
                }
                if let Some(folder) = &options.to {
                    return hand_over(
                        &std::path::absolute(folder)?,
                        &sandbox,
                        &authority,
                        &brokers,
                        variables,
                    )
                    .map(|()| CommandResult::Yes);
                }
                pause = lapse / RENEWALS_IN_A_LAPSE;
            }
            Ok(ClaimResponse::Refused) => {
                output::note(
                    "the claim has been used, is of another shard, or its sandbox has been closed; open a new sandbox",
                );
                return Ok(CommandResult::No);
            }
            other if !is_held && started.elapsed() > FIRST_TIMEOUT => {
                let why = other
                    .err()
                    .map_or("the address belongs to a sandbox that is still open".to_owned(), |error| {
                        error.to_string()
                    });
                bail!("the claim could not be redeemed at {}: {why}", options.broker)
            }
            Err(error) if pause != RETRY_PAUSE => {
                output::note(format_args!(
                    "{} doesn't answer, and is being asked again: {error}",
                    options.broker
                ));
                pause = RETRY_PAUSE;
            }
            _ => pause = RETRY_PAUSE,
        }
    }
    claim_request.is_leaving = true;
    // If this is lost, the lease lapses.
    ask(options.broker, &claim_request).or_log("the lease was not ended");
    Ok(if is_held { CommandResult::Yes } else { CommandResult::No })
}

/// It is on the disk before it is used, so that a keeper that is restarted can go on.
fn secret(path: &Path) -> Result<String> {
    let make = || {
        let whole = std::path::absolute(path)?;
        let secret = random_hex(20)?;
        let (folder, name) = whole
            .parent()
            .zip(whole.file_name().and_then(|name| name.to_str()))
            .ok_or(io::ErrorKind::InvalidFilename)?;
        StagedFile::put(folder, name, secret.as_bytes()).map(|()| secret)
    };
    let kept = std::fs::read_to_string(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { make() } else { Err(error) });
    Ok(kept.map_err(|error| BadInput(format!("--keep {}: {error}", path.display())))?)
}

#[allow(
    clippy::disallowed_methods,
    reason = "this runs inside the sandbox, and reaches only the broker that it was given"
)]
fn ask(broker: SocketAddr, claim_request: &ClaimRequest) -> io::Result<ClaimResponse> {
    let mut stream = TcpStream::connect_timeout(&broker, EXCHANGE_TIMEOUT)?;
    let mut line = String::new();
    stream.set_read_timeout(Some(EXCHANGE_TIMEOUT))?;
    stream.write_all(&[&[CLAIM_MARK], &serde_json::to_vec(claim_request)?[..], b"\n"].concat())?;
    BufReader::new(stream.take(1 << 16)).read_line(&mut line)?;
    serde_json::from_str(&line)
        .map_err(|_| io::Error::other("that is not the upload broker of an `up` that serves many sandboxes"))
}

/// Writes the agent's settings. `of_profile` are the variables that its shard gave.
fn hand_over(
    folder: &Path,
    sandbox: &SandboxId,
    authority: &str,
    brokers: &Listen<Vec<IpAddr>>,
    of_profile: Variables,
) -> Result<()> {
    let own =
        outgate_control::host_bundles().first().map(std::fs::read_to_string).transpose()?.unwrap_or_default();
    let plain = client_settings::plain_policy()?;
    let profile = plain.profile(DEFAULT_PROFILE).map_err(anyhow::Error::msg)?;
    let seen_as = folder.to_string_lossy();
    let roots = format!("{authority}{own}");
    for (name, contents) in client_settings::steered_files(&seen_as, &roots, profile, &Pins::default()) {
        handover::publish(folder, name, contents)?;
    }
    let at = |ips: &[IpAddr], port| Some(SocketAddr::new(*ips.first()?, port));
    let brokers = Brokers {
        dns: at(&brokers.dns, 53),
        fetch: at(&brokers.fetch, 80),
        packages: at(&brokers.packages, 80),
        upload: at(&brokers.upload, 80),
        login: None,
    };
    let all = client_settings::for_steered_files(&seen_as)
        .into_iter()
        .chain([(BROKERS_VARIABLE, brokers.to_string()), ("OUTGATE_SANDBOX", sandbox.to_string())]);
    handover::write(folder, &all.map(|(name, value)| (name.to_owned(), value)).chain(of_profile).collect())
}
