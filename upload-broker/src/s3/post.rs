//! PostObject: the fields of a form that is sent to a bucket, and the answer that they ask for.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use outgate_brokers::http::Body;
use outgate_policy::Refusal;
use url::Url;

use super::xml::Xml;
use super::{bad_argument, empty, set_checksum, set_header, with_status};
use crate::index::Stored;
use crate::metadata::Metadata;
use crate::payload::{self, Algorithm, ChecksumChoice};
use crate::receive::Label;

const FIELDS: [&str; 9] = [
    "key",
    "acl",
    "policy",
    "signature",
    "awsaccesskeyid",
    "redirect",
    "tagging",
    "expires",
    "cache-control",
];
const FIELD_PREFIXES: [&str; 4] = ["x-amz-", "x-ignore-", "content-", "success_action_"];
const MAX_FIELDS: usize = 256;

/// The fields that have come before a file. Most stand for headers, and all are named without regard to case.
#[derive(Default)]
pub(crate) struct PostFields {
    key: Option<String>,
    others: HeaderMap,
}

impl PostFields {
    /// Whether S3 gives a field of this name a meaning.
    pub(crate) fn knows(name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        FIELDS.contains(&name.as_str()) || FIELD_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// A field that can't be a header is none that S3 knows, and is passed over.
    pub(crate) fn add(&mut self, name: &str, value: &[u8]) -> Result<(), Refusal> {
        if self.others.len() == MAX_FIELDS {
            return Err(bad_argument(&format!("the form has over {MAX_FIELDS} fields")));
        }
        if name.eq_ignore_ascii_case("key") {
            self.key = Some(String::from_utf8_lossy(value).into_owned());
        } else if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), HeaderValue::from_bytes(value)) {
            self.others.append(name, value);
        }
        Ok(())
    }

    /// Whether the client expects S3's answers. A form with only files gets those of a plain upload.
    pub(crate) fn is_for_s3(&self) -> bool {
        self.key.is_some() || self.others.contains_key("policy")
    }

    /// The label of the next file, and the checksums that it must have.
    pub(crate) fn describe(
        &self,
        kind: &str,
        file_name: &str,
    ) -> Result<(Label, Vec<(Algorithm, String)>), Refusal> {
        let key =
            self.key.as_ref().ok_or_else(|| bad_argument("the form has no field `key` before its file"))?;
        let mut checksums = payload::checksums_in(&self.others)?;
        let label = Label {
            metadata: Metadata::from_headers(&self.others)?,
            checksum: checksums.first().map(|(algorithm, _)| ChecksumChoice::of_contents(*algorithm)),
            ..Label::plain(kind.to_owned(), key.replace("${filename}", file_name))
        };
        checksums.extend(self.text("content-md5").map(|sum| (Algorithm::Md5, sum.to_owned())));
        Ok((label, checksums))
    }

    /// `bucket_url` is where the form was sent.
    pub(crate) fn answer(&self, stored: &Stored, bucket_url: &str) -> Response<Body> {
        let Label { kind, name, .. } = &stored.label;
        let etag = stored.quoted_etag();
        let mut location = format!("{}/{}", bucket_url.trim_end_matches('/'), super::list::encode_key(name));
        let redirect = self.text("success_action_redirect").or(self.text("redirect"));
        let mut response =
            match (redirect.and_then(|url| Url::parse(url).ok()), self.text("success_action_status")) {
                (Some(mut url), _) => {
                    url.query_pairs_mut().extend_pairs([("bucket", kind), ("key", name), ("etag", &etag)]);
                    location = url.into();
                    with_status(StatusCode::SEE_OTHER, empty())
                }
                (None, Some("200")) => empty(),
                (None, Some("201")) => {
                    let fields =
                        Xml::default().text("Location", &location).text("Bucket", kind).text("Key", name);
                    with_status(
                        StatusCode::CREATED,
                        fields.text("ETag", &etag).answer_with_no_namespace("PostResponse"),
                    )
                }
                (None, _) => with_status(StatusCode::NO_CONTENT, empty()),
            };
        set_header(&mut response, "etag", &etag);
        set_header(&mut response, "location", &location);
        set_checksum(&mut response, stored);
        response
    }

    fn text(&self, name: &str) -> Option<&str> {
        payload::text(&self.others, name)
    }
}
