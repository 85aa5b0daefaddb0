//! The main loop of a worker: it takes its set-up, confines itself, and does jobs until its parent goes.

use std::fs::File;
use std::io;
use std::sync::Arc;

use outgate_fence::{Channel, MemoryLimit, Needs};
use outgate_policy::{DestinationKind, Policy};
use outgate_trace::LogError;
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::release::{bucket, folder};
use crate::scan::{Contents, Scanner};
use crate::{ReleaseFile, ScanJob, WorkerResult, WorkerSetup};

const MAX_SCAN_MEMORY: MemoryLimit = MemoryLimit { bytes: 1 << 30, parts: 4 };
/// So that a scan never slows a broker.
const SCAN_NICENESS: i32 = 10;

pub fn serve(channel: &Channel) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let Err(error) = work(channel) else { return Ok(()) };
    reply::<()>(channel, Err(error))
}

fn work(channel: &Channel) -> io::Result<()> {
    let confine = |folders, dials, max_memory| outgate_fence::confine(&Needs { folders, dials, max_memory });
    let parse =
        |text: &str| Policy::parse(text).map(Arc::new).map_err(|error| io::Error::other(error.message));
    match channel.receive()?.0 {
        WorkerSetup::Scan { policy } => {
            rustix::process::nice(SCAN_NICENESS).or_log("the scanner kept its priority");
            confine(Vec::new(), false, Some(MAX_SCAN_MEMORY))?;
            let scanner = Scanner::new(parse(&policy)?);
            each_job(channel, |job, file, second| {
                let contents = Contents::new(file)?;
                match (job, second) {
                    (ScanJob::Scan(subject), clamd) => {
                        reply(channel, Ok(scanner.scan(&subject, &contents, clamd)))
                    }
                    (ScanJob::Preview, _) => reply(channel, scanner.preview(&contents)),
                    (ScanJob::Redact(subject), copy) => reply(
                        channel,
                        scanner.redact(&subject, &contents, copy.ok_or(io::ErrorKind::NotFound)?),
                    ),
                }
            })
        }
        WorkerSetup::ReleaseToFolder(root) => {
            confine(vec![root.clone()], false, None)?;
            each_job(channel, |release_file: ReleaseFile, file, _| {
                reply(channel, folder::release(&root, &release_file, file))
            })
        }
        WorkerSetup::ReleaseToBucket { policy, release_destination, host_network, secrets } => {
            confine(Vec::new(), true, None)?;
            let policy = parse(&policy)?;
            let DestinationKind::Bucket(bucket) = policy
                .artifacts
                .release_destination(&release_destination)
                .map_err(io::Error::other)?
                .place
                .clone()
            else {
                return Err(io::Error::other("that destination is no bucket"));
            };
            let remote = bucket::Remote::new(policy, *bucket, *host_network, secrets)?;
            each_job(channel, |release_file: ReleaseFile, file, _| {
                reply(channel, remote.release(&release_file, file))
            })
        }
    }
}

fn each_job<J: DeserializeOwned>(
    channel: &Channel,
    mut handle: impl FnMut(J, File, Option<File>) -> io::Result<()>,
) -> io::Result<()> {
    reply(channel, Ok(()))?;
    tracing::info!("confined, and ready for jobs");
    while let Ok((job, descriptors)) = channel.receive() {
        let mut files = descriptors.into_iter().map(File::from);
        handle(job, files.next().ok_or(io::ErrorKind::NotFound)?, files.next())?;
    }
    Ok(())
}

fn reply<T: Serialize>(channel: &Channel, result: io::Result<T>) -> io::Result<()> {
    let answer: WorkerResult<T> = result.map_err(|error| outgate_trace::shorten(error.to_string()));
    channel.send(&answer, &[])
}
