//! SIGKILL for each process in turn, while every broker is in use.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use hickory_proto::rr::RecordType;
use outgate_fixtures::Reply;
use outgate_trace::sha256_hex;
use rustix::process::Signal;
use serde_json::Value;

use super::*;

const PROCESSES: [&str; 6] = [FETCH, "pkg-broker", "upload-broker", "dns-resolver", "control", "launcher"];
const POST_BYTES: usize = 20_000;

struct Load {
    /// They change with the launcher.
    addresses: RwLock<[SocketAddr; 4]>,
    is_over: AtomicBool,
    /// What succeeded, by kind of client.
    done: [AtomicUsize; 4],
    acknowledged: Mutex<Vec<(String, String)>>,
    answered: Mutex<Vec<String>>,
    good_file: Vec<u8>,
}

fn addresses(up: &Up) -> [SocketAddr; 4] {
    ["fetch", "packages", "upload", "dns"].map(|broker| up.address(broker))
}

impl Load {
    fn keep_up(&self, kind: usize, client: usize) {
        for number in (0..1_000_000).take_while(|_| !self.is_over.load(Relaxed)) {
            let to = self.addresses.read().unwrap()[kind];
            let word = format!("w{client}-{number}");
            let works = [Self::post, Self::download, Self::upload, Self::look_up];
            if works[kind](self, to, word).is_some() {
                self.done[kind].fetch_add(1, Relaxed);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn post(&self, to: SocketAddr, word: String) -> Option<()> {
        let response = request(to, "POST", &format!("http://ok.test/{word}"), &[b'x'; POST_BYTES]).ok()?;
        response.reason().is_empty().then_some(())
    }

    /// Whatever part of a file arrives must be of the pinned one.
    fn download(&self, to: SocketAddr, _: String) -> Option<()> {
        let start_of = |name: &str| {
            let mut connection = Connection::open(to).ok()?;
            let mut body = Vec::new();
            connection.send(format!("GET /files/{name} HTTP/1.1\r\nHost: packages.outgate.internal\r\nConnection: close\r\n\r\n")).ok()?;
            if connection.read_head().ok()?.status != 200 {
                return None;
            }
            _ = connection.read_to_end(&mut body);
            Some(body)
        };
        assert_eq!(start_of("swapped"), None);
        let body = start_of("good")?;
        assert!(self.good_file.starts_with(&body));
        (body.len() == self.good_file.len()).then_some(())
    }

    fn upload(&self, to: SocketAddr, word: String) -> Option<()> {
        let body = word.repeat(2000);
        let response =
            request(to, "PUT", &format!("http://upload.outgate.internal/{word}"), body.as_bytes()).ok()?;
        (response.status == 201)
            .then(|| self.acknowledged.lock().unwrap().push((word, sha256_hex(body.as_bytes()))))
    }

    fn look_up(&self, to: SocketAddr, word: String) -> Option<()> {
        let name = format!("{word}.ok.test");
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        socket.send_to(&outgate_fixtures::query(&name, RecordType::A).unwrap().to_vec().unwrap(), to).ok()?;
        let mut reply = [0; 512];
        socket.recv(&mut reply).ok()?;
        (reply[3] & 15 == 0).then(|| self.answered.lock().unwrap().push(name))
    }

    fn await_progress(&self) {
        let before = self.done.each_ref().map(|count| count.load(Relaxed));
        let has_moved = || self.done.iter().zip(before).all(|(count, before)| count.load(Relaxed) > before);
        eventually("work at every broker", || has_moved().then_some(()));
    }
}

/// So that a failed assertion ends the clients too.
struct Ends<'a>(&'a AtomicBool);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn whatever_is_killed_nothing_leaves_unrecorded_and_nothing_acknowledged_is_lost() {
    let kills = std::env::var("OUTGATE_KILLS").map_or(3, |count| count.parse().unwrap());
    let mut world = World::new();
    let good_file = Vec::from_iter((0..300_000u32).map(|number| (number % 251) as u8));
    let files = outgate_fixtures::Origin::start(&world.authority, &["files.test"]).unwrap();
    files.serve("/good", Reply::ok(good_file.clone()));
    files.serve("/swapped", Reply::ok([&good_file[..], b"more"].concat()));
    world.routes += &format!("'files.test:443' = '{}'\n", files.address);
    let pin = |name: &str| {
        format!(
            "[[packages.files]]\nurl = 'https://files.test/{name}'\nhash = 'sha256:{}'\n",
            sha256_hex(&good_file)
        )
    };
    let rules = "[fetch]\nmax_bytes_out = '100GiB'\nallow = [{ host = 'ok.test' }, { host = '*.ok.test' }]\n[upload]\nmax_files = 1000000\n";
    let mut up = world.up(&format!("{rules}{}{}", pin("good"), pin("swapped")));
    let load = Load {
        addresses: addresses(&up).into(),
        is_over: false.into(),
        done: Default::default(),
        acknowledged: Mutex::default(),
        answered: Mutex::default(),
        good_file,
    };

    std::thread::scope(|scope| {
        let (load, _ends) = (&load, Ends(&load.is_over));
        for (client, kind) in [0, 0, 0, 1, 2, 3].into_iter().enumerate() {
            scope.spawn(move || load.keep_up(kind, client));
        }
        for process in PROCESSES.into_iter().cycle().take(kills * PROCESSES.len()) {
            load.await_progress();
            match process {
                "launcher" => {
                    up.process.end_with(Signal::KILL);
                    let status = || std::fs::read_to_string(format!("/proc/{}/status", up.pid("control")));
                    eventually("control's end", || {
                        status().map_or(true, |status| status.contains("zombie")).then_some(())
                    });
                    // So that the next download is under way when something is killed.
                    eventually("the store's release", || {
                        (world.outgate("pkg purge --all").code == 0).then_some(())
                    });
                    up = Up::start(world.command("up --json --sandbox box"));
                    *load.addresses.write().unwrap() = addresses(&up);
                }
                role => up.crash(role),
            }
        }
        load.await_progress();
    });
    up.stop();
    world.outgate("trace verify box").exits(0);

    let targets = |role: &str, event: &str| -> BTreeSet<String> {
        let allowed = world
            .events(role)
            .into_iter()
            .filter(|found| found["event"] == event && found["outcome"] == "allow");
        allowed.map(|found| found["target"].as_str().unwrap().to_owned()).collect()
    };
    let recorded = targets(FETCH, "fetch.request");
    let seen = world.origin.requests();
    assert!(seen.iter().all(|request| recorded.contains(&format!("http://ok.test{}", request.target))));
    let is_mismatch = |event: &Value| event["reason"] == "hash-mismatch";
    assert!(
        files.requests().iter().any(|request| request.target == "/swapped")
            && world.events("pkg-broker").iter().any(is_mismatch)
    );
    let names = targets("dns-resolver", "dns.query");
    assert!(load.answered.lock().unwrap().iter().all(|name| names.contains(name)));

    let receipt = world.outgate("sandbox receipt box").rows().remove(0)["receipt"].take();
    let channel =
        receipt["channels"].as_array().unwrap().iter().find(|channel| channel["broker"] == FETCH).unwrap();
    assert!(
        channel["bytes_out"].as_u64().unwrap() > seen.iter().map(|request| request.body.len() as u64).sum()
    );

    let text = |row: &Value, key: &str| row[key].as_str().unwrap().to_owned();
    let listed = BTreeSet::from_iter(
        world
            .outgate("artifacts list --json")
            .rows()
            .iter()
            .map(|row| (text(row, "name"), text(row, "sha256"))),
    );
    assert!(load.acknowledged.lock().unwrap().iter().all(|upload| listed.contains(upload)));
    for (_, digest) in &listed {
        assert_eq!(
            sha256_hex(world.read(&format!("state/artifacts/files/box/{digest}")).as_bytes()),
            *digest
        );
    }
    println!(
        "{} kills; {:?} posts, downloads, uploads and look-ups succeeded",
        kills * PROCESSES.len(),
        load.done
    );
}
