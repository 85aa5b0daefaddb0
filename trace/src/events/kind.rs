//! The kinds of event, each with its name in the JSON and the fields of its `detail`.

use super::field;

macro_rules! event_kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal { $($field:ident),* })*) => {
        /// The kind of an event, which is its `event` in the JSON.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum EventKind {
            $($(#[$doc])* $kind,)*
            /// A kind that only a later release knows. It is never written.
            Unknown,
        }

        impl EventKind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                    Self::Unknown => "unknown",
                }
            }

            pub fn named(name: &str) -> Self {
                match name {
                    $($name => Self::$kind,)*
                    _ => Self::Unknown,
                }
            }

            fn own_keys(self) -> &'static [&'static str] {
                match self {
                    $(Self::$kind => const { &[$(field::$field.key()),*] },)*
                    Self::Unknown => &[],
                }
            }
        }
    };
}

/// The keys that the brokers' runtime and `control` may add to an event of any kind.
const COMMON_KEYS: &[&str] = &[
    field::FAULT.key(),
    field::MESSAGE.key(),
    field::FIX.key(),
    field::PID.key(),
    field::EXECUTABLE.key(),
    field::CLIENT.key(),
    field::SKIPPED.key(),
    field::BUDGET.key(),
    field::LEASED.key(),
    field::GRANT.key(),
    field::HELD.key(),
    field::KIND.key(),
    field::DURATION_MS.key(),
    field::REPLAYED.key(),
];

event_kinds! {
    /// A DNS packet, whether or not it is a valid question.
    DnsQuery = "dns.query" { TRANSPORT, SIZE, RECORD_TYPE, ADDRESSES, PACKET, WILDCARD_NAME }
    /// The result of an upstream look-up, in `resolve` mode.
    DnsEnd = "dns.end" { ADDRESSES, CNAMES, DROPPED }
    /// The refusal of a connection to the resolver.
    DnsConnection = "dns.connection" {}
    /// Most of a sandbox's questions are being dropped.
    DnsFlood = "dns.flood" {}
    /// The decision about an HTTP request.
    FetchRequest = "fetch.request" {
        ENTRANCE, METHOD, QUERY_BYTES, HTTP2, WEBSOCKET, CREDENTIAL, REDIRECTED, THROUGH_PARENT, SECRETS,
        NOT_SEARCHED, SERVICE, UPDATES, REFS, DELETES, WILDCARD_NAME, DROPPED_HEADERS, TICKET, METER, ACCOUNT, MODEL,
        STRIPPED, RESERVED
    }
    /// A call inside a request or a WebSocket: of an MCP tool, a GraphQL mutation or a model.
    FetchCall = "fetch.call" { CALL, TOOL, ARGUMENTS_BYTES, MUTATION, METER, ACCOUNT, MODEL, STRIPPED, RESERVED }
    /// What a call of a model used.
    FetchUsage = "fetch.usage" { ACCOUNT, MODEL, RESERVED, CHARGED, TOKENS, WORST_CASE }
    /// The decision about a tunnel.
    FetchTunnel = "fetch.tunnel" { ENTRANCE, PROTOCOL, THROUGH_PARENT, WILDCARD_NAME }
    /// Secrets that were found in a stream, before they go out.
    FetchSecret = "fetch.secret" { SECRETS }
    /// The result of a request or a tunnel.
    FetchEnd = "fetch.end" { ADDRESS, STATUS, SCRUBBED, SECRETS, LOCATION, MAY_FOLLOW }
    /// The refusal of a connection that had no readable request, or no route.
    FetchConnection = "fetch.connection" { PROTOCOL, LAST_RECORDED }
    /// A budget's ceiling was raised while a stream went on.
    BudgetLease = "budget.lease" {}
    /// The decision about a listing.
    PkgMetadata = "pkg.metadata" { NAME }
    /// The decision about a package's file.
    PkgDownload = "pkg.download" { NAME }
    /// The decision about a request that names no package.
    PkgRequest = "pkg.request" {}
    /// The decision about a CONNECT to a registry's name.
    PkgTunnel = "pkg.tunnel" {}
    /// A file was pinned at its first use.
    PkgPin = "pkg.pin" { SOURCE, HASHES, PATH, VERSION }
    /// The result of a listing or a download.
    PkgEnd = "pkg.end" {
        SOURCE, HASHES, PATH, VERSION, SHA256, FROM, RANGE, SCRIPTS, PROVENANCE, VERSIONS, TAGS, REDIRECTED_TO,
        HIDDEN, OFFERED, ABSENT
    }
    /// The refusal of a connection to the package broker.
    PkgConnection = "pkg.connection" {}
    /// The decision about an upload or a part.
    UploadRequest = "upload.request" { KIND, UPLOAD, PART }
    /// The result of an upload or a part.
    UploadEnd = "upload.end" {
        KIND, SIZE, SHA256, ETAG, CHECKSUM, METADATA, UPLOAD, PARTS, PART, FILE, CHECKSUMS
    }
    /// A multipart upload began.
    UploadBegin = "upload.begin" { KIND, UPLOAD, METADATA, CHECKSUM }
    /// A multipart upload was aborted or abandoned, or ended with its `up`.
    UploadDrop = "upload.drop" { KIND, UPLOAD }
    /// An S3 request that changes nothing.
    UploadLook = "upload.look" { KIND, OPERATION }
    /// An upload was given new metadata.
    UploadRelabel = "upload.relabel" { KIND, METADATA }
    /// A folder marker was made or removed.
    UploadFolder = "upload.folder" { KIND, METADATA }
    /// The refusal of a connection to the upload broker.
    UploadConnection = "upload.connection" {}
    /// A scan's verdict, which is the event's reason.
    ArtifactScan = "artifact.scan" { KIND, SHA256, FILE_TYPE, FINDINGS, RULES, GAPS, CLAMD }
    /// A release by the policy, or one that it held for approval.
    ArtifactRelease = "artifact.release" { KIND, SHA256, DESTINATION, LOCATION, OPERATOR, NOTE }
    /// An exchange was added to the sandbox's recording.
    RecordingExchange = "recording.exchange" { EXCHANGE, BYTES }
    /// An exchange could not be recorded.
    RecordingGap = "recording.gap" {}
    /// The sandbox asked for its recent refusals.
    SandboxWhy = "sandbox.why" {}
    /// The sandbox was opened.
    SandboxOpen = "sandbox.open" {
        EVIDENCE, LABELS, ADDRESSES, EXPIRES, OFFLINE, APPLIANCE, COMMAND, FOLDER, READABLE, WRITABLE, HOME,
        PUBLISHED, FORWARDED, TTL_MS, ATTACHED, IMAGE, IMAGE_ID, OPERATOR, NOTE, POLICY_FILE, POLICY_SHA256,
        LOCKFILES, PINS, GIT_DEPENDENCIES, ALLOW, ONLY_ALLOWED, NAMESPACE, RECORD, REPLAY, LEARN
    }
    /// `control` has started again, and serves the sandbox.
    SandboxResume = "sandbox.resume" {
        EVIDENCE, LABELS, ADDRESSES, EXPIRES, OFFLINE, APPLIANCE, COMMAND, FOLDER, READABLE, WRITABLE, HOME,
        PUBLISHED, FORWARDED, TTL_MS, ATTACHED, IMAGE, IMAGE_ID, OPERATOR, NOTE, POLICY_FILE, POLICY_SHA256,
        LOCKFILES, PINS, GIT_DEPENDENCIES, ALLOW, ONLY_ALLOWED, NAMESPACE, RECORD, REPLAY, LEARN
    }
    /// A pod redeemed the sandbox's claim.
    SandboxClaim = "sandbox.claim" {}
    /// The command of `run` is running.
    SandboxStart = "sandbox.start" { FENCE, LIMITS }
    /// The sandbox ended for good.
    SandboxClose = "sandbox.close" {
        EXIT_CODE, DURATION_MS, TIMED_OUT, EXPOSED, LEASE, LAUNCHER, LOCKFILES, POLICY_SHA256, LIMITS_REACHED,
        NESTED_SANDBOX, DISCARDED, FILES, GIT, NOT_SAVED, OPERATOR, NOTE
    }
    /// The sandbox's `up` ended, and a later one can go on.
    SandboxPause = "sandbox.pause" {
        EXIT_CODE, DURATION_MS, TIMED_OUT, EXPOSED, LEASE, LAUNCHER, LOCKFILES, POLICY_SHA256, LIMITS_REACHED,
        NESTED_SANDBOX, DISCARDED, FILES, GIT, NOT_SAVED, OPERATOR, NOTE
    }
    /// The sandbox ended, and its trace could not be sealed.
    SandboxAbort = "sandbox.abort" {
        EXIT_CODE, DURATION_MS, TIMED_OUT, EXPOSED, LEASE, LAUNCHER, LOCKFILES, POLICY_SHA256, LIMITS_REACHED,
        NESTED_SANDBOX, DISCARDED, FILES, GIT, NOT_SAVED, OPERATOR, NOTE
    }
    /// A new step began.
    SandboxMark = "sandbox.mark" { UPTIME_MS }
    /// The sandbox was given another profile.
    SandboxSwitch = "sandbox.switch" {
        FROM, OPERATOR, NOTE, POLICY_FILE, POLICY_SHA256, LOCKFILES, PINS, GIT_DEPENDENCIES, ALLOW, ONLY_ALLOWED, RUNNING,
        KILLED
    }
    /// An operator or a tripwire cut the sandbox off.
    SandboxStop = "sandbox.stop" { OPERATOR, NOTE }
    /// An operator lifted a stop.
    SandboxUnstop = "sandbox.unstop" { OPERATOR, NOTE }
    /// The policy was reloaded, or a reload was refused.
    PolicyReload = "policy.reload" { FROM, OPERATOR, NOTE, POLICY_FILE, POLICY_SHA256, LOCKFILES, PINS, GIT_DEPENDENCIES }
    /// A request waits for an operator's approval.
    GrantRequest = "grant.request" { GRANT, CREDENTIAL, EXPIRES, USES, FACTS }
    /// An operator approved a request.
    GrantApprove = "grant.approve" { GRANT, CREDENTIAL, EXPIRES, USES, OPERATOR, NOTE, DECIDED }
    /// An operator denied a request.
    GrantDeny = "grant.deny" { GRANT, CREDENTIAL, EXPIRES, USES, OPERATOR, NOTE, DECIDED }
    /// An operator revoked a grant.
    GrantRevoke = "grant.revoke" { GRANT, CREDENTIAL, EXPIRES, USES, OPERATOR, NOTE, DECIDED }
    /// An operator allowed what no rule allows.
    GrantBreakGlass = "grant.break-glass" { GRANT, CREDENTIAL, EXPIRES, USES, OPERATOR, NOTE, DECIDED }
    /// A grant's time has passed.
    GrantExpire = "grant.expire" { GRANT }
    /// One use of a grant, before the request that takes it.
    GrantUse = "grant.use" { GRANT }
    /// A credential was renewed, or became unavailable.
    CredentialRotate = "credential.rotate" {}
    /// A broker is serving.
    BrokerStart = "broker.start" { PID, CONFINEMENT }
    /// A broker or `control` died.
    BrokerExit = "broker.exit" { EXIT_STATUS }
    /// The trace reached `trace.max_bytes`.
    TraceFull = "trace.full" {}
    /// A damaged end of a file was set aside.
    TraceRepair = "trace.repair" { BYTES, SET_ASIDE }
    /// Requests were refused, and could not be recorded.
    TraceGap = "trace.gap" { REQUESTS }
    /// Some of the sandbox's evidence was removed or changed.
    TraceLost = "trace.lost" {}
    /// The control database or the instance's socket was removed.
    StateLost = "state.lost" {}
}

impl EventKind {
    /// Whether its `detail` may have this key. A debug build checks that of every event that it writes.
    pub(crate) fn has_key(self, key: &str) -> bool {
        self.own_keys().contains(&key) || COMMON_KEYS.contains(&key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_kind() {
        let manual = include_str!("../../../docs/trace.md");
        for kind in EventKind::ALL {
            assert!(manual.contains(&format!("`{}`", kind.name())), "docs/trace.md lacks {}", kind.name());
            assert_eq!(EventKind::named(kind.name()), *kind);
        }
    }
}
