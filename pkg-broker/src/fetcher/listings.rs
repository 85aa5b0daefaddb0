//! What a registry says of its packages: whole listings, single releases, and attestations.

use std::sync::Arc;

use outgate_brokers::storage_failed;
use outgate_policy::{Refusal, Registry};
use serde::{Deserialize, Serialize};

use super::CachingFetcher;
use crate::Hash;
use crate::cache::{self, Cached};
use crate::ecosystem::{adapter, properties};
use crate::naming::FileId;
use crate::pins::Pin;
use crate::protocol::{Catalogue, ListedFile};
use crate::store::{Key, Shelf};
use crate::upstream::{self, Document, Source};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness<'a> {
    /// As the registry had it at some time since this sandbox became active.
    Current,
    /// As the store has it, if that has these versions or the registry can't be asked.
    Holding(&'a [String]),
}

/// A registry's answer about a name, as the cache holds it.
struct Listed {
    /// `None` if it has no such name.
    catalogue: Option<Arc<Catalogue>>,
    /// The answer's entity tag, with which a later sandbox can have it confirmed.
    tag: Option<String>,
}

impl Cached for Listed {
    fn weight(&self) -> u64 {
        self.catalogue.as_ref().map_or(0, |catalogue| catalogue.weight())
    }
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
        let stored = match freshness {
            Freshness::Current => None,
            Freshness::Holding(_) => self.stored_catalogue(&key).await,
        };
        if let (Some(stored), Freshness::Holding(wanted)) = (&stored, freshness) {
            let held = stored.versions();
            if wanted.iter().all(|version| held.contains(version.as_str())) {
                return Ok(Some(stored.clone()));
            }
        }
        self.current_catalogue(source, name, &key).await.or_else(|refusal| stored.map(Some).ok_or(refusal))
    }

    async fn stored_catalogue(&self, key: &Key) -> Option<Arc<Catalogue>> {
        let size = self.store.size_of(Shelf::Catalogues, key);
        let read = || self.store.get::<Catalogue>(Shelf::Catalogues, key)?.spooled(&self.store.folder).ok();
        let load = async |_| cache::work_on(size, read).await.map(Arc::new).ok_or(());
        // A listing only gains versions, so its size tells one state of it from another.
        cache::get_or_load(&format!("stored listing {} {size}", key.digest), None, load).await.ok()
    }

    async fn current_catalogue(
        &self,
        source: Source<'_>,
        name: &str,
        key: &Key,
    ) -> Result<Option<Arc<Catalogue>>, Refusal> {
        source.check_may_ask(name)?;
        if self.upstream.is_offline() {
            return Err(upstream::offline(&key.package.url()));
        }
        if let Some(built) = adapter(source.registry.ecosystem).listing_from_index(self, source, name) {
            return Ok(built.await?.map(Arc::new));
        }
        let cache_key = format!("listing {}", key.digest);
        let load = |old| self.fetch_listing(source, name, key, old);
        let get = cache::get_or_load(&cache_key, Some(self.active_since()), load);
        Ok(self.turns.alone(&cache_key, get).await?.catalogue.clone())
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

    /// Asks the registry, which may only confirm the `old` answer.
    async fn fetch_listing(
        &self,
        source: Source<'_>,
        name: &str,
        key: &Key,
        old: Option<Arc<Listed>>,
    ) -> Result<Arc<Listed>, Refusal> {
        let ecosystem = source.registry.ecosystem;
        let is_kept = properties(ecosystem).freezes_listings;
        let stored_size = self.store.size_of(Shelf::Catalogues, key);
        let old = old.filter(|_| !is_kept || stored_size > 0);
        let (url, accept) = adapter(ecosystem).listing_request(source.registry, name)?;
        let conditional = Source { known_tag: old.as_ref().and_then(|old| old.tag.as_deref()), ..source };
        let Some(raw) = self.upstream.raw_document(conditional, &url, Some(accept)).await? else {
            return Ok(Arc::new(Listed { catalogue: None, tag: None }));
        };
        if let Some(old) = old.filter(|_| raw.is_unchanged) {
            return Ok(old);
        }
        let tag = raw.tag.clone();
        let read = |document: Document| {
            let whole = Catalogue::read(ecosystem, &document)?;
            drop(document);
            let whole = whole.spooled(&self.store.folder).map_err(storage_failed)?;
            if is_kept {
                self.keep_catalogue(key, &whole)?;
            }
            Ok(whole)
        };
        let catalogue = Some(Arc::new(self.upstream.read(raw, read).await?));
        Ok(Arc::new(Listed { catalogue, tag }))
    }

    /// Stores a listing for frozen runs, together with any version that has since been withdrawn.
    fn keep_catalogue(&self, key: &Key, whole: &Catalogue) -> Result<(), Refusal> {
        let old = self.store.get::<Catalogue>(Shelf::Catalogues, key).unwrap_or_default();
        let mut kept = whole.clone();
        let listed = whole.versions();
        kept.files.extend(old.files.into_iter().filter(|file| !listed.contains(file.version.as_str())));
        self.store.put(Shelf::Catalogues, key, &kept).map_err(storage_failed)
    }

    /// A name's listing as it is now, for a sandbox that needs only a few releases of it.
    async fn read_listing(&self, source: Source<'_>, name: &str) -> Result<Option<Catalogue>, Refusal> {
        source.check_may_ask(name)?;
        let ecosystem = source.registry.ecosystem;
        if let Some(built) = adapter(ecosystem).listing_from_index(self, source, name) {
            return built.await;
        }
        let (url, accept) = adapter(ecosystem).listing_request(source.registry, name)?;
        match self.upstream.raw_document(source, &url, Some(accept)).await? {
            Some(raw) => {
                self.upstream.read(raw, |document| Catalogue::read(ecosystem, &document)).await.map(Some)
            }
            None => Ok(None),
        }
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
        let asked = Vec::from_iter(pins.iter().map(|pin| (&pin.version, &pin.hashes)));
        let cache_key =
            format!("releases {} {}", key.digest, outgate_trace::sha256_hex(format!("{asked:?}").as_bytes()));
        // `pkg purge` may have removed what the cache was filled from.
        let is_stored = self.store.size_of(Shelf::Releases, &self.key(source.registry, &first.id(""))) > 0;
        if let Some(known) = cache::get(&cache_key).filter(|_| is_stored) {
            return Ok(known);
        }
        let get = async {
            let mut found = stored(Release::covers);
            let mut turn = None;
            if found.is_none() {
                turn = self.store.take_turn(&key).await;
                found = stored(Release::covers);
            }
            // Only what the store has is shared, so that an offline sandbox gets no more than it would alone.
            if let Some(found) = found {
                cache::insert(&cache_key, &found);
                return Ok(found);
            }
            let fetched = self.fetch_releases(source, pins).await;
            drop(turn);
            fetched.or_else(|refusal| stored(|_, _| true).ok_or(refusal))
        };
        self.turns.alone(&cache_key, get).await
    }

    /// A listing that contradicts a pin is not kept, so that a registry's mistake doesn't outlive it.
    async fn fetch_releases(&self, source: Source<'_>, pins: &[&Pin]) -> Result<Arc<Catalogue>, Refusal> {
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
        Ok(Arc::new(Catalogue::of(files)))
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
