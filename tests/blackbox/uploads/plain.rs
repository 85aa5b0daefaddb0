//! Plain PUT and form POST, and the caps on them.

use std::fs;
use std::net::Shutdown;

use outgate_fixtures::Connection;
use outgate_trace::sha256_hex;
use serde_json::{Value, json};

use super::*;

fn begin_chunked(up: &Up, path: &str, first: usize) -> Connection {
    let mut connection = up.open("upload");
    connection
        .send(format!(
            "PUT {path} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n{first:x}\r\n{}\r\n",
            "x".repeat(first)
        ))
        .unwrap();
    connection
}

fn form(path: &str, body: &str) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: multipart/form-data; boundary=B\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[test]
fn without_an_upload_table_nothing_is_taken() {
    let world = World::new();
    assert_eq!(world.up("").put("/a", b"x").reason(), "uploads-disabled");
    assert_eq!(world.stored("artifacts"), ["FORMAT"]);
}

#[test]
fn put_post_and_forms_are_stored_by_digest() {
    let world = World::new();
    let up = world.up("[upload]");
    let put = up.put("/notes/a%20b.txt", b"hello");
    let sha256 = sha256_hex(b"hello");
    assert_eq!(
        (put.status, serde_json::from_slice::<Value>(&put.body).unwrap()),
        (201, json!({ "name": "notes/a b.txt", "size": 5, "sha256": sha256 }))
    );
    let mut secure =
        up.open("upload").start_tls("upload.outgate.internal", &world.broker_authority()).unwrap();
    assert_eq!(
        secure.request("POST", "upload.outgate.internal", "/notes/a%20b.txt", b"hello").unwrap().body,
        put.body
    );
    assert_eq!(up.put("/empty", b"").status, 201);

    let part = |name, text| {
        format!("--B\r\nContent-Disposition: form-data; name=\"f\"; filename=\"{name}\"\r\n\r\n{text}\r\n")
    };
    let large = "y".repeat(6 << 20);
    let both = up
        .raw("upload", form("/out/", &format!("{}{}--B--\r\n", part("one", "hello"), part("two", &large))))
        .text();
    assert!(both.contains(&sha256) && both.contains(&sha256_hex(large.as_bytes())), "{both}");

    assert_eq!(columns(&world, "name"), ["notes/a b.txt", "notes/a b.txt", "empty", "out/one", "out/two"]);
    let row = &world.outgate("artifacts list box --json").rows()[0];
    assert_eq!((&row["size"], &row["sha256"], &row["verdict"]), (&json!(5), &json!(sha256), &json!("clean")));
    assert_eq!(world.read(&format!("state/artifacts/files/box/{sha256}")), "hello");
}

#[test]
fn a_form_is_bounded_like_any_upload() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 100");
    let opening = "--B\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\n\r\n";
    for (body, reason) in [
        (format!("{opening}{}\r\n--B--\r\n", "x".repeat(200)), "file-too-large"),
        (format!("{opening}cut short"), "bad-request"),
        (format!("--B\r\nX: {}", "x".repeat(6 << 20)), "bad-request"),
    ] {
        assert_eq!(up.raw("upload", form("/", &body)).reason(), reason);
    }
    assert_eq!(world.stored("artifacts/files"), [""; 0]);
}

#[test]
fn a_file_is_cut_at_the_cap_and_its_quota_returned() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 100\nmax_total = 104\nmax_files = 1");
    let mut undeclared = begin_chunked(&up, "/big", 60);
    undeclared.send(format!("8c\r\n{}\r\n", "x".repeat(140))).unwrap();
    let response = undeclared.read_response().unwrap();
    assert_eq!((response.status, response.reason()), (413, "file-too-large"));
    assert_eq!(world.event(UPLOAD, "file-too-large")["rule"], "upload.max_file");

    let announced = up
        .raw("upload", "PUT /big HTTP/1.1\r\nHost: x\r\nContent-Length: 101\r\nExpect: 100-continue\r\n\r\n");
    assert_eq!(announced.status, 413, "it is refused before 100 Continue");
    assert_eq!(up.put("/big", &vec![0; 20 << 20]).status, 413, "a client that sends first still hears why");
    begin_chunked(&up, "/abandoned", 90).socket.shutdown(Shutdown::Both).unwrap();
    assert_eq!(world.event(UPLOAD, "client-gone")["outcome"], "error");
    assert_eq!(world.stored("artifacts/files"), [""; 0]);

    eventually("the quota back", || (up.put("/fits", &[0; 100]).status == 201).then_some(()));
    assert_eq!(up.put("/second", b"").reason(), "too-many-files");
}

#[test]
fn parallel_uploads_never_pass_the_total() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 1000\nmax_total = 5500");
    let mut uploads: Vec<_> = (0..20).map(|number| begin_chunked(&up, &format!("/{number}"), 1000)).collect();
    world.await_count(UPLOAD, "total-too-large", 15);
    let finish = |upload: &mut Connection| {
        upload
            .send("0\r\n\r\n")
            .and_then(|()| upload.read_response())
            .is_ok_and(|response| response.status == 201)
    };
    assert_eq!(uploads.iter_mut().map(finish).filter(|stored| *stored).count(), 5);
    assert_eq!(columns(&world, "name").len(), 5);
}

#[test]
fn a_crash_keeps_what_was_acknowledged_and_nothing_else() {
    let world = World::new();
    let mut up = world.up("[upload]\nmax_total = 100");
    assert_eq!(up.put("/kept", &[1; 60]).status, 201);
    let _half = begin_chunked(&up, "/half", 30);
    eventually("the second upload", || (world.events(UPLOAD).len() == 3).then_some(()));
    world.write(&format!("state/artifacts/files/box/{}", sha256_hex(b"unrecorded")), "unrecorded");
    up.crash(UPLOAD);
    assert_eq!(world.stored("artifacts/files"), [sha256_hex(&[1; 60])]);
    assert_eq!([up.put("/over", &[2; 33]).status, up.put("/fits", &[2; 32]).status], [413, 201]);
}

#[test]
fn nothing_can_be_read_back() {
    let world = World::new();
    let up = world.up("[upload]");
    up.put("/mine", b"contents");
    let neighbour = Up::start(world.command("up --json --sandbox other"));
    for method in ["GET", "HEAD", "DELETE"] {
        let answer =
            |up: &Up, path: &str| format!("{:?}", up.open("upload").request(method, "x", path, b"").unwrap());
        let for_nothing = answer(&up, "/nothing");
        assert!(for_nothing.contains("write-only"));
        for path in ["/mine", "/", &format!("/{}", sha256_hex(b"contents"))] {
            assert_eq!([answer(&up, path), answer(&neighbour, path)], [for_nothing.as_str(); 2]);
        }
    }
}

#[test]
fn a_hostile_name_is_never_a_path_or_raw_on_a_terminal() {
    let world = World::new();
    let up = world.up("[upload]");
    let long = format!("/{}.txt", "n".repeat(900));
    let paths = [
        "/../../escape",
        "//etc/passwd",
        "/%2e%2e",
        "/.bashrc",
        "/-rf",
        "/a%0Aforged%1B[2J%C2%9B%E2%80%AE",
        "/%00%ff",
        &long,
    ];
    for path in paths {
        assert_eq!(up.put(path, path.as_bytes()).status, 201, "{path}");
    }
    assert_eq!(
        [up.put("/", b"x").reason(), up.put(&format!("{long}{long}"), b"x").reason()],
        ["name-invalid"; 2]
    );
    up.open("upload").request("GET", "x", "/%1B[2J", b"").unwrap();
    up.stop();

    for command in [
        "artifacts list box",
        "trace show box",
        "trace why box",
        "artifacts show box",
        "artifacts release box --to out",
    ] {
        for printed in [world.outgate(command).exits(0), world.outgate(&format!("{command} --json"))] {
            assert!(
                !printed.out.contains(['\x1b', '\0', '\u{9b}', '\u{202e}'])
                    && !printed.out.contains("\nforged"),
                "{command}: {}",
                printed.out
            );
        }
    }
    let released: Vec<_> = fs::read_dir(world.path("out")).unwrap().map(|entry| entry.unwrap()).collect();
    assert_eq!(released.len(), paths.len());
    assert!(
        released
            .iter()
            .all(|entry| entry.path().is_file()
                && !entry.file_name().to_str().unwrap().starts_with(['.', '-']))
    );
}

#[test]
fn a_form_for_a_bucket_is_read_as_s3_does() {
    let world = World::new();
    let up = world.up("[upload]");
    let part = |name: &str, text: &str| {
        format!("--B\r\nContent-Disposition: form-data; name={name}\r\n\r\n{text}\r\n")
    };
    let fields =
        [part("\"key\"", "a/${filename}"), part("\"policy\"", "e30="), part("\"file\"; filename=\"b\"", "x")];
    assert_eq!(up.raw("upload", form("/diffs", &(fields.concat() + "--B--\r\n"))).status, 204);
    assert!(up.raw("upload", form("/diffs/mail?uploads", "")).text().contains("<UploadId>"));
    let by_host = form("/", &(fields.concat() + "--B--\r\n"))
        .replace("Host: x", "Host: downloads.upload.outgate.internal");
    assert_eq!(up.raw("upload", by_host).status, 204);
    assert_eq!(columns(&world, "kind name size"), ["diffs a/b 1", "downloads a/b 1"]);
}
