//! Multipart uploads: their caps, their ends, and a crash in the middle.

use outgate_trace::sha256_hex;

use super::*;

#[test]
fn parts_are_joined_in_order_and_a_key_across_two_is_found() {
    let world = World::new();
    let up = world.up("[upload]");
    let upload = Multipart::begin(&up, "/downloads/photo.png");
    let token = token();
    let second = upload.part(&up, 7, format!("{} # allow", &token[20..]));
    let stale = upload.part(&up, 1, "first try");
    let unused = upload.part(&up, 9, "unused");
    let padded = format!("<C><Part>{}</Part></C>", "<a/>".repeat(2000));
    for list in [padded, "<a>".repeat(9), format!("<C>{second}")] {
        assert!(upload.ask(&up, "POST", "", list).text().contains("MalformedXML"));
    }
    let first = upload.part(&up, 1, format!("key = {}", &token[..20]));
    assert_eq!(elements(&upload.ask(&up, "GET", "", ""), "PartNumber"), ["1", "7", "9"]);
    for parts in [&[&*stale, &second][..], &[&unused, &first], &[]] {
        assert_eq!(upload.complete(&up, "", parts).reason(), "part-invalid");
    }
    assert_eq!(
        upload.complete(&up, "x-amz-checksum-crc32: AAAAAA==\r\n", &[&first, &second]).reason(),
        "checksum-mismatch"
    );
    assert_eq!(artifacts(&world).len(), 0);

    let done = upload.complete(&up, "", &[&first, &second]);
    assert!(elements(&done, "ETag")[0].ends_with("-2\""), "{}", done.text());
    assert_eq!(upload.complete(&up, "", &[&first, &second]).body, done.body, "a retry gets the same answer");
    assert_eq!(upload.try_part(&up, 2, "late").reason(), "no-such-upload");
    let sha256 = sha256_hex(format!("key = {token} # allow").as_bytes());
    assert_eq!(
        columns(&world, "kind name sha256 verdict"),
        [format!("downloads photo.png {sha256} findings")]
    );
    assert_eq!(world.stored("artifacts/parts"), [""; 0]);
}

#[test]
fn unfinished_parts_count_until_they_are_given_up() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 60\nmax_total = 102\nmax_files = 2");
    let one = Multipart::begin(&up, "/diffs/1");
    let two = Multipart::begin(&up, "/diffs/2");
    assert_eq!(s3(&up, "POST /diffs/3?uploads", "", "").reason(), "too-many-files");
    one.part(&up, 1, [1; 30]);
    one.part(&up, 2, [1; 30]);
    assert_eq!(one.try_part(&up, 3, [1; 1]).reason(), "file-too-large");
    one.part(&up, 2, [9; 30]);
    assert_eq!(two.try_part(&up, 1, [2; 41]).reason(), "total-too-large");
    assert_eq!(
        Multipart { path: "/downloads/1", id: one.id.clone() }.try_part(&up, 3, "").reason(),
        "no-such-upload"
    );

    assert_eq!(one.ask(&up, "DELETE", "", "").status, 204);
    let used = two.part(&up, 1, [2; 50]);
    let _unused = two.part(&up, 2, [2; 10]);
    assert_eq!(two.complete(&up, "", &[&used]).status, 200);
    assert_eq!([51, 50].map(|size| up.put("/3", &vec![3; size]).status), [413, 201]);
}

#[test]
fn parallel_parts_never_pass_the_files_cap() {
    let world = World::new();
    let up = world.up("[upload]\nmax_file = 5500");
    let upload = Multipart::begin(&up, "/diffs/a");
    let announce = |number| {
        let mut connection = up.open("upload");
        let target = format!("/diffs/a?partNumber={number}&uploadId={}", upload.id);
        connection
            .send(format!(
                "PUT {target} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 1000\r\n\r\n"
            ))
            .unwrap();
        connection
    };
    let mut waiting: Vec<_> = (1..=20).map(announce).collect();
    let admitted = waiting
        .iter_mut()
        .map(|connection| connection.read_head().unwrap().status)
        .filter(|status| *status == 100);
    assert_eq!(admitted.count(), 5);
}

#[test]
fn abandoned_parts_expire_and_none_outlives_its_sandbox() {
    let world = World::new();
    let up = world.up("[upload]\nmax_total = 100\npart_timeout = '2s'");
    let upload = Multipart::begin(&up, "/diffs/a");
    upload.part(&up, 1, [1; 90]);
    assert_eq!(world.event(UPLOAD, "upload-abandoned")["rule"], "upload.part_timeout");
    assert_eq!(
        (world.stored("artifacts/parts").len(), upload.try_part(&up, 2, "x").reason()),
        (0, "no-such-upload")
    );
    Multipart::begin(&up, "/diffs/b").part(&up, 1, [2; 90]);
    Multipart::begin(&up, "/diffs/no-parts");
    up.stop();
    assert_eq!(world.stored("artifacts/parts"), [""; 0]);
    assert_eq!(world.up("[upload]\nmax_total = 100").put("/c", &[3; 99]).status, 201);
}

#[test]
fn acknowledged_parts_survive_a_crash_and_stay_charged() {
    let world = World::new();
    let mut up = world.up("[upload]\nmax_total = 101");
    let upload = Multipart::begin(&up, "/diffs/a");
    let first = upload.part(&up, 1, [1; 60]);
    world.write("state/artifacts/parts/box/00ff", "never acknowledged");
    up.crash(UPLOAD);
    assert_eq!((world.stored("artifacts/parts").len(), upload.try_part(&up, 2, [2; 41]).status), (1, 413));
    let second = upload.part(&up, 2, [2; 40]);
    let done = upload.complete(&up, "", &[&first, &second]);
    up.crash("control");
    assert_eq!(upload.complete(&up, "", &[&first, &second]).body, done.body);
    assert_eq!(up.put("/b", b"").reason(), "total-too-large");
    assert_eq!(
        columns(&world, "size sha256"),
        [format!("100 {}", sha256_hex(&[&[1; 60][..], &[2; 40]].concat()))]
    );
    let sent: u64 = world.events(UPLOAD).iter().map(|event| event["bytes_out"].as_u64().unwrap()).sum();
    assert_eq!(sent, 100, "the trace counts each byte once");
}

#[test]
fn a_slow_completion_keeps_its_client_waiting_and_then_tells_how_it_went() {
    let world = World::new();
    let up = world.up("[upload]");
    let upload = Multipart::begin(&up, "/diffs/a");
    let list = format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", upload.part(&up, 1, "x"));
    let head = format!(
        "POST /diffs/a?uploadId={} HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n",
        upload.id,
        list.len()
    );
    let mut waiting = [up.open("upload"), up.open("upload")];
    for connection in waiting.iter_mut() {
        connection.send(&head).unwrap();
    }
    let endings = [(list.replace(">1<", ">2<"), "<Code>InvalidPart</Code>"), (list, "<ETag>")];
    for (connection, (list, expected)) in waiting.iter_mut().zip(endings) {
        assert_eq!(connection.read_head().unwrap().status, 200);
        connection.send(list).unwrap();
        let chunks =
            std::iter::repeat_with(|| connection.read_chunk().unwrap()).take_while(|chunk| !chunk.is_empty());
        let document = String::from_utf8(chunks.flatten().collect()).unwrap();
        assert!(document.starts_with("<?xml") && document.contains(expected), "{document}");
    }
}
