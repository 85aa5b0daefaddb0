use proptest::prelude::*;

use super::*;

#[test]
fn an_error_shows_the_line_and_the_fix() {
    let text = "version = 1\n\n[[fetch.allow]]\nhost = \"docs.test\"\nprots = [443]\n";
    let expected = "\
error: unknown key `prots`
 --> outgate.toml:5:1
  |
5 | prots = [443]
  | ^^^^^
  |
  = help: did you mean `ports`?";
    assert_eq!(Policy::parse(text).unwrap_err().render(text, "outgate.toml"), expected);
}

#[test]
fn each_mistake_gets_its_own_advice() {
    for (tables, line, advice) in [
        ("[[fetch.allow]]\nhost = 'https://docs.test/guide'", 3, "write \"docs.test\""),
        ("[[fetch.allow]]\nhost = 'docs.test:8443'", 3, "`ports = [8443]`"),
        ("[[fetch.allow]]\nhost = '.docs.test'", 3, "\"*.docs.test\""),
        ("[[fetch.allow]]\nhost = 'a.*.test'", 3, "one leading \"*.\""),
        ("[[fetch.allow]]\nhost = '169.254.169.254'", 3, "no policy can open it"),
        ("[[fetch.allow]]\nhost = 'a.test'\naddresses = ['169.254.0.0/16']", 4, "no policy can open it"),
        ("[[fetch.allow]]\nhost = 'a.test'\nports = []", 4, "list what is allowed"),
        ("[[fetch.allow]]\nhost = 'a.test'\nports = [70000]", 4, "1 to 65535"),
        ("[[fetch.allow]]\nhost = 'a.test'\nports = 443", 4, "square brackets"),
        ("[[fetch.allow]]\nhost = 'a.test'\ncredential = 'x'", 4, "add [credentials.x]"),
        ("[[fetch.allow]]\nports = [443]", 2, "add `host`"),
        ("[fetch.allow]\nhost = 'a.test'", 2, "[[fetch.allow]]"),
        ("[fetch]\nallow = ['a.test']", 3, "[[fetch.allow]]"),
        ("[fetch]\ndeny = [\n'a.test',\n'http://b.test']", 5, "write \"b.test\""),
        ("[[fetch.allow]]\nhost = “a.test”", 3, "curly quotes"),
        ("<<<<<<< HEAD\n", 2, "merge conflict"),
        ("[upload]\nmax_file = '10M'", 3, "\"10MB\" or \"10MiB\""),
        ("[upload]\nmax_file = '1,5 GB'", 3, "a number and a unit"),
        ("[upload]\nmax_file = -1", 3, "a number and a unit"),
        ("[upload]\nkinds = ['My_Files']", 3, "lower-case"),
        (
            "[tripwires]\nstop = ['n.test/a']\n[packages.registries.npm]\nurl = 'https://n.test'",
            3,
            "packages.deny",
        ),
        ("[upload]\nkinds = []", 3, "remove the table"),
        ("[upload]\ntypes = ['json']", 3, "write \"text\""),
        ("[upload]\ntypes_by_kind = { diff = ['text'] }", 3, "`diffs`"),
        ("[upload]\nauto_release = { diffs = 'out' }", 3, "[artifacts.destinations]"),
        ("[scan.patterns]\nkey = 'a(?=b)'", 3, "look-around"),
        ("[scan.patterns]\nkey = '[0-9]*'", 3, "at least one character"),
        ("[tripwires.values]\ndecoy = 'short'", 3, "make one up"),
        ("[tripwires.values]\ndecoy = { value = 'long enough to do', stops = true }", 3, "`stop`"),
        ("[[fetch.allow]]\nhost = 'a.test'\nsecrets = 'block'", 4, "refuse"),
        ("[[fetch.allow]]\nhost = 'a.test'\ninspect = false\nsecrets = 'refuse'", 5, "remove one of the two"),
        ("[scan]\nclamd = 'localhost'", 3, "host and port"),
        ("[scan]\nclamd = '169.254.169.254:3310'", 3, "no policy can open it"),
        ("[artifacts.destinations.a]\nendpoint = 'https://s3.test'\nbucket = 'kept'", 2, "`secret_key`"),
        ("[artifacts.destinations.a]\nendpoint = 's3://kept'", 3, "https://s3.test"),
        ("[dns]\nmode = 'stear'", 3, "`steer`"),
        ("[packages.registries.corp]\nurl = 'https://npm.test'", 2, "add ecosystem"),
        ("[packages.registries.npm]\nurl = 'npm.test'", 3, "write it whole"),
        ("[listen]\nfetch = 'localhost:3128'", 3, "as numbers"),
        ("[upstream]\nconnect_to = { 'a.test:443' = '169.254.169.254:80' }", 3, "no policy can open it"),
        ("[profiles.default]", 2, "top level"),
    ] {
        let text = format!("version = 1\n{tables}");
        let error = Policy::parse(&text).expect_err(tables);
        assert!(error.fix.contains(advice) && error.line(&text) == line, "{}", error.render(&text, "policy"));
    }
}

#[test]
fn the_version_is_required_and_checked_first() {
    assert!(Policy::parse("").unwrap_err().fix.contains("version = 1"));
    assert!(Policy::parse("version = 2\nnew_key = true").unwrap_err().fix.contains("upgrade"));
}

#[test]
fn a_file_saved_on_windows_is_the_same_policy() {
    let clean = "version = 1\n[[fetch.allow]]\nhost = \"BÜCHER.Test\"\n";
    let windows = format!("\u{FEFF}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16] {
        let policy = Policy::parse(&decode_text(bytes)).unwrap();
        assert_eq!(policy.digest, Policy::parse(clean).unwrap().digest);
        assert_eq!(get(&policy, "xn--bcher-kva.test"), "allow");
    }
}

#[test]
fn sizes_are_read_as_written() {
    for (text, bytes) in [
        ("10MB", 10_000_000),
        ("10 MiB", 10 << 20),
        ("10\u{A0}mib", 10 << 20),
        ("1.5GiB", 3 << 29),
        ("256Mi", 256 << 20),
        ("100", 100),
        ("100 bytes", 100),
    ] {
        assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
    }
    for text in ["", "MB", "1.5", "1e3", "1.2.3MB", "99999999999TiB", "ten"] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
    let shown = [0, 1536, 10_000_000, 256 << 20].map(|bytes| Size(bytes).to_string());
    assert_eq!(shown, ["0 B", "1.5 KiB", "10 MB", "256 MiB"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_accepted_or_explained(at in 0usize..90, junk in "\\PC{0,4}|\n|\"|\\[") {
        let mut text = "version = 1\n[[fetch.allow]]\nhost = \"bücher.test\"\n[upload]\nmax_file = \"1MB\"\n".to_owned();
        text.insert_str(text.floor_char_boundary(at), &junk);
        if let Err(error) = Policy::parse(&text) {
            prop_assert!(error.render(&text, "policy").contains("help: "));
        }
    }
}

#[test]
fn a_key_that_takes_one_of_some_words_lists_them_for_any_other_value() {
    let text = "version = 1\n[[fetch.allow]]\nhost = 'a.test'\nsecrets = false";
    let error = Policy::parse(text).unwrap_err();
    assert!(["off", "record", "refuse"].iter().all(|word| error.fix.contains(word)), "{}", error.fix);
    assert_eq!(error.line(text), 4);
}
