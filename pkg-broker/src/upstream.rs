//! GETs from a registry, through the one dialler. Nothing of a sandbox's request is in them.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, HOST, LOCATION, USER_AGENT};
use hyper::{Request, Response, StatusCode};
use outgate_brokers::{Dialler, HttpConnection, Recorded, http, upstream_failed};
use outgate_policy::{Destination, Guard, Profile, Reason, Refusal, Registry, Scheme, Size, Target};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use url::Url;

const MAX_AT_ONCE: usize = 24;
const MAX_REDIRECTS: usize = 5;
/// Waited before each further attempt.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(800)];
/// For the answer to begin, and between its pieces. A caching mirror may first fetch the file itself.
const PATIENCE: Duration = Duration::from_secs(120);
/// A firewall may forget an older connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(30);
const MAX_DOCUMENT: Size = Size::mib(256);

pub(crate) struct Upstream {
    dialler: Dialler,
    profile: Arc<Profile>,
    idle: Mutex<Vec<(Place, HttpConnection, Instant)>>,
    turns: Semaphore,
}

type Place = (Scheme, Destination);
/// An answer, and the connection that its body is on.
type Exchange = Result<(Response<Incoming>, (Place, HttpConnection)), Refusal>;

/// A 200 answer whose body is still to be read.
pub(crate) struct Answer<'a> {
    upstream: &'a Upstream,
    response: Response<Incoming>,
    connection: Option<(Place, HttpConnection)>,
    /// After redirects.
    url: Url,
    _turn: SemaphorePermit<'a>,
}

pub(crate) struct Document {
    pub(crate) url: Url,
    pub(crate) bytes: Vec<u8>,
}

impl Upstream {
    pub(crate) fn new(dialler: Dialler, profile: Arc<Profile>) -> Self {
        Self { dialler, profile, idle: Mutex::default(), turns: Semaphore::new(MAX_AT_ONCE) }
    }

    /// Metadata, which may come compressed.
    pub(crate) async fn document(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        url: Url,
        accept: &str,
    ) -> Result<Document, Refusal> {
        let mut answer =
            self.get(recorded, registry, url.clone(), Some(accept)).await?.ok_or_else(|| missing(&url))?;
        let too_large = || failed(&url, &format!("is over {MAX_DOCUMENT}"));
        let mut bytes = Vec::new();
        while let Some(chunk) = answer.chunk().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() as u64 > MAX_DOCUMENT.0 {
                return Err(too_large());
            }
        }
        if answer.response.headers().get(CONTENT_ENCODING).is_some_and(|coding| coding == "gzip") {
            let packed = std::mem::take(&mut bytes);
            let mut reader = flate2::read::MultiGzDecoder::new(&packed[..]).take(MAX_DOCUMENT.0 + 1);
            if reader.read_to_end(&mut bytes).map_err(|error| upstream_failed(&error))? as u64
                > MAX_DOCUMENT.0
            {
                return Err(too_large());
            }
        }
        Ok(Document { url: answer.url, bytes })
    }

    /// `None` if the registry says that there is no such thing. Without `accept`, a file comes as it is.
    pub(crate) async fn get(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        mut url: Url,
        accept: Option<&str>,
    ) -> Result<Option<Answer<'_>>, Refusal> {
        let turn = self.turns.acquire().await.map_err(|error| upstream_failed(&error))?;
        for _ in 0..=MAX_REDIRECTS {
            let (response, connection) = self.persist(recorded, registry, &url, accept).await?;
            let location =
                response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            match (response.status(), location) {
                (StatusCode::OK, _) => {
                    return Ok(Some(Answer {
                        upstream: self,
                        response,
                        connection: Some(connection),
                        url,
                        _turn: turn,
                    }));
                }
                (StatusCode::NOT_FOUND | StatusCode::GONE, _) => return Ok(None),
                (status, Some(next)) if status.is_redirection() => url = next,
                (status, _) => return Err(failed(&url, &format!("answered {status}"))),
            }
        }
        Err(failed(&url, "redirects too often"))
    }

    async fn persist(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        url: &Url,
        accept: Option<&str>,
    ) -> Exchange {
        let mut pauses = BACK_OFF.into_iter();
        loop {
            let result = self.send(recorded, registry, url, accept).await;
            let may_pass = match &result {
                Ok((response, _)) => {
                    response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS
                }
                Err(refusal) => {
                    matches!(refusal.reason, Reason::UpstreamFailed | Reason::UpstreamUnreachable)
                }
            };
            match pauses.next() {
                Some(pause) if may_pass => tokio::time::sleep(pause).await,
                _ => return result,
            }
        }
    }

    async fn send(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        url: &Url,
        accept: Option<&str>,
    ) -> Exchange {
        let place = self.place(registry, url)?;
        let request = Request::get(&url[url::Position::BeforePath..url::Position::AfterQuery])
            .header(HOST, place.1.authority(place.0))
            .header(USER_AGENT, concat!("outgate/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, accept.unwrap_or("*/*"))
            .header(ACCEPT_ENCODING, if accept.is_some() { "gzip" } else { "identity" })
            .body(http::full(""))
            .map_err(|error| upstream_failed(&error))?;
        let mut connection = match self.reuse(&place).await {
            Some(connection) => connection,
            None => {
                let guard = Guard::for_registry(&self.profile, registry, self.dialler.own_addresses());
                self.dialler.open_http(recorded, guard, place.0, &place.1).await?
            }
        };
        let response =
            timeout(PATIENCE, connection.sender.send_request(request)).await.map_err(|_| silent(url))?;
        Ok((response.map_err(|error| upstream_failed(&error))?, (place, connection)))
    }

    /// Metadata and redirects can name any URL. Only the policy's own hosts are contacted.
    fn place(&self, registry: &Registry, url: &Url) -> Result<Place, Refusal> {
        let origin = Target::parse(&url.origin().ascii_serialization())
            .map_err(|_| failed(url, "is not an http or https URL"))?;
        let Target { scheme, destination, .. } = origin;
        let host = &destination.host;
        self.profile.check_not_denied(host)?;
        if !registry.answers_to(host) {
            let message = format!("the registry keeps this on {host}, which the policy doesn't name");
            let fix = format!("add \"{host}\" to the aliases of [{}]", registry.id);
            return Err(Refusal::new(Reason::RegistryHostUnknown, message, fix).by(&registry.id));
        }
        Ok((scheme, destination))
    }

    async fn reuse(&self, place: &Place) -> Option<HttpConnection> {
        loop {
            let mut connection = {
                let mut idle = self.idle.lock();
                idle.retain(|(_, _, since)| since.elapsed() < MAX_IDLE);
                let position = idle.iter().rposition(|(known, ..)| known == place)?;
                idle.remove(position).1
            };
            if connection.sender.ready().await.is_ok() {
                return Some(connection);
            }
        }
    }
}

impl Answer<'_> {
    pub(crate) fn declared_size(&self) -> u64 {
        hyper::body::Body::size_hint(self.response.body()).lower()
    }

    pub(crate) async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        match timeout(PATIENCE, self.response.body_mut().frame()).await.map_err(|_| silent(&self.url))? {
            Some(frame) => {
                Ok(Some(frame.map_err(|error| upstream_failed(&error))?.into_data().unwrap_or_default()))
            }
            None => {
                let mut idle = self.upstream.idle.lock();
                if idle.len() == MAX_AT_ONCE {
                    idle.remove(0);
                }
                idle.extend(
                    self.connection.take().map(|(place, connection)| (place, connection, Instant::now())),
                );
                Ok(None)
            }
        }
    }
}

/// Without its user name or query, where a registry may put a signature.
fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub(crate) fn failed(url: &Url, what: &str) -> Refusal {
    Refusal::new(
        Reason::UpstreamFailed,
        format!("{} {what}", shown(url)),
        "check the registry, and its url in the policy",
    )
}

pub(crate) fn missing(url: &Url) -> Refusal {
    failed(url, "is pinned, but the registry doesn't have it")
}

fn silent(url: &Url) -> Refusal {
    Refusal::new(
        Reason::UpstreamTimeout,
        format!("{} sent nothing for {PATIENCE:?}", shown(url)),
        "try again",
    )
}
