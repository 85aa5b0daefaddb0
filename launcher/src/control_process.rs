//! Starts `control` for `run` or `up`, and restarts it if it dies or hangs.
//!
//! It also keeps the listening sockets, so that a client waits through a restart instead of being turned away.

use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use outgate_control::{Backoff, FromControl, Instance, Ready, ToControl};
use outgate_fence::Channel;
use outgate_link::MAX_SILENT_SECONDS;
use outgate_trace::{Detail, LogError};
use parking_lot::Mutex;

use crate::config::reloader::ConfigReloader;

const RESTART_PAUSE: Duration = Duration::from_millis(200);
/// How often `control` may fail once the sandbox is closing, before its trace is left unsealed.
const CLOSING_ATTEMPTS: u32 = 3;

/// The launcher's handle on its `control` process.
pub struct Launcher {
    shared: Arc<Shared>,
    keeper: JoinHandle<Result<()>>,
}

struct Shared {
    reloader: Arc<ConfigReloader>,
    instance: Instance,
    process_lookups: Vec<OwnedFd>,
    link: Mutex<Link>,
}

#[derive(Default)]
struct Link {
    channel: Option<Channel>,
    closing: Option<Detail>,
}

impl Launcher {
    /// Returns once every broker is serving. `on_change` is called each time that is so again, and
    /// with `None` when `control` has ended. `process_lookups` are one for each broker, or none.
    pub fn start(
        reloader: Arc<ConfigReloader>,
        instance: Instance,
        process_lookups: Vec<OwnedFd>,
        on_change: impl Fn(Option<&Ready>) + Send + 'static,
    ) -> Result<(Self, Ready)> {
        let shared = Arc::new(Shared { reloader, instance, process_lookups, link: Mutex::default() });
        let (channel, mut child) = shared.spawn()?;
        let failure = match hear(&channel, &mut child) {
            Some(FromControl::Ready(ready)) => {
                let kept = shared.clone();
                let keeper = thread::Builder::new().spawn(move || {
                    let ended = kept.keep(channel, child, |ready| on_change(Some(ready)));
                    on_change(None);
                    ended
                })?;
                return Ok((Self { shared, keeper }, ready));
            }
            Some(FromControl::Ended(Err(failure))) => failure.into(),
            _ => anyhow!("control died while it was starting"),
        };
        child.wait()?;
        Err(failure)
    }

    /// Records that the command is running, and what the fence was given.
    pub fn started(&self, detail: Detail) {
        self.shared.link.lock().send(&ToControl::Started(detail));
    }

    /// Cuts every stream, records `detail` and seals the trace.
    pub fn close(self, detail: Detail) -> Result<()> {
        let mut link = self.shared.link.lock();
        link.send(&ToControl::Close(detail.clone()));
        link.closing = Some(detail);
        drop(link);
        self.keeper.join().map_err(|_| anyhow!("the thread that watches control panicked"))?
    }
}

/// The next message that is no heartbeat. `None` if `control` has died, or has hung and been killed.
fn hear(channel: &Channel, control: &mut Child) -> Option<FromControl> {
    loop {
        if let Err(error) = channel.await_message(MAX_SILENT_SECONDS) {
            tracing::error!("control has hung: {error}");
            control.kill().or_log("control was not killed");
            return None;
        }
        match channel.receive().ok()? {
            (FromControl::Alive, _) => {}
            (message, _) => return Some(message),
        }
    }
}

impl Link {
    /// A `control` that can't be reached is about to be replaced.
    fn send(&self, message: &ToControl) {
        if let Some(channel) = &self.channel {
            channel.send(message, &[]).or_log("control was not reached");
        }
    }
}

impl Shared {
    fn spawn(&self) -> Result<(Channel, Child)> {
        let (channel, child) = Channel::spawn(&["serve", "control", "--supervised"])?;
        tracing::info!(pid = child.id(), "started control");
        let held = self.reloader.held.lock();
        let sockets = held.sockets.each().into_iter().flatten().chain(&self.process_lookups);
        let descriptors: Vec<_> = sockets.map(AsFd::as_fd).chain([self.instance.lock()]).collect();
        // If it is dead already, the next receive says so.
        channel.send(&held.launch, &descriptors).or_log("control was not reached");
        drop(held);
        let mut link = self.link.lock();
        link.channel = Some(channel.try_clone()?);
        for detail in link.closing.iter() {
            link.send(&ToControl::Close(detail.clone()));
        }
        Ok((channel, child))
    }

    fn keep(&self, mut channel: Channel, mut child: Child, on_restart: impl Fn(&Ready)) -> Result<()> {
        let mut attempts = 0;
        let mut backoff = Backoff::new(RESTART_PAUSE);
        backoff.started();
        loop {
            let ended = loop {
                match hear(&channel, &mut child) {
                    Some(FromControl::Ready(ready)) => {
                        backoff.started();
                        on_restart(&ready);
                    }
                    Some(FromControl::Ended(result)) => break Some(result),
                    Some(FromControl::Alive) | None => break None,
                }
            };
            let status = child.wait()?;
            attempts += u32::from(self.link.lock().closing.is_some());
            match ended {
                Some(Ok(())) => return Ok(()),
                Some(Err(failure)) if attempts > 0 => return Err(failure.into()),
                None if attempts > CLOSING_ATTEMPTS => return Err(anyhow!("control keeps dying ({status})")),
                Some(Err(failure)) => {
                    tracing::error!(
                        "control failed, and no sandbox has a network until it is back: {}",
                        anyhow::Error::from(failure)
                    );
                    thread::sleep(RESTART_PAUSE * 10);
                }
                None => tracing::error!("control died ({status}); restarting it"),
            }
            thread::sleep(backoff.next_pause());
            (channel, child) = self.spawn()?;
        }
    }
}
