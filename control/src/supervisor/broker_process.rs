//! The supervisor's record of one broker's process: the child, its link, and when to restart it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use outgate_fence::Channel;
use outgate_link::{Report, Rules, Snapshot, ToBroker};
use outgate_policy::Listen;
use outgate_trace::{Role, SandboxId};

use super::broker_link::Link;
use super::kill_switch::KillSwitch;
use crate::backoff::Backoff;
use crate::supervisor::LoopEvent;
use crate::{Instance, Launch};

const FIRST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Absent { until: Instant },
    Starting,
    Serving,
    Closed,
}

pub(crate) struct BrokerProcess {
    pub(crate) role: Role,
    pub(crate) phase: Phase,
    /// `None` for a broker that something else starts, and that binds its own.
    sockets: Option<Vec<Arc<OwnedFd>>>,
    process_lookup: Option<Arc<OwnedFd>>,
    /// Whether the process that is there now was confined to make no connection.
    pub(crate) is_offline: bool,
    /// It is being replaced on purpose, so its loss is no failure.
    pub(crate) is_dismissed: bool,
    /// Whether it has been told to end.
    pub(crate) is_ending: bool,
    pub(crate) last_report: Report,
    pub(crate) link: Option<Arc<Link>>,
    /// Whether the last link ended with a broker that hung, and that `control` can't kill.
    was_hung: bool,
    backoff: Backoff,
}

pub(crate) fn for_role<T>(values: &Listen<T>, role: Role) -> &T {
    match role {
        Role::DnsResolver => &values.dns,
        Role::PkgBroker => &values.packages,
        Role::UploadBroker => &values.upload,
        Role::FetchBroker | Role::Control => &values.fetch,
    }
}

impl BrokerProcess {
    pub(crate) fn new(role: Role, sockets: Option<Vec<OwnedFd>>, process_lookup: Option<OwnedFd>) -> Self {
        Self {
            role,
            phase: Phase::Absent { until: Instant::now() },
            sockets: sockets.map(shared),
            process_lookup: process_lookup.map(Arc::new),
            is_offline: true,
            is_dismissed: false,
            is_ending: false,
            last_report: Report::default(),
            link: None,
            was_hung: false,
            backoff: Backoff::new(FIRST_PAUSE),
        }
    }

    pub(crate) fn is_supervised(&self) -> bool {
        self.sockets.is_some()
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        self.link.as_ref()?.pid
    }

    /// Starts the broker, or connects to it.
    pub(crate) fn connect(&mut self, launch: &Launch, loop_events: Sender<LoopEvent>) -> io::Result<()> {
        let name = self.role.name();
        let (channel, child) = if self.is_supervised() {
            Channel::spawn(&["serve", name, "--supervised"]).map(|(channel, child)| (channel, Some(child)))?
        } else {
            (Instance::connect(&launch.state, &launch.instance, name)?.into(), None)
        };
        // Without one, as on a full disk, a stop waits for a hung `control` to be replaced.
        let stop_pipe = crate::stop_pipe::create(&launch.state, &launch.instance, self.role).ok();
        self.link = Some(Link::open(self.role, channel, child, stop_pipe, self.was_hung, loop_events)?);
        self.phase = Phase::Starting;
        self.is_dismissed = false;
        self.is_ending = false;
        Ok(())
    }

    pub(crate) fn is_present(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Serving)
    }

    pub(crate) fn is_hung(&self) -> bool {
        self.link.as_ref().map_or(self.was_hung, |link| link.is_hung())
    }

    pub(crate) fn brief(&mut self, snapshot: Snapshot, switch: &KillSwitch) {
        self.is_offline = snapshot.is_offline;
        let snapshot = Snapshot { has_process_lookup: self.process_lookup.is_some(), ..snapshot };
        let descriptors = self.sockets.iter().flatten().chain(&self.process_lookup).cloned().collect();
        if let Some(link) = &self.link {
            switch.brief(self.role, link, snapshot, descriptors);
        }
    }

    pub(crate) fn keep_sockets(&mut self, sockets: Vec<OwnedFd>) {
        self.sockets = self.sockets.as_ref().map(|_| shared(sockets));
    }

    pub(crate) fn reload(&self, rules: Rules, switched: Option<(SandboxId, outgate_link::SandboxRules)>) {
        self.send_with(ToBroker::Reload(Box::new(rules), switched), self.sockets.clone().unwrap_or_default());
    }

    pub(crate) fn send(&self, message: impl Into<Arc<ToBroker>>) {
        self.send_with(message, Vec::new());
    }

    pub(crate) fn send_with(&self, message: impl Into<Arc<ToBroker>>, descriptors: Vec<Arc<OwnedFd>>) {
        if let Some(link) = &self.link {
            link.send(message, descriptors);
        }
    }

    /// Has the broker replaced, which is no failure of it.
    pub(crate) fn dismiss(&mut self) {
        self.is_dismissed = true;
        self.backoff = Backoff::new(FIRST_PAUSE);
        for link in self.link.iter() {
            link.disconnect();
        }
    }

    pub(crate) fn serving(&mut self) {
        self.phase = Phase::Serving;
        self.backoff.started();
    }

    /// For a link that has been lost, or could not be made.
    pub(crate) fn vacate(&mut self) {
        if self.phase != Phase::Closed {
            self.phase = Phase::Absent { until: Instant::now() + self.backoff.next_pause() };
        }
        self.was_hung = self.link.take().is_some_and(|link| link.is_hung());
        self.last_report = Report::default();
    }
}

pub(crate) fn shared(descriptors: Vec<OwnedFd>) -> Vec<Arc<OwnedFd>> {
    descriptors.into_iter().map(Arc::new).collect()
}

impl Drop for BrokerProcess {
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            link.end();
        }
    }
}
