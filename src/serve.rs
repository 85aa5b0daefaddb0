//! The commands `serve` and `ready`.

use std::time::{Duration, Instant};

use anyhow::Result;
use outgate_brokers::ControlSource;
use outgate_control::{Instance, Readiness};
use outgate_fence::Channel;
use outgate_launcher::OWN_FAILURE;
use outgate_launcher::options::Serve;
use outgate_launcher::settings::Settings;
use outgate_launcher::up::{control_alone, share_with_the_group};
use outgate_trace::Role;

use crate::{CommandResult, cli, output};

const READY_INTERVAL: Duration = Duration::from_millis(50);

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

pub(crate) fn role(settings: &Settings, options: &Serve) -> Result<CommandResult> {
    let role = options.role;
    let instance = options.instance.as_str();
    let parent = options.supervised.then(|| Channel::inherited(role.name())).transpose()?;
    let run: fn(ControlSource) -> std::io::Result<()> = match role {
        Role::Control => {
            return parent
                .map_or_else(|| control_alone(settings, options), outgate_control::run_for_launcher)
                .map(|()| CommandResult::Yes);
        }
        Role::DnsResolver => outgate_dns_resolver::run,
        Role::PkgBroker => outgate_pkg_broker::run,
        Role::FetchBroker => outgate_fetch_broker::run,
        Role::UploadBroker => outgate_upload_broker::run,
    };
    if let Some(parent) = parent {
        // `control` has been told of a failure, and reports it once.
        return Ok(if run(ControlSource::Parent(parent)).is_ok() {
            CommandResult::Yes
        } else {
            CommandResult::Exit(OWN_FAILURE)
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
