//! `pkg pin`: finds the hashes that lockfiles leave out. It reads listings and archives, and runs nothing.

mod dependencies;
mod locate;
mod need;

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use outgate_policy::{Ecosystem, Reason, Refusal, Selector, Subject};
use tokio::runtime::Runtime;

pub use self::need::Need;
use crate::ecosystem::pypi::{Project, PythonTarget};
use crate::ecosystem::{Listings, adapter, properties};
use crate::fetcher::{self, Freshness, Wanted};
use crate::hash::{Algorithm, Expected};
use crate::lockfile::WrittenPin;
use crate::naming::{FileId, is_name};
use crate::offer::Reach;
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
    /// The lockfiles' packages.
    pub listing: &'a Listing,
    /// Whether to pin what those lockfiles leave out too. Otherwise their versions are only preferred.
    pub completes_listing: bool,
    /// The packages that are to be pinned with their dependencies.
    pub needs: &'a [Need],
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
    /// The files to hash, if the lockfile names them or not all are needed.
    pub(crate) files: Vec<String>,
    pub(crate) reason: String,
}

impl Pinner<'_> {
    pub fn pin(&self, named: &[Selector], projects: &[Project]) -> Pinning {
        let mut pinning = Pinning::default();
        let mut tasks: Vec<_> = self.incomplete().filter_map(Task::of).collect();
        for selector in named {
            match self.runtime.block_on(self.choose(selector)) {
                Ok(task) => tasks.push(task),
                Err(refusal) => pinning.failures.push((selector.to_string(), refusal)),
            }
        }
        self.runtime.block_on(self.add_needs(&mut tasks, &mut pinning));
        self.add_python(projects, &mut tasks, &mut pinning);

        let is_pinned = |release: &FileId, source: &Option<String>, pin: &WrittenPin| {
            (pin.ecosystem, &pin.name, &pin.version) == (release.ecosystem, &release.name, &release.version)
                && (source.is_none() || pin.source == *source)
        };
        let mut seen = HashSet::new();
        tasks.retain(|Task { release, source, files, .. }| {
            // A pin of a Go module may have only the hash of its go.mod.
            let has_files = |pin: &WrittenPin| match properties(release.ecosystem).listings {
                Listings::Versions { files: all } => !files.is_empty() || pin.hashes.len() >= all.len(),
                _ => files.iter().all(|file| pin.paths.contains(file)),
            };
            seen.insert((release.url(), source.clone(), files.clone()))
                && !self
                    .existing
                    .named(release)
                    .iter()
                    .any(|pin| is_pinned(release, source, pin) && has_files(pin))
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

    /// The lockfiles' packages that are to be given pins.
    pub(crate) fn incomplete(&self) -> impl Iterator<Item = &crate::Package> {
        self.listing.packages.iter().filter(|package| self.completes_listing && package.can_be_pinned())
    }

    /// The latest version that `selector` covers and the rules allow.
    async fn choose(&self, selector: &Selector) -> Result<Task, Refusal> {
        let bad = |message: &str, fix: &str| Refusal::new(Reason::NameInvalid, message, fix);
        let kinds: HashSet<_> =
            self.package_service.rules().registries.iter().map(|registry| registry.ecosystem).collect();
        let ecosystem = selector.ecosystem.or(kinds.iter().next().copied().filter(|_| kinds.len() == 1));
        let ecosystem = ecosystem
            .ok_or_else(|| bad("its ecosystem is not clear", "start it with cargo:, pypi:, npm: or go:"))?;
        if !adapter(ecosystem).finds_dependencies() {
            return Err(only_by_recording(ecosystem));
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

    async fn settle(&self, task: &Task) -> Result<WrittenPin, Refusal> {
        let Task { release, place, .. } = task;
        if properties(release.ecosystem).addresses_by_path {
            return self.settle_paths(task).await;
        }
        let registry = self.locate(release.ecosystem, place.as_deref(), &release.name).await?;
        let source = Source::for_operator(registry);
        self.package_service.screen(release)?;
        let mut hashes = Vec::new();
        if let Listings::Versions { files } = properties(release.ecosystem).listings {
            let wanted = files
                .iter()
                .filter(|file| task.files.is_empty() || task.files.iter().any(|named| named == *file));
            for id in wanted.map(|file| FileId { file: (*file).to_owned(), ..release.clone() }) {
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

    /// Hashes the files that a lockfile names by their paths, from the first registry that has them.
    async fn settle_paths(&self, task: &Task) -> Result<WrittenPin, Refusal> {
        let Task { release, known, .. } = task;
        let service = self.package_service;
        let mut hashes = Vec::new();
        for file in &task.files {
            let id = FileId { file: file.clone(), ..release.clone() };
            let mut found = Err(fetcher::no_registry(id.ecosystem));
            for source in
                self.candidates(id.ecosystem, task.place.as_deref()).into_iter().map(Source::for_operator)
            {
                let mut wanted =
                    Wanted { may_be_absent: true, ..to_hash(&id, &ListedFile::default(), known) };
                if properties(id.ecosystem).listings == Listings::Files && service.needs_date(&id) {
                    let listed = service.fetcher.current_release(source, &id).await?;
                    wanted.listed = listed.into_iter().find(|listed| listed.name == *file);
                }
                found = service.admit(source, &wanted).await;
                if !found.as_ref().is_err_and(|refusal| refusal.reason == Reason::PackageNotFound) {
                    break;
                }
            }
            hashes.extend(found?.pin(&id));
        }
        Ok(WrittenPin {
            ecosystem: release.ecosystem,
            name: release.name.clone(),
            version: release.version.clone(),
            source: task.source.clone(),
            reason: task.reason.clone(),
            paths: task.files.clone(),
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

/// The refusal for a package whose files only its client can choose.
fn only_by_recording(ecosystem: Ecosystem) -> Refusal {
    let fix = match ecosystem {
        Ecosystem::File => "pin it in the policy, under [[packages.files]]",
        _ => "run `outgate run --unpinned record -- COMMAND` once, then `outgate pkg pin --from last`",
    };
    Refusal::new(Reason::BadRequest, format!("{ecosystem} packages have no listing to pin them from"), fix)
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
        Self { release, place: source.clone(), source, known: Vec::new(), files: Vec::new(), reason }
    }

    pub(crate) fn of(package: &crate::Package) -> Option<Self> {
        let release = FileId::new(package.ecosystem, &package.name, package.version.as_ref()?, "");
        let known: Vec<_> = package.hashes.iter().filter(|hash| hash.is_of_a_download()).cloned().collect();
        // The files that have no hash can't be held to those of the others.
        let known =
            if package.has_unhashed_files && !known.iter().any(Hash::is_weak) { Vec::new() } else { known };
        let reason = if known.is_empty() {
            "its lockfile has no hash of it"
        } else {
            "its lockfile has only a weak hash"
        };
        Some(Self {
            place: package.place(),
            known,
            files: package.paths.clone(),
            ..Self::new(release, package.source.clone(), reason.to_owned())
        })
    }
}
