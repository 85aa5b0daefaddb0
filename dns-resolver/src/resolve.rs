//! The `resolve` mode: an allowed name's real addresses, less those that the guard would refuse.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use outgate_brokers::{Budget, Charge, ConnectionContext, LimitGuard, Permit, tightened};
use outgate_net::{Family, Found};
use outgate_policy::{Destination, Guard, Host, NameDecision, Reason, Refusal, Rule};
use outgate_trace::{Entry, NAMES_BUDGET, field};

use crate::{DnsResolver, reply};

/// An upstream chooses these, so the trace keeps only so many of each.
const MAX_RECORDED: usize = 32;

/// A look-up that has been recorded, and may now be made.
pub(crate) struct Lookup {
    host: Host,
    family: Family,
    permit: Permit,
    _slot: LimitGuard,
}

impl DnsResolver {
    pub(crate) fn admit(
        &self,
        context: &ConnectionContext,
        entry: Entry,
        host: &Host,
        rule: &Rule,
        family: Family,
    ) -> Result<Lookup, Refusal> {
        let profile = &self.sandbox.profile;
        let mut entry = entry.rule(&rule.id);
        let mut names = self.names.lock();
        let name = if rule.host.is_wildcard() { names.check(profile, host, &mut entry) } else { Ok(None) };
        let (name, slot) =
            match name.and_then(|name| Ok((name, self.sandbox.stream_slot("look-ups waiting at")?))) {
                Ok(checked) => checked,
                Err(refusal) => return Err(self.sandbox.refuse(context, entry, refusal)),
            };
        let budget = Budget {
            name: NAMES_BUDGET.to_owned(),
            limit: profile.max_dns_bytes_out,
            key: profile.key("dns.max_bytes_out"),
        };
        let asked = host.clone();
        let recheck = move |now: &Self, _| match now.sandbox.profile.decide_name(&asked)? {
            NameDecision::Allowed(_) if now.asks_upstream_for(&asked) => Ok(()),
            _ => Err(tightened()),
        };
        let charge = Some(Charge { budget, bytes: host.to_string().len() as u64 });
        let permit = self.sandbox.permit(context, entry, charge, self.current.recheck(recheck))?;
        names.count(name);
        Ok(Lookup { host: host.clone(), family, permit: permit.all_or_nothing(), _slot: slot })
    }

    /// Ends the look-up's record before it returns. `None` if the name doesn't exist.
    pub(crate) async fn resolve(self: Arc<Self>, lookup: Lookup) -> Result<Option<Vec<IpAddr>>, Refusal> {
        let Lookup { host, family, permit, .. } = &lookup;
        let found = match self.stated_addresses(host, *family) {
            Some(addresses) => addresses.map(Some),
            None => self
                .dialler
                .query(permit.recorded(), host, *family)
                .await
                .and_then(|found| self.vet(found, &lookup)),
        };
        let mut addresses = found.map_err(|refusal| permit.fail(refusal))?;
        for addresses in addresses.iter_mut() {
            addresses.truncate(reply::MAX_ANSWERS);
        }
        permit.note(field::ADDRESSES, texts(addresses.iter().flatten()));
        permit.succeed(if addresses.is_some() { "resolved" } else { "no-such-name" });
        permit.finish().map(|()| addresses)
    }

    /// Those of `connect_to`, which takes the place of a look-up, or why the guard refuses them all.
    fn stated_addresses(&self, host: &Host, family: Family) -> Option<Result<Vec<IpAddr>, Refusal>> {
        let mut addresses = Vec::new();
        let mut cause = None;
        for (guard, port) in self.guards(host) {
            match self.dialler.precheck(guard, &Destination { host: host.clone(), port }) {
                Ok(stated) => addresses.extend(stated.map(|address| address.get().ip())),
                Err(refusal) => cause = Some(refusal),
            }
        }
        if addresses.is_empty() {
            return cause.map(Err);
        }
        addresses.sort_unstable();
        addresses.dedup();
        addresses.retain(|ip| family.has(*ip));
        Some(Ok(addresses))
    }

    fn vet(
        &self,
        found: Found,
        Lookup { host, family, permit, .. }: &Lookup,
    ) -> Result<Option<Vec<IpAddr>>, Refusal> {
        if !found.aliases.is_empty() {
            permit.note(field::CNAMES, texts(&found.aliases));
        }
        let mut passed = Vec::new();
        let mut dropped = Vec::new();
        let mut cause = None;
        for ip in found.addresses.into_iter().filter(|ip| family.has(*ip)) {
            let verdicts = self.guards(host).map(|(guard, port)| guard.vet(SocketAddr::new(ip, port)));
            match verdicts.reduce(Result::or) {
                Some(Ok(_)) => passed.push(ip),
                refused => {
                    dropped.push(ip);
                    cause = cause.or(refused.and_then(Result::err));
                }
            }
        }
        if !dropped.is_empty() {
            permit.note(field::DROPPED, texts(&dropped));
        }
        match cause {
            Some(refusal) if passed.is_empty() => Err(refusal),
            // Some servers say this of AAAA for a name that has only A, and musl would then drop both.
            _ if found.is_absent && *family == Family::Ipv4 => Ok(None),
            _ => Ok(Some(passed)),
        }
    }

    /// A question has no port, so an address is given out if any of the host's rules could dial it.
    fn guards<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (Guard<'a>, u16)> {
        let profile = &self.sandbox.profile;
        let own = self.dialler.own_addresses();
        let rules = profile.rules_for(host);
        rules.flat_map(move |rule| {
            rule.ports.iter().map(move |port| (Guard::for_rule(profile, rule, own), *port))
        })
    }
}

/// Whether the refusal is of one family's addresses, and so says nothing of the name.
pub(crate) fn is_of_addresses(refusal: &Refusal) -> bool {
    matches!(
        refusal.reason,
        Reason::AddressNotAllowed | Reason::AddressForbidden | Reason::OwnAddress | Reason::HostDenied
    )
}

pub(crate) fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().take(MAX_RECORDED).map(|item| item.to_string()).collect()
}
