//! Posts to a recipient that the policy names, through the one dialler.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, HOST, USER_AGENT};
use hyper::http::request::Builder;
use hyper::{Method, Response, StatusCode};
use outgate_net::{Dialler, HttpConnection, HttpVersion, Recorded, Vault};
use outgate_policy::{Guard, Target};
use tokio::runtime::Runtime;

use crate::supervisor::ActiveRules;

const TIMEOUT: Duration = Duration::from_secs(10);

/// For one thread.
#[derive(Default)]
pub(super) struct HttpPoster(Option<(Arc<ActiveRules>, Dialler, Runtime)>);

impl HttpPoster {
    pub(super) fn post(
        &mut self,
        in_force: &Arc<ActiveRules>,
        to: &Target,
        head: Builder,
        body: Vec<u8>,
    ) -> Result<StatusCode> {
        let (_, dialler, runtime) = match self.0.take().filter(|(known, ..)| Arc::ptr_eq(known, in_force)) {
            Some(kept) => self.0.insert(kept),
            None => {
                let vault = Arc::new(Vault::new(in_force.secrets.clone()));
                let dialler =
                    Dialler::new(in_force.terms.policy.clone(), in_force.host_network.clone(), vault);
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                self.0.insert((in_force.clone(), dialler, runtime))
            }
        };
        let answered =
            runtime.block_on(async { tokio::time::timeout(TIMEOUT, send(dialler, to, head, body)).await });
        let (response, _) = answered.ok().with_context(|| format!("it did not answer in {TIMEOUT:?}"))??;
        Ok(response.status())
    }
}

/// Sends one POST on a connection of its own, which must be kept while the response's body is read.
pub(crate) async fn send(
    dialler: &Dialler,
    to: &Target,
    head: Builder,
    body: Vec<u8>,
) -> Result<(Response<Incoming>, HttpConnection)> {
    let request = head
        .method(Method::POST)
        .uri(&to.path)
        .header(HOST, to.destination.authority(to.scheme))
        .header(USER_AGENT, concat!("outgate/", env!("CARGO_PKG_VERSION")))
        .header(CONTENT_LENGTH, body.len())
        .body(outgate_net::full(body))?;
    let exchange = async {
        let recorded = Recorded::not_for_a_sandbox();
        let guard = Guard::for_operator(dialler.own_addresses());
        let mut connection =
            dialler.open_http(recorded, guard, (to.scheme, &to.destination), HttpVersion::Http1).await?;
        connection.send(request).await.map(|response| (response, connection))
    };
    exchange.await.map_err(|refusal| anyhow::Error::msg(refusal.message))
}
