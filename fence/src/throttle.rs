//! Has the kernel drop most of some senders' datagrams before they take room in a shared socket's queue.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use libc::{BPF_ABS, BPF_B, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::sys;

/// One in so many of a throttled sender's datagrams still arrives, which shows whether it goes on.
pub const THROTTLE_FACTOR: u32 = 256;
/// A longer program might not fit the memory that the kernel gives a socket's options.
pub const MAX_THROTTLED: usize = 64;

const KEEP: u32 = u32::MAX;
const DROP: u32 = 0;
/// Offsets into the IP header.
const IPV4_SOURCE: i32 = 12;
const IPV6_SOURCE: i32 = 8;

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(size: u32, offset: i32) -> sock_filter {
    step(BPF_LD | size | BPF_ABS, offset.cast_unsigned())
}

/// Goes on if the test holds, and otherwise skips so many steps.
fn unless(test: u32, k: u32, skip: usize) -> sock_filter {
    sock_filter { jf: skip as u8, ..step(BPF_JMP | test, k) }
}

/// Drops a packet that has these bytes at this offset of its IP header.
fn drop_if(offset: i32, address: &[u8]) -> Vec<sock_filter> {
    let words = address.as_chunks().0;
    let mut steps = Vec::new();
    for (position, word) in words.iter().enumerate() {
        steps.push(load(BPF_W, libc::SKF_NET_OFF + offset + 4 * position as i32));
        steps.push(unless(BPF_JEQ, u32::from_be_bytes(*word), 2 * (words.len() - position) - 1));
    }
    steps.push(step(BPF_RET, DROP));
    steps
}

/// These senders replace those that were throttled before.
pub fn throttle_senders(socket: BorrowedFd<'_>, senders: &[IpAddr]) -> io::Result<()> {
    let keep = step(BPF_RET, KEEP);
    if senders.is_empty() {
        return sys::attach_socket_filter(socket, &[keep]);
    }
    let mut ipv4 = Vec::new();
    let mut ipv6 = Vec::new();
    for sender in senders {
        match sender {
            IpAddr::V4(address) => ipv4.extend(drop_if(IPV4_SOURCE, &address.octets())),
            IpAddr::V6(address) => ipv6.extend(drop_if(IPV6_SOURCE, &address.octets())),
        }
    }
    let start = [
        load(BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_RANDOM),
        unless(BPF_JGE, u32::MAX - u32::MAX / THROTTLE_FACTOR, 1),
        keep,
        // The version is in the upper half of the first byte.
        load(BPF_B, libc::SKF_NET_OFF),
        unless(BPF_JGE, 0x60, 1),
        step(BPF_JMP | BPF_JA, ipv4.len() as u32 + 1),
    ];
    sys::attach_socket_filter(socket, &[&start[..], &ipv4, &[keep], &ipv6, &[keep]].concat())
}

/// Whether the datagrams that wait take more than half of the socket's room.
pub fn is_queue_half_full(socket: BorrowedFd<'_>) -> bool {
    sys::receive_queue(socket).is_ok_and(|[used, room]| used > room / 2)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn only_a_throttled_sender_loses_datagrams() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        server.set_nonblocking(true).unwrap();
        let arrived = |from: &str| {
            let sender = UdpSocket::bind((from, 0)).unwrap();
            for _ in 0..50 {
                _ = sender.send_to(b"x", server.local_addr().unwrap()).unwrap();
            }
            std::iter::from_fn(|| server.recv(&mut [0]).ok()).count()
        };
        let senders = ["2001:db8::1", "127.0.0.9", "127.0.0.2"].map(|address| address.parse().unwrap());
        throttle_senders(server.as_fd(), &senders).unwrap();
        assert!(arrived("127.0.0.2") < 15);
        assert_eq!(arrived("127.0.0.3"), 50);
        throttle_senders(server.as_fd(), &[]).unwrap();
        assert_eq!(arrived("127.0.0.2"), 50);
    }
}
