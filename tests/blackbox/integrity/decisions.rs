//! What is decided after the seal is signed, exported and obeyed.

use super::*;

fn actions(world: &World) -> Vec<String> {
    let rows = world.outgate("trace decisions box --json").exits(0).rows();
    rows.iter().map(|row| row["action"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn releases_rejections_and_purges_are_signed_after_the_seal_and_exported() {
    let world = World::new();
    let up = world.up("[upload]");
    up.put("/leak", token().as_bytes());
    world.close("box");
    world.outgate("artifacts release box --force --note marker-of-the-release --to out").exits(0);
    world.outgate("artifacts redact box leak").exits(0);
    world.outgate("artifacts reject box leak --note marker-of-the-rejection").exits(0);
    world.outgate("artifacts purge box leak").exits(0);
    assert_eq!(actions(&world), ["scan", "release", "release-end", "redact", "scan", "reject", "purge"]);
    world.outgate("trace verify box").exits(0).says("7 decisions");
    assert_eq!(verify_export(&world, "box"), 0);
    assert!(
        ["release", "rejection"]
            .iter()
            .all(|what| world.read("out.bundle").contains(&format!("marker-of-the-{what}")))
    );
    assert!(!world.read("out.bundle").contains(&token()));
}

#[test]
fn a_release_obeys_the_signed_verdict_and_no_row() {
    let world = World::new();
    let up = world.up("[upload]");
    up.put("/leak", token().as_bytes());
    up.put("/unwanted", b"clean");
    world.close("box");
    for row in world.outgate("artifacts list box --json").rows() {
        let forged = [&row["id"], &row["sha256"], &row["policy"]]
            .map(|value| value.as_str().unwrap_or_default().to_owned());
        database(&world).execute("INSERT INTO scans VALUES ('box', ?, ?, ?, '2999', '{}')", forged).unwrap();
    }
    world.outgate("artifacts release box leak --to out").exits(1).says("findings");

    let before = world.read("state/decisions/box.jsonl");
    world.outgate("artifacts reject box unwanted").exits(0);
    world.write("state/decisions/box.jsonl", before);
    world.outgate("artifacts release box unwanted --to out").exits(1).says("doesn't verify");
    assert!(entries(world.path("out")).is_empty());
}

#[test]
fn an_answer_that_comes_after_the_close_is_signed() {
    let world = World::new();
    let up = world.up("[upload]\napproval = ['diffs']\nauto_release = { diffs = 'out' }\n[artifacts.destinations.out]\nfolder = 'out'");
    up.put("/diffs/a", b"+a");
    up.put("/diffs/b", b"+b");
    world.close("box");
    world.outgate(&format!("approvals approve {}", question_id(&world))).exits(0);
    world.outgate(&format!("approvals deny {} --note unwanted", question_id(&world))).exits(0);
    assert_eq!(actions(&world)[2..], ["release", "release-end", "answer", "answer"]);
    world.outgate("trace decisions box").says("denied").says("unwanted");
    world.outgate("trace verify box").exits(0);
    database(&world).execute("UPDATE approvals SET status = 'approved'", []).unwrap();
    world.outgate("trace verify box").exits(1).says("differs from the signed one");
}

#[test]
fn an_accepted_change_is_signed_with_a_key_that_is_kept_elsewhere() {
    let world = World::new();
    world.write("../key.pem", outgate_trace::SigningKey::generate_pem().unwrap());
    let pin = |version: &str| {
        world.write("requirements.txt", format!("a=={version} --hash=sha256:{}\n", "0".repeat(64)))
    };
    pin("1");
    let _up = world.appliance(&format!("[trace]\nsigning_key = '../key.pem'\n{REGISTRIES}"));
    world.open(1, "box --lockfile requirements.txt");
    pin("2");
    world.close("box");
    fs::remove_file(world.path("outgate.toml")).unwrap();
    world.outgate("pkg accept requirements.txt").exits(0);
    assert_eq!(actions(&world), ["accept"]);
    world.outgate("trace verify box").exits(0).says("name yours with --key");
}

#[test]
fn a_grant_that_is_only_a_row_opens_nothing_after_a_restart() {
    let world = World::new();
    let mut up = world.up(&format!("{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'"));
    up.get("http://ok.test/");
    question_id(&world);
    database(&world).execute("UPDATE approvals SET status = 'approved'", []).unwrap();
    up.crash("control");
    assert_eq!((up.get("http://ok.test/").status, world.origin.connections()), (403, 0));
}

#[test]
fn a_restart_neither_signs_an_edited_row_nor_lets_it_undo_a_signed_revocation() {
    let world = World::new();
    let policy = format!(
        "{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'
        [upload]\napproval = ['diffs']\nauto_release = {{ diffs = 'out' }}\n[artifacts.destinations.out]\nfolder = 'out'"
    );
    let up = world.up(&policy);
    up.get("http://ok.test/");
    let grant = question_id(&world);
    world.outgate(&format!("approvals approve {grant}")).exits(0);
    up.put("/diffs/a", b"+a");
    up.stop();
    world.outgate(&format!("approvals revoke {grant}")).exits(0);
    database(&world).execute("UPDATE approvals SET status = 'approved', operator = 'forger'", []).unwrap();

    let up = world.up(&policy);
    assert_eq!((up.get("http://ok.test/").status, world.origin.connections()), (403, 0));
    let receipt = world.close("box");
    assert_eq!(
        json!([receipt["artifacts"][0]["released"], receipt["grants"][0]["status"]]),
        json!([false, "revoked"])
    );
    assert!(!receipt.to_string().contains("forger"));
    world.outgate("trace verify box").exits(1).says("differs from the signed one");
}

#[test]
fn a_sandbox_whose_decisions_are_removed_is_refused() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}[upload]"));
    up.put("/a", b"a");
    world.event("control", "clean");
    fs::remove_file(world.path("state/decisions/box.jsonl")).unwrap();
    world.event("control", "evidence-lost");
    world.outgate("sandbox close box").exits(3).says("not sealed");
}

#[test]
#[ignore = "needs root"]
fn a_file_of_decisions_that_root_begins_belongs_to_the_folders_owner() {
    use std::os::unix::fs::{MetadataExt, chown};

    let world = World::new();
    let up = world.up("[upload]");
    chown(world.path("state/decisions"), Some(65534), None).unwrap();
    up.put("/notes", b"clean");
    world.outgate("artifacts reject box notes").exits(0);
    assert_eq!(world.path("state/decisions/box.jsonl").metadata().unwrap().uid(), 65534);
}
