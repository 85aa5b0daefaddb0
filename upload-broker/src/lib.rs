//! The write-only sink. An upload is stored under its digest, so its name is only ever a label.

mod artifact;
mod form;
mod quota;
mod receive;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use hyper::body::{Body as _, Incoming};
use hyper::header::{ALLOW, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use outgate_brokers::http::{self, Body};
use outgate_brokers::{Certificates, Client, Context, Sandbox, Service};
use outgate_policy::{Reason, Refusal, Scheme, UploadCaps};
use outgate_trace::{Entry, Event, Role};

pub use crate::artifact::Artifact;
use crate::quota::Quota;

pub struct UploadBroker {
    sandbox: Arc<Sandbox>,
    certificates: Arc<Certificates>,
    /// This sandbox's own, so that nothing hints at what another has stored.
    folder: PathBuf,
    quota: Quota,
    committing: parking_lot::Mutex<()>,
}

impl Service for UploadBroker {
    const ROLE: Role = Role::UploadBroker;
    const DIALS: bool = false;
    type History = Vec<Artifact>;

    fn replay(artifacts: &mut Vec<Artifact>, event: &Event) {
        artifacts.extend(Artifact::from_event(event));
    }

    fn open(context: Context, artifacts: Vec<Artifact>) -> io::Result<Self> {
        let Context { sandbox, certificates, folder, .. } = context;
        let folder = Artifact::folder(
            &folder.ok_or_else(|| io::Error::other("control named no quarantine"))?,
            &sandbox.id,
        );
        artifact::remove_unlisted(&folder, &artifacts);
        Ok(Self {
            quota: Quota::new(&artifacts, sandbox.profile.clone()),
            sandbox,
            certificates,
            folder,
            committing: Default::default(),
        })
    }

    async fn serve(self: Arc<Self>, client: Client) {
        let this = &*self;
        let handle = |request, scheme| async move {
            this.handle(request, scheme).await.unwrap_or_else(|refusal| refuse(&refusal))
        };
        http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, handle).await;
    }
}

impl UploadBroker {
    async fn handle(&self, request: Request<Incoming>, scheme: Scheme) -> Result<Response<Body>, Refusal> {
        if http::asks_why(&request) {
            return Ok(http::why(&self.sandbox));
        }
        let path = request.uri().path();
        let name = percent_encoding::percent_decode_str(path.strip_prefix('/').unwrap_or(path))
            .decode_utf8_lossy()
            .into_owned();
        let caps = self.check(&request, scheme).map_err(|refusal| self.refuse(&name, refusal))?;
        if let Some(boundary) = form::boundary(&request) {
            let receipts = self.receive_form(request.into_body(), boundary, &name, caps).await?;
            return Ok(match &receipts[..] {
                [only] => created(only),
                _ => created(&form::Receipts { files: receipts }),
            });
        }
        let declared = request.body().size_hint().lower();
        let chunks = http::chunks(request.into_body(), self.sandbox.limits().body_timeout);
        self.receive(&name, declared, caps, chunks).await.map(|receipt| created(&receipt))
    }

    fn check(&self, request: &Request<Incoming>, scheme: Scheme) -> Result<UploadCaps, Refusal> {
        http::target_of(request, scheme, None)?;
        if !matches!(*request.method(), Method::PUT | Method::POST) {
            let fix = "upload with PUT or POST; the operator reads artifacts with `outgate artifacts`";
            return Err(Refusal::new(Reason::WriteOnly, "nothing can be read, listed or removed here", fix));
        }
        self.sandbox.profile.decide_upload()
    }

    fn refuse(&self, name: &str, refusal: Refusal) -> Refusal {
        self.sandbox.refuse(Entry::new("upload.request", name), refusal)
    }
}

fn created(receipt: &impl serde::Serialize) -> Response<Body> {
    http::json(StatusCode::CREATED, "application/json", receipt)
}

fn refuse(refusal: &Refusal) -> Response<Body> {
    let mut response = http::refusal(refusal);
    if refusal.reason == Reason::WriteOnly {
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("PUT, POST"));
    }
    response
}
