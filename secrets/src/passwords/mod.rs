//! The rules for secrets that have no shape, and are known by their label or their place.

mod labels;
mod places;
mod settings;
mod values;

use std::ops::Range;

pub use self::labels::is_secret_option;
use self::places::{
    in_authorization_header, in_cookie_header, in_mysql_option, in_netrc, in_pgpass, in_url, in_user_option,
};
use self::settings::in_setting;
use crate::builtin::Pattern;
use crate::{Confidence, Finding, Source};

/// Looks for a secret at an anchor.
pub(crate) type Find = fn(&[u8], Range<usize>) -> Option<Finding>;

/// They match in any case.
pub(crate) const ANCHORS: &[(&str, Find)] = &[
    ("://", in_url),
    (":5432:", in_pgpass),
    (" -p", in_mysql_option),
    (" -u ", in_user_option),
    ("--user ", in_user_option),
    ("cookie", in_cookie_header),
    ("authorization", in_authorization_header),
    ("password", in_netrc),
    ("password", in_setting),
    ("passwd", in_setting),
    ("passphrase", in_setting),
    ("_pass", in_setting),
    ("pwd", in_setting),
    ("secret", in_setting),
    ("token", in_setting),
    ("key", in_setting),
    ("key_base", in_setting),
    ("key-data", in_setting),
    ("credential", in_setting),
    ("credentials", in_setting),
    ("auth", in_setting),
];

/// From a label to its value: an assignment, a member of JSON or YAML, an XML element, or a `name` with its `value`.
static ASSIGNMENT: Pattern = Pattern::new(
    r#"(?x) [\\"'\]]{0,4} (?:
        ,? (?:\s|\\n){1,40} [\\"']{0,2} [Vv]alue [\\"']{0,2} [:=]
      | , [\\"']{1,2} [Vv]alue [\\"']{1,2} :
      | [\ \t]{0,24} (?: := | => | [=:] )
      | >
    ) [\ \t]{0,24}"#,
);
static SPACES: Pattern = Pattern::new(r"[ \t]{1,24}");
static OPENING_QUOTE: Pattern = Pattern::new(r#"\\{0,3}["']"#);

fn finding(kind: &'static str, is_sure: bool, bytes: &[u8], range: Range<usize>) -> Finding {
    let confidence = if is_sure { Confidence::High } else { Confidence::Low };
    Finding { confidence, ..Finding::new(kind, Source::Password, bytes, range) }
}
