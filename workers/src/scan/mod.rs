//! The scan of one artifact. It runs in a confined worker, since every byte of it is the sandbox's.

mod archive;
mod clamd;
mod redact;
mod report;
mod sniff;
#[cfg(test)]
mod tests;
mod walk;

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use outgate_policy::Policy;
use outgate_secrets::Detector;
use rawzip::{FileReader, RangeReader};

pub use self::redact::{Preview, Redacted};
pub(crate) use self::report::WHOLE;
pub use self::report::{Category, Finding, Gap, Report, Verdict};
use self::walk::{Budget, Walk};
use crate::Subject;
use crate::verified::Verified;

const LONGEST_QUOTE: usize = 200;

pub(crate) struct Scanner {
    policy: Arc<Policy>,
    secrets: Detector,
}

/// An artifact's file, which can be read more than once.
pub(crate) struct Contents {
    file: FileReader,
    size: u64,
}

impl Contents {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file: file.into() })
    }

    fn open(&self) -> impl Read {
        RangeReader::new(&self.file, 0..self.size)
    }
}

impl Scanner {
    pub(crate) fn new(policy: Arc<Policy>) -> Self {
        Self { secrets: policy.detector.reporting_archives(sniff::is_packed), policy }
    }

    pub(crate) fn scan(&self, subject: &Subject, contents: &Contents, clamd: Option<File>) -> Report {
        let types = self.policy.kind(&subject.profile, &subject.kind).and_then(|kind| kind.types.as_deref());
        let budget = Budget::new(self.policy.scan.max_expanded(contents.size));
        let mut walk = Walk::new(&self.secrets, types, &budget, self.policy.scan.max_depth);
        // First, since clamd drops a connection that stays silent.
        if let Some(clamd) = clamd {
            clamd::ask(clamd, contents.open(), &mut walk.report);
        }
        walk.search_name(&subject.name);
        let name = redact::in_name(&self.secrets, &subject.name);
        walk.report.masked_name = Some(name).filter(|name| *name != subject.name);
        let mut stream = Verified::new(contents.open(), subject.sha256.as_deref());
        walk.file(&mut stream, Some((&contents.file, contents.size))).unwrap_or_else(|why| walk.gap(why));
        walk.report
    }

    pub(crate) fn preview(&self, contents: &Contents) -> io::Result<Preview> {
        redact::preview(&self.secrets, contents.open())
    }

    pub(crate) fn redact(&self, subject: &Subject, contents: &Contents, out: File) -> io::Result<Redacted> {
        let open = || Verified::new(contents.open(), subject.sha256.as_deref());
        let name = redact::in_name(&self.secrets, &subject.name);
        let secrets = redact::copy(&self.secrets, &subject.name, open, &out)?;
        let (_, sha256) = outgate_trace::copy_hashed(&mut Contents::new(out)?.open(), &mut io::sink())?;
        Ok(Redacted { name, secrets, sha256 })
    }
}

/// For text whose length the file chose. The end of a path says more than its middle.
fn setup(text: &str) -> String {
    if text.len() <= LONGEST_QUOTE {
        return text.to_owned();
    }
    let start = text.floor_char_boundary(LONGEST_QUOTE / 2);
    let end = text.ceil_char_boundary(text.len() - LONGEST_QUOTE / 2);
    format!("{}…{}", &text[..start], &text[end..])
}
