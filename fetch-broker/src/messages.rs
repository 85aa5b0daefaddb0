//! Reads the messages that a sandbox sends on a WebSocket, for the secret check. The frames go out as they came.

use outgate_brokers::Permit;
use outgate_policy::Refusal;

use crate::frames::{IS_CONTROL, IS_FINAL, IS_MASKED, MAX_CONTROL_BYTES, lengths};
use crate::outgoing::record_secrets;
use crate::secret_check::SecretCheck;

const PLACE: &str = "message";

pub(crate) struct OutgoingMessages {
    check: SecretCheck,
    /// The head of the frame that is being read.
    head: Vec<u8>,
    /// Once that is whole: what is left of its payload, and the mask, turned so that it starts with the next byte's.
    payload: Option<(u64, [u8; 4])>,
    /// Whether that is a control frame. One that is too long to be is searched as a message, all of it.
    is_control: bool,
    /// The payload so far of a control frame, which may stand between two parts of a message.
    control: Vec<u8>,
}

impl OutgoingMessages {
    pub(crate) fn new(check: SecretCheck) -> Self {
        Self { check, head: Vec::new(), payload: None, is_control: false, control: Vec::new() }
    }

    /// Takes the stream's next bytes. They may go out unless it fails.
    pub(crate) async fn check(&mut self, bytes: &[u8], permit: &Permit) -> Result<(), Refusal> {
        let checked = match self.unmask(bytes) {
            Ok(text) => self.check.check_piece(&text, PLACE).await,
            Err(refusal) => Err(refusal),
        };
        record_secrets(&mut self.check, checked, permit)
    }

    /// The text of the messages in `bytes`, with a line break after each. Control frames are checked here.
    pub(crate) fn unmask(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, Refusal> {
        let mut text = Vec::with_capacity(bytes.len());
        while let Some((first, rest)) = bytes.split_first() {
            if self.payload.is_none() {
                bytes = rest;
                self.read_head(*first);
            }
            let Some((left, mask)) = &mut self.payload else { continue };
            let part;
            (part, bytes) = bytes.split_at((*left).min(bytes.len() as u64) as usize);
            let unmasked = part.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
            if self.is_control { &mut self.control } else { &mut text }.extend(unmasked);
            mask.rotate_left(part.len() % 4);
            *left -= part.len() as u64;
            if self.is_control {
                self.check.check_whole(&self.control, PLACE)?;
            }
            if *left == 0 {
                text.extend((self.head[0] & IS_FINAL != 0 && !self.is_control).then_some(b'\n'));
                self.payload = None;
                self.head.clear();
                self.control.clear();
            }
        }
        Ok(text)
    }

    fn read_head(&mut self, byte: u8) {
        self.head.push(byte);
        let Some((_, payload_length)) = lengths(&self.head) else { return };
        let mask = self.head.last_chunk().filter(|_| self.head[1] & IS_MASKED != 0);
        self.is_control = self.head[0] & IS_CONTROL != 0 && payload_length <= MAX_CONTROL_BYTES;
        self.payload = Some((payload_length, mask.copied().unwrap_or_default()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use outgate_policy::{DEFAULT_PROFILE, Host, Policy};

    use super::*;

    #[test]
    fn an_overlong_control_frame_is_searched_whole_however_it_arrives() {
        let policy = Arc::new(Policy::parse("version = 1\nfetch.allow = [{ host = 'a.test' }]").unwrap());
        let rule = &policy.profiles[DEFAULT_PROFILE].rules[0];
        let ping = [&[0x89, 126, 0, 200][..], &[b'a'; 200]].concat();
        for size in [1, 100, ping.len()] {
            let check = SecretCheck::new(&policy, Some(rule), &Host::parse("a.test").unwrap()).unwrap();
            let mut messages = OutgoingMessages::new(check);
            let text = Vec::from_iter(ping.chunks(size).flat_map(|piece| messages.unmask(piece).unwrap()));
            assert_eq!(text, [&ping[4..], b"\n"].concat(), "{size}");
        }
    }
}
