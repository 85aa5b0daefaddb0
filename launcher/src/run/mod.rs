//! `run`: a command inside the fence, with the four brokers as its only network.

mod choices;
mod closer;
mod commands;
mod container;
mod files;
mod learning;
mod own_folders;
mod project;
mod report;
mod scrubbing;
mod secrets;
mod system;
mod tool_settings;
mod toolchains;
mod variables;
mod waiting;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use outgate_control::{BadInput, Instance, Kind, Launch, State, Summary};
use outgate_fence::{
    ControlGroup, Ended, Inside, Limits, OWN_FOLDER, Observations, Plan, Sandbox, Socket, Start,
};
use outgate_link::{Process, start_process_lookup};
use outgate_trace::{Detail, Role, SandboxId, field};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use self::choices::Choices;
pub(crate) use self::closer::CommandCloser;
use self::files::View;
pub(crate) use self::files::host_view;
pub use self::project::Project;
use self::report::Report;
pub(crate) use self::scrubbing::{without_credentials, without_url_secrets};
use crate::asking::relay;
use crate::client_settings::{APT_CONFIG_NAME, Apt, BUNDLE_NAME};
use crate::config::launch_builder::LaunchBuilder;
use crate::config::reader::ListenerBinder;
use crate::console::{self, quoted};
use crate::control_process::Launcher;
use crate::folder::next_file_time;
use crate::home::Storage;
use crate::lockfile_review::{self, Watched};
use crate::network::{self, Network};
use crate::options::Run;
use crate::receipt::ReceiptDestination;
use crate::settings::Settings;
use crate::workspace::{Prepared, Spec, Workspace};
use crate::{CommandResult, NOT_STARTED, OWN_FAILURE, trust};

const INTERRUPTED: u8 = 128 + 2;
const KILLED: u8 = 128 + 9;
/// Within the sandbox's `/run/outgate`.
const JAVA_STORE_FOLDER: &str = "java";

/// A run whose brokers are serving, and whose command is yet to start.
struct Ready<'a> {
    settings: &'a Settings,
    options: &'a Run,
    state: &'a State,
    builder: &'a LaunchBuilder<'a>,
    choices: &'a Choices,
    view: View<'a>,
    workspace: &'a Workspace,
    prepared: Prepared,
    launcher: Launcher,
    closer: Arc<CommandCloser>,
    receipt: Option<ReceiptDestination>,
}

pub fn run(settings: &Settings, options: &mut Run) -> Result<CommandResult> {
    outgate_fence::keep_descriptors_private()?;
    match relay::enter_if_relayed()? {
        Some(id) => options.id = Some(id),
        None if relay::is_possible() && asks_about_hosts(settings, options) => {
            return relay::run(settings, &options.id.clone().map_or_else(SandboxId::generate, Ok)?);
        }
        None => {}
    }
    let options = &*options;
    if let Some(image) = &options.image {
        return container::run(settings, options, image);
    }
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let id = options.id.clone().map_or_else(SandboxId::generate, Ok)?;
    let project = Project::around(settings)?;
    project.check_narrow()?;
    let storage = Storage::open(&state, &project.root, options.home_kind(file.policy.run.home))?;
    let choices = Choices::new(options, &file, &project);
    let commands = commands::CommandFiles::find(&file, &choices)?;
    let builder = LaunchBuilder::new(settings, &file, &state, Kind::Run, id.clone(), &options.sandbox)?;
    let choices = choices?;
    lockfile_review::check_reach(settings, &state, &file)?;
    let receipt = options.receipt.as_deref().map(ReceiptDestination::open).transpose()?;
    let profile = &*builder.profile;
    if profile.resolves {
        console::note("dns.mode = \"resolve\" is for `up`; inside the fence, names are steered");
    }
    let variables =
        variables::for_command(&file.policy, profile, &id, &project.working_folder, &choices.variables)?;
    secrets::check_not_given(&builder.contents.secrets, &options.command, &variables)?;
    let published = listen_on_host(&choices)?;

    let hidden = secrets::paths(&file, &state, &choices, &commands)?;
    let spec = Spec {
        state: state.clone(),
        sandbox: id,
        project: project.root.clone(),
        writable: choices.writable.clone(),
        readable: choices.readable.clone(),
        hidden: hidden.iter().filter_map(|path| path.canonicalize().ok()).collect(),
        policy: file.path.clone(),
        scratch: storage.scratch.clone(),
        kept: storage.kept(),
        not_applied: storage.not_applied(),
        git: crate::workspace::Git::find(&choices.writable),
    };
    // Before the sandbox, which is then dropped first on the way out of an error.
    let workspace = Workspace::start(&spec, &storage.lock)?;
    let mut view =
        View::new(&project, &file, &choices, &storage, options.command.first().map(|word| &**word))?;
    view.freeze(commands.scripts);
    let prepared = workspace.prepared()?;
    prepared.notes.iter().for_each(console::note);
    let network = Network::fenced(choices.ports.clone(), options);
    let listeners = network.listeners([profile]);
    let plan = Plan {
        folder: project.working_folder.clone(),
        files: view.finish(&file, hidden, &prepared)?,
        broker_ranges: network.broker_ranges(),
        sockets: listeners.sockets.all().collect(),
        limits: Limits { processes: choices.max_processes, folder_bytes: choices.max_folder_bytes() },
    };

    let instance = Instance::passing(&state)?;
    let mut launch = builder.launch(&state, &instance.name, listeners, &[])?;
    launch.has_process_lookups = options.processes;
    describe(&mut launch, options, &choices);
    launch.detail.set(field::FOLDER, &plan.folder);
    launch.detail.set(field::WRITABLE, &choices.writable);
    launch.detail.set(field::HOME, json!(choices.home));
    let roots = launch.config.host_network.roots.clone();

    let (sandbox, handles) = Sandbox::create(&plan, published)?;
    launch.detail.set(field::NAMESPACE, outgate_fence::network_namespace_of(sandbox.inside().0).ok());
    // Only now, so that the command inherits whichever signals we were told to ignore.
    let signals =
        SignalsInfo::<WithOrigin>::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
    let process_lookups = process_lookups(options.processes.then_some(sandbox.inside()))?;
    let reloader =
        builder.reloader(launch, handles.sockets, ListenerBinder::Fenced(handles.gateway, network))?;
    let closer = reloader.command.clone();
    let (launcher, brokers) = Launcher::start(reloader, instance, process_lookups, |_| {})?;
    let ready = Ready {
        settings,
        options,
        state: &state,
        builder: &builder,
        choices: &choices,
        view,
        workspace: &workspace,
        prepared,
        launcher,
        closer,
        receipt,
    };

    let start = ready.own_files(&brokers.authority, &roots).and_then(|own_files| {
        ready.begin(&sandbox)?;
        Ok(Start { command: options.command.clone(), variables, own_files, ttl: options.ttl })
    });
    let answer = match start {
        Ok(start) => ready.run_command(sandbox, &start, signals),
        Err(error) => {
            ready.launcher.close(Detail::default().with(field::EXIT_CODE, NOT_STARTED)).and(Err(error))
        }
    };
    drop(workspace);
    let (answer, is_interrupted) = answer?;
    if is_interrupted {
        // A shell breaks out of a loop only if its child dies of Ctrl-C, not if it exits with 130.
        signal_hook::low_level::emulate_default_handler(SIGINT)?;
    }
    Ok(answer)
}

/// A policy that can't be read is reported later.
fn asks_about_hosts(settings: &Settings, options: &Run) -> bool {
    let asks = |file: crate::settings::PolicyFile| {
        file.profile(&options.sandbox.pins.choice)
            .is_ok_and(|profile| profile.unknown_hosts == outgate_policy::UnknownHosts::Ask)
    };
    // A policy that comes through a pipe can be read only once.
    options.ask || (settings.policy.is_file() && settings.read_policy_quietly().is_ok_and(asks))
}

/// Records the command and its options in the opening event.
fn describe(launch: &mut Launch, options: &Run, choices: &Choices) {
    let words: Vec<_> = options.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let image = options.image.as_deref().map(quoted);
    launch.subject = Vec::from_iter(image.into_iter().chain(words.iter().map(|word| quoted(word)))).join(" ");
    launch.detail.set(field::COMMAND, words);
    if options.learn {
        launch.detail.set(field::LEARN, true);
    }
    launch.detail.set(field::READABLE, &choices.readable);
    launch.detail.set(field::PUBLISHED, &choices.ports.published);
    launch.detail.set(field::FORWARDED, &choices.ports.forwarded);
    launch.detail.set(field::TTL_MS, options.ttl.map(|ttl| ttl.as_millis() as u64));
}

/// Whether `--fail-on-refusal` applies. A trace that can't be read doesn't show that nothing was refused.
fn fails_on_refusal(options: &Run, summary: Option<&Summary>) -> bool {
    options.fail_on_refusal
        && summary.is_none_or(|summary| summary.counts.denials + summary.counts.budgets_exhausted > 0)
}

/// The listeners of the published ports.
fn listen_on_host(choices: &Choices) -> Result<Vec<OwnedFd>> {
    let mut listeners = Vec::new();
    for port in &choices.ports.published {
        for ip in network::loopback_addresses() {
            match Socket::Tcp((ip, *port).into()).bind() {
                Ok(listener) => listeners.push(listener),
                // The host may have IPv6 turned off.
                Err(error) if ip.is_ipv6() && error.kind() == std::io::ErrorKind::AddrNotAvailable => {}
                Err(error) => {
                    return Err(BadInput(format!(
                        "port {port} can't be published: {error}; free it, or use another"
                    ))
                    .into());
                }
            }
        }
    }
    Ok(listeners)
}

impl Ready<'_> {
    /// The files of `/run/outgate`. It also writes Chromium's trust store.
    fn own_files(&self, authority: &str, roots: &str) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let LaunchBuilder { file, profile, .. } = self.builder;
        let bundle = format!("{authority}{roots}");
        let mut files =
            vec![("ca.pem".into(), authority.into()), (BUNDLE_NAME.into(), bundle.as_str().into())];
        // There is only one user here, so apt has no other to become.
        let apt = Apt { bundle: &format!("{OWN_FOLDER}/{BUNDLE_NAME}"), proxy: None, stays_root: true };
        files.push((APT_CONFIG_NAME.into(), apt.config(profile, &self.builder.pins()).into()));
        files.push((
            PathBuf::from(JAVA_STORE_FOLDER).join(trust::JAVA_STORE_NAME),
            trust::java_store(&bundle),
        ));
        let database = self.view.browser_database().1;
        if database.parent().is_some_and(|folder| folder.exists()) {
            let named = outgate_control::named_roots(&file.policy, file.folder())?;
            std::fs::write(database, trust::nss_database(&format!("{authority}{named}"))?)?;
        }
        Ok(files)
    }

    /// From here on, a change in a writable folder may be the sandbox's.
    fn begin(&self, sandbox: &Sandbox) -> Result<()> {
        let started = next_file_time();
        Watched::begin_run(
            self.state,
            self.builder,
            &self.choices.writable,
            &self.prepared.gated_files,
            self.view.is_policy_frozen,
            started,
        )?;
        let View { own_folders, is_policy_frozen, .. } = &self.view;
        self.workspace.begin(started, own_folders.clone(), *is_policy_frozen, sandbox.end_notice()?.as_fd())
    }

    /// Also returns whether Ctrl-C ended the command.
    fn run_command(
        self,
        sandbox: Sandbox,
        start: &Start,
        signals: SignalsInfo<WithOrigin>,
    ) -> Result<(CommandResult, bool)> {
        let Self { settings, options, state, builder, choices, .. } = self;
        let group = ControlGroup::create(choices.max_memory, choices.max_processes);
        if choices.is_memory_chosen && !group.limits_memory {
            console::note(
                "this user can make no control group here, so max_memory limits only the in-memory folders",
            );
        }
        if !report::limits_processes(&group) {
            console::note(
                "root can make no control group here, so its processes have no limit; run as another user",
            );
        }
        let announcer = waiting::Announcer::start(settings, state, &builder.id, &builder.profile);
        let started = Instant::now();
        let ended = sandbox.start(start, &group).map_err(anyhow::Error::from).and_then(|fence| {
            self.launcher.started(
                Detail::default()
                    .with(field::FENCE, json!(fence))
                    .with(field::LIMITS, report::limits_in_force(choices, &group)),
            );
            wait(sandbox, signals, &self.closer)
        });
        let elapsed = started.elapsed();
        drop(announcer);
        let outcome = self.workspace.outcome().inspect_err(console::error).ok();

        let nothing = Observations::default();
        let seen = ended.as_ref().map_or(&nothing, |end| &end.seen);
        let code = ended.as_ref().map_or(NOT_STARTED, |end| end.code);
        if let Some(cause) = &seen.output_lost {
            console::note(format_args!(
                "some of the command's output was lost: {cause}; redirect it to a writable file with room"
            ));
        }
        let timed_out = code == KILLED && options.ttl.is_some_and(|ttl| elapsed >= ttl);
        let home = &self.view.own_folders[0];
        let report = Report {
            choices,
            group: &group,
            home,
            code,
            elapsed,
            timed_out,
            seen,
            outcome: outcome.as_ref(),
        };
        let facts = report.facts().merged(self.closer.detail());
        let headline =
            self.closer.operator().map_or_else(|| report.headline(), |who| format!("was closed by {who}"));
        // The command has run, so its exit code stands whatever else goes wrong.
        let closed = self.launcher.close(facts.clone().merged(builder.closing_digests()()));
        let written = self.receipt.map_or(Ok(()), |place| place.write(state, &builder.id));
        [closed, written].iter().filter_map(|step| step.as_ref().err()).for_each(console::error);
        let had_terminal = ended.as_ref().is_ok_and(|end| end.had_terminal);
        if ended.is_err() {
            return ended.map(|_| (CommandResult::Exit(code), false));
        }
        let mut lines = report.lines();
        if options.learn {
            lines.extend(learning::save(settings, state, builder.file, &builder.id));
        }
        let summary = crate::summary::print(settings, state, &builder.id, &headline, facts, &lines);
        let summary = summary.inspect_err(console::error).ok();
        if let Some(changed) = outcome.as_ref().map(|outcome| &outcome.awaiting_acceptance) {
            let waiting = lockfile_review::accepting::after_run(settings, state, builder.file, changed);
            if !settings.json {
                lockfile_review::note_waiting(settings, waiting.as_ref().unwrap_or(changed));
            }
        }

        let is_saved = outcome.is_some_and(|outcome| outcome.failures.is_empty());
        let answer = match code {
            0 if !is_saved => CommandResult::Exit(OWN_FAILURE),
            0 if fails_on_refusal(options, summary.as_ref()) => CommandResult::No,
            code => CommandResult::Exit(code),
        };
        Ok((answer, had_terminal && code == INTERRUPTED))
    }
}

/// One for each broker, or none.
pub(crate) fn process_lookups(inside: Option<Inside>) -> std::io::Result<Vec<OwnedFd>> {
    let process_lookup = |inside: Inside| {
        start_process_lookup(move |client, server| {
            let (pid, executable) = inside.process_behind(client, server)?;
            Some(Process { pid, executable: executable.to_string_lossy().into_owned() })
        })
    };
    Role::BROKERS.iter().filter_map(|_| inside.map(process_lookup)).collect()
}

fn wait(sandbox: Sandbox, mut signals: SignalsInfo<WithOrigin>, closer: &CommandCloser) -> Result<Ended> {
    let sandbox = Arc::new(sandbox);
    let closed = Arc::downgrade(&sandbox);
    closer.kill_with(move || closed.upgrade().into_iter().for_each(|sandbox| sandbox.signal(SIGKILL)));
    let target = sandbox.clone();
    std::thread::Builder::new().spawn(move || {
        // The terminal signals the command directly, except for a hang-up.
        let needs_forwarding =
            signals.forever().filter(|origin| origin.cause != Cause::Kernel || origin.signal == SIGHUP);
        for origin in needs_forwarding {
            target.signal(origin.signal);
        }
    })?;
    Ok(sandbox.wait()?)
}
