//! Judges an open stream again, after a switch or a reload.

use std::sync::Arc;

use outgate_brokers::{ConnectionContext, Recheck, StreamGuard, tightened};
use outgate_policy::{Destination, FetchAttempt, Host, Push, Refusal, Request};

use crate::FetchBroker;
use crate::admit::Verdict;

/// An [`Ask`] that can be kept. `None` is a tunnel.
#[derive(Clone)]
pub(crate) struct Asked(Option<Arc<KeptRequest>>);

struct KeptRequest {
    method: String,
    path: String,
    query: Option<String>,
    push: Option<Push>,
    flags: Request<'static>,
}

impl Asked {
    pub(crate) fn keep(ask: FetchAttempt<'_>) -> Self {
        let FetchAttempt::Request(Request { method, path, query, push, is_tls, has_body, is_websocket }) =
            ask
        else {
            return Self(None);
        };
        Self(Some(Arc::new(KeptRequest {
            method: method.to_owned(),
            path: path.to_owned(),
            query: query.map(str::to_owned),
            push: push.cloned(),
            flags: Request { is_tls, has_body, is_websocket, ..Request::default() },
        })))
    }

    pub(crate) fn ask(&self) -> FetchAttempt<'_> {
        let Some(KeptRequest { method, path, query, push, flags }) = self.0.as_deref() else {
            return FetchAttempt::Tunnel;
        };
        FetchAttempt::Request(Request {
            method,
            path,
            query: query.as_deref(),
            push: push.as_ref(),
            ..*flags
        })
    }
}

impl FetchBroker {
    pub(crate) fn recheck(&self, verdict: &Verdict) -> Recheck {
        let before = self.sandbox.profile.clone();
        let verdict = verdict.clone();
        let through_parent = self.dialler.parent_for(&verdict.destination).is_some();
        self.current.recheck(move |now, address| {
            let Verdict { rule: old, destination, asked, .. } = &verdict;
            let profile = &now.sandbox.profile;
            let ask = asked.ask();
            let host = &destination.host;
            let address = address.filter(|_| !through_parent);
            profile.check_not_barred(destination, ask)?;
            address.map_or(Ok(()), |ip| profile.check_not_denied(&Host::from(ip)))?;
            let rule = match &verdict.redirect {
                _ if verdict.is_under_glass() => old,
                Some(_) => profile.redirecting_rule(old, host).ok_or_else(tightened)?,
                None => profile.decide_fetch(destination, ask)?,
            };
            let goes_unread = matches!(ask, FetchAttempt::Tunnel) && !before.inspects(old, host);
            let hold = profile
                .hold(rule, destination, ask)
                .filter(|_| verdict.redirect.is_none() && !verdict.is_under_glass());
            let is_upheld = profile.upholds(rule, (&before, old), host, address)
                && !(goes_unread && profile.inspects(rule, host))
                && (hold.is_none() || hold == verdict.hold);
            if is_upheld { Ok(()) } else { Err(tightened()) }
        })
    }

    /// For a tunnel whose requests are each judged. It is closed when its host goes, even while idle.
    pub(crate) fn stream_guard_inspected(
        &self,
        context: &ConnectionContext,
        destination: &Destination,
    ) -> Result<StreamGuard, Refusal> {
        let is_by_rule = self.sandbox.profile.decide_fetch(destination, FetchAttempt::Tunnel).is_ok();
        let destination = destination.clone();
        let recheck = self.current.recheck(move |now, _| match is_by_rule {
            true => now.sandbox.profile.decide_fetch(&destination, FetchAttempt::Tunnel).map(drop),
            false => now.sandbox.profile.check_not_barred(&destination, FetchAttempt::Tunnel),
        });
        self.sandbox.stream_guard(context, recheck)
    }
}
