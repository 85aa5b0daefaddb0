//! Where messages end in a stream that is scrubbed. The client may be waiting for a message before it
//! sends what would bring the next, so nothing may be held back past an end.

use std::collections::VecDeque;

use outgate_net::Scrubber;

pub(crate) const IS_FINAL: u8 = 0x80;
pub(crate) const IS_CONTROL: u8 = 0x08;
pub(crate) const IS_MASKED: u8 = 0x80;
pub(crate) const MAX_CONTROL_BYTES: u64 = 125;
/// Only an origin that sends empty frames without end gets this far ahead of what is held back.
const MAX_WAITING: usize = 4096;

/// A WebSocket's. A message may come in several frames, so only the payloads go through the scrubber,
/// and the frames' heads are put back where they were.
pub(crate) struct Frames {
    pub(crate) scrubber: Scrubber,
    /// The head that is being read, or all of a control frame.
    head: Vec<u8>,
    /// Of the data frame that is being read.
    payload_left: u64,
    ends_message: bool,
    /// What is to go out, in order. Payloads wait for their bytes to come out of the scrubber.
    waiting: VecDeque<Piece>,
    scrubbed: VecDeque<u8>,
}

enum Piece {
    Whole(Vec<u8>),
    Payload(usize),
}

impl Frames {
    pub(crate) fn new(scrubber: Scrubber) -> Self {
        let (waiting, scrubbed) = Default::default();
        Self { scrubber, head: Vec::new(), payload_left: 0, ends_message: false, waiting, scrubbed }
    }

    /// Takes the next bytes from the origin, and returns what can go out now.
    pub(crate) fn push(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        while let Some((first, rest)) = bytes.split_first() {
            if self.payload_left == 0 {
                bytes = rest;
                self.read_head(*first);
            } else {
                let payload;
                (payload, bytes) = bytes.split_at(self.payload_left.min(bytes.len() as u64) as usize);
                self.payload_left -= payload.len() as u64;
                self.waiting.push_back(Piece::Payload(payload.len()));
                self.scrubbed.extend(&self.scrubber.push(payload)[..]);
            }
            if (self.payload_left == 0 && std::mem::take(&mut self.ends_message))
                || self.waiting.len() > MAX_WAITING
            {
                self.scrubbed.extend(&self.scrubber.finish()[..]);
            }
            self.release(&mut out);
        }
        out
    }

    fn read_head(&mut self, byte: u8) {
        self.head.push(byte);
        let Some((head_length, payload_length)) = lengths(&self.head) else { return };
        let flags = self.head[0];
        if flags & IS_CONTROL == 0 || payload_length > MAX_CONTROL_BYTES {
            (self.payload_left, self.ends_message) = (payload_length, flags & IS_FINAL != 0);
        } else if self.head.len() < head_length + payload_length as usize {
            return;
        } else {
            self.scrubber.mask(&mut self.head[head_length..]);
        }
        self.waiting.push_back(Piece::Whole(std::mem::take(&mut self.head)));
    }

    fn release(&mut self, out: &mut Vec<u8>) {
        while let Some(piece) = self.waiting.front_mut() {
            match piece {
                Piece::Whole(bytes) => out.append(bytes),
                Piece::Payload(left) => {
                    let count = self.scrubbed.len().min(*left);
                    out.extend(self.scrubbed.drain(..count));
                    *left -= count;
                    if *left > 0 {
                        return;
                    }
                }
            }
            self.waiting.pop_front();
        }
    }
}

/// Of the head and of the payload, once `frame` has the whole head.
pub(crate) fn lengths(frame: &[u8]) -> Option<(usize, u64)> {
    let short = frame.get(1)? & !IS_MASKED;
    let mask_length = if frame[1] & IS_MASKED == 0 { 0 } else { 4 };
    let digits = frame.get(2..2 + [0, 2, 8][usize::from(short.saturating_sub(125))])?;
    let long = digits.iter().map(|digit| u64::from(*digit)).reduce(|length, digit| length << 8 | digit);
    let head_length = 2 + digits.len() + mask_length;
    (frame.len() >= head_length).then_some((head_length, long.unwrap_or(short.into())))
}

/// gRPC's: each has a flag and four bytes of length before it.
#[derive(Default)]
pub(crate) struct GrpcMessages {
    head: Vec<u8>,
    left: usize,
}

impl GrpcMessages {
    /// Takes the stream's next bytes, and says whether a message ends with them.
    pub(crate) fn ends_with(&mut self, mut bytes: &[u8]) -> bool {
        loop {
            let passed = self.left.min(bytes.len());
            self.left -= passed;
            let Some((first, rest)) = bytes[passed..].split_first() else {
                return self.left == 0 && self.head.is_empty();
            };
            bytes = rest;
            self.head.push(*first);
            if let [_, a, b, c, d] = self.head[..] {
                (self.left, self.head) = (u32::from_be_bytes([a, b, c, d]) as usize, Vec::new());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use outgate_net::Secrets;
    use outgate_policy::Policy;

    use super::*;

    fn frame(flags: u8, payload: &str) -> Vec<u8> {
        let length = match payload.len() {
            short @ ..126 => vec![short as u8],
            long => [&[126][..], &(long as u16).to_be_bytes()].concat(),
        };
        [&[flags][..], &length, payload.as_bytes()].concat()
    }

    #[test]
    fn a_secret_across_frames_is_masked_and_a_whole_message_is_never_held() {
        let policy = Policy::parse("version = 1\ncredentials.a.from_env = 'A'").unwrap();
        let mut secrets = Secrets::default();
        secrets.add(&policy.credentials[0], "real-secret").unwrap();
        let stream = |[start, end, whole]: [&str; 3]| {
            let first = frame(0x01, &format!("{} {start}", "x".repeat(300)));
            [first, frame(0x89, whole), frame(0x00, ""), frame(0x80, end), frame(0x81, "unreal-s")].concat()
        };
        let sent = stream(["real-s", "ecret", "real-secret"]);
        let expected = stream(["******", "*****", "***********"]);
        for size in [1000, 320, 200, 104] {
            let mut frames = Frames::new(secrets.scrubber().unwrap());
            assert_eq!(
                sent.chunks(size).flat_map(|piece| frames.push(piece)).collect::<Vec<_>>(),
                expected,
                "{size}"
            );
        }
    }
}
