//! Why something was refused. The codes are stable: users script against them.

use std::fmt;

/// Whose doing a refusal is. A denial must never look like an outage, nor the reverse.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The policy doesn't allow it.
    Policy,
    /// The sandbox sent something malformed, asked for what doesn't exist, or gave up.
    Sandbox,
    /// The sandbox used up one of its limits.
    Budget,
    Upstream,
    Broker,
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Sandbox => "sandbox",
            Self::Budget => "budget",
            Self::Upstream => "upstream",
            Self::Broker => "broker",
        }
    }
}

impl Reason {
    /// Whether Outgate itself said no. Otherwise something failed, what was asked for doesn't exist, or a
    /// condition that the client set doesn't hold.
    pub fn is_denial(self) -> bool {
        !matches!(self.fault(), Fault::Upstream | Fault::Broker)
            && !matches!(self, Self::PackageNotFound | Self::PackageWithheld | Self::NoSuchHost)
            && !matches!(self, Self::NoSuchKey | Self::NoSuchUpload | Self::NameTaken | Self::EtagChanged)
    }
}

macro_rules! reasons {
    ($($name:ident $code:literal $fault:ident $status:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn code(self) -> &'static str {
                match self { $(Self::$name => $code,)* }
            }

            pub fn fault(self) -> Fault {
                match self { $(Self::$name => Fault::$fault,)* }
            }

            /// The HTTP status that carries it.
            pub fn status(self) -> u16 {
                match self { $(Self::$name => $status,)* }
            }
        }
    };
}

reasons! {
    HostNotAllowed "host-not-allowed" Policy 403,
    HostDenied "host-denied" Policy 403,
    PortNotAllowed "port-not-allowed" Policy 403,
    MethodNotAllowed "method-not-allowed" Policy 403,
    PathNotAllowed "path-not-allowed" Policy 403,
    BodyNotAllowed "body-not-allowed" Policy 403,
    PathDenied "path-denied" Policy 403,
    BodyDenied "body-denied" Policy 403,
    WebSocketNotAllowed "websocket-not-allowed" Policy 403,
    SecretInRequest "secret-in-request" Policy 403,
    CredentialInResponse "credential-in-response" Policy 403,
    OwnKey "own-key" Policy 403,
    PlaceholderMisplaced "placeholder-misplaced" Policy 403,
    ModelNotAllowed "model-not-allowed" Policy 403,
    ToolNotAllowed "tool-not-allowed" Policy 403,
    OperationNotAllowed "operation-not-allowed" Policy 403,
    RepositoryNotAllowed "repository-not-allowed" Policy 403,
    PushNotAllowed "push-not-allowed" Policy 403,
    RefNotAllowed "ref-not-allowed" Policy 403,
    DeleteNotAllowed "delete-not-allowed" Policy 403,
    RedirectNotGranted "redirect-not-granted" Policy 403,
    TokenRequired "token-required" Policy 407,
    OtherUser "other-user" Policy 403,
    RegistryHost "registry-host" Policy 403,
    AddressNotAllowed "address-not-allowed" Policy 403,
    AddressForbidden "address-forbidden" Policy 403,
    OwnAddress "own-address" Policy 403,
    NoRoute "no-route" Policy 403,
    SearchSuffix "search-suffix" Policy 403,
    Housekeeping "housekeeping" Policy 403,
    NotSupported "not-supported" Policy 403,
    PackageNotPinned "package-not-pinned" Policy 403,
    HashMismatch "hash-mismatch" Policy 403,
    PackageTooLarge "package-too-large" Policy 403,
    PackageDenied "package-denied" Policy 403,
    PublishedTooLate "published-too-late" Policy 403,
    ReleaseTooNew "release-too-new" Policy 403,
    ReleaseDateUnknown "release-date-unknown" Policy 403,
    Advisory "advisory" Policy 403,
    InstallScript "install-script" Policy 403,
    SourcePackage "source-package" Policy 403,
    ProvenanceMissing "provenance-missing" Policy 403,
    ProvenanceInvalid "provenance-invalid" Policy 403,
    Offline "offline" Policy 403,
    NotRecorded "not-recorded" Policy 403,
    RegistryHostUnknown "registry-host-unknown" Policy 403,
    NoSuchRoute "no-such-route" Policy 404,
    UploadsDisabled "uploads-disabled" Policy 403,
    WriteOnly "write-only" Policy 405,
    NoSuchKind "no-such-kind" Policy 404,
    SandboxStopped "sandbox-stopped" Policy 403,
    SandboxClosed "sandbox-closed" Policy 403,
    UnknownClient "unknown-client" Policy 403,
    RuleWithdrawn "rule-withdrawn" Policy 403,
    ApprovalDenied "approval-denied" Policy 403,
    ApprovalTimeout "approval-timeout" Policy 403,
    GrantRevoked "grant-revoked" Policy 403,
    GrantExpired "grant-expired" Policy 403,
    BadRequest "bad-request" Sandbox 400,
    BadQuery "bad-query" Sandbox 400,
    HostInvalid "host-invalid" Sandbox 400,
    HostMismatch "host-mismatch" Sandbox 403,
    PathAmbiguous "path-ambiguous" Sandbox 403,
    BodyUnreadable "body-unreadable" Sandbox 403,
    SniMismatch "sni-mismatch" Sandbox 403,
    SniMissing "sni-missing" Sandbox 403,
    TlsRequired "tls-required" Sandbox 403,
    TlsFailed "tls-failed" Sandbox 400,
    NameInvalid "name-invalid" Sandbox 400,
    MetadataTooLarge "metadata-too-large" Sandbox 400,
    ChecksumMismatch "checksum-mismatch" Sandbox 400,
    NoSuchUpload "no-such-upload" Sandbox 404,
    PartInvalid "part-invalid" Sandbox 400,
    NameTaken "name-taken" Sandbox 412,
    EtagChanged "etag-changed" Sandbox 412,
    NoSuchKey "no-such-key" Sandbox 404,
    UploadAbandoned "upload-abandoned" Sandbox 408,
    HeadersTooLarge "headers-too-large" Sandbox 431,
    TooSlow "too-slow" Sandbox 408,
    ClientGone "client-gone" Sandbox 400,
    PackageNotFound "package-not-found" Sandbox 404,
    PackageWithheld "package-withheld" Sandbox 502,
    NoSuchHost "no-such-host" Sandbox 502,
    BudgetExhausted "budget-exhausted" Budget 403,
    TokensExhausted "tokens-exhausted" Budget 403,
    RequestsExhausted "requests-exhausted" Budget 403,
    TooManyNames "too-many-names" Budget 403,
    RateExceeded "rate-exceeded" Budget 429,
    TooManyConnections "too-many-connections" Budget 429,
    RequestTooLarge "request-too-large" Budget 413,
    ResponseTooLarge "response-too-large" Budget 403,
    PackTooLarge "pack-too-large" Budget 413,
    FileTooLarge "file-too-large" Budget 413,
    TotalTooLarge "total-too-large" Budget 413,
    TooManyFiles "too-many-files" Budget 413,
    TooManyParts "too-many-parts" Budget 413,
    TooManyApprovals "too-many-approvals" Budget 429,
    TraceFull "trace-full" Budget 403,
    UpstreamUnresolved "upstream-unresolved" Upstream 502,
    UpstreamUnreachable "upstream-unreachable" Upstream 502,
    UpstreamTls "upstream-tls" Upstream 502,
    UpstreamTimeout "upstream-timeout" Upstream 504,
    UpstreamFailed "upstream-failed" Upstream 502,
    ProxyRefused "proxy-refused" Upstream 502,
    CredentialUnavailable "credential-unavailable" Broker 503,
    TraceFailed "trace-failed" Broker 503,
    StorageFailed "storage-failed" Broker 503,
    QuarantineFull "quarantine-full" Broker 507,
    Overloaded "overloaded" Broker 503,
    ShuttingDown "shutting-down" Broker 503,
    ControlLost "control-lost" Broker 503,
}

/// A refusal that explains itself: the code, the rule, what happened and what to change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub rule: Option<String>,
    pub message: String,
    pub fix: String,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { reason, rule: None, message: message.into(), fix: fix.into() }
    }

    pub fn by(self, rule: impl Into<String>) -> Self {
        Self { rule: Some(rule.into()), ..self }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.reason.code(), self.message, self.fix)
    }
}

impl std::error::Error for Refusal {}
