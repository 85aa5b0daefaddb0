//! Starts workers, hands them files, and replaces one that dies or takes too long.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use outgate_fence::Channel;
use outgate_net::{HostNetworkConfig, Secrets};
use outgate_policy::{Clamd, Guard, OwnAddresses, Policy};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::scan::WHOLE;
use crate::{COMMAND, Preview, Redacted, ReleaseFile, Report, ScanJob, Subject, WorkerResult, WorkerSetup};

const MAX_ANSWER_BYTES: u32 = 8 << 20;
const CLAMD_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A policy, with the folder that its paths are relative to.
#[derive(Clone)]
pub struct UploadPolicy {
    pub policy: Arc<Policy>,
    pub text: String,
    pub folder: PathBuf,
}

impl UploadPolicy {
    pub fn parse(text: String, folder: PathBuf) -> io::Result<Self> {
        let policy = Policy::parse(&text).map_err(|error| io::Error::other(error.message))?;
        Ok(Self { policy: Arc::new(policy), text, folder })
    }

    /// For a file that came under no policy that is known.
    pub fn defaults() -> io::Result<Self> {
        Self::parse("version = 1".to_owned(), "/".into())
    }
}

/// A handle on a confined process that scans files. Use one for one sandbox only: a file that takes it over
/// could lie about the next.
pub struct Scanner {
    terms: UploadPolicy,
    worker: Worker,
}

impl Scanner {
    pub fn new(terms: &UploadPolicy) -> Self {
        let worker =
            Worker::new(WorkerSetup::Scan { policy: terms.text.clone() }, Some(terms.policy.scan.timeout));
        Self { terms: terms.clone(), worker }
    }

    /// Whatever goes wrong, the report says so, and is then never clean.
    pub fn scan(&mut self, subject: Subject, path: &Path) -> Report {
        self.scan_within(subject, path, None).unwrap_or_else(|| Report::unseen("the scan was given up"))
    }

    /// `None` if it was given up at `limit`, which is shorter than the policy's.
    pub fn scan_within(&mut self, subject: Subject, path: &Path, limit: Option<Duration>) -> Option<Report> {
        let file = match File::open(path) {
            Ok(file) => file,
            Err(error) => return Some(Report::unseen(format_args!("it can't be opened: {error}"))),
        };
        let clamd = self.terms.policy.scan.clamd.as_ref().map(|clamd| connect(clamd, &self.terms.folder));
        let descriptors: Vec<_> =
            [file.as_fd()].into_iter().chain(clamd.iter().flatten().map(AsFd::as_fd)).collect();
        let timeout = self.terms.policy.scan.timeout;
        let limit = limit.filter(|limit| *limit < timeout);
        self.worker.timeout = Some(limit.unwrap_or(timeout));
        let scanned = self.worker.ask(&ScanJob::Scan(subject), &descriptors);
        self.worker.timeout = Some(timeout);
        let mut report = match scanned {
            Err(error) if limit.is_some() && error.kind() == ErrorKind::TimedOut => return None,
            scanned => scanned.unwrap_or_else(Report::unseen),
        };
        if let Some(Err(error)) = clamd {
            report.add_gap(
                WHOLE.to_owned(),
                format_args!("clamd can't be reached: {error}; start it, and rescan"),
            );
        }
        Some(report)
    }

    pub fn preview(&mut self, path: &Path) -> io::Result<Preview> {
        self.worker.ask(&ScanJob::Preview, &[File::open(path)?.as_fd()])
    }

    pub fn redact(&mut self, subject: Subject, path: &Path, copy: &File) -> io::Result<Redacted> {
        self.worker.ask(&ScanJob::Redact(subject), &[File::open(path)?.as_fd(), copy.as_fd()])
    }
}

/// The worker can't connect to anything itself.
#[allow(
    clippy::disallowed_methods,
    reason = "the operator named clamd, and no sandbox chose any of that name"
)]
fn connect(clamd: &Clamd, policy_folder: &Path) -> io::Result<OwnedFd> {
    let place = match clamd {
        Clamd::Socket(path) => return UnixStream::connect(policy_folder.join(path)).map(Into::into),
        Clamd::Tcp(place) => place,
    };
    let own = OwnAddresses::default();
    let mut connected = Err(ErrorKind::NotFound.into());
    for address in place.to_string().to_socket_addrs()? {
        connected = connected.or_else(|_: io::Error| {
            let address = Guard::for_operator(&own).vet(address).map_err(io::Error::other)?;
            TcpStream::connect_timeout(&address.get(), CLAMD_CONNECT_TIMEOUT)
        });
    }
    connected.map(Into::into)
}

/// A handle on a confined process that copies files to one destination.
pub struct Releaser {
    /// As the operator wrote it.
    folder: Option<PathBuf>,
    worker: Worker,
}

impl Releaser {
    pub fn to_folder(folder: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        Ok(Self {
            worker: Worker::new(WorkerSetup::ReleaseToFolder(folder.canonicalize()?), None),
            folder: Some(folder.to_owned()),
        })
    }

    pub fn to_bucket(
        terms: &UploadPolicy,
        release_destination: &str,
        host_network: HostNetworkConfig,
        secrets: Secrets,
    ) -> Self {
        let setup = WorkerSetup::ReleaseToBucket {
            policy: terms.text.clone(),
            release_destination: release_destination.to_owned(),
            host_network: Box::new(host_network),
            secrets,
        };
        Self { folder: None, worker: Worker::new(setup, None) }
    }

    /// Returns the copy's path, or its `s3://` address.
    pub fn release(&mut self, release_file: &ReleaseFile, path: &Path) -> io::Result<String> {
        let place: String = self.worker.ask(release_file, &[File::open(path)?.as_fd()])?;
        Ok(self
            .folder
            .as_ref()
            .map_or(place.clone(), |folder| folder.join(place).to_string_lossy().into_owned()))
    }
}

/// Its process is started for the first job, and ends with this.
struct Worker {
    setup: WorkerSetup,
    timeout: Option<Duration>,
    process: Option<(Channel, Child)>,
}

impl Worker {
    fn new(setup: WorkerSetup, timeout: Option<Duration>) -> Self {
        Self { setup, timeout, process: None }
    }

    fn ask<T: DeserializeOwned>(&mut self, job: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<T> {
        let error = match self.exchange(job, files) {
            Ok(answer) => return answer.map_err(io::Error::other),
            Err(error) => error,
        };
        let ending = self.stop().map(|status| format!(" ({status})")).unwrap_or_default();
        let kind = if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut } else { ErrorKind::Other };
        Err(io::Error::new(
            kind,
            match (error.kind(), self.timeout) {
                (ErrorKind::WouldBlock, Some(limit)) => {
                    format!("the scan took over {limit:?}; raise scan.timeout")
                }
                (ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset, _) => {
                    format!("the worker died{ending}")
                }
                _ => format!("the worker failed: {error}"),
            },
        ))
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        job: &impl Serialize,
        files: &[BorrowedFd<'_>],
    ) -> io::Result<WorkerResult<T>> {
        let is_new = self.process.is_none();
        let (channel, _) = match &mut self.process {
            Some(process) => process,
            absent => absent.insert(Channel::spawn(&[COMMAND])?),
        };
        if is_new {
            channel.send(&self.setup, &[])?;
            channel.receive_within::<WorkerResult<()>>(MAX_ANSWER_BYTES)?.map_err(io::Error::other)?;
        }
        channel.stream().set_read_timeout(self.timeout)?;
        channel.send(job, files)?;
        channel.receive_within(MAX_ANSWER_BYTES)
    }

    fn stop(&mut self) -> Option<std::process::ExitStatus> {
        let (_, mut child) = self.process.take()?;
        child.kill().and_then(|()| child.wait()).ok()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
