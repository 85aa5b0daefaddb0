//! The `policy` commands and their flags.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use outgate_launcher::options::ProfileChoice;
use outgate_trace::SandboxId;

use super::Note;

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
    /// Check the policy, and say what it allows
    Check,
    /// Accept the policy as it is now: a sandbox's change to it, and what it reaches outside the project
    Accept {
        /// Only show what is waiting, and exit with 1 if anything is
        #[arg(long)]
        dry_run: bool,
    },
    /// Give the decision for a URL and its rule, without touching the network
    Explain(Explain),
    /// Say what can still leave, and which rules don't do what they seem to
    #[command(after_help = "Exits with 1 if there is a warning.")]
    Lint {
        /// [default: every profile]
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
    },
    /// Print the narrowest rules that would allow what a sandbox was refused
    Suggest { id: SandboxId },
    /// Print another tool's allowlist as a policy
    #[command(after_help = "Exits with 1 if the policy is wider than its source, and says where.")]
    Import(Import),
    /// Print the policy's JSON Schema, for editors
    Schema,
    /// Have every `run` and `up` that was started with this policy file read it again
    #[command(
        after_help = "If the new policy is bad, the old one stays. Exits with 1 if nothing is running with it."
    )]
    Reload {
        #[command(flatten)]
        note: Note,
    },
}

#[derive(Args)]
pub(crate) struct Allow {
    /// A host, HOST:PORT, '*.HOST', or a URL, whose path then limits the rule
    #[arg(required_unless_present = "from")]
    pub(crate) host: Option<String>,
    /// Only for reading
    #[arg(long)]
    pub(crate) get: bool,
    /// Only with this method; may be repeated
    #[arg(long = "method", value_name = "M")]
    pub(crate) methods: Vec<String>,
    /// Only this path, in which * and ** are wildcards; may be repeated
    #[arg(long = "path", value_name = "PATH")]
    pub(crate) paths: Vec<String>,
    /// Let those requests become WebSockets
    #[arg(long)]
    pub(crate) websocket: bool,
    /// Only to clone and fetch this repository, such as team/app
    #[arg(long, value_name = "REPO", conflicts_with_all = ["get", "methods", "paths", "websocket"])]
    pub(crate) git: Option<String>,
    /// Also to push this branch or ref; may be repeated
    #[arg(long = "push", value_name = "REF", requires = "git")]
    pub(crate) pushed: Vec<String>,
    /// Relay plain TCP to HOST:PORT, unread, as for SSH or a database
    #[arg(long, conflicts_with_all = ["get", "methods", "paths", "websocket", "git"])]
    pub(crate) tcp: bool,
    /// Add the rules that this sandbox learned or lacked, as `policy suggest` prints them
    #[arg(long, value_name = "ID", conflicts_with_all = ["host", "get", "methods", "paths", "websocket", "git", "tcp", "profile"])]
    pub(crate) from: Option<SandboxId>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
}

#[derive(Args)]
pub(crate) struct Import {
    pub(crate) file: PathBuf,
    /// Whose file it is [default: by its extension]
    #[arg(long, value_enum, value_name = "SOURCE")]
    pub(crate) from: Option<Source>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Source {
    /// A task.toml
    Harbor,
    /// The Helm values of its Kubernetes sandbox, in YAML
    Inspect,
    /// Its settings, in JSON
    SandboxRuntime,
}

#[derive(Args)]
pub(crate) struct Explain {
    /// http, https, ws or wss, or tcp://HOST:PORT
    pub(crate) url: String,
    #[arg(long, value_name = "M", default_value = "GET")]
    pub(crate) method: String,
    /// What the name resolved to
    #[arg(long, value_name = "IP", value_parser = address)]
    pub(crate) address: Option<IpAddr>,
    /// Ask about pushing this ref to the repository at URL, or with :REF deleting it; may be repeated
    #[arg(long = "push", value_name = "REF", conflicts_with = "method")]
    pub(crate) pushed: Vec<String>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    outgate_policy::Host::parse(text).and_then(|host| host.address()).ok_or("write an IPv4 or IPv6 address")
}
