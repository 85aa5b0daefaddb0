//! Encodings, and where a secret under one is said to be.

use super::*;

#[test]
fn an_encoded_token_has_its_own_fingerprint_and_the_place_of_its_encoding() {
    let token = token();
    let (start, end) = token.split_at(10);
    let hex_with =
        |separator| Vec::from_iter(token.bytes().map(|byte| format!("{byte:02x}"))).join(separator);
    let spellings = [
        percent_encoded(&token),
        percent_encoded(&token).replace('%', "%2525"),
        token.replace('_', "%5F"),
        token.replace('_', "&#95;"),
        token.replace('_', "\\u005f"),
        token.bytes().map(|byte| format!("\\x{byte:02x}")).collect(),
        hex_with(""),
        hex_with(":"),
        hex_with(" ").to_uppercase(),
        format!("{start}\u{200b}{end}"),
        format!("{start}\x1b[0m\x1b[1;31m{end}"),
        format!("{start}\\u001b[39m{end}"),
        format!("{start}</w:t></w:r><w:r><w:rPr><w:b/></w:rPr><w:t xml:space=\"preserve\">{end}"),
        format!("{start}</t></r><r><t>{end}"),
        format!("{start}</a:t></a:r><a:r><a:t>{end}"),
    ];
    for spelling in spellings {
        let text = format!("{}<{spelling}>{}", "100% of the words ".repeat(20), " more".repeat(60));
        let found = Detector::builtin().find(text.as_bytes());
        let found =
            Vec::from_iter(found.iter().map(|it| (it.fingerprint().unwrap(), &text[it.range.clone()])));
        assert_eq!(found, [(fingerprint_of(token.as_bytes()), &spelling[..])]);
    }
}

#[test]
fn three_encodings_inside_each_other_are_undone() {
    let text = format!("key {} end", token());
    for layered in [
        percent_encoded(&STANDARD.encode(hex::encode(&text))),
        STANDARD.encode(STANDARD.encode(STANDARD.encode(&text))),
        hex::encode(STANDARD.encode(gzip(text.as_bytes()))),
    ] {
        assert_eq!(kinds(layered), ["github-token"]);
    }
}

#[test]
fn a_match_that_is_longer_than_a_window_is_taken_whole() {
    let long = 3 << 20;
    let lines = format!("{}\n", random(64)).repeat(long / 65);
    for secret in
        [format!("ghp_{}", random(long)), format!("-----BEGIN PGP {} BLOCK-----\n{lines}", "PRIVATE KEY")]
    {
        let text = format!("{} {} , and after it", "word ".repeat(200_000), secret.trim_end());
        let mut search = Detector::builtin().search(b"", usize::MAX);
        for piece in text.as_bytes().chunks(70_000) {
            search.feed(piece);
        }
        let ranges = Vec::from_iter(search.finish().into_iter().map(|hit| hit.range));
        assert_eq!(ranges.len(), 1);
        assert_eq!(ranges[0], 1_000_001..(text.len() - " , and after it".len()) as u64);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(16),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_mix_of_fragments_panics_or_leaves_a_plain_token(
        parts in prop::collection::vec(prop::sample::select(vec![
            "%", "%2", "%25", "%41", "\\", "\\u00", "\\n", "\\/", "&#", "x41;", "\x1b[", "1m", "</w:t>", "<w:t>", "\0",
            "a\0b\0c\0d\0", "é", "\u{200b}", "://", "me:", "@a", "password", "_key", "=", ": ", "\"", " ", "\n", "-u ",
            "--user ", "cookie: ", "0123456789abcdef", "QUJDREVGR0hJSktM", "H4sIAAAAAAAAA", "-----BEGIN PRIVATE KEY-----",
            "eyJ", ".", "sk-", "AKIA", "[redacted:", "]", "TOKEN",
        ]), 0..40),
    ) {
        let text = parts.concat().replace("TOKEN", &format!(" {} ", token()));
        let redacted = Detector::builtin().redact(&text);
        prop_assert!(!redacted.contains(&token()));
        is_redaction_of(&redacted, &text);
        for secret in redacted_secrets(&redacted) {
assert!(redacted.get(secret.range).is_some());
}
    }
}
