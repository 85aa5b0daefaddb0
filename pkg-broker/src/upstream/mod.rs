//! GETs from a registry, through the one dialler. Nothing of a sandbox's request is in them.

mod document;
mod pacing;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, ETAG, HOST, IF_NONE_MATCH, LAST_MODIFIED, LOCATION, USER_AGENT,
};
use hyper::{Request, Response, StatusCode};
use jiff::Timestamp;
use outgate_brokers::{Permit, http};
use outgate_net::{ConnectionPool, Dialler, HttpVersion, PooledConnection, Recorded, Vault, upstream_failed};
use outgate_policy::{Destination, Guard, Profile, Reason, Refusal, Registry, Scheme, Target};
use outgate_trace::field;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use url::Url;

pub(crate) use self::document::{Document, RawDocument};
use self::pacing::{BACK_OFF, Pacing};
use crate::protocol::mail_date;

const MAX_AT_ONCE: usize = 24;
const MAX_REDIRECTS: usize = 5;
/// For the answer to begin, and between its pieces. A caching mirror may first fetch the file itself.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Upstream {
    /// `None` when offline.
    dialler: Option<Dialler>,
    profile: Arc<Profile>,
    pub(crate) vault: Arc<Vault>,
    pool: Arc<ConnectionPool<PoolKey>>,
    /// Where large documents are spooled.
    pub(crate) folder: PathBuf,
    turns: Semaphore,
    pacing: Pacing,
}

/// The server that a connection leads to.
#[derive(Clone, PartialEq)]
struct PoolKey {
    scheme: Scheme,
    destination: Destination,
    /// Whether the policy names it for the registry. Any other server is reached only by a redirect.
    is_named: bool,
}

/// A registry, and the proof that the decision to ask it is in the trace.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub(crate) registry: &'a Registry,
    pub(crate) recorded: &'a Recorded,
    /// Whether what is asked for has no pin, so that the sandbox may have made it up.
    pub(crate) sandbox_chose_name: bool,
    /// The permit in whose end event a redirect is recorded. An operator's request has none.
    pub(crate) permit: Option<&'a Permit>,
    /// Whether a redirect may lead to a host that the policy doesn't name. That holds for a package's file,
    /// and for the documents that lie beside it in a Maven repository.
    pub(crate) may_leave_registry: bool,
    /// The entity tag of a copy that is held already, which the registry may then confirm in place of sending it.
    pub(crate) known_tag: Option<&'a str>,
}

impl<'a> Source<'a> {
    pub(crate) fn for_operator(registry: &'a Registry) -> Self {
        Self {
            registry,
            recorded: Recorded::not_for_a_sandbox(),
            sandbox_chose_name: false,
            permit: None,
            may_leave_registry: false,
            known_tag: None,
        }
    }

    /// Refuses a name that the policy keeps from this registry.
    pub(crate) fn check_may_ask(&self, name: &str) -> Result<(), Refusal> {
        let registry = self.registry;
        if !registry.excludes(name) {
            return Ok(());
        }
        let message = format!("{name} is never asked of the registry {}", registry.name);
        let fix =
            format!("get it from elsewhere, or remove its pattern from the exclude of [{}]", registry.id);
        Err(Refusal::new(Reason::PackageNotFound, message, fix).by(&registry.id))
    }
}

/// Where a body goes as it arrives. Each attempt gets a new one.
pub(crate) trait Sink {
    /// Refuses a body that would be this large.
    fn check_size(&self, size: u64) -> Result<(), Refusal>;
    fn write(&mut self, bytes: &[u8]) -> Result<(), Refusal>;
}

pub(crate) struct Fetched<S> {
    pub(crate) body: S,
    pub(crate) modified: Option<Timestamp>,
    /// After redirects.
    url: Url,
    is_gzipped: bool,
    pub(crate) tag: Option<String>,
    /// Whether the registry confirmed [`Source::known_tag`], and so sent no body.
    pub(crate) is_unchanged: bool,
}

/// A failed attempt.
struct AttemptError {
    refusal: Refusal,
    may_pass: bool,
}

impl From<Refusal> for AttemptError {
    fn from(refusal: Refusal) -> Self {
        Self {
            may_pass: matches!(refusal.reason, Reason::UpstreamFailed | Reason::UpstreamUnreachable),
            refusal,
        }
    }
}

fn lasting(refusal: Refusal) -> AttemptError {
    AttemptError { refusal, may_pass: false }
}

impl Upstream {
    pub(crate) fn new(
        dialler: Option<Dialler>,
        profile: Arc<Profile>,
        vault: Arc<Vault>,
        folder: PathBuf,
    ) -> Self {
        let turns = Semaphore::new(MAX_AT_ONCE);
        Self {
            dialler,
            profile,
            vault,
            pool: ConnectionPool::new(MAX_AT_ONCE),
            folder,
            turns,
            pacing: Pacing::default(),
        }
    }

    pub(crate) fn hang_up(&self) {
        self.pool.clear();
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.dialler.is_none()
    }

    /// `None` if the registry has no such thing. Without `accept`, a file comes as it is.
    pub(crate) async fn fetch<S: Sink>(
        &self,
        source: Source<'_>,
        url: &Url,
        accept: Option<&str>,
        new_sink: impl Fn() -> Result<S, Refusal>,
    ) -> Result<Option<Fetched<S>>, Refusal> {
        let mut pauses = BACK_OFF.into_iter();
        loop {
            match (Box::pin(self.attempt(source, url.clone(), accept, &new_sink)).await, pauses.next()) {
                (Err(AttemptError { may_pass: true, .. }), Some(pause)) => tokio::time::sleep(pause).await,
                (result, _) => return result.map_err(|attempt_error| self.scrubbed(attempt_error.refusal)),
            }
        }
    }

    /// A message may name an address that the registry chose.
    pub(crate) fn scrubbed(&self, refusal: Refusal) -> Refusal {
        let secrets = self.vault.current();
        Refusal { message: secrets.scrub(refusal.message), fix: secrets.scrub(refusal.fix), ..refusal }
    }

    async fn attempt<S: Sink>(
        &self,
        source: Source<'_>,
        mut url: Url,
        accept: Option<&str>,
        new_sink: impl Fn() -> Result<S, Refusal>,
    ) -> Result<Option<Fetched<S>>, AttemptError> {
        let mut has_left = false;
        for redirects in 0..=MAX_REDIRECTS {
            let mut server = self.server_of(source.registry, &url).map_err(lasting)?;
            // Once another host has had its say, nothing gets the registry's credential or reaches a private address.
            has_left |= !server.is_named;
            if has_left {
                server.is_named = false;
                check_other_host(source, &server, redirects > 0).map_err(lasting)?;
                if let Some(permit) = source.permit {
                    permit.note(field::REDIRECTED_TO, server.destination.to_string());
                }
            }
            let resting = |left: Duration| {
                failed(&url, &format!("is not to be asked for another {} s", left.as_secs()))
            };
            self.pacing.wait(&server.destination).await.map_err(|left| lasting(resting(left)))?;
            let _turn = self.turns.acquire().await.map_err(|error| upstream_failed(&error))?;
            let (response, pooled) = self.send(source, &server, &url, accept).await?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            match (response.status(), header(LOCATION).and_then(|location| url.join(location).ok())) {
                (status @ (StatusCode::OK | StatusCode::NOT_MODIFIED), _)
                    if status == StatusCode::OK || source.known_tag.is_some() =>
                {
                    let is_unchanged = status == StatusCode::NOT_MODIFIED;
                    let tag = header(ETAG).map(str::to_owned);
                    let modified = header(LAST_MODIFIED).and_then(mail_date);
                    let is_gzipped = header(CONTENT_ENCODING) == Some("gzip");
                    let body = drain(response.into_body(), new_sink()?, &url).await?;
                    pooled.give_back();
                    return Ok(Some(Fetched { body, modified, url, is_gzipped, tag, is_unchanged }));
                }
                (StatusCode::NOT_FOUND | StatusCode::GONE, _) => return Ok(None),
                (status, Some(next)) if status.is_redirection() => url = next,
                (status, _) => {
                    self.pacing.heed(&server.destination, response.headers());
                    return Err(turned_away(source, &url, status));
                }
            }
        }
        Err(lasting(failed(&url, "redirects too often")))
    }

    async fn send(
        &self,
        Source { registry, recorded, known_tag, .. }: Source<'_>,
        server: &PoolKey,
        url: &Url,
        accept: Option<&str>,
    ) -> Result<(Response<Incoming>, PooledConnection<PoolKey>), Refusal> {
        let dialler = self.dialler.as_ref().ok_or_else(|| offline(&shown(url)))?;
        let mut request = Request::get(&url[url::Position::BeforePath..url::Position::AfterQuery])
            .header(HOST, server.destination.authority(server.scheme))
            .header(USER_AGENT, concat!("outgate/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, accept.unwrap_or("*/*"))
            .header(ACCEPT_ENCODING, if accept.is_some() { "gzip" } else { "identity" });
        if let Some(tag) = known_tag {
            request = request.header(IF_NONE_MATCH, tag);
        }
        // An alias is often a shared download host, which must not learn the secret.
        if let Some(credential) =
            registry.credential.as_ref().filter(|_| server.is_named && url.origin() == registry.url.origin())
        {
            request = self.vault.current().add_header(credential, request)?;
        }
        let request = request.body(http::full("")).map_err(|error| upstream_failed(&error))?;
        let mut pooled = match self.pool.take(server, true).await {
            Some(pooled) => pooled,
            None => {
                let guard = if server.is_named {
                    Guard::for_registry(&self.profile, registry, dialler.own_addresses())
                } else {
                    Guard::for_registry_redirect(&self.profile, registry, dialler.own_addresses())
                };
                let named = |refusal: Refusal| Refusal {
                    message: format!("{}: {}", server.destination, refusal.message),
                    fix: if refusal.reason == Reason::AddressNotAllowed {
                        add_alias(registry, server)
                    } else {
                        refusal.fix.clone()
                    },
                    ..refusal
                };
                let opened = dialler
                    .open_http(recorded, guard, (server.scheme, &server.destination), HttpVersion::Http1)
                    .await;
                self.pool.adopt(server, opened.map_err(named)?)
            }
        };
        let response = timeout(TIMEOUT, pooled.connection.send(request)).await.map_err(|_| silent(url))?;
        Ok((response?, pooled))
    }

    /// The server of a URL, which metadata or a redirect may have chosen.
    fn server_of(&self, registry: &Registry, url: &Url) -> Result<PoolKey, Refusal> {
        // Another scheme's origin is written as `null`, which would pass for a host.
        let origin =
            Scheme::parse(url.scheme()).and_then(|_| Target::parse(&url.origin().ascii_serialization()));
        let Target { scheme, destination, .. } =
            origin.map_err(|_| failed(url, "is not an http or https URL"))?;
        let host = &destination.host;
        self.profile.check_not_denied(host)?;
        let has_checksums =
            registry.checksums.as_ref().is_some_and(|checksums| checksums.origin() == url.origin());
        let is_named = registry.answers_to(host) || has_checksums;
        Ok(PoolKey { scheme, destination, is_named })
    }
}

/// Decides whether a server that the policy doesn't name may be asked. A link in a listing is no redirect.
fn check_other_host(source: Source<'_>, server: &PoolKey, is_redirect: bool) -> Result<(), Refusal> {
    let registry = source.registry;
    let Destination { host, port } = &server.destination;
    let is_https = server.scheme == Scheme::Https && *port == 443;
    if is_redirect && source.may_leave_registry && is_https && registry.may_redirect_to(host) {
        return Ok(());
    }
    let message = format!("the registry keeps this on {host}, which the policy doesn't name");
    Err(Refusal::new(Reason::RegistryHostUnknown, message, add_alias(registry, server)).by(&registry.id))
}

fn add_alias(registry: &Registry, server: &PoolKey) -> String {
    format!("add \"{}\" to the aliases of [{}]", server.destination.host, registry.id)
}

async fn drain<S: Sink>(mut body: Incoming, mut sink: S, url: &Url) -> Result<S, Refusal> {
    sink.check_size(body.size_hint().lower())?;
    let mut size = 0;
    while let Some(frame) = timeout(TIMEOUT, body.frame()).await.map_err(|_| silent(url))? {
        let chunk = frame.map_err(|error| upstream_failed(&error))?.into_data().unwrap_or_default();
        size += chunk.len() as u64;
        sink.check_size(size)?;
        sink.write(&chunk)?;
    }
    Ok(sink)
}

fn turned_away(source: Source<'_>, url: &Url, status: StatusCode) -> AttemptError {
    let registry = source.registry;
    let mut refusal = failed(url, &format!("answered {status}"));
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        refusal.fix = match &registry.credential {
            Some(credential) => {
                format!("check the secret and the header of [credentials.{}]", credential.name)
            }
            None => format!("if it is private, name a credential in [{}]", registry.id),
        };
        // Some registries answer so for a name that they lack. It is no 404, or a client would go on to a public index.
        let is_bad_credential = status == StatusCode::UNAUTHORIZED && registry.credential.is_some();
        if source.sandbox_chose_name && !is_bad_credential {
            refusal.reason = Reason::PackageWithheld;
            refusal.fix = format!("check the package's name; {}", refusal.fix);
        }
    }
    let is_busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
    AttemptError { refusal, may_pass: is_busy || status.is_server_error() }
}

/// Without its user name or query, where a registry may put a signature.
pub(crate) fn shown(url: &Url) -> String {
    [&url[..url::Position::BeforeUsername], &url[url::Position::BeforeHost..url::Position::AfterPath]]
        .concat()
}

pub(crate) fn failed(url: &Url, what: &str) -> Refusal {
    Refusal::new(
        Reason::UpstreamFailed,
        format!("{} {what}", shown(url)),
        "check the registry, and its url in the policy",
    )
}

pub(crate) fn offline(what: &str) -> Refusal {
    let message = format!("{what} is not in the store or is damaged there, and this sandbox is offline");
    Refusal::new(Reason::Offline, message, "run `outgate pkg stage` first")
}

fn silent(url: &Url) -> Refusal {
    Refusal::new(Reason::UpstreamTimeout, format!("{} sent nothing for {TIMEOUT:?}", shown(url)), "try again")
}
