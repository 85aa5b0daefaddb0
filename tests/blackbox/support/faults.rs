//! The faults under which a stop must hold and a bystander be served. The tests and the benchmark share them.

use std::any::Any;
use std::net::UdpSocket;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hickory_proto::rr::RecordType;
use outgate_fixtures::{Connection, query};
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// The machines of the sandbox that is stopped, of the bystander, and of the first that misbehaves.
pub(crate) const STOPPED: u32 = 1;
pub(crate) const BYSTANDER: u32 = 2;
pub(crate) const HOSTILE: u32 = 10;

pub(crate) struct Fault {
    pub(crate) name: &'static str,
    /// The fault lasts until what this returns is dropped.
    pub(crate) begin: fn(&World, &Up) -> Box<dyn Any>,
    /// Whether it ends with a process being replaced, which is an outage in every receipt.
    pub(crate) is_an_outage: bool,
    pub(crate) has_slow_disk: bool,
}

impl Fault {
    pub(crate) const fn new(name: &'static str, begin: fn(&World, &Up) -> Box<dyn Any>) -> Self {
        Self { name, begin, is_an_outage: false, has_slow_disk: false }
    }
}

pub(crate) const LOCKED_DATABASE: Fault =
    Fault::new("a locked database, with an open waiting", lock_database);
pub(crate) const MASS_EXPIRY: Fault = Fault::new("300 sandboxes expiring", expire_many);
pub(crate) const SLOW_DISK: Fault =
    Fault { has_slow_disk: true, ..Fault::new("the same, with 50 ms for each flush", expire_many) };
pub(crate) const HUNG_CREDENTIAL: Fault =
    Fault::new("a credential's file that can't be opened", hang_credential);
pub(crate) const JSON_BOMBS: Fault = Fault::new("40 gzipped JSON bodies of 30 MB at a time", post_json_bombs);
pub(crate) const SLOW_SCANS: Fault = Fault::new("six sandboxes' slow scans", upload_archive_bombs);
pub(crate) const DNS_FLOOD: Fault = Fault::new("a DNS flood", flood_resolver);
pub(crate) const LOST_TRACE: Fault = Fault::new("a neighbour's trace removed", remove_a_trace);
pub(crate) const HUNG_BROKER: Fault =
    Fault { is_an_outage: true, ..Fault::new("a hung package broker", |_, up| hang(up, "pkg-broker")) };
pub(crate) const HUNG_CONTROL: Fault =
    Fault { is_an_outage: true, ..Fault::new("a hung control", |_, up| hang(up, "control")) };

/// An appliance with the sandboxes `stopped` and `bystander`, and the origin that the first has a tunnel to.
pub(crate) fn appliance_for_faults(fault: &Fault) -> (World, Up, Script) {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("secret", "0123456789abcdef");
    world.set_policy(&format!(
        "{ALLOW_OK}{}deny_json = {{ '**.type' = ['url'] }}\n[upload]\n[credentials.key]\nfrom_file = 'secret'
        [[fetch.allow]]\nhost = 'b.ok.test'\ncredential = 'key'",
        format_args!("{}[[fetch.allow]]\nhost = 'a.ok.test'\n", Script::TUNNEL_RULE)
    ));
    let mut command = world.command("up --json");
    if fault.has_slow_disk {
        let flushes = "fsync,fdatasync,syncfs";
        let mut strace = Command::new("strace");
        strace.args(["-Dfqq", "--seccomp-bpf", "-o", "/dev/null"]).current_dir(world.path(""));
        // strace stops a thread at every call until that has made a traced one, and each thread begins with this.
        strace.args([
            format!("-etrace={flushes},set_robust_list"),
            format!("-einject={flushes}:delay_enter=50000"),
        ]);
        strace.arg(OUTGATE).args(command.get_args());
        command = strace;
    }
    let up = Up::start(command);
    world.open(STOPPED, "stopped");
    world.open(BYSTANDER, "bystander");
    (world, up, script)
}

/// Threads that each do something again and again, until this is dropped.
struct Load {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Load {
    fn start(threads: usize, work: impl Fn() + Clone + Send + 'static) -> Self {
        let is_over = Arc::<AtomicBool>::default();
        let deadline = Instant::now() + Duration::from_secs(120);
        let spawn = |_| {
            let work = work.clone();
            let is_over = is_over.clone();
            std::thread::spawn(move || {
                while !is_over.load(Relaxed) && Instant::now() < deadline {
                    work();
                }
            })
        };
        Self { threads: (0..threads).map(spawn).collect(), is_over }
    }
}

impl Drop for Load {
    /// A thread that waits for an answer gets it, or loses its connection when the appliance ends.
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.threads.clear();
    }
}

pub(crate) fn lock(world: &World) -> rusqlite::Connection {
    let database = rusqlite::Connection::open(world.path("state/control.db")).unwrap();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    database
}

fn lock_database(world: &World, _: &Up) -> Box<dyn Any> {
    let database = lock(world);
    Box::new((database, Process::start(world.command("sandbox open --id waiting"))))
}

/// They all expire at one moment.
fn expire_many(world: &World, up: &Up) -> Box<dyn Any> {
    let end = Instant::now() + Duration::from_secs(12);
    for number in 0..300 {
        let ttl = end.saturating_duration_since(Instant::now()).as_millis().max(1);
        up.ask("POST /v1/sandboxes", json!({ "id": format!("brief-{number}"), "ttl": format!("{ttl}ms") }));
    }
    eventually("the first receipt", || (!world.stored("receipts").is_empty()).then_some(()));
    Box::new(())
}

/// Opening a file waits for the holder of its lease, as it would for a mount that hangs.
fn hang_credential(world: &World, _: &Up) -> Box<dyn Any> {
    let program = "
import fcntl, os, signal, time
signal.signal(signal.SIGIO, lambda *_: print('an open is waiting', flush=True))
file = os.open('secret', os.O_RDWR)
for _ in range(1000):
    try: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK); break
    except BlockingIOError: time.sleep(0.01)
time.sleep(120)";
    let mut python = Command::new("python3");
    python.args(["-c", program]).current_dir(world.path(""));
    let mut holder = Process::start(python);
    assert_eq!(holder.line(), "an open is waiting");
    Box::new(holder)
}

/// Posts a small gzipped body that decodes to 30 MB. Returns the status, unless the connection was cut.
pub(crate) fn json_bomb(up: &Up) -> impl Fn() -> Option<u16> + Clone + Send + use<> {
    let body = gzip(&[&b"["[..], &b"0,".repeat(15 << 20), br#"{"type":"url"}]"#].concat());
    let head = format!(
        "POST http://a.ok.test/ HTTP/1.1\r\nHost: a.ok.test\r\nContent-Type: application/json\r\n\
         Content-Encoding: gzip\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    let request = Arc::new([head.as_bytes(), &body].concat());
    let to = up.address("fetch");
    move || {
        let mut connection = Connection::open_from(address_of(HOSTILE), to).ok()?;
        connection.send(&*request).ok()?;
        Some(connection.read_response().ok()?.status)
    }
}

fn post_json_bombs(world: &World, up: &Up) -> Box<dyn Any> {
    world.open(HOSTILE, "hostile");
    let post = json_bomb(up);
    let load = Load::start(40, move || _ = post());
    eventually("a checked body", || world.events_of("hostile", FETCH).pop());
    Box::new(load)
}

fn upload_archive_bombs(world: &World, up: &Up) -> Box<dyn Any> {
    let bomb = gzip(&b"password = token key secret AKIA ghp_ \n".repeat(1 << 17)).repeat(400);
    for machine in HOSTILE..HOSTILE + 6 {
        world.open(machine, &format!("hostile-{machine}"));
        assert_eq!(up.from(machine).put("/bomb.gz", &bomb).status, 201);
    }
    let scanners = || {
        let tasks = entries(format!("/proc/{}/task", up.pid("control")));
        tasks
            .iter()
            .filter_map(|task| fs::read_to_string(task.join("children")).ok())
            .collect::<String>()
            .split_whitespace()
            .count()
    };
    // Beside the four brokers.
    eventually("four scans", || (scanners() >= 8).then_some(()));
    Box::new(())
}

fn flood_resolver(world: &World, up: &Up) -> Box<dyn Any> {
    world.open(HOSTILE, "hostile");
    let socket = Arc::new(UdpSocket::bind((address_of(HOSTILE), 0)).unwrap());
    let packet = query("flood.test", RecordType::A).unwrap().to_vec().unwrap();
    let to = up.address("dns");
    let load = Load::start(1, move || (0..1000).for_each(|_| _ = socket.send_to(&packet, to)));
    let chain = "state/trace/dns-resolver/hostile.jsonl";
    eventually("the flood on record", || world.read(chain).contains("dns.flood").then_some(()));
    Box::new(load)
}

fn remove_a_trace(world: &World, up: &Up) -> Box<dyn Any> {
    world.open(HOSTILE, "hostile");
    up.from(HOSTILE).get("http://ok.test/");
    fs::remove_file(world.path("state/trace/fetch-broker/hostile.jsonl")).unwrap();
    eventually("its refusal", || (up.get("http://ok.test/").status == 503).then_some(()));
    Box::new(())
}

fn hang(up: &Up, role: &str) -> Box<dyn Any> {
    kill(up.pid(role), Signal::STOP);
    Box::new(())
}
