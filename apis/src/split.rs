//! Splits an object or a list that serde_json has already accepted, without checking it again.
//!
//! A model's call is walked level by level, and a parser would read each long string once for every level above it.
//! Here a string is passed over by its quotes alone. On text that is not JSON the parts mean nothing.

/// The parts of an object or a list, each as its JSON text. An object's keys and values alternate.
pub(crate) struct Parts<'a> {
    json: &'a str,
    position: usize,
}

impl<'a> Parts<'a> {
    /// `json` starts with its opening bracket.
    pub(crate) fn of(json: &'a str) -> Self {
        Self { json, position: 1 }
    }
}

impl<'a> Iterator for Parts<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let rest = self.json.as_bytes().get(self.position..)?;
        let skipped = rest.iter().position(|byte| !is_separator(*byte))?;
        let rest = &rest[skipped..];
        let length = match rest[0] {
            b'}' | b']' => return None,
            b'"' => string_length(rest)?,
            b'{' | b'[' => nested_length(rest)?,
            _ => rest.iter().position(|byte| is_separator(*byte) || matches!(byte, b'}' | b']'))?,
        };
        let start = self.position + skipped;
        self.position = start + length;
        self.json.get(start..self.position)
    }
}

fn is_separator(byte: u8) -> bool {
    matches!(byte, b',' | b':' | b' ' | b'\t' | b'\r' | b'\n')
}

/// The length of the string at the start of `json`. It ends at the first quote after an even number of backslashes.
fn string_length(json: &[u8]) -> Option<usize> {
    let backslashes_before = |end: usize| json[..end].iter().rev().take_while(|byte| **byte == b'\\').count();
    let end = memchr::memchr_iter(b'"', json).skip(1).find(|quote| backslashes_before(*quote) % 2 == 0)?;
    Some(end + 1)
}

/// The length of the object or the list at the start of `json`.
fn nested_length(json: &[u8]) -> Option<usize> {
    let mut depth = 0usize;
    let mut length = 0;
    loop {
        match json.get(length)? {
            b'"' => length += string_length(&json[length..])? - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        length += 1;
        if depth == 0 {
            return Some(length);
        }
    }
}
