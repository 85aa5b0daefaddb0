//! What a registry says of its packages: whole listings, single releases, and attestations.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outgate_brokers::storage_failed;
use outgate_fence::{Capacity, MemoryLimit};
use outgate_policy::{Refusal, Registry};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::CachingFetcher;
use crate::Hash;
use crate::ecosystem::{adapter, properties};
use crate::naming::FileId;
use crate::pins::Pin;
use crate::protocol::{Catalogue, ListedFile};
use crate::store::{Key, Shelf};
use crate::upstream::{self, Document, Source};

/// Past this, whole listings are forgotten and fetched again when they are next wanted.
const MAX_REMEMBERED: MemoryLimit = MemoryLimit { bytes: 512 << 20, parts: 8 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness<'a> {
    /// As the registry had it when this sandbox first asked.
    Current,
    /// As the store has it, if that has these versions or the registry can't be asked.
    Holding(&'a [String]),
}

/// One version's files, as the store keeps them.
#[derive(Default, Serialize, Deserialize)]
struct Release {
    files: Vec<ListedFile>,
    /// A Python release can gain files. A pin with a hash that is neither here nor among the files
    /// is a reason to ask again.
    asked_for: Vec<Hash>,
}

impl Release {
    fn covers(&self, pin: &Pin) -> bool {
        let is_known = |hash: &Hash| {
            self.asked_for.contains(hash) || self.files.iter().any(|file| file.hash.as_ref() == Some(hash))
        };
        !self.files.is_empty()
            && (pin.hashes.iter().all(is_known) || properties(pin.ecosystem).listings.has_only_versions())
    }
}

impl CachingFetcher {
    /// Every version of a name. `None` if the registry has no such name.
    pub(crate) async fn catalogue(
        &self,
        source: Source<'_>,
        name: &str,
        freshness: Freshness<'_>,
    ) -> Result<Option<Arc<Catalogue>>, Refusal> {
        let key = self.key(source.registry, &FileId::new(source.registry.ecosystem, name, "", ""));
        let get = async {
            let (stored, wanted) = match freshness {
                Freshness::Current => (None, &[][..]),
                Freshness::Holding(versions) => {
                    (block_in_place(|| self.store.get(Shelf::Catalogues, &key)), versions)
                }
            };
            let is_enough = |stored: &Catalogue| {
                let held = stored.versions();
                wanted.iter().all(|version| held.contains(version.as_str()))
            };
            let catalogue = match stored {
                Some(stored) if is_enough(&stored) => Some(stored),
                _ => self
                    .fetch_catalogue(source, name, &key)
                    .await
                    .or_else(|refusal| stored.map(Some).ok_or(refusal))?,
            };
            let weight = catalogue.as_ref().map_or(0, Catalogue::weight);
            if self.catalogue_weight.fetch_add(weight, Relaxed) as u64
                > MAX_REMEMBERED.within(Capacity::current())
            {
                self.catalogue_weight.store(0, Relaxed);
                self.catalogues.forget_all();
            }
            Ok(catalogue.map(Arc::new))
        };
        self.catalogues.once(&format!("{} {}", key.digest, freshness == Freshness::Current), get).await
    }

    /// The files that the registry lists for `id`'s version, pinned or not.
    pub(crate) async fn current_release(
        &self,
        source: Source<'_>,
        id: &FileId,
    ) -> Result<Vec<ListedFile>, Refusal> {
        let whole = self.catalogue(source, &id.name, Freshness::Current).await?;
        Ok(whole.map(|whole| whole.release(id.ecosystem, &id.version)).unwrap_or_default())
    }

    /// Those that can be frozen are also stored, with any version that has since been withdrawn.
    async fn fetch_catalogue(
        &self,
        source: Source<'_>,
        name: &str,
        key: &Key,
    ) -> Result<Option<Catalogue>, Refusal> {
        let fetched = self.read_listing(source, name).await?;
        if let Some(whole) = &fetched
            && properties(source.registry.ecosystem).freezes_listings
        {
            let keep = || {
                let old = self.store.get::<Catalogue>(Shelf::Catalogues, key).unwrap_or_default();
                let mut kept = whole.clone();
                let listed = whole.versions();
                kept.files
                    .extend(old.files.into_iter().filter(|file| !listed.contains(file.version.as_str())));
                self.store.put(Shelf::Catalogues, key, &kept)
            };
            block_in_place(keep).map_err(storage_failed)?;
        }
        Ok(fetched)
    }

    async fn read_listing(&self, source: Source<'_>, name: &str) -> Result<Option<Catalogue>, Refusal> {
        source.check_may_ask(name)?;
        let (url, accept) = adapter(source.registry.ecosystem).listing_request(source.registry, name)?;
        let document = self.upstream.document(source, &url, accept).await?;
        let read =
            |document: Document| block_in_place(|| Catalogue::read(source.registry.ecosystem, &document));
        document.map(read).transpose().map_err(|refusal| self.upstream.scrubbed(refusal))
    }

    /// The files of `pins`, which are all of one name. A version that the registry doesn't list has none.
    pub(crate) async fn releases(
        &self,
        source: Source<'_>,
        pins: &[&Pin],
    ) -> Result<Arc<Catalogue>, Refusal> {
        let Some(first) = pins.first() else { return Ok(Arc::default()) };
        let key = self.key(source.registry, &FileId::new(first.ecosystem, &first.name, "", ""));
        let stored = |is_enough: fn(&Release, &Pin) -> bool| {
            let of = |pin: &&Pin| {
                let release = self.store.get(Shelf::Releases, &self.key(source.registry, &pin.id("")));
                release.filter(|release| is_enough(release, pin)).map(|release| release.files)
            };
            pins.iter().map(of).collect::<Option<Vec<_>>>().map(|all| Arc::new(Catalogue::of(all.concat())))
        };
        let get = async |known: Option<Arc<Catalogue>>| {
            if let Some(known) = known.or_else(|| stored(Release::covers)) {
                return Ok((known.clone(), Some(known)));
            }
            let _turn = self.store.take_turn(&key).await;
            let (found, is_sound) = match stored(Release::covers) {
                Some(stored) => (stored, true),
                None => match self.fetch_releases(source, pins).await {
                    Ok(fetched) => fetched,
                    Err(refusal) => (stored(|_, _| true).ok_or(refusal)?, true),
                },
            };
            Ok((found.clone(), is_sound.then_some(found)))
        };
        self.releases.in_turn(&key.digest, get).await
    }

    /// A listing that contradicts a pin is not kept, so that a registry's mistake doesn't outlive it.
    /// The flag says that none did.
    async fn fetch_releases(
        &self,
        source: Source<'_>,
        pins: &[&Pin],
    ) -> Result<(Arc<Catalogue>, bool), Refusal> {
        let mut whole = None;
        let mut files = Vec::new();
        let mut unsound = Vec::new();
        for pin in pins {
            let release = if properties(pin.ecosystem).listings.has_only_versions() {
                Vec::from_iter(self.version_details(source, &pin.name, Some(&pin.version)).await?)
            } else {
                if whole.is_none() {
                    // A profile that records is about to want all of it anyway.
                    whole = Some(match self.profile.packages.records_unpinned {
                        true => {
                            self.catalogue(source, &pin.name, Freshness::Current).await?.unwrap_or_default()
                        }
                        false => Arc::new(self.read_listing(source, &pin.name).await?.unwrap_or_default()),
                    });
                }
                whole.iter().flat_map(|whole| whole.release(pin.ecosystem, &pin.version)).collect()
            };
            if release.iter().any(|file| pin.may_match(file)) {
                self.keep_release(source.registry, &pin.id(""), &release, &pin.hashes)?;
            } else {
                unsound.push(pin.id(""));
            }
            files.extend(release);
        }
        // An empty note says that the store lacks nothing, so that the other versions work offline.
        if unsound.len() < pins.len() {
            unsound.iter().try_for_each(|id| self.keep_release(source.registry, id, &[], &[]))?;
        }
        Ok((Arc::new(Catalogue::of(files)), unsound.is_empty()))
    }

    /// Adds to what the store has, since another sandbox may have pinned a file that is no longer listed.
    pub(crate) fn keep_release(
        &self,
        registry: &Registry,
        id: &FileId,
        files: &[ListedFile],
        asked_for: &[Hash],
    ) -> Result<(), Refusal> {
        let key = self.key(registry, &FileId { file: String::new(), ..id.clone() });
        let mut release: Release = self.store.get(Shelf::Releases, &key).unwrap_or_default();
        release.files.retain(|old| !files.iter().any(|new| (&new.name, &new.hash) == (&old.name, &old.hash)));
        release.files.splice(..0, files.iter().cloned());
        release.asked_for.retain(|old| !asked_for.contains(old));
        release.asked_for.extend_from_slice(asked_for);
        self.store.put(Shelf::Releases, &key, &release).map_err(storage_failed)
    }

    /// The version that `query` stands for, and its date.
    pub(crate) async fn version_details(
        &self,
        source: Source<'_>,
        name: &str,
        query: Option<&str>,
    ) -> Result<Option<ListedFile>, Refusal> {
        source.check_may_ask(name)?;
        let adapter = adapter(source.registry.ecosystem);
        let (url, accept) = adapter.version_request(source.registry, name, query)?;
        let get = async {
            let read = |info: Document| {
                adapter.read_version(&info).ok_or_else(|| upstream::failed(&url, "names no version"))
            };
            self.upstream.document(source, &url, accept).await?.map(read).transpose()
        };
        self.version_details.once(url.as_str(), get).await
    }

    /// `None` if the registry has none for this file. That is believed of the store only if `may_lack`.
    pub(crate) async fn attestations(
        &self,
        source: Source<'_>,
        id: &FileId,
        listed: Option<&ListedFile>,
        may_lack: bool,
    ) -> Result<Option<String>, Refusal> {
        let key = self.key(source.registry, id);
        let stored = self.store.get::<Option<String>>(Shelf::Provenance, &key);
        if let Some(stored) =
            stored.filter(|stored| stored.is_some() || may_lack || self.upstream.is_offline())
        {
            return Ok(stored);
        }
        let (url, accept) = adapter(id.ecosystem).attestations_request(source.registry, id, listed)?;
        Ok(self.upstream.document(source, &url, accept).await?.map(|document| document.text))
    }

    /// Only once they have been checked, so that a registry's mistake doesn't outlive it.
    pub(crate) fn keep_attestations(
        &self,
        registry: &Registry,
        id: &FileId,
        document: Option<&str>,
    ) -> Result<(), Refusal> {
        self.store.put(Shelf::Provenance, &self.key(registry, id), &document).map_err(storage_failed)
    }
}
