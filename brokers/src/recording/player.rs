//! Finds the recorded exchange that answers a request.

use std::collections::{HashMap, HashSet};
use std::io;

use outgate_policy::{Reason, Refusal};
use outgate_trace::recording::{BlobFolder, Exchange, IndexEntry, RecordedRequest};
use outgate_trace::{Event, Outcome, field, sha256_hex, shorten};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::SandboxView;

const FIX: &str = "list what varies in the rule's replay.ignore, leave the rule live with replay.live = true, or record again";

/// The recording that one sandbox replays, in one broker.
pub struct Player {
    folder: BlobFolder,
    index_sha256: String,
    /// One request is looked up at a time, which bounds the memory and the threads that a sandbox can take.
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    index: Option<Index>,
    used: HashSet<usize>,
    /// The digest of what is compared of each exchange's request, under the rules of one generation.
    keys: (u64, HashMap<usize, String>),
}

struct Index {
    entries: Vec<IndexEntry>,
    /// Positions, by method and URL without its query.
    by_path: HashMap<(String, String), Vec<usize>>,
}

/// An exchange that has been chosen for a request.
pub struct Replayed {
    /// The decision must have this as [`field::REPLAYED`], so that a restart goes on from there.
    pub position: usize,
    pub exchange: Exchange,
    pub folder: BlobFolder,
}

/// Gives the parts of a request and its body that must be equal, as an object.
type Compared<'a> = &'a (dyn Fn(&RecordedRequest, &[u8]) -> Value + Sync);

pub(super) fn damaged(error: io::Error) -> Refusal {
    Refusal::new(
        Reason::StorageFailed,
        format!("the recording can't be read: {error}"),
        "start the replay again",
    )
}

fn without_query(url: &str) -> &str {
    url.split('?').next().unwrap_or_default()
}

impl SandboxView {
    pub fn is_replaying(&self) -> bool {
        self.state.is_replaying
    }

    /// The first exchange of an equal request that has not been used. A GET that has used them all gets the last again.
    pub async fn find_recorded(
        &self,
        request: &RecordedRequest,
        body: &[u8],
        compared: Compared<'_>,
    ) -> Result<Replayed, Refusal> {
        let player = self.state.player.as_ref().ok_or_else(|| damaged(io::ErrorKind::NotFound.into()))?;
        let mut progress = player.progress.lock().await;
        if progress.keys.0 != self.generation {
            progress.keys = (self.generation, HashMap::new());
        }
        let found =
            block_in_place(|| player.find(&mut progress, request, body, compared)).map_err(damaged)?;
        found.map_err(|message| Refusal::new(Reason::NotRecorded, shorten(message), FIX))
    }
}

impl Player {
    pub(crate) fn new(folder: BlobFolder, index_sha256: String) -> Self {
        Self { folder, index_sha256, progress: Mutex::default() }
    }

    /// Notes what an earlier process replayed.
    pub(crate) fn count(&mut self, event: &Event) {
        let position = event.get(field::REPLAYED).filter(|_| event.outcome == Outcome::Allow);
        self.progress.get_mut().used.extend(position.map(|position| position as usize));
    }

    /// The inner error says what the recording has instead.
    fn find(
        &self,
        Progress { index, used, keys: (_, keys) }: &mut Progress,
        request: &RecordedRequest,
        body: &[u8],
        compared: Compared<'_>,
    ) -> io::Result<Result<Replayed, String>> {
        let index = match index {
            Some(index) => index,
            absent => absent.insert(Index::read(&self.folder, &self.index_sha256)?),
        };
        let Some(candidates) =
            index.by_path.get(&(request.method.clone(), without_query(&request.url).to_owned()))
        else {
            return Ok(Err(index.nearest_elsewhere(request)));
        };
        let read = |position: usize| self.folder.exchange(&index.entries[position].exchange);
        let parts_of = |recorded: &RecordedRequest| {
            let body = recorded.body.as_ref().map(|blob| self.folder.read(&blob.sha256)).transpose()?;
            io::Result::Ok(compared(recorded, &body.unwrap_or_default()))
        };
        let wanted = compared(request, body);
        // A recorded request whose body was never read has no body to compare.
        let wanted_keys = [digest(&wanted), format!("cut {}", digest(&compared(request, &[])))];
        let mut last_equal = None;
        for position in candidates.iter().copied() {
            if let std::collections::hash_map::Entry::Vacant(slot) = keys.entry(position) {
                let recorded = read(position)?.request;
                let prefix = if recorded.is_cut { "cut " } else { "" };
                slot.insert(format!("{prefix}{}", digest(&parts_of(&recorded)?)));
            }
            if keys.get(&position).is_some_and(|key| wanted_keys.contains(key)) {
                last_equal = Some(position);
                if used.insert(position) {
                    return Ok(Ok(Replayed {
                        position,
                        exchange: read(position)?,
                        folder: self.folder.clone(),
                    }));
                }
            }
        }
        Ok(match last_equal {
            Some(position) if matches!(request.method.as_str(), "GET" | "HEAD") => {
                Ok(Replayed { position, exchange: read(position)?, folder: self.folder.clone() })
            }
            Some(_) => Err("this request has been made more often than it was recorded".to_owned()),
            None => {
                let next = candidates.iter().find(|position| !used.contains(position)).or(candidates.last());
                let nearest = read(next.copied().unwrap_or_default())?.request;
                let place = first_difference(&wanted, &parts_of(&nearest)?);
                Err(format!(
                    "this request was not recorded; the nearest is {} {}, which differs in {place}",
                    nearest.method,
                    without_query(&nearest.url)
                ))
            }
        })
    }
}

impl Index {
    fn read(folder: &BlobFolder, sha256: &str) -> io::Result<Self> {
        let entries: Vec<IndexEntry> = serde_json::from_reader(io::BufReader::new(folder.open(sha256)?))?;
        let mut by_path = HashMap::<_, Vec<_>>::new();
        for (position, entry) in entries.iter().enumerate() {
            by_path
                .entry((entry.method.clone(), without_query(&entry.url).to_owned()))
                .or_default()
                .push(position);
        }
        Ok(Self { entries, by_path })
    }

    /// Names the recorded request to the same host whose path begins most like this one's.
    fn nearest_elsewhere(&self, request: &RecordedRequest) -> String {
        let wanted = without_query(&request.url);
        let origin = wanted.splitn(4, '/').take(3).map(|part| part.len() + 1).sum::<usize>();
        let shared = |entry: &&IndexEntry| {
            let common =
                without_query(&entry.url).bytes().zip(wanted.bytes()).take_while(|(a, b)| a == b).count();
            (common, entry.method == request.method)
        };
        match self.entries.iter().rev().max_by_key(shared).filter(|entry| shared(entry).0 >= origin) {
            Some(entry) => format!(
                "this request was not recorded; the nearest is {} {}",
                entry.method,
                without_query(&entry.url)
            ),
            None => "this request was not recorded, nor was any other to its host".to_owned(),
        }
    }
}

fn digest(parts: &Value) -> String {
    sha256_hex(parts.to_string().as_bytes())
}

/// The path of the first place in which two values differ. It shows no value, which could be a later part of the episode.
fn first_difference(own: &Value, recorded: &Value) -> String {
    let (step, own, recorded) = match (own, recorded) {
        (Value::Object(own), Value::Object(recorded)) => {
            let Some(key) = own.keys().chain(recorded.keys()).find(|key| own.get(*key) != recorded.get(*key))
            else {
                return String::new();
            };
            (key.clone(), own.get(key), recorded.get(key))
        }
        (Value::Array(own), Value::Array(recorded)) => {
            let position = own.iter().zip(recorded).take_while(|(a, b)| a == b).count();
            (format!("[{position}]"), own.get(position), recorded.get(position))
        }
        _ => return String::new(),
    };
    match own.zip(recorded).map(|(own, recorded)| first_difference(own, recorded)).unwrap_or_default() {
        rest if rest.is_empty() || rest.starts_with('[') => step + &rest,
        rest => format!("{step}.{rest}"),
    }
}
