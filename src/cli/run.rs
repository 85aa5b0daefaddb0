//! The flags of `run` and `home`.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use outgate_policy::{HomeKind, Size};
use outgate_trace::SandboxId;

use super::SandboxOptions;

#[derive(Args)]
pub(crate) struct Run {
    /// The sandbox's ID, which can be used once [default: generated]
    #[arg(long)]
    pub(crate) id: Option<SandboxId>,
    #[command(flatten)]
    pub(crate) sandbox: SandboxOptions,
    /// Run it in a Docker container of this image, which has none of the host's files but those of --read and --write
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["home", "processes"])]
    pub(crate) image: Option<String>,
    /// Kill everything in the sandbox after this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = outgate_policy::parse_duration)]
    pub(crate) ttl: Option<Duration>,
    /// Pass a variable on, or set one; may be repeated
    #[arg(long = "env", value_name = "NAME[=VALUE]")]
    pub(crate) variables: Vec<OsString>,
    /// Let the command read this as well as the system, the toolchains and the project; may be repeated
    #[arg(long = "read", value_name = "PATH")]
    pub(crate) readable: Vec<PathBuf>,
    /// Let the command write here as well as in the project; may be repeated
    #[arg(long = "write", value_name = "PATH")]
    pub(crate) writable: Vec<PathBuf>,
    /// `project` keeps the command's home folder between this project's runs, and `fresh` doesn't [default: project]
    #[arg(long, value_name = "KIND")]
    pub(crate) home: Option<HomeKind>,
    /// The command's memory; a third of it bounds the in-memory folders [default: three quarters of the host's]
    #[arg(long, value_name = "SIZE", value_parser = outgate_policy::parse_memory)]
    pub(crate) max_memory: Option<Size>,
    /// Processes and threads together [default: 8192]
    #[arg(long, value_name = "N")]
    pub(crate) max_processes: Option<NonZeroU32>,
    /// Open this port of the sandbox on the host's loopback; may be repeated
    #[arg(long, value_name = "PORT", value_parser = port)]
    pub(crate) publish: Vec<u16>,
    /// Let the command reach this port of the host's loopback; may be repeated
    #[arg(long, value_name = "PORT", value_parser = port)]
    pub(crate) forward: Vec<u16>,
    /// Exit with 1 if the command succeeded and something was refused
    #[arg(long)]
    pub(crate) fail_on_refusal: bool,
    /// Write the signed receipt here at the end
    #[arg(long, value_name = "FILE")]
    pub(crate) receipt: Option<PathBuf>,
    /// Add the calling process's ID and executable to events
    #[arg(long)]
    pub(crate) processes: bool,
    /// The command and its arguments [default with --image: the image's own]
    #[arg(value_name = "CMD", required_unless_present = "image", trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Subcommand)]
pub(crate) enum HomeCommand {
    /// List the kept homes, with their projects and sizes
    List,
    /// Remove a project's home, so that its next run starts with an empty one
    Clear(ClearHomes),
}

#[derive(Args)]
#[group(multiple = false)]
pub(crate) struct ClearHomes {
    /// The project's folder [default: the project that this folder is in]
    pub(crate) project: Option<PathBuf>,
    /// Those of the projects whose folders no longer exist
    #[arg(long)]
    pub(crate) gone: bool,
    /// Every one in the state folder
    #[arg(long)]
    pub(crate) all: bool,
}

fn port(text: &str) -> Result<u16, &'static str> {
    let number = text.parse().ok().filter(|number| *number > 0);
    number.ok_or("give one port from 1 to 65535; it has the same number inside and on the host")
}
