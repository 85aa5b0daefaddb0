//! Masks secrets in what an origin sends back, however it is cut into pieces.
//!
//! A mask is as long as what it hides, so lengths and the frames of WebSocket and gRPC stay true.
//!
//! What is held back never depends on more of a secret than its opening: a sandbox that can have its own text echoed
//! could otherwise guess a secret byte by byte, from which echoes come late. A live stream's piece is held only if it
//! ends in a word that has an opening. Of a body whose length is declared, a fixed amount is always held.

use std::sync::Arc;

use bytes::Bytes;

use super::spellings::Spellings;

/// Bytes that have gone out, and are kept because an opening or a fragment may have begun in them.
const LOOK_BACK: usize = 256;

/// Masks the secrets in one response.
#[derive(Clone)]
pub struct Scrubber {
    spellings: Arc<Spellings>,
    /// The stream's end so far as it came, of which the first `sent` bytes have already gone out.
    tail: Vec<u8>,
    sent: usize,
    /// How much of the stream's end is held back, whatever it says.
    always_held: usize,
    masked: usize,
    /// Where in the tail the last secret that was counted ends.
    counted: usize,
}

impl Scrubber {
    pub(super) fn new(spellings: Arc<Spellings>) -> Self {
        Self { spellings, tail: Vec::new(), sent: 0, always_held: 0, masked: 0, counted: 0 }
    }

    /// One for another stream of the same response.
    pub fn fresh(&self) -> Self {
        Self::new(self.spellings.clone())
    }

    /// The most bytes that a secret can take.
    pub fn longest_spelling(&self) -> usize {
        self.spellings.longest
    }

    /// For a body whose pieces no client is waiting on. No part of a secret then gets through at a piece's end.
    pub fn hold_back_always(&mut self) {
        self.always_held = self.spellings.longest;
    }

    /// Masks something that is whole, such as a header. Returns whether it held a secret.
    pub fn mask(&mut self, bytes: &mut [u8]) -> bool {
        let found = self.spellings.find(bytes);
        for range in &found {
            overwrite(&mut bytes[range.clone()]);
        }
        self.masked += found.len();
        !found.is_empty()
    }

    /// For a header's name, which has lost its case.
    pub fn is_in_name(&self, name: &str) -> bool {
        self.spellings.is_in_lower_case(name)
    }

    /// Takes the next piece of a stream that is only searched. Returns whether that completes a secret.
    pub fn finds_secret(&mut self, piece: &[u8]) -> bool {
        self.tail.extend_from_slice(piece);
        let has_secret = !piece.is_empty() && !self.spellings.find(&self.tail).is_empty();
        self.tail.drain(..self.tail.len().saturating_sub(self.spellings.longest.max(LOOK_BACK)));
        has_secret
    }

    /// Takes the stream's next piece, and returns what can go out now.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        let bytes = [&self.tail, piece].concat();
        let unfinished = match self.always_held {
            0 => self.spellings.unfinished_from(&bytes).unwrap_or(bytes.len()),
            held => bytes.len().saturating_sub(held),
        };
        self.release(bytes, unfinished.max(self.sent))
    }

    /// What was held back, once the stream has ended.
    pub fn finish(&mut self) -> Bytes {
        let bytes = std::mem::take(&mut self.tail);
        let end = bytes.len();
        let rest = if end > self.sent { self.release(bytes, end) } else { Bytes::new() };
        self.tail.clear();
        self.sent = 0;
        self.counted = 0;
        rest
    }

    /// `bytes` start with the tail. Returns those up to `end` that have not gone out, masked.
    fn release(&mut self, mut bytes: Vec<u8>, end: usize) -> Bytes {
        let start = self.sent;
        // The tail is kept unmasked, so that a secret which begins in it is still found whole.
        let kept_from = end.saturating_sub(LOOK_BACK.max(self.always_held));
        self.tail = bytes[kept_from..].to_vec();
        self.sent = end - kept_from;
        for range in
            self.spellings.find(&bytes).into_iter().filter(|range| range.start < end && range.end > start)
        {
            self.masked += usize::from(range.start >= self.counted);
            self.counted = range.end;
            overwrite(&mut bytes[range]);
        }
        self.counted = self.counted.saturating_sub(kept_from);
        Bytes::from(bytes).slice(start..end)
    }

    pub fn held(&self) -> usize {
        self.tail.len() - self.sent
    }

    /// How many secrets it has masked.
    pub fn masked(&self) -> usize {
        self.masked
    }
}

/// The zeros of UTF-16 and the line breaks of base64 stay.
fn overwrite(bytes: &mut [u8]) {
    for byte in bytes.iter_mut().filter(|byte| !b"\0\r\n".contains(byte)) {
        *byte = b'*';
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD_NO_PAD;
    use proptest::prelude::*;

    use super::super::spellings::opening_length;
    use super::*;

    const SECRET: &str = "kq7/Zw9+real-secret=1";

    fn scrubber() -> Scrubber {
        scrubber_of(SECRET)
    }

    fn scrubber_of(secret: &str) -> Scrubber {
        Scrubber::new(Arc::new(Spellings::of([[secret.to_owned(), secret.to_owned()]].iter()).unwrap()))
    }

    fn masked(secret: &str, text: &str) -> String {
        let mut bytes = text.as_bytes().to_vec();
        scrubber_of(secret).mask(&mut bytes);
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn a_word_with_a_long_fragment_is_masked_and_a_providers_prefix_is_not() {
        let secret = "sk-ant-api03-q7Zr2LmX9vB4nK6tW1cY8hD3f5Gs0JpUaE2xVbN7";
        for length in 26..secret.len() {
            for start in 13..=secret.len() - length {
                let echo = format!("\"\\n{}\"", &secret[start..start + length]);
                assert_eq!(masked(secret, &echo), format!("\"\\n{}\"", "*".repeat(length)));
            }
        }
        let other = "sk-ant-api03-0000 sk-ant-api03-q7Zr...VbN7";
        assert_eq!(masked(secret, other), other);
    }

    #[test]
    fn a_mask_does_not_confirm_the_character_after_a_known_part() {
        let secret = "q7Zr2LmX9vB4nK6tW1cY8hD3f5Gs0JpUaE2xVbN7ukT3Pw8c";
        // Whoever knows the first block and a bit more can't tell a right guess at the next character from a wrong one.
        for start in 0..12 {
            let right = &secret[start..14];
            let wrong = format!("{}x", &secret[start..13]);
            assert_eq!(masked(secret, right).contains('*'), masked(secret, &wrong).contains('*'), "{start}");
        }
    }

    #[test]
    fn escaped_and_wrapped_spellings_are_masked() {
        let escaped = [
            r"kq7\/Zw9\u002Breal-secret=1",
            "kq7%2FZw9%2breal-secret%3D1",
            "kq7%252FZw9+real-secret=1",
            "kq7&#x2F;Zw9&#43;real-secret&equals;1",
        ];
        for spelling in escaped {
            assert_eq!(
                scrubber().push(format!("<{spelling}>").as_bytes()),
                format!("<{}>", "*".repeat(spelling.len()))
            );
        }
        for before in ["", "a", "ab"] {
            let mut wrapped = STANDARD_NO_PAD.encode(format!("{before}{SECRET} and more")).into_bytes();
            assert!(scrubber().mask(&mut wrapped), "after {before:?}");
        }
    }

    #[test]
    fn whether_an_echo_is_held_says_nothing_past_the_opening() {
        let held = |guess: &str| {
            let mut scrubber = scrubber();
            scrubber.push(guess.as_bytes());
            scrubber.held()
        };
        assert_eq!([held("a kq7/Zw9"), held("a kq7/Zxx")], [7, 7]);
        assert_eq!([held("a kq7"), held("data: kq7/Zw\n\n"), held("ordinary words")], [0; 3]);
    }

    proptest! {
            #![proptest_config(ProptestConfig {
                rng_seed: proptest::test_runner::RngSeed::Fixed(4),
                failure_persistence: None,
                cases: 100,
                ..Default::default()
            })]

            #[test]
            fn no_way_of_cutting_a_stream_lets_more_than_the_opening_out(
                before in "(kq7/Z|[a-z ]){0,60}",
                after in "(kq7/Z|[a-z ]){0,60}",
                sizes in prop::collection::vec(1..12usize, 1..6),
            ) {
                let text = format!("{before}{SECRET}{after}");
    let mut scrubber = scrubber();
    let mut out = Vec::new();
                let mut rest = text.as_bytes();
    let mut sizes = sizes.into_iter().cycle();
                while let Some(piece) = rest.split_off(..sizes.next().unwrap().min(rest.len())).filter(|piece| !piece.is_empty()) {
                    out.extend(scrubber.push(piece));
                }
                out.extend(scrubber.finish());
                let out = String::from_utf8(out).unwrap();
    let shown = opening_length(SECRET) - 1;
                prop_assert!(out.starts_with(&before));
                prop_assert_eq!(&out[before.len() + shown..], "*".repeat(SECRET.len() - shown) + &after);
            }
        }
}
