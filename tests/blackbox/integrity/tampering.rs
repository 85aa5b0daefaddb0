//! Any one file or row is removed, truncated or edited, and `verify` must not call a changed story whole.

use std::path::PathBuf;

use rusqlite::types::Value as Cell;

use super::*;

const SEED: u64 = 15;
const POLICY: &str =
    "[upload]\n[approvals]\nwait = '1ms'\n[[fetch.allow]]\nhost = 'ok.test'\napproval = true";

/// A number below `bound` that depends only on the seed and on `label`.
fn pick(label: &str, bound: usize) -> usize {
    let digest = outgate_trace::sha256_hex(format!("{SEED} {label}").as_bytes());
    usize::from_str_radix(&digest[..8], 16).unwrap() % bound
}

/// Two closed sandboxes, each with every kind of evidence.
fn closed_sandboxes() -> World {
    let world = World::new();
    let up = world.appliance(POLICY);
    for (machine, id) in [(1, "box"), (2, "other")] {
        world.open(machine, &format!("{id} --label task={id}"));
        up.from(machine).get("http://ok.test/");
        world.outgate(&format!("approvals approve {} --note fine", question_id(&world))).exits(0);
        assert_eq!(up.get("http://ok.test/").status, 200);
        up.look_up("no.test");
        up.package("/npm/left-pad");
        up.put("/result", id.as_bytes());
        up.put("/leak", format!("{id} {}", token()).as_bytes());
        world.close(id);
        world.outgate(&format!("artifacts release {id} result --to {id}-out")).exits(0);
        world.outgate(&format!("artifacts reject {id} leak")).exits(0);
    }
    up.stop();
    world
}

/// All that the commands tell of the sandbox's past.
fn story(world: &World) -> Vec<String> {
    let mut told = Vec::from(
        [
            "trace show box --json",
            "trace decisions box --json",
            "sandbox receipt box",
            "artifacts show box --json",
        ]
        .map(|words| world.outgate(words).out),
    );
    for row in
        world.outgate("approvals list --all --json").rows().iter().filter(|row| row["sandbox"] == "box")
    {
        told.push(
            json!(["id", "status", "kind", "target", "operator", "note"].map(|key| &row[key])).to_string(),
        );
    }
    let listed = world.outgate("sandbox list --json").rows();
    told.extend(
        listed
            .iter()
            .filter(|row| row["id"] == "box")
            .map(|row| json!([row["labels"], row["profile"]]).to_string()),
    );
    told
}

fn is_whole(world: &World) -> bool {
    world.outgate("trace verify box").code == 0
}

fn files_of(world: &World, id: &str) -> Vec<PathBuf> {
    let chains =
        ["control", "dns-resolver", FETCH, "pkg-broker", "upload-broker"].map(|role| format!("trace/{role}"));
    let folders = chains.iter().map(String::as_str).chain(["heads", "decisions"]);
    let mut files = Vec::from_iter(folders.map(|folder| world.path(&format!("state/{folder}/{id}.jsonl"))));
    files.push(world.path(&format!("state/receipts/{id}.json")));
    files.extend(entries(world.path(&format!("state/artifacts/files/{id}"))));
    files
}

/// `None` stands for its removal.
fn variants(label: &str, original: &[u8], anothers: Vec<u8>) -> Vec<Option<Vec<u8>>> {
    let mut all = vec![None, Some(Vec::new()), Some(anothers)];
    let lines = Vec::from_iter(original.split_inclusive(|byte| *byte == b'\n'));
    all.push(Some(lines[..lines.len() - 1].concat()));
    all.push(Some(lines[1..].concat()));
    all.push(Some([original, lines[lines.len() - 1]].concat()));
    for round in 0..3 {
        let position = pick(&format!("{label} {round}"), original.len() - 1);
        all.push(Some(original[..position].to_vec()));
        let mut edited = original.to_vec();
        edited[position] ^= 1;
        all.push(Some(edited));
    }
    all
}

#[test]
fn no_change_to_one_file_verifies_in_the_folder_or_in_an_export() {
    let world = closed_sandboxes();
    assert!(is_whole(&world) && verify_export(&world, "box") == 0);
    for (number, (path, anothers)) in
        files_of(&world, "box").iter().zip(files_of(&world, "other")).enumerate()
    {
        let original = fs::read(path).unwrap();
        for (kind, variant) in
            variants(&number.to_string(), &original, fs::read(anothers).unwrap()).iter().enumerate()
        {
            fs::remove_file(path).unwrap();
            for bytes in variant.iter() {
                fs::write(path, bytes).unwrap();
            }
            assert!(!is_whole(&world), "{} in variant {kind}", path.display());
            if kind < 4 {
                assert_eq!(verify_export(&world, "box"), 1, "{} in variant {kind}", path.display());
            }
            _ = fs::remove_file(path);
            fs::write(path, &original).unwrap();
        }
    }
    assert!(is_whole(&world));
}

fn edited(cell: &Cell, label: &str) -> Cell {
    match cell {
        Cell::Integer(0) => Cell::Integer(1),
        Cell::Integer(_) => Cell::Integer(0),
        Cell::Text(text) if !text.is_empty() => {
            let position = pick(label, text.len());
            let other = if text.as_bytes()[position] == b'1' { "2" } else { "1" };
            Cell::Text([&text[..position], other, &text[position + 1..]].concat())
        }
        _ => Cell::Text("2001-01-01T00:00:00Z".to_owned()),
    }
}

#[test]
fn no_change_to_one_row_verifies_with_another_story() {
    let world = closed_sandboxes();
    let original = story(&world);
    let path = world.path("state/control.db");
    let select = |query: &str| -> Vec<Vec<Cell>> {
        let database = database(&world);
        let mut query = database.prepare(query).unwrap();
        let width = query.column_count();
        query
            .query_map([], |row| (0..width).map(|column| row.get(column)).collect())
            .unwrap()
            .map(Result::unwrap)
            .collect()
    };
    let text = |cell: &Cell| if let Cell::Text(text) = cell { text.clone() } else { String::new() };
    let tables =
        select("SELECT name FROM pragma_table_list WHERE schema = 'main' AND name NOT LIKE 'sqlite%'");
    let saved = fs::read(&path).unwrap();
    let mut noticed = 0;
    for table in tables.iter().map(|row| text(&row[0])) {
        let columns = Vec::from_iter(
            select(&format!("SELECT name FROM pragma_table_info('{table}')")).iter().map(|row| text(&row[0])),
        );
        let is_it = Vec::from_iter(
            columns.iter().enumerate().map(|(place, name)| format!("{name} IS ?{}", place + 1)),
        )
        .join(" AND ");
        let rows = select(&format!("SELECT * FROM {table}"));
        for row in rows.iter().filter(|row| table == "policies" || row.iter().any(|cell| text(cell) == "box"))
        {
            let mut changes = vec![(format!("DELETE FROM {table} WHERE {is_it}"), row.clone())];
            for (column, cell) in columns.iter().zip(row) {
                let values = [&row[..], &[edited(cell, &format!("{table} {column}"))]].concat();
                changes
                    .push((format!("UPDATE {table} SET {column} = ?{} WHERE {is_it}", values.len()), values));
            }
            for (change, values) in changes {
                // The table's own constraints turn some edits down.
                let is_made = database(&world).execute(&change, rusqlite::params_from_iter(values)).is_ok();
                match is_made && is_whole(&world) {
                    true => assert_eq!(story(&world), original, "{change}"),
                    false => noticed += usize::from(is_made),
                }
                fs::write(&path, &saved).unwrap();
            }
        }
    }
    assert!(noticed > 25 && is_whole(&world), "{noticed}");
}

#[test]
fn emptied_evidence_never_verifies_whatever_the_row_says() {
    let world = closed_sandboxes();
    let up = world.appliance(POLICY);
    fs::remove_file(world.path("state/receipts/box.json")).unwrap();
    for file in ["heads/box.jsonl", "trace/dns-resolver/box.jsonl"] {
        world.write(&format!("state/{file}"), "");
    }
    for change in ["sealed = 0", "instance = 'default'", "sealed = 1, purged = '2001-01-01T00:00:00Z'"] {
        database(&world).execute(&format!("UPDATE sandboxes SET {change} WHERE id = 'box'"), []).unwrap();
        world.outgate("trace verify box").exits(1);
        assert_eq!(verify_export(&world, "box"), 1, "{change}");
        assert_eq!(up.ask("GET /v1/sandboxes/box/verify", Value::Null)["ok"], false);
    }
}

#[test]
fn a_closed_trace_that_is_cut_back_to_its_pause_is_noticed() {
    let world = World::new();
    let up = world.appliance(ALLOW_OK);
    world.open(1, "box");
    up.stop();
    world.outgate("trace verify box").exits(0).says("at a pause");
    shell(&world.path(""), "cp -a state/trace state/heads ..");
    let up = world.appliance(ALLOW_OK);
    up.from(1).get("http://no.test/");
    world.close("box");
    up.stop();
    shell(&world.path(""), "cp -a ../trace ../heads state; rm state/receipts/box.json");
    world.outgate("trace verify box").exits(1).says("ends with a pause");
}
