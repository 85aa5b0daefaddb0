//! Files, each of which is whole and has matched before anyone is given it.

use jiff::Timestamp;
use outgate_brokers::storage_failed;
use outgate_policy::{Reason, Refusal, Registry};
use tokio::task::block_in_place;

use super::{CachingFetcher, mismatch, not_found};
use crate::ecosystem::adapter;
use crate::hash::Expected;
use crate::naming::FileId;
use crate::protocol::ListedFile;
use crate::store::{Incoming, Key, Seen, Verified};
use crate::upstream::{self, Sink, Source};

#[derive(Clone)]
pub(crate) struct Wanted {
    pub(crate) id: FileId,
    pub(crate) expected: Expected,
    /// What the registry's listing says of it, where that was read.
    pub(crate) listed: Option<ListedFile>,
    /// A time at which the registry already had it.
    pub(crate) dated: Option<Timestamp>,
}

impl Wanted {
    pub(crate) fn new(id: FileId, expected: Expected) -> Self {
        Self { id, expected, listed: None, dated: None }
    }
}

pub(crate) struct Supplied {
    pub(crate) file: Verified,
    pub(crate) was_stored: bool,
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
        let expected = &wanted.expected;
        let stored = || block_in_place(|| self.store.open(&key, expected));
        let get = async |seen: Option<Seen>| {
            let mut found = seen.and_then(|seen| self.store.open_again(&seen, expected)).or_else(stored);
            let mut turn = None;
            if found.is_none() {
                // Another process may be fetching it.
                turn = self.store.take_turn(&key).await;
                found = stored();
            }
            let was_stored = found.is_some();
            let file = match found {
                Some(file) => file,
                // Boxed, so that a stored file's answer keeps no room for it.
                None => Box::pin(self.download(source, wanted, &key)).await?,
            };
            drop(turn);
            let seen = file.seen.clone();
            Ok((Supplied { file, was_stored }, Some(seen)))
        };
        let supplied = self.files.in_turn(&key.digest, get).await?;
        // A policy with a lower limit than the one that fetched it is still obeyed.
        let max_file = self.profile.packages.max_file;
        match supplied.file.size > max_file.0 {
            true => Err(self.too_large(&wanted.id, max_file, "packages.max_file")),
            false => Ok(supplied),
        }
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
            (Expected::AllOf(_) | Expected::AnyOf(_), Some(url)) => {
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
