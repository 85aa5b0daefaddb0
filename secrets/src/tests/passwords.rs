//! Secrets that are known by their label or their place.

use super::*;
use crate::Confidence::{High, Low};

#[test]
fn a_password_is_found_by_its_place_and_only_its_value_is_taken() {
    let key = random(24);
    let long = random(40);
    let cases = [
        ("postgres://app:<>@db.test/app", &key[..], "url-password", High),
        ("redis://:<>@cache.test", "Summer2026!", "url-password", High),
        ("amqp://guest:<>@queue.test", "rabbits", "url-password", Low),
        ("machine code.test login me password <>\n", &key, "netrc-password", High),
        ("machine code.test\n  password <>\n  login me", &key, "netrc-password", High),
        ("> Authorization: Bearer <>\r\n", &long, "authorization-header", Low),
        (r#"{"Authorization": "Basic <>"}"#, "bWU6aHVudGVyMjAyNg==", "authorization-header", Low),
        ("Cookie: <>\r\n", "theme=dark; sid=8f3a9c1d7e5b2046a8c9d0e1", "cookie-header", Low),
        ("X-Api-Key: <>\r\n", &key, "labelled-secret", Low),
        ("A=1\nDB_PASSWORD=<>\n", &key, "password", High),
        ("export SECRET_KEY='<>'\n", &long, "labelled-secret", High),
        ("SMTP_PASS=<>", "correct-horse-battery", "password", Low),
        ("user=me&password=<>&go=1", "Summer2026", "password", Low),
        ("  password: <>\n", "hunter2hunter2", "password", Low),
        (r#"{\"client_secret\": \"<>\"}"#, &key, "labelled-secret", Low),
        ("<password><></password>", "Tr0ub4dor!x", "password", Low),
        ("Server=db.test;Pwd=<>;", "Tr0ub4dor!x", "password", High),
        ("Server=db.test;Password=<>;User ID=sa", "Xk9mQ2vL(p7wRt4Zn", "password", High),
        ("jdbc:postgresql://db.test/app?user=me&password=<>&ssl=true", &key, "password", High),
        ("host=db.test user=me password=<> dbname=app", &key, "password", High),
        ("db.test:5432:app:me:<>\n", &key, "password", High),
        ("machine code.test password <>\n", &key, "netrc-password", High),
        ("machine code.test login me password \"<>\"", "Xk9mQ2vL p7wRt4Zn", "netrc-password", High),
        ("postgres://app:<>@localhost/app", "Summer2026!", "url-password", Low),
        ("postgres://app:<>@db.test/app", "password123", "url-password", Low),
        ("password: <>\n", "Xk9mQ2vL&p7wRt4Zn", "password", Low),
        ("DB_PASSWORD=\"<>\"\n", "Xk9mQ2vLp7'wRt4Zn \\\"Tail99", "password", High),
        ("SECRET_KEY=<>\n", "Xk9m!Q2vLp7wRt4Zn8a&(Tail99$zz#qq)", "labelled-secret", High),
        ("SECRET_KEY='<>'\n", "x9m2$(vlp7wrt4zn8a&ab=tail99%(zz#qq", "labelled-secret", High),
        ("postgres://app:<>@db.test/app", "Xk9mQ2/vLp7wRt4Zn+A==", "url-password", High),
        ("mysqldump -u root -P3306 -p<> app", "Summer2026!", "password", Low),
        ("MISTRAL_KEY=<>\n", &long, "labelled-secret", Low),
        ("user=me&password=<>", "correcthorsebattery", "password", Low),
        ("- name: API_TOKEN\n  value: <>\n", &key, "labelled-secret", Low),
        (r#"{"auths":{"r.test":{"auth":"<>"}}}"#, &long, "registry-login", High),
        ("//npm.test/:_authToken=<>", &key, "labelled-secret", Low),
        ("mysql --password <> db", "made-up-words-93", "password", Low),
        ("curl -u me:<> https://a.test", "Summer2026!", "password", Low),
        ("aws configure set aws_secret_access_key <>", &long, "aws-secret-key", High),
    ];
    for (template, value, kind, confidence) in cases {
        let text = template.replace("<>", value);
        let found = Detector::builtin().find(text.as_bytes());
        let found =
            Vec::from_iter(found.iter().map(|it| (&*it.kind, it.confidence, &text[it.range.clone()])));
        assert_eq!(found, [(kind, confidence, value)], "{text}");
    }
}

#[test]
fn a_variable_is_one_whatever_its_name_contains_and_whatever_starts_its_line() {
    let names = "PASSWORD PGPASSWORD TOKEN NEXTAUTH_SECRET PAGERDUTY_TOKEN CURSOR_API_KEY RSYNC_PASSWORD REPUBLIC_PASSWORD";
    for name in names.split(' ') {
        for start in ["", "\u{feff}", "  ", "  - ", "@@\n+", "@@\n-", "declare -x ", "{\"content\":\"", "c="]
        {
            let text = format!("{start}{name}={}\n", random(24));
            let found = Detector::builtin().find(text.as_bytes());
            assert_eq!(Vec::from_iter(found.iter().map(|finding| finding.confidence)), [High], "{text}");
        }
    }
}

#[test]
fn a_labelled_password_is_found_in_a_pickle_of_either_protocol() {
    let four = b"\x80\x04}\x94\x8c\x08password\x94\x8c\x0bTr0ub4dor!x\x94s.";
    let two = b"\x80\x02}q\x00X\x08\0\0\0passwordq\x01X\x0b\0\0\0Tr0ub4dor!xq\x02s.";
    for pickle in [&four[..], two] {
        assert_eq!(&pickle[Detector::builtin().find(pickle)[0].range.clone()], b"Tr0ub4dor!x");
    }
}

#[test]
fn code_and_manuals_that_only_name_a_secret_are_clean() {
    for text in [
        "let password = self.read_password(prompt)?;",
        "password: Option<String>,",
        "pub const InheritPrivateKey: X509RequestInheritOptions = 3;",
        "    pub Token: D3DKMT_PRESENTHISTORYTOKEN_0,\n",
        "token = config.auth.access_token_v2",
        "DB_PASSWORD=${DB_PASSWORD}",
        "DB_PASSWORD=changeme",
        "API_KEY=<your-api-key-here>",
        "password: \"{{ vault_password }}\"",
        "\"password\": \"Password\", \"reset_password\": \"Reset your password\"",
        "postgres://user:password@localhost/db",
        "https://a.test:8080/@scope/name",
        "SECRET_KEY=base64.b64decode(encoded)",
        "USDC_TOKEN=0xa0b86991c6218b36c1d19d4a2e9eb0ce3606eb48",
        "ENV GPG_KEY=A035C8C19219BA821ECEA86B64E628F8D684696D",
        "uses: docker://golang:1.22rc1-bookworm@sha256:3f9a0c61d2e4",
        "https://a.test:8080/Xk9mQ2vLp7wRt4Zn@2x.png",
        "mysql -u root -p app; cc -pedantic-errors",
        "PWD=/home/me/project-2026",
        "secret_file = \"/run/secrets/a1b2c3d4e5f6a7b8\"",
        "next_page_token=CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA",
        "public_key: q7Zr2LmX9vB4nK6tW1cY8hD3",
        "Authorization: Bearer outgate-placeholder",
        "the machine learning password reset",
        "use the --password option",
        "docker run -u 1000:1000 image",
    ] {
        assert_eq!(kinds(text), [""; 0], "{text}");
    }
}

#[test]
fn a_short_password_gets_no_fingerprint_and_a_redacted_text_stays_as_it_is() {
    let text = format!("DB_PASSWORD=Summer2026 https://me:{}@a.test {}", random(24), token());
    let redacted = Detector::builtin().redact(&text);
    let [url, github] = [random(24), token()].map(|value| fingerprint_of(value.as_bytes()));
    assert_eq!(
        redacted,
        format!("DB_PASSWORD=[redacted:password] https://me:[redacted:{url}]@a.test ghp_[redacted:{github}]")
    );
    assert_eq!(Detector::builtin().redact(&redacted), redacted);
}
