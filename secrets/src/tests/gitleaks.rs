//! Rules from a gitleaks configuration.

use super::*;

const CONFIGURATION: &str = r#"
title = "ours"

[extend]
useDefault = true

[[rules]]
id = "acme-key"
regex = '''(?i)(acme)[\w-.]{0,9}\s*=\s*([[:alnum:]]{12})'''
secretGroup = 2
entropy = 2.5
keywords = ["ACME"]
[[rules.allowlists]]
stopwords = ["Sample"]
[[rules.allowlists]]
condition = "AND"
paths = ['\.md$']
regexes = ['.']

[[rules]]
id = "generic-braces"
regex = '''\Qv1.\E{{([a-z]{8})}}'''

[[rules]]
id = "in-settings"
path = '\.ini$'
regex = 'pin \d{4}'

[[rules]]
id = "by-name-alone"
path = '\.p12$'

[allowlist]
paths = ['.*']
regexTarget = "line"
regexes = ['fixture']
"#;

#[test]
fn its_groups_entropy_keywords_and_allowlists_hold() {
    let (rules, extended) = read_gitleaks(CONFIGURATION).unwrap();
    assert_eq!((rules.len(), extended), (3, None));
    for rule in rules.iter() {
        rule.check().unwrap();
    }
    let detector = Detector::with_only(rules);
    let found = |name: &str, text: &str| {
        let findings = detector.find_in_file(text.as_bytes(), Some(name.as_bytes()));
        Vec::from_iter(
            findings.iter().map(|it| format!("{} {:?} {}", it.kind, it.confidence, &text[it.range.clone()])),
        )
    };
    assert_eq!(found("a.md", "Acme-id = q7Zr2LmX9vB4"), ["acme-key High q7Zr2LmX9vB4"]);
    assert_eq!(found("a", "v1.{{abcdefgh}} v1x{{abcdefgh}}"), ["generic-braces Low abcdefgh"]);
    assert_eq!(found("a.ini", "pin 1234"), ["in-settings High pin 1234"]);
    for clean in ["acme = aaaaaabbbbbb", "acme = SAMPLE9vB4q7", "acme = q7Zr2LmX9vB4 # fixture", "pin 1234"] {
        assert_eq!(found("a", clean), [""; 0], "{clean}");
    }
}

#[test]
fn a_fault_is_named() {
    let error = |text: &str| read_gitleaks(text).and_then(|(rules, _)| rules[0].check()).unwrap_err();
    assert!(error("[[rule]]\nid = 'a'\nregex = 'x'").contains("no [[rules]]"));
    assert!(error("[[rules]]\nid = 'a'\nregexp = 'x'").contains("`a` has neither"));
    assert!(error("title = 'a'\n[[rules]\n").contains("line 2"));
    assert!(error("[[rules]]\nid = 'a'\nregex = 'x'\nkeywords = 'x'").contains("keywords"));
    assert!(error("[[rules]]\nid = 'a'\nregex = 'x(?=y)'").contains("`a` has an expression"));
    assert!(error("[[rules]]\nid = 'a'\nregex = 'x'\nsecretGroup = 1").contains("no group 1"));
}
