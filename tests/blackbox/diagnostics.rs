//! The diagnostics that `OUTGATE_LOG` turns on.

use serde_json::Value;

use crate::support::*;

/// What an `up` with these variables writes to standard error, while a sandbox sends a secret and escape codes.
fn log_of(variables: &[(&str, &str)]) -> String {
    let world = World::new();
    world.set_policy("[[fetch.allow]]\nhost = 'ok.test'\n");
    let mut command = world.command("up --json --sandbox s");
    command.envs(variables.iter().copied());
    let up = Up::start(command);
    assert_eq!(up.get("http://ok.test/").status, 200);
    assert_eq!(up.get(&format!("http://no.test/{}", token())).status, 403);
    up.raw("fetch", "GET http://no.test/\x1b[2J HTTP/1.1\r\nHost: no.test\r\n\r\n");
    up.look_up("no.test");
    up.stop();
    world.read("up.log")
}

#[test]
fn nothing_is_logged_by_default() {
    let log = log_of(&[]);
    assert!(!log.contains("INFO") && !log.contains("DEBUG") && !log.contains("confined"), "{log}");
}

#[test]
fn a_level_and_a_role_choose_what_is_logged() {
    let info = log_of(&[("OUTGATE_LOG", "info")]);
    assert!(info.contains("INFO  fetch-broker") && !info.contains("DEBUG"), "{info}");
    assert!(info.contains("sandbox.open") && info.contains("sandbox.pause"), "{info}");
    let one_role = log_of(&[("OUTGATE_LOG", "fetch-broker=debug")]);
    assert!(one_role.contains("reason=host-not-allowed why=\"no rule allows no.test\""), "{one_role}");
    assert!(!one_role.contains(" dns-resolver "), "{one_role}");
}

#[test]
fn every_role_logs_json_with_no_secret_and_no_escape_code() {
    let log = log_of(&[("OUTGATE_LOG", "trace"), ("OUTGATE_LOG_FORMAT", "json")]);
    let lines = log.lines().filter(|line| line.contains("\"level\""));
    let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    for role in ["launcher", "control", "dns-resolver", "pkg-broker", "fetch-broker", "upload-broker"] {
        assert!(lines.iter().any(|line| line["role"] == role), "{role} logged nothing: {log}");
    }
    assert!(lines.iter().all(|line| humantime::parse_rfc3339(line["time"].as_str().unwrap()).is_ok()));
    assert!(log.contains("no.test/"), "{log}");
    assert!(!log.contains(&token()) && !log.contains('\x1b'), "{log}");
}

#[test]
fn a_bad_setting_is_named() {
    let world = World::new();
    for (name, value, fix) in [
        ("OUTGATE_LOG", "loud", "give a level"),
        ("OUTGATE_LOG", "fetch=debug", "a role and its level"),
        ("OUTGATE_LOG", "control=", "give a level"),
        ("OUTGATE_LOG_FORMAT", "xml", "text or json"),
    ] {
        Ran::from(world.command("sandbox list").env(name, value).output().unwrap())
            .exits(2)
            .says(name)
            .says(fix);
    }
}

/// Without the function that build.rs adds, each process would measure the processor's jitter for 40 ms.
#[test]
fn the_binary_skips_jitter_entropy_with_no_variable_set() {
    let binary = std::fs::read(env!("CARGO_BIN_EXE_outgate")).unwrap();
    let symbols = binary.split(|byte| *byte == 0);
    let mut wrappers = symbols.filter(|symbol| symbol.starts_with(b"__wrap_aws_lc"));
    assert!(wrappers.any(|symbol| symbol.ends_with(b"CRYPTO_get_vm_ube_supported")));
}
