//! Has the scanner make scans, previews and redacted copies of artifacts. A worker does the reading, and the results are kept here.

use std::fs;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use outgate_trace::{Artifact, StagedFile};
use outgate_workers::{Category, Preview, Report, Scanner, Subject, UploadPolicy};

use super::item::Scan;
use super::{Catalogue, Item, ItemStatus, now};
use crate::{BadInput, SignedDecision};

/// What to do with a report if the artifact has a signed one already.
#[derive(Clone, Copy, PartialEq)]
enum IfScanned {
    Keep,
    Replace,
}

impl Catalogue {
    /// Another process may be scanning it too. The first report stands, or a rescan made since.
    pub fn scan_if_pending(&mut self, item: &mut Item) -> Result<()> {
        self.scan_within(item, None).map(drop)
    }

    /// Returns `false`, and keeps nothing, if the scan takes longer than `limit`.
    pub(super) fn scan_within(&mut self, item: &mut Item, limit: Option<Duration>) -> Result<bool> {
        if item.scan.is_none() {
            self.read_on()?;
            self.refresh(item);
        }
        if item.scan.is_some() || item.status() == ItemStatus::Purged {
            return Ok(true);
        }
        self.scan(item, &item.artifact.policy.clone(), IfScanned::Keep, limit)
    }

    /// A release obeys no report that is only a row of the database.
    pub(super) fn scan_unless_signed(&mut self, item: &mut Item) -> Result<()> {
        if item.scan.as_ref().is_some_and(|scan| scan.is_signed) || item.status() == ItemStatus::Purged {
            return Ok(());
        }
        let policy = item.scan.as_ref().map_or(&item.artifact.policy, |scan| &scan.policy).clone();
        self.scan(item, &policy, IfScanned::Keep, None).map(drop)
    }

    /// Replaces the report with one under `terms`.
    pub fn rescan(&mut self, item: &mut Item, terms: &UploadPolicy) -> Result<()> {
        let Artifact { profile, kind, .. } = &item.artifact;
        if terms.policy.kind(profile, kind).is_none() {
            bail!(BadInput(format!(
                "the policy has no kind `{kind}` under the profile `{profile}`, so it doesn't say which types are allowed; \
                 name the sandbox's policy with --policy"
            )));
        }
        if !self.scanners.contains_key(&terms.policy.digest) {
            self.keep(terms)?;
        }
        self.log.key()?;
        self.scan(item, &terms.policy.digest, IfScanned::Replace, None).map(drop)
    }

    fn scan(
        &mut self,
        item: &mut Item,
        policy: &str,
        if_scanned: IfScanned,
        limit: Option<Duration>,
    ) -> Result<bool> {
        let path = self.path(item);
        let Some(mut report) = self.scanner(policy)?.scan_within(subject(&item.artifact), &path, limit)
        else {
            return Ok(false);
        };
        if !self.predates_signing && self.stored_terms(policy)?.is_none() {
            report.add_whole_gap(
                "the policy that it came under is gone, so its rules were not applied; rescan it",
            );
        }
        // Only clamd can take back what clamd found.
        let earlier =
            item.report().filter(|_| !report.clamd).into_iter().flat_map(|earlier| &earlier.findings);
        report.findings.extend(
            earlier.filter(|finding| finding.category == Category::Malware).cloned().collect::<Vec<_>>(),
        );
        self.keep_report(item, policy, report, if_scanned).map(|()| true)
    }

    /// Without the signing key, the report can be shown, but not kept.
    fn keep_report(
        &mut self,
        item: &mut Item,
        policy: &str,
        report: Report,
        if_scanned: IfScanned,
    ) -> Result<()> {
        let policy = policy.to_owned();
        if self.log.key().is_err() {
            item.scan = Some(Scan { policy, time: now(), report, is_signed: false });
            return Ok(());
        }
        let lock = self.lock()?;
        if if_scanned == IfScanned::Replace
            || !self.history.scan_of(&item.artifact).is_some_and(|scan| scan.is_signed)
        {
            let Artifact { id: artifact, sha256, .. } = item.artifact.clone();
            self.append(&lock, &SignedDecision::Scan { artifact, sha256, policy, report: Box::new(report) })?;
        }
        self.refresh(item);
        Ok(())
    }

    /// `None` unless it is text, and still here.
    pub fn preview(&mut self, item: &Item) -> Result<Option<Preview>> {
        let is_text = |scan: &&Scan| scan.report.file_type.as_deref() == Some("text");
        let Some(scan) = item.scan.as_ref().filter(is_text).filter(|_| item.status() != ItemStatus::Purged)
        else {
            return Ok(None);
        };
        let path = self.path(item);
        Ok(Some(self.scanner(&scan.policy)?.preview(&path)?))
    }

    /// The new artifact, scanned, and how many secrets were taken out. `None` if there were none.
    pub fn redact(&mut self, item: &Item, operator: &str) -> Result<Option<(Item, usize)>> {
        self.log.key()?;
        let source = self.path(item);
        let original = &item.artifact;
        let folder = self.state.artifacts().redacted(&self.id);
        let policy = item.scan.as_ref().map_or(&original.policy, |scan| &scan.policy);
        fs::create_dir_all(&folder)?;
        let file = StagedFile::create(&folder)?;
        let copy = self.scanner(policy)?.redact(subject(original), &source, file.as_file());
        let copy = copy.map_err(|why| BadInput(format!("{} can't be redacted: {why}", item.name())))?;
        if copy.secrets == 0 {
            return Ok(None);
        }
        ensure!(outgate_trace::is_sha256_hex(&copy.sha256), "the worker gave no digest");
        let name = redacted_name(&copy.name);
        let size = file.as_file().metadata()?.len();

        let alone = self.state.artifacts().lock(&self.id)?;
        file.sync()
            .and_then(|()| file.commit(&copy.sha256))
            .and_then(|_| fs::File::open(&folder)?.sync_all())?;
        let is_this = |known: &Item| {
            known.redacted_from.is_some()
                && (&known.artifact.sha256, &known.artifact.name, &known.artifact.kind)
                    == (&copy.sha256, &name, &original.kind)
                && known.status() != ItemStatus::Purged
        };
        if !self.items()?.iter().any(is_this) {
            self.record(&SignedDecision::Redact {
                artifact: format!("redacted-{}", self.history.copies.len() + 1),
                source: original.id.clone(),
                name: name.clone(),
                size,
                sha256: copy.sha256.clone(),
                operator: operator.to_owned(),
            })?;
            self.database.purge_artifacts_by(&self.id, &now())?;
        }
        drop(alone);
        let Some(mut new) = self.items()?.into_iter().find(is_this) else {
            bail!("the copy was purged at once")
        };
        self.scan(&mut new, policy, IfScanned::Replace, None)?;
        Ok(Some((new, copy.secrets)))
    }

    fn scanner(&mut self, policy: &str) -> Result<&mut Scanner> {
        let terms = self.terms(policy)?;
        Ok(self.scanners.entry(policy.to_owned()).or_insert_with(|| Scanner::new(&terms)))
    }
}

fn subject(artifact: &Artifact) -> Subject {
    let Artifact { name, profile, kind, sha256, .. } = artifact.clone();
    Subject { name, profile, kind, sha256: Some(sha256) }
}

fn redacted_name(name: &str) -> String {
    match name.rsplit_once('.').filter(|(stem, extension)| !stem.is_empty() && !extension.contains('/')) {
        Some((stem, extension)) => format!("{stem}.redacted.{extension}"),
        None => format!("{name}.redacted"),
    }
}
