//! Headers and query parameters with which many servers take a request for another than was judged.

use std::sync::Arc;

use super::{FetchAttempt, Rule};
use crate::{Host, Profile, Reason, Refusal};

const HOST_HEADERS: [&str; 2] = ["forwarded", "x-forwarded-host"];
const METHOD_AND_PATH_HEADERS: [&str; 7] = [
    "x-forwarded-uri",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];
/// Without punctuation, and in lower case: `_method`, `$httpMethod` and `X-HTTP-Method-Override` are among them.
const METHOD_PARAMETERS: [&str; 7] = [
    "method",
    "methodoverride",
    "httpmethod",
    "httpmethodoverride",
    "xhttpmethod",
    "xhttpmethodoverride",
    "xmethodoverride",
];
/// These parameters have many other uses, in any case, so they count only with one of the values that follow.
const ORDINARY_NAMES: [&str; 3] = ["method", "httpmethod", "http_method"];
const WRITING_METHODS: [&str; 4] = ["POST", "PUT", "PATCH", "DELETE"];

/// Which overriding headers are dropped from the requests to one host. Clients have honest uses for them, so
/// they pass where no rule tells one method or path from another.
#[derive(Clone, Copy)]
pub struct Overrides {
    drops_host: bool,
    drops_method_and_path: bool,
}

impl Overrides {
    pub fn drops(self, header: &str) -> bool {
        // Servers that pass headers on as variables read `-` and `_` alike.
        let is = |known: &&str| {
            header.bytes().map(|byte| if byte == b'_' { b'-' } else { byte }).eq(known.bytes())
        };
        (self.drops_host && HOST_HEADERS.iter().any(is))
            || (self.drops_method_and_path && METHOD_AND_PATH_HEADERS.iter().any(is))
    }
}

impl Profile {
    pub fn overrides(&self, rule: &Rule, host: &Host) -> Overrides {
        let tells_requests_apart = |rule: &Arc<Rule>| {
            rule.methods.is_some() || rule.paths.is_some() || rule.git.is_some() || rule.is_tried_first()
        };
        Overrides {
            drops_host: self.inspects(rule, host),
            drops_method_and_path: self.always_inspects(host)
                || self.rules_for(host).any(tells_requests_apart),
        }
    }

    /// Refuses a query that names a method which `rule` doesn't admit, or which another rule would check or hold.
    pub(super) fn check_method_override(
        &self,
        rule: &Rule,
        host: &Host,
        ask: FetchAttempt<'_>,
    ) -> Result<(), Refusal> {
        let FetchAttempt::Request(request) = ask else { return Ok(()) };
        let Some(query) = request.query else { return Ok(()) };
        let pairs = query.split(';').flat_map(|part| url::form_urlencoded::parse(part.as_bytes()));
        for (name, value) in pairs {
            let letters =
                name.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase());
            if !METHOD_PARAMETERS.iter().any(|known| letters.clone().eq(known.bytes())) {
                continue;
            }
            let method = value.trim().to_ascii_uppercase();
            let is_ordinary = ORDINARY_NAMES.iter().any(|ordinary| name.eq_ignore_ascii_case(ordinary));
            if method.is_empty() || (is_ordinary && !WRITING_METHODS.contains(&method.as_str())) {
                continue;
            }
            let would_catch = |other: &&Arc<Rule>| {
                (other.holds_any() || other.checks_bodies())
                    && other.admits_method(&method)
                    && !other.admits_method(request.method)
            };
            let refusing = match rule.admits_method(&method) {
                true => self.rules_for(host).find(would_catch).map(|other| &**other),
                false => Some(rule),
            };
            if let Some(refusing) = refusing {
                let message = "the query has the origin take this request for one with another method";
                let fix = "send the method itself, and add it to the rule's methods if need be";
                return Err(Refusal::new(Reason::MethodNotAllowed, message, fix).by(&refusing.id));
            }
        }
        Ok(())
    }
}
