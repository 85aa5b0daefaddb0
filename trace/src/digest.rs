//! SHA-256, in the hex that events and file names have it in.

use std::io::{self, Read, Write};

use aws_lc_rs::digest::{Context, SHA256, digest};

pub fn sha256_hex(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&sha256_digits(bytes)).into_owned()
}

pub(crate) fn sha256_digits(bytes: &[u8]) -> [u8; 64] {
    let mut digits = [0; 64];
    // It fails only for a buffer of another size.
    _ = hex::encode_to_slice(digest(&SHA256, bytes), &mut digits);
    digits
}

/// For one that a peer gave, before it names a file.
pub fn is_sha256_hex(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns the length and the SHA-256, in hex.
pub fn copy_hashed(source: &mut impl Read, out: &mut impl Write) -> io::Result<(u64, String)> {
    let mut context = Context::new(&SHA256);
    let mut block = vec![0; 256 << 10];
    let mut total = 0;
    while let length @ 1.. = source.read(&mut block)? {
        context.update(&block[..length]);
        out.write_all(&block[..length])?;
        total += length as u64;
    }
    Ok((total, hex::encode(context.finish())))
}

/// Two digits for each byte.
pub fn random_hex(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("the system gave no random bytes"))?;
    Ok(hex::encode(random))
}
