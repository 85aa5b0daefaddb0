//! The upload broker and `artifacts`.

mod clients;
mod conformance;
mod multipart;
mod plain;
mod release;
mod review;
mod s3;

use outgate_fixtures::Response;
use serde_json::Value;

use crate::support::*;

const UPLOAD: &str = "upload-broker";
const SIGNED: &str = "Authorization: AWS4-HMAC-SHA256 Credential=outgate\r\n";

fn artifacts(world: &World) -> Vec<Value> {
    world.outgate("artifacts list box --json").exits(0).rows()
}

/// These fields of each artifact, with spaces between.
fn columns(world: &World, fields: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let row = |row: &Value| Vec::from_iter(fields.split(' ').map(|field| text(&row[field]))).join(" ");
    artifacts(world).iter().map(row).collect()
}

/// `line` is the method and the target. Each of `headers` ends in a line break.
fn s3(up: &Up, line: &str, headers: &str, body: impl AsRef<[u8]>) -> Response {
    let body = body.as_ref();
    let mut connection = up.open("upload");
    let head =
        format!("{line} HTTP/1.1\r\nHost: x\r\n{SIGNED}{headers}Content-Length: {}\r\n\r\n", body.len());
    connection.send([head.as_bytes(), body].concat()).unwrap();
    if line.starts_with("HEAD") { connection.read_head() } else { connection.read_response() }.unwrap()
}

fn elements(response: &Response, tag: &str) -> Vec<String> {
    let text = response.text();
    text.split(&format!("<{tag}>")).skip(1).map(|rest| rest.split('<').next().unwrap().to_owned()).collect()
}

struct Multipart<'a> {
    path: &'a str,
    id: String,
}

impl<'a> Multipart<'a> {
    fn begin(up: &Up, path: &'a str) -> Self {
        Self { path, id: elements(&s3(up, &format!("POST {path}?uploads"), "", ""), "UploadId").remove(0) }
    }

    fn ask(&self, up: &Up, method: &str, headers: &str, body: impl AsRef<[u8]>) -> Response {
        s3(up, &format!("{method} {}?uploadId={}", self.path, self.id), headers, body)
    }

    fn try_part(&self, up: &Up, number: u32, body: impl AsRef<[u8]>) -> Response {
        s3(up, &format!("PUT {}?partNumber={number}&uploadId={}", self.path, self.id), "", body)
    }

    /// Returns its place in the list of parts.
    #[track_caller]
    fn part(&self, up: &Up, number: u32, body: impl AsRef<[u8]>) -> String {
        let response = self.try_part(up, number, body);
        let etag = response.header("etag").unwrap_or_else(|| panic!("{}", response.text()));
        format!("<Part><ETag>{}</ETag><PartNumber>{number}</PartNumber></Part>", etag.replace('"', "&quot;"))
    }

    fn complete(&self, up: &Up, headers: &str, parts: &[&str]) -> Response {
        self.ask(
            up,
            "POST",
            headers,
            format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts.concat()),
        )
    }
}

#[test]
fn an_upload_is_a_decision_and_an_end_under_their_documented_names() {
    let world = World::new();
    let up = world.up("[upload]");
    assert_eq!(up.put("/artifacts/a.txt", b"data").status / 100, 2);
    world.event(UPLOAD, "stored");
    let events = world.events(UPLOAD);
    let of_the_upload = events.iter().filter(|event| event["target"] == "a.txt");
    let names: Vec<_> = of_the_upload.map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["upload.request", "upload.end"]);
}
