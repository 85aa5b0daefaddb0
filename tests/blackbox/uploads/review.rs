//! Verdicts, `show`, redaction, rescans and purges.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use outgate_trace::sha256_hex;
use serde_json::json;

use super::*;

#[test]
fn each_upload_gets_a_verdict_that_is_signed_and_that_the_sandbox_never_hears() {
    let world = World::new();
    let up = world.up("[upload]\n[scan]\nmax_expanded = '1MB'");
    let files = [
        ("a", b"fine".to_vec()),
        ("b", tar_gz(&[("app/.env", &format!("\nKEY={}", token()))])),
        ("c", zip_of(&[("zeros", &"0".repeat(2_000_000))])),
    ];
    let put = |(name, bytes): &(&str, Vec<u8>)| s3(&up, &format!("PUT /diffs/{name}"), "", bytes);
    let shapes = files.each_ref().map(put).map(|answer| (answer.status, answer.body, answer.headers.len()));
    assert!(shapes.iter().all(|shape| *shape == shapes[0]));
    let look =
        || ["HEAD /diffs/b", "GET /diffs?list-type=2"].map(|line| format!("{:?}", s3(&up, line, "", "")));
    let before = look();

    assert_eq!(
        columns(&world, "name verdict type status"),
        ["a clean text quarantined", "b findings gzip quarantined", "c uninspected zip quarantined"]
    );
    world.outgate("artifacts reject box b").exits(0);
    assert_eq!(world.event("control", "findings")["detail"]["rules"], json!(["github-token"]));
    assert_eq!(look(), before);
    assert_eq!(up.open("upload").request("GET", "x", "/why", b"").unwrap().text(), "");
    up.stop();
    assert!(world.read("up.log").contains("\"artifacts\":{\"clean\":1,\"findings\":1,\"uninspected\":1}"));
    world.outgate("trace verify box").exits(0);
    world
        .outgate("artifacts show box b")
        .exits(0)
        .says("github-token: ghp_**** (40 bytes) at app/.env, line 2");
    world.outgate("artifacts show box c").exits(0).says("raise scan.max_expanded");
}

#[test]
fn a_preview_is_only_text_and_a_redacted_copy_is_a_new_artifact() {
    let world = World::new();
    let up = world.up("[upload]");
    let text = format!("\x1b[2Jone\r\n  verdict  clean\rforged\nkey {}\n", token());
    up.put("/logs/run.txt", text.as_bytes());
    up.put("/binary", b"\0\x01");
    up.put("/plain", b"nothing");
    let shown = world.outgate("artifacts show box logs/run.txt").exits(0).out;
    assert!(
        shown
            .ends_with("  | \\u{1b}[2Jone\n  |   verdict  clean\\rforged\n  | key [redacted:github-token]\n"),
        "{shown}"
    );
    let row = world.outgate("artifacts show box --json").exits(0).rows().remove(0);
    assert_eq!(row["findings"][0]["fingerprint"], sha256_hex(token().as_bytes())[..12]);
    assert!(!format!("{shown}{row}").contains(&token()));

    let expected = text.replace(&token(), "[redacted:github-token]");
    for _ in 0..2 {
        let copy = world.outgate("artifacts redact box logs/run.txt --json").exits(0).rows().remove(0);
        assert_eq!(
            ["name", "sha256", "redacted_from", "verdict"].map(|field| copy[field].as_str().unwrap()),
            [
                "logs/run.redacted.txt",
                &sha256_hex(expected.as_bytes()),
                &sha256_hex(text.as_bytes()),
                "clean"
            ]
        );
    }
    world.outgate("artifacts redact box binary").exits(2).says("only a text file");
    world.outgate("artifacts redact box plain").exits(1).says("no copy was made");
    up.stop();
    drop(world.up("[upload]"));
    assert_eq!(columns(&world, "verdict"), ["findings", "clean", "clean", "clean"]);
    world.outgate("artifacts release box logs/run.redacted.txt --to out").exits(0);
    assert_eq!(world.read("out/logs_run.redacted.txt"), expected);
}

#[test]
fn a_late_scan_is_under_the_sandboxs_own_policy_until_a_rescan() {
    let world = World::new();
    let up = world.up("[upload]\n[scan.patterns]\nticket = 'ACME-[0-9]+'");
    // The broker serves only once `control` has told it to, which may be after `up` says that it is ready.
    up.open("upload").request("GET", "upload.outgate.internal", "/why", b"").unwrap();
    kill(up.pid("control"), rustix::process::Signal::STOP);
    up.put("/a", b"ACME-1234 BETA-5678");
    world.set_policy("[upload]\n[scan.patterns]\nother = 'BETA-[0-9]+'");
    world.outgate("artifacts show box").exits(0).says("ticket: AC****").says("| [redacted:ticket] BETA-5678");
    kill(up.pid("control"), rustix::process::Signal::CONT);
    up.stop();
    world.outgate("artifacts rescan box").exits(1).says("findings");
    world.outgate("artifacts show box").exits(0).says("| ACME-1234 [redacted:other]");
    world.set_policy("");
    world.outgate("artifacts rescan box").exits(2).says("--policy");
}

#[test]
fn a_clamd_that_is_missing_silent_or_over_its_limit_leaves_a_file_uninspected() {
    let world = World::new();
    let up = world.up("[upload]\n[scan]\nclamd = './clamd.sock'\ntimeout = '3s'");
    up.put("/a", b"text");
    up.stop();
    assert_eq!(columns(&world, "verdict"), ["uninspected"]);
    world.outgate("artifacts show box").says("clamd can't be reached");

    let listener = UnixListener::bind(world.path("clamd.sock")).unwrap();
    let answers = [
        ("INSTREAM size limit exceeded. ERROR\0", "raise StreamMaxLength"),
        ("stream: Heuristics.Limits.Exceeded.MaxFileSize FOUND\0", "one of its limits"),
        ("", "raise scan.timeout"),
        ("stream: OK\0", "clean (read by clamd too)"),
    ];
    for (answer, shown) in answers {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut stream = listener.accept().unwrap().0;
                let mut request = [0; 22];
                stream.read_exact(&mut request).unwrap();
                assert_eq!(&request, b"zINSTREAM\0\0\0\0\x04text\0\0\0\0");
                if answer.is_empty() { stream.read(&mut request) } else { stream.write(answer.as_bytes()) }
                    .unwrap();
            });
            world.outgate("artifacts rescan box").exits(i32::from(!shown.starts_with("clean")));
        });
        world.outgate("artifacts show box").says(shown);
    }
}

#[test]
fn a_scan_runs_in_a_confined_worker_whose_death_is_never_clean() {
    let world = World::new();
    let listener = UnixListener::bind(world.path("clamd.sock")).unwrap();
    let up = world.up("[upload]\n[scan]\nclamd = './clamd.sock'");
    up.put("/a", b"text");
    let mut held = listener.accept().unwrap().0;
    held.read_exact(&mut [0; 22]).unwrap();
    let threads = entries(format!("/proc/{}/task", up.pid("control")));
    let children: String =
        threads.iter().map(|thread| fs::read_to_string(thread.join("children")).unwrap()).collect();
    let status = |pid: &str| fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let worker = children.split_whitespace().find(|pid| status(pid).contains("artifact-worker")).unwrap();
    assert!(["Seccomp:\t2", "CapEff:\t0000000000000000"].iter().all(|line| status(worker).contains(line)));
    kill(worker.parse().unwrap(), rustix::process::Signal::KILL);
    world.event("control", "uninspected");
    world.outgate("artifacts show box").says("the worker died");
}

#[test]
fn purge_removes_files_and_keeps_records() {
    let world = World::new();
    let up = world.up("[upload]");
    for (name, body) in [("/a", "same"), ("/twin", "same"), ("/b", "other")] {
        up.put(name, body.as_bytes());
    }
    world.outgate("artifacts purge").exits(2);
    world.outgate("artifacts purge --older-than 30").exits(2).says("30d");
    world.outgate("artifacts purge --expired").exits(0).says("0 artifacts purged");
    world.outgate("artifacts purge --older-than 1h").exits(0).says("0 artifacts purged");
    world.outgate("artifacts purge box a --note leaked").exits(0).says("2 artifacts purged (4 B)");
    assert_eq!(world.stored("artifacts/files"), [sha256_hex(b"other")]);
    world.outgate("artifacts release box twin --to out --force").exits(1).says("has been purged");
    world.outgate("artifacts show box a").exits(0).says("uid").says(": leaked");

    up.put("/again", b"same");
    assert_eq!(
        columns(&world, "name status"),
        ["a purged", "twin purged", "b quarantined", "again quarantined"]
    );
    up.stop();
    world.outgate("artifacts purge --older-than 1ms").exits(0).says("2 artifacts purged");
    assert_eq!(world.stored("artifacts/files"), [""; 0]);
    world.outgate("trace verify box").exits(0);
}

#[test]
fn retention_is_each_sandboxs_own_and_is_applied_by_the_next_start() {
    let world = World::new();
    let up = world.up("[upload]\n[artifacts]\nretention = '1s'");
    up.put("/brief", b"brief");
    up.stop();
    let start = |id: &str| {
        world.set_policy("[upload]\n[artifacts]\nretention = '30d'");
        Up::start(world.command(&format!("up --json --sandbox {id}")))
    };
    start("other").put("/kept", b"kept");
    let mut number = 0;
    eventually("the purge", || {
        number += 1;
        start(&format!("later{number}")).stop();
        (world.stored("artifacts/files") == [sha256_hex(b"kept")]).then_some(())
    });
    world.outgate("artifacts show box").exits(0).says("by policy (artifacts.retention)");
}

#[test]
fn local_files_are_scanned_like_uploads() {
    let world = World::new();
    world.write("tree/a/.env", token());
    world.write("tree/b.txt", "fine");
    world
        .outgate("artifacts scan tree")
        .exits(1)
        .says("tree/a/.env: findings")
        .says("2 files: 1 clean, 0 uninspected, 1 with 1 finding");
    world.outgate("artifacts scan tree/b.txt").exits(0);
    world.outgate("artifacts scan missing").exits(2).says("missing can't be read");
    world.set_policy("[upload]\ntypes_by_kind = { downloads = ['image'] }");
    world.outgate("artifacts scan tree/b.txt --kind downloads").exits(1).says("type-not-allowed: text");
}

#[test]
fn a_secret_in_a_name_is_masked_wherever_the_name_is_shown() {
    let world = World::new();
    let up = world.up("[upload]");
    up.put(&format!("/{}.txt", token()), b"fine");
    up.stop();
    for command in [
        "artifacts list",
        "artifacts list box --json",
        "artifacts show box",
        "trace show box",
        "artifacts release box --force --to out",
    ] {
        assert!(!world.outgate(command).exits(0).says("redacted").out.contains(&token()), "{command}");
    }
    world.outgate(&format!("artifacts redact box {}", sha256_hex(b"fine"))).exits(1).says("no copy was made");
    assert_eq!(world.outgate("artifacts list").exits(0).out, "", "nothing waits for review any more");
}

#[test]
fn control_never_overrules_a_reviewers_rescan() {
    let world = World::new();
    let policy = "[upload]\nauto_release = { diffs = 'out' }\n[artifacts.destinations.out]\nfolder = 'out'\n";
    let up = world.up(policy);
    kill(up.pid("control"), rustix::process::Signal::STOP);
    up.put("/diffs/a", b"BETA-5678");
    world.set_policy(&format!("{policy}[scan.patterns]\nnew = 'BETA-[0-9]+'"));
    world.outgate("artifacts rescan box").exits(1);
    kill(up.pid("control"), rustix::process::Signal::CONT);
    up.stop();
    assert_eq!(columns(&world, "verdict status"), ["findings quarantined"]);
}
