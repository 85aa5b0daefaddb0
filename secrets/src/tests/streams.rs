//! Streams whose pieces are judged as they come.

use std::io::Cursor;

use super::*;

/// How many bytes had been pushed before the piece with which the first secret was found.
fn passed(bytes: &[u8], piece: usize) -> Option<usize> {
    let mut scan = StreamScan::default();
    for (number, next) in bytes.chunks(piece).enumerate() {
        scan.push(next);
        while let Some(findings) = scan.step(Detector::builtin()) {
            if !findings.is_empty() {
                return Some(number * piece);
            }
        }
    }
    None
}

#[test]
fn a_secret_is_found_before_its_last_byte_passes_however_the_stream_is_cut() {
    let jwt = format!("eyJ{}.eyJ{}.{}", random(40), random(4000), random(43));
    for secret in [token(), STANDARD.encode(format!("key {}", token())), hex::encode(token()), jwt] {
        let before = "some words ".repeat(300);
        let text = format!("{before}{secret} and more");
        for piece in [1, 7, 100, 3333, 100_000] {
            let passed = passed(text.as_bytes(), piece).unwrap();
            assert!(passed < before.len() + secret.trim_end_matches('=').len(), "{piece}: {secret}");
        }
    }
}

#[test]
fn compressed_files_are_searched_wherever_they_start() {
    let text = format!("{}{}\n", "# padding\n".repeat(20_000), token());
    let zlib = |text: &str| {
        let mut packed = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
        packed.write_all(text.as_bytes()).unwrap();
        packed.finish().unwrap()
    };
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in [("a", "nothing here ".repeat(9)), ("b", text.clone())] {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(contents.as_bytes()).unwrap();
    }
    let streams = [
        gzip(text.as_bytes()),
        [gzip(b"first member"), gzip(text.as_bytes())].concat(),
        [&b"--form\r\n\x1f\x8b\x08 is no header\r\n\r\n"[..], &[b'-'; 5000], &gzip(text.as_bytes())].concat(),
        zlib(&text),
        zip.finish().unwrap().into_inner(),
        [&b"0000PACK\0\0\0\x02\0\0\0\x02\x35"[..], &zlib("blob"), b"\xb8\x01", &zlib(&text)].concat(),
    ];
    for (number, stream) in streams.iter().enumerate() {
        assert_eq!(kinds(stream), [""; 0], "it must not be there to be read as it is");
        for piece in [1, 13, 100_000] {
            assert!(passed(stream, piece).is_some(), "stream {number} in pieces of {piece}");
        }
    }
}

#[test]
fn a_large_gzip_file_in_base64_is_searched_to_its_end() {
    let mut text = vec![0; 100_000];
    rng().fill_bytes(&mut text);
    let encoded = STANDARD.encode(gzip(format!("{} {}\n", text.escape_ascii(), token()).as_bytes()));
    let wrapped = Vec::from_iter(encoded.as_bytes().chunks(76).map(String::from_utf8_lossy)).join("\\n");
    let bodies = [
        format!(r#"{{"a": "UEsD", "b": "{encoded}"}}"#),
        format!(r#"{{"b": "{}"}}"#, wrapped.replace('/', "\\/").replace('+', "\\u002B")),
        format!("b={}&c=1", encoded.replace('/', "%2F").replace('+', "%2B")),
    ];
    for (number, body) in bodies.iter().enumerate() {
        for piece in [1009, 16 << 10, 1 << 20] {
            assert!(passed(body.as_bytes(), piece).is_some(), "body {number} in pieces of {piece}");
        }
    }
}

#[test]
fn base64_of_a_file_decodes_alike_however_it_is_cut() {
    let file = gzip(random(500).as_bytes());
    let text =
        format!("x={}&and-the-rest", STANDARD.encode(&file).replace('/', "%2F").replace('+', "\\u002B"));
    for piece in 1..20 {
        let mut archives = crate::decode::Base64Archives::default();
        let decoded = Vec::from_iter(text.as_bytes().chunks(piece).flat_map(|next| archives.decode(next)));
        assert_eq!(decoded, file, "{piece}");
    }
}

#[test]
fn each_step_of_a_bomb_gives_a_bounded_amount() {
    let mut inflater = Inflater::default();
    inflater.push(&gzip(&vec![0; 8 << 20]));
    let mut total = 0;
    while let Some(inflated) = inflater.step() {
        assert!(inflated.len() <= 128 << 10);
        total += inflated.len();
    }
    assert_eq!(total, (8 << 20) + "\n".len());
}
