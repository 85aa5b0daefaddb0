//! Records what a sandbox is served, and serves it again from the recording, with no registry and no store.
//!
//! A listing comes back as it was. A package's file must pass today's pins and denies, so a recording is no way round them.

use std::io;

use http_body_util::BodyExt;
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Response};
use outgate_brokers::http::{self, Body, Delivered};
use outgate_brokers::recording::{
    PendingExchange, RecordedBody, Replayed, ReplayedBody, recorded_refusal, request_as_recorded,
};
use outgate_brokers::storage_failed;
use outgate_policy::{Ecosystem, PACKAGES_NAME, Reason, Refusal, Target};
use outgate_trace::recording::{Blob, BlobFolder, RecordedRequest, RecordedResponse, RecordedResult};
use outgate_trace::{Entry, EventKind, field, reason};
use serde_json::json;
use tokio::task::block_in_place;

use super::{PackageRequest, PkgBroker, ServeResult};
use crate::admit::Admitted;
use crate::ecosystem::adapter;
use crate::fetcher::mismatch;
use crate::hash::Expected;
use crate::naming::FileId;
use crate::protocol::Route;
use crate::store::{Contents, Verified};

/// Stands for a sandbox's token in a recorded listing's URLs.
const TOKEN_PLACEHOLDER: &str = "TOKEN";

/// The file with which a request has been answered.
pub(crate) struct ServedFile {
    pub(super) id: FileId,
    pub(super) contents: Contents,
    pub(super) blob: Blob,
}

impl PkgBroker {
    /// Answers a request for a listing or a file, for a sandbox that records or replays.
    pub(super) async fn follow_with_recording(
        &self,
        request: &PackageRequest<'_>,
        (route, target): (&Route, &Target),
        token: Option<&str>,
    ) -> ServeResult {
        // A mirror's address differs from one machine to the next.
        let url = if request.is_mirror {
            format!("http://{PACKAGES_NAME}{}", target.path)
        } else {
            target.to_string()
        };
        let exchange = self.sandbox.begin_exchange(request.head, || url.clone());
        let answer = match self.sandbox.is_replaying() {
            true => self.replay(request, route, &url).await,
            false => self.follow(request, route).await,
        };
        let Some(exchange) = exchange else { return answer };
        let served = request.served_file.lock().take();
        match (answer, served) {
            (Ok(response), Some(ServedFile { id, contents, blob })) => {
                exchange.finish_with_package(json!(id), |range| contents.read(range), blob);
                Ok(response)
            }
            (Ok(response), None) => record_listing(response, exchange, &request.base, token).await,
            (Err(refusal), _) => {
                exchange.fail(&refusal);
                Err(refusal)
            }
        }
    }

    async fn replay(&self, request: &PackageRequest<'_>, route: &Route, url: &str) -> ServeResult {
        let refuse = |refusal| self.sandbox.refuse(request.context, request.entry.clone(), refusal);
        let Replayed { position, exchange, folder } =
            self.find_recorded(request, url).await.map_err(refuse)?;
        let entry = request.entry.clone().reason(reason::REPLAYED).with(field::REPLAYED, position);
        // The request, and not the recording, says whether pins apply.
        let ecosystem = request.registry.ecosystem;
        let asks_for_a_package = match route {
            Route::File { .. } => true,
            Route::Custom { .. } => {
                url.rsplit('/').next().is_some_and(|file| has_package_ending(ecosystem, file))
            }
            _ => false,
        };
        let unfit = || refuse(mismatch(url, None));
        match exchange.result {
            RecordedResult::Response(recorded) if asks_for_a_package && recorded.status < 400 => Err(unfit()),
            RecordedResult::Refusal { reason, message, fix } => {
                Err(refuse(recorded_refusal(&reason, message, fix)))
            }
            RecordedResult::Package { id, file } => {
                let id: FileId = match route {
                    Route::File { name, version, file_name } => {
                        FileId::new(ecosystem, name, version, file_name)
                    }
                    _ => serde_json::from_value(id).map_err(|error| refuse(storage_failed(error.into())))?,
                };
                if matches!(route, Route::Custom { .. }) && asks_for_a_package && !id.is_package_file() {
                    return Err(unfit());
                }
                self.replay_file(request, entry, id, (&folder, &file)).await
            }
            RecordedResult::Response(recorded) => {
                let old_base =
                    recorded.base.clone().filter(|base| *base != request.base && base.starts_with("http"));
                let (head, body) = ReplayedBody::response(&folder, recorded).map_err(refuse)?.into_parts();
                let permit = self.permit(request, entry).await?;
                let response = Response::from_parts(head, Delivered::body(body, permit, "served"));
                match old_base {
                    Some(old) => replaced(response, &old, &request.base)
                        .await
                        .map(|(head, body)| Response::from_parts(head, http::full(body))),
                    None => Ok(response),
                }
            }
        }
    }

    async fn find_recorded(&self, request: &PackageRequest<'_>, url: &str) -> Result<Replayed, Refusal> {
        // A listing has several formats, among which `Accept` chooses.
        let by_format = |request: &RecordedRequest, _: &[u8]| json!({ "accept": request.headers.iter().find(|(name, _)| name == "accept") });
        let asked = request_as_recorded(request.head, url, &self.sandbox.policy.detector);
        let missing = match self.sandbox.find_recorded(&asked, &[], &by_format).await {
            Err(refusal) if refusal.reason == Reason::NotRecorded => refusal,
            found => return found,
        };
        let as_a_download = RecordedRequest { method: Method::GET.to_string(), headers: Vec::new(), ..asked };
        let found = self.sandbox.find_recorded(&as_a_download, &[], &by_format).await;
        found.map_err(|_| Refusal {
            fix: "record the episode again, with this package in it".to_owned(),
            ..missing
        })
    }

    async fn replay_file(
        &self,
        request: &PackageRequest<'_>,
        entry: Entry,
        id: FileId,
        (folder, blob): (&BlobFolder, &Blob),
    ) -> ServeResult {
        let entry = Entry { kind: EventKind::PkgDownload, target: outgate_trace::shorten(id.url()), ..entry };
        let is_of_this_registry = id.ecosystem == request.registry.ecosystem;
        let Some(expected) = self.expected_of(request, &id).filter(|_| is_of_this_registry) else {
            return Err(self.not_pinned(request, entry, &id.name, &id.version));
        };
        self.screen(request, &entry, &id)?;
        let permit = self.permit(request, entry).await?;
        let check = || {
            let file = folder.open(&blob.sha256).and_then(|file| Verified::of_file(file, &id, &expected));
            let file = file.map_err(storage_failed)?.ok_or_else(|| mismatch(&id.url(), None))?;
            self.package_service
                .rules()
                .decide_scripts(id.subject(), &file.seen.record.scripts)
                .map(|()| file)
        };
        let file = block_in_place(check).map_err(|refusal| permit.fail(refusal))?;
        let admitted = Admitted { file, was_stored: true, attested: None };
        let response = request.respond_with_file(&id, admitted, permit.clone(), false);
        permit.note(field::FROM, "recording");
        Ok(response)
    }

    /// What a file must match. `None` if it needs a pin, and has none.
    fn expected_of(&self, request: &PackageRequest<'_>, id: &FileId) -> Option<Expected> {
        let pins = &self.package_service.pins;
        let candidates = match id.ecosystem {
            Ecosystem::Apt => pins.starting_with(request.registry, ""),
            _ => Vec::from_iter(
                pins.versions(request.registry, &id.name).into_iter().filter(|pin| pin.is_of(&id.version)),
            ),
        };
        let is_an_index = id.ecosystem == Ecosystem::Apt && !id.is_package_file();
        let pinned = candidates.iter().filter(|_| !is_an_index).find_map(|pin| pin.expected(&id.file));
        let needs_no_pin = is_an_index || self.sandbox.profile.packages.records_unpinned;
        pinned.or_else(|| {
            needs_no_pin.then(|| Expected::FirstUse(adapter(id.ecosystem).pin_algorithm(&id.file)))
        })
    }
}

/// Whether a path that an adapter answers by itself is that of a package's file.
fn has_package_ending(ecosystem: Ecosystem, file: &str) -> bool {
    let is_made_by_the_broker = file.starts_with("maven-metadata.xml")
        || [".md5", ".sha1", ".sha256", ".sha512"].iter().any(|ending| file.ends_with(ending));
    matches!(ecosystem, Ecosystem::Apt | Ecosystem::Maven)
        && ecosystem.is_package_file(file)
        && !is_made_by_the_broker
}

/// A sandbox's token is in a mirror's URLs, and must not be in the recording.
async fn record_listing(
    response: Response<Body>,
    exchange: Box<PendingExchange>,
    base: &str,
    token: Option<&str>,
) -> ServeResult {
    let (head, body) = response.into_parts();
    let Some(token) = token else {
        let recorded =
            RecordedResponse { base: Some(base.to_owned()), ..PendingExchange::response_of(&head) };
        return Ok(Response::from_parts(head, RecordedBody::new(body, exchange, recorded).boxed_unsync()));
    };
    let bytes = body.collect().await.map_err(|error| storage_failed(io::Error::other(error)))?.to_bytes();
    let kept = Response::from_parts(head.clone(), http::full(bytes.clone()));
    let (kept_head, kept_body) = replaced(kept, token, TOKEN_PLACEHOLDER).await?;
    let recorded = RecordedResponse {
        base: Some(base.replace(token, TOKEN_PLACEHOLDER)),
        ..PendingExchange::response_of(&kept_head)
    };
    RecordedBody::new(http::full(kept_body), exchange, recorded).frame().await;
    Ok(Response::from_parts(head, http::full(bytes)))
}

/// A listing with `new` in place of each `old`.
async fn replaced(
    response: Response<Body>,
    old: &str,
    new: &str,
) -> Result<(hyper::http::response::Parts, Vec<u8>), Refusal> {
    let (mut head, body) = response.into_parts();
    let bytes = body.collect().await.map_err(|error| storage_failed(io::Error::other(error)))?.to_bytes();
    let body =
        str::from_utf8(&bytes).map_or_else(|_| bytes.to_vec(), |text| text.replace(old, new).into_bytes());
    if !body.is_empty() {
        head.headers.insert(CONTENT_LENGTH, body.len().into());
    }
    Ok((head, body))
}
