//! `up` and `serve control`: the brokers on the policy's `[listen]` addresses.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::{Actor, BadInput, Database, Instance, Kind, Ready, SandboxStatus, State};
use outgate_fence::Socket;
use outgate_policy::{DEFAULT_PROFILE, Listen};
use outgate_trace::{Detail, LogError, Role, SandboxId};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::api::{Api, ApiAddresses};
use crate::config::ListenerPlan;
use crate::config::launch_builder::LaunchBuilder;
use crate::config::reader::ListenerBinder;
use crate::config::reloader::ConfigReloader;
use crate::control_process::Launcher;
use crate::lockfile_review::Watched;
use crate::options::{DEFAULT_INSTANCE, SandboxOptions, Serve, Up};
use crate::settings::Settings;
use crate::{CommandResult, console};

pub(crate) const SIGNALS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

/// The brokers of one `up`.
pub struct Serving {
    pub launcher: Launcher,
    pub endpoints: Endpoints,
    pub ready: Ready,
    reloader: Arc<ConfigReloader>,
}

/// Where an instance is reached, with the ports that were picked for any port 0.
#[derive(Clone)]
pub struct Endpoints {
    pub brokers: Listen<Vec<SocketAddr>>,
    tls: Listen<Option<SocketAddr>>,
    api: ApiAddresses,
    instance: String,
    kind: Kind,
    id: SandboxId,
}

pub fn up(settings: &Settings, options: &Up) -> Result<CommandResult> {
    let signals = Signals::new(SIGNALS)?;
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let (kind, id) = kind_and_id(options.id.as_ref(), &options.sandbox)?;
    let builder = LaunchBuilder::new(settings, &file, &state, kind, id, &options.sandbox)?;
    let instance = match (&options.instance, builder.kind) {
        (None, Kind::Up) => Instance::passing(&state)?,
        (name, _) => Instance::named(&state, name.as_ref().map_or(DEFAULT_INSTANCE, SandboxId::as_str))?,
    };
    let as_json = settings.json;
    let waiting = signals.handle();
    let serving = start(&builder, &state, instance, move |ready, endpoints| match ready {
        Some(ready) if as_json => endpoints.announce(true, ready),
        Some(_) => {}
        None => waiting.close(),
    })?;
    let watched = Watched::begin(&state, &builder)?;
    serving.endpoints.announce(settings.json, &serving.ready);

    await_the_end(signals, &serving.reloader);
    serving.launcher.close(builder.closing_digests()())?;
    watched.end(settings)?;
    match builder.kind {
        Kind::Up => crate::summary::print(settings, &state, &builder.id, "stopped", Detail::default(), &[])
            .map(drop)?,
        _ if settings.json => {}
        _ => console::note("stopped; the sandboxes that were open are paused until the next `up`"),
    }
    Ok(CommandResult::Yes)
}

/// An appliance has a trace of its own, under an ID that is made for it.
fn kind_and_id(id: Option<&SandboxId>, options: &SandboxOptions) -> Result<(Kind, SandboxId)> {
    if options.recording.is_made() {
        bail!(BadInput("--record and --replay are for `run`, `attach` and `sandbox open`".to_owned()));
    }
    if let Some(id) = id {
        return Ok((Kind::Up, id.clone()));
    }
    if options.pins.choice.profile != DEFAULT_PROFILE
        || !options.pins.lockfiles.is_empty()
        || !options.labels.is_empty()
        || !options.task.with_profile("").task.is_empty()
    {
        bail!(BadInput(
            "--profile, --allow, --lockfile and --label are about one sandbox; add --sandbox ID, or give them to `outgate sandbox open`".to_owned()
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
            Ok(reloaded) => crate::console::report_reload(&reloaded),
            Err(error) => {
                console::error(&error);
                console::note("the policy was not reloaded");
            }
        }
    }
}

pub fn start(
    builder: &LaunchBuilder<'_>,
    state: &State,
    instance: Instance,
    on_change: impl Fn(Option<&Ready>, &Endpoints) + Send + 'static,
) -> Result<Serving> {
    outgate_fence::keep_descriptors_private()?;
    let mut listeners = ListenerPlan::of_listen(builder.file, &builder.contents.profiles)?;
    let mut descriptors = Vec::new();
    for sockets in listeners.sockets.each_mut() {
        descriptors.extend(
            bind(sockets)
                .map_err(|error| BadInput(format!("{error}; free that address, or change [listen]")))?,
        );
    }
    let (reloader, endpoints) =
        open_reloader(builder, state, &instance, listeners, descriptors, ListenerBinder::OnTheHost)?;
    let known = endpoints.clone();
    let (launcher, ready) =
        Launcher::start(reloader.clone(), instance, Vec::new(), move |ready| on_change(ready, &known))?;
    Ok(Serving { launcher, endpoints, ready, reloader })
}

fn open_reloader(
    builder: &LaunchBuilder<'_>,
    state: &State,
    instance: &Instance,
    listeners: ListenerPlan,
    descriptors: Vec<OwnedFd>,
    binder: ListenerBinder,
) -> Result<(Arc<ConfigReloader>, Endpoints)> {
    check_resumable(state, &builder.id)?;
    let api = Api::bind(state, instance, &builder.file.policy, builder.file.folder())?;
    let endpoints = Endpoints {
        brokers: tcp_addresses(&listeners.sockets),
        tls: listeners
            .sockets
            .map(|sockets| sockets.iter().find(|socket| matches!(socket, Socket::Tls(_)))?.address()),
        api: api.addresses.clone(),
        instance: instance.name.clone(),
        kind: builder.kind,
        id: builder.id.clone(),
    };
    let for_operators = Vec::from_iter(endpoints.api.listen.into_iter().chain(endpoints.api.monitor));
    let reloader = builder.reloader(
        builder.launch(state, &instance.name, listeners, &for_operators)?,
        descriptors,
        binder,
    )?;
    api.serve(&reloader).map(|()| (reloader, endpoints))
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
                match wanted {
                    Socket::Udp(_) => Socket::Udp(address),
                    Socket::Tls(_) => Socket::Tls(address),
                    _ => Socket::Tcp(address),
                },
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
    if let Some(record) = record.filter(|record| record.status == SandboxStatus::Paused)
        && is_altered(state, id, &record)?
    {
        bail!(BadInput(format!(
            "the trace of {id} was altered while it was stopped; see `outgate trace verify {id}`, and use a new ID"
        )));
    }
    Ok(())
}

impl Endpoints {
    fn announce(&self, as_json: bool, ready: &Ready) {
        let Self { brokers, tls, api, instance, kind, id } = self;
        let sandbox = Some(id).filter(|_| *kind == Kind::Up);
        if as_json {
            // Whoever waited for this line may have stopped reading, and the sandboxes still need us.
            console::json(&json!({
                "ready": true,
                "pids": ready.pids,
                "sandbox": sandbox,
                "trace": id,
                "instance": instance,
                "listen": brokers,
                "tls": tls,
                "api": api,
            }))
            .or_log("the addresses were not printed");
            return;
        }
        console::note(match sandbox {
            Some(id) => format!("ready; every client is sandbox {id}. `outgate env` prints their settings."),
            None => {
                format!("ready for `outgate sandbox open`. Unknown clients are recorded in the trace {id}.")
            }
        });
        let show = |name: &str, places: Vec<String>| {
            console::aside(format_args!("  {name:14} {}", places.join(" ")))
        };
        for ((role, addresses), secure) in Role::BROKERS.iter().zip(brokers.each()).zip(tls.each()) {
            let secure = secure.map(|address| format!("https://{address}"));
            show(role.name(), addresses.iter().map(SocketAddr::to_string).chain(secure).collect());
        }
        let remote = api.listen.map(|address| format!("https://{address}"));
        show("api", [api.socket.display().to_string()].into_iter().chain(remote).collect());
        if let Some(address) = api.monitor {
            show("monitor", vec![format!("http://{address}")]);
        }
    }
}

pub fn share_with_the_group(state: &State) {
    if outgate_trace::is_shared(&state.instances()) {
        rustix::process::umask(rustix::fs::Mode::RWXO);
    }
}

pub fn control_alone(settings: &Settings, options: &Serve) -> Result<()> {
    let signals = Signals::new(SIGNALS)?;
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    share_with_the_group(&state);
    if file.policy.listen.all().any(|address| address.port() == 0) {
        bail!(BadInput(
            "brokers that are started one by one need fixed ports; replace each port 0 in [listen]"
                .to_owned()
        ));
    }
    let instance = Instance::named(&state, options.instance.as_str())?;
    let (kind, id) = kind_and_id(options.id.as_ref(), &options.sandbox)?;
    let builder = LaunchBuilder::new(settings, &file, &state, kind, id, &options.sandbox)?;
    let listeners = ListenerPlan::of_listen(&file, &builder.contents.profiles)?;
    let (reloader, endpoints) =
        open_reloader(&builder, &state, &instance, listeners, Vec::new(), ListenerBinder::Fixed)?;
    let watched = Watched::begin(&state, &builder)?;
    let digests = builder.closing_digests();
    console::note("control is waiting for the four brokers; start each with `outgate serve ROLE`");
    let reloading = reloader.clone();
    let until = move || {
        await_the_end(signals, &reloading);
        digests()
    };
    let served = outgate_control::run_alone(
        reloader.launch(),
        |ready| endpoints.announce(settings.json, &ready),
        until,
    );
    served.and(watched.end(settings))
}

/// Whether a sandbox's trace fails verification with the key in its record.
fn is_altered(state: &State, id: &SandboxId, record: &outgate_control::Record) -> Result<bool> {
    let key =
        record.public_key.parse().map_err(|why| anyhow::anyhow!("the key of the sandbox {id}: {why}"))?;
    let verification =
        outgate_control::verify(state, id, Some(record), &key, outgate_control::Depth::Signed)?;
    Ok(verification.status == outgate_trace::Status::Altered)
}
