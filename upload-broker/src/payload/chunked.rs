//! `aws-chunked`: a second framing inside the HTTP body, which lets a checksum follow the contents.

use bytes::{Buf, Bytes};
use outgate_policy::{Reason, Refusal};

/// A chunk's size with its signature, or a trailer.
const MAX_LINE_BYTES: usize = 1024;
const MAX_TRAILER_LINES: usize = 16;

#[derive(Default)]
pub(super) struct Decoder {
    state: State,
    line: Vec<u8>,
    trailer_lines: Vec<String>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum State {
    #[default]
    Size,
    /// With how many bytes of the chunk are still to come.
    Contents(u64),
    EndOfChunk,
    Trailers,
}

impl Decoder {
    /// Takes from `input` up to the end of the next piece of the contents. `None` if that used it up.
    pub(super) fn decode(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, Refusal> {
        while !input.is_empty() {
            if let State::Contents(left) = self.state {
                let piece = input.split_to(left.min(input.len() as u64) as usize);
                self.state = match left - piece.len() as u64 {
                    0 => State::EndOfChunk,
                    left => State::Contents(left),
                };
                return Ok(Some(piece));
            }
            let end = input.iter().take(MAX_LINE_BYTES + 1).position(|byte| *byte == b'\n');
            let length = end.map_or(input.len(), |end| end + 1);
            if self.line.len() + length > MAX_LINE_BYTES {
                return Err(malformed("a line is too long"));
            }
            self.line.extend_from_slice(&input[..length]);
            input.advance(length);
            if end.is_some() {
                self.end_line()?;
            }
        }
        Ok(None)
    }

    fn end_line(&mut self) -> Result<(), Refusal> {
        let line = String::from_utf8_lossy(self.line.trim_ascii()).into_owned();
        self.line.clear();
        self.state = match self.state {
            State::Size => {
                let digits = line.split(';').next().filter(|digits| !digits.starts_with('+'));
                match digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
                    None => return Err(malformed("a chunk has no size")),
                    Some(0) => State::Trailers,
                    Some(size) => State::Contents(size),
                }
            }
            State::EndOfChunk if line.is_empty() => State::Size,
            State::Trailers if self.trailer_lines.len() < MAX_TRAILER_LINES => {
                self.trailer_lines.push(line);
                State::Trailers
            }
            State::Trailers => return Err(malformed("it goes on after its last chunk")),
            State::EndOfChunk | State::Contents(_) => {
                return Err(malformed("a chunk is longer than its size"));
            }
        };
        Ok(())
    }

    /// The trailers' names and values.
    pub(super) fn finish(mut self) -> Result<Vec<(String, String)>, Refusal> {
        if self.state != State::Trailers {
            return Err(malformed("it ends before its last chunk"));
        }
        self.end_line()?;
        let read = |line: &String| {
            let (name, value) = line.split_once(':').ok_or_else(|| malformed("a trailer has no value"))?;
            Ok((name.to_owned(), value.trim().to_owned()))
        };
        self.trailer_lines.iter().filter(|line| !line.is_empty()).map(read).collect()
    }
}

fn malformed(why: &str) -> Refusal {
    let fix = "send it again, or leave STREAMING out of x-amz-content-sha256";
    Refusal::new(Reason::BadRequest, format!("the body is not aws-chunked: {why}"), fix)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Decoded = (Vec<u8>, Vec<(String, String)>);

    fn decode(body: &[u8], step: usize) -> Result<Decoded, Refusal> {
        let mut decoder = Decoder::default();
        let mut contents = Vec::new();
        for mut input in body.chunks(step).map(Bytes::copy_from_slice) {
            while let Some(piece) = decoder.decode(&mut input)? {
                contents.extend(piece);
            }
        }
        Ok((contents, decoder.finish()?))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

        #[test]
        fn contents_come_out_whole_however_they_are_cut(contents: Vec<u8>, chunk in 1..40usize, step in 1..90usize) {
            let frame = |chunk: &[u8]| [format!("{:x};chunk-signature=ab\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
            let body: Vec<_> = contents.chunks(chunk).flat_map(frame).chain(*b"0\r\nname: value\r\n\r\n").collect();
            prop_assert_eq!(decode(&body, step).unwrap(), (contents, vec![("name".into(), "value".into())]));
        }
    }

    #[test]
    fn broken_framing_is_refused() {
        let long = "1".repeat(2000);
        let endless = format!("0\r\n{}", "\r\n".repeat(99));
        for body in [
            "",
            "5\r\nhel",
            "5\r\nhello\r\n",
            "2\r\nhello\r\n0\r\n\r\n",
            "x\r\n",
            "0\r\nrest",
            &long,
            &endless,
        ] {
            assert_eq!(decode(body.as_bytes(), 7).unwrap_err().reason, Reason::BadRequest, "{body:?}");
        }
    }
}
