//! Tells a file's type from its contents. Its name is never asked.

use std::io::{self, Read};

use infer::MatcherType;
use outgate_policy::FileType::{self, *};

/// How much of a file's start its type is told from.
pub(super) const HEAD_BYTES: u64 = 8 << 10;

/// Types whose contents are compressed or encrypted in a way that the scan doesn't read.
const OPAQUE: &[(&[u8], FileType)] = &[
    (b"%PDF-", Pdf),
    (b"PAR1\x15", Parquet),
    (b"7z\xbc\xaf\x27\x1c", OtherArchive),
    (b"Rar!\x1a\x07", OtherArchive),
    (b"MSCF\0\0\0\0", OtherArchive),
    (b"LZIP\x01", OtherArchive),
    (b"\x04\x22\x4d\x18", OtherArchive),
    (b"\x1f\x9d\x90", OtherArchive),
    (b"\x5d\0\0\x80\0", OtherArchive),
    (b"\xff\x06\0\0sNaPpY", OtherArchive),
    (b"\xed\xab\xee\xdb", OtherArchive),
    (b"!<arch>\ndebian-binary", OtherArchive),
    (b"hsqs", OtherArchive),
    (b"PACK\0\0\0", OtherArchive),
    (b"# v2 git bundle\n", OtherArchive),
    (b"# v3 git bundle\n", OtherArchive),
    (b"Salted__", Encrypted),
    (b"age-encryption.org/v1\n", Encrypted),
    (b"-----BEGIN AGE ENCRYPTED FILE-----", Encrypted),
    (b"-----BEGIN PGP MESSAGE-----", Encrypted),
    (b"LUKS\xba\xbe", Encrypted),
];

/// The type of a file that the scan looks inside.
pub(super) fn container(head: &[u8]) -> Option<FileType> {
    match head {
        // A tar starts with its first member's name, which can be anything.
        _ if is_tar(head) => Some(Tar),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Zip),
        [0x1f, 0x8b, 8, ..] => Some(Gzip),
        [0x78, 0x01 | 0x9c | 0xda, ..] => Some(Zlib),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, 0x26, ..] => Some(Bzip2),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Xz),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Zstd),
        _ => is_zlib(head).then_some(Zlib),
    }
}

/// Whether bytes that were found in base64 start a file that can't be searched as it is.
pub(super) fn is_packed(bytes: &[u8]) -> bool {
    // Any long word is base64 too, and a short magic number would turn up among them.
    const SHORTEST: usize = 24;
    let head = &bytes[..bytes.len().min(HEAD_BYTES as usize)];
    head.len() >= SHORTEST
        && match container(head) {
            Some(Tar) => false,
            Some(Zlib) => is_zlib(head),
            other => other.or(opaque(head)).is_some(),
        }
}

/// Its header can be ordinary text, such as `x^`, so the rest must inflate too.
fn is_zlib(head: &[u8]) -> bool {
    if !matches!(*head, [method, flags, ..] if method & 0x8f == 8 && u16::from_be_bytes([method, flags]) % 31 == 0)
    {
        return false;
    }
    let mut decoder = flate2::bufread::ZlibDecoder::new(head).take(2 * HEAD_BYTES);
    let inflated = io::copy(&mut decoder, &mut io::sink());
    inflated.is_ok() || (head.len() as u64 == HEAD_BYTES && decoder.get_ref().total_in() == HEAD_BYTES)
}

/// Old ones have no magic number, only a header with a true checksum.
fn is_tar(head: &[u8]) -> bool {
    let Some(block) = head.get(..512) else { return false };
    let counted =
        |(position, byte): (usize, &u8)| if (148..156).contains(&position) { 32 } else { u32::from(*byte) };
    let sum: u32 = block.iter().enumerate().map(counted).sum();
    matches!(&block[257..263], b"ustar\0")
        || &block[257..265] == b"ustar  \0"
        || tar::Header::from_byte_slice(block).cksum().is_ok_and(|stated| stated == sum)
}

pub(super) fn opaque(head: &[u8]) -> Option<FileType> {
    let is_lzma_of_unknown_size = head.starts_with(b"\x5d\0\0") && head.get(5..13) == Some(&[0xff; 8]);
    let known = OPAQUE.iter().find(|(magic, _)| head.starts_with(magic)).map(|(_, file_type)| *file_type);
    known.or(is_lzma_of_unknown_size.then_some(OtherArchive))
}

/// Text is judged by all of it, so that a line of words before a program doesn't pass for it.
pub(super) fn plain(head: &[u8], is_text_throughout: bool) -> FileType {
    if is_text_throughout {
        return Text;
    }
    match infer::get(head).map(|known| (known.matcher_type(), known.extension())) {
        Some((MatcherType::Image, _)) => Image,
        Some((MatcherType::Audio, _)) => Audio,
        Some((MatcherType::Video, _)) => Video,
        Some((MatcherType::Font, _)) => Font,
        Some((_, "sqlite")) => Sqlite,
        Some((MatcherType::App, extension)) if !matches!(extension, "der" | "pem") => Executable,
        _ => Binary,
    }
}

/// Follows a stream, and says whether all of it could be text in some common encoding.
#[derive(Default)]
pub(super) struct TextCheck {
    length: u64,
    first: [u8; 2],
    previous: u8,
    controls: u64,
    has_zero: bool,
    has_zero_pair: bool,
}

impl TextCheck {
    pub(super) fn feed(&mut self, bytes: &[u8]) {
        for (kept, byte) in self.first.iter_mut().skip(self.length.min(2) as usize).zip(bytes) {
            *kept = *byte;
        }
        self.length += bytes.len() as u64;
        if self.has_zero && (self.has_zero_pair || !self.is_utf16()) {
            return;
        }
        self.has_zero |= memchr::memchr(0, bytes).is_some();
        self.controls += bytes.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count() as u64;
        if self.is_utf16() {
            for (position, byte) in (self.length - bytes.len() as u64..).zip(bytes) {
                self.has_zero_pair |= position % 2 == 1 && (self.previous, *byte) == (0, 0);
                self.previous = *byte;
            }
        }
    }

    pub(super) fn is_utf16(&self) -> bool {
        matches!(self.first, [0xff, 0xfe] | [0xfe, 0xff])
    }

    pub(super) fn is_text(&self) -> bool {
        // Random bytes have a control character in every ten.
        if self.is_utf16() {
            !self.has_zero_pair
        } else {
            !self.has_zero && self.controls * 50 <= self.length + 50
        }
    }
}
