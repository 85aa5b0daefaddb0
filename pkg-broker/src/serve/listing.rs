//! Tells a client which versions it can have.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use hyper::Response;
use hyper::header::{CACHE_CONTROL, HeaderValue, USER_AGENT};
use outgate_brokers::http::{self, Body};
use outgate_brokers::{Permit, storage_failed};
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Entry, EventKind, field};
use parking_lot::Mutex;

use super::{PackageRequest, PkgBroker, ServeResult, typed};
use crate::cache::{self, Cached};
use crate::ecosystem::{adapter, properties};
use crate::naming::{FileId, package_url};
use crate::offer::Reach;
use crate::protocol::{self, Catalogue, ListedFile};
use crate::spool::{MAX_IN_MEMORY, Spool};
use crate::{fetcher, used};

impl PackageRequest<'_> {
    pub(crate) fn has_header(&self, name: hyper::header::HeaderName, is_it: impl Fn(&str) -> bool) -> bool {
        self.head.headers.get_all(name).iter().any(|value| value.to_str().is_ok_and(&is_it))
    }
}

/// A listing as a client gets it.
struct Rendered {
    content_type: &'static str,
    body: Arc<Spool>,
}

impl Cached for Rendered {
    fn weight(&self) -> u64 {
        self.body.weight()
    }
}

type Permitted<T> = Result<(T, Arc<Permit>), Refusal>;

impl PkgBroker {
    pub(crate) async fn listing(&self, request: &PackageRequest<'_>, name: &str) -> ServeResult {
        let adapter = adapter(request.registry.ecosystem);
        let refusal = match self.offer(request, name).await {
            Ok((mut offer, permit)) => {
                let notice = self.explain_hidden(request, name, &mut offer, &permit);
                let mut response = self.send_listing(request, name, offer, permit).await?;
                if let Some(notice) = notice {
                    response.headers_mut().insert("npm-notice", notice);
                    // npm prints no notice of a response that it keeps.
                    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
                }
                return Ok(response);
            }
            Err(refusal) => refusal,
        };
        let Some(stand_in) = adapter.stand_in(request, name, &refusal) else { return Err(refusal) };
        let (content_type, body) = adapter.render_listing(request, name, &Catalogue::of(vec![stand_in]));
        let mut response = typed(content_type, http::full(body));
        for (name, value) in [("outgate-reason", refusal.reason.code()), ("cache-control", "no-store")] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        Ok(response)
    }

    /// Says in the trace, and in the listing where the client would print it, that versions are left out.
    /// Returns the same for the header that npm prints, once for each install.
    fn explain_hidden(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        offer: &mut Catalogue,
        permit: &Permit,
    ) -> Option<HeaderValue> {
        const VERSIONS_NOTED: usize = 3;
        let reason = offer.hidden_by?;
        let ecosystem = request.registry.ecosystem;
        let mut versions = offer.versions();
        let mut offered = Vec::new();
        while let Some(latest) =
            protocol::latest(ecosystem, versions.iter().copied()).filter(|_| offered.len() < VERSIONS_NOTED)
        {
            versions.remove(latest);
            offered.push(latest.to_owned());
        }
        permit.note(field::HIDDEN, reason.code());
        permit.note(field::OFFERED, offered);
        offer.files.extend(adapter(ecosystem).mark_of_hidden(request, name, reason));

        let is_npm = request.has_header(USER_AGENT, |agent| agent.starts_with("npm/"));
        if !is_npm || std::mem::replace(&mut self.first_uses.installs.state.lock().has_been_told, true) {
            return None;
        }
        let notice = match reason {
            Reason::PackageNotPinned => format!(
                "Outgate lists only pinned versions. If one seems not to exist, {}",
                self.how_to_pin(ecosystem, "NAME", "VERSION")
            ),
            _ => format!(
                "Outgate leaves out the versions that its policy stops ({}), so one may seem not to exist",
                reason.code()
            ),
        };
        notice.try_into().ok()
    }

    async fn send_listing(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        offer: Catalogue,
        permit: Arc<Permit>,
    ) -> ServeResult {
        let adapter = adapter(request.registry.ecosystem);
        if offer.size() <= MAX_IN_MEMORY as u64 / 4 {
            return Ok(self.send(adapter.render_listing(request, name, &offer), &permit));
        }
        // A large one is rendered once for every sandbox that is offered the same, and is sent from a file.
        let upstream = &self.package_service.fetcher.upstream;
        let (format, _) = adapter.render_listing(request, name, &Catalogue::default());
        let inputs = format!("{} {} {format} {name} {offer:?}", request.registry.url, request.base);
        let key = format!("rendered {}", outgate_trace::sha256_hex(inputs.as_bytes()));
        drop(inputs);
        let offer = one_copy(&key, offer);
        let turn = self.large_responses.clone().acquire_owned().await.ok();
        let render = || {
            let (content_type, text) = adapter.render_listing(request, name, &offer);
            let mut spool = Spool::new(&upstream.folder);
            spool.append(upstream.vault.current().scrub(text).as_bytes()).map_err(storage_failed)?;
            Ok(Arc::new(Rendered { content_type, body: Arc::new(spool) }))
        };
        let rendered = cache::get_or_load(&key, None, |_| cache::work_on(offer.size(), render)).await;
        let Rendered { content_type, body } = &*rendered.map_err(|refusal| permit.fail(refusal))?;
        Ok(request.respond_with_document(content_type, body.clone(), turn, permit))
    }

    pub(crate) async fn offer(&self, request: &PackageRequest<'_>, name: &str) -> Permitted<Catalogue> {
        let registry = request.registry;
        let pins = &self.package_service.pins;
        let entry =
            Entry::new(EventKind::PkgMetadata, package_url(registry.ecosystem, name, "")).rule(&registry.id);
        let is_pinned = !pins.versions(registry, name).is_empty();
        let reach = match pins.frozen(registry, name) {
            _ if self.records() => Reach::Everything,
            Some(frozen) => Reach::Frozen(frozen),
            None if is_pinned => Reach::Pins,
            None => return Err(self.not_pinned(request, entry, name, "")),
        };
        let permit = match reach {
            Reach::Everything if !is_pinned => self.permit_unpinned(request, entry, name, "").await?,
            _ => self.permit(request, entry.reason("pinned")).await?,
        };
        let source = if is_pinned { request.source(&permit) } else { request.unpinned_source(&permit) };
        let offer = match self.package_service.offer(source, name, reach).await {
            Ok(offer) => offer,
            // A client goes on to its next index only after a 404. With nothing but pins on offer, the hashes
            // decide what it gets there, so no public name can replace a private one.
            Err(refusal)
                if refusal.reason == Reason::UpstreamFailed
                    && matches!(reach, Reach::Pins)
                    && self.package_service.is_listed_elsewhere(source, name).await =>
            {
                permit.succeed(super::SIDE_REQUEST);
                let message = format!("{name} is not in the registry {}", registry.name);
                return Err(Refusal::new(
                    Reason::PackageNotFound,
                    message,
                    "another registry of the policy has it",
                ));
            }
            Err(refusal) => return Err(end_with(&permit, request, name, refusal)),
        };
        if !matches!(reach, Reach::Pins) {
            used::note_whole_listing(&permit, registry, &offer);
        }
        Ok((offer, permit))
    }

    pub(crate) async fn details(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        version: Option<&str>,
    ) -> ServeResult {
        let ecosystem = request.registry.ecosystem;
        let adapter = adapter(ecosystem);
        if adapter.properties().listings.has_only_versions() {
            let (listed, permit) = self.resolve_version(request, name, version).await?;
            let body = adapter.render_version(request, name, &listed.version, std::slice::from_ref(&listed));
            return Ok(self.send(("application/json", body.unwrap_or_default()), &permit));
        }
        let (offer, permit) = self.offer(request, name).await?;
        let tagged = adapter.tags(&offer).and_then(|tags| tags.get(version.unwrap_or("latest")).copied());
        let version = tagged
            .or(version)
            .or(protocol::latest(ecosystem, offer.files.iter().map(|file| file.version.as_str())));
        let (version, package) =
            (version.unwrap_or_default(), package_url(ecosystem, name, version.unwrap_or_default()));
        let release = offer.release(ecosystem, version);
        if let Some(body) = adapter.render_version(request, name, version, &release) {
            return Ok(self.send(("application/json", body), &permit));
        }
        if !self.records() {
            return Err(permit.fail(self.unpinned_refusal(&package, request.registry, name, version)));
        }
        // It was left out of the listing, and the rules say why.
        let id = FileId::new(ecosystem, name, version, "");
        let hidden = self
            .package_service
            .fetcher
            .current_release(request.source(&permit), &id)
            .await
            .unwrap_or_default()
            .pop();
        let why = hidden.and_then(|file| {
            self.package_service.screen(&id).and(self.package_service.judge_age(&id, file.published)).err()
        });
        Err(permit.fail(why.unwrap_or_else(|| fetcher::not_found(&package))))
    }

    /// The version that `query` stands for, which may also be a branch or a commit.
    async fn resolve_version(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        query: Option<&str>,
    ) -> Permitted<ListedFile> {
        let registry = request.registry;
        let version = query.unwrap_or_default();
        let entry = Entry::new(EventKind::PkgMetadata, package_url(registry.ecosystem, name, version))
            .rule(&registry.id);
        let pins = self.package_service.pins.versions(registry, name);
        let pinned = match query {
            Some(query) => pins.iter().any(|pin| pin.version == query).then_some(query),
            None if self.records() => None,
            None => protocol::latest(registry.ecosystem, pins.iter().map(|pin| pin.version.as_str())),
        };
        if let Some(version) = pinned {
            let listed = ListedFile { version: version.to_owned(), ..ListedFile::default() };
            return Ok((listed, self.permit(request, entry.reason("pinned")).await?));
        }
        if !self.records() {
            return Err(self.not_pinned(request, entry, name, version));
        }
        let permit = self.permit_unpinned(request, entry, name, version).await?;
        let resolve = async {
            let listed = self
                .package_service
                .fetcher
                .version_details(request.unpinned_source(&permit), name, query)
                .await?;
            let listed =
                listed.ok_or_else(|| fetcher::not_found(&package_url(registry.ecosystem, name, version)))?;
            self.package_service.judge_age_as(
                &FileId::new(registry.ecosystem, name, &listed.version, ""),
                version,
                listed.published,
            )?;
            Ok(listed)
        };
        let listed = resolve.await.map_err(|refusal| end_with(&permit, request, name, refusal))?;
        Ok((listed, permit))
    }

    fn send(&self, (content_type, body): (&'static str, String), permit: &Permit) -> Response<Body> {
        let body = self.package_service.fetcher.upstream.vault.current().scrub(body);
        permit.count_in(body.len() as u64);
        permit.succeed("served");
        typed(content_type, http::full(body))
    }
}

/// The copy of `offer` that all requests share which wait for the same rendered listing.
fn one_copy(key: &str, offer: Catalogue) -> Arc<Catalogue> {
    static WAITING: Mutex<BTreeMap<String, Weak<Catalogue>>> = Mutex::new(BTreeMap::new());
    let mut waiting = WAITING.lock();
    waiting.retain(|_, offer| offer.strong_count() > 0);
    waiting.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
        let offer = Arc::new(offer);
        waiting.insert(key.to_owned(), Arc::downgrade(&offer));
        offer
    })
}

/// go tries every prefix of a package's path as a module, and clients look for updates of their own.
/// Neither is a failure when the registry has no such thing.
fn end_with(permit: &Permit, request: &PackageRequest<'_>, name: &str, refusal: Refusal) -> Refusal {
    let properties = properties(request.registry.ecosystem);
    if refusal.reason == Reason::PackageNotFound
        && (properties.probes_prefixes || properties.self_updating_clients.contains(&name))
    {
        permit.succeed(super::SIDE_REQUEST);
        return refusal;
    }
    permit.fail(refusal)
}
