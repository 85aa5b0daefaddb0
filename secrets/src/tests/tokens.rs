//! Providers' tokens.

use std::collections::BTreeSet;

use regex_syntax::hir::{Class, Hir, HirKind};

use super::*;

/// Appends a random text that `shape` matches.
fn generate(shape: &Hir, rng: &mut TestRng, out: &mut Vec<u8>) {
    let mut below = |limit: usize| rng.next_u32() as usize % limit;
    match shape.kind() {
        HirKind::Literal(literal) => out.extend_from_slice(&literal.0),
        HirKind::Class(Class::Bytes(class)) => {
            let bytes =
                class.iter().flat_map(|range| range.start()..=range.end()).filter(u8::is_ascii_graphic);
            let bytes = Vec::from_iter(bytes);
            out.push(bytes[below(bytes.len())]);
        }
        HirKind::Repetition(repetition) => {
            let spare = repetition.max.map_or(24, |max| (max - repetition.min).min(24));
            for _ in 0..repetition.min as usize + below(spare as usize + 1) {
                generate(&repetition.sub, rng, out);
            }
        }
        HirKind::Concat(parts) => parts.iter().for_each(|part| generate(part, rng, out)),
        HirKind::Alternation(choices) => generate(&choices[below(choices.len())], rng, out),
        other => assert_eq!(*other, HirKind::Empty),
    }
}

/// So many tokens for each anchor of each rule, with their kind and the rule's flags.
fn samples(count: usize) -> Vec<(&'static str, Vec<&'static str>, String)> {
    let mut rng = rng();
    let mut samples = Vec::new();
    for line in crate::tokens::lines() {
        let (before, rest) = line[1].split_once('<').unwrap();
        let (anchors, after) = rest.split_once('>').unwrap();
        let parse = |part| {
            let mut parser = regex_syntax::ParserBuilder::new().unicode(false).utf8(false).build();
            parser.parse(&crate::tokens::expand(part)).unwrap()
        };
        let before = parse(before);
        let after = parse(after);
        for anchor in anchors.split('|').flat_map(|anchor| vec![anchor; count]) {
            assert!(anchor.len() >= 3, "{anchor}");
            let mut token = Vec::new();
            generate(&before, &mut rng, &mut token);
            token.extend(anchor.bytes());
            generate(&after, &mut rng, &mut token);
            samples.push((line[0], line[2..].to_vec(), String::from_utf8(token).unwrap()));
        }
    }
    samples
}

#[test]
fn the_table_has_over_200_kinds_and_only_known_flags() {
    let lines = Vec::from_iter(crate::tokens::lines());
    assert_eq!(crate::tokens::rules().count(), lines.len());
    assert!(BTreeSet::from_iter(lines.iter().map(|line| line[0])).len() > 200);
    for flag in lines.iter().flat_map(|line| &line[2..]) {
        assert!(["word", "low", "bearer", "url", "grant"].contains(flag), "{flag}");
    }
}

/// A random token can happen to look like words, or to have too few digits for a weak anchor.
#[test]
fn each_kind_is_found_whole_and_all_but_one_token_in_two_hundred() {
    let samples = samples(20);
    let mut missed = Vec::new();
    let mut named = BTreeSet::new();
    for (kind, _, token) in &samples {
        let text = format!("see \"{token}\" here");
        match &Detector::builtin().find(text.as_bytes())[..] {
            [finding] if finding.range == (5..5 + token.len()) => _ = named.insert(finding.kind.to_string()),
            _ => missed.push((kind, token)),
        }
    }
    assert!(missed.len() * 200 <= samples.len(), "{} of {}: {missed:#?}", missed.len(), samples.len());
    let unnamed =
        Vec::from_iter(samples.iter().map(|(kind, ..)| kind).filter(|kind| !named.contains(**kind)));
    assert!(unnamed.is_empty(), "{unnamed:?}");
}

#[test]
fn each_kind_is_found_under_each_encoding() {
    for (kind, _, token) in samples(1).into_iter().filter(|(_, _, token)| !kinds(token).is_empty()) {
        let text = format!("the value: {token}\n");
        let encoded = [
            STANDARD.encode(&text).into_bytes(),
            URL_SAFE.encode(gzip(text.as_bytes())).into_bytes(),
            hex::encode(&text).into_bytes(),
            percent_encoded(&text).into_bytes(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("\x1b[38;5;124m{token}\x1b[39m").into_bytes(),
        ];
        for (number, bytes) in encoded.iter().enumerate() {
            assert!(!kinds(bytes).is_empty(), "{kind} under encoding {number}: {token}");
        }
    }
}

#[test]
fn a_token_is_found_between_a_rows_other_values_and_in_a_pickle() {
    let letters = "qxZrALmXbvBcnKDtWecYfhDQfhGsiJpUaE";
    for token in
        [token(), format!("hf_{letters}"), format!("sk-{}", random(48)), format!("gsk_{}", random(52))]
    {
        assert_eq!(kinds(format!("\x04\x17\x57!alice{token}2026-01-01")).len(), 1, "{token}");
    }
    for (kind, _, token) in samples(1).into_iter().filter(|(_, _, token)| !kinds(token).is_empty()) {
        let pickle =
            [b"\x80\x04\x95\x8c\x03key\x94\x8c", &[token.len() as u8][..], token.as_bytes(), b"\x94s."]
                .concat();
        assert!(!kinds(pickle).is_empty(), "{kind}: {token}");
    }
}

#[test]
fn names_and_ids_that_resemble_tokens_are_not_found() {
    for text in [
        "task-admin-panel-redesign-2024-final",
        "task-0123456789abcdef0123456789abcdef",
        "sk-proj-my-feature-branch-for-issue-4021",
        "glpat-is-the-prefix-of-gitlab-tokens",
        "shf_SomeRatherLongCamelCaseNameOfAClassThatGoesOn",
        "cioDescribesTheChiefOfficersDutyNow",
        "MKVLAKIAGTRESDFGHIKLMNPQRSTVWY",
        "commit 3f9a0c61d2e4b7a85c90d1e2f3a4b5c6d7e8f901",
        "id=123e4567-e89b-42d3-a456-426614174000",
    ] {
        assert_eq!(kinds(text), [""; 0], "{text}");
    }
}

#[test]
fn a_placeholder_a_chance_match_and_the_id_in_a_signature_have_low_confidence() {
    let id = format!("AKIA{}", random(16).to_uppercase());
    let confidence = |text: String| Detector::builtin().find(text.as_bytes())[0].confidence;
    assert_eq!(confidence(format!("ghp_{}", "x".repeat(36))), Confidence::Low);
    assert_eq!(confidence(format!("Credential={id}/20260101/eu-west-1/s3/aws4_request")), Confidence::Low);
    assert_eq!(confidence(format!("cursor=Ab3sk-{}", random(40))), Confidence::Low);
    assert_eq!(confidence(format!("\x04\x17alicesk-{}", random(40))), Confidence::High);
    assert_eq!(confidence(format!("{id} # example, gitleaks:allow")), Confidence::High);
}

/// An upload of a picture must not be refused for a short anchor that its base64 happens to have.
#[test]
fn random_data_in_base64_has_no_token() {
    let mut bytes = vec![0; 12 << 20];
    rng().fill_bytes(&mut bytes);
    let wrapped = STANDARD.encode(&bytes).as_bytes().chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
    for text in [wrapped, URL_SAFE.encode(&bytes).into_bytes(), bytes] {
        assert_eq!(kinds(text), [""; 0]);
    }
}

#[test]
fn filler_words_and_the_key_id_of_a_signed_link_are_doubtful() {
    let key_id = format!("AKIA{}", random(16).to_uppercase());
    let filler = format!("API_KEY=sk-ant-api03-{}", "x".repeat(24));
    for text in [&filler, "ASIAPACIFICSOUTHEAST", &format!("/a?AWSAccessKeyId={key_id}&Signature=a")] {
        let found = Detector::builtin().find(text.as_bytes());
        assert!(found.iter().all(|finding| finding.confidence == Confidence::Low), "{text}");
    }
    assert_eq!(Detector::builtin().find(key_id.as_bytes())[0].confidence, Confidence::High);
}

#[test]
fn a_json_web_key_is_found_whole_if_it_is_private() {
    let public = format!(r#""x": "{}", "kty": "EC""#, random(43));
    let private = format!(r#"{public}, "d": "{}""#, random(43));
    let text = format!(r#"{{"keys": [{{{public}}}, {{{private}}}]}}"#);
    let found = Detector::builtin().find(text.as_bytes());
    assert_eq!(Vec::from_iter(found.iter().map(|finding| &text[finding.range.clone()])), [private]);
}
