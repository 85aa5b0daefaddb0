//! Multipart uploads between their beginning and their end.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use outgate_brokers::SandboxView;
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Event, EventKind, LogError, field, ignore_missing, timestamp};
use parking_lot::Mutex;
use tokio::task::block_in_place;

use crate::history::Begun;
use crate::payload::{Algorithm, Sums};
use crate::quota::{Quota, Share, Usage};
use crate::receive::Label;

const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Unfinished {
    pub(crate) folder: PathBuf,
    sandbox: Arc<SandboxView>,
    by_id: Mutex<HashMap<String, Arc<Upload>>>,
}

/// A request that is working on it holds a copy of its `Arc`, which keeps it from expiring.
pub(crate) struct Upload {
    pub(crate) id: String,
    pub(crate) label: Label,
    pub(crate) time: String,
    /// Of its stored parts and of those on their way.
    pub(crate) size: Mutex<u64>,
    /// `None` once it has ended. It stays locked while the parts are joined.
    pub(crate) contents: Arc<tokio::sync::Mutex<Option<Contents>>>,
}

pub(crate) struct Contents {
    /// Its place among the files, and its label's bytes.
    pub(crate) share: Share,
    pub(crate) parts: BTreeMap<u16, (Part, Share)>,
    pub(crate) last_part: Instant,
}

#[derive(Clone)]
pub(crate) struct Part {
    /// In the folder of parts.
    pub(crate) file: String,
    pub(crate) size: u64,
    pub(crate) sums: Sums,
}

impl Part {
    pub(crate) fn from_event(event: &Event) -> Option<(u16, Self)> {
        let file = event.get(field::FILE).filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        let sums = Sums::from_detail(&event.get(field::CHECKSUMS)?)?;
        Some((
            event.get(field::PART)?.try_into().ok()?,
            Self { file: file.to_owned(), size: event.bytes_out, sums },
        ))
    }

    /// Without its quotes.
    pub(crate) fn etag(&self) -> String {
        self.sums.hex(Algorithm::Md5).unwrap_or_default()
    }
}

impl Unfinished {
    /// Goes on with those whose parts are all still there. `control` removes the folder when it stops.
    pub(crate) fn restore(
        sandbox: Arc<SandboxView>,
        folder: PathBuf,
        timeout: Duration,
        quota: &Arc<Quota>,
        begun: HashMap<String, Begun>,
    ) -> Arc<Self> {
        let unfinished = Arc::new(Self { folder, sandbox, by_id: Mutex::default() });
        for (id, Begun { label, time, parts }) in begun {
            if !unfinished.folder.exists()
                || !parts.values().all(|part| unfinished.folder.join(&part.file).exists())
            {
                unfinished.sandbox.record_own(
                    label.entry(EventKind::UploadDrop).reason("ended").with(field::UPLOAD, id),
                    None,
                );
                for part in parts.values() {
                    unfinished.remove_part(part);
                }
                continue;
            }
            let with_share = |(number, part): (u16, Part)| {
                let share = quota.restore(Usage::part(part.size));
                (number, (part, share))
            };
            let share = quota.restore(Usage::file(label.bytes()));
            unfinished.insert(id, label, time, share, parts.into_iter().map(with_share).collect());
        }
        tokio::spawn(expire(Arc::downgrade(&unfinished), timeout));
        unfinished
    }

    pub(crate) fn begin(&self, id: String, label: Label, share: Share) {
        self.insert(id, label, timestamp(SystemTime::now()), share, BTreeMap::new());
    }

    fn insert(
        &self,
        id: String,
        label: Label,
        time: String,
        share: Share,
        parts: BTreeMap<u16, (Part, Share)>,
    ) {
        let size = Mutex::new(parts.values().map(|(part, _)| part.size).sum());
        let contents = Arc::new(Some(Contents { share, parts, last_part: Instant::now() }).into());
        self.by_id.lock().insert(id.clone(), Arc::new(Upload { id, label, time, size, contents }));
    }

    /// An ID holds only under the kind and name that it was given for.
    pub(crate) fn find(&self, id: &str, label: &Label) -> Result<Arc<Upload>, Refusal> {
        let is_its_own =
            |upload: &Arc<Upload>| upload.label.kind == label.kind && upload.label.name == label.name;
        self.by_id.lock().get(id).cloned().filter(is_its_own).ok_or_else(no_such_upload)
    }

    pub(crate) fn of_kind(&self, kind: &str) -> Vec<Arc<Upload>> {
        self.by_id.lock().values().filter(|upload| upload.label.kind == kind).cloned().collect()
    }

    /// Removes its parts. Those that `is_in_the_file` stay charged to the caps, and with them its label.
    pub(crate) fn end(
        &self,
        id: &str,
        contents: &mut Option<Contents>,
        is_in_the_file: impl Fn(u16) -> bool,
    ) {
        self.by_id.lock().remove(id);
        let Some(Contents { share, parts, .. }) = contents.take() else { return };
        if parts.keys().any(|number| is_in_the_file(*number)) {
            share.keep();
        }
        for (number, (part, share)) in parts {
            self.remove_part(&part);
            if is_in_the_file(number) {
                share.keep();
            }
        }
    }

    /// One that stays is removed at the broker's next start, or with the sandbox.
    pub(crate) fn remove_part(&self, part: &Part) {
        ignore_missing(fs::remove_file(self.folder.join(&part.file)))
            .or_log("an upload's part was not removed");
    }

    fn drop_abandoned(&self, timeout: Duration) {
        let is_idle = |upload: &&Arc<Upload>| Arc::strong_count(upload) == 1;
        let idle: Vec<_> = self.by_id.lock().values().filter(is_idle).cloned().collect();
        for upload in idle {
            let Ok(mut contents) = upload.contents.try_lock() else { continue };
            if contents.as_ref().is_some_and(|contents| contents.last_part.elapsed() >= timeout) {
                let key = self.sandbox.profile.key("upload.part_timeout");
                let message = format!("a multipart upload had no new part for {timeout:?}, and was dropped");
                let refusal = Refusal::new(
                    Reason::UploadAbandoned,
                    message,
                    format!("finish it sooner, or raise {key}"),
                );
                block_in_place(|| self.end(&upload.id, &mut contents, |_| false));
                self.sandbox.record_own(
                    upload.label.entry(EventKind::UploadDrop).with(field::UPLOAD, upload.id.as_str()),
                    Some(refusal.by(key)),
                );
            }
        }
    }
}

async fn expire(unfinished: Weak<Unfinished>, timeout: Duration) {
    loop {
        tokio::time::sleep((timeout / 4).min(LONGEST_SWEEP_PAUSE)).await;
        let Some(unfinished) = unfinished.upgrade() else { return };
        unfinished.drop_abandoned(timeout);
    }
}

pub(crate) fn no_such_upload() -> Refusal {
    let message = "there is no such multipart upload: it has ended, or was dropped as abandoned";
    Refusal::new(Reason::NoSuchUpload, message, "begin it again")
}
