//! Secrets that are known by their label or their place.

use super::*;
use crate::Confidence::{High, Low};

#[test]
fn a_password_is_found_by_its_place_and_only_its_value_is_taken() {
    let (key, long) = (random(24), random(40));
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
        ("Server=db.test;Pwd=<>;", "Tr0ub4dor!x", "password", Low),
        ("- name: API_TOKEN\n  value: <>\n", &key, "labelled-secret", Low),
        (r#"{"auths":{"r.test":{"auth":"<>"}}}"#, &long, "registry-login", Low),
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
