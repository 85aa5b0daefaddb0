use jiff::Timestamp;

use super::*;

fn subject(text: &str) -> Subject<'_> {
    let (ecosystem, rest) = text.split_once(':').unwrap();
    let (name, version) = rest.rsplit_once('@').unwrap();
    Subject { ecosystem: Ecosystem::named(ecosystem).unwrap(), name, version }
}

#[test]
fn a_selector_catches_every_spelling_of_what_it_names() {
    for (selector, package, expected) in [
        ("left-pad", "npm:left-pad@1.0.0", true),
        ("pypi:left-pad", "npm:left-pad@1.0.0", false),
        ("pypi:Zope.Interface", "pypi:zope-interface@5", true),
        ("cargo:serde_json", "cargo:Serde-Json@1.0.0", true),
        ("npm:@corp/*", "npm:@corp/a@1.0.0", true),
        ("npm:@corp/*", "npm:@corpse/a@1.0.0", false),
        ("pkg:npm/%40corp/a@1.0.0", "npm:@corp/a@1.0.0", true),
        ("cargo:time@>=0.2, <0.3", "cargo:time@0.2.27", true),
        ("cargo:time@>=0.2, <0.3", "cargo:time@0.10.0", false),
        ("pypi:torch@2.1", "pypi:torch@2.1.0+cpu", true),
        ("go:code.test/a@<1.2", "go:code.test/a@v1.1.9", true),
        ("apt:xz@>=1:5.6", "apt:xz@5.8-1", false),
    ] {
        assert_eq!(
            selector.parse::<Selector>().unwrap().catches(subject(package)),
            expected,
            "{selector} {package}"
        );
    }
}

#[test]
fn a_version_that_can_not_be_compared_is_denied_and_never_excused() {
    let selector = "npm:a@<2".parse::<Selector>().unwrap();
    let odd = subject("npm:a@nightly");
    assert!(selector.catches(odd) && !selector.covers(odd));
}

#[test]
fn a_profile_keeps_the_top_levels_limits_whatever_it_excuses() {
    let policy = policy(
        "[packages]\npublished_before = 2026-03-01\nage_exceptions = ['npm:top']\ndeny = ['npm:bad']\n\
         [profiles.p.packages]\npublished_before = 2027-01-01\nmin_age = '7d'\nage_exceptions = ['npm:own']",
    );
    let rules = &policy.profiles["p"].packages;
    let time = |text: &str| format!("{text}T00:00:00Z").parse::<Timestamp>().unwrap();
    for (package, published, expected) in [
        ("npm:a@1.0.0", Some("2026-02-28"), "allow"),
        ("npm:a@1.0.0", Some("2026-03-01"), "published-too-late"),
        ("npm:a@1.0.0", None, "release-date-unknown"),
        ("npm:own@1.0.0", Some("2026-04-01"), "published-too-late"),
        ("npm:top@1.0.0", Some("2026-04-01"), "allow"),
        ("npm:top@1.0.0", Some("2026-05-30"), "release-too-new"),
    ] {
        let decided = rules.decide_age(subject(package), published.map(time), time("2026-06-01"));
        assert_eq!(
            decided.map_or_else(|refusal| refusal.reason.code(), |()| "allow"),
            expected,
            "{package} {published:?}"
        );
    }
    assert!(rules.decide_version(subject("npm:bad@1.0.0")).is_err());
}

#[test]
fn the_closest_repository_line_wins_and_requires_provenance() {
    let policy = policy(
        "[packages.repositories]\n'npm:@corp/*' = 'https://code.test/corp/all'\n'npm:@corp/a' = 'https://code.test/corp/a'",
    );
    let need = |package| policy.profiles[DEFAULT_PROFILE].packages.provenance_need(subject(package));
    let found = ["npm:@corp/a@1.0.0", "npm:@corp/b@1.0.0", "npm:c@1.0.0"]
        .map(|package| need(package).map(|need| (need.is_required, need.repository)));
    assert_eq!(
        found,
        [
            Some((true, Some("https://code.test/corp/a"))),
            Some((true, Some("https://code.test/corp/all"))),
            None
        ]
    );
}

#[test]
fn a_bad_package_rule_is_an_error_that_says_what_to_write() {
    for (tables, expected) in [
        ("[packages]\ndeny = ['npm:a@^1']", "cargo:time@>=0.2"),
        ("[packages]\ndeny = ['npm:a@4']", "only part of a version"),
        ("[packages]\ndeny = ['gem:a']", "doesn't start with"),
        ("[packages]\nmin_age = 7", "7d"),
        ("[packages]\npublished_before = '01/03/2026'", "year first"),
        ("[packages.registries.npm]\nurl = 'https://me:secret@npm.test/'", "credential"),
        ("[packages.registries.npm]\nurl = 'https://npm.test/'\ncredential = 'nope'", "nope"),
        (
            "[[packages.files]]\nurl = 'https://a.test/x'\nhash = 'md5:00000000000000000000000000000000'",
            "weak_hashes",
        ),
    ] {
        let text = format!("version = 1\n{tables}");
        let shown = Policy::parse(&text).unwrap_err().render(&text, "outgate.toml");
        assert!(shown.contains(expected), "{shown}");
    }
}
