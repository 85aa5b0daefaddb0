//! An origin that echoes the credential in a roundabout way.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_fixtures::{Reply, Seen};

use crate::support::*;

const SECRET: &str = "madeUp/Token+5c1f9e77d2Qx8Lm3Vb7Rt0Kp4Zs6Wd=";

fn start(world: &World) -> Up {
    world.write("key", SECRET);
    world.up(&format!("credentials.key.from_file = 'key'\n{ALLOW_OK}credential = 'key'"))
}

/// Answers as a file server does.
fn ranged(whole: Vec<u8>) -> impl Fn(&Seen) -> Reply {
    move |seen| {
        let Some(range) = seen.headers.get("range") else { return Reply::ok(whole.clone()) };
        let (first, last) = range.to_str().unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
        let (first, last) = match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), last) => (first, last.unwrap_or(usize::MAX).min(whole.len() - 1)),
            (Err(_), count) => (whole.len().saturating_sub(count.unwrap()), whole.len() - 1),
        };
        let part = Reply { status: 206, ..Reply::ok(whole[first..=last].to_vec()) };
        part.with("content-range", &format!("bytes {first}-{last}/{}", whole.len()))
    }
}

#[test]
fn ranges_are_cut_from_the_scrubbed_whole() {
    let world = World::new();
    let filler = "0123456789 ".repeat(20_000);
    world.origin.answer("/log", ranged(format!("{filler}{SECRET} {filler}").into_bytes()));
    let expected = format!("{filler}{} {filler}", "*".repeat(SECRET.len()));
    let up = start(&world);
    let mut client = up.inside(&world, "ok.test");
    let mut get = |range: &str| {
        client.send(format!("GET /log HTTP/1.1\r\nHost: ok.test\r\nRange: bytes={range}\r\n\r\n")).unwrap();
        client.read_response().unwrap()
    };
    let total = expected.len();
    let small = (filler.len() - 3..filler.len() + SECRET.len()).step_by(3).map(|first| (first, first + 2));
    for (first, last) in small.chain([(0, 0), (5, 300_000), (total - 1, total - 1)]) {
        let part = get(&format!("{first}-{last}"));
        assert_eq!(
            (part.status, part.header("content-range")),
            (206, Some(&*format!("bytes {first}-{last}/{total}")))
        );
        assert!(part.text() == expected[first..=last], "{first}-{last}");
    }
    assert!(get(&format!("{}-", filler.len() + 9)).text() == expected[filler.len() + 9..]);
    assert!(get(&format!("-{}", filler.len() + 9)).text() == expected[total - filler.len() - 9..]);
    assert_eq!(get(&format!("{total}-")).status, 416);
    assert!(get("0-1,5-6").text() == expected);
}

#[test]
fn escaped_wrapped_and_cut_echoes_are_masked() {
    let world = World::new();
    let up = start(&world);
    let line = format!("Authorization: Bearer {SECRET}\n");
    let in_lines =
        |width| STANDARD.encode(&line).as_bytes().chunks(width).collect::<Vec<_>>().join(&b"\r\n"[..]);
    let echoes = [
        line.replace('/', "&#x2F;").replace('+', "&plus;").replace('=', "&#61;").into_bytes(),
        line.bytes().flat_map(|byte| format!("&#{byte};").into_bytes()).collect(),
        line.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        line.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        in_lines(64),
        in_lines(40),
        hex::encode(&line).into_bytes(),
        format!("{}...", &line[..line.len() - 2]).into_bytes(),
        format!("...{}", &SECRET[14..]).into_bytes(),
    ];
    for echo in echoes {
        world.origin.serve("/echo", Reply::ok(echo.clone()));
        let body = up.get("https://ok.test/echo").body;
        let masked = body.iter().filter(|byte| **byte == b'*').count();
        assert!(body.len() == echo.len() && masked >= SECRET.len() - 14, "{}", body.escape_ascii());
    }
}

#[test]
fn a_compressed_file_passes_as_it_is_unless_it_has_the_credential() {
    let world = World::new();
    let up = start(&world);
    let noise =
        String::from_iter((0..9000).map(|number| outgate_trace::sha256_hex(number.to_string().as_bytes())));
    let clean = gzip(noise.as_bytes());
    world.origin.answer("/clean.gz", ranged(clean.clone()));
    assert!(up.get("https://ok.test/clean.gz").body == clean);
    assert!(
        up.send("GET", "https://ok.test/clean.gz", "Range: bytes=70000-\r\n", "").body == clean[70_000..]
    );

    for packed in [gzip(SECRET.as_bytes()), zip_of(&[("log", &format!("key {SECRET} ").repeat(9))])] {
        world.origin.serve("/log", Reply::ok(packed));
        assert_eq!(up.get("https://ok.test/log").reason(), "credential-in-response");
    }
    world.origin.answer("/long.gz", ranged(gzip(format!("{noise} {SECRET}").as_bytes())));
    for range in ["", "Range: bytes=-100\r\n"] {
        let mut client = up.open("fetch");
        client.send(format!("GET https://ok.test/long.gz HTTP/1.1\r\nHost: ok.test\r\n{range}\r\n")).unwrap();
        assert!(client.read_response().is_err());
    }
    world.await_count(FETCH, "credential-in-response", 4);
}

#[test]
fn no_part_of_an_encoded_echo_gets_through_where_a_body_of_declared_length_is_split() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("key", SECRET);
    let up = world.up(&format!("credentials.key.from_file = 'key'\n{}credential = 'key'", Script::RULE));
    let body = format!("{}{} end", " ".repeat(100_000), hex::encode(SECRET));
    let mut client = up.inside(&world, "raw.test");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept_tls(&world);
    origin.head();
    origin.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", body.len(), &body[..100_020]));
    client.read_head().unwrap();
    let mut received = vec![0; body.len()];
    std::io::Read::read_exact(&mut client, &mut received[..99_000]).unwrap();
    origin.send(&body[100_020..]);
    std::io::Read::read_exact(&mut client, &mut received[99_000..]).unwrap();
    assert_eq!(str::from_utf8(&received).unwrap().trim(), format!("{} end", "*".repeat(2 * SECRET.len())));
}
