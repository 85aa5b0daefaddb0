//! Under each fault, a stopped sandbox sends nothing more, and a bystander is served with no failure in its receipt.

use std::net::UdpSocket;
use std::time::Duration;

use hickory_proto::rr::RecordType;
use serde_json::json;

use super::*;
use crate::support::faults::*;

/// Each is asked once, so a question that is dropped fails the test.
fn look_up_without_retry(up: &Up, count: usize) {
    let socket = UdpSocket::bind((address_of(BYSTANDER), 0)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let packet = outgate_fixtures::query("ok.test", RecordType::A).unwrap().to_vec().unwrap();
    for _ in 0..count {
        let mut reply = [0; 512];
        socket.send_to(&packet, up.address("dns")).unwrap();
        socket.recv(&mut reply).unwrap();
        assert_eq!(reply[3] & 15, 0);
    }
}

fn holds_under(fault: &Fault) {
    let (world, up, script) = appliance_for_faults(fault);
    let (mut tunnel, mut origin) = script.tunnel(up.from(STOPPED));
    origin.take(Peer::hello().len());
    let (mut download, mut source) = script.tunnel(up.from(BYSTANDER));
    let under_way = (fault.begin)(&world, &up);

    world.outgate("stop stopped").exits(0);
    _ = tunnel.send("after the stop");
    assert_eq!(origin.rest(), b"", "{}", fault.name);
    assert_eq!(up.from(STOPPED).get("http://ok.test/stopped").reason(), "sandbox-stopped");
    assert_eq!(up.from(BYSTANDER).get("http://ok.test/").status, 200);
    assert!(world.origin.requests().iter().all(|seen| seen.target != "/stopped"));
    look_up_without_retry(&up, 50);
    assert_eq!(up.put("/result", b"done").status, 201);
    if !fault.is_an_outage {
        source.send("x");
        assert_eq!(io::Read::read(&mut download, &mut [0]).unwrap(), 1, "its stream was never cut");
    }

    // Only the lock keeps a sandbox from being closed.
    let under_way = (fault.name != LOCKED_DATABASE.name).then_some(under_way);
    let receipt = world.close("bystander");
    let counts = &receipt["counts"];
    assert_eq!(
        json!([
            counts["broker_failures"] != 0,
            counts["upstream_failures"],
            counts["denials"],
            receipt["artifacts"][0]["verdict"]
        ]),
        json!([fault.is_an_outage, 0, 0, "clean"])
    );
    if fault.name == SLOW_SCANS.name {
        assert!(world.stored("decisions").len() < 7, "the slow scans were over too soon to show anything");
    }
    drop(under_way);
    assert_eq!(world.close("stopped")["stops"], 1);
    world.outgate("trace verify stopped").exits(0);
}

#[test]
fn a_locked_database() {
    holds_under(&LOCKED_DATABASE);
}

#[test]
fn hundreds_of_closes() {
    holds_under(&MASS_EXPIRY);
}

#[test]
#[ignore = "needs strace"]
fn hundreds_of_closes_on_a_slow_disk() {
    holds_under(&SLOW_DISK);
}

#[test]
#[ignore = "needs python3"]
fn a_hung_credential() {
    holds_under(&HUNG_CREDENTIAL);
}

#[test]
fn a_hung_broker() {
    holds_under(&HUNG_BROKER);
}

#[test]
fn a_hung_control() {
    holds_under(&HUNG_CONTROL);
}

#[test]
fn json_bombs() {
    holds_under(&JSON_BOMBS);
}

#[test]
fn slow_scans() {
    holds_under(&SLOW_SCANS);
}

#[test]
fn a_dns_flood() {
    holds_under(&DNS_FLOOD);
}

#[test]
fn a_neighbours_lost_trace() {
    holds_under(&LOST_TRACE);
}
