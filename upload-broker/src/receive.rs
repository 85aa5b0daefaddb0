//! Streams one file into quarantine. It is acknowledged only once it and its event are on the disk.

use std::io;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use outgate_brokers::{Permit, StagedFile, storage_failed};
use outgate_policy::{Reason, Refusal, UPLOAD_NAME, UploadCaps};
use outgate_trace::Entry;
use serde::Serialize;
use tokio::task::block_in_place;

use crate::UploadBroker;
use crate::artifact::{END_EVENT, STORED};
use crate::quota::Reservation;

const MAX_NAME_BYTES: usize = 1024;

/// The same whether or not the bytes were here before.
#[derive(Serialize)]
pub(crate) struct Receipt {
    pub(crate) name: String,
    size: u64,
    sha256: String,
}

impl UploadBroker {
    /// A refusal has been recorded by the time it is returned.
    pub(crate) async fn receive(
        &self,
        name: &str,
        declared: u64,
        caps: UploadCaps,
        chunks: impl Stream<Item = Result<Bytes, Refusal>>,
    ) -> Result<Receipt, Refusal> {
        let reserved = check_name(name).and_then(|()| self.quota.reserve(caps, declared));
        let mut reservation = reserved.map_err(|refusal| self.refuse(name, refusal))?;
        let decision = Entry::new("upload.request", name).rule(self.sandbox.profile.key("upload"));
        let permit = self.sandbox.permit(decision, END_EVENT, None)?.all_or_nothing();

        let (file, size, sha256) =
            self.stage(chunks, &mut reservation, &permit).await.map_err(|refusal| permit.fail(refusal))?;
        // Nothing from here on awaits, so a client that goes can't part a file from its event.
        block_in_place(|| self.commit(file, &sha256, &permit))?;
        reservation.keep();
        block_in_place(|| self.sandbox.flush())?;
        Ok(Receipt { name: name.to_owned(), size, sha256 })
    }

    async fn stage(
        &self,
        chunks: impl Stream<Item = Result<Bytes, Refusal>>,
        reservation: &mut Reservation<'_>,
        permit: &Permit,
    ) -> Result<(StagedFile, u64, String), Refusal> {
        let mut file =
            self.make_folder().and_then(|()| StagedFile::create(&self.folder)).map_err(storage_failed)?;
        let (mut chunks, mut digest, mut size) = (std::pin::pin!(chunks), Context::new(&SHA256), 0);
        while let Some(chunk) = chunks.next().await.transpose()? {
            size += chunk.len() as u64;
            reservation.grow_to(size)?;
            permit.spend(chunk.len() as u64)?;
            digest.update(&chunk);
            file.write(&chunk).map_err(storage_failed)?;
        }
        Ok((file, size, hex::encode(digest.finish())))
    }

    fn make_folder(&self) -> io::Result<()> {
        if self.folder.is_dir() {
            return Ok(());
        }
        std::fs::create_dir_all(&self.folder)?;
        self.folder.ancestors().skip(1).take(2).try_for_each(|parent| std::fs::File::open(parent)?.sync_all())
    }

    fn commit(&self, file: StagedFile, sha256: &str, permit: &Permit) -> Result<(), Refusal> {
        file.sync().map_err(|error| permit.fail(storage_failed(error)))?;
        // One at a time, so that undoing this upload can't remove an equal one that has just been stored.
        let _alone = self.committing.lock();
        let path = self.folder.join(sha256);
        let is_new = !path.exists();
        let stored = file.commit(sha256).and_then(|_| std::fs::File::open(&self.folder)?.sync_all());
        let recorded = stored.map_err(|error| permit.fail(storage_failed(error))).and_then(|()| {
            permit.note("sha256", sha256);
            permit.succeed(STORED);
            permit.finish()
        });
        if recorded.is_err() && is_new {
            // At worst a whole file stays behind, which no event names and no command lists.
            _ = std::fs::remove_file(path);
        }
        recorded
    }
}

fn check_name(name: &str) -> Result<(), Refusal> {
    let fix = format!(
        "put a name of up to {MAX_NAME_BYTES} bytes in the path: curl -T FILE http://{UPLOAD_NAME}/NAME"
    );
    match name.len() {
        0 => Err(Refusal::new(Reason::NameInvalid, "the upload has no name", fix)),
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(Refusal::new(Reason::NameInvalid, "the upload's name is too long", fix)),
    }
}
