mod addresses;
mod changes;
mod decisions;
mod holds;
mod packages;
mod parsing;
mod rules;

use crate::*;

fn policy(tables: &str) -> Policy {
    let text = format!("version = 1\n{tables}");
    Policy::parse(&text).unwrap_or_else(|error| panic!("{}", error.render(&text, "outgate.toml")))
}

/// The reason code for a request under `profile`, or "allow".
fn verdict(policy: &Policy, profile: &str, method: &str, url: &str) -> &'static str {
    let decided = Target::parse(url).and_then(|target| {
        let query = url.split_once('?').map(|(_, query)| query);
        let is_tls = target.scheme == Scheme::Https;
        let ask = FetchAttempt::Request(Request {
            method,
            path: &target.path,
            query,
            is_tls,
            ..Request::default()
        });
        policy.profiles[profile].decide_fetch(&target.destination, ask).map(drop)
    });
    decided.map_or_else(|refusal| refusal.reason.code(), |()| "allow")
}

fn get(policy: &Policy, url: &str) -> &'static str {
    verdict(policy, DEFAULT_PROFILE, "GET", url)
}

fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
