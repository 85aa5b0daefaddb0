//! Copies an artifact out of the quarantine, checking it against its digest on the way.

pub(crate) mod bucket;
pub(crate) mod folder;
mod transport;
mod web_identity;

/// Leaves room for a digest before it, within a file system's 255 bytes.
const MAX_FILE_NAME_BYTES: usize = 180;

/// One plain component: never a path, a hidden file such as `.bashrc`, or something like an option.
fn file_name(name: &str) -> String {
    let keep = |(position, c): (usize, char)| {
        if c.is_alphanumeric() || (position > 0 && "._-+".contains(c)) { c } else { '_' }
    };
    let safe: String = name.chars().enumerate().map(keep).collect();
    match safe.len().checked_sub(MAX_FILE_NAME_BYTES) {
        // The end is kept, since it has the extension.
        Some(excess @ 1..) => format!("_{}", &safe[safe.ceil_char_boundary(excess)..]),
        _ => safe,
    }
}

/// The code and the message of an AWS error document that is somewhere in `text`.
fn error_in(text: &str) -> Option<String> {
    let element = |tag: &str| Some(text.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0);
    Some(format!("{}: {}", element("Code")?, element("Message").unwrap_or_default()))
}
