//! A channel's index for one platform, `repodata.json`. It can be hundreds of megabytes, so it is read as a stream and
//! its records stay on the disk.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_policy::{Refusal, Size};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{INDEX_FILE, name_and_version};
use crate::Hash;
use crate::archive::decompressed;
use crate::cache::{self, Cached};
use crate::fetcher::CachingFetcher;
use crate::metadata::Metadata;
use crate::naming::FileId;
use crate::protocol::{ListedFile, below};
use crate::spool::Spool;
use crate::upstream::{self, RawDocument, Source};

/// The most that an index may be once it is unpacked.
const MAX_INDEX: Size = Size::mib(2048);

/// The records of one platform of a channel.
pub(super) struct Index {
    platform: String,
    /// Each record as its file's name, a space and its JSON.
    records: Spool,
    by_name: BTreeMap<String, Vec<Range<u64>>>,
    /// The form of the index that this was read from, and that file's entity tag.
    version: (&'static str, Option<String>),
}

/// The fields of a record that the rules need.
#[derive(Deserialize)]
struct Record {
    sha256: Option<String>,
    md5: Option<String>,
    /// When it was built, in milliseconds, or in seconds in old records.
    timestamp: Option<f64>,
    /// When the channel first listed it.
    indexed_timestamp: Option<f64>,
}

impl Index {
    /// The index as it is now. It holds `None` if the channel has no such platform.
    pub(super) async fn current(
        fetcher: &CachingFetcher,
        source: Source<'_>,
        platform: &str,
    ) -> Result<Arc<Option<Self>>, Refusal> {
        if fetcher.upstream.is_offline() {
            return Err(upstream::offline(&format!("the index of {}", source.registry.name)));
        }
        let id = FileId::new(source.registry.ecosystem, platform, "", INDEX_FILE);
        let key = format!("conda index {}", fetcher.key(source.registry, &id).digest);
        let load = |old| Self::fetch(fetcher, source, platform, old);
        fetcher.turns.alone(&key, cache::get_or_load(&key, Some(fetcher.active_since()), load)).await
    }

    async fn fetch(
        fetcher: &CachingFetcher,
        source: Source<'_>,
        platform: &str,
        old: Option<Arc<Option<Self>>>,
    ) -> Result<Arc<Option<Self>>, Refusal> {
        let upstream = &fetcher.upstream;
        for (suffix, accept) in [(".zst", None), ("", Some("application/json"))] {
            let url = below(&source.registry.url, &format!("{platform}/{INDEX_FILE}{suffix}"))?;
            let same_form = old.as_deref().and_then(Option::as_ref).filter(|old| old.version.0 == suffix);
            let known_tag = same_form.and_then(|old| old.version.1.as_deref());
            let raw = match upstream.raw_document(Source { known_tag, ..source }, &url, accept).await {
                Ok(Some(raw)) => raw,
                // A bucket answers 403 for a form that it lacks.
                Err(refusal) if suffix.is_empty() || refusal.reason.is_denial() => return Err(refusal),
                Ok(None) | Err(_) => continue,
            };
            if let Some(old) = old.filter(|_| raw.is_unchanged) {
                return Ok(old);
            }
            let records = Spool::new(&upstream.folder);
            let version = (suffix, raw.tag.clone());
            let mut index =
                Self { platform: platform.to_owned(), records, by_name: BTreeMap::new(), version };
            let read = tokio::task::block_in_place(|| index.read(&raw));
            read.map_err(|error| {
                upstream.scrubbed(upstream::failed(&url, &format!("can't be read: {error}")))
            })?;
            return Ok(Arc::new(Some(index)));
        }
        Ok(Arc::new(None))
    }

    fn read(&mut self, raw: &RawDocument) -> io::Result<()> {
        let plain = decompressed(self.version.0, BufReader::new(raw.reader()))?.take(MAX_INDEX.0);
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(plain));
        Ok(Reader { index: self, is_among_records: false }.deserialize(&mut json)?)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub(super) fn id(&self) -> u64 {
        self.records.id
    }

    pub(super) fn files_of(&self, name: &str) -> io::Result<Vec<ListedFile>> {
        let mut files = Vec::new();
        for range in self.by_name.get(name).into_iter().flatten() {
            files.extend(self.listed(&String::from_utf8_lossy(&self.records.read(range.clone())?)));
        }
        Ok(files)
    }

    fn listed(&self, line: &str) -> Option<ListedFile> {
        let (file_name, json) = line.split_once(' ')?;
        let Record { sha256, md5, timestamp, indexed_timestamp } = serde_json::from_str(json).ok()?;
        let strong = sha256.and_then(|digits| Hash::from_hex("sha256", &digits));
        Some(ListedFile {
            version: name_and_version(file_name)?.1.to_owned(),
            name: format!("{}/{file_name}", self.platform),
            hash: strong.or_else(|| Hash::from_hex("md5", &md5?)),
            published: [timestamp, indexed_timestamp].into_iter().flatten().filter_map(time_of).max(),
            metadata: serde_json::from_str::<Metadata>(json).ok(),
            ..ListedFile::default()
        })
    }
}

fn time_of(number: f64) -> Option<Timestamp> {
    // As seconds, this is past the year 9999.
    const LEAST_MILLISECONDS: f64 = 253_402_300_800.0;
    let milliseconds = if number < LEAST_MILLISECONDS { number * 1000.0 } else { number };
    Timestamp::from_millisecond(milliseconds as i64).ok().filter(|time| *time > Timestamp::UNIX_EPOCH)
}

impl Cached for Option<Index> {
    fn weight(&self) -> u64 {
        let of_name = |ranges: &Vec<Range<u64>>| 128 + (ranges.capacity() * size_of::<Range<u64>>()) as u64;
        self.as_ref()
            .map_or(0, |index| index.records.weight() + index.by_name.values().map(of_name).sum::<u64>())
    }
}

/// Reads the index's outer object, or one of the two objects of records in it.
struct Reader<'a> {
    index: &'a mut Index,
    is_among_records: bool,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a conda index")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match name_and_version(&key) {
                Some((name, _)) if self.is_among_records => {
                    let record: Box<RawValue> = map.next_value()?;
                    let range = self.index.records.append(format!("{key} {record}").as_bytes());
                    self.index
                        .by_name
                        .entry(name.to_owned())
                        .or_default()
                        .push(range.map_err(de::Error::custom)?);
                }
                _ if !self.is_among_records && matches!(&*key, "packages" | "packages.conda") => {
                    map.next_value_seed(Reader { index: self.index, is_among_records: true })?;
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}
