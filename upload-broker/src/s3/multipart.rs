//! Beginning a multipart upload, taking its parts, and giving it up.

use std::time::Instant;

use hyper::body::Incoming;
use hyper::header::HeaderMap;
use hyper::{Request, StatusCode};
use outgate_brokers::storage_failed;
use outgate_policy::{Reason, Refusal};
use outgate_trace::{EventKind, create_folder_durably, field, reason};
use tokio::task::block_in_place;

use super::xml::Xml;
use super::{S3Result, checksums_asked, echo_checksums, empty, object, set_header, with_status};
use crate::payload::{self, Algorithm, ChecksumChoice, Payload};
use crate::quota::Usage;
use crate::random_name;
use crate::receive::{Label, Sink, Whole, name_and_record, stage};
use crate::route::Query;
use crate::unfinished::{Part, Upload, no_such_upload};

const MAX_PART_NUMBER: u16 = 10_000;

pub(super) fn begin(sink: &Sink, label: Label, headers: &HeaderMap) -> S3Result {
    let label =
        Label { checksum: ChecksumChoice::from_headers(headers), ..object::described(sink, label, headers)? };
    let admit = || {
        label.check()?;
        create_folder_durably(&sink.unfinished.folder).map_err(storage_failed)?;
        Ok((sink.quota.reserve(Usage::file(label.bytes()))?, random_name().map_err(storage_failed)?))
    };
    let (share, id) = admit().map_err(|refusal| sink.refuse(&label, refusal))?;
    let entry = label
        .entry(EventKind::UploadBegin)
        .with(field::UPLOAD, id.as_str())
        .with(field::METADATA, label.metadata.to_detail());
    let entry = label
        .checksum
        .into_iter()
        .fold(entry, |entry, choice| entry.with(field::CHECKSUM, choice.to_detail()));
    sink.record(entry.rule(sink.sandbox.profile.key("upload")))?;
    let answer = Xml::default().text("Bucket", &label.kind).text("Key", &label.name).text("UploadId", &id);
    let mut response = answer.answer("InitiateMultipartUploadResult");
    if let Some(choice) = label.checksum {
        set_header(&mut response, "x-amz-checksum-algorithm", &choice.algorithm.name().to_uppercase());
        set_header(&mut response, "x-amz-checksum-type", choice.kind());
    }
    sink.unfinished.begin(id, label, share);
    Ok(response)
}

/// A part's bytes within its upload's size. Dropping it takes them out again.
struct Counted<'a> {
    upload: &'a Upload,
    bytes: u64,
    /// Of the part that this one is to replace, so that sending one again doesn't break the cap.
    replaced: u64,
}

impl Counted<'_> {
    fn grow_to(&mut self, size: u64, sink: &Sink) -> Result<(), Refusal> {
        let mut total = self.upload.size.lock();
        let grown = total.saturating_add(size - self.bytes);
        sink.quota.check_file_size(grown.saturating_sub(self.replaced))?;
        (*total, self.bytes) = (grown, size);
        Ok(())
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        *self.upload.size.lock() -= self.bytes;
    }
}

pub(super) async fn put_part(
    sink: &Sink,
    label: &Label,
    id: &str,
    query: &Query,
    request: Request<Incoming>,
) -> S3Result {
    let refuse = |refusal| sink.refuse(label, refusal);
    let upload = sink.unfinished.find(id, label).map_err(refuse)?;
    let number = part_number(query).map_err(refuse)?;
    let mut asked = checksums_asked(request.headers());
    asked.extend(upload.label.checksum.map(|choice| choice.algorithm));
    asked.dedup();
    let payload = payload::of_request(request, sink.sandbox.limits().body_timeout).map_err(refuse)?;
    let payload = asked.iter().copied().fold(payload, Payload::also);
    let earlier =
        upload.contents.lock().await.as_ref().and_then(|held| Some(held.parts.get(&number)?.0.size));
    let mut counted = Counted { upload: &upload, bytes: 0, replaced: earlier.unwrap_or(0) };
    let mut room = sink.room(Usage::part(0)).map_err(refuse)?;
    let mut grow = |size| room.grow_to(size, |size| counted.grow_to(size, sink));
    grow(payload.declared_size().unwrap_or(0)).map_err(refuse)?;
    let permit =
        sink.permit(label.entry(EventKind::UploadRequest).with(field::UPLOAD, id).with(field::PART, number))?;

    let folder = &sink.unfinished.folder;
    let fail = |refusal| permit.fail(refusal);
    let Whole { file, size, sums } =
        stage(folder, payload.also(Algorithm::Md5), &permit, grow).await.map_err(fail)?;
    let name =
        block_in_place(|| file.sync().and_then(|()| random_name())).map_err(storage_failed).map_err(fail)?;
    let part = Part { file: name, size, sums };
    let mut response = empty();
    set_header(&mut response, "etag", &format!("\"{}\"", part.etag()));
    echo_checksums(&mut response, &asked, &part.sums);

    let mut contents = upload.contents.lock().await;
    let held = contents.as_mut().ok_or_else(no_such_upload).map_err(fail)?;
    permit.note(field::UPLOAD, id);
    permit.note(field::PART, number);
    permit.note(field::FILE, part.file.as_str());
    permit.note(field::CHECKSUMS, part.sums.to_detail());
    block_in_place(|| {
        name_and_record(file, folder, &part.file, &permit, reason::PART_STORED)?;
        room.claim.settle();
        held.last_part = Instant::now();
        let replaced = held.parts.insert(number, (part, room.share)).map(|(part, _)| part);
        // The new part stays counted, and the one that it replaces goes.
        counted.bytes = replaced.as_ref().map_or(0, |part| part.size);
        let flushed = sink.sandbox.flush();
        for part in replaced.iter() {
            sink.unfinished.remove_part(part);
        }
        flushed.map(|_| response)
    })
}

fn part_number(query: &Query) -> Result<u16, Refusal> {
    let number = query.get("partNumber").and_then(|number| number.parse().ok());
    number.filter(|number| (1..=MAX_PART_NUMBER).contains(number)).ok_or_else(|| {
        let message = format!("a part needs a partNumber from 1 to {MAX_PART_NUMBER}");
        Refusal::new(Reason::PartInvalid, message, "number it so, or send larger parts")
    })
}

pub(super) async fn abort(sink: &Sink, label: &Label, id: &str) -> S3Result {
    let upload = sink.unfinished.find(id, label).map_err(|refusal| sink.refuse(label, refusal))?;
    let mut contents = upload.contents.lock().await;
    if contents.is_none() {
        return Err(sink.refuse(label, no_such_upload()));
    }
    sink.record(label.entry(EventKind::UploadDrop).reason("aborted").with(field::UPLOAD, id))?;
    block_in_place(|| sink.unfinished.end(id, &mut contents, |_| false));
    Ok(with_status(StatusCode::NO_CONTENT, empty()))
}
