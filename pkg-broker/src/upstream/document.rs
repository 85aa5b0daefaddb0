//! A registry's documents, such as listings. One is spooled as it arrives, and is in memory only while it is parsed.

use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;
use outgate_brokers::storage_failed;
use outgate_policy::{Reason, Refusal, Size};
use tokio::task::block_in_place;
use url::Url;

use super::{Fetched, Sink, Source, Upstream, failed};
use crate::cache;
use crate::spool::Spool;

const MAX_DOCUMENT: Size = Size::mib(256);

/// A document's text, and its URL after redirects.
pub(crate) struct Document {
    pub(crate) url: Url,
    pub(crate) text: String,
}

/// A document that has arrived and has not been read.
pub(crate) type RawDocument = Fetched<Spool>;

impl Sink for Spool {
    fn check_size(&self, size: u64) -> Result<(), Refusal> {
        if size <= MAX_DOCUMENT.0 {
            return Ok(());
        }
        let message = format!("the registry's listing is over {MAX_DOCUMENT}");
        Err(Refusal::new(Reason::PackageTooLarge, message, "check the registry"))
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.append(bytes).map(drop).map_err(storage_failed)
    }
}

impl Upstream {
    /// Fetches a document, which may come compressed. `None` if the registry has no such thing.
    pub(crate) async fn raw_document(
        &self,
        source: Source<'_>,
        url: &Url,
        accept: Option<&str>,
    ) -> Result<Option<RawDocument>, Refusal> {
        self.fetch(source, url, accept, || Ok(Spool::new(&self.folder))).await
    }

    /// Fetches and reads a document that is expected to be small.
    pub(crate) async fn document(
        &self,
        source: Source<'_>,
        url: &Url,
        accept: &str,
    ) -> Result<Option<Document>, Refusal> {
        match self.raw_document(source, url, Some(accept)).await? {
            Some(raw) => self.read(raw, Ok).await.map(Some),
            None => Ok(None),
        }
    }

    /// Calls `read` with a document's text, once the broker has memory for it.
    pub(crate) async fn read<T>(
        &self,
        raw: RawDocument,
        read: impl FnOnce(Document) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let unpack = || {
            let mut plain = Spool::new(&self.folder);
            io::copy(&mut raw.reader().take(MAX_DOCUMENT.0 + 1), &mut plain).map(|_| plain)
        };
        let unreadable = |error| failed(&raw.url, &format!("can't be unpacked: {error}"));
        let unpacked = raw.is_gzipped.then(|| block_in_place(unpack)).transpose().map_err(unreadable);
        let unpacked = unpacked.map_err(|refusal| self.scrubbed(refusal))?;
        let plain = unpacked.as_ref().unwrap_or(&raw.body);
        plain.check_size(plain.size())?;
        let work = || {
            let bytes = plain.read(0..plain.size()).map_err(storage_failed)?;
            let text = String::from_utf8(bytes)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
            read(Document { url: raw.url.clone(), text })
        };
        cache::work_on(plain.size(), work).await.map_err(|refusal| self.scrubbed(refusal))
    }
}

impl RawDocument {
    /// Reads the body without its content encoding.
    pub(crate) fn reader(&self) -> Box<dyn Read + '_> {
        match self.is_gzipped {
            true => Box::new(MultiGzDecoder::new(self.body.reader())),
            false => Box::new(self.body.reader()),
        }
    }
}
