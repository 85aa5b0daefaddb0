//! A running `outgate up`, and requests to its brokers.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use hickory_proto::rr::RecordType;
use outgate_fixtures::{Connection, Response, query};
use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{World, eventually};

thread_local! {
    static SOURCE: Cell<Option<IpAddr>> = const { Cell::new(None) };
}

/// On loopback, and clear of the addresses that servers have.
pub(crate) fn address_of(machine: u32) -> IpAddr {
    (0x7f01_0000 + machine).to_be_bytes().into()
}

pub(crate) fn kill(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// The ID of a process that `parent` started.
pub(crate) fn child_named(parent: u32, name: &str) -> u32 {
    let read = |path: String| std::fs::read_to_string(path).unwrap();
    let children = read(format!("/proc/{parent}/task/{parent}/children"));
    let is_named = |pid: &&str| read(format!("/proc/{pid}/comm")).trim_end() == name;
    children.split_whitespace().find(is_named).unwrap().parse().unwrap()
}

/// Killed when dropped, so that a failed test leaves nothing running. Its messages go to `up.log`.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub(crate) fn start(mut command: Command) -> Self {
        let log = std::fs::File::options()
            .append(true)
            .create(true)
            .open(command.get_current_dir().unwrap().join("up.log"))
            .unwrap();
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Empty once every process that holds the pipe has ended.
    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub(crate) fn end_with(&mut self, signal: Signal) -> Option<i32> {
        kill(self.child.id(), signal);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub(crate) struct Up {
    pub(crate) process: Process,
    pub(crate) ready: Value,
}

impl Up {
    pub(crate) fn start(command: Command) -> Self {
        let mut up = Self { process: Process::start(command), ready: Value::Null };
        up.await_ready();
        up
    }

    fn await_ready(&mut self) {
        self.ready = serde_json::from_str(&self.process.line()).expect("up never got ready");
    }

    pub(crate) fn pid(&self, role: &str) -> u32 {
        self.ready["pids"][role].as_u64().unwrap() as u32
    }

    /// Returns once the role has been replaced.
    pub(crate) fn crash(&mut self, role: &str) {
        kill(self.pid(role), Signal::KILL);
        self.await_ready();
    }

    pub(crate) fn stop(mut self) {
        assert_eq!(self.process.end_with(Signal::TERM), Some(0));
    }

    /// `broker` is a key of `[listen]`.
    pub(crate) fn address(&self, broker: &str) -> SocketAddr {
        self.ready["listen"][broker][0].as_str().unwrap().parse().unwrap()
    }

    pub(crate) fn open(&self, broker: &str) -> Connection {
        let to = self.address(broker);
        SOURCE.get().map_or_else(|| Connection::open(to), |source| Connection::open_from(source, to)).unwrap()
    }

    /// From here on, this thread's requests come from that machine.
    pub(crate) fn from(&self, machine: u32) -> &Self {
        SOURCE.set(Some(address_of(machine)));
        self
    }

    /// The reply's code: 0 for an answer.
    pub(crate) fn look_up(&self, name: &str) -> u8 {
        let socket = UdpSocket::bind((SOURCE.get().unwrap_or(address_of(0)), 0)).unwrap();
        let packet = query(name, RecordType::A).unwrap().to_vec().unwrap();
        let mut reply = [0; 512];
        socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        eventually("a DNS reply", || {
            socket.send_to(&packet, self.address("dns")).and(socket.recv(&mut reply)).ok()
        });
        reply[3] & 15
    }

    pub(crate) fn raw(&self, broker: &str, bytes: impl AsRef<[u8]>) -> Response {
        let mut connection = self.open(broker);
        connection.send(bytes).unwrap();
        connection.read_response().unwrap()
    }

    /// A proxy request.
    pub(crate) fn fetch(&self, method: &str, url: &str, body: &[u8]) -> Response {
        self.open("fetch").request(method, url.split('/').nth(2).unwrap(), url, body).unwrap()
    }

    pub(crate) fn get(&self, url: &str) -> Response {
        self.fetch("GET", url, b"")
    }

    pub(crate) fn connect(&self, authority: &str) -> (Response, Connection) {
        let mut connection = self.open("fetch");
        (connection.request("CONNECT", authority, authority, b"").unwrap(), connection)
    }

    #[track_caller]
    pub(crate) fn tunnel(&self, authority: &str) -> Connection {
        let (response, connection) = self.connect(authority);
        assert_eq!(response.status, 200, "{response:?}");
        connection
    }

    /// A connection to an inspected host, with its TLS done.
    pub(crate) fn inside(&self, world: &World, host: &str) -> Connection {
        self.tunnel(&format!("{host}:443")).start_tls(host, &world.broker_authority()).unwrap()
    }

    /// A proxy request with more headers, each ending in a line break.
    pub(crate) fn send(&self, method: &str, url: &str, headers: &str, body: impl AsRef<[u8]>) -> Response {
        let host = url.split('/').nth(2).unwrap();
        let body = body.as_ref();
        let length =
            if body.is_empty() { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        self.raw(
            "fetch",
            [format!("{method} {url} HTTP/1.1\r\nHost: {host}\r\n{headers}{length}\r\n").as_bytes(), body]
                .concat(),
        )
    }

    /// Returns the reply's code, which is 0 if the tunnel was granted.
    pub(crate) fn socks(&self, host: &str, port: u16) -> (u8, Connection) {
        let mut connection = self.open("fetch");
        let mut replies = [0; 12];
        connection
            .send([&[5, 1, 0, 5, 1, 0, 3, host.len() as u8], host.as_bytes(), &port.to_be_bytes()].concat())
            .unwrap();
        connection.read_exact(&mut replies).unwrap();
        assert_eq!(replies[..3], [5, 0, 5]);
        (replies[3], connection)
    }

    pub(crate) fn package(&self, path: &str) -> Response {
        self.open("packages").request("GET", "packages.outgate.internal", path, b"").unwrap()
    }

    pub(crate) fn put(&self, path: &str, body: &[u8]) -> Response {
        self.open("upload").request("PUT", "upload.outgate.internal", path, body).unwrap()
    }
}
