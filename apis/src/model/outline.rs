//! Reduces a response to the few fields that metering needs, as it passes and in bounded memory.
//!
//! A response, or one event of it, can have megabytes of output before its usage.

use serde_json::Value;

/// The keys whose objects are kept. Everything below `usage` is, and so are the items of `output`, for their IDs.
const KEPT_KEYS: [&[u8]; 3] = [b"\"usage\"", b"\"message\"", b"\"response\""];
/// A longer string is kept as an empty one.
const MAX_STRING: usize = 128;
const MAX_OUTLINE: usize = 1 << 20;

/// A JSON document so far, with null in place of each list and object that isn't kept.
#[derive(Default)]
pub(super) struct Outline {
    kept: Vec<u8>,
    /// Where the last string starts in `kept`.
    last_string: usize,
    is_in_string: bool,
    is_escaped: bool,
    depth: usize,
    /// The depth at which the value that is being left out began, and the same for `usage` and `output`.
    skipped_from: Option<usize>,
    usage_from: Option<usize>,
    output_from: Option<usize>,
}

impl Outline {
    pub(super) fn push(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            bytes = rest;
            if self.is_in_string {
                self.in_string(byte);
                let is_unwanted = self.skipped_from.is_some() || self.is_string_long();
                if self.is_in_string && !self.is_escaped && is_unwanted {
                    bytes = &bytes[memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len())..];
                }
                continue;
            }
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => {}
                b'{' | b'[' => self.open(byte),
                b'}' | b']' => {
                    self.keep(byte);
                    self.depth = self.depth.saturating_sub(1);
                    self.skipped_from.take_if(|depth| *depth == self.depth);
                    self.usage_from.take_if(|depth| *depth == self.depth);
                    self.output_from.take_if(|depth| *depth == self.depth);
                }
                b'"' => {
                    self.is_in_string = true;
                    self.last_string = self.kept.len();
                    self.keep(byte);
                }
                _ => self.keep(byte),
            }
        }
    }

    fn in_string(&mut self, byte: u8) {
        let is_end = byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        self.is_in_string = !is_end;
        if is_end && self.is_string_long() {
            self.kept.truncate(self.last_string + 1);
        }
        if !self.is_string_long() {
            self.keep(byte);
        }
    }

    fn is_string_long(&self) -> bool {
        self.kept.len() > self.last_string + MAX_STRING
    }

    fn open(&mut self, byte: u8) {
        let key =
            self.kept.get(self.last_string..).and_then(|rest| rest.strip_suffix(b":")).unwrap_or_default();
        let is_usage = key == KEPT_KEYS[0];
        let is_output = byte == b'[' && key == b"\"output\"" && self.output_from.is_none();
        let is_item = self.output_from.is_some_and(|depth| depth + 1 == self.depth);
        let is_kept = self.depth == 0
            || self.usage_from.is_some()
            || is_output
            || (byte == b'{' && (is_item || KEPT_KEYS.contains(&key)));
        if self.skipped_from.is_none() && !is_kept {
            b"null".iter().for_each(|byte| self.keep(*byte));
            self.skipped_from = Some(self.depth);
        } else if self.skipped_from.is_none() && is_usage {
            self.usage_from.get_or_insert(self.depth);
        } else if self.skipped_from.is_none() && is_output {
            self.output_from = Some(self.depth);
        }
        self.keep(byte);
        self.depth += 1;
    }

    fn keep(&mut self, byte: u8) {
        if self.skipped_from.is_none() && self.kept.len() < MAX_OUTLINE {
            self.kept.push(byte);
        }
    }

    /// Whether it is the `[DONE]` that ends a stream of Chat Completions.
    pub(super) fn is_done_marker(&self) -> bool {
        self.kept == b"[DONE]"
    }

    /// Null unless it is a whole document.
    pub(super) fn value(&self) -> Value {
        serde_json::from_slice(&self.kept).unwrap_or_default()
    }
}
