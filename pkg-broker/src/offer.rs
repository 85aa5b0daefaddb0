//! Which versions a listing shows. Pinned ones are always there, so that a rule that stops one gives
//! its reason at the download. Others are there only if the rules allow them, so that a resolver
//! picks one that it can have.

use futures_util::StreamExt;
use outgate_policy::{Reason, Refusal, Registry};
use outgate_trace::LogError;

use crate::ecosystem::{adapter, properties};
use crate::fetcher::{self, Freshness, Wanted};
use crate::lockfile::FrozenListing;
use crate::naming::{FileId, package_url};
use crate::pins::Pin;
use crate::protocol::{self, Catalogue, ListedFile};
use crate::upstream::Source;
use crate::{Hash, PackageService};

const DATES_AT_ONCE: usize = 16;

/// How far past its pins a listing goes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Reach<'a> {
    Pins,
    Frozen(&'a FrozenListing),
    Everything,
}

impl PackageService {
    pub(crate) async fn offer(
        &self,
        source: Source<'_>,
        name: &str,
        reach: Reach<'_>,
    ) -> Result<Catalogue, Refusal> {
        let ecosystem = source.registry.ecosystem;
        let pins = self.pins.versions(source.registry, name);
        let pinned = self.pinned(source, &pins).await?;
        let mut offer = match self.unpinned(source, name, reach).await {
            Ok(offer) => offer,
            Err(refusal) if pinned.is_empty() => return Err(refusal),
            Err(refusal) if refusal.reason.is_denial() || refusal.reason == Reason::PackageNotFound => {
                Catalogue::default()
            }
            Err(refusal) => return Err(refusal),
        };
        offer
            .files
            .retain(|file| !pins.iter().any(|pin| pin.is_of(&file.version) && pin.expected("").is_some()));
        offer.files.extend(pinned);
        if !matches!(reach, Reach::Everything) {
            offer.hidden_by = Some(Reason::PackageNotPinned);
        }
        if let Reach::Frozen(frozen) = reach {
            offer.tags.clone_from(&frozen.tags);
        }
        match pins.first() {
            Some(pin) if offer.files.is_empty() && !properties(ecosystem).listings.has_only_versions() => {
                Err(fetcher::unlisted(&pin.url()))
            }
            _ => Ok(offer),
        }
    }

    /// Whether another of the registries that may supply a name's pins lists every one of them.
    pub(crate) async fn is_listed_elsewhere(&self, source: Source<'_>, name: &str) -> bool {
        let pins = self.pins.versions(source.registry, name);
        for registry in self.rules().registries_of(source.registry.ecosystem) {
            let may_supply =
                !pins.is_empty() && pins.iter().all(|pin| pin.registries.contains(&registry.name));
            if registry.name == source.registry.name || !may_supply {
                continue;
            }
            let other = Source { registry, ..source };
            let listed = self.fetcher.releases(other, &self.pins.versions(registry, name)).await;
            let Some(listed) =
                listed.map_err(|refusal| refusal.message).or_log("another registry failed too")
            else {
                continue;
            };
            let is_listed = |pin: &&Pin| {
                listed.release(pin.ecosystem, &pin.version).iter().any(|file| pin.may_match(file))
            };
            if pins.iter().all(is_listed) {
                return true;
            }
        }
        false
    }

    async fn pinned(&self, source: Source<'_>, pins: &[&Pin]) -> Result<Vec<ListedFile>, Refusal> {
        if properties(source.registry.ecosystem).listings.has_only_versions() {
            let whole = pins.iter().filter(|pin| pin.expected("").is_some());
            return Ok(whole
                .map(|pin| ListedFile { version: pin.version.clone(), ..ListedFile::default() })
                .collect());
        }
        let catalogue = self.fetcher.releases(source, pins).await?;
        let mut files = Vec::new();
        for pin in pins {
            let mut release = catalogue.release(pin.ecosystem, &pin.version);
            if release.iter().any(|file| pin.may_match(file)) {
                release.retain(|file| pin.may_match(file));
            }
            if !properties(pin.ecosystem).has_many_files {
                release.truncate(1);
                // With the pin's hash, a changed file is refused here and with a reason, not by the client.
                for file in release.iter_mut() {
                    file.hash = pin.hashes.iter().max().cloned();
                }
            }
            files.append(&mut release);
        }
        Ok(files)
    }

    /// If the rules leave nothing, the error is why they stop the latest version.
    pub(crate) async fn unpinned(
        &self,
        source: Source<'_>,
        name: &str,
        reach: Reach<'_>,
    ) -> Result<Catalogue, Refusal> {
        let freshness = match reach {
            Reach::Frozen(frozen) => Freshness::Holding(&frozen.versions),
            Reach::Pins => return Ok(Catalogue::default()),
            Reach::Everything => Freshness::Current,
        };
        let ecosystem = source.registry.ecosystem;
        self.rules().decide_name(ecosystem, name)?;
        let whole = self.fetcher.catalogue(source, name, freshness).await?;
        let whole = whole.ok_or_else(|| fetcher::not_found(&package_url(ecosystem, name, "")))?;
        let mut files = whole.files.clone();
        if properties(ecosystem).listings.has_only_versions() {
            files = self.with_dates(source, name, files).await?;
        }
        if let Freshness::Holding(versions) = freshness {
            let versions: std::collections::HashSet<_> = versions.iter().collect();
            files.retain(|file| versions.contains(&file.version));
        }

        let judge = |file: &ListedFile| {
            let id = FileId::new(ecosystem, name, &file.version, &file.name);
            self.judge_age_as(&id, "", file.published).and_then(|()| self.screen(&id))
        };
        let allowed: Vec<_> = files.iter().filter(|file| judge(file).is_ok()).cloned().collect();
        if allowed.is_empty() {
            let latest = protocol::latest(ecosystem, files.iter().map(|file| file.version.as_str()));
            files.iter().filter(|file| Some(file.version.as_str()) == latest).try_for_each(judge)?;
        }
        // Under a cut-off it is always set, or it would tell whether a later version exists.
        let cut_off =
            self.judge_age(&FileId::new(ecosystem, name, "", ""), Some(jiff::Timestamp::now())).err();
        let hidden_by = cut_off.or_else(|| files.iter().find_map(|file| judge(file).err()));
        Ok(Catalogue {
            files: allowed,
            tags: whole.tags.clone(),
            hidden_by: hidden_by.map(|refusal| refusal.reason),
        })
    }

    /// Adds dates to a listing that has only versions, by asking about each version whose date a rule needs.
    async fn with_dates(
        &self,
        source: Source<'_>,
        name: &str,
        files: Vec<ListedFile>,
    ) -> Result<Vec<ListedFile>, Refusal> {
        let dated = |file: ListedFile| async move {
            if !self.needs_date(&FileId::new(source.registry.ecosystem, name, &file.version, "")) {
                return Ok(file);
            }
            let info = self.fetcher.version_details(source, name, Some(&file.version)).await?;
            Ok(ListedFile { published: info.and_then(|info| info.published), ..file })
        };
        let all: Vec<_> =
            futures_util::stream::iter(files).map(dated).buffered(DATES_AT_ONCE).collect().await;
        all.into_iter().collect()
    }

    /// An unpinned file, to be checked against the hash that its registry states. The release is
    /// stored, so that a pin frozen from this one needs no registry.
    pub(crate) async fn wanted_unpinned(&self, source: Source<'_>, id: &FileId) -> Result<Wanted, Refusal> {
        let has_only_versions = properties(id.ecosystem).listings.has_only_versions();
        let release = if has_only_versions {
            let info = self.fetcher.version_details(source, &id.name, Some(&id.version)).await?;
            Vec::from_iter(info.filter(|info| info.version == id.version))
        } else {
            self.fetcher.current_release(source, id).await?
        };
        let listed = release.iter().find(|listed| listed.name == id.file || has_only_versions);
        // A registry that ignores case would otherwise take any number of spellings for one counted
        // name, and serve a package under one that no advisory uses.
        let is_spelt_so = |listed: &&ListedFile| {
            listed.read_metadata::<serde_json::Value>()["name"].as_str().is_none_or(|name| name == id.name)
        };
        let listed = listed.filter(is_spelt_so).ok_or_else(|| fetcher::not_found(&id.url()))?;
        let expected = adapter(id.ecosystem).expected_unpinned(self, source, id, listed).await?;
        self.fetcher.keep_release(source.registry, id, &release, &[])?;
        let id = FileId { version: listed.version.clone(), ..id.clone() };
        Ok(Wanted { listed: Some(listed.clone()), ..Wanted::new(id, expected) })
    }

    /// The hash that the registry states for a file, if the policy accepts its kind.
    pub(crate) fn stated_hash(
        &self,
        registry: &Registry,
        id: &FileId,
        listed: &ListedFile,
    ) -> Result<Hash, Refusal> {
        let (what, fix) = match &listed.hash {
            Some(hash) if !hash.is_weak() || self.rules().weak_hashes => return Ok(hash.clone()),
            Some(_) => ("only SHA-1 or MD5", ", or set packages.weak_hashes = true"),
            None => ("no hash", ""),
        };
        let message = format!("{} is not pinned, and the registry gives {what} for it", id.url());
        let fix = format!("run `outgate pkg pin {}`{fix}", id.subject());
        Err(Refusal::new(Reason::PackageNotPinned, message, fix).by(&registry.id))
    }
}
