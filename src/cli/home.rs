//! The flags of `home`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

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
