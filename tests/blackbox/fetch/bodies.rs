//! Rules on bodies: their size, and the values of JSON fields.

use std::io::Write;

use outgate_fixtures::Reply;

use crate::support::*;

const JSON: &str = "Content-Type: application/json\r\n";
const NO_SEARCH: &str = "deny_json = { 'tools.type' = ['web_search*'] }\n";

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub(super) fn chunked(head: &str, pieces: &[&[u8]]) -> Vec<u8> {
    let chunks = pieces
        .iter()
        .flat_map(|piece| [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
    format!("{head}Transfer-Encoding: chunked\r\n\r\n").bytes().chain(chunks).chain(*b"0\r\n\r\n").collect()
}

#[test]
fn a_denied_value_never_leaves_however_the_body_is_sent() {
    let world = World::new();
    // The wider rule comes first, and must not take these requests.
    let up = world.up(&format!("{ALLOW_OK}{ALLOW_OK}max_request = '64KiB'\n{NO_SEARCH}"));
    let search = br#"{"tools":[{"type":"custom"},{"type":"web_search_2025"}]}"#;
    let plain = br#"{"tools":[{"type":"custom"}]}"#;
    let zipped = format!("{JSON}Content-Encoding: gzip\r\n");
    for (headers, body, reason) in [
        (JSON, search.to_vec(), "body-denied"),
        (&zipped, gzip(search), "body-denied"),
        (&zipped, [gzip(plain), gzip(search)].concat(), "body-unreadable"),
        (&zipped, gzip(&[b' '; 100_000]), "request-too-large"),
        (JSON, [&plain[..], search].concat(), "body-unreadable"),
        (JSON, [&[b' '; 70_000][..], search].concat(), "request-too-large"),
        (&format!("{JSON}Content-Encoding: br\r\n"), plain.to_vec(), "body-unreadable"),
        ("Content-Type: application/json; charset=utf-7\r\n", plain.to_vec(), "body-unreadable"),
        ("Content-Type: application/x-www-form-urlencoded\r\n", plain.to_vec(), "body-unreadable"),
    ] {
        assert_eq!(up.send("POST", "https://ok.test/", headers, body).reason(), reason, "{headers}");
        world.event(FETCH, reason);
    }
    let head = format!("POST / HTTP/1.1\r\nHost: ok.test\r\n{JSON}");
    let mut inside = up.inside(&world, "ok.test");
    inside.send(chunked(&head, &[&search[..44], &search[44..]])).unwrap();
    assert_eq!(inside.read_response().unwrap().reason(), "body-denied");
    assert_eq!(world.origin.connections(), 0);

    inside.send(chunked(&head, &[&plain[..9], &plain[9..]])).unwrap();
    assert_eq!(inside.read_response().unwrap().status, 200);
    assert_eq!(
        up.send(
            "POST",
            "https://ok.test/",
            &format!("{zipped}Connection: content-encoding\r\n"),
            gzip(plain)
        )
        .status,
        200
    );
    let seen = world.origin.requests();
    assert_eq!([&seen[0].body, &seen[1].body], [&plain.to_vec(), &gzip(plain)]);
    assert_eq!(seen[1].headers["content-encoding"], "gzip");
}

#[test]
fn another_spelling_of_a_checked_request_does_not_fall_to_a_wider_rule() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}methods = ['POST']\npaths = ['/v1/ask']\n{NO_SEARCH}{ALLOW_OK}"));
    let search = r#"{"tools":[{"type":"web_search"}]}"#;
    for (method, path) in
        [("POST", "/v1/%61sk"), ("POST", "/V1//ask/"), ("POST", "/x/../v1/ask"), ("post", "/v1/ask")]
    {
        assert_eq!(
            up.send(method, &format!("https://ok.test{path}"), JSON, search).reason(),
            "path-ambiguous",
            "{path}"
        );
    }
    assert_eq!(world.origin.connections(), 0);
    assert_eq!(up.send("POST", "https://ok.test/v1/other", JSON, search).status, 404);
}

#[test]
fn a_request_over_its_cap_is_refused_whole_or_cut_at_it() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}max_request = 1000"));
    let refused = up.fetch("PUT", "https://ok.test/", &[0; 1001]);
    assert_eq!((refused.status, refused.reason(), world.origin.connections()), (413, "request-too-large", 0));
    let streamed = up.raw("fetch", chunked("PUT / HTTP/1.1\r\nHost: ok.test\r\n", &[&[0; 600][..]; 9]));
    assert_eq!(streamed.reason(), "request-too-large");
    assert!(world.origin.requests().iter().all(|seen| seen.body.len() <= 1000));
    assert_eq!(up.fetch("PUT", "https://ok.test/", &[0; 1000]).status, 200);
}

#[test]
fn a_response_over_its_cap_is_refused_whole_or_never_looks_whole() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.origin.serve("/fits", Reply::ok(vec![0; 10]));
    world.origin.serve("/big", Reply::ok(vec![0; 11]));
    let up = world.up(&format!("{ALLOW_OK}max_response = 10\n{}max_response = 10", Script::RULE));
    assert_eq!(up.get("https://ok.test/fits").body.len(), 10);
    assert_eq!(up.get("https://ok.test/big").reason(), "response-too-large");
    assert_eq!(up.fetch("HEAD", "https://ok.test/big", b"").status, 200);

    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    origin.head();
    origin.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\n123456\r\n");
    assert_eq!((client.read_head().unwrap().status, client.read_chunk().unwrap().len()), (200, 6));
    origin.send("6\r\n123456\r\n0\r\n\r\n");
    assert!(client.read_chunk().is_err());
    world.await_count(FETCH, "response-too-large", 2);
}

#[test]
fn a_rule_for_reading_forwards_no_body_and_no_override() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}methods = ['GET']\nmax_rate = '1/h'"));
    let mut inside = up.inside(&world, "ok.test");
    inside.send(chunked("GET / HTTP/1.1\r\nHost: ok.test\r\n", &[b"secret"])).unwrap();
    assert_eq!(
        (inside.read_response().unwrap().reason(), world.origin.connections()),
        ("body-not-allowed", 0)
    );
    let overrides = "X-HTTP-Method-Override: DELETE\r\nX_Original_URL: /admin\r\nAccept: */*\r\n";
    assert_eq!([(); 2].map(|()| up.send("GET", "https://ok.test/", overrides, "").status), [200, 429]);
    assert_eq!(world.origin.requests()[0].headers.keys().collect::<Vec<_>>(), ["host", "accept"]);
}
