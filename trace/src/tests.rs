use std::fs;

use proptest::prelude::*;

use crate::*;

struct Fixture {
    _folder: tempfile::TempDir,
    evidence: Evidence,
    id: SandboxId,
    pem: String,
}

impl Fixture {
    /// Five events from each role, signed after the second and the fifth.
    fn new(sealed: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let evidence = Evidence::new(folder.path());
        fs::create_dir_all(evidence.heads_folder()).unwrap();
        let this = Self {
            _folder: folder,
            evidence,
            id: "box".parse().unwrap(),
            pem: SigningKey::generate_pem().unwrap(),
        };
        let mut log = this.head_log();
        for (count, sealed) in [(2, false), (3, sealed)] {
            for role in Role::ALL {
                log.advance(role, &this.append(role, count));
            }
            if sealed { log.seal(None) } else { log.sign() }.unwrap();
        }
        this
    }

    fn head_log(&self) -> HeadLog {
        HeadLog::open(&self.evidence, &self.id, SigningKey::from_pem(&self.pem).unwrap().into()).unwrap().0
    }

    fn writer(&self, role: Role, signed: &Head) -> std::io::Result<Writer> {
        fs::create_dir_all(self.evidence.folder(role)).unwrap();
        let stamp =
            Stamp { role, sandbox: self.id.clone(), profile: "default".into(), policy: "digest".into() };
        Writer::open(&self.evidence, stamp, signed, |_| {})
    }

    fn append(&self, role: Role, count: usize) -> Head {
        let mut writer = self.writer(role, &Head::default()).unwrap();
        for _ in 0..count {
            writer.append(Entry::new(EventKind::DnsQuery, "ok.test")).unwrap();
        }
        writer.head().clone()
    }

    fn chain(&self) -> std::path::PathBuf {
        self.evidence.file(Role::FetchBroker, &self.id)
    }

    fn verify(&self, expected: Expected) -> Verification {
        self.evidence.verify(&self.id, &SigningKey::from_pem(&self.pem).unwrap().public(), expected)
    }
}

fn edit(path: &std::path::Path, change: impl FnOnce(&mut Vec<String>)) {
    let mut lines = fs::read_to_string(path).unwrap().lines().map(|line| format!("{line}\n")).collect();
    change(&mut lines);
    fs::write(path, lines.concat()).unwrap();
}

#[test]
fn an_untouched_trace_verifies() {
    let report = Fixture::new(true).verify(Expected::Sealed);
    assert_eq!((report.status, report.events, report.unsigned), (Status::Sealed, 25, 0));
}

#[test]
fn each_kind_of_tampering_is_located() {
    type Tamper = fn(&Fixture);
    let cases: [(Tamper, u64, &str); 8] = [
        (|f| edit(&f.chain(), |lines| lines[2] = lines[2].replace("ok.test", "no.test")), 4, "edited"),
        (|f| edit(&f.chain(), |lines| lines[4] = lines[4].replace("ok.test", "no.test")), 5, "signed head"),
        (|f| edit(&f.chain(), |lines| drop(lines.remove(2))), 3, "removed"),
        (|f| edit(&f.chain(), |lines| lines.swap(2, 3)), 3, "moved"),
        (|f| edit(&f.chain(), |lines| lines.truncate(3)), 4, "cut off"),
        (|f| fs::remove_file(f.chain()).unwrap(), 0, "gone"),
        (|f| drop(f.append(Role::FetchBroker, 1)), 6, "after the sandbox was sealed"),
        (|f| drop((fs::remove_file(f.chain()), f.append(Role::FetchBroker, 5))), 2, "lines 1 to 2 differ"),
    ];
    for (tamper, line, text) in cases {
        let fixture = Fixture::new(true);
        tamper(&fixture);
        let report = fixture.verify(Expected::Sealed);
        let [problem] = &report.problems[..] else { panic!("{text}: {report:?}") };
        assert!(
            problem.file == fixture.chain() && problem.line == line && problem.problem.contains(text),
            "{problem:?}"
        );
        assert_eq!(report.status, Status::Altered);
    }
}

#[test]
fn rolling_back_the_chains_and_the_heads_together_is_caught() {
    let fixture = Fixture::new(true);
    edit(&fixture.evidence.heads_file(&fixture.id), |lines| lines.truncate(1));
    for role in Role::ALL {
        edit(&fixture.evidence.file(role, &fixture.id), |lines| lines.truncate(2));
    }
    assert!(fixture.verify(Expected::Sealed).problems[0].problem.contains("seal is gone"));
}

#[test]
fn a_rewritten_chain_contradicts_earlier_heads_even_if_its_new_head_is_signed() {
    let fixture = Fixture::new(false);
    fs::remove_file(fixture.chain()).unwrap();
    let mut log = fixture.head_log();
    log.advance(Role::FetchBroker, &fixture.append(Role::FetchBroker, 9));
    log.seal(None).unwrap();
    assert_eq!(fixture.verify(Expected::Sealed).status, Status::Altered);
}

#[test]
fn another_key_does_not_verify() {
    let fixture = Fixture::new(true);
    let other = SigningKey::from_pem(&SigningKey::generate_pem().unwrap()).unwrap().public();
    assert_eq!(other.to_pem().parse(), Ok(other.clone()));
    assert!(
        fixture.evidence.verify(&fixture.id, &other, Expected::Sealed).problems[0]
            .problem
            .contains("signature")
    );
}

#[test]
fn a_torn_line_is_replaced_by_a_note_and_the_chain_goes_on() {
    let fixture = Fixture::new(false);
    edit(&fixture.chain(), |lines| lines.push("{\"v\":1,\"se".repeat(100)));
    assert_eq!(fixture.verify(Expected::Abandoned).status, Status::Torn);

    fixture.append(Role::FetchBroker, 1);
    let report = fixture.verify(Expected::Running);
    assert_eq!((report.status, report.unsigned), (Status::Open, 2));
    let repair = fixture.evidence.events(&fixture.id, &[Role::FetchBroker]).unwrap().nth(5).unwrap().unwrap();
    assert_eq!((repair.kind(), repair.get(field::BYTES)), (EventKind::TraceRepair, Some(1000)));
}

#[test]
fn a_writer_will_not_continue_a_chain_that_lost_signed_lines() {
    let fixture = Fixture::new(false);
    let signed = fixture.head_log().head(Role::FetchBroker);
    assert!(fixture.writer(Role::FetchBroker, &signed).is_ok());
    edit(&fixture.chain(), |lines| lines.truncate(4));
    assert!(fixture.writer(Role::FetchBroker, &signed).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2),
        failure_persistence: None,
        cases: 64,
        ..Default::default()
    })]

    #[test]
    fn any_changed_bit_is_caught(at: prop::sample::Index, bit in 0..8u8) {
        let fixture = Fixture::new(true);
        let mut bytes = fs::read(fixture.chain()).unwrap();
        *at.get_mut(&mut bytes) ^= 1 << bit;
        fs::write(fixture.chain(), bytes).unwrap();
        prop_assert_eq!(fixture.verify(Expected::Sealed).status, Status::Altered);
    }

    #[test]
    fn hostile_text_is_inert_and_survives_json(text in "[a-zé\\x00-\\x1f\\x7f-\\x9f\u{202e}\u{e0041}\"\\\\]{0,20}") {
        let json = to_json(&text).unwrap();
        prop_assert_eq!(&serde_json::from_str::<String>(&json).unwrap(), &text);
        for shown in [json, escape(&text).into_owned(), escape_bytes(text.as_bytes())] {
            prop_assert!(shown.chars().all(|c| c == 'é' || (' '..='~').contains(&c)), "{:?}", shown);
        }
    }
}

#[test]
fn a_line_that_waits_is_in_no_head_until_a_later_one_takes_it_along() {
    let fixture = Fixture::new(false);
    let mut writer = fixture.writer(Role::FetchBroker, &Head::default()).unwrap();
    let on_disk =
        || fs::read_to_string(fixture.evidence.file(Role::FetchBroker, &fixture.id)).unwrap().lines().count();
    writer.add(&mut Entry::new(EventKind::FetchEnd, "a"), When::Soon).unwrap();
    assert_eq!((writer.head().seq, on_disk(), writer.is_behind()), (5, 5, true));
    writer.add(&mut Entry::new(EventKind::FetchRequest, "b"), When::Now).unwrap();
    let head = writer.head().clone();
    assert_eq!((head.seq, on_disk()), (7, 7));
    drop(writer);
    assert!(fixture.writer(Role::FetchBroker, &head).is_ok());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_line_is_what_serde_makes_of_its_event(
        texts in prop::array::uniform5("[ -~]{0,9}|(?s:.{0,9})|[a\"\\\\\x7f\u{85}\u{202e}]{1,4}"),
        number: u64,
        has_rule: bool,
    ) {
        let [target, key, value, profile, step] = texts;
        let stamp = Stamp { role: Role::DnsResolver, sandbox: "box".parse().unwrap(), profile, policy: "digest".into() };
        let mut entry = Entry::new(EventKind::DnsQuery, &*target).with(field::ADDRESSES, vec![value.clone()]).with(field::SIZE, 0u8);
        let any_key = serde_json::Map::from_iter([(key, value.into())]);
        entry.detail.merge(serde_json::from_value(any_key.into()).unwrap());
        entry.set(field::SIZE, number);
        (entry.rule, entry.bytes_in) = (has_rule.then(|| step.clone()), number);
        let mut line = line::Line::default();
        line.fill((number, b"00"), &line::lasting_fields(&stamp, entry.rule.as_deref()).unwrap(), "dns-1", &entry).unwrap();
        let event: Event = serde_json::from_slice(&line.0).unwrap();
        prop_assert_eq!(to_json(&event).unwrap().into_bytes(), line.0);
        let detail = serde_json::to_value(&entry.detail).unwrap();
        prop_assert_eq!((event.target, event.detail.into(), event.step), (target, detail, entry.rule));
    }
}
