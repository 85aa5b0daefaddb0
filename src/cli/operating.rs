//! The commands that change a sandbox while it runs, and their flags.

use std::net::IpAddr;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use outgate_launcher::options::{DEFAULT_INSTANCE, SandboxOptions, TaskChoice, label};
use outgate_policy::{GlassScope, parse_duration};
use outgate_trace::SandboxId;

use super::{Note, Pod};

#[derive(Subcommand)]
pub(crate) enum SandboxCommand {
    /// Open a sandbox on an `up` that was started without --sandbox
    #[command(after_help = "Prints its ID, and after that its token or claim if it has no --address.")]
    Open(Open),
    /// Open a sandbox on the least busy of the chart's shards, and print its pod
    #[command(after_help = "Pipe it to `kubectl create -f -`.")]
    Pod(Pod),
    /// List the sandboxes in the state folder, oldest first
    List {
        /// Only those that have this label. Give it again to require several
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
        /// Only those with this status
        #[arg(long, value_parser = ["open", "closed", "paused", "abandoned"])]
        status: Option<String>,
    },
    /// Give a running sandbox another profile, and cut what that doesn't allow
    #[command(
        after_help = "The rules of --allow replace those that it had. The processes that go on running are named."
    )]
    Switch {
        id: SandboxId,
        profile: String,
        #[command(flatten)]
        task: TaskChoice,
        /// If the new rules may be wider, first kill the processes that began after this step was first marked
        #[arg(long, value_name = "STEP")]
        kill_since: Option<String>,
    },
    /// Name the step that a running sandbox's later events belong to
    Mark {
        id: SandboxId,
        #[arg(value_name = "TEXT")]
        step: String,
    },
    /// End a sandbox for good, and print its receipt. The command of a `run` is killed
    Close {
        id: SandboxId,
        /// Wait this long first, as a preStop hook does when its pod is deleted
        #[arg(long, value_name = "TIME", value_parser = super::deploying::delay)]
        after: Option<Duration>,
        #[command(flatten)]
        note: Note,
    },
    /// Print the signed summary of a sandbox that has ended
    Receipt { id: SandboxId },
}

#[derive(Args)]
pub(crate) struct Open {
    /// The sandbox's ID, which can be used once [default: generated]
    #[arg(long)]
    pub(crate) id: Option<SandboxId>,
    /// Clients at this address are the sandbox; may be repeated [default: it gets a token]
    #[arg(long = "address", value_name = "IP")]
    pub(crate) addresses: Vec<IpAddr>,
    /// Give it a single-use claim, with which `outgate lease` binds its address later
    #[arg(long, conflicts_with = "addresses")]
    pub(crate) claim: bool,
    #[command(flatten)]
    pub(crate) sandbox: SandboxOptions,
    /// Close it after this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) ttl: Option<Duration>,
    /// The `up` to open it on
    #[arg(long, value_name = "NAME", default_value = DEFAULT_INSTANCE)]
    pub(crate) instance: SandboxId,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub(crate) struct Switch {
    #[arg(group = "which")]
    pub(crate) id: Option<SandboxId>,
    /// Every sandbox with this label; if repeated, with all of them
    #[arg(long = "label", value_name = "K=V", value_parser = label, group = "which")]
    pub(crate) labels: Vec<(String, String)>,
    /// Every sandbox in the state folder
    #[arg(long, group = "which")]
    all: bool,
    /// Do it through the APIs of the appliances in this file, and not in the state folder
    #[arg(long, value_name = "FILE")]
    pub(crate) shards: Option<std::path::PathBuf>,
    #[command(flatten)]
    pub(crate) note: Note,
}

#[derive(Subcommand)]
pub(crate) enum ApprovalsCommand {
    /// List the open questions, and the answers that still hold
    List {
        /// Only this sandbox's
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
        /// Those that have run out too
        #[arg(long)]
        all: bool,
    },
    /// Ask each question on this terminal as it comes, to be answered with one key
    Watch {
        /// Only this sandbox's
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
    },
    /// Print all that the broker saw
    Show { id: String },
    /// Grant exactly what was asked, to that sandbox
    Approve {
        id: String,
        /// How long the grant lasts. Its open streams are then cut [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// [default: 1 for a request, a push or a release, and otherwise 100]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
        #[command(flatten)]
        note: Note,
    },
    /// Refuse it, now and for an hour
    Deny {
        id: String,
        #[command(flatten)]
        note: Note,
    },
    /// Take a grant back, and cut its streams
    Revoke {
        id: String,
        #[command(flatten)]
        note: Note,
    },
}

#[derive(Args)]
pub(crate) struct BreakGlass {
    pub(crate) id: SandboxId,
    /// Why. It goes into the trace and the receipt
    #[arg(long, value_name = "TEXT")]
    pub(crate) reason: String,
    /// For how long, up to 1h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) ttl: Duration,
    /// A host or a wildcard, with a port if that is not 80 or 443 [default: every public host]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(crate) host: Option<GlassScope>,
}
