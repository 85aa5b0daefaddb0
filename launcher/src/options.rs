//! The options of `run`, `attach`, `up` and `serve`. Each field's doc comment is its flag's help.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use outgate_link::SandboxRules;
use outgate_policy::{DEFAULT_PROFILE, HomeKind, Size, TaskRules};
use outgate_trace::{Role, SandboxId};

use crate::settings::Overrides;

pub const DEFAULT_INSTANCE: &str = "default";

// The flag that chooses a profile. clap would show a doc comment on a flattened struct as the help of a command.
#[derive(Args)]
pub struct ProfileChoice {
    /// The policy's profile to use
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROFILE)]
    pub profile: String,
}

// The flags that choose a profile and add lockfiles.
#[derive(Args)]
pub struct PinChoice {
    #[command(flatten)]
    pub choice: ProfileChoice,
    /// Take pins from this file too; may be repeated
    #[arg(long = "lockfile", value_name = "FILE")]
    pub lockfiles: Vec<PathBuf>,
}

// The flags that give one sandbox rules of its own.
#[derive(Args, Default)]
pub struct TaskChoice {
    /// Allow this sandbox one more host, within the policy's fetch.may_allow: HOST, HOST:PORT, or a whole rule such as
    /// '{ host = "*", methods = ["GET"] }'; may be repeated
    #[arg(long = "allow", value_name = "HOST", value_parser = TaskRules::parse_rule)]
    pub rules: Vec<toml::Table>,
    /// Let the profile's rules and registries hold only for the hosts of --allow
    #[arg(long)]
    pub only_allowed: bool,
}

impl TaskChoice {
    pub fn with_profile(&self, profile: &str) -> SandboxRules {
        let task = TaskRules { rules: self.rules.clone(), is_exclusive: self.only_allowed };
        SandboxRules { profile: profile.to_owned(), task }
    }
}

// The flags that record a sandbox, or answer it from a recording.
#[derive(Args, Default)]
pub struct RecordingChoice {
    /// Keep every inspected exchange and every package, with their contents, for --replay
    #[arg(long)]
    pub record: bool,
    /// Answer from the recording of this sandbox, or of this file from `trace export`, and contact nothing
    #[arg(long, value_name = "ID|BUNDLE")]
    pub replay: Option<String>,
    /// The public key that must have signed it, as a PEM file or in hex [default: the one on record, or that the bundle names]
    #[arg(long, value_name = "PUBLIC", requires = "replay")]
    pub replay_key: Option<String>,
}

impl RecordingChoice {
    pub fn is_made(&self) -> bool {
        self.record || self.replay.is_some()
    }
}

// The flags of every command that opens a sandbox.
#[derive(Args)]
pub struct SandboxOptions {
    #[command(flatten)]
    pub pins: PinChoice,
    #[command(flatten)]
    pub task: TaskChoice,
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// Record a label with the sandbox; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// Serve packages from the store alone, and never contact a registry
    #[arg(long)]
    pub offline: bool,
}

/// The options of `up`.
#[derive(Args)]
pub struct Up {
    /// Treat every client as this sandbox. An earlier `up` with this ID is continued [default: serve those that are opened]
    #[arg(long = "sandbox", value_name = "ID")]
    pub id: Option<SandboxId>,
    /// Tells it from others in the state folder. A later `up` with this name continues its sandboxes [default: default]
    #[arg(long, value_name = "NAME")]
    pub instance: Option<SandboxId>,
    #[command(flatten)]
    pub sandbox: SandboxOptions,
}

/// The options of `serve`.
#[derive(Args)]
pub struct Serve {
    /// control, dns-resolver, pkg-broker, fetch-broker or upload-broker
    pub role: Role,
    /// Roles with the same state folder and instance work together
    #[arg(long, value_name = "NAME", default_value = DEFAULT_INSTANCE)]
    pub instance: SandboxId,
    /// For control: treat every client as this sandbox [default: serve those that are opened]
    #[arg(long = "sandbox", value_name = "ID")]
    pub id: Option<SandboxId>,
    #[command(flatten)]
    pub sandbox: SandboxOptions,
    /// Standard input is the link to the process that started this one
    #[arg(long, hide = true)]
    pub supervised: bool,
}

/// The options of `run`.
#[derive(Args)]
pub struct Run {
    /// The sandbox's ID, which can be used once [default: generated]
    #[arg(long)]
    pub id: Option<SandboxId>,
    #[command(flatten)]
    pub sandbox: SandboxOptions,
    /// Pin a package at its first use, or do so once a person has approved its install [default: the policy's packages.unpinned]
    #[arg(long, value_name = "MODE", value_parser = ["deny", "record", "approve"])]
    pub unpinned: Option<String>,
    /// Admit any public host for this run, and write the rules that it needed to outgate.learned.toml
    #[arg(long, conflicts_with_all = ["ask", "replay", "only_allowed"])]
    pub learn: bool,
    /// Hold a request to a host that no rule names, and ask on this terminal
    #[arg(long)]
    pub ask: bool,
    /// Run it in a Docker container of this image, which has none of the host's files but those of --read and --write
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["home", "processes"])]
    pub image: Option<String>,
    /// Kill everything in the sandbox after this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = outgate_policy::parse_duration)]
    pub ttl: Option<Duration>,
    /// Pass a variable on, or set one; may be repeated
    #[arg(long = "env", value_name = "NAME[=VALUE]")]
    pub variables: Vec<OsString>,
    /// Let the command read this as well as the system, the toolchains and the project; may be repeated
    #[arg(long = "read", value_name = "PATH")]
    pub readable: Vec<PathBuf>,
    /// Let the command write here as well as in the project; may be repeated
    #[arg(long = "write", value_name = "PATH")]
    pub writable: Vec<PathBuf>,
    /// `project` keeps the command's home folder between this project's runs, and `fresh` doesn't [default: project, or fresh with --record or --replay]
    #[arg(long, value_name = "KIND")]
    pub home: Option<HomeKind>,
    /// The command's memory; a third of it bounds the in-memory folders [default: three quarters of the host's]
    #[arg(long, value_name = "SIZE", value_parser = outgate_policy::parse_memory)]
    pub max_memory: Option<Size>,
    /// Processes and threads together [default: 8192]
    #[arg(long, value_name = "N")]
    pub max_processes: Option<NonZeroU32>,
    /// Open this port of the sandbox on the host's loopback; may be repeated
    #[arg(long, value_name = "PORT", value_parser = port)]
    pub publish: Vec<u16>,
    /// Let the command reach this port of the host's loopback; may be repeated
    #[arg(long, value_name = "PORT", value_parser = port)]
    pub forward: Vec<u16>,
    /// Exit with 1 if the command succeeded and something was refused
    #[arg(long)]
    pub fail_on_refusal: bool,
    /// Write the signed receipt here at the end
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// Add the calling process's ID and executable to events
    #[arg(long)]
    pub processes: bool,
    /// The command and its arguments [default with --image: the image's own]
    #[arg(value_name = "CMD", required_unless_present = "image", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Run {
    /// The policy's keys that its flags set.
    pub fn overrides(&self) -> Option<Overrides> {
        let unknown = self.learn.then_some("learn").or(self.ask.then_some("ask"));
        let profile = self.sandbox.pins.choice.profile.clone();
        (unknown.is_some() || self.unpinned.is_some()).then(|| Overrides {
            profile,
            unpinned: self.unpinned.clone(),
            unknown,
        })
    }

    /// What a kept home has cached would be missing from a recording, and would change what a replay asks for.
    pub(crate) fn home_kind(&self, of_policy: Option<HomeKind>) -> HomeKind {
        let for_recording = self.sandbox.recording.is_made().then_some(HomeKind::Fresh);
        self.home.or(for_recording).or(of_policy).unwrap_or_default()
    }
}

/// The options of `attach`.
#[derive(Args)]
#[command(group(ArgGroup::new("sandbox-to-serve").required(true)))]
pub struct Attach {
    /// A process of the sandbox. It is served until this one ends
    #[arg(long, group = "sandbox-to-serve", value_parser = clap::value_parser!(i32).range(1..))]
    pub pid: Option<i32>,
    /// Its network namespace, such as /run/netns/NAME. It is served until that is removed
    #[arg(long, value_name = "PATH", group = "sandbox-to-serve")]
    pub netns: Option<PathBuf>,
    /// The sandbox's ID, which can be used once [default: generated]
    #[arg(long)]
    pub id: Option<SandboxId>,
    #[command(flatten)]
    pub sandbox: SandboxOptions,
    /// Take its network away after this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = outgate_policy::parse_duration)]
    pub ttl: Option<Duration>,
    /// Have this running `up` serve it, which unnamed is `default` [default: brokers of its own]
    #[arg(long, value_name = "NAME")]
    pub instance: Option<SandboxId>,
    /// Write the signed receipt here at the end
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// Add the calling process's ID and executable to events
    #[arg(long, requires = "pid", conflicts_with_all = ["instance", "netns"])]
    pub processes: bool,
}

/// Reads `KEY=VALUE`.
pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write a label as KEY=VALUE")
}

fn port(text: &str) -> Result<u16, &'static str> {
    let number = text.parse().ok().filter(|number| *number > 0);
    number.ok_or("give one port from 1 to 65535; it has the same number inside and on the host")
}
