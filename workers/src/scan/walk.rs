//! Reads a file and everything inside it, under one budget. Nothing is unpacked to the disk.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, BufReader, Cursor, Read};

use outgate_policy::{FileType, Size};
use outgate_secrets::{Detector, Hit, Search, Source, redacted_secrets};
use rawzip::ReaderAt;

use super::report::{Category, Finding, MAX_FINDINGS, MAX_MEMBERS, Report, WHOLE};
use super::sniff::{self, HEAD_BYTES, TextCheck};
use super::{archive, redact, setup};

const MAX_MEMBERS_READ: u64 = 1_000_000;
/// A zip's directory is at its end, so one inside another archive is held in memory.
const MAX_HELD: Size = Size::mib(256);

pub(super) struct Walk<'a> {
    secrets: &'a Detector,
    types: Option<&'a [FileType]>,
    pub(super) budget: &'a Budget,
    max_depth: u32,
    depth: u32,
    held: u64,
    /// The members that lead to the one in hand.
    path: Vec<String>,
    /// The name of the upload, or of the member in hand.
    name: Vec<u8>,
    /// Of the secrets in the report.
    digests: HashSet<String>,
    pub(super) report: Report,
}

pub(super) struct Budget {
    limit: Size,
    left: Cell<u64>,
}

/// A file that can be read at any place, and its size.
pub(super) type Seekable<'a> = (&'a dyn ReaderAt, u64);

impl Budget {
    pub(super) fn new(limit: Size) -> Self {
        Self { limit, left: Cell::new(limit.0) }
    }

    pub(super) fn check(&self, bytes: u64) -> io::Result<()> {
        let over = || io::Error::other(format!("it expands past {}; raise scan.max_expanded", self.limit));
        (bytes <= self.left.get()).then_some(()).ok_or_else(over)
    }

    /// Fails once the budget is spent, where `Take` would look like the end.
    pub(super) fn charge<'a>(&'a self, reader: impl Read + 'a) -> impl Read + 'a {
        Watched(reader, |bytes: &[u8]| {
            let checked = self.check(bytes.len() as u64);
            self.left.set(self.left.get().saturating_sub(bytes.len() as u64));
            checked
        })
    }
}

/// Shows whatever is read to a function, which can fail the read.
pub(super) struct Watched<R, F>(pub(super) R, pub(super) F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        (self.1)(&buffer[..length]).map(|()| length)
    }
}

/// Every byte of a file passes here, an archive's comments and padding included.
struct Tap<'a> {
    source: &'a mut dyn Read,
    search: Search<'a>,
    text: TextCheck,
    /// The source's own, which is not the fault of whoever was reading it.
    failure: Option<io::Error>,
}

impl Read for Tap<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            match self.source.read(buffer) {
                Ok(length) => {
                    self.search.feed(&buffer[..length]);
                    self.text.feed(&buffer[..length]);
                    return Ok(length);
                }
                Err(error) => self.failure = Some(error),
            }
        }
        Err(io::ErrorKind::Other.into())
    }
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        secrets: &'a Detector,
        types: Option<&'a [FileType]>,
        budget: &'a Budget,
        max_depth: u32,
    ) -> Self {
        let (path, digests, report) = Default::default();
        Self { secrets, types, budget, max_depth, depth: 0, held: 0, path, name: Vec::new(), digests, report }
    }

    pub(super) fn search_name(&mut self, name: &str) {
        self.name = name.into();
        for secret in redacted_secrets(name) {
            self.report.add(Finding {
                category: Category::Secret,
                rule: secret.kind.to_owned(),
                place: "its name".to_owned(),
                value: "****".to_owned(),
                fingerprint: Some(setup(secret.fingerprint)),
            });
        }
        for hit in self.secrets.hits_in(name.as_bytes()) {
            self.add_hit(hit, "its name");
        }
    }

    /// An error is `source`'s. What goes wrong inside it is a gap.
    pub(super) fn file(&mut self, source: &mut dyn Read, seekable: Option<Seekable<'_>>) -> io::Result<()> {
        let search =
            self.secrets.search(&self.name, if self.report.more_findings { 0 } else { MAX_FINDINGS + 2 });
        let mut tap = Tap { source, search, text: TextCheck::default(), failure: None };
        let mut head = Vec::new();
        _ = (&mut tap).take(HEAD_BYTES).read_to_end(&mut head);
        let container = sniff::container(&head);
        let opaque = sniff::opaque(&head);
        let mut opened = match container {
            Some(container) => self.open(container, &mut Cursor::new(&head).chain(&mut tap), seekable),
            None => opaque.map_or(Ok(()), |opaque| Err(unread(opaque))),
        };
        _ = io::copy(&mut tap, &mut io::sink());

        let file_type = container.or(opaque).unwrap_or_else(|| sniff::plain(&head, tap.text.is_text()));
        self.check_type(file_type);
        if container.or(opaque).is_none() && archive::ends_as_a_zip(tap.search.tail()) {
            self.check_type(FileType::Zip);
            opened = match seekable {
                Some(_) => self.open(FileType::Zip, &mut io::empty(), seekable),
                None => Err(io::Error::other("a zip is joined to its end")),
            };
        }
        let hits = tap.search.finish();
        // An archive's own bytes repeat its members', where a secret has a better place.
        let is_new = |hit: &Hit| match container {
            Some(_) => !self.digests.contains(&hit.finding.digest()) && hit.finding.source != Source::Archive,
            None => true,
        };
        for hit in hits.into_iter().filter(is_new).collect::<Vec<_>>() {
            let spot = match file_type {
                FileType::Text => format!("line {}", hit.line),
                _ => format!("byte {}", hit.range.start),
            };
            self.add_hit(hit, &spot);
        }
        if let (Err(why), None) = (opened, &tap.failure) {
            self.gap(why);
        }
        tap.failure.map_or(Ok(()), Err)
    }

    fn open(
        &mut self,
        container: FileType,
        source: &mut dyn Read,
        seekable: Option<Seekable<'_>>,
    ) -> io::Result<()> {
        if self.depth >= self.max_depth {
            return Err(io::Error::other(format!(
                "it is nested over {} deep; raise scan.max_depth",
                self.max_depth
            )));
        }
        self.depth += 1;
        let opened = match (container, seekable) {
            (FileType::Zip, Some(seekable)) => archive::read_zip(self, seekable),
            (FileType::Zip, None) => self.hold_zip(source),
            (FileType::Tar, _) => archive::read_tar(self, source),
            (compression, _) => {
                let contents = archive::decompress(compression, BufReader::with_capacity(64 << 10, source));
                self.file(&mut self.budget.charge(contents), None)
            }
        };
        self.depth -= 1;
        opened.map_err(|why| io::Error::other(format!("{container}: {why}")))
    }

    fn hold_zip(&mut self, source: &mut dyn Read) -> io::Result<()> {
        let room = MAX_HELD.0 - self.held;
        let mut bytes = Vec::new();
        let size = source.take(room + 1).read_to_end(&mut bytes)? as u64;
        if size > room {
            return Err(io::Error::other(format!(
                "inside another archive, only {MAX_HELD} of it can be read"
            )));
        }
        self.held += size;
        let read = archive::read_zip(self, (&bytes, size));
        self.held -= size;
        read
    }

    /// Runs `read` with this member as the place of whatever it reports.
    pub(super) fn member<T>(&mut self, name: &[u8], read: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        self.report.member_count += 1;
        if self.report.member_count > MAX_MEMBERS_READ {
            return Err(io::Error::other(format!("there are over {MAX_MEMBERS_READ} files inside")));
        }
        self.path.push(setup(&redact::in_text(self.secrets, name)));
        if self.report.members.len() < MAX_MEMBERS {
            self.report.members.push(self.path.join(" > "));
        }
        let outer_name = std::mem::replace(&mut self.name, name.to_vec());
        let result = read(self);
        self.name = outer_name;
        self.path.pop();
        Ok(result)
    }

    pub(super) fn gap(&mut self, why: impl std::fmt::Display) {
        // A parser's message may quote the file.
        self.report.add_gap(self.place(None), redact::in_text(self.secrets, why.to_string().as_bytes()));
    }

    fn add_hit(&mut self, Hit { finding, .. }: Hit, spot: &str) {
        let encoding = finding.encoding.map(|encoding| format!(", in {encoding}")).unwrap_or_default();
        let place = self.place(Some(spot)) + &encoding;
        if finding.source == Source::Archive {
            return self.report.add_gap(place, "an archive in base64, or a binary patch, is not read whole");
        }
        self.digests.insert(finding.digest());
        self.report.add(Finding {
            category: Category::Secret,
            place,
            value: finding.masked(),
            fingerprint: finding.fingerprint(),
            rule: finding.kind.into_owned(),
        });
    }

    fn check_type(&mut self, file_type: FileType) {
        if self.depth == 0 {
            self.report.file_type.get_or_insert_with(|| file_type.to_string());
        }
        if self.types.is_some_and(|allowed| !allowed.contains(&file_type)) {
            let rule = "type-not-allowed".to_owned();
            let place = self.place(None);
            let value = file_type.to_string();
            self.report.add(Finding { category: Category::Type, rule, place, value, fingerprint: None });
        }
    }

    fn place(&self, spot: Option<&str>) -> String {
        match (self.path.join(" > "), spot) {
            (path, spot) if self.path.is_empty() => path + spot.unwrap_or(WHOLE),
            (path, Some(spot)) => format!("{path}, {spot}"),
            (path, None) => path,
        }
    }
}

fn unread(opaque: FileType) -> io::Error {
    io::Error::other(match opaque {
        FileType::Encrypted => "it is encrypted".to_owned(),
        FileType::OtherArchive => "it is an archive of a kind that the scan doesn't open".to_owned(),
        other => format!("what a {other} file has compressed is not read"),
    })
}
