//! What `fuzz/` calls.

use bytes::Bytes;

use super::chunked::Decoder;

/// It panics if the decoder does, or if the contents depend on how the bytes arrive.
pub fn fuzz_chunks(body: &[u8]) {
    let decode = |step: usize| {
        let mut decoder = Decoder::default();
        let mut contents = Vec::new();
        for mut input in body.chunks(step).map(Bytes::copy_from_slice) {
            while let Some(piece) = decoder.decode(&mut input).ok()? {
                contents.extend(piece);
            }
        }
        assert!(contents.len() <= body.len());
        Some((contents, decoder.finish().ok()?))
    };
    assert_eq!(decode(3), decode(usize::MAX));
}
