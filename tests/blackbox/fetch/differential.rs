//! The same requests and responses, through a blind tunnel and inspected. curl is the client, so that what it makes of
//! a sloppy response is a real client's reading. The differences are those under "What inspection changes" in
//! `docs/requests.md`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::sync::mpsc;

use outgate_net::Offer;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::*;

const EXCHANGES: usize = 300;
/// These describe one connection, or the framing of a body, and each hop has its own.
const PER_HOP: [&str; 8] =
    ["connection", "content-length", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "host"];

/// A message as its receiver understands it: headers in lower case and in order of name, and the body unframed.
#[derive(Debug, PartialEq)]
struct Message {
    start: String,
    headers: Vec<(String, String)>,
    body: String,
}

impl Message {
    fn new(start: String, head: &[u8], body: &[u8]) -> Self {
        let head =
            head.escape_ascii().to_string().replace("\\r\\n", "\\n").replace("\\t", " ").replace("\\n ", " ");
        let pair = |line: &str| {
            let (name, value) = line.split_once(':')?;
            Some((name.trim().to_lowercase(), Vec::from_iter(value.split_whitespace()).join(" ")))
        };
        let mut headers = Vec::from_iter(head.split("\\n").filter_map(pair));
        headers.retain(|(name, _)| !PER_HOP.contains(&name.as_str()));
        headers.sort_by(|a, b| a.0.cmp(&b.0));
        Self { start, headers, body: outgate_trace::sha256_hex(body) }
    }
}

fn pick<T: Copy>(rng: &mut TestRng, choices: &[T]) -> T {
    choices[rng.next_u32() as usize % choices.len()]
}

fn body(rng: &mut TestRng) -> Vec<u8> {
    let mut bytes = vec![0; pick(rng, &[0, 1, 100, 5000, 70_000, 400_000])];
    rng.fill_bytes(&mut bytes);
    bytes
}

/// curl's arguments, the target, and the body.
fn request(rng: &mut TestRng) -> (Vec<&'static str>, Vec<u8>, Option<Vec<u8>>) {
    let paths: [&[u8]; 10] = [
        b"/",
        b"/a/b.html",
        b"/@scope%2Fname",
        b"//a;b=c",
        b"/a/../b",
        b"/{x}|\"y\"",
        b"/<a>`b`",
        "/é".as_bytes(),
        b"/%zz%",
        b"/a\\b^[c]",
    ];
    let queries: [&[u8]; 9] = [
        b"",
        b"?",
        b"?a=1&a=2;b",
        b"?q=stars:>100",
        b"?query=up{job=\"web\"}",
        b"?a[]=<b>&c=`d`|e",
        b"?latin=\xe9\xff",
        "?q=日本語".as_bytes(),
        b"?_method=DELETE",
    ];
    let headers = [
        "X-Twice: one",
        "X-Twice: two",
        "X-Empty;",
        "x_under: é",
        "Cookie: a=1; b=2",
        "Range: bytes=2-5",
        "Accept-Encoding: br, gzip",
        "X-HTTP-Method-Override: PATCH",
        "Authorization: Bearer 8f3a9c1d7e5b2046a8c9d0e1",
        "If-None-Match: W/\"a\"",
        "X-Original-URL: /other",
    ];
    let method = pick(rng, &["GET", "GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS", "PROPFIND"]);
    let version = pick(rng, &["--http1.0", "--http1.1", "--http1.1", "--http2", "--http2"]);
    let mut arguments =
        if method == "HEAD" { vec![version, "--head"] } else { vec![version, "--request", method] };
    for _ in 0..rng.next_u32() % 4 {
        let header = pick(rng, &headers);
        if !arguments.contains(&header) {
            arguments.extend(["--header", header]);
        }
    }
    let body = (method != "HEAD" && rng.next_u32().is_multiple_of(2)).then(|| body(rng));
    if body.is_some() {
        arguments.extend(["--data-binary", "@request"]);
        let framing = pick(rng, &["X-Plain: 1", "Transfer-Encoding: chunked", "Expect: 100-continue"]);
        arguments.extend(["--header", framing].into_iter().filter(|_| version != "--http1.0"));
    }
    (arguments, [pick(rng, &paths), pick(rng, &queries)].concat(), body)
}

fn response(rng: &mut TestRng, is_head: bool, is_http_10: bool) -> Vec<u8> {
    let statuses = [
        "200 OK",
        "200 OK",
        "200",
        "200 ",
        "206 Part",
        "204 No Content",
        "304 Same",
        "302 Found",
        "404 Nö",
        "599 Odd",
    ];
    let headers = [
        "Set-Cookie: a=1",
        "Set-Cookie: b=2; HttpOnly",
        "X-Folded: one\r\n two",
        "X-Spaced : value",
        "X-Empty:",
        "X-Padded:   value \t",
        "X-Text: é",
        "Location: /a b",
        "Content-Type: text/html;charset=x",
        "no colon here",
        "Content-Encoding: br",
        "Connection: close",
        "Keep-Alive: timeout=5",
    ];
    let status = pick(rng, &statuses);
    let is_old = is_http_10 || rng.next_u32().is_multiple_of(5);
    let has_body = !status.starts_with("204") && !status.starts_with("304");
    let body = if has_body { body(rng) } else { Vec::new() };
    let mut head = format!("HTTP/1.{} {status}\r\n", u8::from(!is_old));
    for _ in 0..rng.next_u32() % 5 {
        head += &format!("{}\r\n", pick(rng, &headers));
    }
    let length = body.len();
    let framed = match pick(rng, if is_old || !has_body { &[0, 1, 2] } else { &[0, 1, 2, 3, 4] }) {
        0 => body,
        repeats @ (1 | 2) => {
            head += &format!("Content-Length: {length}\r\n").repeat(repeats);
            body
        }
        kind => {
            head += if kind == 3 {
                "Transfer-Encoding: chunked\r\n"
            } else {
                "Content-Length: 1\r\ntransfer-encoding: Chunked\r\n"
            };
            let chunk =
                |part: &[u8]| [format!("{:X};a=b\r\n", part.len()).as_bytes(), part, b"\r\n"].concat();
            body.chunks(9000).flat_map(chunk).chain(*b"0\r\n\r\n").collect()
        }
    };
    head += "\r\n";
    if rng.next_u32().is_multiple_of(6) {
        head = head.replace("\r\n", "\n");
    }
    [head.as_bytes(), if is_head { &[] } else { &framed }].concat()
}

fn read_request(stream: &mut BufReader<impl Read + Write>) -> Message {
    let line = |stream: &mut BufReader<_>| {
        let mut line = Vec::new();
        BufRead::read_until(stream, b'\n', &mut line).unwrap();
        line
    };
    let start = line(stream).escape_ascii().to_string();
    let head =
        Vec::from_iter(std::iter::repeat_with(|| line(stream)).take_while(|line| line.len() > 2)).concat();
    let lowered = String::from_utf8_lossy(&head).to_lowercase();
    if lowered.contains("expect: 100") {
        stream.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n").unwrap();
    }
    let mut body = Vec::new();
    let mut take =
        |stream: &mut BufReader<_>, length| Read::take(stream, length).read_to_end(&mut body).unwrap();
    if let Some((_, rest)) = lowered.split_once("content-length: ") {
        take(stream, rest.lines().next().unwrap().parse().unwrap());
    } else if lowered.contains("transfer-encoding: chunked") {
        loop {
            let size = u64::from_str_radix(str::from_utf8(&line(stream)).unwrap().trim(), 16).unwrap();
            take(stream, size);
            line(stream);
            if size == 0 {
                break;
            }
        }
    }
    Message::new(start.rsplit_once(" HTTP/").unwrap().0.to_owned(), &head, &body)
}

#[test]
#[ignore = "needs curl"]
fn the_client_and_the_origin_see_the_same_tunnelled_and_inspected() {
    let mut world = World::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    world.routes =
        format!("'blind.test:443' = '{0}'\n'read.test:443' = '{0}'\n", listener.local_addr().unwrap());
    let config = world.authority.server_config(&["blind.test", "read.test"], Offer::Http1).unwrap();
    let (responses, next_response) = mpsc::channel::<Vec<u8>>();
    let (arrived, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for response in next_response {
            let socket = listener.accept().unwrap().0;
            socket.set_nodelay(true).unwrap();
            let tls =
                rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), socket);
            let mut stream = BufReader::new(tls);
            arrived.send(read_request(&mut stream)).unwrap();
            let tls = stream.get_mut();
            // A client may leave before a body that it does not need.
            _ = tls.write_all(&response);
            tls.conn.send_close_notify();
            _ = tls.flush();
        }
    });
    let up = world.up("fetch.allow = [{ host = 'blind.test', inspect = false }, { host = 'read.test' }]");
    world.write("roots.pem", world.broker_authority() + world.authority.pem());

    let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut compared = 0;
    for _ in 0..EXCHANGES {
        let (arguments, target, body) = request(&mut rng);
        let response = response(&mut rng, arguments.contains(&"--head"), arguments.contains(&"--http1.0"));
        world.write("request", body.unwrap_or_default());
        let exchange = |host: &str| {
            responses.send(response.clone()).unwrap();
            world.write("response", "");
            let ran = Command::new("curl")
                .args([
                    "-q",
                    "--silent",
                    "--globoff",
                    "--path-as-is",
                    "--max-time",
                    "30",
                    "--noproxy",
                    "",
                    "--cacert",
                ])
                .args([
                    "roots.pem",
                    "--suppress-connect-headers",
                    "--dump-header",
                    "-",
                    "--output",
                    "response",
                    "--proxy",
                ])
                .arg(up.address("fetch").to_string())
                .args(&arguments)
                .arg(std::ffi::OsString::from_vec([format!("https://{host}").as_bytes(), &target].concat()))
                .current_dir(world.path(""))
                .output()
                .unwrap();
            let start = ran.stdout.windows(5).rposition(|word| word == b"HTTP/").unwrap_or(0);
            let status =
                String::from_utf8_lossy(&ran.stdout[start..]).split_whitespace().nth(1).map(str::to_owned);
            let body = if arguments.contains(&"--head") {
                Vec::new()
            } else {
                std::fs::read(world.path("response")).unwrap()
            };
            let seen = requests.recv_timeout(std::time::Duration::from_secs(30)).ok();
            (ran.status.code(), seen, Message::new(status.unwrap_or_default(), &ran.stdout[start..], &body))
        };
        let tunnelled = exchange("blind.test");
        let inspected = exchange("read.test");
        // What curl itself can't read needn't fail when inspected.
        if tunnelled.0 == Some(0) {
            compared += 1;
            let head = response[..response.len().min(300)].escape_ascii();
            assert_eq!(inspected, tunnelled, "{arguments:?} {}\n{head}", target.escape_ascii());
        }
    }
    assert!(compared > EXCHANGES * 3 / 4, "{compared}");
    up.stop();
    assert!(world.events(FETCH).iter().all(|event| event["outcome"] == "allow"));
}
