//! A real S3 server on loopback, which checks signatures.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use super::{Process, World, eventually};

const TOOLS: &str = "/opt/outgate-test-tools/s3/bin";

/// SeaweedFS listens on a port, and on the one 10,000 above it.
fn free_port() -> u16 {
    let is_free = |port: &u16| {
        [*port, port + 10_000].iter().all(|port| TcpListener::bind(("127.5.0.2", *port)).is_ok())
    };
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(18_300);
    std::iter::repeat_with(|| NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
        .take(500)
        .find(is_free)
        .unwrap()
}

/// Its one account has the keys `release-key-id` and `release-key-secret`.
pub(crate) fn start_s3_server(world: &World) -> (Process, SocketAddr) {
    let keys = r#"{"accessKey": "release-key-id", "secretKey": "release-key-secret"}"#;
    world.write(
        "weed/s3.json",
        format!(r#"{{"identities": [{{"name": "a", "credentials": [{keys}], "actions": ["Admin"]}}]}}"#),
    );
    let mut weed = Command::new(format!("{TOOLS}/weed"));
    let port = free_port();
    weed.args("server -dir=. -ip=127.5.0.2 -ip.bind=127.5.0.2 -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false".split(' '))
        .args("-master.volumeSizeLimitMB=64 -volume.max=20 -volume.minFreeSpace=0 -volume.preStopSeconds=0".split(' '))
        .args(["master", "volume", "filer"].map(|part| format!("-{part}.port={}", free_port())))
        .arg(format!("-s3.port={port}"))
        .current_dir(world.path("weed"));
    let weed = Process::start(weed);
    let address = ([127, 5, 0, 2], port).into();
    eventually("SeaweedFS", || outgate_fixtures::Connection::open(address).ok());
    (weed, address)
}
