//! Tells a client which versions it can have.

use std::sync::Arc;

use hyper::Response;
use hyper::header::{ACCEPT, HeaderValue, USER_AGENT};
use outgate_brokers::Permit;
use outgate_brokers::http::{self, Body};
use outgate_policy::{Ecosystem, Reason, Refusal};
use outgate_trace::Entry;

use super::{Ask, PkgBroker, ServeResult, typed};
use crate::naming::{FileId, package_url};
use crate::offer::Reach;
use crate::protocol::{self, Catalogue, ListedFile, cargo, go, npm, pypi};
use crate::{fetcher, used};

impl Ask<'_> {
    fn has_header(&self, name: hyper::header::HeaderName, is_it: impl Fn(&str) -> bool) -> bool {
        self.head.headers.get_all(name).iter().any(|value| value.to_str().is_ok_and(&is_it))
    }

    fn links(&self) -> pypi::Links<'_> {
        pypi::Links { base: &self.base, own_door: (!self.is_mirror).then_some(self.registry) }
    }

    fn render(&self, name: &str, offer: &Catalogue) -> (&'static str, String) {
        match self.registry.ecosystem {
            Ecosystem::Cargo => ("text/plain", cargo::listing(&offer.files)),
            Ecosystem::Pypi if self.has_header(ACCEPT, |accept| accept.contains(pypi::JSON)) => {
                (pypi::JSON, pypi::json_listing(&self.links(), name, &offer.files).to_string())
            }
            Ecosystem::Pypi => ("text/html; charset=utf-8", pypi::html_listing(&self.links(), &offer.files)),
            Ecosystem::Npm => ("application/json", npm::listing(&self.base, name, offer)),
            _ => ("text/plain", offer.files.iter().map(|file| format!("{}\n", file.version)).collect()),
        }
    }
}

type Permitted<T> = Result<(T, Arc<Permit>), Refusal>;

impl PkgBroker {
    pub(super) async fn listing(&self, ask: &Ask<'_>, name: &str) -> ServeResult {
        let is_pip = ask.registry.ecosystem == Ecosystem::Pypi
            && ask.has_header(USER_AGENT, |agent| agent.starts_with("pip/"));
        match self.offer(ask, name).await {
            Ok((offer, permit)) => Ok(self.send(ask.render(name, &offer), &permit)),
            Err(refusal) if is_pip && refusal.reason.is_denial() && refusal.reason != Reason::NameInvalid => {
                let (content_type, body) =
                    ask.render(name, &Catalogue::of(vec![pypi::stand_in(name, refusal.reason)]));
                let mut response = typed(content_type, http::full(body));
                let headers = [("outgate-reason", refusal.reason.code()), ("cache-control", "no-store")];
                for (name, value) in headers {
                    response.headers_mut().insert(name, HeaderValue::from_static(value));
                }
                Ok(response)
            }
            Err(refusal) => Err(refusal),
        }
    }

    pub(super) async fn offer(&self, ask: &Ask<'_>, name: &str) -> Permitted<Catalogue> {
        let (registry, pins) = (ask.registry, &self.package_service.pins);
        let entry = Entry::new("pkg.metadata", package_url(registry.ecosystem, name, "")).rule(&registry.id);
        let is_pinned = !pins.versions(registry, name).is_empty();
        let reach = match pins.frozen(registry, name) {
            _ if self.records() => Reach::Everything,
            Some(frozen) => Reach::Frozen(frozen),
            None if is_pinned => Reach::Pins,
            None => return Err(self.not_pinned(entry, registry, name, "")),
        };
        let permit = match reach {
            Reach::Everything if !is_pinned => self.permit_unpinned(entry, registry, name, "").await?,
            _ => self.permit(entry.reason("pinned")).await?,
        };
        let source = if is_pinned { ask.source(&permit) } else { ask.unpinned_source(&permit) };
        let offer = self
            .package_service
            .offer(source, name, reach)
            .await
            .map_err(|refusal| end_with(&permit, ask, name, refusal))?;
        if !matches!(reach, Reach::Pins) {
            used::note_whole_listing(&permit, registry, &offer);
        }
        Ok((offer, permit))
    }

    pub(super) async fn details(&self, ask: &Ask<'_>, name: &str, version: Option<&str>) -> ServeResult {
        let ecosystem = ask.registry.ecosystem;
        if ecosystem == Ecosystem::Go {
            let (listed, permit) = self.go_details(ask, name, version).await?;
            return Ok(self.send(("application/json", go::info(&listed)), &permit));
        }
        let (offer, permit) = self.offer(ask, name).await?;
        let tagged = match ecosystem {
            Ecosystem::Npm => npm::tags(&offer).get(version.unwrap_or("latest")).copied(),
            _ => None,
        };
        let version = tagged
            .or(version)
            .or(protocol::latest(ecosystem, offer.files.iter().map(|file| file.version.as_str())));
        let (version, package) =
            (version.unwrap_or_default(), package_url(ecosystem, name, version.unwrap_or_default()));
        let release = offer.release(ecosystem, version);
        if let Some(first) = release.first() {
            let body = match ecosystem {
                Ecosystem::Npm => {
                    serde_json::to_string(&npm::manifest(&ask.base, name, first)).unwrap_or_default()
                }
                _ => pypi::details(&ask.links(), name, version, &release).to_string(),
            };
            return Ok(self.send(("application/json", body), &permit));
        }
        if !self.records() {
            return Err(permit.fail(self.unpinned_refusal(&package, ask.registry, name, version)));
        }
        // It was left out of the listing, and the rules say why.
        let id = FileId::new(ecosystem, name, version, "");
        let hidden = self
            .package_service
            .fetcher
            .current_release(ask.source(&permit), &id)
            .await
            .unwrap_or_default()
            .pop();
        let why = hidden.and_then(|file| {
            self.package_service.screen(&id).and(self.package_service.judge_age(&id, file.published)).err()
        });
        Err(permit.fail(why.unwrap_or_else(|| fetcher::not_found(&package))))
    }

    /// `query` may also be a branch or a commit.
    async fn go_details(&self, ask: &Ask<'_>, name: &str, query: Option<&str>) -> Permitted<ListedFile> {
        let (registry, version) = (ask.registry, query.unwrap_or_default());
        let entry = Entry::new("pkg.metadata", package_url(Ecosystem::Go, name, version)).rule(&registry.id);
        let pins = self.package_service.pins.versions(registry, name);
        let pinned = match query {
            Some(query) => pins.iter().any(|pin| pin.version == query).then_some(query),
            None if self.records() => None,
            None => protocol::latest(Ecosystem::Go, pins.iter().map(|pin| pin.version.as_str())),
        };
        if let Some(version) = pinned {
            let listed = ListedFile { version: version.to_owned(), ..ListedFile::default() };
            return Ok((listed, self.permit(entry.reason("pinned")).await?));
        }
        if !self.records() {
            return Err(self.not_pinned(entry, registry, name, version));
        }
        let permit = self.permit_unpinned(entry, registry, name, version).await?;
        let resolve = async {
            let listed =
                self.package_service.fetcher.go_version(ask.unpinned_source(&permit), name, query).await?;
            let listed =
                listed.ok_or_else(|| fetcher::not_found(&package_url(Ecosystem::Go, name, version)))?;
            self.package_service.judge_age_as(
                &FileId::new(Ecosystem::Go, name, &listed.version, ""),
                version,
                listed.published,
            )?;
            Ok(listed)
        };
        let listed = resolve.await.map_err(|refusal| end_with(&permit, ask, name, refusal))?;
        Ok((listed, permit))
    }

    fn send(&self, (content_type, body): (&'static str, String), permit: &Permit) -> Response<Body> {
        let body = self.package_service.fetcher.upstream.vault.current().scrub(body);
        permit.count_in(body.len() as u64);
        permit.succeed("served");
        typed(content_type, http::full(body))
    }
}

/// go tries every prefix of a package's path as a module, and clients look for updates of their own.
/// Neither is a failure when the registry has no such thing.
fn end_with(permit: &Permit, ask: &Ask<'_>, name: &str, refusal: Refusal) -> Refusal {
    let ecosystem = ask.registry.ecosystem;
    if refusal.reason == Reason::PackageNotFound
        && (ecosystem == Ecosystem::Go || protocol::is_update_check(ecosystem, name))
    {
        permit.succeed(super::SIDE_REQUEST);
        return refusal;
    }
    permit.fail(refusal)
}
