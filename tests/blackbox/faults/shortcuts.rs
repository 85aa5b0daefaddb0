//! What is done for speed must change nothing else: shared writes, and downloads through a pipe.

use std::io::Read;

use rustix::net::SendFlags;

use super::*;

#[test]
fn a_decision_that_shares_a_write_is_in_the_file_before_its_origin_is_dialled() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    // With a lease already taken, only the wait for the write stands between a request and the origin.
    let _held = script.tunnel(&up);
    for number in 0..10 {
        let mut client = up.open("fetch");
        let url = format!("http://raw.test/request-{number}");
        client.send(format!("GET {url} HTTP/1.1\r\nHost: raw.test\r\n\r\n")).unwrap();
        let _peer = script.accept();
        assert!(world.events(FETCH).iter().any(|event| event["target"] == url), "{url}");
    }
}

#[test]
fn a_large_download_through_a_tunnel_is_whole_across_pauses_and_is_counted() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let (mut tunnel, mut peer) = script.tunnel(&up);
    peer.take(Peer::hello().len());
    let before = descriptors(up.pid(FETCH));
    let sent = Vec::from_iter((0..8_000_001u32).map(|number| (number % 251) as u8));
    for _ in 0..2 {
        let mut received = vec![0; sent.len()];
        std::thread::scope(|scope| {
            scope.spawn(|| peer.send(&sent));
            std::io::Read::read_exact(&mut tunnel, &mut received).unwrap();
        });
        assert!(received == sent);
        eventually("the pipe's end", || (descriptors(up.pid(FETCH)) <= before).then_some(()));
    }
    drop((peer, tunnel));
    assert_eq!(world.event(FETCH, "complete")["bytes_in"], 2 * sent.len());
}

#[test]
fn stalled_downloads_hold_two_pipes_at_most_and_lose_nothing_at_an_urgent_byte() {
    const BURST: usize = 16 << 20;
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let pipe_ends = || {
        let targets = entries(format!("/proc/{}/fd", up.pid(FETCH)))
            .into_iter()
            .filter_map(|path| path.read_link().ok());
        targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count()
    };
    let before = pipe_ends();
    let stall = |_| {
        let (tunnel, mut peer) = script.tunnel(&up);
        peer.take(Peer::hello().len());
        std::thread::spawn(move || {
            peer.send(vec![1; BURST]);
            rustix::net::send(&peer.0, b"!", SendFlags::OOB).unwrap();
            peer.send([2; 5000]);
        });
        tunnel
    };
    let tunnels = [0; 4].map(stall);
    assert_eq!(eventually("two pipes", || Some(pipe_ends() - before).filter(|ends| *ends >= 4)), 4);
    for mut tunnel in tunnels {
        let mut received = Vec::new();
        tunnel.read_to_end(&mut received).unwrap();
        assert_eq!((received.len(), received.last()), (BURST + 5000, Some(&2)));
    }
}
