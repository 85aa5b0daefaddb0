//! Server-sent events, read as they arrive.

/// Finds the events in a stream, and the data of each.
#[derive(Default)]
pub(crate) struct EventReader {
    line: Line,
    /// Whether the last line ended in a carriage return, to which a line feed may still belong.
    is_after_return: bool,
}

#[derive(Clone, Copy)]
enum Line {
    /// It has matched this many bytes of `data:`.
    Name(usize),
    /// It is a data line, whose one optional space may come next.
    BeforeData,
    Data,
    Other,
}

impl Default for Line {
    fn default() -> Self {
        Self::Name(0)
    }
}

const DATA: &[u8] = b"data:";

impl EventReader {
    /// Reads up to the end of an event, and gives `data` its data, with a line feed after each line.
    /// Returns how many bytes that took, or `None` if no event ends in `bytes`.
    pub(crate) fn read(&mut self, bytes: &[u8], mut data: impl FnMut(&[u8])) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            let is_after_return = std::mem::replace(&mut self.is_after_return, byte == b'\r');
            at += 1;
            match (byte, self.line) {
                (b'\n', _) if is_after_return => {}
                (b'\r' | b'\n', Line::Name(0)) => {
                    let has_feed = byte == b'\r' && bytes.get(at) == Some(&b'\n');
                    self.is_after_return &= !has_feed;
                    return Some(at + usize::from(has_feed));
                }
                (b'\r' | b'\n', line) => {
                    if matches!(line, Line::BeforeData | Line::Data) {
                        data(b"\n");
                    }
                    self.line = Line::Name(0);
                }
                (_, Line::Name(matched)) if DATA.get(matched) == Some(&byte) => {
                    self.line =
                        if matched + 1 == DATA.len() { Line::BeforeData } else { Line::Name(matched + 1) };
                }
                (b' ', Line::BeforeData) => self.line = Line::Data,
                (_, line) => {
                    let end =
                        memchr::memchr2(b'\r', b'\n', &bytes[at..]).map_or(bytes.len(), |length| at + length);
                    self.line =
                        if matches!(line, Line::BeforeData | Line::Data) { Line::Data } else { Line::Other };
                    if matches!(self.line, Line::Data) {
                        data(&bytes[at - 1..end]);
                    }
                    at = end;
                }
            }
        }
        None
    }
}

/// What becomes of one event, or of a whole document.
#[derive(Debug, PartialEq)]
pub enum Edit {
    Keep,
    Remove,
    /// This JSON takes the place of its data.
    Replace(String),
}

/// Passes a stream on one whole event at a time, each as an edit leaves it.
#[derive(Default)]
pub struct EventEditor {
    reader: EventReader,
    /// The event so far, as it came.
    held: Vec<u8>,
    data: Vec<u8>,
}

impl EventEditor {
    /// Takes the stream's next bytes, and returns what can go out now.
    pub fn push(&mut self, mut bytes: &[u8], mut edit: impl FnMut(&[u8]) -> Edit) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        // A client may be waiting for the second half of the line end that closed the last event.
        if self.held.is_empty() && self.reader.is_after_return && bytes.first() == Some(&b'\n') {
            self.reader.is_after_return = false;
            out.push(b'\n');
            bytes = &bytes[1..];
        }
        while let Some(length) = self.reader.read(bytes, |data| self.data.extend_from_slice(data)) {
            self.held.extend_from_slice(&bytes[..length]);
            bytes = &bytes[length..];
            let event = std::mem::take(&mut self.held);
            match edit(&std::mem::take(&mut self.data)) {
                Edit::Keep => out.extend(event),
                Edit::Remove => {}
                Edit::Replace(json) => {
                    let lines = event.split(|byte| matches!(byte, b'\r' | b'\n'));
                    for line in lines.filter(|line| !line.is_empty() && !line.starts_with(DATA)) {
                        out.extend([line, b"\n"].concat());
                    }
                    out.extend(format!("data: {}\n\n", json.replace('\n', " ")).into_bytes());
                }
            }
        }
        self.held.extend_from_slice(bytes);
        out
    }

    /// The size of the event that has yet to end.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// What is left once the stream has ended. Some clients act on an event that lacks its closing blank line.
    pub fn finish(&mut self, edit: impl FnMut(&[u8]) -> Edit) -> Vec<u8> {
        if self.held.is_empty() { Vec::new() } else { self.push(b"\r\r", edit) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_under_any_line_end_and_in_pieces_of_any_size() {
        let stream = ": ping\n\nevent: a\ndata: one\ndata:two\n\nid: 7\ndata:  edit\n\ndata: drop\n\ndatum: x\ndata\n\n";
        for line_end in ["\n", "\r\n", "\r"] {
            for size in [1, 2, 5, 1000] {
                let mut editor = EventEditor::default();
                let mut seen = Vec::new();
                let mut out = Vec::new();
                for piece in stream.replace('\n', line_end).as_bytes().chunks(size) {
                    out.extend(editor.push(piece, |data| {
                        seen.push(String::from_utf8(data.to_vec()).unwrap());
                        match data {
                            b" edit\n" => Edit::Replace("{\n}".to_owned()),
                            b"drop\n" => Edit::Remove,
                            _ => Edit::Keep,
                        }
                    }));
                }
                assert_eq!(seen, ["", "one\ntwo\n", " edit\n", "drop\n", ""], "{line_end:?} {size}");
                let out = String::from_utf8(out).unwrap();
                assert!(out.contains("id: 7\ndata: { }\n\n") && !out.contains("drop"), "{out:?}");
                assert!(out.starts_with(&stream[..stream.find("id").unwrap()].replace('\n', line_end)));
                assert_eq!(editor.held(), 0);
            }
        }
    }
}
