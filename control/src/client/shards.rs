//! A client for several appliances' APIs: it stops sandboxes on all of them, and opens one on the least busy.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use outgate_net::{Dialler, HostNetworkConfig, HttpVersion, Recorded};
use outgate_policy::{Guard, Policy, Scheme, Target, decode_text};
use outgate_trace::{SandboxId, random_hex};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{BadInput, Readiness, Selection, Switched};

const FORMAT_VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(60);
const READINESS_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u32,
    urls: Vec<String>,
    ca_file: PathBuf,
    token_file: PathBuf,
}

/// A client for the APIs of several appliances.
pub struct Shards {
    urls: Vec<Target>,
    token: String,
    dialler: Dialler,
}

#[derive(Deserialize)]
struct Row {
    sandbox: SandboxId,
    running: bool,
}

impl Shards {
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |why: &dyn std::fmt::Display| BadInput(format!("--shards {}: {why}", path.display()));
        let folder = path.parent().unwrap_or(path);
        let text = |path: &Path| {
            std::fs::read(path)
                .map(|bytes| decode_text(&bytes))
                .map_err(|error| bad(&format_args!("{}: {error}", path.display())))
        };
        let file: File = toml::from_str(&text(path)?).map_err(|error| bad(&error))?;
        let url = |url: &String| {
            Target::parse(url)
                .ok()
                .filter(|target| url.starts_with("https://") && target.scheme == Scheme::Https)
        };
        let urls = file
            .urls
            .iter()
            .map(url)
            .collect::<Option<Vec<_>>>()
            .filter(|urls| !urls.is_empty() && file.version == FORMAT_VERSION);
        let urls =
            urls.ok_or_else(|| bad(&"it needs version = 1, and in `urls` each shard's https://HOST:PORT"))?;
        let policy = Arc::new(Policy::parse("version = 1").map_err(|error| anyhow!(error.message))?);
        let host_network = HostNetworkConfig {
            roots: text(&folder.join(file.ca_file))?,
            ..crate::survey(&policy, folder, Vec::new())?
        };
        Ok(Self {
            urls,
            token: text(&folder.join(file.token_file))?.trim().to_owned(),
            dialler: Dialler::new(policy, host_network, Arc::default()),
        })
    }

    /// All are asked at once, so one that is down delays no other.
    pub fn stop_or_resume(&self, which: &Selection, stops: bool, note: Option<&str>) -> Result<Switched> {
        let mut body = match which {
            Selection::One(id) => json!({ "id": id }),
            Selection::Labelled(labels) => json!({ "labels": labels }),
            Selection::All => json!({ "all": true }),
        };
        body["note"] = note.into();
        let path = if stops { "/v1/stop" } else { "/v1/resume" };
        let ask = async |url: &Target| -> Result<Vec<Row>> {
            let answer = self.call(url, Method::POST, path, body.to_string(), TIMEOUT).await?;
            // A sandbox is on one shard, and the others have never heard of it.
            if answer.status == StatusCode::NOT_FOUND && answer.problem().contains("no sandbox") {
                return Ok(Vec::new());
            }
            answer.parse(url)
        };
        let mut switched = Switched { sandboxes: Default::default(), failures: Vec::new() };
        for answer in block_on(join_all(self.urls.iter().map(ask)))? {
            match answer {
                Ok(rows) => switched
                    .sandboxes
                    .extend(rows.into_iter().map(|row| (row.sandbox.to_string(), row.running))),
                Err(error) => switched.failures.push(error),
            }
        }
        Ok(switched)
    }

    /// Sends `request` to `POST /v1/sandboxes` on the ready shard with the fewest sandboxes, and returns its answer.
    pub fn open(&self, request: &Value) -> Result<Value> {
        block_on(async {
            let url = self.least_busy().await?;
            self.call(url, Method::POST, "/v1/sandboxes", request.to_string(), TIMEOUT).await?.parse(url)
        })?
    }

    async fn least_busy(&self) -> Result<&Target> {
        let count = async |url: &Target| {
            let answer = self.call(url, Method::GET, "/readyz", String::new(), READINESS_TIMEOUT).await?;
            answer.parse::<Readiness>(url).map(|readiness| readiness.sandboxes_open)
        };
        let mut ready = Vec::new();
        let mut failures = Vec::new();
        for (url, answer) in self.urls.iter().zip(join_all(self.urls.iter().map(count)).await) {
            match answer {
                // Chance settles a tie, so that commands that run together don't all pick one shard.
                Ok(open) => ready.push(((open, random_hex(4)?), url)),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let least = ready.into_iter().min_by(|(one, _), (other, _)| one.cmp(other));
        least.map(|(_, url)| url).ok_or_else(|| anyhow!("no shard is ready: {}", failures.join("; ")))
    }

    async fn call(
        &self,
        url: &Target,
        method: Method,
        path: &str,
        body: String,
        timeout: Duration,
    ) -> Result<ShardResponse> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, url.destination.authority(url.scheme))
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, body.len())
            .body(outgate_net::full(body))?;
        let answered = tokio::time::timeout(timeout, self.send(url, request)).await;
        answered
            .unwrap_or_else(|_| Err(anyhow!("it did not answer in {timeout:?}")))
            .with_context(|| format!("the shard at {}", url.destination))
    }

    async fn send(&self, url: &Target, request: Request<outgate_net::Body>) -> Result<ShardResponse> {
        let recorded = Recorded::not_for_a_sandbox();
        let guard = Guard::for_operator(self.dialler.own_addresses());
        let failed = |refusal: outgate_policy::Refusal| anyhow!(refusal.message);
        let mut connection = self
            .dialler
            .open_http(recorded, guard, (url.scheme, &url.destination), HttpVersion::Http1)
            .await
            .map_err(failed)?;
        let (head, body) = connection.send(request).await.map_err(failed)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok(ShardResponse { status: head.status, body: body.to_bytes() })
    }
}

/// A shard's response.
struct ShardResponse {
    status: StatusCode,
    body: Bytes,
}

impl ShardResponse {
    fn parse<T: DeserializeOwned>(&self, url: &Target) -> Result<T> {
        match self.status {
            status if status.is_success() => Ok(serde_json::from_slice(&self.body)?),
            StatusCode::BAD_REQUEST | StatusCode::CONFLICT => bail!(BadInput(self.problem())),
            status => bail!("the shard at {}: it answered {status}: {}", url.destination, self.problem()),
        }
    }

    /// What a problem document, or `/readyz`, says is wrong.
    fn problem(&self) -> String {
        let body = serde_json::from_slice::<Value>(&self.body).unwrap_or_default();
        body["detail"].as_str().or(body["troubles"][0].as_str()).unwrap_or_default().to_owned()
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
}
