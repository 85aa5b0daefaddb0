//! `[api]`, `[approvals]`, and where the trace is shipped: the tables that `control` and its launcher read.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::compile::{Compiler, check_name};
use crate::file::{Amount, ListenAddress, Spanned, Text, Timeout, openable, value};
use crate::{Credential, Diagnostic, Listen, Target};

/// The operator API of `up` and `serve control`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ApiTable {
    /// Its Unix socket. Default: instances/NAME/api.sock in the state folder.
    socket: Option<PathBuf>,
    /// An address and port for it as well, over TLS and for named operators only.
    listen: Option<Spanned<Text<ListenAddress>>>,
    /// The certificate chain for `listen`, in PEM.
    certificate: Option<PathBuf>,
    /// Its key, in PEM.
    key: Option<PathBuf>,
    /// For each operator's name, the file that holds their token.
    operators: BTreeMap<Spanned<String>, PathBuf>,
    /// What each operator may do: "read-only", "approver" or "admin". Default: "admin".
    roles: BTreeMap<Spanned<String>, OperatorRole>,
    /// An address and port that serves only /metrics, /healthz and /readyz, in plain HTTP.
    monitor: Option<Spanned<Text<ListenAddress>>>,
    /// A pod in JSON, from which the API makes a sandbox's. The chart sets it.
    pod_template: Option<PathBuf>,
}

/// How requests wait for a person.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ApprovalsTable {
    /// How long a request waits before it is refused. Default: 60 s.
    wait: Option<Amount<Timeout>>,
    /// How long a question stays open, for the client's next try. Default: 1 h.
    max_age: Option<Amount<Timeout>>,
    /// Open questions for each sandbox and broker. Default: 64.
    max_pending: Option<NonZeroU16>,
    /// A URL that is told of each question and answer.
    webhook: Option<Spanned<Text<PostUrl>>>,
    /// The credential that signs the webhook's messages.
    webhook_credential: Option<Spanned<String>>,
}

value!(PostUrl(Target), |text| {
    let is_bare = text.contains("://") && !text.contains(['@', '?', '#']);
    let advice = "write an http or https URL with no user or query, such as \"https://collector.test:4318\"";
    let target = Target::parse(text).ok().filter(|_| is_bare);
    let target = target.ok_or(format!("nothing can be sent to this address\n{advice}"))?;
    target.destination.host.address().map(|ip| openable(ip.into())).transpose().map(|_| target)
});

/// The `[api]` table, checked.
#[derive(Debug, PartialEq)]
pub struct Api {
    pub socket: Option<PathBuf>,
    pub remote: Option<RemoteApi>,
    pub monitor: Option<SocketAddr>,
    pub pod_template: Option<PathBuf>,
}

/// The API's TCP listener and its operators.
#[derive(Debug, PartialEq)]
pub struct RemoteApi {
    pub address: SocketAddr,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Each one's token file, by name.
    pub operators: BTreeMap<String, PathBuf>,
    /// By name, for the operators who have been given one.
    pub roles: BTreeMap<String, OperatorRole>,
}

/// What an operator may do on the API's port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum OperatorRole {
    ReadOnly,
    /// May read, and answer or revoke approvals.
    Approver,
    #[default]
    Admin,
}

/// The `[approvals]` table, checked.
#[derive(Debug)]
pub struct Approvals {
    pub wait: Duration,
    pub max_age: Duration,
    pub max_pending: usize,
    pub webhook: Option<Recipient>,
}

/// Somewhere that `control` posts to.
#[derive(Debug, Clone)]
pub struct Recipient {
    pub url: Target,
    pub credential: Option<Credential>,
}

impl Api {
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.remote.iter().map(|remote| remote.address).chain(self.monitor)
    }

    pub fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.remote.iter().flat_map(|remote| remote.operators.values().chain([&remote.key]))
    }
}

pub(crate) fn api(table: ApiTable, brokers: &Listen<Vec<SocketAddr>>) -> Result<Api, Diagnostic> {
    for own in table.listen.iter().chain(&table.monitor) {
        let address = own.get_ref().0.0;
        let is_shared = |other: SocketAddr| {
            other.port() == address.port()
                && (other.ip() == address.ip()
                    || other.ip().is_unspecified()
                    || address.ip().is_unspecified())
        };
        if address.port() != 0 && brokers.all().any(is_shared) {
            let message = format!("sandboxes reach a broker at {address}");
            return Err(Diagnostic::error(own.span(), message, "give the operators a port of their own"));
        }
    }
    table.operators.keys().try_for_each(|name| check_name(name, "operator"))?;
    let first_operator = table.operators.keys().next().map(Spanned::span);
    let operators: BTreeMap<_, _> =
        table.operators.into_iter().map(|(name, file)| (name.into_inner(), file)).collect();
    if let Some(name) = table.roles.keys().find(|name| !operators.contains_key(name.get_ref())) {
        return Err(Diagnostic::error(
            name.span(),
            "there is no such operator",
            "use a name from api.operators",
        ));
    }
    let roles = table.roles.into_iter().map(|(name, role)| (name.into_inner(), role)).collect();
    let remote = match (table.listen, table.certificate.zip(table.key), first_operator) {
        (Some(address), Some((certificate, key)), Some(_)) => {
            Some(RemoteApi { address: address.into_inner().0.0, certificate, key, operators, roles })
        }
        (Some(address), ..) => {
            let fix = "add `certificate`, `key`, and operators = { NAME = \"token file\" }";
            return Err(Diagnostic::error(address.span(), "on a port, the API needs TLS and tokens", fix));
        }
        (None, _, Some(span)) => {
            let fix = "add api.listen, or remove them: the socket's permissions are its guard";
            return Err(Diagnostic::error(span, "operators' tokens are only for the API on a port", fix));
        }
        (None, _, None) => None,
    };
    Ok(Api {
        pod_template: table.pod_template,
        socket: table.socket,
        remote,
        monitor: table.monitor.map(|address| address.into_inner().0.0),
    })
}

pub(crate) fn approvals(table: ApprovalsTable, compiler: &Compiler) -> Result<Approvals, Diagnostic> {
    if let (Some(url), None) = (&table.webhook, &table.webhook_credential) {
        let fix = "add webhook_credential, with the name of a [credentials] table";
        return Err(Diagnostic::error(url.span(), "a webhook's messages are always signed", fix));
    }
    let time =
        |value: Option<Amount<Timeout>>, seconds| value.map_or(Duration::from_secs(seconds), |v| v.0.0);
    let wait = time(table.wait, 60);
    Ok(Approvals {
        wait,
        max_age: time(table.max_age, 3600).max(wait),
        max_pending: table.max_pending.map_or(64, |count| count.get().into()),
        webhook: recipient(table.webhook, table.webhook_credential, compiler)?,
    })
}

pub(crate) fn recipient(
    url: Option<Spanned<Text<PostUrl>>>,
    credential: Option<Spanned<String>>,
    compiler: &Compiler,
) -> Result<Option<Recipient>, Diagnostic> {
    if let (None, Some(name)) = (&url, &credential) {
        return Err(Diagnostic::error(
            name.span(),
            "there is nowhere to send this",
            "add the URL, or remove it",
        ));
    }
    let credential = credential.map(|name| compiler.credential(&name).cloned()).transpose()?;
    Ok(url.map(|url| Recipient { url: url.into_inner().0.0, credential }))
}
