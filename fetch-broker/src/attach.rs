//! Puts the policy's credential into a request, and keeps the sandbox's own keys and placeholders out of it.

use std::sync::Arc;

use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use outgate_brokers::http::RawTarget;
use outgate_net::{HeaderSpelling, Secrets};
use outgate_policy::{Credential, Keys, Reason, Refusal, Scheme, Target};
use outgate_trace::{Entry, field, shorten};
use url::form_urlencoded;

use crate::pool::{PoolKey, PooledConnection};
use crate::{FetchBroker, sigv4};

type Header = (HeaderName, HeaderValue);

/// What logs a request in at its origin.
pub(crate) enum Login {
    None,
    /// The rule's credential, with these values.
    Credential(Arc<Secrets>, Option<sigv4::Payload>),
    /// Headers that the origin has told this sandbox to send.
    Tickets(Vec<Header>),
}

impl FetchBroker {
    /// Refuses a key of the sandbox's own and a placeholder in the URL, and removes any other header that has a
    /// placeholder. Returns the headers that hold tickets. `added` is the credential of the request's rule.
    pub(crate) fn check_keys(
        &self,
        keys: Option<&Keys<'_>>,
        added: Option<&Credential>,
        (head, target): (&mut Parts, &Target),
        entry: &mut Entry,
    ) -> Result<Vec<Header>, Refusal> {
        let query = head.uri.query().unwrap_or_default();
        let mut tickets = Vec::new();
        if let Some(keys) = keys {
            keys.check_query(query, added)
                .or_else(|refusal| self.tickets.has_query(target, query).then_some(()).ok_or(refusal))?;
            for (name, value) in &head.headers {
                match keys.check_header(name.as_str(), value.as_bytes()) {
                    Err(_) if self.tickets.has_header(target, name.as_str(), value.as_bytes()) => {
                        tickets.push((name.clone(), value.clone()))
                    }
                    checked => checked?,
                }
            }
        }
        let placeholders = self.sandbox.policy.distinctive_placeholders();
        placeholders.check_url(&target.path, query, added)?;
        // Those that take a key are left out later, as a matter of course.
        let is_stray = |(name, value): &(&HeaderName, &HeaderValue)| {
            placeholders.is_in_header(value.as_bytes())
                && !keys.is_some_and(|keys| keys.is_in_header(name.as_str()))
        };
        let stray = Vec::from_iter(head.headers.iter().filter(is_stray).map(|(name, _)| name.clone()));
        if !stray.is_empty() {
            entry.set(
                field::DROPPED_HEADERS,
                Vec::from_iter(stray.iter().take(10).map(|name| shorten(name.to_string()))),
            );
        }
        stray.iter().for_each(|name| drop(head.headers.remove(name)));
        Ok(tickets)
    }

    /// Over plain HTTP, a credential goes only to the host's own loopback, whatever a name has resolved to.
    pub(crate) fn check_may_carry_credential(
        &self,
        to: &PoolKey,
        pooled: &PooledConnection,
    ) -> Result<(), Refusal> {
        let is_exposed = to.scheme == Scheme::Http
            && to.rule.credential_over_http
            && to.rule.host.matches(&to.destination.host);
        let is_local = || {
            pooled.connection.address.ip().to_canonical().is_loopback()
                && self.dialler.parent_for(&to.destination).is_none()
        };
        if !is_exposed || is_local() {
            return Ok(());
        }
        let message = format!(
            "{} is not on the host's loopback, so its credential is sent only over TLS",
            to.destination.host
        );
        Err(Refusal::new(Reason::TlsRequired, message, "use an https URL"))
    }
}

impl Login {
    /// Fails unless the credential has a value now.
    pub(crate) fn with(
        credential: &Credential,
        secrets: &Arc<Secrets>,
        payload: Option<sigv4::Payload>,
    ) -> Result<Self, Refusal> {
        credential.held_by_sender().into_iter().try_for_each(|part| secrets.formatted(part).map(drop))?;
        Ok(Self::Credential(secrets.clone(), payload))
    }

    pub(crate) fn is_the_policys(&self) -> bool {
        matches!(self, Self::Credential(..))
    }

    /// This is the last change to `head`, since a signature covers the others.
    pub(crate) fn attach(self, credential: Option<&Credential>, head: &mut Parts) -> Result<(), Refusal> {
        let (secrets, payload, credential) = match (self, credential) {
            (Self::Credential(secrets, payload), Some(credential)) => (secrets, payload, credential),
            (Self::Tickets(tickets), _) => {
                head.headers.extend(tickets);
                return Ok(());
            }
            _ => return Ok(()),
        };
        if let Some((keys, payload)) = credential.aws().zip(payload) {
            return sigv4::sign(head, keys, &secrets, payload);
        }
        if let Some(name) = &credential.query {
            return set_parameter(head, name, secrets.formatted(credential)?);
        }
        let unnamed =
            |_| Refusal::new(Reason::CredentialUnavailable, "its header's name is too long", "shorten it");
        head.headers.insert(
            credential.header.parse::<HeaderName>().map_err(unnamed)?,
            secrets.header_value(credential)?,
        );
        head.extensions.insert(HeaderSpelling(credential.header.clone()));
        Ok(())
    }
}

/// Puts `name=value` first in the query, in place of any parameter of that name.
fn set_parameter(head: &mut Parts, name: &str, value: &str) -> Result<(), Refusal> {
    let is_other =
        |pair: &&str| form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(known, _)| known != name);
    let own = form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish();
    let others = head.uri.query().unwrap_or_default().split('&').filter(is_other);
    let query = Vec::from_iter([own.as_str()].into_iter().chain(others)).join("&");
    set_target(head, &format!("{}?{query}", head.uri.path()))
}

pub(crate) fn set_target(head: &mut Parts, path_and_query: &str) -> Result<(), Refusal> {
    let too_long = |_| Refusal::new(Reason::BadRequest, "the request's URL is too long", "shorten it");
    head.uri = path_and_query.parse().map_err(too_long)?;
    head.extensions.remove::<RawTarget>();
    Ok(())
}
