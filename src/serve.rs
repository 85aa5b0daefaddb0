//! `up` and `serve`: the brokers on the policy's `[listen]` addresses.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outgate_brokers::ControlSource;
use outgate_control::{
    Actor, Api, ApiAddresses, BadInput, ConfigReloader, Database, Detail, Instance, Kind, Launcher,
    Readiness, Ready, Standing, State,
};
use outgate_fence::{Channel, Socket};
use outgate_policy::{DEFAULT_PROFILE, Listen};
use outgate_trace::{Role, SandboxId};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::cli::{self, DEFAULT_INSTANCE, SandboxOptions, Serve, Up};
use crate::config::ListenerPlan;
use crate::config_reader::ListenerBinder;
use crate::launch_builder::LaunchBuilder;
use crate::lockfile_review::Watched;
use crate::settings::Settings;
use crate::{CommandResult, output};

pub(crate) const SIGNALS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];
const READY_INTERVAL: Duration = Duration::from_millis(50);

/// The brokers of one `up`.
pub(crate) struct Serving {
    pub(crate) launcher: Launcher,
    pub(crate) place: Endpoints,
    pub(crate) ready: Ready,
    reloader: Arc<ConfigReloader>,
}

/// Where an instance is reached, with the ports that were picked for any port 0.
#[derive(Clone)]
pub(crate) struct Endpoints {
    pub(crate) brokers: Listen<Vec<SocketAddr>>,
    api: ApiAddresses,
    instance: String,
    kind: Kind,
    id: SandboxId,
}

pub(crate) fn up(settings: &Settings, options: &Up) -> Result<CommandResult> {
    let signals = Signals::new(SIGNALS)?;
    let (file, state) = (settings.read_policy()?, settings.create_state()?);
    let builder = LaunchBuilder::new(
        settings,
        (&file, &state),
        whom(options.id.as_ref(), &options.sandbox)?,
        &options.sandbox,
    )?;
    let instance = match (&options.instance, builder.kind) {
        (None, Kind::Up) => Instance::passing(&state)?,
        (name, _) => Instance::named(&state, name.as_ref().map_or(DEFAULT_INSTANCE, SandboxId::as_str))?,
    };
    let (as_json, waiting) = (settings.json, signals.handle());
    let serving = start(&builder, &state, instance, move |ready, place| match ready {
        Some(ready) if as_json => place.announce(true, ready),
        Some(_) => {}
        None => waiting.close(),
    })?;
    let watched = Watched::begin(&state, &builder)?;
    serving.place.announce(settings.json, &serving.ready);

    await_the_end(signals, &serving.reloader);
    serving.launcher.close(builder.closing_digests()())?;
    watched.end(settings)?;
    match builder.kind {
        Kind::Up => {
            crate::summary::print(settings, &state, &builder.id, "stopped", Detail::new(), &[]).map(drop)?
        }
        _ if settings.json => {}
        _ => output::note("stopped; the sandboxes that were open are paused until the next `up`"),
    }
    Ok(CommandResult::Yes)
}

/// The command `ready`.
pub(crate) fn ready(settings: &Settings, options: &cli::Ready) -> Result<CommandResult> {
    let state = settings.read_state()?;
    let started = Instant::now();
    loop {
        let readiness = Readiness::of(&state, options.instance.as_str());
        if readiness.ok || started.elapsed() >= options.wait {
            if settings.json {
                output::json(&readiness)?;
            }
            readiness.troubles.iter().for_each(output::note);
            return Ok(if readiness.ok { CommandResult::Yes } else { CommandResult::No });
        }
        std::thread::sleep(READY_INTERVAL);
    }
}

/// An appliance has a trace of its own, under an ID that is made for it.
fn whom(id: Option<&SandboxId>, options: &SandboxOptions) -> Result<(Kind, SandboxId)> {
    if let Some(id) = id {
        return Ok((Kind::Up, id.clone()));
    }
    if options.pins.choice.profile != DEFAULT_PROFILE
        || !options.pins.lockfiles.is_empty()
        || !options.labels.is_empty()
    {
        bail!(BadInput(
            "--profile, --lockfile and --label are about one sandbox; add --sandbox ID, or give them to `outgate sandbox open`".to_owned()
        ));
    }
    Ok((Kind::Appliance, format!("up-{}", SandboxId::generate()?).parse().map_err(anyhow::Error::msg)?))
}

/// SIGHUP reloads the policy, unless it is the terminal that has gone.
fn await_the_end(mut signals: Signals, reloader: &ConfigReloader) {
    let had_terminal = std::io::stderr().is_terminal();
    for _ in signals
        .forever()
        .take_while(|signal| *signal == SIGHUP && had_terminal == std::io::stderr().is_terminal())
    {
        match reloader.reload(&Actor { operator: "SIGHUP".to_owned(), note: None }) {
            Ok(reloaded) => crate::policy::report_reload(&reloaded),
            Err(error) => {
                output::error(&error);
                output::note("the policy was not reloaded");
            }
        }
    }
}

pub(crate) fn start(
    builder: &LaunchBuilder<'_>,
    state: &State,
    instance: Instance,
    on_change: impl Fn(Option<&Ready>, &Endpoints) + Send + 'static,
) -> Result<Serving> {
    outgate_fence::keep_descriptors_private()?;
    let (mut listeners, mut descriptors) =
        (ListenerPlan::of_listen(builder.file, &builder.contents.profiles)?, Vec::new());
    for sockets in listeners.sockets.each_mut() {
        descriptors.extend(
            bind(sockets)
                .map_err(|error| BadInput(format!("{error}; free that address, or change [listen]")))?,
        );
    }
    let (reloader, place) =
        open_reloader(builder, (state, &instance), (listeners, descriptors), ListenerBinder::OnTheHost)?;
    let known = place.clone();
    let (launcher, ready) =
        Launcher::start(reloader.clone(), instance, Vec::new(), move |ready| on_change(ready, &known))?;
    Ok(Serving { launcher, place, ready, reloader })
}

fn open_reloader(
    builder: &LaunchBuilder<'_>,
    (state, instance): (&State, &Instance),
    (listeners, descriptors): (ListenerPlan, Vec<OwnedFd>),
    binder: ListenerBinder,
) -> Result<(Arc<ConfigReloader>, Endpoints)> {
    check_resumable(state, &builder.id)?;
    let api = Api::bind(state, instance, &builder.file.policy, builder.file.folder())?;
    let place = Endpoints {
        brokers: tcp_addresses(&listeners.sockets),
        api: api.addresses.clone(),
        instance: instance.name.clone(),
        kind: builder.kind,
        id: builder.id.clone(),
    };
    let for_operators = Vec::from_iter(place.api.listen.into_iter().chain(place.api.monitor));
    let reloader = builder.reloader(
        builder.launch(state, &instance.name, listeners, &for_operators)?,
        descriptors,
        binder,
    )?;
    api.serve(&reloader).map(|()| (reloader, place))
}

fn tcp_addresses(sockets: &Listen<Vec<Socket>>) -> Listen<Vec<SocketAddr>> {
    sockets.map(|sockets| {
        sockets
            .iter()
            .filter(|socket| matches!(socket, Socket::Tcp(_)))
            .filter_map(|socket| socket.address())
            .collect()
    })
}

/// Fills in the ports that the kernel picks. The resolver's TCP socket takes the port of the UDP
/// one before it, which may already be in use for TCP, so that case gets a few tries.
fn bind(sockets: &mut [Socket]) -> std::io::Result<Vec<OwnedFd>> {
    let attempt = || {
        let mut bound: Vec<(Socket, OwnedFd)> = Vec::new();
        for wanted in sockets.iter().copied() {
            let wanted =
                if let Some((Socket::Udp(twin), _)) = bound.last() { Socket::Tcp(*twin) } else { wanted };
            let descriptor = wanted.bind()?;
            let address = SocketAddr::try_from(rustix::net::getsockname(&descriptor)?)?;
            bound.push((
                if matches!(wanted, Socket::Udp(_)) { Socket::Udp(address) } else { Socket::Tcp(address) },
                descriptor,
            ));
        }
        std::io::Result::Ok(bound)
    };
    let (actual, descriptors): (Vec<_>, _) =
        (0..9).fold(attempt(), |bound, _| bound.or_else(|_| attempt()))?.into_iter().unzip();
    sockets.copy_from_slice(&actual);
    Ok(descriptors)
}

/// Going on would sign whatever was added to the trace while it lay sealed.
fn check_resumable(state: &State, id: &SandboxId) -> Result<()> {
    let record = Database::look_up(state, id)?;
    if let Some(record) = record.filter(|record| record.status == Standing::Paused)
        && crate::trace::is_altered(state, id, Some(&record))?
    {
        bail!(BadInput(format!(
            "the trace of {id} was altered while it was stopped; see `outgate trace verify {id}`, and use a new ID"
        )));
    }
    Ok(())
}

impl Endpoints {
    fn announce(&self, as_json: bool, ready: &Ready) {
        let Self { brokers, api, instance, kind, id } = self;
        let sandbox = Some(id).filter(|_| *kind == Kind::Up);
        if as_json {
            // Whoever waited for this line may have stopped reading, and the sandboxes still need us.
            _ = output::json(&json!({
                "ready": true,
                "pids": ready.pids,
                "sandbox": sandbox,
                "trace": id,
                "instance": instance,
                "listen": brokers,
                "api": api,
            }));
            return;
        }
        output::note(match sandbox {
            Some(id) => format!("ready; every client is sandbox {id}. `outgate env` prints their settings."),
            None => {
                format!("ready for `outgate sandbox open`. Unknown clients are recorded in the trace {id}.")
            }
        });
        let show =
            |name: &str, places: Vec<String>| output::aside(format_args!("  {name:14} {}", places.join(" ")));
        for (role, addresses) in Role::BROKERS.iter().zip(brokers.each()) {
            show(role.name(), addresses.iter().map(SocketAddr::to_string).collect());
        }
        let remote = api.listen.map(|address| format!("https://{address}"));
        show("api", [api.socket.display().to_string()].into_iter().chain(remote).collect());
        api.monitor.into_iter().for_each(|address| show("monitor", vec![format!("http://{address}")]));
    }
}

pub(crate) fn role(settings: &Settings, options: &Serve) -> Result<CommandResult> {
    let (role, instance) = (options.role, options.instance.as_str());
    let parent = options.supervised.then(|| Channel::inherited(role.name())).transpose()?;
    let run: fn(ControlSource) -> std::io::Result<()> = match role {
        Role::Control => {
            return parent
                .map_or_else(|| control_alone(settings, options), outgate_control::run_for_launcher)
                .map(|()| CommandResult::Yes);
        }
        Role::DnsResolver => outgate_brokers::run::<outgate_dns_resolver::DnsResolver>,
        Role::PkgBroker => outgate_brokers::run::<outgate_pkg_broker::PkgBroker>,
        Role::FetchBroker => outgate_brokers::run::<outgate_fetch_broker::FetchBroker>,
        Role::UploadBroker => outgate_brokers::run::<outgate_upload_broker::UploadBroker>,
    };
    if let Some(parent) = parent {
        // `control` has been told of a failure, and reports it once.
        return Ok(if run(ControlSource::Parent(parent)).is_ok() {
            CommandResult::Yes
        } else {
            CommandResult::Exit(crate::OWN_FAILURE)
        });
    }
    // In a container of its own it sees only its own folders.
    let state = settings.read_state()?;
    let state = if state.evidence().folder(role).is_dir() && state.instances().is_dir() {
        state
    } else {
        settings.create_state()?
    };
    share_with_the_group(&state);
    let (listener, _lock) = Instance::listen(&state, instance, role)?;
    output::note(format_args!(
        "{role} starts once `outgate serve control` runs with the same state folder and instance"
    ));
    run(ControlSource::Socket(listener))?;
    Ok(CommandResult::Yes)
}

fn share_with_the_group(state: &State) {
    if outgate_trace::is_shared(&state.instances()) {
        rustix::process::umask(rustix::fs::Mode::RWXO);
    }
}

fn control_alone(settings: &Settings, options: &Serve) -> Result<()> {
    let signals = Signals::new(SIGNALS)?;
    let (file, state) = (settings.read_policy()?, settings.create_state()?);
    share_with_the_group(&state);
    if file.policy.listen.all().any(|address| address.port() == 0) {
        bail!(BadInput(
            "brokers that are started one by one need fixed ports; replace each port 0 in [listen]"
                .to_owned()
        ));
    }
    let instance = Instance::named(&state, options.instance.as_str())?;
    let builder = LaunchBuilder::new(
        settings,
        (&file, &state),
        whom(options.id.as_ref(), &options.sandbox)?,
        &options.sandbox,
    )?;
    let listeners = (ListenerPlan::of_listen(&file, &builder.contents.profiles)?, Vec::new());
    let (reloader, place) = open_reloader(&builder, (&state, &instance), listeners, ListenerBinder::Fixed)?;
    let (watched, digests) = (Watched::begin(&state, &builder)?, builder.closing_digests());
    output::note("control is waiting for the four brokers; start each with `outgate serve ROLE`");
    let reloading = reloader.clone();
    let until = move || {
        await_the_end(signals, &reloading);
        digests()
    };
    let served = outgate_control::run_alone(&reloader, |ready| place.announce(settings.json, &ready), until);
    served.and(watched.end(settings))
}
