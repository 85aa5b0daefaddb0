//! The API's listeners and their authentication. They admit the socket's owner, or a named operator over TLS.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use outgate_control::{BadInput, Instance};
use outgate_fence::Socket;
use outgate_net::AcceptFailures;
use outgate_policy::{OperatorRole, Policy, RemoteApi, decode_text};
use outgate_trace::{LogError, sha256_hex};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::Shared;
use super::reply::{Operator, Problem};
use crate::config::reloader::ConfigReloader;
use outgate_control::State as StateFolder;

const SOCKET: &str = "api";
const MIN_TOKEN_BYTES: usize = 16;
/// On each port. Further ones wait in the backlog.
const MAX_CONNECTIONS: usize = 512;
/// For a handshake, for a request's head, and between requests on a port.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The API's listeners, bound and not yet served.
pub struct Api {
    local: std::os::unix::net::UnixListener,
    remote: Option<std::net::TcpListener>,
    monitor: Option<std::net::TcpListener>,
    pub addresses: ApiAddresses,
}

/// The API's addresses, with the ports that were picked for any port 0.
#[derive(Debug, Clone, Serialize)]
pub struct ApiAddresses {
    pub socket: PathBuf,
    pub listen: Option<SocketAddr>,
    pub monitor: Option<SocketAddr>,
}

impl Api {
    /// `folder` is the policy file's.
    pub fn bind(state: &StateFolder, instance: &Instance, policy: &Policy, folder: &Path) -> Result<Self> {
        let settings = &policy.api;
        if let Some(remote) = &settings.remote {
            acceptor(remote, folder)?;
            remote.operators.iter().try_for_each(|(name, file)| token(name, &folder.join(file)).map(drop))?;
        }
        let (local, socket) = match settings.socket.as_ref().map(|path| folder.join(path)) {
            Some(path) => (
                bind_at(&path)
                    .map_err(|error| BadInput(format!("api.socket, {}: {error}", path.display())))?,
                path,
            ),
            None => (
                Instance::bind(state, &instance.name, SOCKET)?,
                Instance::folder(state, &instance.name).join(format!("{SOCKET}.sock")),
            ),
        };
        let bind = |address| {
            let bound = Socket::Tcp(address).bind().map(std::net::TcpListener::from);
            bound.map_err(|error| BadInput(format!("{error}; free that address, or change [api]")))
        };
        let remote = settings.remote.as_ref().map(|remote| bind(remote.address)).transpose()?;
        let monitor = settings.monitor.map(bind).transpose()?;
        let address = |listener: &Option<std::net::TcpListener>| {
            listener.as_ref().map(|bound| bound.local_addr()).transpose()
        };
        let addresses = ApiAddresses { socket, listen: address(&remote)?, monitor: address(&monitor)? };
        Ok(Self { local, remote, monitor, addresses })
    }

    /// On a thread of its own, until the process ends.
    pub fn serve(self, reloader: &Arc<ConfigReloader>) -> Result<()> {
        outgate_fence::raise_open_file_limit();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let inside = runtime.enter();
        let routes = super::for_operators().with_state(reloader.clone());
        self.local.set_nonblocking(true)?;
        tokio::spawn(serve_socket(UnixListener::from_std(self.local)?, routes.clone()));
        if let Some(listener) = self.remote {
            let (reloader, routes) = (
                reloader.clone(),
                routes.layer(middleware::from_fn_with_state(reloader.clone(), check_token)),
            );
            serve_port(listener, move |stream| serve_tls(stream, reloader.clone(), routes.clone()))?;
        }
        if let Some(listener) = self.monitor {
            let routes = super::for_monitors().with_state(reloader.clone());
            serve_plain_port(listener, routes)?;
        }
        drop(inside);
        std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(())
    }
}

/// It is made under another name, so that it is never there with wider permissions.
fn bind_at(path: &Path) -> Result<std::os::unix::net::UnixListener> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => bail!("something else is there; name another path"),
        Ok(_) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
            bail!("it is in use; name another path")
        }
        _ => {}
    }
    let private = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(path.parent().unwrap_or(path))?;
    let listener = Instance::bind_in(private.path(), SOCKET)?;
    let made = private.path().join(format!("{SOCKET}.sock"));
    fs::set_permissions(&made, fs::Permissions::from_mode(0o600))?;
    Ok(fs::rename(made, path).map(|()| listener)?)
}

async fn serve_socket(listener: UnixListener, routes: Router) {
    let mut failures = AcceptFailures::default();
    loop {
        let accepted = listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream)));
        if let Some((peer, stream)) = failures.check(accepted).await {
            let operator = Operator(format!("uid {} (API socket)", peer.uid()));
            tokio::spawn(serve_connection(stream, routes.clone().layer(Extension(operator)), None));
        }
    }
}

/// Serves plain HTTP on the current runtime.
pub(crate) fn serve_plain_port(listener: std::net::TcpListener, routes: Router) -> Result<()> {
    serve_port(listener, move |stream| serve_connection(stream, routes.clone(), Some(TIMEOUT)))
}

fn serve_port<F>(
    listener: std::net::TcpListener,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> Result<()>
where
    F: Future<Output: Send> + Send + 'static,
{
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tokio::spawn(async move {
        let mut failures = AcceptFailures::default();
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let accepted =
                listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream));
            if let Some(stream) = failures.check(accepted).await {
                let served = serve(stream);
                tokio::spawn(async move { (served.await, slot).0 });
            }
        }
    });
    Ok(())
}

/// The certificate is read for each connection, so that renewing it takes no restart.
async fn serve_tls(stream: TcpStream, reloader: Arc<ConfigReloader>, routes: Router) -> Option<()> {
    let (policy, folder) = reloader.policy();
    let acceptor =
        acceptor(policy.api.remote.as_ref()?, &folder).inspect_err(|error| tracing::warn!("{error}"));
    let stream = tokio::time::timeout(TIMEOUT, acceptor.ok()?.accept(stream))
        .await
        .or_log("an API client's handshake took too long")?
        .or_log("an API client's handshake failed")?;
    serve_connection(stream, routes, Some(TIMEOUT)).await
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    timeout: Option<Duration>,
) -> Option<()> {
    let mut options = hyper::server::conn::http1::Builder::new();
    options.timer(TokioTimer::new()).header_read_timeout(timeout);
    options
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
        .await
        .or_log("an API connection failed")
}

fn acceptor(remote: &RemoteApi, folder: &Path) -> Result<TlsAcceptor> {
    let certificate = folder.join(&remote.certificate);
    let key = folder.join(&remote.key);
    let build = || -> Result<_> {
        let chain = CertificateDer::pem_file_iter(&certificate)
            .and_then(Iterator::collect)
            .context("the certificate")?;
        let private = PrivateKeyDer::from_pem_file(&key).context("the key")?;
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let config =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(Arc::new(config.with_no_client_auth().with_single_cert(chain, private)?).into())
    };
    let certificate = certificate.display();
    let key = key.display();
    build().map_err(|error| {
        BadInput(format!("the API can't use {certificate} and {key}: {error:#}; give a pair in PEM")).into()
    })
}

fn token(name: &str, path: &Path) -> Result<String> {
    let read =
        fs::read(path).map(|bytes| decode_text(&bytes).trim().to_owned()).map_err(|error| error.to_string());
    let is_sound =
        |token: &String| token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic());
    let token = read.and_then(|token| {
        Some(token)
            .filter(is_sound)
            .ok_or(format!("a token is one word of at least {MIN_TOKEN_BYTES} characters"))
    });
    let path = path.display();
    Ok(token.map_err(|why| {
        BadInput(format!(
            "api.operators.{name}, {path}: {why}; write one with `openssl rand -hex 32 > {path}`"
        ))
    })?)
}

/// The files are read each time, so removing one shuts its operator out at once. Digests are compared,
/// so the time that takes says nothing of a token.
async fn check_token(State(reloader): Shared, mut request: Request, next: Next) -> Response {
    let (policy, folder) = reloader.policy();
    let given =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| sha256_hex(token.trim().as_bytes()));
    let mut operators = policy.api.remote.iter().flat_map(|remote| &remote.operators);
    let is_given = |(name, file): &(&String, &PathBuf)| {
        given.is_some()
            && token(name, &folder.join(file)).ok().map(|token| sha256_hex(token.as_bytes())) == given
    };
    let Some((name, _)) = operators.find(is_given) else {
        let problem = Problem::new(
            StatusCode::UNAUTHORIZED,
            "send an operator's token as `Authorization: Bearer TOKEN`",
        );
        return ([(header::WWW_AUTHENTICATE, "Bearer"), (header::CONNECTION, "close")], problem)
            .into_response();
    };
    let role =
        policy.api.remote.as_ref().and_then(|remote| remote.roles.get(name).copied()).unwrap_or_default();
    let is_allowed = request.method().is_safe()
        || match role {
            OperatorRole::ReadOnly => false,
            OperatorRole::Approver => request.uri().path().starts_with("/v1/approvals/"),
            OperatorRole::Admin => true,
        };
    if !is_allowed {
        let detail = format!("the role of {name} doesn't allow this; change it in the policy's api.roles");
        return Problem::new(StatusCode::FORBIDDEN, detail).into_response();
    }
    request.extensions_mut().insert(Operator(format!("{name} (API token)")));
    next.run(request).await
}
