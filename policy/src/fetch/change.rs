//! Whether a stream that one profile let through may go on under another.

use std::net::IpAddr;
use std::sync::Arc;

use super::Rule;
use crate::{Host, HostPattern, Profile, Size};

impl Profile {
    /// `rule` is the one that admits it here. Its caps and checks were set up under the `earlier` one,
    /// so it goes on only if none of them would now be tighter. `address` is known once it has been dialled.
    pub fn upholds(
        &self,
        rule: &Rule,
        earlier: (&Self, &Rule),
        host: &Host,
        address: Option<IpAddr>,
    ) -> bool {
        let (before, old) = earlier;
        let is_no_lower =
            |new: Option<Size>, old: Option<Size>| new.is_none_or(|new| old.is_some_and(|old| old <= new));
        let budget = |profile: &Self, rule: &Rule| rule.max_bytes_out.or(Some(profile.max_bytes_out));
        let max_pack = |rule: &Rule| rule.git.as_ref().map(|git| git.max_pack);
        let key = |rule: &Rule| rule.credential.as_ref().map(|credential| credential.name.clone());
        let is_reachable = match address {
            Some(ip) => self.check_not_denied(&Host::from(ip)).is_ok(),
            None => self.denied_addresses().all(|denied| before.check_not_denied(denied).is_err()),
        };
        is_reachable
            && rule.is_tcp == old.is_tcp
            && rule.budget_name == old.budget_name
            && key(rule) == key(old)
            && (before.keys_at(host).is_some() || self.keys_at(host).is_none())
            && (rule.deny_json.is_none() || rule.deny_json == old.deny_json)
            && (rule.api.is_none() || rule.api == old.api)
            && (rule.account.is_none() || rule.account == old.account)
            && is_no_lower(rule.max_tokens.map(Size), old.max_tokens.map(Size))
            && is_no_lower(rule.max_requests.map(Size), old.max_requests.map(Size))
            && rule.secrets <= old.secrets
            && is_no_lower(budget(self, rule), budget(before, old))
            && is_no_lower(rule.max_request, old.max_request)
            && is_no_lower(rule.max_response, old.max_response)
            && is_no_lower(max_pack(rule), max_pack(old))
            && old.addresses.iter().all(|range| {
                address.is_some_and(|ip| !range.contains(&ip) || rule.opens(ip))
                    || rule.addresses.iter().any(|kept| kept.contains(range))
            })
    }

    /// The rule that stands here for `earlier`, whose origin redirected to `host`.
    pub fn redirecting_rule(&self, earlier: &Arc<Rule>, host: &Host) -> Option<&Arc<Rule>> {
        let namesakes = self.redirects.matching(host).filter(|rule| rule.host == earlier.host);
        namesakes.min_by_key(|rule| !Arc::ptr_eq(rule, earlier))
    }

    fn denied_addresses(&self) -> impl Iterator<Item = &Host> {
        self.denies.entries.iter().filter_map(|(denial, _)| match &denial.host {
            HostPattern::Exact(host) if denial.path.is_none() => host.address().map(|_| host),
            _ => None,
        })
    }
}

impl Rule {
    fn opens(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|range| range.contains(&ip))
    }
}
