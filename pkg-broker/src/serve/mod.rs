//! Answers a sandbox's package requests. A name that is neither pinned nor counted stops here.

mod approval;
mod change;
pub(crate) mod download;
mod file_body;
mod first_use;
mod install;
mod listing;
mod remedy;
mod replay;
mod routing;

use std::io;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use outgate_brokers::http::{self, Body};
use outgate_brokers::{
    BrokerSpec, Budget, Certificates, Charge, Client, ConnectionContext, Context, ControlSource,
    CurrentService, HttpOptions, Permit, SandboxView, Service, TokenPlace, token_in_path,
};
use outgate_fence::MemoryLimit;
use outgate_policy::{Ecosystem, FILES_MIRROR, Reason, Refusal, Registry, Scheme, Target};
use outgate_trace::{Entry, Event, EventKind, Role, SHARED_BUDGET};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::first_use::FirstUses;
use self::routing::RouteMatch;
use crate::ecosystem::{Properties, adapter, apt, properties};
use crate::naming::{FileId, is_name, is_version};
use crate::pins::name_key;
use crate::protocol::Route;
use crate::upstream::Source;
use crate::{PackageConfigs, PackageService};

/// The reason of a request that is answered with 404 and is nothing to raise an alert on.
pub(crate) const SIDE_REQUEST: &str = "side-request";
const MAX_LARGE_RESPONSES: usize = 8;

/// The memory limit of a process that parses whole listings. A hostile registry can make a small one cost gigabytes.
pub const MAX_MEMORY: MemoryLimit = MemoryLimit { bytes: 4 << 30, parts: 2 };

/// Serves as the package broker, until `control` ends it.
pub fn run(source: ControlSource) -> io::Result<()> {
    outgate_fence::return_large_blocks();
    outgate_brokers::run::<PkgBroker>(source)
}

/// The package broker's service for one sandbox.
pub(crate) struct PkgBroker {
    current: CurrentService<Self>,
    pub(crate) sandbox: Arc<SandboxView>,
    certificates: Arc<Certificates>,
    pub(crate) package_service: PackageService,
    pub(crate) first_uses: Arc<FirstUses>,
    /// Bounds the large listings that the sandbox is being sent, each of which keeps a file on the disk.
    pub(crate) large_responses: Arc<Semaphore>,
    pub(crate) archives: apt::Archives,
}

impl Service for PkgBroker {
    const SPEC: &BrokerSpec = &BrokerSpec {
        role: Role::PkgBroker,
        connection_event: EventKind::PkgConnection,
        end_event: EventKind::PkgEnd,
        dials: true,
        max_memory: Some(MAX_MEMORY),
        http: Some(HttpOptions {
            is_proxy: false,
            title_case_headers: true,
            token_places: &[
                TokenPlace::Header("proxy-authorization"),
                TokenPlace::FirstPathSegment,
                TokenPlace::Header("authorization"),
            ],
        }),
        accepts_claims: false,
        sends_credential: Some(|profile| profile.registry_credentials().next().is_some()),
    };
    type History = FirstUses;
    type Config = PackageConfigs;

    fn replay(history: &mut FirstUses, event: &Event) {
        history.replay(event);
    }

    fn open(
        context: Context<Self>,
        package_configs: &PackageConfigs,
        first_uses: FirstUses,
    ) -> io::Result<Self> {
        Self::new(context, package_configs, Arc::new(first_uses))
    }

    fn renew(&self, context: Context<Self>, package_configs: &PackageConfigs) -> io::Result<Self> {
        Self::new(context, package_configs, self.first_uses.clone())
    }

    fn current(&self) -> &CurrentService<Self> {
        &self.current
    }

    fn sandbox(&self) -> &Arc<SandboxView> {
        &self.sandbox
    }

    fn rest(&self) {
        self.package_service.fetcher.forget();
        self.archives.forget();
    }

    /// A client with a proxy setting reaches a registry's own host by CONNECT. The tunnel ends here.
    async fn serve(self: Arc<Self>, client: Client) {
        let socket = client.handle();
        let context = client.context().clone();
        let _connected = self.first_uses.installs.connection_opened();
        let tunnel = Mutex::new(None);
        http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, |request, scheme| {
            socket.busy_with(self.latest().handle(&context, request, scheme, Some(&tunnel)))
        })
        .await;
        if let Some(upgrade) = tunnel.into_inner()
            && let Ok(stream) = upgrade.await
        {
            let client = Client::over(TokioIo::new(stream), socket.clone(), context.clone());
            http::serve_plain_or_tls(&self.sandbox, &self.certificates, client, |request, scheme| {
                socket.busy_with(self.latest().handle(&context, request, scheme, None))
            })
            .await;
        }
    }
}

pub(crate) type ServeResult = Result<Response<Body>, Refusal>;

/// A request whose registry is known.
pub(crate) struct PackageRequest<'a> {
    pub(crate) context: &'a ConnectionContext,
    head: &'a Parts,
    pub(crate) registry: &'a Registry,
    pub(crate) is_mirror: bool,
    /// The registry's root as this client reaches it, ending in a slash.
    pub(crate) base: String,
    /// The request as it came, for an event that is about no package.
    pub(crate) entry: Entry,
    /// For the recording. It is set once a file is the answer.
    served_file: Mutex<Option<replay::ServedFile>>,
    is_recorded: bool,
}

impl PackageRequest<'_> {
    pub(crate) fn source<'a>(&'a self, permit: &'a Permit) -> Source<'a> {
        Source {
            registry: self.registry,
            recorded: permit.recorded(),
            sandbox_chose_name: false,
            permit: Some(permit),
            may_leave_registry: false,
            known_tag: None,
        }
    }

    /// The same, for looking up something that has no pin.
    pub(crate) fn unpinned_source<'a>(&'a self, permit: &'a Permit) -> Source<'a> {
        Source { sandbox_chose_name: true, ..self.source(permit) }
    }
}

impl PkgBroker {
    fn new(
        context: Context<Self>,
        package_configs: &PackageConfigs,
        first_uses: Arc<FirstUses>,
    ) -> io::Result<Self> {
        let Context {
            current,
            sandbox,
            dialler,
            certificates,
            vault,
            folder,
            own_pins,
            may_dial,
            wants_offline,
            ..
        } = context;
        let profile = &sandbox.profile;
        let folder = folder.ok_or_else(|| io::Error::other("control named no store"))?;
        let dialler = (may_dial && !wants_offline && !sandbox.is_replaying() && !profile.packages.offline)
            .then_some(dialler);
        let (config, pins) = package_configs.of(profile, own_pins)?;
        let mut package_service = PackageService::new(profile.clone(), dialler, vault, folder, config);
        package_service.pins = pins;
        Ok(Self {
            current,
            sandbox,
            certificates,
            package_service,
            first_uses,
            large_responses: Arc::new(Semaphore::new(MAX_LARGE_RESPONSES)),
            archives: apt::Archives::default(),
        })
    }

    async fn handle(
        self: Arc<Self>,
        context: &ConnectionContext,
        mut request: Request<Incoming>,
        scheme: Scheme,
        tunnel: Option<&Mutex<Option<OnUpgrade>>>,
    ) -> Response<Body> {
        // A replay's client may have no copy of its own, so each recorded listing is a whole one.
        if self.sandbox.is_recorded() {
            request.headers_mut().remove(hyper::header::IF_NONE_MATCH);
        }
        let mut target = http::target_of(&request, scheme, None);
        let mut token = None;
        if let Ok(Target { path, .. }) = &mut target
            && let Some((found, rest)) = token_in_path(path)
        {
            (token, *path) = (Some(found.to_owned()), rest.to_owned());
        }
        let answer = match (target, tunnel) {
            (Err(refusal), _) => Err(self.sandbox.refuse(
                context,
                Entry::new(EventKind::PkgRequest, http::shown_target(&request)),
                refusal,
            )),
            (Ok(target), Some(tunnel)) if request.method() == Method::CONNECT => {
                self.connect(context, &target).inspect(|_| {
                    *tunnel.lock() = Some(hyper::upgrade::on(&mut request));
                })
            }
            (Ok(target), _)
                if http::asks_why(&request)
                    && routing::matches(&self.sandbox.profile, &target).is_empty() =>
            {
                Ok(http::why(&self.sandbox, context))
            }
            // Boxed, or every idle connection would hold room for the largest answer's state.
            (Ok(target), _) => Box::pin(self.answer(context, &request.into_parts().0, &target, token)).await,
        };
        answer.unwrap_or_else(|refusal| http::refusal(&refusal))
    }

    fn connect(&self, context: &ConnectionContext, target: &Target) -> ServeResult {
        let entry = Entry::new(EventKind::PkgTunnel, target.destination.to_string());
        let host = &target.destination.host;
        match self.sandbox.profile.registry_at(host) {
            Some(registry) => {
                self.sandbox.record(context, entry.rule(&registry.id)).map(|()| Response::new(http::full("")))
            }
            None => {
                let message = format!("{host} is not a registry of the policy");
                let refusal =
                    Refusal::new(Reason::HostNotAllowed, message, "use the fetch broker for other hosts");
                Err(self.sandbox.refuse(context, entry, refusal))
            }
        }
    }

    async fn answer(
        &self,
        context: &ConnectionContext,
        head: &Parts,
        target: &Target,
        token: Option<String>,
    ) -> ServeResult {
        let entry = Entry::new(EventKind::PkgRequest, target.to_string());
        let profile = &self.sandbox.profile;
        let mut matches = routing::matches(profile, target);
        let is_best = |found: &RouteMatch<'_>| matches.len() == 1 || self.knows(found.registry, &found.route);
        let best = matches.iter().position(is_best).unwrap_or(0);
        let Some(RouteMatch { registry, route, is_mirror, mut base }) = matches.drain(..).nth(best) else {
            return Err(self.sandbox.refuse(context, entry, self.no_route()));
        };
        if let Some(token) = &token {
            let root = format!("{}://{}/", target.scheme, target.destination.authority(target.scheme));
            base = base.replacen(&root, &format!("{root}{token}/"), 1);
        }
        let request = PackageRequest {
            context,
            head,
            registry,
            is_mirror,
            base,
            entry: entry.rule(&registry.id),
            served_file: Mutex::default(),
            is_recorded: self.sandbox.is_recorded(),
        };
        let is_a_read = matches!(head.method, Method::GET | Method::HEAD)
            && !matches!(route, Route::Aside | Route::Unknown);
        let has_recording = is_a_read && (request.is_recorded || self.sandbox.is_replaying());
        let hosts = [&registry.destination.host, &target.destination.host];
        let answer = match hosts.into_iter().try_for_each(|host| profile.check_not_denied(host)) {
            Ok(()) if has_recording => {
                Box::pin(self.follow_with_recording(&request, (&route, target), token.as_deref())).await
            }
            Ok(()) => self.follow(&request, &route).await,
            Err(refusal) => Err(self.sandbox.refuse(context, request.entry, refusal)),
        };
        match answer {
            Err(refusal) if properties(registry.ecosystem).needs_plain_errors => Ok(as_plain_text(&refusal)),
            answer => answer,
        }
    }

    async fn follow(&self, request: &PackageRequest<'_>, route: &Route) -> ServeResult {
        match route {
            _ if self.is_aside(request.registry, route) => self.side_request(request),
            _ if !matches!(request.head.method, Method::GET | Method::HEAD) => {
                Err(self.refuse_route(request))
            }
            Route::Aside | Route::Unknown => Err(self.refuse_route(request)),
            Route::Listing { name } => Box::pin(self.listing(request, name)).await,
            Route::Details { name, version } => {
                Box::pin(self.details(request, name, version.as_deref())).await
            }
            Route::File { name, version, file_name } => {
                self.download(request, FileId::new(request.registry.ecosystem, name, version, file_name))
                    .await
            }
            Route::Custom { path } => {
                adapter(request.registry.ecosystem).serve_custom(self, request, path).await
            }
        }
    }

    /// Records a request that a client makes in passing, and answers that there is nothing.
    pub(crate) fn side_request(&self, request: &PackageRequest<'_>) -> ServeResult {
        self.sandbox
            .record(request.context, request.entry.clone().reason(SIDE_REQUEST))
            .map(|()| nothing_here())
    }

    pub(crate) fn records(&self) -> bool {
        self.sandbox.profile.packages.records_unpinned && !self.package_service.fetcher.upstream.is_offline()
    }

    fn knows(&self, registry: &Registry, route: &Route) -> bool {
        let pins = &self.package_service.pins;
        route.name().is_some_and(|name| {
            !pins.versions(registry, name).is_empty() || pins.frozen(registry, name).is_some()
        })
    }

    /// A client that has several places to look goes on to the next only after a 404.
    fn is_aside(&self, registry: &Registry, route: &Route) -> bool {
        let (Route::Listing { name } | Route::Details { name, .. }) = route else {
            return *route == Route::Aside;
        };
        if self.knows(registry, route) {
            return false;
        }
        let pins = &self.package_service.pins;
        let is_in_another_registry = pins.has_supplier(&name_key(registry.ecosystem, name));
        let Properties { self_updating_clients, probes_prefixes, .. } = properties(registry.ecosystem);
        let is_near_a_module = || {
            let mut prefixes = name.match_indices('/').map(|(slash, _)| &name[..slash]);
            prefixes.any(|prefix| !pins.versions(registry, prefix).is_empty())
                || !pins.starting_with(registry, &format!("{name}/")).is_empty()
        };
        is_in_another_registry
            || (!self.records()
                && (self_updating_clients.contains(&name.as_str())
                    || (probes_prefixes && is_near_a_module())))
    }

    /// For a name that the sandbox chose. `version` is empty unless it goes upstream too.
    pub(crate) async fn permit_unpinned(
        &self,
        request: &PackageRequest<'_>,
        entry: Entry,
        name: &str,
        version: &str,
    ) -> Result<Arc<Permit>, Refusal> {
        let ecosystem = request.registry.ecosystem;
        let checked = match is_name(ecosystem, name) && (version.is_empty() || is_version(version)) {
            // What apt asks for is a path, and no package's name.
            true if ecosystem == Ecosystem::Apt => Ok(()),
            true => self.package_service.rules().decide_name(ecosystem, name),
            false => Err(Refusal::new(
                Reason::NameInvalid,
                "no registry allows this name or version",
                "check its spelling",
            )),
        };
        let refuse = |refusal| self.sandbox.refuse(request.context, entry.clone(), refusal);
        checked.map_err(refuse)?;
        let granted = self.clear_name(request, &entry, name, version).await.map_err(refuse)?;
        let counted =
            [&ecosystem.canonical_name(name), version].join(if version.is_empty() { "" } else { "@" });
        let permit = self
            .permit(
                request,
                self.first_uses.count(&self.sandbox, request, &counted, entry)?.reason("unpinned"),
            )
            .await?;
        if let Some(granted) = granted {
            permit.depend_on(granted);
        }
        Ok(permit)
    }

    /// What a sandbox asks for is its only way to say anything upstream, so that is what is charged.
    /// The charge is the same for a stored file, or the budget would show what others fetched.
    pub(crate) async fn permit(
        &self,
        request: &PackageRequest<'_>,
        entry: Entry,
    ) -> Result<Arc<Permit>, Refusal> {
        let profile = &self.sandbox.profile;
        let budget = Budget {
            name: SHARED_BUDGET.to_owned(),
            limit: profile.packages.max_bytes_out,
            key: profile.key("packages.max_bytes_out"),
        };
        let charge = entry.target.len() as u64;
        let recheck = self.recheck(&entry);
        self.sandbox
            .permit_with_others(request.context, entry, Some(Charge { budget, bytes: charge }), recheck)?
            .written()
            .await
    }

    /// Records the refusal of a request for something that the broker doesn't serve.
    pub(crate) fn refuse_route(&self, request: &PackageRequest<'_>) -> Refusal {
        self.sandbox.refuse(request.context, request.entry.clone(), self.no_route())
    }

    fn no_route(&self) -> Refusal {
        let packages = &self.sandbox.profile.packages;
        let registries = packages.registries.iter().map(|registry| format!("/{}/", registry.name));
        let files = packages.files.iter().map(|file| format!("/{FILES_MIRROR}/{}", file.origin.name));
        let fix = match Vec::from_iter(registries.chain(files)).join(", ") {
            none if none.is_empty() => "add a registry under [packages.registries]".to_owned(),
            mirrors => format!("the mirrors are {mirrors}"),
        };
        Refusal::new(
            Reason::NoSuchRoute,
            "the package broker serves only listings and files of pinned packages",
            fix,
        )
    }
}

pub(crate) fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(crate) fn nothing_here() -> Response<Body> {
    http::json(
        StatusCode::NOT_FOUND,
        "application/json",
        &serde_json::json!({ "error": "Outgate serves pinned packages only" }),
    )
}

/// A refusal with a body of plain text, for a client that prints no other.
fn as_plain_text(refusal: &Refusal) -> Response<Body> {
    let (mut head, _) = http::refusal(refusal).into_parts();
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    Response::from_parts(
        head,
        http::full(format!("Outgate: {}\n", outgate_trace::escape(&refusal.to_string()))),
    )
}
