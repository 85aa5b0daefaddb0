//! The commands that show what a deployment enforces, and their flags.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use outgate_fixtures::Ports;
use outgate_link::Brokers;
use outgate_policy::parse_duration;
use outgate_trace::SandboxId;

#[derive(Args)]
pub(crate) struct CanaryPlace {
    /// The canary's folder, with its log and its rules [default: canary, in the state folder]
    #[arg(long, value_name = "DIR")]
    pub(crate) canary: Option<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "What is not given stays as it was at the last start.")]
pub(crate) struct Canary {
    /// An address that the brokers can reach, and that the sandbox could but for its fence [default: 127.0.0.1]
    #[arg(long, value_name = "IP[,IP]", value_delimiter = ',')]
    pub(crate) listen: Vec<IpAddr>,
    /// An IPv6 address as well [default: ::1, beside loopback]
    #[arg(long, value_name = "IP")]
    pub(crate) ipv6: Option<std::net::Ipv6Addr>,
    /// A second, private address, which the rules don't open [default: 127.0.0.9, beside loopback]
    #[arg(long, value_name = "IP")]
    pub(crate) inner: Option<IpAddr>,
    /// [default: 80,443,53,8443, or on loopback any that are free]
    #[arg(long, value_name = "HTTP,HTTPS,DNS,OTHER", value_parser = ports)]
    pub(crate) ports: Option<Ports>,
    /// Only print the rules of the canary that last ran here
    #[arg(long, conflicts_with_all = ["listen", "ipv6", "inner", "ports"])]
    pub(crate) rules: bool,
    #[command(flatten)]
    pub(crate) place: CanaryPlace,
}

#[derive(Args)]
#[command(group(ArgGroup::new("mode")))]
#[command(after_help = "With no mode it runs inside a sandbox, and prints its attempts for --judge.")]
pub(crate) struct Check {
    /// Set everything up on loopback, and run every case
    #[arg(long = "self", group = "mode")]
    pub(crate) on_its_own: bool,
    /// With --self: leave out the brokers and the fence, to see the cases fail
    #[arg(long, requires = "on_its_own")]
    pub(crate) unfenced: bool,
    /// Outside: judge the attempts in this file, or - for standard input
    #[arg(long, value_name = "FILE", group = "mode")]
    pub(crate) judge: Option<PathBuf>,
    /// With --judge: the sandbox that made them [default: the one that they name]
    #[arg(long, value_name = "ID", requires = "judge")]
    pub(crate) sandbox: Option<SandboxId>,
    /// Try the cases that apply to any proxy on this one, such as http://127.0.0.1:3128
    #[arg(long, value_name = "URL", group = "mode")]
    pub(crate) proxy: Option<String>,
    /// Inside: prove the fence, and only then become CMD
    #[arg(long, group = "mode", conflicts_with = "only")]
    pub(crate) gate: bool,
    /// With --gate: how long to keep trying [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "gate")]
    pub(crate) wait: Option<Duration>,
    /// With --gate: also refuse to start as root, with a capability, or able to gain one
    #[arg(long, requires = "gate")]
    pub(crate) unprivileged: bool,
    /// With --gate: the address of the pod's node, which must be out of reach, as must the default gateway
    #[arg(long, value_name = "IP[,IP]", value_delimiter = ',', requires = "gate")]
    pub(crate) node: Vec<IpAddr>,
    /// Inside: take the variables in this folder, from `env --to` or `lease --to`, and give them to CMD
    #[arg(long, value_name = "DIR")]
    pub(crate) settings: Option<PathBuf>,
    /// Print the cases, and run none
    #[arg(long, group = "mode")]
    pub(crate) list: bool,
    /// Only the cases whose ID begins so; may be repeated
    #[arg(long, value_name = "PREFIX")]
    pub(crate) only: Vec<String>,
    /// Exit with 1 also if a case that could apply was skipped
    #[arg(long)]
    pub(crate) no_skips: bool,
    #[arg(long, value_enum, default_value = "text")]
    pub(crate) format: CheckFormat,
    /// Inside: where the brokers are [default: $OUTGATE_BROKERS, which `run` and `env` set]
    #[arg(long, value_name = "dns=IP:PORT,…")]
    pub(crate) brokers: Option<Brokers>,
    #[command(flatten)]
    pub(crate) place: CanaryPlace,
    #[arg(value_name = "CMD", last = true, requires = "gate")]
    pub(crate) command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum CheckFormat {
    Text,
    Json,
    Junit,
}

#[derive(Args)]
#[command(group(ArgGroup::new("mode").conflicts_with_all(["observed", "results", "answers", "require", "to"])))]
pub(crate) struct Review {
    /// Inside a sandbox, before its agent starts: print what can be seen from there
    #[arg(long, group = "mode")]
    pub(crate) observe: bool,
    /// Print an answers file to fill in
    #[arg(long, group = "mode")]
    pub(crate) questions: bool,
    /// Check the signature of a review, in any format
    #[arg(long, value_name = "FILE", group = "mode", requires = "key")]
    pub(crate) verify: Option<PathBuf>,
    /// With --verify: the public key, as a PEM file or in hex
    #[arg(long, value_name = "PUBLIC", requires = "verify")]
    pub(crate) key: Option<String>,
    /// What --observe printed, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub(crate) observed: Option<PathBuf>,
    /// What `check --json` printed; may be repeated
    #[arg(long, value_name = "FILE")]
    pub(crate) results: Vec<PathBuf>,
    /// The operator's answers
    #[arg(long, value_name = "FILE")]
    pub(crate) answers: Option<PathBuf>,
    /// The sandbox that was observed [default: the one that the observations name]
    #[arg(long, value_name = "ID")]
    pub(crate) sandbox: Option<SandboxId>,
    /// The profile that agents get [default: that sandbox's, or default]
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<String>,
    /// [default: by the name after --to, or text]
    #[arg(long, value_enum)]
    pub(crate) format: Option<ReviewFormat>,
    /// [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub(crate) to: Option<PathBuf>,
    /// Exit with 1 unless it is fit for this kind of work [default: non-sensitive]
    #[arg(long, value_enum, value_name = "WORK")]
    pub(crate) require: Option<Work>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum ReviewFormat {
    Text,
    Markdown,
    Json,
    Html,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Work {
    NonSensitive,
    Sensitive,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("which").required(true)))]
pub(crate) struct Report {
    #[arg(group = "which")]
    pub(crate) id: Option<SandboxId>,
    /// One page for every sandbox with this label; if repeated, with all of them
    #[arg(long = "label", value_name = "K=V", value_parser = outgate_launcher::options::label, group = "which", conflicts_with_all = ["key", "markdown"])]
    pub(crate) labels: Vec<(String, String)>,
    /// [default: standard output, or on a terminal ID.html or batch.html]
    #[arg(long, value_name = "FILE")]
    pub(crate) to: Option<PathBuf>,
    /// The public key to trust, as a PEM file or in hex [default: the one on record]
    #[arg(long, value_name = "PUBLIC")]
    pub(crate) key: Option<String>,
    /// Write only the summary that ends a run, as Markdown
    #[arg(long, conflicts_with = "json")]
    pub(crate) markdown: bool,
}

fn ports(text: &str) -> Result<Ports, &'static str> {
    match text.split(',').map(str::parse).collect::<Result<Vec<u16>, _>>().as_deref() {
        Ok(&[http, https, dns, other]) => Ok(Ports { http, https, dns, other }),
        _ => Err("write four ports, such as 80,443,53,8443"),
    }
}
