//! Streams one file into quarantine. It is acknowledged only once it and its event are on the disk.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::Stream;
use hyper::Request;
use hyper::body::Incoming;
use outgate_brokers::{ConnectionContext, CurrentService, Permit, SandboxView, storage_failed, tightened};
use outgate_policy::{DEFAULT_KIND, Reason, Refusal, UPLOAD_NAME, Uploads};
use outgate_trace::{
    Entry, Event, EventKind, LogError, Quarantine, StagedFile, create_folder_durably, field, ignore_missing,
    reason, recorded_upload_name, timestamp,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::UploadBroker;
use crate::condition::Condition;
use crate::disk::{Claim, Disk};
use crate::history::History;
use crate::index::{Index, Stored, stand_in_etag};
use crate::metadata::Metadata;
use crate::payload::{self, Algorithm, ChecksumChoice, Payload, Sums};
use crate::quota::{Quota, Share, Usage};
use crate::unfinished::Unfinished;

/// Each holds a list of parts in memory, and copies a file.
const MAX_COMPLETING: usize = 4;

/// A sandbox's uploads, as one of its connections adds to them.
#[derive(Clone)]
pub(crate) struct Sink {
    pub(crate) uploads: Arc<SandboxUploads>,
    pub(crate) context: ConnectionContext,
}

impl std::ops::Deref for Sink {
    type Target = SandboxUploads;

    fn deref(&self) -> &SandboxUploads {
        &self.uploads
    }
}

/// One sandbox's uploads, with its caps and its folders in the quarantine.
pub(crate) struct SandboxUploads {
    current: CurrentService<UploadBroker>,
    pub(crate) sandbox: Arc<SandboxView>,
    pub(crate) caps: Arc<Uploads>,
    pub(crate) quarantine: Quarantine,
    pub(crate) quota: Arc<Quota>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) index: Arc<Mutex<Index>>,
    pub(crate) unfinished: Arc<Unfinished>,
    pub(crate) completing: Arc<Semaphore>,
}

/// All that a sandbox says of a file.
#[derive(Debug, Clone)]
pub(crate) struct Label {
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) metadata: Metadata,
    pub(crate) condition: Condition,
    pub(crate) checksum: Option<ChecksumChoice>,
}

/// What a file or a part has of the caps so far.
pub(crate) struct Room {
    pub(crate) share: Share,
    pub(crate) claim: Claim,
    bytes: u64,
}

/// Written in full, and still without a name.
pub(crate) struct Whole {
    pub(crate) file: StagedFile,
    pub(crate) size: u64,
    pub(crate) sums: Sums,
}

impl Label {
    /// The name goes into the signed trace, so a token in it is replaced by its fingerprint, which keeps names apart.
    pub(crate) fn plain(kind: String, name: String) -> Self {
        let name = recorded_upload_name(&name);
        Self { kind, name, metadata: Metadata::default(), condition: Condition::default(), checksum: None }
    }

    pub(crate) fn from_event(event: &Event) -> Self {
        let kind = event.get(field::KIND).unwrap_or(DEFAULT_KIND).to_owned();
        let checksum = event.get(field::CHECKSUM).as_ref().and_then(ChecksumChoice::from_detail);
        Self { metadata: Metadata::from_event(event), checksum, ..Self::plain(kind, event.target.clone()) }
    }

    /// It leaves the sandbox as surely as the contents do.
    pub(crate) fn bytes(&self) -> u64 {
        self.name.len() as u64 + self.metadata.bytes()
    }

    pub(crate) fn entry(&self, event: EventKind) -> Entry {
        Entry::new(event, &self.name).with(field::KIND, self.kind.as_str())
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let message = match self.name.len() {
            0 => "the upload has no name",
            1..=Uploads::MAX_NAME_BYTES => return Ok(()),
            _ => "the upload's name is too long",
        };
        let longest = Uploads::MAX_NAME_BYTES;
        let fix = format!(
            "put a name of up to {longest} bytes in the path: curl -T FILE http://{UPLOAD_NAME}/NAME"
        );
        Err(Refusal::new(Reason::NameInvalid, message, fix))
    }
}

impl Room {
    /// `check_file` is told of each rise before it is granted.
    pub(crate) fn grow_to(
        &mut self,
        size: u64,
        check_file: impl FnOnce(u64) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        if let more @ 1.. = size.saturating_sub(self.bytes) {
            check_file(size)?;
            self.share.grow(Usage::bytes(more))?;
            self.claim.grow(more)?;
            self.bytes = size;
        }
        Ok(())
    }
}

impl SandboxUploads {
    pub(crate) fn open(
        current: CurrentService<UploadBroker>,
        sandbox: Arc<SandboxView>,
        caps: Arc<Uploads>,
        quarantine: Quarantine,
        history: History,
    ) -> Arc<Self> {
        let quota = Quota::new(history.spent, caps.clone(), sandbox.profile.clone());
        let folder = quarantine.parts(&sandbox.id);
        Arc::new(Self {
            current,
            unfinished: Unfinished::restore(
                sandbox.clone(),
                folder,
                caps.part_timeout,
                &quota,
                history.unfinished,
            ),
            disk: Disk::new(quarantine.clone(), sandbox.policy.artifacts.max_disk),
            index: Arc::new(Mutex::new(history.index)),
            completing: Arc::new(Semaphore::new(MAX_COMPLETING)),
            sandbox,
            caps,
            quarantine,
            quota,
        })
    }

    /// The same uploads, under other caps.
    pub(crate) fn renew(&self, sandbox: Arc<SandboxView>, caps: Arc<Uploads>) -> Arc<Self> {
        Arc::new(Self {
            current: self.current.clone(),
            quota: self.quota.under(caps.clone(), sandbox.profile.clone()),
            disk: Disk::new(self.quarantine.clone(), sandbox.policy.artifacts.max_disk),
            quarantine: self.quarantine.clone(),
            index: self.index.clone(),
            unfinished: self.unfinished.clone(),
            completing: self.completing.clone(),
            sandbox,
            caps,
        })
    }
}

impl Sink {
    /// Records something that is answered at once.
    pub(crate) fn record(&self, entry: Entry) -> Result<(), Refusal> {
        self.sandbox.record(&self.context, entry)
    }

    pub(crate) fn refuse(&self, label: &Label, refusal: Refusal) -> Refusal {
        self.sandbox.refuse(&self.context, label.entry(EventKind::UploadRequest), refusal)
    }

    fn check_condition(&self, label: &Label) -> Result<(), Refusal> {
        label.condition.check(self.index.lock().find(&label.kind, &label.name).as_deref())
    }

    pub(crate) fn room(&self, usage: Usage) -> Result<Room, Refusal> {
        Ok(Room { share: self.quota.reserve(usage)?, claim: self.disk.claim(0)?, bytes: 0 })
    }

    pub(crate) fn permit(&self, decision: Entry) -> Result<Permit, Refusal> {
        let decision = decision.rule(self.sandbox.profile.key("upload"));
        let before = self.caps.clone();
        let kind = decision.detail.get(field::KIND).unwrap_or_default().to_owned();
        let recheck = move |now: &UploadBroker, _| {
            let caps = now.sandbox.profile.decide_upload()?;
            let is_upheld = caps.kind(&kind).is_some()
                && caps.max_file >= before.max_file
                && caps.max_total >= before.max_total
                && caps.max_files >= before.max_files;
            is_upheld.then_some(()).ok_or_else(tightened)
        };
        self.sandbox
            .permit(&self.context, decision, None, self.current.recheck(recheck))
            .map(Permit::all_or_nothing)
    }

    pub(crate) async fn receive_request(
        &self,
        label: Label,
        request: Request<Incoming>,
    ) -> Result<Arc<Stored>, Refusal> {
        let payload = payload::of_request(request, self.sandbox.limits().body_timeout);
        self.receive(&label, payload.map_err(|refusal| self.refuse(&label, refusal))?)
            .await
            .map(|(stored, _)| stored)
    }

    /// A refusal has been recorded by the time it is returned.
    pub(crate) async fn receive(
        &self,
        label: &Label,
        payload: Payload<impl Stream<Item = Result<Bytes, Refusal>>>,
    ) -> Result<(Arc<Stored>, Sums), Refusal> {
        let grow = |room: &mut Room, size| room.grow_to(size, |size| self.quota.check_file_size(size));
        let admit = || {
            label.check().and_then(|()| self.check_condition(label))?;
            let mut room = self.room(Usage::file(label.bytes()))?;
            grow(&mut room, payload.declared_size().unwrap_or(0)).map(|()| room)
        };
        let mut room = admit().map_err(|refusal| self.refuse(label, refusal))?;
        let permit = self.permit(label.entry(EventKind::UploadRequest))?;

        let folder = self.quarantine.files(&self.sandbox.id);
        let payload =
            label.checksum.into_iter().fold(payload, |payload, choice| payload.also(choice.algorithm));
        let staged =
            stage(&folder, payload.also(Algorithm::Sha256), &permit, |size| grow(&mut room, size)).await;
        let Whole { file, size, sums } = staged.map_err(|refusal| permit.fail(refusal))?;
        let sha256 = sums.hex(Algorithm::Sha256).unwrap_or_default();
        let etag = sums.hex(Algorithm::Md5).unwrap_or_else(|| stand_in_etag(&sha256));
        let checksum = label.checksum.and_then(|choice| choice.compute(&sums, &[]));
        let time = timestamp(SystemTime::now());
        let stored =
            Stored { label: label.clone(), size, sha256, etag, time, checksum, is_folder_marker: false };
        // Nothing from here on awaits, so a client that goes can't part a file from its event.
        block_in_place(|| {
            let stored = self.commit(file, stored, None, &permit)?;
            room.share.keep();
            room.claim.settle();
            self.sandbox.flush().map(|()| (stored, sums))
        })
    }

    /// `upload` is the ID of the multipart upload that this ends.
    pub(crate) fn commit(
        &self,
        file: StagedFile,
        stored: Stored,
        upload: Option<&str>,
        permit: &Permit,
    ) -> Result<Arc<Stored>, Refusal> {
        let failed = |error| permit.fail(storage_failed(error));
        file.sync().map_err(failed)?;
        let _alone = self.quarantine.lock(&self.sandbox.id).map_err(failed)?;
        let Stored { label, size, sha256, etag, checksum, .. } = &stored;
        self.check_condition(label).map_err(|refusal| permit.fail(refusal))?;
        permit.note(field::KIND, label.kind.as_str());
        permit.note(field::SIZE, *size);
        permit.note(field::SHA256, sha256.as_str());
        permit.note(field::ETAG, etag.as_str());
        if let Some(checksum) = checksum {
            permit.note(field::CHECKSUM, checksum.to_detail());
        }
        if label.metadata.bytes() > 0 {
            permit.note(field::METADATA, label.metadata.to_detail());
        }
        name_and_record(file, &self.quarantine.files(&self.sandbox.id), sha256, permit, reason::STORED)?;
        let stored = Arc::new(stored);
        self.index.lock().insert(stored.clone(), upload);
        Ok(stored)
    }
}

pub(crate) fn create_in(folder: &Path) -> Result<StagedFile, Refusal> {
    create_folder_durably(folder).and_then(|()| StagedFile::create(folder)).map_err(storage_failed)
}

/// `grow` is given the size so far, before those bytes are written.
pub(crate) async fn stage(
    folder: &Path,
    mut payload: Payload<impl Stream<Item = Result<Bytes, Refusal>>>,
    permit: &Permit,
    mut grow: impl FnMut(u64) -> Result<(), Refusal>,
) -> Result<Whole, Refusal> {
    let mut file = create_in(folder)?;
    let mut size = 0;
    while let Some(chunk) = payload.next().await? {
        size += chunk.len() as u64;
        grow(size)?;
        permit.spend(chunk.len() as u64)?;
        file.write(&chunk).map_err(storage_failed)?;
    }
    Ok(Whole { file, size, sums: payload.verify()? })
}

/// Either the file has its name and the permit has ended with `reason`, or neither.
pub(crate) fn name_and_record(
    file: StagedFile,
    folder: &Path,
    name: &str,
    permit: &Permit,
    reason: &'static str,
) -> Result<(), Refusal> {
    let path = folder.join(name);
    let is_new = !path.exists();
    let named = file.commit(name).and_then(|_| File::open(folder)?.sync_all());
    let recorded = named.map_err(|error| permit.fail(storage_failed(error))).and_then(|()| {
        permit.succeed(reason);
        permit.finish()
    });
    if recorded.is_err() && is_new {
        // At worst a whole file stays behind, which no event names and no command lists.
        ignore_missing(fs::remove_file(path)).or_log("a refused upload was not removed");
    }
    recorded
}
