//! Faults under load. `OUTGATE_KILLS` sets how often each process is killed.

mod kills;
mod pressure;
mod shortcuts;
mod table;
mod withdrawal;

use std::io;
use std::net::SocketAddr;

use outgate_fixtures::{Connection, Response};

use crate::support::*;

fn descriptors(pid: u32) -> usize {
    entries(format!("/proc/{pid}/fd")).len()
}

fn request(to: SocketAddr, method: &str, url: &str, body: &[u8]) -> io::Result<Response> {
    Connection::open(to)?.request(method, url.split('/').nth(2).unwrap(), url, body)
}
