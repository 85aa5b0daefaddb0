//! S3's answers in detail: forms, checksums, conditions, HEAD, listings, and what clients do to keep house.

use super::*;

const CRC32_OF_HELLO: &str = "NhCmhg==";
const ETAG_OF_HELLO: &str = "\"5d41402abc4b2a76b9719d911017c592\"";

fn code(response: &Response) -> (u16, String) {
    (response.status, elements(response, "Code").concat())
}

/// As Python's requests sends it, where every field has a file name.
fn post(up: &Up, fields: &[(&str, &str)]) -> Response {
    let part = |(name, value): &(&str, &str)| {
        format!(
            "--B\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"{name}\"\r\n\r\n{value}\r\n"
        )
    };
    let body = fields.iter().chain(&[("file", "hello")]).map(part).collect::<String>() + "--B--\r\n";
    let head = "POST /diffs HTTP/1.1\r\nHost: x\r\nContent-Type: multipart/form-data; boundary=B\r\n";
    up.raw("upload", format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()))
}

#[test]
fn a_form_gets_the_status_that_it_asks_for_and_its_fields_are_headers() {
    let world = World::new();
    let up = world.up("[upload]");
    let statuses = ["200", "201", "204", "404"]
        .map(|asked| post(&up, &[("key", "a b"), ("success_action_status", asked)]));
    assert_eq!(statuses.each_ref().map(|answer| answer.status), [200, 201, 204, 204]);
    assert_eq!(
        [elements(&statuses[1], "Key"), elements(&statuses[1], "Location")],
        [["a b"], ["http://x/diffs/a%20b"]]
    );
    assert_eq!((statuses[0].text(), statuses[2].header("etag")), (String::new(), Some(ETAG_OF_HELLO)));
    let moved = post(&up, &[("KEY", "b"), ("success_action_redirect", "https://app.test/done?x=1")]);
    let expected =
        format!("https://app.test/done?x=1&bucket=diffs&key=b&etag={}", ETAG_OF_HELLO.replace('"', "%22"));
    assert_eq!((moved.status, moved.header("location")), (303, Some(expected.as_str())));

    let fields = [
        ("key", "c"),
        ("Content-Type", "text/x-c"),
        ("x-amz-meta-by", "me"),
        ("x-amz-checksum-crc32", CRC32_OF_HELLO),
    ];
    assert_eq!(post(&up, &fields).header("x-amz-checksum-crc32"), Some(CRC32_OF_HELLO));
    let head = s3(&up, "HEAD /diffs/c", "", "");
    assert_eq!([head.header("content-type"), head.header("x-amz-meta-by")], [Some("text/x-c"), Some("me")]);
    assert_eq!(
        code(&post(&up, &[("key", "d"), ("x-amz-checksum-crc32", "AAAAAA==")])),
        (400, "BadDigest".into())
    );
    assert_eq!(code(&post(&up, &[("policy", "e30=")])), (400, "InvalidArgument".into()));
    assert_eq!(columns(&world, "name"), ["a b", "a b", "a b", "a b", "b", "c"]);
}

#[test]
fn checksums_and_headers_come_back_also_after_a_restart() {
    let world = World::new();
    let mut up = world.up("[upload]");
    let sent = format!(
        "x-amz-checksum-crc32: {CRC32_OF_HELLO}\r\nCache-Control: no-cache\r\nContent-Encoding: gzip\r\n"
    );
    assert_eq!(
        s3(&up, "PUT /diffs/whole", &sent, "hello").header("x-amz-checksum-type"),
        Some("FULL_OBJECT")
    );
    assert_eq!(code(&s3(&up, "PUT /diffs/bad", "Content-MD5: short\r\n", "")), (400, "InvalidDigest".into()));

    // The second is the CRC32 of the first part's CRC32.
    let kinds =
        [("/diffs/full", "FULL_OBJECT", CRC32_OF_HELLO), ("/diffs/composite", "COMPOSITE", "FKTmaw==-1")];
    let begun = kinds.map(|(path, kind, _)| {
        let asked = format!("x-amz-checksum-algorithm: CRC32\r\nx-amz-checksum-type: {kind}\r\n");
        let answer = s3(&up, &format!("POST {path}?uploads"), &asked, "");
        assert_eq!(answer.header("x-amz-checksum-algorithm"), Some("CRC32"));
        let upload = Multipart { path, id: elements(&answer, "UploadId").remove(0) };
        let part = upload.part(&up, 1, "hello");
        (upload, part)
    });
    up.crash(UPLOAD);
    for ((upload, part), (_, kind, sum)) in begun.iter().zip(kinds) {
        assert_eq!(elements(&upload.ask(&up, "GET", "", ""), "ChecksumCRC32"), [CRC32_OF_HELLO]);
        assert_eq!(code(&upload.complete(&up, "", &[])), (400, "MalformedXML".into()));
        assert_eq!(code(&upload.complete(&up, "", &[part, part])), (400, "InvalidPartOrder".into()));
        let done = upload.complete(&up, "", &[part]);
        assert_eq!([elements(&done, "ChecksumCRC32"), elements(&done, "ChecksumType")], [[sum], [kind]]);
    }
    up.crash(UPLOAD);
    for (path, kind, sum) in kinds.into_iter().chain([("/diffs/whole", "FULL_OBJECT", CRC32_OF_HELLO)]) {
        let head = s3(&up, &format!("HEAD {path}"), "x-amz-checksum-mode: ENABLED\r\n", "");
        assert_eq!(
            [head.header("x-amz-checksum-crc32"), head.header("x-amz-checksum-type")],
            [Some(sum), Some(kind)]
        );
    }
    assert_eq!(
        s3(&up, "HEAD /diffs/whole?response-content-type=a/b", "", "").header("content-type"),
        Some("a/b")
    );
    assert_eq!(s3(&up, "PUT /diffs/whole", "x-amz-write-offset-bytes: 5\r\n", "!").reason(), "not-supported");
    let head = s3(&up, "HEAD /diffs/whole", "", "");
    let names =
        ["cache-control", "content-encoding", "content-type", "accept-ranges", "x-amz-checksum-crc32"];
    assert_eq!(
        names.map(|name| head.header(name).unwrap_or_default()),
        ["no-cache", "gzip", "binary/octet-stream", "bytes", ""]
    );
}

#[test]
fn a_condition_is_judged_against_the_newest_upload_and_failing_it_is_no_denial() {
    let world = World::new();
    let up = world.up("[upload]");
    let put = |condition: &str, body: &str| code(&s3(&up, "PUT /diffs/a", &format!("{condition}\r\n"), body));
    let current = format!("If-Match: {ETAG_OF_HELLO}");
    assert_eq!(put(&current, "hello"), (404, "NoSuchKey".into()));
    assert_eq!(put("If-None-Match: *", "hello").0, 200);
    assert_eq!(put("If-None-Match: *", "x"), (412, "PreconditionFailed".into()));

    let heads = [
        (current.as_str(), 200),
        ("If-Match: \"other\"", 412),
        (&format!("If-None-Match: {ETAG_OF_HELLO}"), 304),
        ("If-Modified-Since: Fri, 01 Jan 2100 00:00:00 GMT", 304),
        ("If-Modified-Since: Sat, 01 Jan 2000 00:00:00 GMT", 200),
        ("If-Unmodified-Since: Sat, 01 Jan 2000 00:00:00 GMT", 412),
    ];
    for (condition, status) in heads {
        assert_eq!(s3(&up, "HEAD /diffs/a", &format!("{condition}\r\n"), "").status, status, "{condition}");
    }

    let upload = Multipart::begin(&up, "/diffs/a");
    let part = upload.part(&up, 1, "in parts");
    assert_eq!([put(&current, "second").0, put(&current, "third").0], [200, 412]);
    assert_eq!(upload.complete(&up, &format!("{current}\r\n"), &[&part]).status, 412);
    assert_eq!(upload.complete(&up, "If-Match: *\r\n", &[&part]).status, 200);
    assert_eq!(upload.ask(&up, "DELETE", "", "").status, 404);
    assert_eq!(columns(&world, "size"), ["5", "6", "8"]);
    assert_eq!(world.events(UPLOAD).iter().find(|event| event["outcome"] == "deny"), None);
}

#[test]
fn a_listing_repeats_what_it_was_asked_and_takes_only_its_own_tokens() {
    let world = World::new();
    let up = world.up("[upload]");
    for key in ["a", "b", "c", "d"] {
        s3(&up, &format!("PUT /diffs/{key}"), "", "");
    }
    let list = |query: &str| s3(&up, &format!("GET /diffs?{query}"), "", "");
    let first = list("list-type=2&start-after=a&max-keys=1&continuation-token=");
    assert_eq!(
        ["Key", "StartAfter", "ContinuationToken"].map(|tag| elements(&first, tag)),
        [["b"], ["a"], [""]]
    );
    let token = elements(&first, "NextContinuationToken").remove(0);
    let second = list(&format!("list-type=2&start-after=a&continuation-token={token}"));
    assert_eq!(elements(&second, "Key"), ["c", "d"]);
    assert_eq!(elements(&second, "ContinuationToken"), [token]);
    for query in ["list-type=2&continuation-token=made-up", "max-keys=many", "max-keys=-1"] {
        assert_eq!(code(&list(query)), (400, "InvalidArgument".into()), "{query}");
    }
    let owners =
        ["", "list-type=2", "list-type=2&fetch-owner=true"].map(|query| elements(&list(query), "ID").len());
    assert_eq!(owners, [4, 0, 4]);
    assert_eq!(elements(&list("versions&key-marker=c"), "VersionId"), ["null"]);
}

#[test]
fn housekeeping_is_neither_an_artifact_nor_a_refusal() {
    let world = World::new();
    let mut up = world.up("[upload]\nmax_files = 1");
    let keys = |up: &Up| elements(&s3(up, "GET /diffs", "", ""), "Key");
    let delete = |names: &[&str]| {
        let objects: String =
            names.iter().map(|name| format!("<Object><Key>{name}</Key></Object>")).collect();
        format!("<Delete>{objects}</Delete>")
    };
    for (line, status) in [
        ("PUT /diffs/a/", 200),
        ("PUT /diffs/b/", 200),
        ("PUT /diffs/c_$folder$", 200),
        ("PUT /diffs/a/file", 200),
        ("HEAD /diffs/a/", 200),
        ("GET /diffs/a/", 200),
        ("GET /diffs/missing", 404),
        ("DELETE /diffs/missing", 204),
        ("DELETE /diffs/b/", 204),
        ("GET /diffs?versioning", 200),
        ("GET /diffs?acl", 200),
        ("GET /diffs?object-lock", 404),
        ("GET /diffs?analytics", 501),
        ("GET /diffs/a/file?tagging", 200),
        ("GET /diffs/a/file?attributes", 200),
    ] {
        assert_eq!(s3(&up, line, "", "").status, status, "{line}");
    }
    up.crash(UPLOAD);
    assert_eq!(keys(&up), ["a/", "a/file", "c_$folder$"]);
    assert_eq!(elements(&s3(&up, "POST /diffs?delete", "", delete(&["a/", "none"])), "Key"), ["a/", "none"]);
    assert_eq!((keys(&up).len(), columns(&world, "name")), (2, vec!["a/file".to_owned()]));
    assert_eq!(world.events(UPLOAD).iter().find(|event| event["outcome"] != "allow"), None);

    assert_eq!(code(&s3(&up, "POST /diffs?delete", "", delete(&["a/file"]))), (200, "AccessDenied".into()));
    assert_eq!(s3(&up, "PUT /diffs/d/", "", "contents").reason(), "too-many-files");
    assert_eq!(world.event(UPLOAD, "write-only")["target"], "a/file");
    assert_eq!(keys(&up).len(), 2);
}

#[test]
fn a_folder_markers_name_is_charged_and_stays_charged() {
    let world = World::new();
    let mut up = world.up("[upload]\nmax_total = 10\nmax_file = 10");
    assert_eq!(
        [s3(&up, "PUT /diffs/12345/", "", "").status, s3(&up, "DELETE /diffs/12345/", "", "").status],
        [200, 204]
    );
    up.crash(UPLOAD);
    assert_eq!(s3(&up, "PUT /diffs/12345/", "", "").reason(), "total-too-large");
}
