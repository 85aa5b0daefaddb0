//! Decodes the text files that users write.

/// Decodes UTF-8, or UTF-16 that has a byte-order mark, and turns every line ending into `\n`.
///
/// Bytes that are not valid become U+FFFD. That is harmless in a comment, and fails every name,
/// version and hash check elsewhere.
pub fn decode_text(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}
