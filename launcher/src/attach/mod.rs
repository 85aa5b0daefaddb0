//! `attach`: the brokers as the network of a sandbox that something else started.

mod target;
mod trust_store;

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use outgate_control::{Actor, Database, Instance, Kind, KnownBy, SandboxStatus, State};
use outgate_link::Steering;
use outgate_trace::{Detail, LogError, SandboxId, field};
use serde_json::{Value, json};
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;

use self::target::{Ending, Listeners, Target};
use crate::config::launch_builder::LaunchBuilder;
use crate::config::reader::ListenerBinder;
use crate::config::reloader::ConfigReloader;
use crate::control_process::Launcher;
use crate::lockfile_review::Watched;
use crate::network::Network;
use crate::open::{OpenRequest, open_on};
use crate::options::{Attach, SandboxOptions};
use crate::receipt::ReceiptDestination;
use crate::settings::{PolicyFile, Settings, actor};
use crate::trust::Roots;
use crate::{CommandResult, console};

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// An `up` that has been restarted has the sandbox's sockets again within this.
const HOLD_INTERVAL: Duration = Duration::from_secs(1);

enum AttachEvent {
    Signal(i32),
    /// An operator has closed it.
    Closed,
}

struct Attachment<'a> {
    settings: &'a Settings,
    options: &'a Attach,
    file: PolicyFile,
    state: State,
    id: SandboxId,
    target: Target,
    news: Receiver<AttachEvent>,
}

pub fn run(settings: &Settings, options: &Attach) -> Result<CommandResult> {
    outgate_fence::keep_descriptors_private()?;
    let ((tell, news), mut signals) = (mpsc::channel(), Signals::new(crate::up::SIGNALS)?);
    let file = settings.read_policy()?;
    let target = Target::find(options)?;
    let state = settings.create_state()?;
    let id = options.id.clone().map_or_else(SandboxId::generate, Ok)?;
    let receipt = options.receipt.as_deref().map(ReceiptDestination::open).transpose()?;
    let passing_on = tell.clone();
    std::thread::Builder::new().spawn(move || {
        signals.forever().for_each(|signal| _ = passing_on.send(AttachEvent::Signal(signal)))
    })?;

    let mut attachment = Attachment { settings, options, file, state, id, target, news };
    let ending = match &options.instance {
        Some(instance) => attachment.through(instance)?,
        None => attachment.alone(tell)?,
    };
    let Attachment { state, id, .. } = &attachment;
    receipt.map_or(Ok(()), |place| place.write(state, id))?;
    crate::summary::print(settings, state, id, &ending.words(), ending.detail(), &[])?;
    Ok(if matches!(ending, Ending::Exposed(_)) { CommandResult::No } else { CommandResult::Yes })
}

impl Attachment<'_> {
    fn alone(&mut self, tell: Sender<AttachEvent>) -> Result<Ending> {
        let file = self.file.clone();
        let state = self.state.clone();
        let builder = LaunchBuilder::new(
            self.settings,
            &file,
            &state,
            Kind::Attach,
            self.id.clone(),
            &self.options.sandbox,
        )?;
        let network = Network::default();
        let mut listeners = network.listeners([&*builder.profile]);
        let advertise = listeners.advertised(&file.policy, Kind::Attach);
        let Listeners { descriptors, gateway } = self.target.listen(&mut listeners, &file.policy)?;

        let instance = Instance::passing(&state)?;
        let mut launch = builder.launch(&state, &instance.name, listeners, &[])?;
        (launch.config.advertise, launch.has_process_lookups) = (advertise, self.options.processes);
        let expires = self
            .options
            .ttl
            .and_then(|ttl| std::time::SystemTime::now().checked_add(ttl))
            .map(outgate_trace::timestamp);
        launch.detail.set(field::ATTACHED, self.target.name.as_str());
        launch.detail.set(field::EXPIRES, expires);
        launch.detail.set(field::NAMESPACE, self.target.namespace_number());
        let process_lookups =
            crate::run::process_lookups(self.target.process.filter(|_| self.options.processes))?;
        let reloader = builder.reloader(launch, descriptors, ListenerBinder::Attached(gateway, network))?;
        let on_change = move |ready: Option<&_>| _ = ready.is_none().then(|| tell.send(AttachEvent::Closed));
        let (launcher, ready) = Launcher::start(reloader.clone(), instance, process_lookups, on_change)?;

        let watched = Watched::begin(&state, &builder)?;
        self.announce(json!(ready.pids))?;
        let ending = self.wait(self.options.ttl, Some(&reloader), || Ok(true))?;
        launcher.close(ending.detail().merged(builder.closing_digests()()))?;
        watched.end(self.settings).map(|()| ending)
    }

    /// It has the ports of every profile, since no more can be added after a switch.
    fn through(&mut self, instance: &SandboxId) -> Result<Ending> {
        let policy = self.file.policy.clone();
        let state = self.state.clone();
        let id = self.id.clone();
        let SandboxOptions { pins, task, .. } = &self.options.sandbox;
        let own = task.with_profile(&pins.choice.profile).under(&policy).ok();
        let profiles = policy.profiles.values().chain(&own);
        let mut listeners = Network::default().listeners(profiles.map(|profile| &**profile));
        let advertise = listeners.advertised(&policy, Kind::Attach);
        let Listeners { descriptors, .. } = self.target.listen(&mut listeners, &policy)?;
        let known_by = KnownBy::Sockets(Box::new(Steering {
            sockets: listeners.sockets,
            advertise,
            fetch_listeners: listeners.fetch,
        }));
        let asked = OpenRequest {
            id: Some(id.clone()),
            options: &self.options.sandbox,
            ttl: self.options.ttl,
            addresses: Vec::new(),
            known_by,
            detail: Detail::default().with(field::NAMESPACE, self.target.namespace_number()),
        };
        open_on(self.settings, instance, asked, |_| Ok(()))?;

        let hold = || outgate_control::hold_attached(&state, instance.as_str(), &id, &descriptors);
        hold()?;
        self.announce(json!({}))?;
        let interval = HOLD_INTERVAL.min(policy.limits.lease_timeout / 5);
        let mut last_held = Instant::now();
        let is_open = || {
            let is_due = last_held.elapsed() >= interval;
            last_held = if is_due { Instant::now() } else { last_held };
            // While the `up` is away the sandbox is paused, and its clients wait in the sockets' queues.
            Ok(!is_due || hold().is_ok() || Database::require(&state, &id)?.status != SandboxStatus::Closed)
        };
        let ending = self.wait(self.options.ttl, None, is_open)?;
        outgate_control::close(&state, &id, &actor(Some(format!("it {}", ending.words())))).map(|_| ending)
    }

    fn announce(&mut self, pids: Value) -> Result<()> {
        let has_settings = self.target.give_settings(Roots::read(&self.file, &self.state)?);
        match self.settings.json {
            // Whoever waited for this line may have stopped reading, and the sandbox still needs us.
            true => {
                console::json(
                    &json!({ "ready": true, "sandbox": self.id, "pids": pids, "files_replaced": has_settings }),
                ).or_log("the sandbox's ID was not printed");
            }
            false => console::note(format_args!("ready; {} is the sandbox {}", self.target.name, self.id)),
        }
        Ok(())
    }

    fn wait(
        &mut self,
        ttl: Option<Duration>,
        reloader: Option<&ConfigReloader>,
        mut is_open: impl FnMut() -> Result<bool>,
    ) -> Result<Ending> {
        let started = Instant::now();
        loop {
            let ending = match (self.news.recv_timeout(LOOK_INTERVAL), reloader) {
                (Ok(AttachEvent::Signal(SIGHUP)), Some(reloader)) => {
                    let reloaded = reloader.reload(&Actor { operator: "SIGHUP".to_owned(), note: None });
                    reloaded.map_or_else(
                        |error| console::error(&error),
                        |reloaded| crate::console::report_reload(&reloaded),
                    );
                    None
                }
                (Ok(AttachEvent::Signal(_)), _) => Some(Ending::Signalled),
                (Ok(AttachEvent::Closed), _) => Some(Ending::Closed),
                _ if ttl.is_some_and(|ttl| started.elapsed() >= ttl) => Some(Ending::Expired),
                _ if !is_open()? => Some(Ending::Closed),
                _ => self.target.ending(),
            };
            if let Some(ending) = ending {
                self.target.restore_trust_store();
                return Ok(ending);
            }
        }
    }
}

impl Ending {
    fn words(&self) -> String {
        match self {
            Self::Ended => "ended".to_owned(),
            Self::Exposed(way) => format!("was let go, because it now has another way out, by {way}"),
            Self::Expired => "lost its network at its --ttl".to_owned(),
            Self::Signalled => "was detached".to_owned(),
            Self::Closed => "was closed".to_owned(),
        }
    }

    fn detail(&self) -> Detail {
        let exposed = if let Self::Exposed(way) = self { Some(way) } else { None };
        Detail::default()
            .with(field::TIMED_OUT, matches!(self, Self::Expired))
            .with(field::EXPOSED, exposed.cloned())
    }
}
