//! Decide, charge and record: the one gate behind every entrance.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use outgate_brokers::{Budget, Permit};
use outgate_policy::{Ask, Destination, Guard, HostPattern, Rate, Reason, Refusal, Rule};
use outgate_trace::{Entry, Event, Outcome};

use crate::FetchBroker;

const WILDCARD_NAME: &str = "wildcard_name";

pub(crate) struct Admitted {
    pub(crate) permit: Arc<Permit>,
    pub(crate) rule: Arc<Rule>,
    pub(crate) destination: Destination,
}

/// What a request is known to send, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) head: u64,
    pub(crate) declared_body: u64,
}

impl FetchBroker {
    /// A refusal has been recorded by the time it is returned.
    pub(crate) fn admit(
        &self,
        entry: Entry,
        destination: &Destination,
        ask: Ask<'_>,
        cost: Cost,
    ) -> Result<Admitted, Refusal> {
        let rule = match self.sandbox.profile.decide_fetch(destination, ask) {
            Ok(rule) => rule,
            Err(refusal) => return Err(self.sandbox.refuse(entry, refusal)),
        };
        let (mut entry, budget, name) =
            (entry.rule(&rule.id), self.budget(rule), destination.host.to_string());
        // The name goes out in a look-up as well.
        let charge = cost.head + name.len() as u64;

        let mut allowances = self.allowances.lock();
        let is_new_name = matches!(rule.host, HostPattern::Below(_)) && !allowances.names.contains(&name);
        // An inspected tunnel sends nothing itself. Each request inside it comes through here.
        let rate = rule.max_rate.filter(|_| !(matches!(ask, Ask::Tunnel) && rule.needs_inspection()));
        let checked = self
            .dialler
            .precheck(self.guard(rule), destination)
            .and_then(|()| if is_new_name { self.check_names(&allowances) } else { Ok(()) })
            .and_then(|()| self.sandbox.check_budget(&budget, charge.saturating_add(cost.declared_body)))
            .and_then(|()| rate.map_or(Ok(()), |rate| allowances.pace(rule, rate, Instant::now())));
        if let Err(refusal) = checked {
            return Err(self.sandbox.refuse(entry, refusal));
        }
        if is_new_name {
            entry.set(WILDCARD_NAME, name.as_str());
        }
        let permit = self.sandbox.permit(entry, "fetch.end", Some((budget, charge)))?;
        allowances.names.extend(is_new_name.then_some(name));
        Ok(Admitted { permit: Arc::new(permit), rule: rule.clone(), destination: destination.clone() })
    }

    pub(crate) fn guard<'a>(&'a self, rule: &'a Rule) -> Guard<'a> {
        Guard::for_rule(&self.sandbox.profile, rule, self.dialler.own_addresses())
    }

    fn budget(&self, rule: &Rule) -> Budget {
        let profile = &self.sandbox.profile;
        match rule.max_bytes_out {
            Some(limit) => Budget { name: rule.budget_name.clone(), limit, key: rule.id.clone() },
            None => Budget {
                name: "shared".to_owned(),
                limit: profile.max_bytes_out,
                key: profile.key("fetch.max_bytes_out"),
            },
        }
    }

    fn check_names(&self, allowances: &Allowances) -> Result<(), Refusal> {
        let profile = &self.sandbox.profile;
        if allowances.names.len() < profile.max_names {
            return Ok(());
        }
        let message = format!("the sandbox has already used {} names under wildcards", profile.max_names);
        Err(Refusal::new(
            Reason::TooManyNames,
            message,
            "give this host a rule of its own, or raise dns.max_names",
        )
        .by(profile.key("dns.max_names")))
    }
}

/// The limits that are not counted in bytes.
pub(crate) struct Allowances {
    names: HashSet<String>,
    /// For each rule with a rate: when its allowance will be whole again.
    refilled_at: HashMap<String, Instant>,
}

impl Allowances {
    pub(crate) fn new(names: HashSet<String>) -> Self {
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

pub(crate) fn wildcard_name(event: &Event) -> Option<String> {
    event.text(WILDCARD_NAME).filter(|_| event.outcome == Outcome::Allow).map(str::to_owned)
}
