//! Answers a sandbox's package requests. An unpinned name stops here.

use std::io;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use outgate_brokers::http::{self, Body, Delivered};
use outgate_brokers::{Budget, Certificates, Client, Context, Permit, Sandbox, Service};
use outgate_policy::{Ecosystem, Reason, Refusal, Registry, Scheme, Target};
use outgate_trace::{Entry, Role};
use parking_lot::Mutex;

use crate::Pins;
use crate::door::{self, Reading};
use crate::file_body::FileBody;
use crate::pins::{Pin, package_url};
use crate::protocol::{self, Route, cargo, npm, pypi};
use crate::supply::Supply;

pub struct PkgBroker {
    sandbox: Arc<Sandbox>,
    certificates: Arc<Certificates>,
    pins: Pins,
    supply: Supply,
}

impl Service for PkgBroker {
    const ROLE: Role = Role::PkgBroker;
    const DIALS: bool = true;
    /// It parses whole listings, and a hostile registry can make a small one cost gigabytes.
    const MAX_MEMORY: Option<u64> = Some(4 << 30);
    type History = ();

    fn open(context: Context, (): ()) -> io::Result<Self> {
        let Context { sandbox, dialler, certificates, folder, pins, .. } = context;
        let (folder, pins) =
            folder.zip(pins).ok_or_else(|| io::Error::other("control sent no store or no pins"))?;
        let supply = Supply::new(sandbox.profile.clone(), dialler, folder);
        Ok(Self { sandbox, certificates, pins: serde_json::from_str(pins.get())?, supply })
    }

    /// A client with a proxy setting reaches a registry's own door by CONNECT. The tunnel ends here.
    async fn serve(self: Arc<Self>, client: Client) {
        let (origin, tunnel) = (client.origin(), Mutex::new(None));
        http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, |request, scheme| {
            origin.busy_with(self.handle(request, scheme, Some(&tunnel)))
        })
        .await;
        if let Some(upgrade) = tunnel.into_inner()
            && let Ok(stream) = upgrade.await
        {
            let client = origin.over(TokioIo::new(stream));
            http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, |request, scheme| {
                origin.busy_with(self.handle(request, scheme, None))
            })
            .await;
        }
    }
}

type Answer = Result<Response<Body>, Refusal>;

impl PkgBroker {
    async fn handle(
        &self,
        mut request: Request<Incoming>,
        scheme: Scheme,
        tunnel: Option<&Mutex<Option<OnUpgrade>>>,
    ) -> Response<Body> {
        let answer = match (http::target_of(&request, scheme, None), tunnel) {
            (Err(refusal), _) => {
                Err(self.sandbox.refuse(Entry::new("pkg.request", http::shown_target(&request)), refusal))
            }
            (Ok(target), Some(tunnel)) if request.method() == Method::CONNECT => {
                self.connect(&target).inspect(|_| {
                    *tunnel.lock() = Some(hyper::upgrade::on(&mut request));
                })
            }
            (Ok(target), _)
                if http::asks_why(&request) && door::readings(&self.sandbox.profile, &target).is_empty() =>
            {
                Ok(http::why(&self.sandbox))
            }
            (Ok(target), _) => self.answer(&request.into_parts().0, &target).await,
        };
        answer.unwrap_or_else(|refusal| http::refusal(&refusal))
    }

    fn connect(&self, target: &Target) -> Answer {
        let (entry, host) =
            (Entry::new("pkg.tunnel", target.destination.to_string()), &target.destination.host);
        match self.sandbox.profile.registry_at(host) {
            Some(registry) => {
                self.sandbox.record(entry.rule(&registry.id)).map(|()| Response::new(http::full("")))
            }
            None => {
                let refusal = Refusal::new(
                    Reason::HostNotAllowed,
                    format!("{host} is not a registry of the policy"),
                    "use the fetch broker for other hosts",
                );
                Err(self.sandbox.refuse(entry, refusal))
            }
        }
    }

    async fn answer(&self, head: &hyper::http::request::Parts, target: &Target) -> Answer {
        let entry = Entry::new("pkg.request", target.to_string());
        let mut readings = door::readings(&self.sandbox.profile, target);
        let best = readings.iter().position(|reading| !self.versions(reading).is_empty()).unwrap_or(0);
        let Some(reading) = readings.drain(..).nth(best) else {
            return Err(self.sandbox.refuse(entry, self.no_route()));
        };
        let (registry, versions) = (reading.registry, self.versions(&reading));
        let entry = entry.rule(&registry.id);
        let profile = &self.sandbox.profile;
        if let Err(refusal) = profile
            .decide_registry(registry)
            .and_then(|()| profile.check_not_denied(&target.destination.host))
        {
            return Err(self.sandbox.refuse(entry, refusal));
        }

        match &reading.route {
            Route::Aside => self.aside(entry),
            _ if !matches!(head.method, Method::GET | Method::HEAD) => {
                Err(self.sandbox.refuse(entry, self.no_route()))
            }
            Route::Unknown => Err(self.sandbox.refuse(entry, self.no_route())),
            Route::CargoConfig => self
                .sandbox
                .record(entry)
                .map(|()| typed("application/json", http::full(cargo::config(&reading.base).to_string()))),
            Route::Listing { name }
                if versions.is_empty() && protocol::is_update_check(registry.ecosystem, name) =>
            {
                self.aside(entry)
            }
            Route::Listing { name } => {
                let entry = Entry::new("pkg.metadata", package_url(registry.ecosystem, name, None));
                if versions.is_empty() {
                    return Err(self.not_pinned(entry, registry));
                }
                let permit = self.permit(entry, registry)?;
                self.listing(head, &reading, &versions, permit.clone())
                    .await
                    .map_err(|refusal| permit.fail(refusal))
            }
            Route::File { name, version, file_name } => {
                let pin = versions
                    .iter()
                    .find(|pin| protocol::same_version(registry.ecosystem, &pin.version, version));
                let qualifier =
                    if file_name.is_empty() { String::new() } else { format!("?file_name={file_name}") };
                let entry = Entry::new(
                    "pkg.download",
                    package_url(registry.ecosystem, name, Some(version)) + &qualifier,
                );
                let Some(pin) = pin else { return Err(self.not_pinned(entry, registry)) };
                let permit = self.permit(entry, registry)?;
                let supplied = self
                    .supply
                    .file(permit.recorded(), registry, &versions, pin, file_name)
                    .await
                    .map_err(|refusal| permit.fail(refusal))?;
                permit.note("sha256", supplied.file.seen.sha256.as_str());
                permit.note("from", if supplied.was_stored { "store" } else { "registry" });
                Ok(typed(
                    "application/octet-stream",
                    Delivered::body(FileBody::new(supplied.file), permit, "served"),
                ))
            }
        }
    }

    fn versions(&self, reading: &Reading<'_>) -> Vec<&Pin> {
        match &reading.route {
            Route::Listing { name } | Route::File { name, .. } => self.pins.versions(reading.registry, name),
            _ => Vec::new(),
        }
    }

    fn not_pinned(&self, entry: Entry, registry: &Registry) -> Refusal {
        let fix = format!(
            "add it, with its hash, to a lockfile in {}, and start a new sandbox",
            self.sandbox.profile.key("packages.lockfiles")
        );
        let refusal = Refusal::new(Reason::PackageNotPinned, format!("{} is not pinned", entry.target), fix);
        self.sandbox.refuse(entry.rule(&registry.id), refusal)
    }

    /// Which pin a sandbox asks for is its only way to say anything upstream, so that is what is
    /// charged. The charge is the same for a stored file, or the budget would show what others fetched.
    fn permit(&self, entry: Entry, registry: &Registry) -> Result<Arc<Permit>, Refusal> {
        let (entry, profile) = (entry.rule(&registry.id), &self.sandbox.profile);
        let budget = Budget {
            name: "shared".to_owned(),
            limit: profile.packages.max_bytes_out,
            key: profile.key("packages.max_bytes_out"),
        };
        let charge = entry.target.len() as u64;
        self.sandbox.permit(entry.reason("pinned"), "pkg.end", Some((budget, charge))).map(Arc::new)
    }

    async fn listing(
        &self,
        head: &hyper::http::request::Parts,
        reading: &Reading<'_>,
        versions: &[&Pin],
        permit: Arc<Permit>,
    ) -> Answer {
        let found = self.supply.releases(permit.recorded(), reading.registry, versions).await?;
        let releases: Vec<_> =
            versions.iter().filter_map(|pin| Some((*pin, found.get(&pin.version)?))).collect();
        if let ([], [pin, ..]) = (&releases[..], versions) {
            return Err(protocol::unlisted(pin));
        }
        let links =
            pypi::Links { base: &reading.base, own_door: (!reading.is_mirror).then_some(reading.registry) };
        let wants_json = head
            .headers
            .get_all(ACCEPT)
            .iter()
            .any(|accept| accept.to_str().is_ok_and(|accept| accept.contains(pypi::JSON)));
        let (content_type, body) = match reading.registry.ecosystem {
            Ecosystem::Cargo => ("text/plain", cargo::listing(&releases)),
            Ecosystem::Pypi if wants_json => (pypi::JSON, pypi::json_listing(&links, &releases).to_string()),
            Ecosystem::Pypi => ("text/html; charset=utf-8", pypi::html_listing(&links, &releases)),
            _ => ("application/json", npm::listing(&reading.base, &releases).to_string()),
        };
        permit.count_in(body.len() as u64);
        permit.succeed("served");
        Ok(typed(content_type, http::full(body)))
    }

    /// Answered with 404 and recorded, but as nothing to raise an alert on.
    fn aside(&self, entry: Entry) -> Answer {
        self.sandbox.record(entry.reason("side-request"))?;
        Ok(http::json(
            hyper::StatusCode::NOT_FOUND,
            "application/json",
            &serde_json::json!({ "error": "Outgate serves pinned packages only" }),
        ))
    }

    fn no_route(&self) -> Refusal {
        let mirrors: Vec<_> = self
            .sandbox
            .profile
            .packages
            .registries
            .iter()
            .map(|registry| format!("/{}/", registry.name))
            .collect();
        let fix = if mirrors.is_empty() {
            "add a registry under [packages.registries]".to_owned()
        } else {
            format!("the mirrors are {}", mirrors.join(", "))
        };
        Refusal::new(
            Reason::NoSuchRoute,
            "the package broker serves only listings and files of pinned packages",
            fix,
        )
    }
}

fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
