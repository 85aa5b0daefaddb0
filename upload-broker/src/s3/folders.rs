//! The empty objects with which S3 clients stand in for folders, and the deletes that clear them away.
//!
//! A marker is listed like an upload, and its name is charged, but it has no file and nobody reviews it.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::Stream;
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use outgate_policy::{Reason, Refusal};
use outgate_trace::{EventKind, field, reason, timestamp};
use serde::Deserialize;

use super::xml::{MALFORMED, Xml};
use super::{S3Result, bad_argument, empty, read_document, with_status};
use crate::index::Stored;
use crate::payload::{Payload, Sums};
use crate::quota::Usage;
use crate::receive::{Label, Sink};

/// How many markers a sandbox may have at once.
const MAX_MARKERS: usize = 100_000;
/// S3's own limit for one DeleteObjects.
const MAX_DELETED: usize = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeleteRequest {
    #[serde(default)]
    quiet: bool,
    object: Vec<NamedObject>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NamedObject {
    key: String,
}

/// The second form is Hadoop's.
pub(super) fn is_marker(label: &Label, size: Option<u64>) -> bool {
    size == Some(0) && (label.name.ends_with('/') || label.name.ends_with("_$folder$"))
}

pub(super) async fn put(
    sink: &Sink,
    label: Label,
    mut payload: Payload<impl Stream<Item = Result<Bytes, Refusal>>>,
) -> Result<(Arc<Stored>, Sums), Refusal> {
    let refuse = |refusal| sink.refuse(&label, refusal);
    // Any contents at all make the check of its size fail.
    payload.next().await.map_err(refuse)?;
    let sums = label.check().and_then(|()| payload.verify()).map_err(refuse)?;
    let mut index = sink.index.lock();
    label.condition.check(index.find(&label.kind, &label.name).as_deref()).map_err(refuse)?;
    if index.folder_markers >= MAX_MARKERS {
        let message = format!("the sandbox has {MAX_MARKERS} folder markers");
        return Err(refuse(Refusal::new(Reason::TooManyFiles, message, "upload the tree as an archive")));
    }
    let share = sink.quota.reserve(Usage::bytes(label.bytes())).map_err(refuse)?;
    sink.record(label.entry(EventKind::UploadFolder).with(field::METADATA, label.metadata.to_detail()))?;
    share.keep();
    let marker = Arc::new(Stored::folder_marker(label, timestamp(SystemTime::now())));
    index.insert(marker.clone(), None);
    Ok((marker, sums))
}

/// DeleteObject.
pub(super) fn delete(sink: &Sink, label: &Label) -> S3Result {
    if !remove(sink, label)? {
        sink.record_look(label, "DeleteObject")?;
    }
    Ok(with_status(StatusCode::NO_CONTENT, empty()))
}

/// DeleteObjects, which answers for each name by itself.
pub(super) async fn delete_many(sink: &Sink, bucket: Label, request: Request<Incoming>) -> S3Result {
    let refuse = |refusal| sink.refuse(&bucket, refusal);
    let document = read_document(sink, request.into_body()).await.map_err(refuse)?.unwrap_or_default();
    let asked = quick_xml::de::from_reader::<_, DeleteRequest>(&document[..]).ok();
    let asked = asked.filter(|asked| asked.object.len() <= MAX_DELETED);
    let asked = asked.ok_or_else(|| refuse(bad_argument(MALFORMED)))?;
    sink.record_look(&bucket, "DeleteObjects")?;

    let mut answer = Xml::default();
    for NamedObject { key } in asked.object {
        let row = Xml::default().text("Key", &key);
        answer = match remove(sink, &Label::plain(bucket.kind.clone(), key)) {
            Ok(_) if asked.quiet => answer,
            Ok(_) => answer.each("Deleted", [row]),
            Err(refusal) => answer.each("Error", [row.text("Code", "AccessDenied").text("Message", refusal)]),
        };
    }
    Ok(answer.answer("DeleteResult"))
}

/// Removes a marker, and returns whether there was one. An upload is never removed.
fn remove(sink: &Sink, label: &Label) -> Result<bool, Refusal> {
    let mut index = sink.index.lock();
    match index.find(&label.kind, &label.name) {
        None => Ok(false),
        Some(stored) if stored.is_folder_marker => {
            sink.record(label.entry(EventKind::UploadFolder).reason(reason::REMOVED))?;
            index.remove_folder_marker(label);
            Ok(true)
        }
        Some(_) => Err(sink.refuse(label, crate::write_only())),
    }
}
