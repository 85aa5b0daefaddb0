//! `pkg pin`: finds the hashes that lockfiles leave out. It reads listings and archives, and runs nothing.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use outgate_policy::{Ecosystem, Reason, Refusal, Registry, Selector, Subject};
use tokio::runtime::Runtime;

use crate::ecosystem::Listings;
use crate::ecosystem::pypi::{Project, PythonTarget};

use crate::ecosystem::{adapter, properties};
use crate::fetcher::{self, Freshness, Wanted};
use crate::hash::{Algorithm, Expected};
use crate::lockfile::WrittenPin;
use crate::naming::{FileId, is_name, package_url};
use crate::offer::Reach;
use crate::pins::registries_for;
use crate::protocol::{self, ListedFile};
use crate::upstream::{Source, shown};
use crate::{Hash, Listing, PackageService, PinsFile};

pub(crate) const PACKAGES_AT_ONCE: usize = 16;

/// Finds the hashes that lockfiles leave out.
pub struct Pinner<'a> {
    pub package_service: &'a PackageService,
    pub runtime: &'a Runtime,
    /// Needed only for Python packages.
    pub python: Option<PythonTarget>,
    /// The one registry to ask, by name, where its ecosystem has several.
    pub registry: Option<&'a str>,
    /// Whether to pin the build dependencies of every source archive, though a wheel would do.
    pub builds_all: bool,
    /// What the pins file holds already. Its versions are preferred, and not pinned again.
    pub existing: &'a PinsFile,
}

/// The result of `pkg pin`.
#[derive(Default)]
pub struct Pinning {
    pub pins: PinsFile,
    /// Each thing that could not be pinned, and why.
    pub failures: Vec<(String, Refusal)>,
    /// What the reviewer should know.
    pub notes: Vec<String>,
}

/// One version to find the hashes of.
pub(crate) struct Task {
    pub(crate) release: FileId,
    /// As the lockfile spells it, so that the pin joins that entry.
    pub(crate) source: Option<String>,
    /// Where the lockfile says that it is, which may be just its file's host.
    pub(crate) place: Option<String>,
    /// Weak ones, which the file must match too.
    pub(crate) known: Vec<Hash>,
    pub(crate) reason: String,
}

impl Pinner<'_> {
    pub fn pin(&self, listing: &Listing, named: &[Selector], projects: &[Project]) -> Pinning {
        let mut pinning = Pinning::default();
        let mut tasks: Vec<_> =
            listing.packages.iter().filter(|package| package.can_be_pinned()).filter_map(Task::of).collect();
        for selector in named {
            match self.runtime.block_on(self.choose(selector)) {
                Ok(task) => tasks.push(task),
                Err(refusal) => pinning.failures.push((selector.to_string(), refusal)),
            }
        }
        self.add_python(listing, projects, &mut tasks, &mut pinning);

        let is_pinned = |release: &FileId, source: &Option<String>, pin: &WrittenPin| {
            (pin.ecosystem, &pin.name, &pin.version) == (release.ecosystem, &release.name, &release.version)
                && (source.is_none() || pin.source == *source)
        };
        let mut seen = HashSet::new();
        tasks.retain(|Task { release, source, .. }| {
            seen.insert((release.url(), source.clone()))
                && !self.existing.named(release).iter().any(|pin| is_pinned(release, source, pin))
        });
        let settle = async |task: &Task| {
            self.settle(task).await.map_err(|refusal| (task.release.subject().to_string(), refusal))
        };
        let results =
            futures_util::stream::iter(&tasks).map(settle).buffered(PACKAGES_AT_ONCE).collect::<Vec<_>>();
        let mut found = PinsFile::default();
        for result in self.runtime.block_on(results) {
            match result {
                Ok(pin) => found.pins.push(pin),
                Err(failure) => pinning.failures.push(failure),
            }
        }
        pinning.pins.add(&found);
        pinning
    }

    /// The latest version that `selector` covers and the rules allow.
    async fn choose(&self, selector: &Selector) -> Result<Task, Refusal> {
        let bad = |message: &str, fix: &str| Refusal::new(Reason::NameInvalid, message, fix);
        let kinds: HashSet<_> =
            self.package_service.rules().registries.iter().map(|registry| registry.ecosystem).collect();
        let ecosystem = selector.ecosystem.or(kinds.iter().next().copied().filter(|_| kinds.len() == 1));
        let ecosystem = ecosystem
            .ok_or_else(|| bad("its ecosystem is not clear", "start it with cargo:, pypi:, npm: or go:"))?;
        if properties(ecosystem).listings == Listings::None {
            let fix =
                "pin a file under [[packages.files]], and apt packages with unpinned = \"record\" and --from";
            return Err(bad("it has no listing to pin it from", fix));
        }
        let name = if properties(ecosystem).normalises_names {
            ecosystem.canonical_name(&selector.name)
        } else {
            selector.name.clone()
        };
        if !is_name(ecosystem, &name) || name.contains('*') {
            return Err(bad("this is not one package's name", "name each package in full"));
        }
        let source = Source::for_operator(self.locate(ecosystem, None, &name).await?);
        let version = match selector.exact_version() {
            Some(version) if properties(ecosystem).listings.has_only_versions() => {
                Some(adapter(ecosystem).spell_version(version))
            }
            exact => {
                let catalogue = match exact {
                    Some(_) => self
                        .package_service
                        .fetcher
                        .catalogue(source, &name, Freshness::Current)
                        .await?
                        .unwrap_or_default(),
                    None => Arc::new(self.package_service.unpinned(source, &name, Reach::Everything).await?),
                };
                let fits = |file: &&ListedFile| {
                    selector.covers(Subject { ecosystem, name: &name, version: &file.version })
                        && (exact.is_some() || !file.is_yanked())
                };
                let versions = || catalogue.files.iter().filter(fits).map(|file| file.version.as_str());
                versions()
                    .find(|version| Some(*version) == exact)
                    .or(protocol::latest(ecosystem, versions()))
                    .map(str::to_owned)
            }
        };
        let version =
            version.ok_or_else(|| fetcher::not_found(&format!("{selector} that the policy allows")))?;
        Ok(Task::new(FileId::new(ecosystem, &name, &version, ""), None, "named in `pkg pin`".to_owned()))
    }

    /// With several registries to choose from, it must be in just one. Taking the first would let a
    /// public package stand in for a private one of the same name.
    pub(crate) async fn locate(
        &self,
        ecosystem: Ecosystem,
        place: Option<&str>,
        name: &str,
    ) -> Result<&Registry, Refusal> {
        self.package_service.rules().decide_name(ecosystem, name)?;
        let mut candidates = self.candidates(ecosystem, place);
        candidates.retain(|registry| !registry.excludes(name));
        let mut holders = Vec::new();
        for registry in &candidates {
            let source = Source::for_operator(registry);
            if candidates.len() == 1
                || self.package_service.fetcher.catalogue(source, name, Freshness::Current).await?.is_some()
            {
                holders.push(*registry);
            }
        }
        match holders[..] {
            [only] => Ok(only),
            [] if candidates.is_empty() => Err(fetcher::no_registry(ecosystem)),
            [] => Err(fetcher::not_found(&package_url(ecosystem, name, ""))),
            _ => {
                let names: Vec<_> = holders.iter().map(|registry| registry.name.as_str()).collect();
                let message = format!("several registries have {name}: {}", names.join(", "));
                Err(Refusal::new(
                    Reason::RegistryHostUnknown,
                    message,
                    "say which one to prefer with --registry",
                ))
            }
        }
        .or_else(|refusal| {
            holders.iter().copied().find(|registry| Some(&*registry.name) == self.registry).ok_or(refusal)
        })
    }

    pub(crate) fn candidates(&self, ecosystem: Ecosystem, place: Option<&str>) -> Vec<&Registry> {
        registries_for(ecosystem, place, &self.package_service.rules().registries)
            .into_iter()
            .map(|registry| &**registry)
            .collect()
    }

    async fn settle(&self, task: &Task) -> Result<WrittenPin, Refusal> {
        let Task { release, place, .. } = task;
        let registry = self.locate(release.ecosystem, place.as_deref(), &release.name).await?;
        let source = Source::for_operator(registry);
        self.package_service.screen(release)?;
        let mut hashes = Vec::new();
        if let Listings::Versions { files } = properties(release.ecosystem).listings {
            for id in files.iter().map(|file| FileId { file: (*file).to_owned(), ..release.clone() }) {
                hashes.extend(
                    self.package_service
                        .admit(source, &self.package_service.wanted_unpinned(source, &id).await?)
                        .await?
                        .pin(&id),
                );
            }
        } else {
            hashes = self.hashes_of_release(source, task).await?;
        }
        let is_one_of_several = self.candidates(release.ecosystem, place.as_deref()).len() > 1;
        Ok(WrittenPin {
            ecosystem: release.ecosystem,
            name: release.name.clone(),
            version: release.version.clone(),
            source: task.source.clone().or(is_one_of_several.then(|| shown(&registry.url))),
            reason: task.reason.clone(),
            paths: Vec::new(),
            hashes,
        })
    }

    /// Every file that the rules allow. The error is why the first one is left out, if all are.
    async fn hashes_of_release(&self, source: Source<'_>, task: &Task) -> Result<Vec<Hash>, Refusal> {
        let release = &task.release;
        let files = self.package_service.fetcher.current_release(source, release).await?;
        let for_here = adapter(release.ecosystem)
            .for_this_platform(&files, self.python.as_ref().map(PythonTarget::minor));
        let mut hashes = Vec::new();
        let mut first_refusal = None;
        for file in &files {
            let id = FileId { file: file.name.clone(), ..release.clone() };
            let is_judged = file.published.is_some() || !self.package_service.needs_date(&id);
            let found = match file
                .hash
                .clone()
                .filter(|hash| !hash.is_weak() && task.known.is_empty() && is_judged)
            {
                Some(stated) => self.package_service.judge_age(&id, file.published).map(|()| vec![stated]),
                // Fetching every platform's file to hash it would take too long.
                None if task.known.is_empty() && !for_here.iter().any(|own| own.name == file.name) => {
                    continue;
                }
                None => self
                    .package_service
                    .admit(source, &to_hash(&id, file, &task.known))
                    .await
                    .map(|admitted| admitted.pin(&id)),
            };
            match found {
                Ok(found) => hashes.extend(found),
                Err(refusal) if !refusal.reason.is_denial() => return Err(refusal),
                Err(refusal) => _ = first_refusal.get_or_insert(refusal),
            }
        }
        if hashes.is_empty() {
            return Err(first_refusal.unwrap_or_else(|| fetcher::not_found(&release.url())));
        }
        self.package_service.fetcher.keep_release(source.registry, release, &files, &hashes)?;
        Ok(hashes)
    }
}

/// A file that is to match whatever is known of it, however weak.
pub(crate) fn to_hash(id: &FileId, listed: &ListedFile, known: &[Hash]) -> Wanted {
    let expected = match (known, &listed.hash) {
        ([], None) => Expected::FirstUse(Algorithm::Sha256),
        ([_, ..], _) if properties(id.ecosystem).has_many_files => Expected::AnyOf(known.to_vec()),
        _ => Expected::AllOf(known.iter().chain(&listed.hash).cloned().collect()),
    };
    Wanted { listed: Some(listed.clone()), ..Wanted::new(id.clone(), expected) }
}

impl Task {
    pub(crate) fn new(release: FileId, source: Option<String>, reason: String) -> Self {
        Self { release, place: source.clone(), source, known: Vec::new(), reason }
    }

    pub(crate) fn of(package: &crate::Package) -> Option<Self> {
        let release = FileId::new(package.ecosystem, &package.name, package.version.as_ref()?, "");
        let known: Vec<_> = package.hashes.iter().filter(|hash| hash.is_of_a_download()).cloned().collect();
        let reason = if known.is_empty() {
            "its lockfile has no hash of it"
        } else {
            "its lockfile has only a weak hash"
        };
        Some(Self {
            place: package.place(),
            known,
            ..Self::new(release, package.source.clone(), reason.to_owned())
        })
    }
}
