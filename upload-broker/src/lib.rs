//! The write-only sink. An upload is stored under its digest, so its name is only ever a label.

mod condition;
mod disk;
mod form;
mod history;
mod index;
mod metadata;
mod payload;
mod quota;
mod receive;
mod route;
mod s3;
mod unfinished;

use std::io;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONNECTION, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use outgate_brokers::http::{self, Body};
use outgate_brokers::{
    BrokerSpec, Certificates, Client, ConnectionContext, Context, ControlSource, CurrentService, HttpOptions,
    SandboxView, Service, TokenPlace,
};
use outgate_policy::{Reason, Refusal, Scheme, Uploads};
use outgate_trace::{Entry, Event, EventKind, Quarantine, Role};
use parking_lot::Mutex;

use crate::form::Form;
use crate::history::History;
use crate::receive::{Label, SandboxUploads, Sink};
use crate::route::Route;

#[cfg(feature = "fuzzing")]
pub use payload::fuzzing::fuzz_chunks;

/// Serves as the upload broker, until `control` ends it.
pub fn run(source: ControlSource) -> io::Result<()> {
    outgate_brokers::run::<UploadBroker>(source)
}

/// The upload broker's service for one sandbox.
struct UploadBroker {
    current: CurrentService<Self>,
    sandbox: Arc<SandboxView>,
    certificates: Arc<Certificates>,
    /// The refusal, under a policy that allows no uploads.
    uploads: Result<Arc<SandboxUploads>, Refusal>,
    quarantine: Quarantine,
    past: Arc<Mutex<Past>>,
}

/// What the sandbox has uploaded, which a profile that allows no uploads must still hand on.
enum Past {
    Recorded(Box<History>),
    Open(Arc<SandboxUploads>),
}

impl Service for UploadBroker {
    const SPEC: &BrokerSpec = &BrokerSpec {
        role: Role::UploadBroker,
        connection_event: EventKind::UploadConnection,
        end_event: EventKind::UploadEnd,
        dials: false,
        max_memory: None,
        http: Some(HttpOptions {
            is_proxy: false,
            // boto3 takes the case of a metadata header for that of its key.
            title_case_headers: false,
            token_places: &[
                TokenPlace::Header("proxy-authorization"),
                TokenPlace::Header("authorization"),
                TokenPlace::Query,
            ],
        }),
        // It is the most confined broker.
        accepts_claims: true,
        sends_credential: None,
    };
    type History = History;
    type Config = ();

    fn replay(history: &mut History, event: &Event) {
        history.replay(event);
    }

    fn open(context: Context<Self>, (): &(), history: History) -> io::Result<Self> {
        let folder = context.folder.clone().ok_or_else(|| io::Error::other("control named no quarantine"))?;
        let quarantine = Quarantine::new(folder);
        history.remove_unrecorded(&quarantine, &context.sandbox.id);
        Ok(Self::new(context, quarantine, Arc::new(Mutex::new(Past::Recorded(Box::new(history))))))
    }

    fn renew(&self, context: Context<Self>, (): &()) -> io::Result<Self> {
        Ok(Self::new(context, self.quarantine.clone(), self.past.clone()))
    }

    fn current(&self) -> &CurrentService<Self> {
        &self.current
    }

    fn sandbox(&self) -> &Arc<SandboxView> {
        &self.sandbox
    }

    async fn serve(self: Arc<Self>, client: Client) {
        let context = client.context().clone();
        let handle = async |request, scheme| self.latest().answer(&context, request, scheme).await;
        http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, |request, scheme| {
            handle(request, scheme)
        })
        .await;
    }
}

impl UploadBroker {
    fn new(
        Context { current, sandbox, certificates, .. }: Context<Self>,
        quarantine: Quarantine,
        past: Arc<Mutex<Past>>,
    ) -> Self {
        let open = |caps: &Arc<Uploads>| {
            let mut past = past.lock();
            let sink = match &mut *past {
                Past::Recorded(history) => SandboxUploads::open(
                    current.clone(),
                    sandbox.clone(),
                    caps.clone(),
                    quarantine.clone(),
                    std::mem::take(history),
                ),
                Past::Open(last) => last.renew(sandbox.clone(), caps.clone()),
            };
            *past = Past::Open(sink.clone());
            sink
        };
        Self {
            uploads: sandbox.profile.decide_upload().map(open),
            current,
            sandbox,
            certificates,
            quarantine,
            past,
        }
    }

    async fn answer(
        &self,
        context: &ConnectionContext,
        request: Request<Incoming>,
        scheme: Scheme,
    ) -> Response<Body> {
        let speaks_s3 = route::speaks_s3(&request);
        let has_body = is_upload(request.method());
        if http::asks_why(&request) && !speaks_s3 {
            return http::why(&self.sandbox, context);
        }
        let refusal = match self.handle(context, request, scheme).await {
            Ok(response) => return response,
            Err(refusal) => refusal,
        };
        let mut response = if speaks_s3 { s3::refusal(&refusal) } else { http::refusal(&refusal) };
        if refusal.reason == Reason::WriteOnly {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("PUT, POST"));
        }
        if has_body { closing(response) } else { response }
    }

    /// A refusal has been recorded by the time it is returned.
    async fn handle(
        &self,
        context: &ConnectionContext,
        request: Request<Incoming>,
        scheme: Scheme,
    ) -> Result<Response<Body>, Refusal> {
        let path = route::decoded_path(&request);
        let refuse =
            |refusal| self.sandbox.refuse(context, Entry::new(EventKind::UploadRequest, &path), refusal);
        let destination = http::target_of(&request, scheme, None).map_err(refuse)?.destination;
        let sink = &Sink { uploads: self.uploads.clone().map_err(refuse)?, context: context.clone() };
        let route = Route::of(&request, &path, self.sandbox.profile.kind_at(&destination.host), sink)
            .map_err(refuse)?;

        let is_in_a_bucket = matches!(route, Route::Bucket { .. });
        let (kind, name) = match (route, form::boundary(&request)) {
            (Route::Plain { kind, name } | Route::Bucket { kind, key: name }, Some(boundary)) => {
                let sent_to = request.uri().path();
                // `/KIND/` is a prefix for the parts' own names.
                let is_for_the_bucket = is_in_a_bucket && name.is_empty() && sent_to != format!("/{kind}/");
                let url = format!("{scheme}://{}{sent_to}", destination.authority(scheme));
                let form = Form { boundary, kind: &kind, path: &name, is_for_the_bucket, url };
                return sink.receive_form(request, form).await;
            }
            (Route::Bucket { kind, key }, None) => return s3::serve(sink, request, kind, key).await,
            (Route::Buckets, _) => return s3::list_buckets(sink),
            (Route::Plain { kind, name }, None) => (kind, name),
        };
        if !is_upload(request.method()) {
            return Err(refuse(write_only()));
        }
        let stored = sink.receive_request(Label::plain(kind, name), request).await?;
        Ok(http::json(StatusCode::CREATED, "application/json", &stored.receipt()))
    }
}

/// For a request whose body may be unread. A client must not send its next request into the rest of it.
fn closing(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

fn is_upload(method: &Method) -> bool {
    matches!(*method, Method::PUT | Method::POST)
}

fn write_only() -> Refusal {
    let fix = "upload with PUT or POST; the operator reads artifacts with `outgate artifacts`";
    Refusal::new(Reason::WriteOnly, "nothing can be read, copied or removed here", fix)
}

/// Names an unfinished upload or a file, and tells nothing of any other.
fn random_name() -> io::Result<String> {
    outgate_trace::random_hex(16)
}
