//! Carries the S3 client's requests through the one dialler, so `[upstream]` and the address guard hold.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::Uri;
use hyper::header::{HOST, HeaderValue};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use outgate_net::{Dialler, HttpVersion, Recorded, upstream_failed};
use outgate_policy::{Destination, Guard, Reason, Refusal, Scheme};

/// For one request, which carries at most one part.
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// It reaches one server and no other, whatever a request's URL says.
#[derive(Clone)]
pub(super) struct Transport {
    dialler: Arc<Dialler>,
    scheme: Scheme,
    server: Destination,
}

impl Transport {
    pub(super) fn new(dialler: Arc<Dialler>, scheme: Scheme, server: Destination) -> Self {
        Self { dialler, scheme, server }
    }

    async fn exchange(&self, mut request: HttpRequest) -> Result<HttpResponse, Refusal> {
        let recorded = Recorded::not_for_a_sandbox();
        let guard = Guard::for_operator(self.dialler.own_addresses());
        let mut connection =
            self.dialler.open_http(recorded, guard, (self.scheme, &self.server), HttpVersion::Http1).await?;
        let host = HeaderValue::try_from(self.server.authority(self.scheme))
            .map_err(|error| upstream_failed(&error))?;
        request.headers_mut().entry(HOST).or_insert(host);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let (head, body) =
            connection.send(request.map(|body| body.map_err(Into::into).boxed_unsync())).await?.into_parts();
        let body =
            Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| upstream_failed(&*error))?;
        Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let answered = tokio::time::timeout(TIMEOUT, self.exchange(request)).await;
        answered.map_err(|elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed))?.map_err(|refusal| {
            let may_pass = matches!(refusal.reason, Reason::UpstreamFailed | Reason::UpstreamUnreachable);
            HttpError::new(if may_pass { HttpErrorKind::Request } else { HttpErrorKind::Unknown }, refusal)
        })
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.server)
    }
}
