//! Inflates the compressed parts of a stream as it passes: gzip files and the members of a zip, wherever they start.

use flate2::{Decompress, FlushDecompress, Status};
use memchr::memmem;

pub(crate) const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const PACK_MAGIC: &[u8] = b"PACK\0\0\0\x02";
/// A header that claims to be longer is taken for other data.
const LONGEST_HEADER: usize = 4096;
/// The most that one step takes in, and gives out.
const STEP: usize = 32 << 10;

/// Decompresses one stream piece by piece. It holds the last piece that it was given, and one decoder.
#[derive(Default)]
pub struct Inflater {
    input: Vec<u8>,
    /// How much of `input` has been dealt with.
    position: usize,
    decoder: Option<Box<Decompress>>,
    /// Whether `decoder` is inside a compressed part, and whether it may have output that it had no room for.
    is_inflating: bool,
    has_more_output: bool,
    reads_git_packs: bool,
    /// Whether bare zlib streams are expected, as in a git pack.
    is_in_pack: bool,
    is_at_start: bool,
    output: Vec<u8>,
}

/// What the bytes at some place turn out to be.
enum Header {
    /// Deflated data follows after so many bytes.
    Deflate(usize),
    GitPack,
    Incomplete,
    Other,
}

impl Inflater {
    /// One that also inflates a zlib stream at the start, and the objects of a git pack.
    pub fn for_requests() -> Self {
        Self { reads_git_packs: true, is_at_start: true, ..Self::default() }
    }

    /// Takes the stream's next piece. Call [`Inflater::step`] until that gives `None`.
    pub fn push(&mut self, piece: &[u8]) {
        self.input.drain(..std::mem::take(&mut self.position));
        self.input.extend_from_slice(piece);
    }

    /// Does a bounded amount of work, and returns what that inflated, which may be nothing. `None` once it needs
    /// another piece.
    pub fn step(&mut self) -> Option<&[u8]> {
        self.output.clear();
        if !self.is_inflating {
            self.find_header()?;
            return Some(&self.output);
        }
        let input = &self.input[self.position..self.input.len().min(self.position + STEP)];
        if input.is_empty() && !self.has_more_output {
            return None;
        }
        let decoder = self.decoder.as_mut()?;
        let read_before = decoder.total_in();
        self.output.reserve_exact(STEP);
        let status = decoder.decompress_vec(input, &mut self.output, FlushDecompress::None);
        let read = (decoder.total_in() - read_before) as usize;
        self.position += read;
        self.has_more_output = self.output.len() == self.output.capacity();
        let is_stuck = read == 0 && self.output.is_empty() && !input.is_empty();
        if is_stuck || !matches!(status, Ok(Status::Ok | Status::BufError)) {
            self.is_inflating = false;
            self.output.push(b'\n');
        }
        Some(&self.output)
    }

    /// Moves past the next header, or one step on. `None` if that takes another piece.
    fn find_header(&mut self) -> Option<()> {
        let rest = &self.input[self.position..];
        let searched = &rest[..rest.len().min(STEP)];
        let may_be_zlib = self.is_in_pack || self.is_at_start;
        let mut candidates =
            memchr::memchr3_iter(0x1f, b'P', if may_be_zlib { 0x78 } else { 0x1f }, searched);
        let found = candidates.find_map(|start| {
            let allows_zlib = self.is_in_pack || (self.is_at_start && start == 0);
            match header(&rest[start..], allows_zlib) {
                Header::Other => None,
                Header::GitPack if !self.reads_git_packs => None,
                header => Some((start, header)),
            }
        });
        let (start, header) = found.unwrap_or((searched.len(), Header::Other));
        self.position += start;
        self.is_at_start &= start == 0 && matches!(header, Header::Incomplete | Header::Other);
        match header {
            Header::Deflate(length) => {
                self.position += length;
                self.is_inflating = true;
                self.decoder.get_or_insert_with(|| Box::new(Decompress::new(false))).reset(false);
            }
            Header::GitPack => {
                self.position += PACK_MAGIC.len();
                self.is_in_pack = true;
            }
            Header::Other if start > 0 => {}
            Header::Other | Header::Incomplete => return None,
        }
        Some(())
    }
}

fn header(bytes: &[u8], allows_zlib: bool) -> Header {
    let length = match bytes {
        _ if bytes.starts_with(GZIP_MAGIC) => gzip_header(bytes),
        _ if bytes.starts_with(ZIP_MAGIC) => match bytes.get(8..10) {
            Some([8, 0]) | None => zip_header(bytes),
            Some(_) => return Header::Other,
        },
        _ if bytes.starts_with(PACK_MAGIC) => return Header::GitPack,
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] if allows_zlib => Some(2),
        [0x78] if allows_zlib => None,
        _ if [GZIP_MAGIC, ZIP_MAGIC, PACK_MAGIC].iter().any(|magic| magic.starts_with(bytes)) => None,
        _ => return Header::Other,
    };
    match length {
        Some(length) if length <= bytes.len() => Header::Deflate(length),
        Some(..LONGEST_HEADER) | None if bytes.len() < LONGEST_HEADER => Header::Incomplete,
        _ => Header::Other,
    }
}

/// The length of a gzip file's header. `None` until enough of it is there to tell.
fn gzip_header(bytes: &[u8]) -> Option<usize> {
    const HAS_CHECKSUM: u8 = 2;
    const HAS_EXTRA: u8 = 4;
    const HAS_NAME: u8 = 8;
    const HAS_COMMENT: u8 = 16;
    let bytes = &bytes[..bytes.len().min(LONGEST_HEADER)];
    let flags = *bytes.get(3)?;
    let mut length = 10;
    if flags & HAS_EXTRA != 0 {
        length += 2 + length_at(bytes, length)?;
    }
    for text in [HAS_NAME, HAS_COMMENT] {
        if flags & text != 0 {
            length += memmem::find(bytes.get(length..)?, b"\0")? + 1;
        }
    }
    Some(length + usize::from(flags & HAS_CHECKSUM))
}

/// The same for a member of a zip, whose header ends in a name and extra fields.
fn zip_header(bytes: &[u8]) -> Option<usize> {
    Some(30 + length_at(bytes, 26)? + length_at(bytes, 28)?)
}

fn length_at(bytes: &[u8], position: usize) -> Option<usize> {
    Some(u16::from_le_bytes(*bytes.get(position..)?.first_chunk()?).into())
}
