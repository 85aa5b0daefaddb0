//! `run --image`: a command in a Docker container, with the four brokers as its only network.
//!
//! The container joins the network of a [holder](holder), where the brokers are listening before it starts.

mod docker;
mod files;
mod holder;

use std::ffi::OsString;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outgate_control::{BadInput, Instance, Kind};
use outgate_policy::Size;
use outgate_trace::{Detail, SandboxId, field};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use self::docker::{Container, Exit};
use self::holder::PauseContainer;
use super::choices::Choices;
use super::{CommandCloser, Project, describe, fails_on_refusal, listen_on_host, secrets, variables};
use crate::config::launch_builder::LaunchBuilder;
use crate::config::reader::ListenerBinder;
use crate::control_process::Launcher;
use crate::lockfile_review::{self, Watched};
use crate::network::Network;
use crate::options::Run;
use crate::receipt::ReceiptDestination;
use crate::settings::Settings;
use crate::trust::{JAVA_VARIABLE, Roots};
use crate::{CommandResult, NOT_STARTED, OWN_FAILURE, console};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Docker's client adds these from its own settings, with any password that they hold.
const PROXY_VARIABLES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"];

/// How the container's command ended.
struct Ended {
    exit: Exit,
    elapsed: Duration,
    timed_out: bool,
    /// Whether Docker's client failed, and so may not have delivered all of the output.
    has_lost_output: bool,
}

pub(super) fn run(settings: &Settings, options: &Run, image: &str) -> Result<CommandResult> {
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let id = options.id.clone().map_or_else(SandboxId::generate, Ok)?;
    let project = Project::around(settings)?;
    let choices = Choices::new(options, &file, &project);
    let commands = super::commands::CommandFiles::find(&file, &choices)?;
    // As under `attach`, Outgate gives this sandbox its network and vouches for nothing else.
    let builder = LaunchBuilder::new(settings, &file, &state, Kind::Attach, id.clone(), &options.sandbox)?;
    let choices = choices?;
    lockfile_review::check_reach(settings, &state, &file)?;
    let receipt = options.receipt.as_deref().map(ReceiptDestination::open).transpose()?;
    let image_id = docker::find_image(image)?;
    // Outgate's options for Java are added to the image's own, as they are to those of `--env`.
    let java_options =
        docker::image_variable(&image_id, JAVA_VARIABLE)?.map(|own| format!("{JAVA_VARIABLE}={own}").into());
    let asked = Vec::from_iter(java_options.into_iter().chain(choices.variables.iter().cloned()));
    let variables = variables::for_container(&file.policy, &builder.profile, &id, &asked)?;
    secrets::check_not_given(&builder.contents.secrets, &options.command, &variables)?;
    let hidden = secrets::paths(&file, &state, &choices, &commands)?;
    let published = listen_on_host(&choices)?;

    let holder = PauseContainer::start(&id)?;
    let mut flags = flags(&choices, &variables, &holder);
    flags.extend(files::mounts(
        &choices,
        &file.path,
        &hidden,
        &commands.scripts,
        &holder.resolv_conf(),
        &project.working_folder,
    )?);
    let container = Container::create(&id, flags, &image_id, &options.command)?;
    files::copy_settings(&container, &builder, &Roots::read(&file, &state)?)?;

    let network = Network::fenced(choices.ports.clone(), options);
    let listeners = network.listeners([&*builder.profile]);
    let (descriptors, gateway) = holder.listen(&network, &listeners, &published)?;
    let instance = Instance::passing(&state)?;
    let mut launch = builder.launch(&state, &instance.name, listeners, &[])?;
    describe(&mut launch, options, &choices);
    launch.detail.set(field::ATTACHED, format!("container {}", container.name));
    launch.detail.set(field::NAMESPACE, holder.namespace_number());
    launch.detail.set(field::IMAGE, image);
    launch.detail.set(field::IMAGE_ID, image_id.as_str());
    launch.detail.set(field::WRITABLE, &choices.writable);
    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let reloader = builder.reloader(launch, descriptors, ListenerBinder::Fenced(gateway, network))?;
    let closer = reloader.command.clone();
    let (launcher, _) = Launcher::start(reloader, instance, Vec::new(), |_| {})?;

    let watched = Watched::begin(&state, &builder)?;
    let announcer = super::waiting::Announcer::start(settings, &state, &builder.id, &builder.profile);
    let ended = container.start().and_then(|client| wait(&container, client, options.ttl, signals, &closer));
    drop(announcer);
    drop(container);
    let facts = ended
        .as_ref()
        .map_or(Detail::default().with(field::EXIT_CODE, NOT_STARTED), Ended::facts)
        .merged(closer.detail());
    // The command has run, so its exit code stands whatever else goes wrong.
    let closed = launcher.close(facts.clone().merged(builder.closing_digests()()));
    let written = receipt.map_or(Ok(()), |place| place.write(&state, &id));
    [closed, written, watched.end(settings)]
        .iter()
        .filter_map(|step| step.as_ref().err())
        .for_each(console::error);

    let ended = ended?;
    if ended.has_lost_output {
        console::note(
            "Docker's client ended before the command did, or failed, so some of its output may be lost",
        );
    }
    let limit = format!(
        "a process was killed at the memory limit of {}; raise --max-memory",
        Size(choices.max_memory)
    );
    let mut lines = Vec::from_iter(ended.exit.ran_out_of_memory.then_some(("limit", limit)));
    if options.learn {
        lines.extend(super::learning::save(settings, &state, &file, &id));
    }
    let summary = crate::summary::print(settings, &state, &id, &ended.headline(), facts, &lines);
    let summary = summary.inspect_err(console::error).ok();
    Ok(match ended.exit.code {
        0 if ended.has_lost_output => CommandResult::Exit(OWN_FAILURE),
        0 if fails_on_refusal(options, summary.as_ref()) => CommandResult::No,
        code => CommandResult::Exit(code),
    })
}

/// The flags of `docker create`, other than its mounts.
fn flags(choices: &Choices, variables: &[(OsString, OsString)], holder: &PauseContainer) -> Vec<OsString> {
    let mut flags = vec![
        format!("--network=container:{}", holder.name()),
        format!("--memory={}", choices.max_memory),
        format!("--memory-swap={}", choices.max_memory),
        format!("--pids-limit={}", choices.max_processes),
        // So that a command with no handler ends on a signal, which process 1 would not.
        "--init".to_owned(),
        // As Ctrl-C does, a signal then reaches the children of a script too.
        "--env=TINI_KILL_PROCESS_GROUP=1".to_owned(),
        "--interactive".to_owned(),
    ];
    flags.extend(docker::has_terminal().then(|| "--tty".to_owned()));
    let proxies = PROXY_VARIABLES.into_iter().flat_map(|name| [name.to_owned(), name.to_uppercase()]);
    flags.extend(proxies.map(|name| format!("--env={name}=")));
    let mut flags = Vec::from_iter(flags.into_iter().map(OsString::from));
    for (name, value) in variables {
        let mut flag = OsString::from("--env=");
        flag.push(name);
        // A value that the host passes on stays out of the list of processes.
        if std::env::var_os(name).as_ref() != Some(value) {
            flag.extend(["=".as_ref(), value.as_os_str()]);
        }
        flags.push(flag);
    }
    flags
}

/// Waits for Docker's `client`, which carries the container's input and output.
fn wait(
    container: &Container,
    mut client: Child,
    ttl: Option<Duration>,
    mut signals: Signals,
    closer: &CommandCloser,
) -> Result<Ended> {
    let started = Instant::now();
    let mut timed_out = false;
    let mut undelivered = Vec::new();
    let (kill, kills) = std::sync::mpsc::channel();
    closer.kill_with(move || _ = kill.send(SIGKILL));
    while client.try_wait()?.is_none() {
        undelivered.extend(signals.pending().chain(kills.try_iter()));
        if !timed_out && ttl.is_some_and(|ttl| started.elapsed() >= ttl) {
            timed_out = true;
            undelivered.push(SIGKILL);
        }
        // The container may not be running yet.
        undelivered.retain(|signal| container.signal(*signal).is_err());
        std::thread::sleep(POLL_INTERVAL);
    }
    let elapsed = started.elapsed();
    let exit = container.stop()?;
    if !exit.error.is_empty() {
        bail!(BadInput(format!("the container could not be started: {}", exit.error)));
    }
    let has_lost_output = client.wait()?.code() != Some(exit.code.into());
    Ok(Ended { exit, elapsed, timed_out, has_lost_output })
}

impl Ended {
    fn facts(&self) -> Detail {
        Detail::default()
            .with(field::EXIT_CODE, self.exit.code)
            .with(field::DURATION_MS, self.elapsed.as_millis() as u64)
            .with(field::TIMED_OUT, self.timed_out)
            .with(
                field::LIMITS_REACHED,
                Vec::from_iter(self.exit.ran_out_of_memory.then(|| "memory".to_owned())),
            )
    }

    fn headline(&self) -> String {
        match self.timed_out {
            true => format!("was killed at its --ttl after {:.1?}", self.elapsed),
            false => format!("exited with {} after {:.1?}", self.exit.code, self.elapsed),
        }
    }
}
