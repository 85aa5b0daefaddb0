//! The flags of `artifacts`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use outgate_launcher::options::ProfileChoice;
use outgate_trace::SandboxId;

#[derive(Subcommand)]
pub(crate) enum ArtifactsCommand {
    /// List a sandbox's artifacts, once each has been scanned
    List {
        /// [default: those of every sandbox that wait for review]
        id: Option<SandboxId>,
    },
    /// Print artifacts' findings and decisions, and a preview without their secrets
    Show {
        id: SandboxId,
        /// Digests, or names [default: all]
        #[arg(value_name = "ARTIFACT")]
        chosen: Vec<String>,
    },
    /// Copy artifacts to a folder or a bucket, checking each against its digest
    Release(Release),
    /// Keep artifacts from being released, under any name
    Reject {
        id: SandboxId,
        /// Digests, or names
        #[arg(value_name = "ARTIFACT", required = true)]
        chosen: Vec<String>,
        #[command(flatten)]
        note: Note,
    },
    /// Make a new artifact from a text file, without its secrets
    Redact {
        id: SandboxId,
        /// Digests, or names
        #[arg(value_name = "ARTIFACT", required = true)]
        chosen: Vec<String>,
    },
    /// Scan artifacts again, under the policy as it is now
    Rescan {
        id: SandboxId,
        /// Digests, or names [default: all]
        #[arg(value_name = "ARTIFACT")]
        chosen: Vec<String>,
    },
    /// Scan files of your own as if they had been uploaded
    Scan(ScanFiles),
    /// Remove artifacts' files, and keep their records
    Purge(PurgeArtifacts),
}

#[derive(Args)]
pub(crate) struct Note {
    /// Record this reason with the decision
    #[arg(long, value_name = "TEXT", value_parser = short_note)]
    pub(crate) note: Option<String>,
}

fn short_note(text: &str) -> Result<String, &'static str> {
    (text.len() <= 4096).then(|| text.to_owned()).ok_or("a note is up to 4096 bytes; link to the rest")
}

#[derive(Args)]
#[command(group(ArgGroup::new("place").required(true)))]
pub(crate) struct Release {
    pub(crate) id: SandboxId,
    /// Digests, or names [default: all that have not been rejected]
    #[arg(value_name = "ARTIFACT")]
    pub(crate) chosen: Vec<String>,
    /// A folder, which is made if need be. Nothing in it is overwritten
    #[arg(long, value_name = "DIR", group = "place")]
    pub(crate) to: Option<PathBuf>,
    /// One of the policy's artifacts.destinations
    #[arg(long, value_name = "NAME", group = "place")]
    pub(crate) destination: Option<String>,
    /// Only artifacts of this kind
    #[arg(long)]
    pub(crate) kind: Option<String>,
    /// Also release those that are not clean, and rejected ones that you name
    #[arg(long)]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) note: Note,
}

#[derive(Args)]
pub(crate) struct ScanFiles {
    /// Files, or folders to go through
    #[arg(value_name = "PATH", required = true)]
    pub(crate) paths: Vec<PathBuf>,
    /// The kind whose allowed types apply [default: the first]
    #[arg(long)]
    pub(crate) kind: Option<String>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub(crate) struct PurgeArtifacts {
    #[arg(group = "which")]
    pub(crate) id: Option<SandboxId>,
    /// Digests, or names [default: all]
    #[arg(value_name = "ARTIFACT")]
    pub(crate) chosen: Vec<String>,
    /// Of every sandbox, those whose retention period has ended
    #[arg(long, group = "which")]
    expired: bool,
    /// Of every sandbox, those uploaded longer ago than this, such as 30d
    #[arg(long, value_name = "TIME", value_parser = outgate_policy::parse_age, group = "which")]
    pub(crate) older_than: Option<Duration>,
    #[command(flatten)]
    pub(crate) note: Note,
}
