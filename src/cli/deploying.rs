//! The commands for sandboxes that something else starts, and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use outgate_launcher::options::{DEFAULT_INSTANCE, ProfileChoice, SandboxOptions, label};
use outgate_trace::SandboxId;

#[derive(Args)]
#[command(after_help = "The claim is read from OUTGATE_CLAIM. SIGINT and SIGTERM close the sandbox.")]
pub(crate) struct Lease {
    /// The upload broker of the sandbox's shard
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) broker: SocketAddr,
    /// Where to keep the secret that renews the lease. The agent must not see it
    #[arg(long, value_name = "FILE")]
    pub(crate) keep: PathBuf,
    /// Only redeem the claim, write the agent's settings and this program to DIR, and exit
    #[arg(long, value_name = "DIR")]
    pub(crate) to: Option<PathBuf>,
    /// Only close the sandbox after this long, as a preStop hook does when the pod is deleted
    #[arg(long, value_name = "TIME", value_parser = delay, conflicts_with = "to")]
    pub(crate) release_after: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Ready {
    /// How long to keep asking
    #[arg(long, value_name = "TIME", value_parser = delay, default_value = "0s")]
    pub(crate) wait: Duration,
    /// The `up` or `serve control` to ask
    #[arg(long, value_name = "NAME", default_value = DEFAULT_INSTANCE)]
    pub(crate) instance: SandboxId,
}

#[derive(Args)]
#[command(
    after_help = "Reads YAML or JSON from standard input, and prints it with the sidecars in each pod."
)]
pub(crate) struct Sidecars {
    /// Outgate's image
    #[arg(long, value_name = "IMAGE", default_value = concat!("outgate:", env!("CARGO_PKG_VERSION")))]
    pub(crate) image: String,
    /// The image that installs the rules [default: that of --image, with -fence after its name]
    #[arg(long, value_name = "IMAGE")]
    pub(crate) fence_image: Option<String>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
    /// A Secret whose files `control` gets in /etc/outgate-credentials
    #[arg(long, value_name = "NAME")]
    pub(crate) credentials: Option<String>,
    /// Give `control` a token of the pod's service account for this audience, in /etc/outgate-identity/token
    #[arg(long, value_name = "AUDIENCE")]
    pub(crate) web_identity: Option<String>,
    /// How long a pod that is deleted keeps its network, to hand back results
    #[arg(long, value_name = "TIME", value_parser = delay, default_value = "3s")]
    pub(crate) grace: Duration,
}

#[derive(Args)]
pub(crate) struct Pod {
    /// The agent's image
    #[arg(long, value_name = "IMAGE")]
    pub(crate) image: String,
    /// The sandbox's ID, which can be used once, and the pod's name [default: generated]
    #[arg(long)]
    pub(crate) id: Option<SandboxId>,
    #[command(flatten)]
    pub(crate) sandbox: SandboxOptions,
    /// Close it after this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = outgate_policy::parse_duration)]
    pub(crate) ttl: Option<Duration>,
    /// Set a variable for the agent; may be repeated
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) variables: Vec<(String, String)>,
    /// The file that lists the shards. The chart's own pods have it here
    #[arg(long, value_name = "FILE", default_value = "/etc/outgate-keys/shards.toml")]
    pub(crate) shards: PathBuf,
    /// The agent's command, which the gate starts
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    label(text).map_err(|_| "write a variable as NAME=VALUE")
}

/// A time that may be zero.
pub(super) fn delay(text: &str) -> Result<Duration, String> {
    if matches!(text, "0" | "0s") { Ok(Duration::ZERO) } else { outgate_policy::parse_duration(text) }
}
