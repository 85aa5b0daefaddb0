//! S3 on the wire: framing, checksums, HEAD and listings.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_trace::sha256_hex;

use super::*;

const FRAMED: &str =
    "Content-Encoding: aws-chunked\r\nx-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER\r\n";
const CRC32_TRAILER: &str = "x-amz-trailer: x-amz-checksum-crc32\r\n";

#[test]
fn framing_is_taken_off_and_a_wrong_trailer_keeps_nothing() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 5");
    let put = |name: &str, headers: &str, body: &str| {
        s3(&up, &format!("PUT /diffs/{name}"), &format!("{FRAMED}{headers}"), body)
    };
    let hello = |trailer: &str| format!("5\r\nhello\r\n0\r\n{trailer}\r\n\r\n");
    let good = put("good", CRC32_TRAILER, &hello("x-amz-checksum-crc32:NhCmhg=="));
    assert_eq!(
        (good.status, good.header("etag"), good.header("x-amz-checksum-crc32")),
        (200, Some("\"5d41402abc4b2a76b9719d911017c592\""), Some("NhCmhg=="))
    );

    let wrong = put("wrong", CRC32_TRAILER, "5\r\njello\r\n0\r\nx-amz-checksum-crc32:NhCmhg==\r\n\r\n");
    assert_eq!((wrong.status, elements(&wrong, "Code")), (400, vec!["BadDigest".to_owned()]));
    assert_eq!(world.event(UPLOAD, "checksum-mismatch")["target"], "wrong");
    for (headers, body, reason) in [
        (CRC32_TRAILER, hello(""), "bad-request"),
        ("", hello("x-amz-checksum-crc32:AAAAAA=="), "bad-request"),
        ("x-amz-decoded-content-length: 4\r\n", hello(""), "bad-request"),
        ("x-amz-trailer: x-amz-checksum-future\r\n", hello(""), "not-supported"),
        ("", "5\r\njello\r\n".to_owned(), "bad-request"),
        ("", "6\r\nhellos\r\n0\r\n\r\n".to_owned(), "file-too-large"),
    ] {
        assert_eq!(put("bad", headers, &body).reason(), reason, "{headers}{body}");
    }
    assert_eq!(columns(&world, "kind name size"), ["diffs good 5"]);
    assert_eq!(world.stored("artifacts/files"), [sha256_hex(b"hello")]);
}

#[test]
fn a_checksum_in_a_header_is_checked() {
    let world = World::new();
    let up = world.up("[upload]");
    let crc = STANDARD.encode(0xAE8B14860A799888_u64.to_be_bytes());
    for header in [
        format!("x-amz-checksum-crc64nvme: {crc}\r\n"),
        "Content-MD5: JfnnlDI7RTiF9RgfG2JNCw==\r\n".to_owned(),
        format!("x-amz-content-sha256: {}\r\n", sha256_hex(b"123456789")),
    ] {
        assert_eq!(s3(&up, "PUT /artifacts/a", &header, "123456789").status, 200, "{header}");
        assert_eq!(s3(&up, "PUT /artifacts/a", &header, "123456780").reason(), "checksum-mismatch");
    }
    assert_eq!(world.stored("artifacts/files"), [sha256_hex(b"123456789")]);
}

#[test]
fn a_declared_size_is_judged_decoded_and_before_100_continue() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 100");
    let first_answer = |decoded: u64| {
        let mut connection = up.open("upload");
        let sizes = format!("x-amz-decoded-content-length: {decoded}\r\nContent-Length: 900");
        connection
            .send(format!(
                "PUT /diffs/a HTTP/1.1\r\nHost: x\r\n{SIGNED}{FRAMED}Expect: 100-continue\r\n{sizes}\r\n\r\n"
            ))
            .unwrap();
        connection.read_head().unwrap().status
    };
    assert_eq!([100, 101, u64::MAX].map(first_answer), [100, 413, 413]);
}

#[test]
fn names_and_metadata_are_charged_and_stay_charged() {
    let world = World::new();
    let mut up = world.up("[upload]\nmax_total = 100");
    let with = |length: usize| format!("x-amz-meta-m: {}\r\n", "v".repeat(length));
    assert_eq!(s3(&up, &format!("PUT /diffs/{}", "n".repeat(101)), "", "").reason(), "total-too-large");
    assert_eq!(s3(&up, "PUT /diffs/a", &with(88), "").reason(), "total-too-large");
    assert_eq!(s3(&up, "PUT /diffs/a", &with(5000), "").reason(), "metadata-too-large");
    assert_eq!(s3(&up, "PUT /diffs/a", &with(77), "").status, 200);
    up.crash(UPLOAD);
    assert_eq!(s3(&up, "HEAD /diffs/a", "", "").header("x-amz-meta-m"), Some(&*"v".repeat(77)));
    assert_eq!([10, 9].map(|size| s3(&up, "PUT /diffs/b", "", vec![0; size]).status), [413, 200]);
}

#[test]
fn kinds_are_buckets_and_are_kept_apart() {
    let world = World::new();
    let up = world.up("[upload]\nkinds = ['results', 'logs']");
    assert_eq!(elements(&s3(&up, "GET /", "", ""), "Name"), ["results", "logs"]);
    let unknown = s3(&up, "PUT /artifacts/a", "", "x");
    assert_eq!((unknown.status, elements(&unknown, "Code")), (404, vec!["NoSuchBucket".to_owned()]));
    assert!(unknown.text().contains("results, logs"));

    assert_eq!(
        [up.put("/logs/a", b"log").status, up.put("/other/a", b"plain").status, up.put("/logs", b"").status],
        [200, 201, 201]
    );
    let name = "logs.upload.outgate.internal";
    let mut secure = up.open("upload").start_tls(name, &world.broker_authority()).unwrap();
    assert_eq!(secure.request("PUT", name, "/results/b", b"by host").unwrap().status, 200);
    assert_eq!(columns(&world, "kind name"), ["logs a", "results other/a", "results logs", "logs results/b"]);

    assert_eq!(
        ["logs", "results"].map(|kind| s3(&up, &format!("HEAD /{kind}/a"), "", "").status),
        [200, 404]
    );
    let copy = "x-amz-copy-source: logs/a\r\nx-amz-metadata-directive: REPLACE\r\n";
    assert_eq!(s3(&up, "PUT /results/a", copy, "").reason(), "write-only");
    assert_eq!(s3(&up, "PUT /logs/a?tagging", "", "<Tagging/>").reason(), "not-supported");
    assert_eq!(s3(&up, "PUT /logs/a", "If-None-Match: *\r\n", "again").status, 412);
    assert_eq!(artifacts(&world).len(), 4);
}

#[test]
fn a_sandbox_sees_its_own_metadata_and_nothing_else() {
    let world = World::new();
    let up = world.up("[upload]");
    let neighbour = Up::start(world.command("up --json --sandbox other"));
    let answer = |up: &Up, line: &str| format!("{:?}", s3(up, line, "", ""));
    let lines = [
        "HEAD /artifacts/mine",
        "GET /artifacts?list-type=2",
        "GET /artifacts?uploads",
        "GET /artifacts/mine",
    ];
    let before = lines.map(|line| answer(&neighbour, line));

    let upload = Multipart::begin(&up, "/artifacts/unfinished");
    s3(&up, "PUT /artifacts/mine", &format!("x-amz-meta-key: {}\r\n", token()), "contents");
    assert_eq!(lines.map(|line| answer(&neighbour, line)), before);
    assert_eq!(upload.try_part(&neighbour, 1, "x").reason(), "no-such-upload");
    assert_eq!(s3(&up, lines[0], "", "").header("content-length"), Some("8"));
    for method in ["GET", "DELETE"] {
        let line = format!("{method} /artifacts/mine");
        assert!(answer(&up, &line).contains("write-only"));
        assert_eq!(answer(&neighbour, &line), answer(&neighbour, &format!("{method} /artifacts/nothing")));
    }
    assert!(!world.has_kept(&token()));
}

#[test]
fn listings_come_in_pages_and_a_name_stays_text() {
    let world = World::new();
    let up = world.up("[upload]");
    for key in ["a/1", "a/2", "b", "c/1", "%3C/Key%3E%0A+", "b"] {
        assert_eq!(s3(&up, &format!("PUT /diffs/{key}"), "", key).status, 200);
    }
    let list = |query: &str| s3(&up, &format!("GET /diffs?{query}"), "", "");
    assert_eq!(elements(&list(""), "Key"), ["&lt;/Key&gt;&#xa;+", "a/1", "a/2", "b", "c/1"]);
    assert_eq!(elements(&list("prefix=%3C&encoding-type=url"), "Key"), ["%3C/Key%3E%0A%2B"]);
    for (version, next, parameter) in
        [("list-type=2&", "NextContinuationToken", "continuation-token"), ("", "NextMarker", "marker")]
    {
        let mut seen = Vec::new();
        let mut position = vec![String::new()];
        while let Some(after) = position.pop().filter(|_| seen.len() < 9) {
            let page =
                list(&format!("{version}encoding-type=url&delimiter=/&max-keys=1&{parameter}={after}"));
            seen.extend([elements(&page, "Key"), elements(&page, "Prefix").split_off(1)].concat());
            position = elements(&page, next);
        }
        assert_eq!(seen, ["%3C/", "a/", "b", "c/"]);
    }
}

#[test]
fn sandboxes_share_the_disk_cap_and_get_back_what_is_freed() {
    let world = World::new();
    let mut up = world.up("[upload]\n[artifacts]\nmax_disk = 1000");
    let neighbour = Up::start(world.command("up --json --sandbox other"));
    let mut stalled = up.open("upload");
    stalled
        .send("PUT /half HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 600\r\n\r\n")
        .unwrap();
    assert_eq!(stalled.read_head().unwrap().status, 100);
    let refused = neighbour.put("/a", &[1; 401]);
    assert_eq!(
        (refused.status, refused.reason(), refused.header("outgate-fault")),
        (507, "quarantine-full", Some("broker"))
    );

    up.crash(UPLOAD);
    eventually("the dead broker's room", || (neighbour.put("/a", &[1; 900]).status == 201).then_some(()));
    assert_eq!([up.put("/b", &[2; 101]).status, up.put("/b", &[2; 100]).status], [507, 201]);
    world.outgate("artifacts purge other").exits(0);
    eventually("the purged room", || (up.put("/c", &[3; 900]).status == 201).then_some(()));
}

#[test]
fn of_two_uploads_that_both_want_a_new_name_one_is_refused() {
    let world = World::new();
    let up = world.up("[upload]");
    let mut both = [up.open("upload"), up.open("upload")];
    for connection in &mut both {
        connection.send("PUT /diffs/a HTTP/1.1\r\nHost: x\r\nIf-None-Match: *\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n").unwrap();
        assert_eq!(connection.read_head().unwrap().status, 100);
    }
    assert_eq!(
        both.map(|mut connection| connection
            .send("x")
            .and_then(|()| connection.read_response())
            .unwrap()
            .status),
        [200, 412]
    );
}
