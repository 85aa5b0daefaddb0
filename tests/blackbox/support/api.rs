//! Calls to the operator API of an `up`, over its socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::Value;

use super::Up;

impl Up {
    /// `request` is a method and a path.
    pub(crate) fn call_raw(&self, request: &str, body: &str) -> (u16, Vec<u8>) {
        let mut stream = UnixStream::connect(self.ready["api"]["socket"].as_str().unwrap()).unwrap();
        let mut answer = Vec::new();
        write!(stream, "{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        let start = answer.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4;
        (str::from_utf8(&answer[9..12]).unwrap().parse().unwrap(), answer.split_off(start))
    }

    pub(crate) fn call(&self, request: &str, body: Value) -> (u16, Value) {
        let (status, body) =
            self.call_raw(request, &if body.is_null() { String::new() } else { body.to_string() });
        (status, serde_json::from_slice(&body).unwrap_or_default())
    }

    #[track_caller]
    pub(crate) fn ask(&self, request: &str, body: Value) -> Value {
        let (status, answer) = self.call(request, body);
        assert!(status < 300, "{request}: {answer}");
        answer
    }

    /// `sample` is a name with its labels, as the page has it.
    pub(crate) fn metric(&self, sample: &str) -> Option<u64> {
        let page = String::from_utf8(self.call_raw("GET /metrics", "").1).unwrap();
        page.lines().find_map(|line| line.strip_prefix(sample)?.strip_prefix(' ')?.parse().ok())
    }
}
