//! `[upload]`, `[scan]` and `[artifacts]` as they are written.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use regex::bytes::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Clamd, FileType};
use crate::file::{Amount, Spanned, Text, Timeout, is_word, openable, value};
use crate::{Destination, Size, Target, parse_age};

/// Without this table, uploads are refused.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UploadTable {
    /// Default: 100 MiB.
    pub(super) max_file: Option<Spanned<Amount<Size>>>,
    /// Contents, unfinished parts, names and metadata together. Default: 1 GiB.
    pub(super) max_total: Option<Amount<Size>>,
    /// Default: 1000.
    pub(super) max_files: Option<u64>,
    /// The kinds of artifact, each an S3 bucket. Default: artifacts, diffs and downloads.
    pub(super) kinds: Option<Spanned<Vec<Text<BucketName>>>>,
    /// A file of another type, by its content, is a finding. Default: every type.
    pub(super) types: Option<Spanned<Vec<Text<FileType>>>>,
    /// Other types for some kinds, such as { diffs = ["text"] }.
    #[serde(default)]
    pub(super) types_by_kind: BTreeMap<Spanned<String>, Vec<Text<FileType>>>,
    /// The destination of a kind's clean artifacts, which then need no review.
    #[serde(default)]
    pub(super) auto_release: BTreeMap<Spanned<String>, Spanned<String>>,
    /// Those kinds of `auto_release` whose release waits for a person.
    #[serde(default)]
    pub(super) approval: Vec<Spanned<String>>,
    /// An unfinished multipart upload is dropped after this long with no new part. Default: 1 h.
    pub(super) part_timeout: Option<Amount<Timeout>>,
    /// Whether `run` and `env` point the AWS clients at the upload broker. Default: true.
    pub(super) aws_variables: Option<bool>,
}

/// What counts as a secret in requests and uploads, and how uploads are scanned. It holds in every profile.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ScanTable {
    /// Regular expressions for secrets of your own, under any names.
    pub(super) patterns: BTreeMap<Spanned<String>, Text<Pattern>>,
    /// gitleaks configurations, whose rules are used beside the built-in ones.
    pub(crate) gitleaks: Vec<Spanned<PathBuf>>,
    /// clamd's socket, or its "host:port".
    pub(super) clamd: Option<Text<Clamd>>,
    /// How much may be decompressed from one upload. Default: ten times its size, and at least 1 GiB.
    pub(super) max_expanded: Option<Amount<Size>>,
    /// How many archives and compressions may lie inside each other. Default: 12.
    pub(super) max_depth: Option<u8>,
    /// For one upload. Default: 10 min.
    pub(super) timeout: Option<Amount<Timeout>>,
}

/// The quarantine, and where its artifacts may go.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ArtifactsTable {
    /// For every sandbox of the state folder together. Default: two fifths of its volume, up to 50 GiB.
    pub(super) max_disk: Option<Amount<Size>>,
    /// How long after its upload an artifact is purged. Default: never.
    pub(super) retention: Option<Text<Age>>,
    /// Folders and S3 buckets to release to, under any names.
    pub(super) destinations: BTreeMap<Spanned<String>, DestinationTable>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DestinationTable {
    pub(super) folder: Option<PathBuf>,
    /// The S3 server, such as "https://s3.test".
    pub(super) endpoint: Option<Text<Endpoint>>,
    pub(super) bucket: Option<Text<BucketName>>,
    /// What every key starts with. Default: nothing.
    pub(super) prefix: Option<Text<Prefix>>,
    /// Default: us-east-1.
    pub(super) region: Option<Text<Region>>,
    /// The credential that holds the access key's ID.
    pub(super) access_key: Option<Spanned<String>>,
    /// The credential that holds the secret key.
    pub(super) secret_key: Option<Spanned<String>>,
    /// The credential that holds a session token, if the key needs one.
    pub(super) session_token: Option<Spanned<String>>,
    /// In place of keys: the credential whose file holds an OpenID token, such as a pod's service account token.
    pub(super) web_identity_token: Option<Spanned<String>>,
    /// The role that the token is exchanged for.
    pub(super) role_arn: Option<String>,
    /// Where it is exchanged. Default: for AWS, STS in the bucket's region, and otherwise the endpoint.
    pub(super) sts_endpoint: Option<Text<Endpoint>>,
}

value!(Age(Duration), |text| parse_age(text));
value!(BucketName(String), |text| {
    let is_valid = (3..=63).contains(&text.len())
        && text.split('.').all(|label| is_word(label, "-") && !label.ends_with('-'))
        && text == text.to_ascii_lowercase();
    let advice = "use 3 to 63 lower-case letters, digits, `-` and `.`, with a letter or digit at each end";
    is_valid.then(|| text.to_owned()).ok_or(format!("{text:?} can't be a bucket's name\n{advice}"))
});
value!(Prefix(String), |text| {
    let segments: Vec<_> = text.split('/').filter(|segment| !segment.is_empty()).collect();
    let advice = "use letters, digits and `._-=` between slashes, such as \"agents/results\"";
    let is_valid = segments.iter().all(|segment| is_word(segment, "._-="));
    let prefix = is_valid.then(|| segments.iter().map(|segment| format!("{segment}/")).collect());
    prefix.ok_or(format!("{text:?} can't be a prefix\n{advice}"))
});
value!(Region(String), |text| {
    let region = is_word(text, "-_").then(|| text.to_owned());
    region.ok_or(format!("{text:?} is not a region\nwrite one such as \"eu-west-1\""))
});
value!(Endpoint(Target), |text| {
    let is_bare = text.contains("://") && !text.contains(['@', '?']);
    let target = Target::parse(text).ok().filter(|target| is_bare && target.path == "/");
    let advice = "write an http or https URL with no path or user, such as \"https://s3.test\"";
    let target = target.ok_or(format!("this is not an S3 server's address\n{advice}"))?;
    target.destination.host.address().map(|ip| openable(ip.into())).transpose().map(|_| target)
});
value!(Pattern(Regex), |text| {
    let built = RegexBuilder::new(text).unicode(false).multi_line(true).crlf(true).build();
    let pattern = built.map_err(|error| {
        let error = error.to_string();
        let advice = "there is no look-around, and classes are ASCII";
        let why = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("this is not a regular expression: {why}\nwrite it in single quotes; {advice}")
    })?;
    match pattern.is_match(b"") {
        true => Err("this pattern matches an empty file\nmake it need at least one character".to_owned()),
        false => Ok(pattern),
    }
});

impl FromStr for Clamd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') && !text.contains("://") {
            return Ok(Self::Socket(text.into()));
        }
        let advice = "write its socket, such as \"/run/clamav/clamd.ctl\", or a host and port such as \"127.0.0.1:3310\"";
        let place = Destination::parse(text, None)
            .map_err(|_| format!("{text:?} is not clamd's address\n{advice}"))?;
        place.host.address().map(|ip| openable(ip.into())).transpose().map(|_| Self::Tcp(place))
    }
}
