//! Decide, charge and record: the one gate behind every entrance.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use outgate_brokers::{Budget, Charge, ConnectionContext, Granted, PendingPermit, Permit, WildcardNames};
use outgate_policy::{
    Destination, FetchAttempt, Guard, Hold, HoldKind, HostPattern, Rate, Reason, Refusal, Rule,
};
use outgate_trace::{Entry, SHARED_BUDGET, field};

use crate::FetchBroker;
use crate::change::Asked;
use crate::question::HeldRequest;
use crate::redirect::Redirect;

/// What the policy says, before the sandbox's limits have been looked at.
#[derive(Clone)]
pub(crate) struct Verdict {
    pub(crate) rule: Arc<Rule>,
    pub(crate) destination: Destination,
    /// If no rule allows it, but `rule`'s origin redirected there.
    pub(crate) redirect: Option<Arc<Redirect>>,
    /// The grant that it needs as well, or that alone allows it.
    pub(crate) hold: Option<Hold>,
    pub(crate) asked: Asked,
}

/// What a request is known to send, in bytes.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    Request { head: u64, declared_body: u64 },
    Tunnel,
}

impl FetchBroker {
    pub(crate) fn judge(&self, destination: &Destination, ask: FetchAttempt<'_>) -> Result<Verdict, Refusal> {
        let profile = &self.sandbox.profile;
        let verdict = |rule, redirect, hold| {
            Ok(Verdict { rule, destination: destination.clone(), redirect, hold, asked: Asked::keep(ask) })
        };
        let decided = profile.decide_fetch(destination, ask);
        // A learning run follows a redirect as any other run does, and learns no rule from it.
        if decided.as_ref().ok().is_none_or(|rule| outgate_policy::is_rule_for_unknown(&rule.id))
            && let Some(redirect) = self.redirects.find(destination, ask)
            && let Some(rule) = profile.redirecting_rule(&redirect.rule, &destination.host)
        {
            profile.check_not_barred(destination, ask)?;
            return verdict(rule.clone(), Some(redirect), None);
        }
        let refusal = match decided {
            Ok(rule) => return verdict(rule.clone(), None, profile.hold(rule, destination, ask)),
            Err(refusal) => refusal,
        };
        let glass = refusal
            .is_for_want_of_a_rule()
            .then(|| self.sandbox.broken_glass(|scope| scope.has(destination)));
        let (id, hold) = glass.flatten().ok_or(refusal)?;
        profile.check_not_barred(destination, ask)?;
        verdict(Arc::new(Rule::under_broken_glass(id, destination, profile)), None, Some(hold))
    }

    /// Waits for a person, where the verdict needs one. The refusal has not been recorded.
    pub(crate) async fn clear(
        &self,
        context: &ConnectionContext,
        entry: &mut Entry,
        verdict: &Verdict,
        request: Option<HeldRequest<'_>>,
    ) -> Result<Option<Granted>, Refusal> {
        let Some(mut hold) = verdict.hold.clone() else {
            let earlier = verdict.redirect.as_ref().and_then(|redirect| redirect.grant.as_deref());
            return earlier.map(|id| self.sandbox.under_grant(context, id)).transpose();
        };
        entry.rule = Some(verdict.rule.id.clone());
        // Nobody is asked about what the guard would refuse anyway.
        self.dialler.precheck(self.guard(&verdict.rule), &verdict.destination)?;
        let seen =
            [field::METHOD.key(), field::QUERY_BYTES.key(), field::WEBSOCKET.key(), field::PROTOCOL.key()]
                .into_iter();
        let mut facts: serde_json::Map<_, _> =
            seen.filter_map(|key| Some((key.to_owned(), entry.detail.json(key)?.clone()))).collect();
        let asking =
            self.sandbox.profile.hold_and_its_rule(&verdict.rule, &verdict.destination, verdict.asked.ask());
        if let Some((_, rule)) = asking.filter(|(_, rule)| rule.id != verdict.rule.id) {
            facts.insert("held_by".to_owned(), rule.id.as_str().into());
        }
        if let Some(request) = request.filter(|_| !verdict.is_under_glass()) {
            // Hashing a large body takes a while.
            tokio::task::block_in_place(|| {
                request.describe(&mut hold, &mut facts, &self.sandbox.policy.detector)
            });
        }
        // Boxed, so that the requests that never wait keep no room for it.
        let granted = Box::pin(self.sandbox.approval(context, entry, hold, facts)).await?;
        entry.set(field::GRANT, granted.id.as_str());
        if verdict.is_under_glass() {
            entry.reason = HoldKind::BreakGlass.name();
        }
        Ok(Some(granted))
    }

    /// Whether a tunnel under `verdict` is opened, and each request in it judged.
    pub(crate) fn inspects(&self, verdict: &Verdict) -> bool {
        self.sandbox.profile.inspects(&verdict.rule, &verdict.destination.host)
    }

    /// A refusal has been recorded by the time it is returned.
    pub(crate) fn admit(
        &self,
        context: &ConnectionContext,
        entry: Entry,
        verdict: &Verdict,
        granted: Option<Granted>,
        cost: Cost,
    ) -> impl Future<Output = Result<Arc<Permit>, Refusal>> + use<> {
        let charged = self.charge(context, entry, verdict, cost);
        async move {
            let permit = charged?.written().await?;
            if let Some(granted) = granted {
                permit.depend_on(granted);
            }
            Ok(permit)
        }
    }

    fn charge(
        &self,
        context: &ConnectionContext,
        entry: Entry,
        verdict: &Verdict,
        cost: Cost,
    ) -> Result<PendingPermit, Refusal> {
        let Verdict { rule, destination, .. } = verdict;
        let mut entry = entry.rule(&rule.id);
        let budget = self.budget(rule);
        let (head, declared_body, sends_by_itself) = match cost {
            Cost::Request { head, declared_body } => (head, declared_body, true),
            Cost::Tunnel => (0, 0, !self.inspects(verdict)),
        };
        // The name goes out in a look-up as well.
        let charge = head
            + destination.host.name().map_or_else(|| destination.host.to_string().len(), str::len) as u64;

        let mut allowances = self.allowances.lock();
        let mut check = || {
            self.dialler.precheck(self.guard(rule), destination)?;
            let name = match verdict.is_under_a_wildcard() {
                true => allowances.names.check(&self.sandbox.profile, &destination.host, &mut entry)?,
                false => None,
            };
            self.sandbox.check_budget(&budget, charge.saturating_add(declared_body))?;
            let rate = rule.max_rate.filter(|_| sends_by_itself);
            rate.map_or(Ok(()), |rate| allowances.pace(rule, rate, Instant::now())).map(|()| name)
        };
        let name = match check() {
            Ok(name) => name,
            Err(refusal) => return Err(self.sandbox.refuse(context, entry, refusal)),
        };
        if sends_by_itself && self.dialler.parent_for(destination).is_some() {
            entry.set(field::THROUGH_PARENT, true);
        }
        let permit = self.sandbox.permit_with_others(
            context,
            entry,
            Some(Charge { budget, bytes: charge }),
            self.recheck(verdict),
        )?;
        allowances.names.count(name);
        Ok(permit)
    }

    /// Counts a call on a WebSocket against the rule's rate.
    pub(crate) fn pace(&self, rule: &Rule) -> Result<(), Refusal> {
        rule.max_rate.map_or(Ok(()), |rate| self.allowances.lock().pace(rule, rate, Instant::now()))
    }

    pub(crate) fn guard<'a>(&'a self, rule: &'a Rule) -> Guard<'a> {
        Guard::for_rule(&self.sandbox.profile, rule, self.dialler.own_addresses())
    }

    fn budget(&self, rule: &Rule) -> Budget {
        match rule.max_bytes_out {
            Some(limit) => Budget { name: rule.budget_name.clone(), limit, key: rule.id.clone() },
            None => self.shared_budget(),
        }
    }

    pub(crate) fn shared_budget(&self) -> Budget {
        let profile = &self.sandbox.profile;
        Budget {
            name: SHARED_BUDGET.to_owned(),
            limit: profile.max_bytes_out,
            key: profile.key("fetch.max_bytes_out"),
        }
    }
}

impl Verdict {
    pub(crate) fn is_under_glass(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::BreakGlass)
    }

    fn is_under_a_wildcard(&self) -> bool {
        let is_named =
            |pattern: &HostPattern| !pattern.is_wildcard() && pattern.matches(&self.destination.host);
        self.is_under_glass()
            || !(is_named(&self.rule.host)
                || (self.redirect.is_some() && self.rule.redirects.iter().any(is_named)))
    }
}

/// The limits that are not counted in bytes.
pub(crate) struct Allowances {
    names: WildcardNames,
    /// For each rule with a rate: when its allowance will be whole again.
    refilled_at: HashMap<String, Instant>,
}

impl Allowances {
    pub(crate) fn new(names: WildcardNames) -> Self {
        Self { names, refilled_at: HashMap::new() }
    }

    /// Allows a burst of one period's worth, then one request for each share of the period.
    fn pace(&mut self, rule: &Rule, rate: Rate, now: Instant) -> Result<(), Refusal> {
        let refilled_at = self.refilled_at.entry(rule.id.clone()).or_insert(now);
        let next = (*refilled_at).max(now) + rate.per / rate.count;
        if next > now + rate.per {
            let message = format!("the rule allows {} requests in {:?}", rate.count, rate.per);
            return Err(Refusal::new(
                Reason::RateExceeded,
                message,
                "slow down, or raise the rule's max_rate",
            ));
        }
        *refilled_at = next;
        Ok(())
    }
}
