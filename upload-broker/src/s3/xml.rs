//! The documents that S3 answers with.

use std::fmt::{Display, Write};

use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use outgate_brokers::http::{self, Body};
use outgate_policy::{Reason, Refusal};

use crate::index::Stored;
use crate::payload::{ChecksumChoice, NOT_A_DIGEST, ObjectChecksum};

pub(super) const DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";
/// The messages of refusals that S3 has codes of its own for.
pub(super) const MALFORMED: &str = "the body is not the document that this request takes";
pub(super) const OUT_OF_ORDER: &str = "the parts are not in rising order";
/// Every sandbox is the one owner of its buckets.
const OWNER: &str = "<ID>outgate</ID><DisplayName>outgate</DisplayName>";

/// Elements, one after the other.
#[derive(Default)]
pub(super) struct Xml(String);

impl Xml {
    pub(super) fn text(mut self, tag: &str, value: impl Display) -> Self {
        _ = write!(self.0, "<{tag}>");
        for c in quick_xml::escape::partial_escape(value.to_string()).chars() {
            if c.is_control() { _ = write!(self.0, "&#x{:x};", u32::from(c)) } else { self.0.push(c) }
        }
        _ = write!(self.0, "</{tag}>");
        self
    }

    pub(super) fn optional(self, tag: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |xml, value| xml.text(tag, value))
    }

    pub(super) fn each(mut self, tag: &str, children: impl IntoIterator<Item = Self>) -> Self {
        for child in children {
            _ = write!(self.0, "<{tag}>{}</{tag}>", child.0);
        }
        self
    }

    /// Adds an element that names the owner.
    pub(super) fn owner(self, tag: &str) -> Self {
        self.each(tag, [Self(OWNER.to_owned())])
    }

    /// Adds the owner as the receiver of a grant.
    pub(super) fn grantee(mut self) -> Self {
        let kind = r#"xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser""#;
        _ = write!(self.0, "<Grantee {kind}>{OWNER}</Grantee>");
        self
    }

    /// Adds an upload's checksum and its type, if it has one.
    pub(super) fn checksum(self, stored: &Stored) -> Self {
        let Some(ObjectChecksum { choice, value }) = &stored.checksum else { return self };
        self.text(&choice.algorithm.element(), value).text("ChecksumType", choice.kind())
    }

    /// Adds the algorithm and the type of a checksum.
    pub(super) fn checksum_choice(self, choice: Option<ChecksumChoice>) -> Self {
        self.optional("ChecksumAlgorithm", choice.map(|choice| choice.algorithm.name().to_uppercase()))
            .optional("ChecksumType", choice.map(ChecksumChoice::kind))
    }

    pub(super) fn answer_with_no_namespace(self, root: &str) -> Response<Body> {
        as_xml(Response::new(http::full(format!("{DECLARATION}<{root}>{}</{root}>\n", self.0))))
    }

    /// Without the declaration.
    pub(super) fn inside(self, root: &str) -> String {
        format!("<{root} xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{}</{root}>\n", self.0)
    }

    pub(super) fn answer(self, root: &str) -> Response<Body> {
        as_xml(Response::new(http::full(DECLARATION.to_owned() + &self.inside(root))))
    }
}

pub(super) fn as_xml(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/xml"));
    response
}

/// The usual status and headers, with the document that S3 clients print.
pub(crate) fn refusal(refusal: &Refusal) -> Response<Body> {
    as_xml(http::refusal(refusal).map(|_| http::full(DECLARATION.to_owned() + &error(refusal))))
}

/// S3's error document, for an answer that is no refusal.
pub(super) fn error_answer(code: &str, message: &str) -> Response<Body> {
    Xml::default().text("Code", code).text("Message", message).answer_with_no_namespace("Error")
}

/// Clients decide by the code whether to try again.
pub(super) fn error(refusal: &Refusal) -> String {
    let code = match refusal.reason {
        _ if refusal.message == MALFORMED => "MalformedXML",
        _ if refusal.message == OUT_OF_ORDER => "InvalidPartOrder",
        _ if refusal.message == NOT_A_DIGEST => "InvalidDigest",
        Reason::BadRequest => "InvalidArgument",
        Reason::NameInvalid => "KeyTooLongError",
        Reason::NoSuchKey => "NoSuchKey",
        Reason::FileTooLarge | Reason::TotalTooLarge | Reason::TooManyFiles | Reason::TooManyParts => {
            "EntityTooLarge"
        }
        Reason::NoSuchKind => "NoSuchBucket",
        Reason::NoSuchUpload => "NoSuchUpload",
        Reason::PartInvalid => "InvalidPart",
        Reason::ChecksumMismatch => "BadDigest",
        Reason::MetadataTooLarge => "MetadataTooLarge",
        Reason::NameTaken | Reason::EtagChanged => "PreconditionFailed",
        Reason::WriteOnly => "MethodNotAllowed",
        Reason::NotSupported => "NotImplemented",
        Reason::TooSlow => "RequestTimeout",
        Reason::QuarantineFull => "InsufficientStorage",
        other if other.status() == 403 => "AccessDenied",
        other if other.status() >= 500 => "ServiceUnavailable",
        _ => "InvalidRequest",
    };
    format!(
        "<Error>{}</Error>\n",
        Xml::default().text("Code", code).text("Message", http::one_line(refusal)).0
    )
}

/// S3's times have milliseconds, and some clients read no more.
pub(super) fn time(timestamp: &str) -> String {
    format!("{}Z", timestamp.get(.."2000-01-01T00:00:00.000".len()).unwrap_or_default())
}
