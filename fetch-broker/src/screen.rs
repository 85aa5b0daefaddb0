//! Judges one request whole: its line, its keys, and as much of its body as the rule must see.
//! Nothing here sends anything.

use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use hyper::body::Body as _;
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use outgate_brokers::http::Inbound;
use outgate_brokers::recording::Replayed;
use outgate_brokers::{ConnectionContext, Granted};
use outgate_net::Scrubber;
use outgate_policy::{
    Credential, FetchAttempt, GitRequest, HoldKind, Refusal, Request, Rule, Scheme, Target,
};
use outgate_trace::{Entry, field, reason, shorten};
use tokio::time::{Instant, timeout_at};

use crate::accounts::Reservation;
use crate::admit::Verdict;
use crate::api_request::ApiRequest;
use crate::attach::Login;
use crate::buffers::MAX_BUFFERED;
use crate::cap::Cap;
use crate::git::{Commands, MAX_COMMANDS};
use crate::question::HeldRequest;
use crate::replay::never_recorded;
use crate::secret_check::{SecretCheck, unread_coding};
use crate::{FetchBroker, headers, sigv4};

/// A body of up to this declared size comes right behind its head. It is waited for this long, so that nothing of
/// a request with a secret in it reaches the origin.
const MAX_READ_AHEAD: u64 = 256 << 10;
const READ_AHEAD_TIMEOUT: Duration = Duration::from_millis(25);
const MAX_RECORDED_REFS: usize = 50;

/// A request as it came.
pub(crate) struct Arrival {
    pub(crate) head: Parts,
    pub(crate) body: Inbound,
    pub(crate) target: Target,
    /// Of a push, once they have been read.
    pub(crate) commands: Option<Commands>,
    /// The rule that admits its method and path, once that is known.
    pub(crate) rule: Option<Arc<Rule>>,
    /// What it asks of that rule's API, once that has been read.
    pub(crate) api: Option<Box<ApiRequest>>,
}

/// What an allowed request is to be sent under.
pub(crate) struct Screened {
    pub(crate) verdict: Verdict,
    pub(crate) granted: Option<Granted>,
    pub(crate) cap: Cap,
    pub(crate) is_websocket: bool,
    pub(crate) login: Login,
    /// Its place in the rule's account, if that counts requests or tokens.
    pub(crate) reservation: Option<Box<Reservation>>,
    /// If a secret could come back in the response.
    pub(crate) scrubber: Option<Scrubber>,
    /// The only secret is the parent proxy's password, which nothing but its error pages could quote.
    pub(crate) scrubs_only_errors: bool,
    /// For the rest of the body, or for a WebSocket's messages.
    pub(crate) secret_check: Option<Box<SecretCheck>>,
    /// The recorded exchange that answers it, in place of the origin.
    pub(crate) replayed: Option<Box<Replayed>>,
}

impl FetchBroker {
    /// What it learns goes into `entry`, for a refusal as well.
    pub(crate) async fn screen(
        &self,
        context: &ConnectionContext,
        arrival: &mut Arrival,
        entry: &mut Entry,
    ) -> Result<Screened, Refusal> {
        self.sandbox.check_user(context)?;
        let has_body = !arrival.body.is_end_stream();
        // For any host, so that whatever refuses the push can be reported ref by ref.
        let git =
            GitRequest::read(arrival.head.method.as_str(), &arrival.target.path, arrival.head.uri.query());
        let is_push = git.is_some_and(|git| git.is_push && !git.is_discovery);
        let commands = if is_push { Box::pin(self.read_commands(arrival, entry)).await } else { Ok(()) };
        let Arrival { head, body, target, .. } = arrival;
        let request = Request {
            method: head.method.as_str(),
            path: &target.path,
            query: head.uri.query(),
            is_tls: target.scheme == Scheme::Https,
            has_body,
            is_websocket: !has_body && headers::asks_for_websocket(head),
            push: arrival.commands.as_ref().map(|commands| &commands.push),
        };
        if request.is_websocket {
            entry.set(field::WEBSOCKET, true);
        }
        let verdict = self.judge(&target.destination, FetchAttempt::Request(request));
        let rule = verdict.as_ref().ok().map(|verdict| &*verdict.rule);
        let mut secret_check =
            SecretCheck::new(&self.sandbox.policy, rule, &target.destination.host).map(Box::new);
        let verdict = match (verdict, &mut secret_check) {
            // A planted value trips its wire also on the way to where nothing may go.
            (Err(refusal), Some(check)) if !refusal.is_tripwire() => {
                return Box::pin(check_secrets(check, head, true, body, entry)).await.and(Err(refusal));
            }
            (verdict, _) => verdict?,
        };
        let rule = &verdict.rule;
        let keys = self.sandbox.profile.keys_at(&target.destination.host);
        entry.rule = Some(rule.id.clone());

        let mut cap = Cap::request(rule.max_request);
        if let Some(git) = &rule.git {
            commands?;
            cap = arrival
                .commands
                .as_ref()
                .map_or(cap, |commands| cap.or_pack(git.max_pack, commands.length as u64));
        }
        let Request { is_websocket, is_tls, .. } = request;
        let is_own_request = verdict.redirect.is_none();
        let credential = rule.credential.as_ref().filter(|_| is_own_request);
        arrival.rule = Some(rule.clone());
        let mut tickets = Vec::new();
        if is_own_request {
            tickets =
                self.check_keys(keys.as_ref(), credential, (&mut arrival.head, &arrival.target), entry)?;
        }
        cap.check(arrival.body.size_hint().lower())?;
        if let Some(meter) = rule.meter().filter(|_| is_own_request) {
            entry.set(field::METER, meter.provider.name());
        }
        if rule.checks_bodies() && is_own_request {
            Box::pin(self.check_body(rule, arrival, entry)).await?;
        }

        let Arrival { head, body, target, api, .. } = arrival;
        if verdict.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Request) {
            Box::pin(self.read_whole_body(rule, body)).await?;
        }
        let is_replayed = self.replays(rule) && rule.pinned_file.is_none();
        if is_replayed {
            if is_websocket {
                return Err(never_recorded("a WebSocket"));
            }
            // All of it is then searched for secrets below, as it would have been on its way out.
            Box::pin(self.read_whole_body(rule, body)).await?;
        }
        if let Some(check) = &mut secret_check {
            check_secrets(check, head, verdict.redirect.is_none(), body, entry).await?;
        }

        let whole_body = body.is_all_read().then(|| &body.unread()[..]);
        let held = HeldRequest { head, body: whole_body, body_bytes: body.size_hint().exact() };
        let granted = self.clear(context, entry, &verdict, Some(held)).await?;
        let mut payload = None;
        if let Some(keys) = credential.and_then(Credential::aws) {
            payload = Some(Box::pin(sigv4::payload(keys, rule, &head.headers, body, &self.buffers)).await?);
        }
        // A metered WebSocket's calls are counted, and not its handshake.
        let mut reservation = None;
        if rule.account.is_some() && is_own_request && !(is_websocket && rule.meter().is_some()) {
            let call = api.as_deref().and_then(ApiRequest::model_call);
            reservation = Box::pin(self.accounts.reserve(rule, call)).await?.map(Box::new);
        }
        let mut replayed = None;
        if is_replayed {
            let found = Box::pin(self.find_recorded(rule, (head, target), body.unread())).await?;
            entry.set(field::REPLAYED, found.position);
            entry.reason = reason::REPLAYED;
            replayed = Some(Box::new(found));
        }
        let secrets = self.vault.current();
        let login = match credential {
            _ if is_replayed => Login::None,
            _ if !tickets.is_empty() => {
                entry.set(field::TICKET, true);
                Login::Tickets(tickets)
            }
            Some(credential) => {
                let login = Login::with(credential, &secrets, payload)?;
                entry.set(field::CREDENTIAL, credential.name.as_str());
                login
            }
            None => Login::None,
        };
        reservation.iter().for_each(|reservation| entry.detail.merge(reservation.detail()));
        if verdict.redirect.is_some() {
            entry.set(field::REDIRECTED, true);
        }
        let parent = self.dialler.parent_for(&target.destination).filter(|_| !is_tls);
        let has_secret = keys.is_some() || parent.is_some_and(|parent| parent.credential.is_some());
        Ok(Screened {
            is_websocket,
            scrubber: has_secret.then(|| secrets.scrubber()).flatten(),
            scrubs_only_errors: keys.is_none() && head.method != Method::TRACE,
            login,
            reservation,
            secret_check: secret_check.filter(|_| has_body || is_websocket),
            replayed,
            verdict,
            granted,
            cap,
        })
    }

    async fn read_commands(&self, arrival: &mut Arrival, entry: &mut Entry) -> Result<(), Refusal> {
        let mut buffer = self.buffers.reserve(&arrival.body, MAX_COMMANDS).await;
        let commands = Commands::read(&arrival.head.headers, &mut arrival.body, &mut buffer.bytes).await;
        let raw = buffer.freeze();
        arrival.body.put_back(raw.clone());
        let commands = arrival.commands.insert(commands?);
        commands.raw = raw;
        let updates = &commands.push.updates;
        for (list, is_delete) in [(field::REFS, false), (field::DELETES, true)] {
            let names = updates.iter().filter(|update| update.is_delete == is_delete);
            let names: Vec<_> =
                names.take(MAX_RECORDED_REFS).map(|update| shorten(update.name.clone())).collect();
            if !names.is_empty() {
                entry.set(list, names);
            }
        }
        entry.set(field::UPDATES, updates.len());
        Ok(())
    }

    /// A grant for a request is bound to its body, and so is the choice of a recorded exchange.
    async fn read_whole_body(&self, rule: &Rule, body: &mut Inbound) -> Result<(), Refusal> {
        self.buffers.read_whole(body, rule.max_request.unwrap_or(MAX_BUFFERED)).await.map(drop)
    }
}

/// Checks the head, with or without its URL, and as much of the body as is at hand.
async fn check_secrets(
    check: &mut SecretCheck,
    head: &Parts,
    with_url: bool,
    body: &mut Inbound,
    entry: &mut Entry,
) -> Result<(), Refusal> {
    let mut checked = check.check_head(head, with_url);
    if checked.is_ok() && !body.is_end_stream() {
        if let Some(coding) = unread_coding(&head.headers) {
            entry.set(field::NOT_SEARCHED, coding);
        }
        let check_body = async {
            if !head.headers.contains_key(EXPECT) {
                read_ahead(body).await?;
            }
            check.check_piece(body.unread(), "body").await
        };
        checked = Box::pin(check_body).await;
    }
    if let Some(found) = check.take_notes() {
        entry.set(field::SECRETS, found);
    }
    checked
}

/// Reads what comes at once of a short body, and puts it back.
async fn read_ahead(body: &mut Inbound) -> Result<(), Refusal> {
    let length = body.size_hint().exact().filter(|length| *length <= MAX_READ_AHEAD && !body.is_all_read());
    let Some(length) = length else { return Ok(()) };
    let deadline = Instant::now() + READ_AHEAD_TIMEOUT;
    let mut bytes = Vec::new();
    while (bytes.len() as u64) < length
        && let Ok(next) = timeout_at(deadline, body.data()).await
        && let Some(data) = next?
    {
        bytes.extend_from_slice(&data);
    }
    body.put_back(bytes.into());
    Ok(())
}
