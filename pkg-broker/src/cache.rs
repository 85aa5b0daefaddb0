//! What the broker has read and all its sandboxes share: listings, indexes and the results of hashing files.
//!
//! It is one cache with one bound. A key covers the registry and its credential, and each sandbox's own rules
//! are applied to what it takes out. A failure is never shared, since it may come from one sandbox's policy.

use std::any::Any;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use outgate_fence::{Capacity, MemoryLimit};
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

const MAX_MEMORY: MemoryLimit = MemoryLimit { bytes: 384 << 20, parts: 8 };
/// The memory that an entry takes beside its value.
const ENTRY_BYTES: u64 = 384;
/// How many mebibytes of large documents are parsed or rendered at once. A larger one is worked on alone.
const MIB_AT_ONCE: u32 = 64;
/// How long a caller waits for another's load, which may be queued behind that sandbox's other requests.
const MAX_WAIT: Duration = Duration::from_secs(20);

static CACHE: LazyLock<Cache<String, Entry, ByWeight>> = LazyLock::new(|| {
    const EXPECTED_ENTRIES: usize = 4096;
    let bytes = MAX_MEMORY.within(Capacity::current());
    // With several shards, no entry could be larger than one of them.
    let options = OptionsBuilder::new()
        .shards(1)
        .estimated_items_capacity(EXPECTED_ENTRIES)
        .weight_capacity(bytes)
        .build();
    match options {
        Ok(options) => {
            Cache::with_options(options, ByWeight, DefaultHashBuilder::default(), DefaultLifecycle::default())
        }
        Err(_) => Cache::with_weighter(EXPECTED_ENTRIES, bytes, ByWeight),
    }
});
static LARGE_WORK: Semaphore = Semaphore::const_new(MIB_AT_ONCE as usize);

/// A value that the cache can hold.
pub(crate) trait Cached: Any + Send + Sync {
    /// Roughly the memory that it takes.
    fn weight(&self) -> u64;
}

#[derive(Clone)]
struct Entry {
    /// `None` if loading it failed.
    value: Option<Arc<dyn Any + Send + Sync>>,
    weight: u64,
    loaded: Instant,
}

impl Entry {
    fn of<T: Cached>(value: Option<&Arc<T>>) -> Self {
        Self {
            value: value.map(|value| value.clone() as _),
            weight: ENTRY_BYTES + value.map_or(0, |value| value.weight()),
            loaded: Instant::now(),
        }
    }

    fn value<T: Cached>(&self) -> Option<Arc<T>> {
        self.value.clone()?.downcast().ok()
    }
}

#[derive(Clone)]
struct ByWeight;

impl Weighter<String, Entry> for ByWeight {
    fn weight(&self, _: &String, entry: &Entry) -> u64 {
        entry.weight
    }
}

/// The value under `key`, which one caller loads while the others wait.
///
/// One that was loaded before `since` is loaded again, and `load` then gets the old value.
pub(crate) async fn get_or_load<T: Cached, E, F: Future<Output = Result<Arc<T>, E>>>(
    key: &str,
    since: Option<Instant>,
    load: impl FnOnce(Option<Arc<T>>) -> F,
) -> Result<Arc<T>, E> {
    let asked = Instant::now();
    let mut old = None;
    let guard = loop {
        let entry = match tokio::time::timeout(MAX_WAIT, CACHE.get_value_or_guard_async(key)).await {
            Ok(Ok(entry)) => entry,
            Ok(Err(guard)) => break Some(guard),
            Err(_) => break None,
        };
        match entry.value() {
            Some(value) if since.is_none_or(|since| entry.loaded >= since) => return Ok(value),
            // Those who waited for a load that failed each try at once, and not one after another.
            None if entry.loaded > asked => break None,
            value => old = value,
        }
        CACHE.remove_if(key, |now| now.loaded == entry.loaded);
    };
    let loaded = Box::pin(load(old)).await;
    match (guard, &loaded) {
        // It fails only if the key was given a newer value meanwhile.
        (Some(guard), _) => drop(guard.insert(Entry::of(loaded.as_ref().ok()))),
        (None, Ok(value)) => insert(key, value),
        (None, Err(_)) => {}
    }
    loaded
}

pub(crate) fn get<T: Cached>(key: &str) -> Option<Arc<T>> {
    CACHE.get(key)?.value()
}

pub(crate) fn insert<T: Cached>(key: &str, value: &Arc<T>) {
    CACHE.insert(key.to_owned(), Entry::of(Some(value)));
}

pub(crate) fn remove(key: &str) {
    CACHE.remove(key);
}

/// Does work whose memory grows with a document of `size` bytes. Work on a large one waits until there is room.
pub(crate) async fn work_on<T>(size: u64, work: impl FnOnce() -> T) -> T {
    let mebibytes = u32::try_from(size >> 20).unwrap_or(u32::MAX).min(MIB_AT_ONCE);
    let _room = match mebibytes {
        0 => None,
        _ => LARGE_WORK.acquire_many(mebibytes).await.ok(),
    };
    block_in_place(work)
}
