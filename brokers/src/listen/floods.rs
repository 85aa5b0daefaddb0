//! Keeps one sandbox's flood of datagrams from filling the queue of a socket that all of them share.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use outgate_fence::{MAX_THROTTLED, is_queue_half_full, throttle_senders};
use outgate_trace::{LogError, SandboxId};

pub(crate) const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A sender is taken to flood once it has this many in a queue that has not been empty since, and is half full.
const MIN_PACKETS: u32 = 16;
/// A throttled sender of which so many still arrive between two reviews is sending about a thousand a second.
const STILL_FLOODING: u32 = 4;
/// How long a sender stays throttled once it has calmed down. It doubles each time that it floods again.
const FIRST_HOLD: Duration = Duration::from_secs(2);
const LONGEST_HOLD: Duration = Duration::from_secs(64);
const MAX_SENDERS: usize = 4096;

pub(crate) struct Floods {
    /// How many each sender has sent since the queue was last empty.
    burst: HashMap<IpAddr, u32>,
    /// Those that are throttled, and those that were a short while ago.
    flooders: HashMap<IpAddr, Flooder>,
    next_review: Instant,
}

struct Flooder {
    sandbox: SandboxId,
    hold: Duration,
    until: Instant,
    is_throttled: bool,
    arrived: u32,
}

impl Floods {
    /// The socket outlives a broker, and so would the last one's filter.
    pub(crate) fn new(socket: BorrowedFd<'_>) -> Self {
        throttle_senders(socket, &[]).or_log("could not clear the socket's filter");
        Self { burst: HashMap::new(), flooders: HashMap::new(), next_review: Instant::now() }
    }

    pub(crate) fn needs_review(&self) -> bool {
        !self.flooders.is_empty()
    }

    pub(crate) fn note_empty_queue(&mut self) {
        self.burst.clear();
    }

    /// Counts a packet. Returns whether its sender has been throttled for it.
    pub(crate) fn note_packet(
        &mut self,
        socket: BorrowedFd<'_>,
        sender: IpAddr,
        sandbox: impl FnOnce() -> SandboxId,
    ) -> bool {
        if let Some(flooder) = self.flooders.get_mut(&sender).filter(|flooder| flooder.is_throttled) {
            flooder.arrived += 1;
            return false;
        }
        if self.burst.len() == MAX_SENDERS {
            self.burst.clear();
        }
        let count = self.burst.entry(sender).or_default();
        *count = count.wrapping_add(1);
        if !count.is_multiple_of(MIN_PACKETS)
            || !is_queue_half_full(socket)
            || self.throttled().len() == MAX_THROTTLED
        {
            return false;
        }
        let hold = self.flooders.get(&sender).map_or(FIRST_HOLD, |known| (known.hold * 2).min(LONGEST_HOLD));
        let flooder = Flooder {
            sandbox: sandbox(),
            hold,
            until: Instant::now() + hold,
            is_throttled: true,
            arrived: 0,
        };
        self.flooders.insert(sender, flooder);
        throttle_senders(socket, &self.throttled()).or_log("could not throttle a sender").is_some()
    }

    /// Lets go of those that have calmed down, or whose address `sandbox_at` now gives to another.
    pub(crate) fn review(&mut self, socket: BorrowedFd<'_>, sandbox_at: impl Fn(IpAddr) -> SandboxId) {
        let now = Instant::now();
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW_INTERVAL;
        let before = self.throttled().len();
        self.flooders.retain(|sender, flooder| {
            if std::mem::take(&mut flooder.arrived) >= STILL_FLOODING {
                flooder.until = now + flooder.hold;
            }
            flooder.is_throttled &= now < flooder.until;
            now < flooder.until + LONGEST_HOLD && sandbox_at(*sender) == flooder.sandbox
        });
        let throttled = self.throttled();
        if throttled.len() != before {
            throttle_senders(socket, &throttled).or_log("could not stop throttling a sender");
        }
    }

    fn throttled(&self) -> Vec<IpAddr> {
        self.flooders.iter().filter(|(_, flooder)| flooder.is_throttled).map(|(sender, _)| *sender).collect()
    }
}
