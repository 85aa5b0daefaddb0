//! Tests of how odd request targets are found and restored.

use proptest::prelude::*;

use super::fuzzing::{fuzz_targets, rewritten};
use super::*;

#[test]
fn only_targets_change_however_the_requests_are_cut() {
    let inner = "GET /a?b>c HTTP/1.1\r\n\r\n";
    let stream = |target: &str| {
        let length = inner.len();
        [
            format!("GET {target} HTTP/1.1\r\nCookie: {}>\r\n\r\n\r\n", "x".repeat(200)),
            format!("PUT {target} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{inner}"),
            format!("PUT {target} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{length:x};a=b\r\n{inner}\r\n0\r\nT: >\r\n\r\n"),
            format!("GET {target} HTTP/1.1\nUpgrade: websocket\n\n{inner}"),
        ]
        .concat()
    };
    let target = "/é?q=\"<a>\"";
    let expected = stream(str::from_utf8(&with_stand_ins(target.as_bytes())).unwrap());
    for piece in [1, 2, 7, 64, 1000] {
        assert_eq!(rewritten(stream(target).as_bytes(), piece, Http1Targets::new(true)), expected.as_bytes());
    }
    fuzz_targets(stream(target).as_bytes());
}

#[test]
fn a_restored_target_is_judged_encoded_and_never_gains_a_space_or_a_line_break() {
    let restored = |target: &[u8]| {
        let mut request = Request::builder().uri(target).body(()).unwrap();
        restore_target(&mut request);
        (request.uri().to_string(), request.extensions().get::<RawTarget>().map(|raw| raw.0.to_vec()))
    };
    let odd = b"/a?q=>\xe9";
    assert_eq!(restored(&with_stand_ins(odd)), ("/a?q=%3E%E9".to_owned(), Some(odd.to_vec())));
    assert_eq!(restored(&with_stand_ins("/é".as_bytes())), ("/é".to_owned(), None));
    let forged = "/a?\u{10FE20}\u{10FE0A}";
    assert_eq!(restored(forged.as_bytes()), (forged.to_owned(), None));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(16),
        failure_persistence: None,
        cases: 2000,
        ..Default::default()
    })]

    #[test]
    fn an_odd_path_is_found_in_the_huffman_code(path in "/[!-~]{0,40}>[!-~]{0,40}") {
        let mut coded = Vec::new();
        httlib_huffman::encode(path.as_bytes(), &mut coded).unwrap();
        prop_assume!(coded.len() < 127);
        let head = [0, 0, coded.len() as u8 + 2, 1, 5, 0, 0, 0, 1, 0x04, 0x80 | coded.len() as u8];
        let frames = rewritten(&[&[0; 24][..], &head, &coded].concat(), 50, Http2Targets::default());
        prop_assert!(frames.ends_with(&with_stand_ins(path.as_bytes())));
    }

    #[test]
    fn any_head_of_http2_is_rewritten_alike_whole_and_in_pieces(
        flags: u8,
        path in prop::collection::vec(any::<u8>(), 0..40),
        is_coded: bool,
        rest in prop::collection::vec(any::<u8>(), 0..20),
        piece in 1..30usize,
    ) {
        let payload = [&[0x44, u8::from(is_coded) << 7 | path.len() as u8][..], &path, &rest].concat();
        let acknowledgement = [0, 0, 0, 4, 1, 0, 0, 0, 0];
        let head = [0, 0, payload.len() as u8, 1, flags | 4, 0, 0, 0, 1];
        let stream = [&[0; 24][..], &acknowledgement, &head, &payload, &head, &payload, &rest].concat();
        let whole = rewritten(&stream, usize::MAX, Http2Targets::default());
        prop_assert_eq!(rewritten(&stream, piece, Http2Targets::default()), whole);
    }
}
