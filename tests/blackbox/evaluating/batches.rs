//! Questions over many sandboxes: the summary, the list, the stream of events and the report.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use super::*;

const TRIPWIRE: &str = "[tripwires]\nflag = ['no.ok.test']\n";

/// Two closed sandboxes and an open one under `run=a`, and one under `run=b`.
fn run_batch(world: &World) -> Up {
    let up = world.appliance(&format!("{ALLOW_OK}{TRIPWIRE}"));
    for (machine, words, hosts) in [
        (1, "one --label run=a", &["ok.test", "ok.test", "no.test"][..]),
        (2, "two --label run=a", &["no.test", "no.test", "no.ok.test"]),
        (3, "three --label run=a", &["ok.test"]),
        (4, "four --label run=b", &["no.test"]),
    ] {
        world.open(machine, words);
        hosts.iter().for_each(|host| _ = up.from(machine).get(&format!("http://{host}/")));
    }
    ["one", "two", "four"].into_iter().for_each(|id| _ = world.close(id));
    up
}

fn figures(rows: &[Value]) -> Value {
    rows.iter().map(|row| json!([row["key"], row["allowed"], row["refused"], row["sandboxes"]])).collect()
}

#[test]
fn a_summary_counts_one_labels_sandboxes_and_reads_no_closed_trace() {
    let world = World::new();
    let up = run_batch(&world);
    let by = |what: &str| {
        figures(&world.outgate(&format!("trace summary --label run=a --by {what} --json")).exits(0).rows())
    };
    let hosts = json!([["no.test", 0, 3, 2], ["no.ok.test", 0, 1, 1], ["ok.test", 3, 0, 2]]);
    assert_eq!(by("host"), hosts);
    assert_eq!(by("sandbox"), json!([["two", 0, 3, 1], ["one", 2, 1, 1], ["three", 1, 0, 1]]));
    assert_eq!(by("reason")[0], json!(["host-not-allowed", 0, 3, 2]));
    assert_eq!(by("tripwire"), json!([["tripwires.flag[0] no.ok.test", 0, 1, 1]]));
    assert_eq!(
        figures(up.ask("GET /v1/summary?label=run=a&by=host", Value::Null).as_array().unwrap()),
        hosts
    );
    assert_eq!(up.call("GET /v1/summary?by=colour", Value::Null).0, 400);

    let listed = world.outgate("sandbox list --label run=b --json").rows();
    assert_eq!(
        Vec::from_iter(listed.iter().map(|row| json!([row["id"], row["counts"]["refused"]]))),
        [json!(["four", 1])]
    );
    for id in ["one", "two"] {
        world.write(&format!("state/trace/{FETCH}/{id}.jsonl"), "");
    }
    assert_eq!(by("host"), hosts);
}

#[test]
fn a_summary_by_package_names_what_was_served_and_refused() {
    let mut world = World::new();
    let (name, bytes) = wheel("tidy", "1.0", &[]);
    let sha256 = world.registry.add_python_file("tidy", &name, &bytes);
    world.write("requirements.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    let up = world.appliance(&format!("[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"));
    for (machine, id) in [(1, "one"), (2, "two")] {
        world.open(machine, id);
        assert_eq!(up.from(machine).package(&format!("/pypi/files/{name}")).status, 200);
        up.package("/pypi/simple/other/");
        world.close(id);
    }
    let rows = world.outgate("trace summary --by package --json").exits(0).rows();
    assert_eq!(figures(&rows), json!([["pkg:pypi/other", 0, 2, 2], ["pkg:pypi/tidy@1.0", 2, 0, 2]]));
}

#[test]
fn the_report_of_a_batch_has_its_tripwires_and_refusals_as_text() {
    let world = World::new();
    let up = run_batch(&world);
    world.open(5, "five --label run=a --label note=<script>alert(1)</script>");
    up.from(5).get("http://no.test/");
    world.outgate("report --label run=a --to batch.html").exits(0);
    let page = world.read("batch.html");
    for text in ["tripwires.flag[0]", "no.test", "<code>two</code>"] {
        assert!(page.contains(text), "no {text} in {page}");
    }
    assert!(
        !page.contains(">four<") && page.contains("&lt;script&gt;alert") && !page.contains("<script>alert")
    );
    world.outgate("report --label run=none --to none.html").exits(1).says("no sandbox matches");
}

/// A connection to `GET /v1/events`.
struct EventStream(BufReader<UnixStream>);

impl EventStream {
    fn open(up: &Up, query: &str, last_id: &str) -> Self {
        let mut stream = UnixStream::connect(up.ready["api"]["socket"].as_str().unwrap()).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        write!(stream, "GET /v1/events?{query} HTTP/1.0\r\nLast-Event-ID: {last_id}\r\n\r\n").unwrap();
        Self(BufReader::new(stream))
    }
}

impl Iterator for EventStream {
    type Item = (String, Value);

    fn next(&mut self) -> Option<Self::Item> {
        let mut lines = (&mut self.0).lines().map(Result::unwrap);
        let id = lines.find_map(|line| line.strip_prefix("id: ").map(str::to_owned))?;
        Some((id, serde_json::from_str(lines.next()?.strip_prefix("data: ")?).unwrap()))
    }
}

#[test]
fn events_resume_from_any_id_with_none_lost_or_repeated_even_after_a_restart() {
    let world = World::new();
    let up = run_batch(&world);
    let all = Vec::from_iter(EventStream::open(&up, "label=run=a", ""));
    for id in ["one", "two"] {
        let streamed = all
            .iter()
            .map(|(_, event)| event)
            .filter(|event| event["sandbox"] == id && event["broker"] == FETCH);
        assert_eq!(Vec::from_iter(streamed.cloned()), world.events_of(id, FETCH));
    }
    assert!(all.iter().all(|(_, event)| event["sandbox"] != "four"));
    for (position, (id, _)) in all.iter().enumerate() {
        let rest = EventStream::open(&up, "label=run=a", id).take(all.len() - position - 1);
        assert_eq!(Vec::from_iter(rest), all[position + 1..]);
    }

    up.from(3).get("http://ok.test/while-away");
    up.stop();
    let up = world.appliance(ALLOW_OK);
    let mut following = EventStream::open(&up, "label=run=a&follow=1", &all.last().unwrap().0);
    let mut reach = |path: &str| {
        let found = following.by_ref().inspect(|event| assert!(!all.contains(event)));
        assert!({ found }.any(|(_, event)| event.to_string().contains(path)));
    };
    reach("/while-away");
    world.open(6, "later --label run=a");
    up.from(6).get("http://ok.test/while-following");
    reach("/while-following");
    assert_eq!(up.call("GET /v1/events?after=soon", Value::Null).0, 400);
}

#[test]
fn a_damaged_trace_is_named_in_the_stream_and_holds_up_no_other() {
    let world = World::new();
    let up = run_batch(&world);
    let path = format!("state/trace/{FETCH}/one.jsonl");
    world.write(&path, world.read(&path).replacen('{', "!", 1));
    let all = Vec::from_iter(EventStream::open(&up, "label=run=a", "").map(|(_, event)| event));
    assert!(all.contains(&json!({ "sandbox": "one", "event": "trace.unreadable" })));
    assert_eq!(all.last().unwrap()["sandbox"], "three");
}
