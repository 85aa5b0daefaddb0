//! Finding, masking and redacting secrets.

use super::*;

#[test]
fn each_providers_token_is_found_and_masked() {
    let scanner = scanner("");
    let hex = |length| "0123456789abcdef".repeat(4)[..length].to_owned();
    let tokens = [
        ("age-key", format!("AGE-SECRET-KEY-1{}", random(58).to_uppercase())),
        ("anthropic-key", format!("sk-ant-api03-{}", random(90))),
        ("aws-access-key", format!("AKIA{}", "A".repeat(16))),
        ("aws-secret-key", format!("SECRET_ACCESS_KEY=\"{}", random(40))),
        ("azure-storage-key", format!("AccountKey={}==", random(86))),
        ("databricks-token", format!("dapi{}", hex(32))),
        ("digitalocean-token", format!("dop_v1_{}", hex(64))),
        ("docker-token", format!("dckr_pat_{}", random(27))),
        ("github-token", token()),
        ("github-fine-grained-token", format!("github_pat_{}_{}", random(22), random(59))),
        ("gitlab-token", format!("glpat-{}", random(20))),
        ("google-key", format!("AIzaSy{}", random(33))),
        ("google-token", format!("ya29.{}", random(60))),
        ("groq-key", format!("gsk_{}", random(52))),
        ("huggingface-token", format!("hf_{}", random(34))),
        ("jwt", format!("eyJ{0}.eyJ{0}.{0}", random(30))),
        ("npm-token", format!("npm_{}", random(36))),
        ("openai-key", format!("sk-proj-{}", random(80))),
        ("openai-key", format!("sk-{}", random(48))),
        ("openrouter-key", format!("sk-or-v1-{}", hex(64))),
        ("pypi-token", format!("pypi-AgE{}", random(90))),
        ("sendgrid-key", format!("SG.{}.{}", random(22), random(43))),
        ("shopify-token", format!("shpat_{}", hex(32))),
        ("slack-token", format!("xoxb-1234567890-{}", random(24))),
        ("slack-webhook", format!("/services/T{0}/B{0}/{1}", "01234567", random(24))),
        ("stripe-key", format!("sk_live_{}", random(24))),
        ("tailscale-key", format!("tskey-auth-{}", random(40))),
        ("vault-token", format!("hvs.{}", random(90))),
        ("private-key", pem()),
        ("private-key", pem().replace('\n', "\\n")),
    ];
    for (rule, token) in tokens {
        let text = format!("first\n# outgate:allow gitleaks:allow example\n\"x\\n{token}\" # nosec\n");
        let report = scanner.scan(&subject("a.png"), &contents(text.as_bytes()), None);
        assert_eq!(found(&report), [format!("{rule} at line 3")]);
        assert!(!format!("{report:?}").contains(&token[token.len() - 16..]), "{report:?}");
    }
}

#[test]
fn what_only_resembles_a_token_is_clean() {
    let header = pem().lines().next().unwrap().to_owned();
    let text = format!(
        "task-admin-panel-redesign-2024-final task-0123456789abcdef0123456789abcdef\n\
         MKVLAKIAGTRESDFGHIKLMNPQRSTVWY AAAAAKIAAAAAAAAAAAAAAAAAAAAAAA\nconst HEADER: &str = \"{header}\";\n"
    );
    assert_eq!(scan(text).verdict(), Verdict::Clean);
    assert_eq!(scan("").verdict(), Verdict::Clean);
}

#[test]
fn a_real_private_key_is_found_in_der_and_only_once_in_pem() {
    use aws_lc_rs::encoding::AsDer;
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair};
    let random = aws_lc_rs::rand::SystemRandom::new();
    let rsa = aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap().as_der().unwrap();
    let curve = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &random).unwrap();
    let edwards = Ed25519KeyPair::generate_pkcs8v1(&random).unwrap();
    for der in [rsa.as_ref(), curve.as_ref(), edwards.as_ref()] {
        let bare = STANDARD.encode(der);
        let label = "PRIVATE KEY";
        let pem = format!("-----BEGIN {label}-----\n{bare}\n-----END {label}-----\n");
        for form in [der, bare.as_bytes(), pem.as_bytes()] {
            assert_eq!(
                Vec::from_iter(scan(form).findings.iter().map(|finding| &finding.rule)),
                ["private-key"]
            );
        }
        assert!(redacted(&bare).len() < 40, "{}", redacted(&bare));
    }
}

#[test]
fn a_pattern_of_the_policy_is_found_in_every_encoding_and_in_a_name() {
    let scanner = scanner("[scan.patterns]\nticket = '(?i)acme-\\d{8}'");
    let utf16: Vec<u8> = "\u{feff}one\nACME-12345678".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let twice = STANDARD.encode(STANDARD.encode("id: ACME-12345678"));
    for (name, bytes, place) in [
        ("a", &b"x ACME-12345678"[..], "line 1"),
        ("a", &utf16, "line 2, in UTF-16"),
        ("a", twice.as_bytes(), "line 1, in base64"),
        ("acme-12345678.txt", b"", "its name"),
    ] {
        let report = scanner.scan(&subject(name), &contents(bytes), None);
        assert_eq!(found(&report), [format!("ticket at {place}")]);
        assert_eq!(report.findings[0].fingerprint, None, "a digest would give so short a secret away");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_wrapped_token_is_found_and_redacted_wherever_it_lies(
        before in 0..90usize,
        lead in "[a-z/]{0,7}",
        to_the_windows_edge in 0..200usize,
        url_safe: bool,
        line_break in prop::sample::select(vec!["", "\n", "\r\n    ", "\\n"]),
    ) {
        let plain = format!("{} {} ?>", "?".repeat(before), token());
        let encoded = if url_safe { URL_SAFE_NO_PAD.encode(plain) } else { STANDARD.encode(plain) };
        let lines: Vec<_> = encoded.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        let filler = "\n".repeat((1 << 20) - outgate_secrets::WINDOW_OVERLAP - to_the_windows_edge);
        let text = format!("{filler}{lead}{} end{}", lines.join(line_break), " ".repeat(40 << 10));
        prop_assert_eq!(scan(&text).findings.len(), 1);
        let copy = redacted(&text);
        prop_assert!(copy.starts_with(&(filler + &lead)) && copy.contains(" end"));
        prop_assert!(copy.len() <= text.len() + "[redacted:github-token]".len() - token().len() * 4 / 3);
        prop_assert_eq!(scan(copy).verdict(), Verdict::Clean);
    }

    #[test]
    fn a_damaged_archive_with_a_token_never_panics_or_passes(at: prop::sample::Index, byte: u8, cut: bool) {
        let inner = zip_of(Deflated, &[("a", &config()), ("b", &config())]);
        for mut bytes in [gzip(&tar_with("z", &inner)), inner] {
            // Without its magic number it is only random bytes.
            let at = 4 + at.index(bytes.len() - 4);
            if cut { bytes.truncate(at) } else { bytes[at] = byte }
            prop_assert_ne!(scan(bytes).verdict(), Verdict::Clean);
        }
    }
}

#[test]
fn findings_are_capped_but_a_redacted_copy_loses_them_all() {
    let text = format!("a {} b\n", token()).repeat(300) + &pem();
    let report = scan(&text);
    assert_eq!((report.findings.len(), report.more_findings), (100, true));
    assert_eq!(
        redacted(&text),
        "a [redacted:github-token] b\n".repeat(300) + "[redacted:private-key]-----END RSA PRIVATE KEY-----\n"
    );
}

#[test]
fn a_preview_shows_no_part_of_a_token_at_its_edge() {
    let text = format!("{}\n{}\n", "x".repeat((8 << 10) - 20), token());
    let preview = scanner("").preview(&contents(text.as_bytes())).unwrap();
    assert_eq!(
        (preview.lines[0].chars().count(), preview.lines[1].as_str(), preview.is_cut),
        (201, "[redacted:github-token]", true)
    );
}

#[test]
fn no_line_of_a_key_survives_whatever_stands_between_them() {
    use aws_lc_rs::encoding::AsDer;
    let der = aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap().as_der().unwrap();
    let encoded = STANDARD.encode(der.as_ref());
    let body: Vec<_> = encoded.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap()).collect();
    let label = "PRIVATE KEY";
    let whole = format!("-----BEGIN {label}-----\n{}\n-----END {label}-----", body.join("\n"));
    let cut_off = format!("{}\n{}{whole}", &pem()[..100], "words\n".repeat(5400));
    for text in [whole.clone(), body.join("\n"), cut_off, pem()] {
        for between in ["<br>", "\x1b[m\n\x1b[32m+\x1b[m\x1b[32m", "&#10;", "\" >> key\necho \"", "%0A"] {
            let copy = redacted(&text.replace('\n', between));
            let mut lines = body.iter().copied().filter(|line| line.len() == 64);
            assert!(!lines.any(|line| copy.contains(&line[40..])) && !copy.contains(&random(64)), "{copy}");
        }
    }
}

#[test]
fn redaction_takes_a_secret_and_its_neighbour_but_not_its_label() {
    let id = format!("AKIA{}", random(16).to_uppercase());
    let secret = random(40);
    assert_eq!(
        redacted(&format!("{id},{secret}\n")),
        "[redacted:aws-access-key],[redacted:aws-secret-key]\n"
    );
    assert_eq!(
        redacted(&format!("\"SecretAccessKey\": \"{secret}\"")),
        "\"SecretAccessKey\": \"[redacted:aws-secret-key]\""
    );
    assert_eq!(redacted(&token().repeat(4)), "[redacted:github-token]");
}

#[test]
fn base64_is_followed_through_a_diff_or_a_comment() {
    let encoded = STANDARD.encode(format!("{} {}", "?".repeat(30), token()));
    for (start, width) in [("+", 76), ("-  ", 64), ("# ", 32), ("/// ", 64), ("+> ", 60)] {
        let lines = encoded
            .as_bytes()
            .chunks(width)
            .map(|line| format!("{start}{}\n", String::from_utf8_lossy(line)));
        assert_eq!(
            found(&scan(String::from_iter(lines))),
            [format!("github-token at line {}, in base64", 1 + 41 / width)]
        );
    }
    let followed = STANDARD.encode(format!("{} hf_{}", "?".repeat(19), random(34))) + "\nabcd";
    assert_eq!(scan(followed).verdict(), Verdict::Findings);
}

#[test]
fn a_key_is_followed_through_a_log_and_the_text_after_it_stays() {
    let log = |text: &str| {
        String::from_iter(
            text.lines().map(|line| format!("{{\"at\":\"{}\",\"line\":\"{line}\"}}\n", "x ".repeat(99))),
        )
    };
    let wrapped = STANDARD.encode(pem());
    let after = "compiled /home/user/project/src/file.c creationTimestamp\n".repeat(50);
    let in_lines = Vec::from_iter(wrapped.as_bytes().chunks(76).map(String::from_utf8_lossy)).join("\n");
    for key in [
        log(&pem()[..300]),
        log(&in_lines),
        format!("KEY={wrapped}\n"),
        format!("{in_lines}\n"),
        pem()[..227].to_owned(),
    ] {
        let copy = redacted(&(key + &after));
        assert!(copy.ends_with(&after) && !copy.contains(&random(64)), "{copy}");
        assert!(in_lines.lines().take(5).skip(1).all(|line| !copy.contains(line)), "{copy}");
    }
    let header = pem().lines().next().unwrap().to_owned();
    assert_eq!(scan(format!("HEAD = \"{header}\"\nSHA = \"{}\"", "0a".repeat(32))).verdict(), Verdict::Clean);
}
