//! Answers a client's questions about a bucket's or an object's settings, as S3 does where none is set.

use hyper::StatusCode;

use super::xml::{self, Xml};
use super::{S3Result, not_served, with_status};
use crate::condition::no_such_key;
use crate::receive::{Label, Sink};

/// The settings whose absence is an empty document, with its root.
const EMPTY: [(&str, &str); 4] = [
    ("accelerate", "AccelerateConfiguration"),
    ("logging", "BucketLoggingStatus"),
    ("notification", "NotificationConfiguration"),
    ("versioning", "VersioningConfiguration"),
];
/// The settings whose absence is a 404, with its code.
const MISSING: [(&str, &str); 12] = [
    ("cors", "NoSuchCORSConfiguration"),
    ("encryption", "ServerSideEncryptionConfigurationNotFoundError"),
    ("legal-hold", "NoSuchObjectLockConfiguration"),
    ("lifecycle", "NoSuchLifecycleConfiguration"),
    ("object-lock", "ObjectLockConfigurationNotFoundError"),
    ("ownershipControls", "OwnershipControlsNotFoundError"),
    ("policy", "NoSuchBucketPolicy"),
    ("publicAccessBlock", "NoSuchPublicAccessBlockConfiguration"),
    ("replication", "ReplicationConfigurationNotFoundError"),
    ("retention", "NoSuchObjectLockConfiguration"),
    ("tagging", "NoSuchTagSet"),
    ("website", "NoSuchWebsiteConfiguration"),
];

/// `setting` is the query's parameter. Asking changes nothing, so no answer is a refusal.
pub(super) fn get(sink: &Sink, label: &Label, setting: &str) -> S3Result {
    sink.record_look(label, "GetSetting")?;
    let stored = sink.index.lock().find(&label.kind, &label.name);
    if stored.is_none() && !label.name.is_empty() {
        return Ok(xml::refusal(&no_such_key()));
    }
    let find =
        |table: &[(&str, &'static str)]| table.iter().find(|(name, _)| *name == setting).map(|row| row.1);
    if let Some(root) = find(&EMPTY) {
        return Ok(Xml::default().answer(root));
    }
    Ok(match (setting, stored, find(&MISSING)) {
        ("acl", ..) => {
            let grant = Xml::default().grantee().text("Permission", "FULL_CONTROL");
            let grants = Xml::default().each("Grant", [grant]);
            Xml::default().owner("Owner").each("AccessControlList", [grants]).answer("AccessControlPolicy")
        }
        ("requestPayment", ..) => {
            Xml::default().text("Payer", "BucketOwner").answer("RequestPaymentConfiguration")
        }
        ("tagging", Some(_), _) => Xml::default().each("TagSet", [Xml::default()]).answer("Tagging"),
        ("attributes", Some(stored), _) => {
            let mut response = Xml::default()
                .text("ETag", &stored.etag)
                .each("Checksum", stored.checksum.is_some().then(|| Xml::default().checksum(&stored)))
                .text("StorageClass", "STANDARD")
                .text("ObjectSize", stored.size)
                .answer("GetObjectAttributesResponse");
            super::object::set_last_modified(&mut response, &stored);
            response
        }
        (_, _, Some(code)) => with_status(StatusCode::NOT_FOUND, xml::error_answer(code, "this is not set")),
        _ => with_status(
            StatusCode::NOT_IMPLEMENTED,
            xml::error_answer("NotImplemented", &not_served().message),
        ),
    })
}
