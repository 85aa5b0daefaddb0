//! Peers that hang, reset or crawl, in numbers.

use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::*;

const SLOW_CLIENTS: usize = 2000;

fn memory(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap()
        << 10
}

#[test]
#[ignore = "needs an open-file limit of 4096"]
fn two_thousand_slow_clients_take_bounded_memory_hold_up_nobody_and_are_dropped() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit }).unwrap();
    let world = World::new();
    let up =
        world.up(&format!("{ALLOW_OK}[upload]\n[limits]\nmax_connections = 2100\nheader_timeout = '8s'\n"));
    for (broker, role) in [("fetch", FETCH), ("packages", "pkg-broker"), ("upload", "upload-broker")] {
        let pid = up.pid(role);
        let is_served = || {
            up.open(broker).request("GET", &format!("{broker}.outgate.internal"), "/why", b"").unwrap().status
                == 200
        };
        assert!(is_served());
        let memory_before = memory(pid);
        let descriptors_before = descriptors(pid);
        let crawl = |_| {
            let mut connection = up.open(broker);
            connection.send("GET / HTTP/1.1\r\nHost: ok").map(|()| connection).unwrap()
        };
        let slow: Vec<_> = (0..SLOW_CLIENTS).map(crawl).collect();
        assert!(is_served() && up.get("http://ok.test/").status == 200);
        let each = memory(pid).saturating_sub(memory_before) / SLOW_CLIENTS;
        assert!(each < 64 << 10, "{role} takes {each} bytes for each");
        world.await_count(role, "too-slow", SLOW_CLIENTS);
        eventually("its descriptors back", || (descriptors(pid) <= descriptors_before).then_some(()));
        drop(slow);
    }
}

#[test]
fn upstreams_that_hang_or_reset_are_named_as_the_cause_and_leave_nothing_behind() {
    const AT_ONCE: usize = 40;
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("{ALLOW_OK}{}[limits]\nidle_timeout = '3s'\n", Script::RULE));
    assert_eq!(up.get("http://ok.test/").status, 200);
    let to = up.address("fetch");
    let before = descriptors(up.pid(FETCH));
    for (resets, reason) in [(true, "upstream-failed"), (false, "upstream-timeout")] {
        let clients = Vec::from_iter(
            (0..AT_ONCE).map(|_| std::thread::spawn(move || request(to, "POST", "http://raw.test/", b"x"))),
        );
        let mut peers = Vec::from_iter((0..AT_ONCE).map(|_| script.accept()));
        for peer in &mut peers {
            peer.head();
            rustix::net::sockopt::set_socket_linger(&peer.0, Some(Duration::ZERO)).unwrap();
        }
        assert_eq!(up.get("http://ok.test/").status, 200);
        peers.retain(|_| !resets);
        for response in clients.into_iter().map(|client| client.join().unwrap().unwrap()) {
            assert_eq!((response.reason(), response.header("outgate-fault")), (reason, Some("upstream")));
        }
        eventually("its descriptors back", || (descriptors(up.pid(FETCH)) <= before).then_some(()));
    }
}
