//! Files, each of which is whole and has matched before anyone is given it.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use outgate_brokers::storage_failed;
use outgate_policy::{Reason, Refusal, Registry};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::task::block_in_place;

use super::{CachingFetcher, mismatch, not_found};
use crate::cache::{self, Cached};
use crate::ecosystem::adapter;
use crate::hash::Expected;
use crate::naming::FileId;
use crate::protocol::ListedFile;
use crate::store::{Incoming, Key, Seen, Shelf, Verified};
use crate::upstream::{self, Sink, Source};

#[derive(Clone)]
pub(crate) struct Wanted {
    pub(crate) id: FileId,
    pub(crate) expected: Expected,
    /// What the registry's listing says of it, where that was read.
    pub(crate) listed: Option<ListedFile>,
    /// A time at which the registry already had it.
    pub(crate) dated: Option<Timestamp>,
    /// Whether it is no failure that this registry lacks it, since another may have it.
    pub(crate) may_be_absent: bool,
}

impl Wanted {
    pub(crate) fn new(id: FileId, expected: Expected) -> Self {
        Self { id, expected, listed: None, dated: None, may_be_absent: false }
    }
}

pub(crate) struct Supplied {
    pub(crate) file: Verified,
    pub(crate) was_stored: bool,
}

/// A stored file that has been hashed, as the cache holds it.
struct Hashed {
    seen: Seen,
    /// When the store last noted that it is in use, which is what eviction goes by.
    marked: Mutex<Instant>,
}

impl Hashed {
    fn of(file: &Verified) -> Arc<Self> {
        Arc::new(Self { seen: file.seen.clone(), marked: Mutex::new(Instant::now()) })
    }

    fn is_due_for_marking(&self) -> bool {
        const INTERVAL: Duration = Duration::from_secs(10);
        let mut marked = self.marked.lock();
        let is_due = marked.elapsed() > INTERVAL;
        if is_due {
            *marked = Instant::now();
        }
        is_due
    }
}

impl Cached for Hashed {
    fn weight(&self) -> u64 {
        512 + self.seen.held_bytes()
    }
}

/// It covers the hashes, since sandboxes may pin different files under one name.
fn cache_key(key: &Key, expected: &Expected) -> String {
    let mut hashes = DefaultHasher::new();
    expected.hashes().iter().for_each(|hash| hashes.write(&hash.bytes));
    format!("file {} {:x}", key.digest, hashes.finish())
}

struct Download<'a> {
    incoming: Incoming,
    fetcher: &'a CachingFetcher,
    id: &'a FileId,
}

impl Sink for Download<'_> {
    fn check_size(&self, size: u64) -> Result<(), Refusal> {
        let packages = &self.fetcher.profile.packages;
        let limits =
            [(packages.max_file, "packages.max_file"), (self.fetcher.max_store(), "packages.max_store")];
        let passed = limits.into_iter().find(|(limit, _)| size > limit.0);
        passed.map_or(Ok(()), |(limit, key)| Err(self.fetcher.too_large(self.id, limit, key)))
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.incoming.write(bytes).map_err(storage_failed)
    }
}

impl CachingFetcher {
    pub(crate) async fn file(&self, source: Source<'_>, wanted: &Wanted) -> Result<Supplied, Refusal> {
        let key = self.key(source.registry, &wanted.id);
        let cache_key = cache_key(&key, &wanted.expected);
        let at_hand =
            cache::get(&cache_key).and_then(|hashed| self.open_hashed(&hashed, &key, &wanted.expected));
        let get = async {
            if let Some(file) = self.stored(&key, &cache_key, &wanted.expected).await {
                return Ok(Supplied { file, was_stored: true });
            }
            // Another sandbox or process may be fetching it.
            let _turn = self.store.take_turn(&key).await;
            if let Some(file) = self.stored(&key, &cache_key, &wanted.expected).await {
                return Ok(Supplied { file, was_stored: true });
            }
            // Boxed, so that a stored file's answer keeps no room for it.
            let file = Box::pin(self.download(source, wanted, &key)).await?;
            cache::insert(&cache_key, &Hashed::of(&file));
            Ok(Supplied { file, was_stored: false })
        };
        let supplied = match at_hand {
            Some(file) => Supplied { file, was_stored: true },
            None => self.turns.alone(&cache_key, get).await?,
        };
        // A policy with a lower limit than the one that fetched it is still obeyed.
        let max_file = self.profile.packages.max_file;
        match supplied.file.size > max_file.0 {
            true => Err(self.too_large(&wanted.id, max_file, "packages.max_file")),
            false => Ok(supplied),
        }
    }

    /// The key under which the cache has what was read from a file.
    pub(crate) fn file_key(&self, registry: &Registry, wanted: &Wanted) -> String {
        format!("{} {:?}", self.key(registry, &wanted.id).digest, wanted.expected)
    }

    /// Whether the store has a note of a file under this registry.
    pub(crate) fn has_noted(&self, registry: &Registry, id: &FileId) -> bool {
        self.store.size_of(Shelf::Refs, &self.key(registry, id)) > 0
    }

    /// A file from the store alone.
    pub(crate) async fn stored_file(&self, registry: &Registry, wanted: &Wanted) -> Option<Verified> {
        let key = self.key(registry, &wanted.id);
        self.stored(&key, &cache_key(&key, &wanted.expected), &wanted.expected).await
    }

    /// Opens a stored file. It is hashed once for all sandboxes, and again only if it has changed.
    async fn stored(&self, key: &Key, cache_key: &str, expected: &Expected) -> Option<Verified> {
        for _ in 0..2 {
            let hash = async |_| {
                block_in_place(|| self.store.open(key, expected)).as_ref().map(Hashed::of).ok_or(())
            };
            let hashed = cache::get_or_load(cache_key, None, hash).await.ok()?;
            if let Some(file) = self.open_hashed(&hashed, key, expected) {
                return Some(file);
            }
            cache::remove(cache_key);
        }
        None
    }

    /// `None` if the file has changed since it was hashed.
    fn open_hashed(&self, hashed: &Hashed, key: &Key, expected: &Expected) -> Option<Verified> {
        let file = self.store.open_again(&hashed.seen, expected)?;
        if hashed.is_due_for_marking() {
            self.store.get::<IgnoredAny>(Shelf::Refs, key);
        }
        Some(file)
    }

    /// For a file that had to be read before it could be named.
    pub(crate) fn keep(&self, registry: &Registry, wanted: &Wanted, bytes: &[u8]) -> Result<(), Refusal> {
        let key = self.key(registry, &wanted.id);
        let mut incoming = self.store.receive(&key, &wanted.expected).map_err(storage_failed)?;
        incoming.write(bytes).map_err(storage_failed)?;
        self.commit(incoming, wanted, &key, None).map(drop)
    }

    async fn download(&self, source: Source<'_>, wanted: &Wanted, key: &Key) -> Result<Verified, Refusal> {
        let id = &wanted.id;
        let mut tried = Vec::new();
        if self.upstream.is_offline() {
            return Err(upstream::offline(&id.url()));
        }
        source.check_may_ask(&id.name)?;
        let start = || {
            let incoming = self.store.receive(key, &wanted.expected).map_err(storage_failed)?;
            Ok(Download { incoming, fetcher: self, id })
        };
        let adapter = adapter(id.ecosystem);
        let mut next = Some(adapter.download_url(self, source, wanted).await?);
        let for_file = Source { may_leave_registry: true, ..source };
        while let Some(url) = next {
            if let Some(fetched) = self.upstream.fetch(for_file, &url, None, start).await? {
                return self.commit(fetched.body.incoming, wanted, key, fetched.modified);
            }
            tried.push(url);
            next = adapter
                .fallback_url(self, source, id)
                .await?
                .filter(|url| tried.len() == 1 && !tried.contains(url));
        }
        Err(match (&wanted.expected, tried.first()) {
            (Expected::AllOf(_) | Expected::AnyOf(_), Some(url)) if !wanted.may_be_absent => {
                self.upstream.scrubbed(upstream::failed(url, "is pinned, but the registry doesn't have it"))
            }
            _ => not_found(&id.url()),
        })
    }

    fn commit(
        &self,
        incoming: Incoming,
        wanted: &Wanted,
        key: &Key,
        modified: Option<Timestamp>,
    ) -> Result<Verified, Refusal> {
        let dated = modified.into_iter().chain(wanted.dated).min();
        let committed = block_in_place(|| self.store.commit(incoming, key, &wanted.expected, dated));
        committed.map_err(storage_failed)?.map_err(|computed| {
            let is_pinned_kind = |hash: &&crate::Hash| {
                wanted.expected.hashes().iter().any(|pinned| pinned.algorithm == hash.algorithm)
            };
            mismatch(&wanted.id.url(), computed.iter().rfind(is_pinned_kind))
        })
    }

    fn too_large(&self, id: &FileId, limit: outgate_policy::Size, key: &str) -> Refusal {
        let message = format!("{} is over {limit}", id.url());
        let key = self.profile.key(key);
        Refusal::new(Reason::PackageTooLarge, message, format!("raise {key}")).by(key)
    }
}
