//! Every command and flag.

mod artifacts;
mod deploying;
mod existing;
mod home;
mod operating;
mod pkg;
mod policy;
mod proving;

use std::path::PathBuf;

pub(crate) use artifacts::{ArtifactsCommand, Note, PurgeArtifacts, Release, ScanFiles};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
pub(crate) use deploying::{Lease, Pod, Ready, Sidecars};
pub(crate) use home::{ClearHomes, HomeCommand};
pub(crate) use operating::{ApprovalsCommand, BreakGlass, Open, SandboxCommand, Switch};
use outgate_launcher::options::{Attach, ProfileChoice, Run, Serve, Up};
use outgate_launcher::settings::Settings;
use outgate_trace::SandboxId;
pub(crate) use pkg::{Accept, Add, Pin, PkgCommand, Purge, Resolving, Stage, Verify};
pub(crate) use policy::{Allow, Explain, Import, PolicyCommand, Source};
pub(crate) use proving::{Canary, CanaryPlace, Check, CheckFormat, Report, Review, ReviewFormat, Work};

#[derive(Parser)]
#[command(name = "outgate", version, about)]
#[command(
    after_help = "`last` stands for the newest sandbox's ID.\nExit codes: 0 success, 1 a negative answer, 2 bad input, 3 a failure of Outgate."
)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) settings: Settings,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Tour the four brokers, with upstreams on loopback
    Demo {
        /// Show the console instead, with live sample traffic
        #[arg(long)]
        console: bool,
    },
    /// Write a commented policy from the lockfiles in this folder
    Init(Init),
    /// Run a command with the four brokers as its only network
    #[command(after_help = "Exits as the command did, or with 125 if it could not be started.")]
    Run(Box<Run>),
    /// Add a rule to the policy, keeping its comments, and reload whatever is running with it
    Allow(Allow),
    /// List and clear the home folders that `run` keeps for each project
    #[command(subcommand)]
    Home(HomeCommand),
    /// Give the brokers to a running sandbox that has only loopback
    Attach(Attach),
    /// Run every role on the [listen] addresses, for sandboxes that something else isolates
    #[command(after_help = "SIGHUP reloads the policy. SIGINT and SIGTERM stop it.")]
    Up(Up),
    /// Run one role
    Serve(Serve),
    /// Print the settings that point clients at `up` or `attach`
    Env(Env),
    /// Say whether `up` or `serve control` is serving, as /readyz does
    Ready(Ready),
    /// Add Outgate's sidecars to the Pods, Jobs and Deployments of a manifest
    Sidecars(Sidecars),
    /// In a pod: bind its address to its sandbox, and keep that open while the pod lives
    Lease(Lease),
    /// Check, question, write, import and reload policies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// List, pin, stage and verify packages
    #[command(subcommand)]
    Pkg(PkgCommand),
    /// Cut sandboxes off from the network, and freeze their artifacts
    Stop(Switch),
    /// Undo `stop`
    Resume(Switch),
    /// Serve a web page on loopback for the sandboxes, approvals and artifacts of the state folder
    Console,
    /// Open, switch, mark, close and list sandboxes
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// Answer the requests that the policy holds for a person
    #[command(subcommand)]
    Approvals(ApprovalsCommand),
    /// Let one sandbox reach hosts that no rule allows, briefly and on the record
    BreakGlass(BreakGlass),
    /// Review and release what a sandbox uploaded
    #[command(subcommand)]
    Artifacts(ArtifactsCommand),
    /// Read and verify a sandbox's trace
    #[command(subcommand)]
    Trace(TraceCommand),
    /// Read or remove what --record kept
    #[command(subcommand)]
    Recording(RecordingCommand),
    /// Try the abuse cases, and judge them by what the canary and the trace saw
    Check(Check),
    /// Be the witness for `check`, outside the sandbox
    Canary(Canary),
    /// Answer a security review for one deployment, and sign it
    Review(Box<Review>),
    /// Write the report on one sandbox or on a batch, as a page of HTML
    Report(Report),
    /// Write man pages and shell completions, laid out as under /usr/share
    Manual { folder: PathBuf },
    #[command(name = outgate_fence::INIT_COMMAND, hide = true)]
    FenceInit,
    #[command(name = outgate_fence::ENTER_COMMAND, hide = true)]
    FenceEnter,
    #[command(name = outgate_fence::HOLD_COMMAND, hide = true)]
    FenceHold { socket: PathBuf },
    #[command(name = outgate_workers::COMMAND, hide = true)]
    ArtifactWorker,
    #[command(name = outgate_launcher::workspace::COMMAND, hide = true)]
    RunWorkspace,
}

#[derive(Args)]
pub(crate) struct Init {
    /// Replace a policy that exists
    #[arg(long)]
    pub(crate) force: bool,
    /// Then ask the registries for the pins that the lockfiles leave out, as `pkg pin` does
    #[arg(long)]
    pub(crate) pin: bool,
    /// Add the rules and settings for an agent or a service, also to a policy that exists; may be repeated
    #[arg(long = "agent", visible_alias = "preset", value_enum, value_name = "NAME")]
    pub(crate) presets: Vec<crate::init::Preset>,
}

#[derive(Args)]
pub(crate) struct Env {
    #[arg(long, value_enum, default_value = "shell")]
    pub(crate) format: EnvFormat,
    /// For a sandbox that is known by its token: the file that holds it, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// For a sandbox that `attach` will serve, which needs no proxy and no mirror
    #[arg(long, conflicts_with = "token_file")]
    pub(crate) attach: bool,
    /// Print nothing, and write the settings and this program to a volume, for `check --settings`
    #[arg(long, value_name = "DIR", conflicts_with = "format")]
    pub(crate) to: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum EnvFormat {
    /// `export` lines, for eval
    Shell,
    /// Flags for `docker run`
    Docker,
    /// Fields for a pod's spec
    K8s,
}

#[derive(Subcommand)]
pub(crate) enum TraceCommand {
    /// Print every event, in order of time
    Show {
        id: SandboxId,
        /// Keep printing until the sandbox ends
        #[arg(long)]
        follow: bool,
    },
    /// Explain each refusal, and what would allow it
    Why { id: SandboxId },
    /// Sum up many sandboxes: what was allowed, what was refused, and what met an outage
    Summary {
        /// Only those that have this label. Give it again to require several
        #[arg(long = "label", value_name = "K=V", value_parser = outgate_launcher::options::label)]
        labels: Vec<(String, String)>,
        /// What each row is about
        #[arg(long, default_value = "host", value_parser = ["host", "reason", "sandbox", "package", "tripwire"])]
        by: String,
    },
    /// Print the signed scans, releases, late answers and accepted changes
    Decisions { id: SandboxId },
    /// Check a sandbox's evidence against its signatures
    #[command(group(ArgGroup::new("what").required(true)))]
    Verify {
        #[arg(group = "what")]
        id: Option<SandboxId>,
        /// A file from `trace export`. It needs no state folder
        #[arg(long, value_name = "FILE", group = "what", requires = "key")]
        bundle: Option<PathBuf>,
        /// Check only the signature of this receipt
        #[arg(long, value_name = "FILE", group = "what", requires = "key")]
        receipt: Option<PathBuf>,
        /// The public key to trust, as a PEM file or in hex [default: the one on record]
        #[arg(long, value_name = "PUBLIC")]
        key: Option<String>,
    },
    /// Put a sandbox's trace, receipt, decisions and recording in one signed file
    Export {
        id: SandboxId,
        /// [default: standard output]
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
    /// Remove the traces and recordings whose retention has passed. `run` and `up` do so by themselves
    Purge,
}

#[derive(Subcommand)]
pub(crate) enum RecordingCommand {
    /// Print a recording as HAR, once it has verified
    Har {
        /// A sandbox, or a file from `trace export`
        #[arg(value_name = "ID|BUNDLE")]
        source: String,
        /// The public key that must have signed it [default: the one on record, or that the bundle names]
        #[arg(long, value_name = "PUBLIC")]
        key: Option<String>,
        /// [default: standard output]
        #[arg(long, value_name = "FILE")]
        to: Option<PathBuf>,
    },
    /// Remove recordings, and keep their traces
    #[command(group(ArgGroup::new("which").required(true)))]
    Purge {
        #[arg(group = "which")]
        id: Option<SandboxId>,
        /// Those of every closed sandbox with this label; if repeated, with all of them
        #[arg(long = "label", value_name = "K=V", value_parser = outgate_launcher::options::label, group = "which")]
        labels: Vec<(String, String)>,
    },
}

impl Command {
    /// The role of the process that carries it out, as the diagnostics name it.
    pub(crate) fn process_name(&self) -> &'static str {
        match self {
            Self::Serve(options) => options.role.name(),
            Self::Run(_) | Self::Attach(_) | Self::Up(_) | Self::Demo { .. } => "launcher",
            Self::ArtifactWorker => "worker",
            Self::RunWorkspace => "workspace",
            Self::FenceInit | Self::FenceEnter | Self::FenceHold { .. } => "fence",
            _ => "command",
        }
    }
}
