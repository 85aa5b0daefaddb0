//! CompleteMultipartUpload: joins the parts into one artifact.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use outgate_brokers::http::Body;
use outgate_brokers::{Permit, storage_failed};
use outgate_policy::{Reason, Refusal, UPLOAD_NAME};
use outgate_trace::{EventKind, field, timestamp};
use quick_xml::Reader;
use quick_xml::events::Event;
use tokio::time::timeout;

use super::xml::{self, MALFORMED, OUT_OF_ORDER, Xml};
use super::{S3Result, read_document};
use crate::condition::Condition;
use crate::index::Stored;
use crate::payload::{self, Algorithm, ChecksumChoice, Summing, Sums};
use crate::receive::{Label, Sink, Whole, create_in};
use crate::unfinished::{Contents, Part, Upload, no_such_upload};

const MAX_LISTED_PART_BYTES: usize = 4096;
/// Clients give up on a silent server after a minute, and joining a large file can take longer.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const ROOT: &str = "CompleteMultipartUploadResult";

/// What the client says of the whole.
struct CompleteRequest {
    list: Vec<u8>,
    checksums: Vec<(Algorithm, String)>,
    size: Option<String>,
    condition: Condition,
}

type Joining = BoxFuture<'static, Result<Arc<Stored>, Refusal>>;

pub(super) async fn complete(sink: &Sink, label: Label, id: &str, request: Request<Incoming>) -> S3Result {
    let mut joining: Joining = Box::pin(read_and_finish(sink.clone(), label, id.to_owned(), request));
    match timeout(LONGEST_SILENCE, &mut joining).await {
        Ok(stored) => Ok(result(&*stored?).answer(ROOT)),
        Err(_) => Ok(answer_slowly(joining)),
    }
}

async fn read_and_finish(
    sink: Sink,
    label: Label,
    id: String,
    request: Request<Incoming>,
) -> Result<Arc<Stored>, Refusal> {
    let Ok(upload) = sink.unfinished.find(&id, &label) else { return repeat(&sink, &label, &id) };
    let turn = sink.completing.clone().acquire_owned().await;
    let order = read_order(&sink, request).await.map_err(|refusal| sink.refuse(&label, refusal))?;
    let mut contents = upload.contents.clone().lock_owned().await;
    if contents.is_none() {
        return repeat(&sink, &label, &id);
    }
    // On a thread of its own, so that the work is not lost with a client that goes and asks again.
    let joined = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        finish(&sink, &upload, &mut contents, &order)
    });
    joined.await.unwrap_or_else(|error| Err(storage_failed(io::Error::other(error))))
}

/// As S3 does: a 200 now, spaces while the work goes on, and then the result or an error.
fn answer_slowly(joining: Joining) -> Response<Body> {
    let rest = stream::unfold(Some(joining), async |joining| {
        let mut joining = joining?;
        Some(match timeout(LONGEST_SILENCE, &mut joining).await {
            Ok(Ok(stored)) => (result(&stored).inside(ROOT), None),
            Ok(Err(refusal)) => (xml::error(&refusal), None),
            Err(_) => (" ".to_owned(), Some(joining)),
        })
    });
    let frames = stream::iter([xml::DECLARATION.to_owned()])
        .chain(rest)
        .map(|text| Ok(Frame::data(Bytes::from(text))));
    xml::as_xml(Response::new(BodyExt::boxed_unsync(StreamBody::new(frames))))
}

fn result(stored: &Stored) -> Xml {
    let Label { kind, name, .. } = &stored.label;
    Xml::default()
        .text("Location", format!("http://{UPLOAD_NAME}/{kind}/{}", super::list::encode_key(name)))
        .text("Bucket", kind)
        .text("Key", name)
        .text("ETag", stored.quoted_etag())
        .checksum(stored)
}

/// The same answer again, for an upload that is complete already.
fn repeat(sink: &Sink, label: &Label, id: &str) -> Result<Arc<Stored>, Refusal> {
    let known = sink.index.lock().completed(id);
    match known.filter(|stored| stored.label.kind == label.kind && stored.label.name == label.name) {
        Some(stored) => sink.record_look(label, "CompleteMultipartUpload").map(|()| stored),
        None => Err(sink.refuse(label, no_such_upload())),
    }
}

async fn read_order(sink: &Sink, request: Request<Incoming>) -> Result<CompleteRequest, Refusal> {
    let (head, body) = request.into_parts();
    let list = read_document(sink, body).await?;
    let list = list.ok_or_else(|| invalid("the list of parts is over 3 MiB".to_owned()))?;
    let size = payload::text(&head.headers, "x-amz-mp-object-size").map(str::to_owned);
    Ok(CompleteRequest {
        list,
        checksums: payload::checksums_in(&head.headers)?,
        size,
        condition: Condition::from_headers(&head.headers),
    })
}

/// If this fails, the parts stay.
fn finish(
    sink: &Sink,
    upload: &Upload,
    contents: &mut Option<Contents>,
    order: &CompleteRequest,
) -> Result<Arc<Stored>, Refusal> {
    let Upload { id, label, .. } = upload;
    let admit = || {
        let chosen = choose(contents.as_ref().ok_or_else(no_such_upload)?, &order.list)?;
        let size: u64 = chosen.values().map(|part| part.size).sum();
        if order.size.as_ref().is_some_and(|stated| *stated != size.to_string()) {
            return Err(invalid(format!("the parts have {size} bytes, which is not x-amz-mp-object-size")));
        }
        sink.quota.check_file_size(size)?;
        Ok((chosen, sink.disk.claim(size)?))
    };
    let (chosen, claim) = admit().map_err(|refusal| sink.refuse(label, refusal))?;
    let permit = sink.permit(label.entry(EventKind::UploadRequest).with(field::UPLOAD, id.as_str()))?;
    permit.note(field::UPLOAD, id.as_str());
    permit.note(field::PARTS, chosen.len());

    let part_sums: Vec<_> = chosen.values().map(|part| &part.sums).collect();
    let choice = label.checksum.or_else(|| implied_checksum(order, &part_sums));
    let Whole { file, size, sums } =
        join(sink, &chosen, order, choice, &permit).map_err(|refusal| permit.fail(refusal))?;
    let of_parts =
        Sums::composite(Algorithm::Md5, chosen.values().map(|part| &part.sums)).unwrap_or_default();
    let stored = Stored {
        label: Label { condition: order.condition.clone(), ..label.clone() },
        size,
        sha256: sums.hex(Algorithm::Sha256).unwrap_or_default(),
        etag: format!("{}-{}", of_parts.hex(Algorithm::Md5).unwrap_or_default(), chosen.len()),
        time: timestamp(SystemTime::now()),
        checksum: choice.and_then(|choice| choice.compute(&sums, &part_sums)),
        is_folder_marker: false,
    };
    let stored = sink.commit(file, stored, Some(id), &permit)?;
    claim.settle();
    let flushed = sink.sandbox.flush();
    sink.unfinished.end(id, contents, |number| chosen.contains_key(&number));
    flushed.map(|_| stored)
}

/// The checksum of an upload that named none at its beginning: the one that is claimed for the whole, or
/// else the one that its parts came with.
fn implied_checksum(order: &CompleteRequest, parts: &[&Sums]) -> Option<ChecksumChoice> {
    if let Some((algorithm, claimed)) = order.checksums.first() {
        return Some(ChecksumChoice { algorithm: *algorithm, is_composite: claimed.contains('-') });
    }
    // Every part has an MD5, and a signature's SHA-256 is not one that the client chose.
    let mut sent = parts.first()?.algorithms();
    sent.find(|algorithm| ![Algorithm::Md5, Algorithm::Sha256].contains(algorithm))
        .map(ChecksumChoice::usual_for_parts)
}

fn choose(held: &Contents, list: &[u8]) -> Result<BTreeMap<u16, Part>, Refusal> {
    let mut reader = Reader::from_reader(list);
    let mut chosen = BTreeMap::new();
    while let Some(fields) = next_part(&mut reader, list)? {
        let number = fields.get("PartNumber").and_then(|number| number.parse::<u16>().ok()).unwrap_or(0);
        if chosen.last_key_value().is_some_and(|(last, _)| *last >= number) {
            return Err(invalid(OUT_OF_ORDER.to_owned()));
        }
        let agrees = |part: &&Part| {
            let mut checksums =
                fields.iter().filter_map(|(name, sum)| Some((name.strip_prefix("Checksum")?, sum)));
            fields.get("ETag").is_some_and(|etag| etag.trim_matches('"') == part.etag())
                && checksums.all(|(name, sum)| {
                    Algorithm::named(name).is_some_and(|known| part.sums.matches(known, sum))
                })
        };
        let part = held.parts.get(&number).map(|(part, _)| part).filter(agrees);
        let missing = || invalid(format!("no part {number} with that ETag and checksum has been uploaded"));
        chosen.insert(number, part.ok_or_else(missing)?.clone());
    }
    if chosen.is_empty() { Err(not_a_list()) } else { Ok(chosen) }
}

/// One at a time, since a whole list takes far more memory than its text.
fn next_part(reader: &mut Reader<&[u8]>, list: &[u8]) -> Result<Option<BTreeMap<String, String>>, Refusal> {
    let mut start = reader.buffer_position() as usize;
    let mut depth = usize::from(reader.buffer_position() > 0);
    loop {
        let event = reader.read_event().map_err(|_| not_a_list())?;
        let end = reader.buffer_position() as usize;
        match (event, depth) {
            _ if end - start > MAX_LISTED_PART_BYTES => return Err(not_a_list()),
            (Event::Eof, _) => return Err(not_a_list()),
            (Event::Start(tag), 1) if tag.local_name().as_ref() != b"Part" => return Err(not_a_list()),
            (Event::Start(_), _) => depth += 1,
            (Event::End(_), 0 | 1) => return Ok(None),
            (Event::End(_), 2) => {
                return quick_xml::de::from_reader(&list[start..end]).map(Some).map_err(|_| not_a_list());
            }
            (Event::End(_), _) => depth -= 1,
            _ => {}
        }
        if depth < 2 {
            start = end;
        }
    }
}

fn not_a_list() -> Refusal {
    invalid(MALFORMED.to_owned())
}

fn join(
    sink: &Sink,
    parts: &BTreeMap<u16, Part>,
    order: &CompleteRequest,
    choice: Option<ChecksumChoice>,
    permit: &Permit,
) -> Result<Whole, Refusal> {
    let mut file = create_in(&sink.quarantine.files(&sink.sandbox.id))?;
    let mut summing = Summing::default();
    summing.add(Algorithm::Sha256);
    for (algorithm, _) in order.checksums.iter() {
        summing.add(*algorithm);
    }
    if let Some(choice) = choice.filter(|choice| !choice.is_composite) {
        summing.add(choice.algorithm);
    }
    let mut block = vec![0; 256 << 10];
    let mut size = 0;
    for part in parts.values() {
        let mut source = File::open(sink.unfinished.folder.join(&part.file)).map_err(storage_failed)?;
        let end = size + part.size;
        while size < end {
            permit.check_upheld()?;
            let piece = block.get_mut(..(end - size).min(256 << 10) as usize).unwrap_or_default();
            source.read_exact(piece).and_then(|()| file.write(piece)).map_err(storage_failed)?;
            summing.update(piece);
            size += piece.len() as u64;
        }
    }
    let sums = summing.finish();
    for (algorithm, claimed) in &order.checksums {
        // It is of the whole file, or of the parts' checksums with their count after a hyphen.
        let composite =
            Sums::composite(*algorithm, parts.values().map(|part| &part.sums)).unwrap_or_default();
        let bare = claimed.strip_suffix(&format!("-{}", parts.len())).unwrap_or(claimed);
        if !sums.matches(*algorithm, claimed) && !composite.matches(*algorithm, bare) {
            return Err(algorithm.mismatch());
        }
    }
    Ok(Whole { file, size, sums })
}

fn invalid(message: String) -> Refusal {
    Refusal::new(Reason::PartInvalid, message, "list each part as its upload was answered, in order")
}
