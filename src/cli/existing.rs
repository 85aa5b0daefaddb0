//! Which argument of a command names a sandbox that exists already, and so may be `last`.

use outgate_trace::SandboxId;

use super::{
    ApprovalsCommand, ArtifactsCommand, Command, PkgCommand, PolicyCommand, SandboxCommand, TraceCommand,
};

impl Command {
    pub(crate) fn existing_sandbox(&mut self) -> Option<&mut SandboxId> {
        match self {
            Self::Trace(
                TraceCommand::Show { id, .. } | TraceCommand::Why { id } | TraceCommand::Export { id, .. },
            )
            | Self::Policy(PolicyCommand::Suggest { id })
            | Self::Pkg(PkgCommand::Sbom { id })
            | Self::Sandbox(
                SandboxCommand::Switch { id, .. }
                | SandboxCommand::Mark { id, .. }
                | SandboxCommand::Close { id, .. }
                | SandboxCommand::Receipt { id },
            )
            | Self::Artifacts(
                ArtifactsCommand::Show { id, .. }
                | ArtifactsCommand::Reject { id, .. }
                | ArtifactsCommand::Redact { id, .. }
                | ArtifactsCommand::Rescan { id, .. },
            ) => Some(id),
            Self::Trace(TraceCommand::Verify { id, .. })
            | Self::Recording(super::RecordingCommand::Purge { id, .. })
            | Self::Artifacts(ArtifactsCommand::List { id })
            | Self::Approvals(
                ApprovalsCommand::List { sandbox: id, .. } | ApprovalsCommand::Watch { sandbox: id },
            ) => id.as_mut(),
            Self::Artifacts(ArtifactsCommand::Release(options)) => Some(&mut options.id),
            Self::Artifacts(ArtifactsCommand::Purge(options)) => options.id.as_mut(),
            // The shards have state folders of their own.
            Self::Stop(options) | Self::Resume(options) if options.shards.is_none() => options.id.as_mut(),
            Self::BreakGlass(options) => Some(&mut options.id),
            Self::Check(options) => options.sandbox.as_mut(),
            Self::Review(options) => options.sandbox.as_mut(),
            Self::Report(options) => options.id.as_mut(),
            _ => None,
        }
    }
}
