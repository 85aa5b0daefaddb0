//! The commands and flags under `pkg`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use outgate_launcher::options::{PinChoice, ProfileChoice};
use outgate_pkg_broker::{Hash, PythonTarget};
use outgate_trace::SandboxId;

#[derive(Subcommand)]
pub(crate) enum PkgCommand {
    /// List the packages of lockfiles, and whether each is pinned
    List {
        /// [default: the policy's lockfiles and files]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        choice: ProfileChoice,
    },
    /// Pin packages with their dependencies, also for the sandboxes that are running
    Add(Add),
    /// Write pins for what the lockfiles leave out, or for what a sandbox used
    Pin(Pin),
    /// Fetch every pin into the store now, so that runs need no registry
    Stage(Stage),
    /// Show what a sandbox changed in a lockfile or policy, and trust it from now on
    Accept(Accept),
    /// Check a Sigstore signature or attestation, offline
    Verify(Verify),
    /// Print what a sandbox downloaded, as CycloneDX
    Sbom { id: SandboxId },
    /// Remove packages from the store
    Purge(Purge),
}

#[derive(Args)]
pub(crate) struct Pin {
    /// A lockfile, a pyproject.toml, or a package such as npm:left-pad@1.3.0 [default: the policy's lockfiles]
    #[arg(value_name = "FILE|PACKAGE")]
    pub(crate) wanted: Vec<String>,
    /// Pin every file that this sandbox was given, from its trace
    #[arg(long, value_name = "ID", conflicts_with_all = ["wanted", "python", "registry", "all_builds"])]
    pub(crate) from: Option<SandboxId>,
    /// The pins file to add to, or - for standard output [default: outgate-pins.toml, beside the policy]
    #[arg(long, short, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// Pin what builds a Python source archive even where a wheel would do
    #[arg(long)]
    pub(crate) all_builds: bool,
    #[command(flatten)]
    pub(crate) resolving: Resolving,
}

#[derive(Args)]
pub(crate) struct Add {
    /// A package, such as npm:express@4, 'pypi:requests[socks]>=2', cargo:serde or go:code.test/lib@v1.2.0
    #[arg(value_name = "SPEC", required = true)]
    pub(crate) specs: Vec<String>,
    #[command(flatten)]
    pub(crate) resolving: Resolving,
}

// The flags that `pin` and `add` share.
#[derive(Args)]
pub(crate) struct Resolving {
    /// The sandbox's Python, such as 3.12 [default: that of the active environment, or of python3]
    #[arg(long, value_name = "VERSION")]
    pub(crate) python: Option<PythonTarget>,
    /// The registry to prefer, for a name that several have
    #[arg(long, value_name = "NAME")]
    pub(crate) registry: Option<String>,
    #[command(flatten)]
    pub(crate) choice: ProfileChoice,
}

#[derive(Args)]
pub(crate) struct Stage {
    /// Take pins from these files too
    #[arg(value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) pins: PinChoice,
    /// Fetch every pinned Python file, not only those for this machine
    #[arg(long)]
    pub(crate) all_platforms: bool,
}

#[derive(Args)]
pub(crate) struct Accept {
    /// [default: every changed lockfile in this folder or the policy's]
    #[arg(value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// Only show the changes, and exit with 1 if there are any
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("signed").required(true).args(["file", "digest"])))]
#[command(group(ArgGroup::new("signer").required(true).args(["identity", "repository"])))]
pub(crate) struct Verify {
    /// The file that was signed
    pub(crate) file: Option<PathBuf>,
    /// Its hash, in place of the file
    #[arg(long, value_name = "ALG:HEX")]
    pub(crate) digest: Option<Hash>,
    /// A Sigstore bundle, a PEP 740 attestation or provenance object, or npm's list of attestations
    #[arg(long, value_name = "F")]
    pub(crate) bundle: PathBuf,
    /// [default: Sigstore's public root, as this build knows it]
    #[arg(long, value_name = "F")]
    pub(crate) trusted_root: Option<PathBuf>,
    /// The signer, exactly as the certificate names it
    #[arg(long, value_name = "I", requires = "issuer")]
    pub(crate) identity: Option<String>,
    /// The OIDC issuer that vouched for the signer
    #[arg(long, value_name = "U", requires = "identity")]
    pub(crate) issuer: Option<String>,
    /// The repository, any of whose workflows may have signed
    #[arg(long, value_name = "URL")]
    pub(crate) repository: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).args(["chosen", "all"])))]
pub(crate) struct Purge {
    /// Such as npm:left-pad, pypi:six@1.16.0 or sha256:HEX
    #[arg(value_name = "PACKAGE|HASH")]
    pub(crate) chosen: Vec<String>,
    /// Empty the store
    #[arg(long)]
    pub(crate) all: bool,
}
