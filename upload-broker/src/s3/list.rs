//! Listings of a sandbox's own uploads.

use outgate_policy::Refusal;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::xml::{self, Xml};
use super::{S3Result, bad_argument};
use crate::index::Stored;
use crate::receive::{Label, Sink};
use crate::route::Query;
use crate::unfinished::no_such_upload;

const MAX_ROWS: usize = 1000;
const IN_A_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
/// For what has no time of its own.
const EPOCH: &str = "1970-01-01T00:00:00.000Z";

pub(crate) fn list_buckets(sink: &Sink) -> S3Result {
    sink.record_look(&Label::plain(String::new(), String::new()), "ListBuckets")?;
    let buckets = sink
        .caps
        .kinds
        .iter()
        .map(|kind| Xml::default().text("Name", &kind.name).text("CreationDate", EPOCH));
    Ok(Xml::default()
        .owner("Owner")
        .each("Buckets", [Xml::default().each("Bucket", buckets)])
        .answer("ListAllMyBucketsResult"))
}

/// ListObjects in both versions, and ListObjectVersions. They differ in how the next page is asked for.
pub(super) fn list_objects(sink: &Sink, kind: &str, query: &Query) -> S3Result {
    let prefix = query.get("prefix").unwrap_or_default();
    let delimiter = query.get("delimiter").filter(|text| !text.is_empty());
    let label = Label::plain(kind.to_owned(), prefix.to_owned());
    let refuse = |refusal| sink.refuse(&label, refusal);
    let limit = page_size(query, "max-keys").map_err(refuse)?;
    let token = query.get("continuation-token").filter(|token| !token.is_empty()).map(decode_token);
    let token = token.transpose().map_err(refuse)?;
    let marker = ["start-after", "marker", "key-marker"].into_iter().find_map(|name| query.get(name));
    let after = token.as_deref().or(marker).unwrap_or_default();
    sink.record_look(&label, "ListObjects")?;

    let index = sink.index.lock();
    // A name with no object stands for all that begin with it.
    let mut rows: Vec<(&str, Option<&Stored>)> = Vec::new();
    for stored in index.from(kind, prefix.max(after)) {
        let name = stored.label.name.as_str();
        let Some(rest) = name.strip_prefix(prefix).filter(|_| rows.len() <= limit) else { break };
        let row = match delimiter.and_then(|delimiter| Some(rest.find(delimiter)? + delimiter.len())) {
            Some(end) => (&name[..prefix.len() + end], None),
            None => (name, Some(stored)),
        };
        if name > after && row.0 != after && rows.last().is_none_or(|last| last.0 != row.0) {
            rows.push(row);
        }
    }
    let is_truncated = rows.len() > limit && limit > 0;
    rows.truncate(limit);

    let shown = encoder(query);
    let next = rows.last().map(|row| row.0).filter(|_| is_truncated);
    let head = Xml::default()
        .text("Name", kind)
        .text("Prefix", shown(prefix))
        .optional("Delimiter", delimiter.map(&shown))
        .optional("EncodingType", query.get("encoding-type"))
        .text("MaxKeys", limit)
        .text("IsTruncated", is_truncated);
    let is_second_version = query.get("list-type") == Some("2");
    let lists_versions = query.get("versions").is_some();
    let head = if is_second_version {
        head.text("KeyCount", rows.len())
            .optional("ContinuationToken", query.get("continuation-token"))
            .optional("NextContinuationToken", next.map(hex::encode))
            .optional("StartAfter", query.get("start-after").map(&shown))
    } else if lists_versions {
        head.text("KeyMarker", shown(after))
            .optional("NextKeyMarker", next.map(&shown))
            .optional("NextVersionIdMarker", next.map(|_| "null"))
    } else {
        head.text("Marker", shown(after)).optional("NextMarker", next.map(&shown))
    };
    let shows_owner =
        !is_second_version || query.get("fetch-owner").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
    let objects = rows.iter().filter_map(|row| row.1).map(|stored| {
        let row = Xml::default()
            .text("Key", shown(&stored.label.name))
            .optional("VersionId", lists_versions.then_some("null"))
            .optional("IsLatest", lists_versions.then_some(true))
            .text("LastModified", xml::time(&stored.time))
            .text("ETag", stored.quoted_etag())
            .checksum_choice(stored.checksum.as_ref().map(|checksum| checksum.choice))
            .text("Size", stored.size)
            .text("StorageClass", "STANDARD");
        if shows_owner { row.owner("Owner") } else { row }
    });
    let folders =
        rows.iter().filter(|row| row.1.is_none()).map(|row| Xml::default().text("Prefix", shown(row.0)));
    let (element, root) =
        if lists_versions { ("Version", "ListVersionsResult") } else { ("Contents", "ListBucketResult") };
    Ok(head.each(element, objects).each("CommonPrefixes", folders).answer(root))
}

/// A token is the last name of the page before, in hex.
fn decode_token(token: &str) -> Result<String, Refusal> {
    let name = hex::decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    name.ok_or_else(|| bad_argument("the continuation token is not one that a listing gave"))
}

pub(super) fn list_unfinished(sink: &Sink, kind: &str, query: &Query) -> S3Result {
    let prefix = query.get("prefix").unwrap_or_default();
    let label = Label::plain(kind.to_owned(), prefix.to_owned());
    let limit = page_size(query, "max-uploads").map_err(|refusal| sink.refuse(&label, refusal))?.max(1);
    sink.record_look(&label, "ListMultipartUploads")?;
    // With no ID, every upload of the marked key is passed over.
    let after = (query.get("key-marker").unwrap_or_default(), query.get("upload-id-marker").unwrap_or("~"));
    let mut uploads = sink.unfinished.of_kind(kind);
    uploads
        .retain(|upload| upload.label.name.starts_with(prefix) && (&*upload.label.name, &*upload.id) > after);
    uploads.sort_by(|a, b| (&a.label.name, &a.id).cmp(&(&b.label.name, &b.id)));
    let shown = encoder(query);
    let next = uploads.get(limit - 1).filter(|_| uploads.len() > limit);
    let rows = uploads.iter().take(limit).map(|upload| {
        let row = Xml::default().text("Key", shown(&upload.label.name)).text("UploadId", &upload.id);
        let row = row.owner("Initiator").owner("Owner").text("StorageClass", "STANDARD");
        row.text("Initiated", xml::time(&upload.time)).checksum_choice(upload.label.checksum)
    });
    Ok(Xml::default()
        .text("Bucket", kind)
        .text("Prefix", shown(prefix))
        .text("KeyMarker", shown(after.0))
        .text("UploadIdMarker", query.get("upload-id-marker").unwrap_or_default())
        .text("MaxUploads", limit)
        .optional("EncodingType", query.get("encoding-type"))
        .text("IsTruncated", next.is_some())
        .optional("NextKeyMarker", next.map(|upload| shown(&upload.label.name)))
        .optional("NextUploadIdMarker", next.map(|upload| &upload.id))
        .each("Upload", rows)
        .answer("ListMultipartUploadsResult"))
}

pub(super) async fn list_parts(sink: &Sink, label: &Label, id: &str, query: &Query) -> S3Result {
    let upload = sink.unfinished.find(id, label).map_err(|refusal| sink.refuse(label, refusal))?;
    let contents = upload.contents.lock().await;
    let held = contents.as_ref().ok_or_else(|| sink.refuse(label, no_such_upload()))?;
    sink.record_look(label, "ListParts")?;
    let after = query.get("part-number-marker").and_then(|number| number.parse().ok()).unwrap_or(0u16);
    let limit = page_size(query, "max-parts").map_err(|refusal| sink.refuse(label, refusal))?.max(1);
    let parts: Vec<_> = held.parts.range(after.saturating_add(1)..).take(limit + 1).collect();
    let next = parts.get(limit - 1).filter(|_| parts.len() > limit).map(|(number, _)| number);
    let rows = parts.iter().take(limit).map(|(number, (part, _))| {
        let row = Xml::default().text("PartNumber", number).text("ETag", format!("\"{}\"", part.etag()));
        let row = row.text("Size", part.size).text("LastModified", xml::time(&upload.time));
        match upload.label.checksum {
            Some(choice) => row.optional(&choice.algorithm.element(), part.sums.base64(choice.algorithm)),
            None => row,
        }
    });
    Ok(Xml::default()
        .text("Bucket", &label.kind)
        .text("Key", &label.name)
        .text("UploadId", id)
        .owner("Initiator")
        .owner("Owner")
        .text("StorageClass", "STANDARD")
        .checksum_choice(upload.label.checksum)
        .text("PartNumberMarker", after)
        .text("MaxParts", limit)
        .text("IsTruncated", next.is_some())
        .optional("NextPartNumberMarker", next)
        .each("Part", rows)
        .answer("ListPartsResult"))
}

fn page_size(query: &Query, name: &str) -> Result<usize, Refusal> {
    let asked = query.get(name).map_or(Ok(MAX_ROWS), str::parse);
    asked.map(|count| count.min(MAX_ROWS)).map_err(|_| bad_argument(&format!("{name} is not a whole number")))
}

pub(super) fn encode_key(key: &str) -> String {
    utf8_percent_encode(key, IN_A_KEY).to_string()
}

/// XML can't hold every character that a key can, so clients ask for them encoded.
fn encoder(query: &Query) -> impl Fn(&str) -> String {
    let encodes = query.get("encoding-type").is_some();
    move |text| if encodes { encode_key(text) } else { text.to_owned() }
}
