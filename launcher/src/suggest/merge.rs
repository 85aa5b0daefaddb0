//! Turns one rule for each request into a few.

use std::collections::{BTreeMap, BTreeSet};

use super::attempt::UNKNOWN_REF;
use super::{Draft, Rules, paths};

/// Generalises the paths of each method, and then joins only rules whose union allows nothing more: the methods of one path, then the paths that
/// have the same methods, then the refs of one repository. A look-up's rule gives way to any that knows more of its host.
pub(super) fn merged(rules: Rules) -> Rules {
    let known: BTreeSet<_> = rules
        .keys()
        .filter(|(_, rule)| !rule.ports.is_empty())
        .map(|(profile, rule)| (profile.clone(), rule.host.clone()))
        .collect();
    let pushed_to = |(profile, rule): &(String, Draft), has_refs: bool| {
        let git = rule
            .git
            .as_ref()
            .filter(|git| !git.push.is_empty() && git.push.contains(UNKNOWN_REF) != has_refs)?;
        Some((profile.clone(), rule.host.clone(), git.repositories.clone()))
    };
    let with_known_refs = BTreeSet::from_iter(rules.keys().filter_map(|key| pushed_to(key, true)));
    let is_needed = |key @ (profile, rule): &(String, Draft)| {
        (!rule.ports.is_empty() || !known.contains(&(profile.clone(), rule.host.clone())))
            && pushed_to(key, false).is_none_or(|repository| !with_known_refs.contains(&repository))
    };
    let rules = rules.into_iter().filter(|(key, _)| is_needed(key)).collect();
    let rules =
        join(join(with_general_paths(rules), |rule| Some(&mut rule.methods)), |rule| Some(&mut rule.paths));
    join(rules, |rule| Some(&mut rule.git.as_mut()?.push))
}

fn join(rules: Rules, list: fn(&mut Draft) -> Option<&mut BTreeSet<String>>) -> Rules {
    let mut groups = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
    for ((profile, mut rule), remarks) in rules {
        let items = list(&mut rule).map(std::mem::take).unwrap_or_default();
        let group = groups.entry((profile, rule, items.is_empty())).or_default();
        group.0.extend(items);
        group.1.extend(remarks);
    }
    let rejoin = |((profile, mut rule, _), (items, remarks))| {
        if let Some(list) = list(&mut rule) {
            *list = items;
        }
        ((profile, rule), remarks)
    };
    groups.into_iter().map(rejoin).collect()
}

/// Each rule still has one method and one path afterwards.
fn with_general_paths(rules: Rules) -> Rules {
    let mut general = Rules::new();
    for ((profile, rule), remarks) in join(rules, |rule| Some(&mut rule.paths)) {
        let only_reads = rule.methods.iter().all(|method| method == "GET") && !rule.websocket;
        let patterns = paths::generalise(&rule.paths, only_reads);
        let mut lists = Vec::from_iter(patterns.into_iter().map(|pattern| BTreeSet::from([pattern])));
        lists.extend(lists.is_empty().then(BTreeSet::new));
        for paths in lists {
            general
                .entry((profile.clone(), Draft { paths, ..rule.clone() }))
                .or_default()
                .extend(remarks.clone());
        }
    }
    general
}
