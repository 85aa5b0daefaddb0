//! Draws a question over the command's screen, and puts that screen back afterwards.

use std::fmt::Write;
use std::num::NonZeroU16;

/// Ends any sequence that the command left unfinished.
const CANCEL: &str = "\x18\x1b\\";
/// Undoes what could hide or distort the text: a held-back update, origin mode, insert mode and other character sets.
/// The keyboard is set to send plain keys.
const PLAIN: &str = "\x1b[?2026l\x1b[?6l\x1b[?7l\x1b(B\x0f\x1b[>0u";
/// White on dark blue. They are not of the palette, which the command can change.
const COLOURS: &str = "\x1b[0;38;2;255;255;255;48;2;16;42;92m";

/// The parser keeps a title or another such string whole, so one that is longer is ended for it.
const MAX_STRING_BYTES: usize = 1 << 20;

/// A copy of what the command has drawn.
pub(super) struct Screen {
    parser: vt100::Parser,
    /// The bytes since the last that could end a string.
    unended: usize,
}

impl Screen {
    pub(super) fn new() -> Self {
        Self { parser: vt100::Parser::default(), unended: 0 }
    }

    pub(super) fn resize(&mut self, rows: u16, columns: u16) {
        if let Some((rows, columns)) = NonZeroU16::new(rows).zip(NonZeroU16::new(columns)) {
            self.parser.screen_mut().set_size(rows, columns);
        }
    }

    pub(super) fn note_output(&mut self, bytes: &[u8]) {
        self.unended = if bytes.contains(&0x1b) { 0 } else { self.unended + bytes.len() };
        if self.unended > MAX_STRING_BYTES {
            self.unended = 0;
            self.parser.process(CANCEL.as_bytes());
        }
        self.parser.process(bytes);
    }

    /// Saves the cursor with its modes. The terminal itself keeps an ordinary screen, with its scrollback.
    pub(super) fn cover(&self) -> String {
        let save = if self.parser.screen().alternate_screen() { "\x1b7" } else { "\x1b[?1049h" };
        format!("{CANCEL}{save}{PLAIN}\x1b[?25l")
    }

    /// Fills the screen. `last` always has room, and `lines` get the rest.
    ///
    /// Each row is placed by its number, so that a scrolling region which the command has set can stay.
    pub(super) fn draw(&self, lines: &[String], last: &[String]) -> String {
        let (rows, columns) = self.parser.screen().size();
        let wrapped =
            |lines: &[String]| Vec::from_iter(lines.iter().flat_map(|line| wrap(line, columns.get().into())));
        let last = wrapped(last);
        let room = usize::from(rows.get()).saturating_sub(last.len());
        let mut shown = wrapped(lines);
        if shown.len() > room {
            shown.truncate(room.saturating_sub(1));
            shown.push("(cut: `outgate approvals show` has the rest)".to_owned());
        }
        let mut text = format!("{COLOURS}\x1b[2J");
        for (row, line) in (1..=rows.get()).zip(shown.iter().chain(&last)) {
            _ = write!(text, "\x1b[{row};1H{line}");
        }
        text
    }

    pub(super) fn uncover(&self) -> Vec<u8> {
        let screen = self.parser.screen();
        let mut bytes = b"\x1b[<u\x1b[0m".to_vec();
        if screen.alternate_screen() {
            bytes.extend(b"\x1b[2J");
            for (row, contents) in (1..).zip(screen.rows_formatted(0, screen.size().1.get())) {
                bytes.extend(format!("\x1b[{row};1H\x1b[0m").bytes().chain(contents.bytes()));
            }
            bytes.extend(b"\x1b[?7h\x1b8");
        } else {
            bytes.extend(b"\x1b[2J\x1b[?7h\x1b[?1049l");
        }
        bytes.extend(if screen.hide_cursor() { b"\x1b[?25l" } else { b"\x1b[?25h" });
        bytes
    }
}

/// Any character outside ASCII is given two columns, which is the most that one takes.
fn wrap(line: &str, columns: usize) -> Vec<String> {
    let mut rows = vec![String::new()];
    let mut used = 0;
    for character in line.chars() {
        let width = if character.is_ascii() { 1 } else { 2 };
        if used + width > columns {
            rows.push(String::new());
            used = 0;
        }
        used += width;
        rows.iter_mut().last().into_iter().for_each(|row| row.push(character));
    }
    rows
}
