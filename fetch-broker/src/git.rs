//! Reads the commands at the start of a push, and writes the report that refuses them.

use hyper::body::Bytes;
use hyper::header::{CONTENT_ENCODING, HeaderMap};
use outgate_brokers::http::Inbound;
use outgate_policy::{Push, Reason, RefUpdate, Refusal, Size};

/// Room for some 30,000 refs.
pub(crate) const MAX_COMMANDS: Size = Size::mib(4);
const LENGTH_DIGITS: usize = 4;
const FLUSH: &[u8] = b"0000";
/// The smaller of the two side bands takes packets of 1000 bytes.
const MAX_BAND_BYTES: usize = 995;

#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) push: Push,
    /// Where the pack begins.
    pub(crate) length: usize,
    pub(crate) wants_report: bool,
    has_side_band: bool,
    /// The bytes that they came in, whose room in the sandbox's buffers stands for them and for the report.
    pub(crate) raw: Bytes,
}

impl Commands {
    /// Everything that is read is added to `raw`, whether or not it parses.
    pub(crate) async fn read(
        headers: &HeaderMap,
        body: &mut Inbound,
        raw: &mut Vec<u8>,
    ) -> Result<Self, Refusal> {
        if headers.contains_key(CONTENT_ENCODING) {
            return Err(unreadable("it is compressed"));
        }
        let mut commands = Self::default();
        while !commands.parse(raw)? {
            raw.extend(body.data().await?.ok_or_else(|| unreadable("it ends among its commands"))?);
        }
        // git's probe is a lone flush. Anything with it would go out with no ref to judge or to ask about.
        while commands.push.updates.is_empty() {
            if raw != FLUSH {
                return Err(unreadable("it has data, and no command"));
            }
            let Some(more) = body.data().await? else { break };
            raw.extend(more);
        }
        Ok(commands)
    }

    /// Goes on from the last whole line. `true` at the end of the commands.
    pub(crate) fn parse(&mut self, raw: &[u8]) -> Result<bool, Refusal> {
        while let Some((digits, rest)) = raw[self.length..].split_at_checked(LENGTH_DIGITS) {
            if digits == FLUSH {
                self.length += LENGTH_DIGITS;
                // git first sends a lone flush, to see whether a large push would be let in.
                return Ok(true);
            }
            let hex = str::from_utf8(digits).ok().filter(|_| digits.iter().all(u8::is_ascii_hexdigit));
            let length = hex.and_then(|hex| usize::from_str_radix(hex, 16).ok()?.checked_sub(LENGTH_DIGITS));
            let length = length.ok_or_else(|| unreadable("a line has no length"))?;
            if (self.length + length) as u64 > MAX_COMMANDS.0 {
                return Err(unreadable(&format!("its commands are over {MAX_COMMANDS}")));
            }
            let Some(line) = rest.get(..length) else { break };
            self.add(str::from_utf8(line).map_err(|_| unreadable("a command is not UTF-8"))?)?;
            self.length += LENGTH_DIGITS + length;
        }
        Ok(false)
    }

    fn add(&mut self, line: &str) -> Result<(), Refusal> {
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.wants_report |= capabilities.contains("report-status");
        self.has_side_band |= capabilities.contains("side-band");
        self.push.has_options |= capabilities.contains("push-options");

        let is_object =
            |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        match command.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_object(id) => {}
            [old, new, name] if is_object(old) && is_object(new) && old.len() == new.len() => {
                let is_delete = new.bytes().all(|digit| digit == b'0');
                self.push.updates.push(RefUpdate {
                    name: name.to_owned(),
                    commit: new.to_owned(),
                    is_delete,
                });
            }
            ["push-cert"] => return Err(unreadable("it is signed")),
            _ => return Err(unreadable("a line is no command")),
        }
        Ok(())
    }

    /// Rejects every ref, as the origin would. `reason` is one line, and `code` its short form.
    pub(crate) fn report(&self, reason: &str, code: &str) -> Bytes {
        /// More would let a small push draw a huge answer.
        const MAX_EXPLAINED: usize = 16;
        if self.push.updates.is_empty() {
            return Bytes::new();
        }
        let mut report = packet(b"unpack ok\n");
        for (position, update) in self.push.updates.iter().enumerate() {
            let why = if position < MAX_EXPLAINED { reason } else { code };
            report.extend(packet(format!("ng {} {why}\n", update.name).as_bytes()));
        }
        report.extend(FLUSH);
        if self.has_side_band {
            let banded = report.chunks(MAX_BAND_BYTES).flat_map(|piece| packet(&[&[1], piece].concat()));
            report = banded.chain(FLUSH.iter().copied()).collect();
        }
        Bytes::from_owner(Report { report, _room: self.raw.clone() })
    }
}

struct Report {
    report: Vec<u8>,
    _room: Bytes,
}

impl AsRef<[u8]> for Report {
    fn as_ref(&self) -> &[u8] {
        &self.report
    }
}

pub(crate) fn packet(line: &[u8]) -> Vec<u8> {
    const MAX_LINE_BYTES: usize = 65516;
    let line = &line[..line.len().min(MAX_LINE_BYTES)];
    [format!("{:04x}", line.len() + LENGTH_DIGITS).as_bytes(), line].concat()
}

fn unreadable(why: &str) -> Refusal {
    let message = format!("the refs of this push can't be checked: {why}");
    Refusal::new(Reason::BodyUnreadable, message, "make an ordinary, unsigned push")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Vec<u8> {
        let old = "a".repeat(40);
        let zero = "0".repeat(40);
        let lines = [
            format!("shallow {old}\n"),
            format!("{zero} {old} refs/heads/a\0 report-status-v2 side-band-64k"),
            format!("{old} {zero} refs/heads/b\n"),
        ];
        lines.iter().flat_map(|line| packet(line.as_bytes())).chain(*b"0000PACK").collect()
    }

    #[test]
    fn commands_are_the_same_wherever_the_body_is_cut() {
        let raw = sample();
        for cut in 0..raw.len() {
            let mut commands = Commands::default();
            assert!(commands.parse(&raw[..cut]).unwrap() || commands.parse(&raw).unwrap());
            let updates: Vec<_> =
                commands.push.updates.iter().map(|update| (update.name.as_str(), update.is_delete)).collect();
            assert_eq!(updates, [("refs/heads/a", false), ("refs/heads/b", true)]);
            assert_eq!(&raw[commands.length..], b"PACK");
        }
    }

    #[test]
    fn lengths_that_git_would_read_another_way_are_refused() {
        for raw in ["0001", "0002", "0003", "0004", "+010", "00x5a"] {
            assert!(Commands::default().parse(raw.as_bytes()).is_err(), "{raw}");
        }
    }

    proptest! {
            #![proptest_config(ProptestConfig {
                rng_seed: proptest::test_runner::RngSeed::Fixed(4),
                failure_persistence: None,
                ..Default::default()
            })]

            #[test]
            fn damaged_commands_are_refused_or_end_at_a_flush(damage: [(prop::sample::Index, u8); 2]) {
                let mut raw = sample();
    let mut commands = Commands::default();
                for (at, byte) in damage {
                    *at.get_mut(&mut raw) = byte;
                }
                if commands.parse(&raw) == Ok(true) {
                    prop_assert!(raw[..commands.length].ends_with(FLUSH));
                }
            }
        }
}
