//! Types, archives, and what can't be read.

use super::*;

#[test]
fn a_token_is_found_once_at_its_innermost_place() {
    let nested =
        gzip(&tar_with("dist/app.jar", &zip_of(Deflated, &[("ok", b"fine"), ("conf/.env", &config())])));
    let report = scan(zip_of(Stored, &[("out.bin", &nested)]));
    assert_eq!(found(&report), ["github-token at out.bin > dist/app.jar > conf/.env, line 21"]);
    assert_eq!((report.file_type.as_deref(), report.member_count, report.gaps.len()), (Some("zip"), 4, 0));
    assert_eq!(found(&scan(tar_with("a", &config()))), ["github-token at a, line 21"]);
}

#[test]
fn every_compression_is_opened_to_its_last_stream() {
    type Compress = fn(&[u8]) -> Vec<u8>;
    let through = |mut encoder: Box<dyn Read + '_>| {
        let mut packed = Vec::new();
        encoder.read_to_end(&mut packed).map(|_| packed).unwrap()
    };
    let zstd: Compress =
        |bytes| ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest);
    let pack = |bytes: &[u8]| {
        [
            gzip(bytes),
            through(Box::new(flate2::read::ZlibEncoder::new(bytes, Default::default()))),
            through(Box::new(bzip2::read::BzEncoder::new(bytes, Default::default()))),
            [&b"\x50\x2a\x4d\x18\x01\0\0\0x"[..], &zstd(bytes)].concat(),
        ]
    };
    for (first, second) in pack(b"one\n").into_iter().zip(pack(&config())) {
        let report = scan([&first[..], &second, &[0; 700]].concat());
        assert_eq!((found(&report), report.gaps), (vec!["github-token at line 22".to_owned()], vec![]));
        assert_eq!(scan([&first[..], b"something else"].concat()).verdict(), Verdict::Uninspected);
    }
}

#[test]
fn no_corner_of_an_archive_hides_a_token() {
    let twins = zip_of(Deflated, &[("name-1", &config()), ("name-2", b"fine")]);
    let picture =
        [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], &zip_of(Deflated, &[("a", &config())]), b"x"].concat();
    for (bytes, place) in [
        (replaced(&twins, b"name-2", b"name-1"), "name-1, line 21"),
        (picture.clone(), "a, line 21"),
        ([tar_with("a", b"fine"), tar_with("b", &gzip(&config()))].concat(), "b, line 21"),
        (tar_with("PK\x03\x04", &gzip(&config())), "PK\x03\x04, line 21"),
        (zip_of(Deflated, &[("folder/", &config())]), "folder/, line 21"),
        (tar_with(&token(), b""), "byte 0"),
    ] {
        let report = scan(bytes);
        assert_eq!(found(&report), [format!("github-token at {place}")]);
        assert!(!format!("{report:?}").contains(&token()));
    }
    assert_uninspected(scan(gzip(&picture)), "joined to its end");
}

#[test]
fn what_cannot_be_read_whole_is_never_clean() {
    let zeros = vec![0; 600_000];
    let budget = "[scan]\nmax_expanded = '1MB'\nmax_depth = 3";
    let one = zip_of(Deflated, &[("a", &zeros)]);
    assert_eq!(scan_under(budget, &one).verdict(), Verdict::Clean);
    assert_uninspected(scan_under(budget, zip_of(Deflated, &[("a", &one), ("b", &one)])), "max_expanded");
    let understated = replaced(
        &zip_of(Deflated, &[("a", &vec![0; 2_000_000])]),
        &2_000_000u32.to_le_bytes(),
        &[9, 0, 0, 0],
    );
    assert_eq!(scan_under(budget, understated).verdict(), Verdict::Uninspected);
    assert_uninspected(scan_under(budget, gzip(&vec![0; 2_000_000])), "max_expanded");
    assert_uninspected(scan_under(budget, gzip(&gzip(&gzip(&gzip(b"deep"))))), "max_depth");

    let mut encrypted = zip_of(Stored, &[("a", b"text")]);
    encrypted[6] |= 1;
    assert_uninspected(scan(encrypted), "encrypted");
    let hidden = zip_of(Deflated, &[("a", &config())]);
    let hidden = &hidden[..memchr::memmem::find(&hidden, b"PK\x01\x02").unwrap()];
    assert_uninspected(scan([hidden, &zip_of(Stored, &[("b", b"")])].concat()), "leaves out");

    let sized = |record: &[u8]| {
        tar_of(&[(tar::EntryType::XHeader, "x", record), (tar::EntryType::Regular, "a", b"four")])
    };
    assert_eq!(scan(sized(b"9 size=4\n")).verdict(), Verdict::Clean);
    assert_uninspected(scan(sized(b"12 size=512\n")), "two sizes");
    assert_uninspected(scan(tar_of(&[(tar::EntryType::Directory, "d", b"contents")])), "two sizes");

    assert_uninspected(scan(b"7z\xbc\xaf\x27\x1c\0\x04"), "doesn't open");
    assert_uninspected(scan("%PDF-1.7\n"), "not read");
    assert_uninspected(scan(STANDARD.encode(gzip(&[b'a'; 4000]))), "base64");
    assert_eq!(found(&scan(STANDARD.encode(gzip(&config())))), ["github-token at line 1, in base64"]);
}

#[test]
fn a_type_is_told_by_all_of_the_contents_at_every_depth() {
    let policy = "[upload]\ntypes = ['text', 'zip', 'image']\ntypes_by_kind = { diffs = ['text'] }";
    let program = [&b"\x7fELF\x02\x01\x01"[..], &[0; 90]].concat();
    let types = |bytes: &[u8]| {
        Vec::from_iter(scan_under(policy, bytes).findings.into_iter().map(|finding| finding.value))
    };
    assert_eq!(types(&program), ["executable"]);
    assert_eq!(types(&zip_of(Deflated, &[("notes.txt", &program)])), ["executable"]);
    assert_eq!(types(&["words\n".repeat(9000).as_bytes(), &program].concat()), ["binary"]);
    assert_eq!(types(&gzip(b"text")), ["gzip"]);
    for allowed in
        [&b"MZ is how this line begins\n"[..], b"caf\xe9 \x1b[1mbold", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"]
    {
        assert_eq!(types(allowed), [""; 0]);
    }
    let diff = Subject { kind: "diffs".into(), ..subject("a") };
    assert_eq!(scanner(policy).scan(&diff, &contents(&zip_of(Stored, &[])), None).findings[0].value, "zip");
}

#[test]
fn an_archive_is_noticed_inside_text_and_under_any_header() {
    for level in [1, 5, 9] {
        let mut zlib = Vec::new();
        flate2::read::ZlibEncoder::new(&config()[..], flate2::Compression::new(level))
            .read_to_end(&mut zlib)
            .unwrap();
        assert_eq!(scan(&zlib).verdict(), Verdict::Findings);
        assert_uninspected(scan(format!("+{}", URL_SAFE_NO_PAD.encode(&zlib))), "base64");
    }
    assert_eq!(scan("x^2 + y^2").verdict(), Verdict::Clean);
    assert_uninspected(
        scan("diff --git a/a b/a\nGIT binary patch\nliteral 61\nzcmb2|=3oGW\n"),
        "binary patch",
    );
}

#[test]
fn a_zips_directory_cannot_talk_a_member_away() {
    let honest = zip_of(Deflated, &[("a", &b"first"[..]), ("b/", &config())]);
    let records: Vec<_> = memchr::memmem::find_iter(&honest, b"PK\x01\x02").collect();
    let mut emptied = honest.clone();
    emptied[records[1] + 16..records[1] + 28].fill(0);
    assert_uninspected(scan(emptied), "disagree");

    // The first member's sizes now reach over the second, which the directory no longer lists.
    let mut stretched = [&honest[..records[1]], &honest[honest.len() - 22..]].concat();
    let size = (records[0] as u32 - 31).to_le_bytes();
    let end = records[1];
    for at in [18, records[0] + 20] {
        stretched[at..at + 4].copy_from_slice(&size);
    }
    stretched[end + 8..end + 14].copy_from_slice(&[1, 0, 1, 0, (records[1] - records[0]) as u8, 0]);
    assert_uninspected(scan(stretched), "more after");
}
