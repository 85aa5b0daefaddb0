//! `demo`: real broker processes between a pretend sandbox and upstreams on loopback.

pub(crate) mod live;
mod stage;
mod story;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{Instance, Kind};
use outgate_launcher::config::launch_builder::LaunchBuilder;
use outgate_launcher::options::{PinChoice, ProfileChoice, SandboxOptions};
use outgate_launcher::settings::Settings;
use outgate_trace::{Detail, SandboxId};
use serde::Serialize;

use crate::{CommandResult, output};

/// One thing that the sandbox tries. Every part of the result is observed.
#[derive(Serialize)]
struct Scene {
    topic: &'static str,
    attempt: String,
    outcome: &'static str,
    result: String,
    /// Whether that is what should have happened.
    ok: bool,
}

pub(crate) fn run(settings: &Settings) -> Result<CommandResult> {
    let folder = tempfile::tempdir()?;
    let upstreams = stage::Upstreams::start()?;
    let policy = upstreams.write_project(folder.path(), "[[fetch.allow]]\nhost = 'docs.test'")?;
    let own = own_settings(settings, policy, folder.path());
    let file = own.read_policy()?;
    let state = own.create_state()?;
    let id: SandboxId = format!("demo-{}", SandboxId::generate()?).parse().map_err(anyhow::Error::msg)?;
    let options = plain_options();
    let builder = LaunchBuilder::new(&own, &file, &state, Kind::Up, id.clone(), &options)?;
    let serving = outgate_launcher::up::start(&builder, &state, Instance::passing(&state)?, |_, _| {})?;

    let mut narrator = Narrator { as_json: settings.json, topic: "", surprises: 0 };
    let pids: Vec<_> = serving.ready.pids.iter().map(|(role, pid)| format!("{role} {pid}")).collect();
    narrator.say(&[
        "Five processes now stand between a sandbox and some upstreams on loopback:",
        &format!("  {}", pids.join(", ")),
    ])?;
    narrator.say(&[&format!(
        "The policy allows docs.test, two pinned packages, and uploads of up to {}.",
        stage::MAX_UPLOAD
    )])?;

    let authority = outgate_control::lasting_authority(&state)?;
    let scenes = story::sandbox_scenes(&upstreams, &serving.endpoints.brokers, authority.certificate_pem());
    serving.launcher.close(Detail::default())?;
    for scene in scenes?.into_iter().chain(story::evidence_scenes(&own, &id, folder.path())?) {
        narrator.tell(&scene)?;
    }
    if narrator.surprises > 0 {
        bail!("{} did not go as it should", output::count(narrator.surprises, "step"));
    }
    if settings.state.is_some() {
        narrator
            .say(&["", &format!("Read the evidence: {}", settings.command(&format!("trace show {id}")))])?;
    }
    narrator.say(&["", "Next, in a project of your own: outgate init, then outgate run -- COMMAND"])?;
    Ok(CommandResult::Yes)
}

/// Unless a state folder is named, the demo's is in `folder`.
fn own_settings(settings: &Settings, policy: PathBuf, folder: &Path) -> Settings {
    let state = settings.state.clone().or_else(|| Some(folder.join("state")));
    Settings { overrides: None, named_policy: Some(policy.clone()), policy, state, json: settings.json }
}

fn plain_options() -> SandboxOptions {
    let choice = ProfileChoice { profile: outgate_policy::DEFAULT_PROFILE.to_owned() };
    SandboxOptions {
        task: Default::default(),
        recording: Default::default(),
        pins: PinChoice { choice, lockfiles: Vec::new() },
        labels: Vec::new(),
        offline: false,
    }
}

struct Narrator {
    as_json: bool,
    topic: &'static str,
    surprises: usize,
}

impl Narrator {
    fn say(&self, lines: &[&str]) -> Result<()> {
        lines.iter().filter(|_| !self.as_json).try_for_each(output::line)
    }

    fn tell(&mut self, scene: &Scene) -> Result<()> {
        self.surprises += usize::from(!scene.ok);
        if self.as_json {
            return output::json(scene);
        }
        if std::mem::replace(&mut self.topic, scene.topic) != scene.topic {
            self.say(&["", scene.topic])?;
        }
        let alarm = if scene.ok { "" } else { "UNEXPECTED: " };
        self.say(&[
            &format!("  {}", scene.attempt),
            &format!("    {alarm}{}: {}", scene.outcome, scene.result),
        ])
    }
}
