//! Releases an artifact: it decides, records the decision, and only then lets a worker copy.

use std::path::Path;

use anyhow::Result;
use outgate_net::{HostNetworkConfig, Secrets};
use outgate_policy::{DEFAULT_KIND, DestinationKind, ReleaseDestination};
use outgate_workers::{ReleaseFile, Releaser, UploadPolicy, Verdict};

use super::{Actor, Catalogue, Item, ItemStatus};
use crate::{BadInput, SignedDecision};

/// A place to release to.
pub struct Exit {
    /// As decisions record it: the policy's name for it, or a folder's whole path.
    destination: String,
    /// One of the policy's, which many sandboxes share.
    is_named: bool,
    is_folder: bool,
    releaser: Releaser,
}

/// The result of one release.
pub enum Released {
    /// A path, or an `s3://` address.
    At(String),
    /// It has been rejected or purged, or is not clean.
    Withheld,
    /// Its sandbox is stopped.
    Frozen,
    Failed(String),
}

impl Exit {
    pub fn folder(folder: &Path) -> Result<Self> {
        let unusable = |error| BadInput(format!("{} can't be used as a folder: {error}", folder.display()));
        let releaser = Releaser::to_folder(folder).map_err(unusable)?;
        let destination = std::path::absolute(folder)?.to_string_lossy().into_owned();
        Ok(Self { destination, is_named: false, is_folder: true, releaser })
    }

    /// Only the secrets that the destination needs go to its worker.
    pub fn named(
        terms: &UploadPolicy,
        release_destination: &ReleaseDestination,
        host_network: &HostNetworkConfig,
        secrets: &Secrets,
    ) -> Result<Self> {
        let destination = release_destination.name.clone();
        if let DestinationKind::Folder(folder) = &release_destination.place {
            return Ok(Self { destination, is_named: true, ..Self::folder(&terms.folder.join(folder))? });
        }
        let secrets = secrets
            .only(crate::credentials_of_release_destination(&terms.policy, release_destination).into_iter());
        let releaser = Releaser::to_bucket(terms, &release_destination.name, host_network.clone(), secrets);
        Ok(Self { destination, is_named: true, is_folder: false, releaser })
    }
}

impl Catalogue {
    /// `overrules` lets out what is not clean, or has been rejected.
    pub fn release(
        &mut self,
        item: &mut Item,
        exit: &mut Exit,
        by: &Actor,
        overrules: bool,
    ) -> Result<Released> {
        if self.state.is_stopped(&self.id) {
            return Ok(Released::Frozen);
        }
        self.log.key()?;
        self.scan_unless_signed(item)?;
        let release_file = self.release_file(item, exit)?;
        // Read again under the lock, since another reviewer may have got there first.
        let lock = self.lock()?;
        self.refresh(item);
        let is_cleared = item.verdict() == Verdict::Clean && !item.was_ever_rejected();
        if item.status() == ItemStatus::Purged || !(is_cleared || overrules) {
            return Ok(Released::Withheld);
        }
        let decision =
            SignedDecision::Release { about: item.about(by), destination: exit.destination.clone() };
        let release = self.append(&lock, &decision)?;
        drop(lock);

        let copied =
            exit.releaser.release(&release_file, &self.path(item)).map_err(|error| error.to_string());
        let location = match &copied {
            Ok(path) if exit.is_folder => Some(std::path::absolute(path)?.to_string_lossy().into_owned()),
            other => other.clone().ok(),
        };
        let sha256 = item.artifact.sha256.clone();
        self.record(&SignedDecision::ReleaseEnd { release, sha256, location, error: copied.clone().err() })?;
        self.refresh(item);
        Ok(copied.map_or_else(Released::Failed, Released::At))
    }

    /// Those of the policy that `item` came under.
    pub fn kinds(&mut self, item: &Item) -> Result<Vec<String>> {
        let policy = self.terms(&item.artifact.policy)?.policy;
        let kinds =
            policy.profiles.values().flat_map(|profile| &profile.upload).flat_map(|uploads| &uploads.kinds);
        Ok(kinds.map(|kind| kind.name.clone()).chain([item.artifact.kind.clone()]).collect())
    }

    /// In a folder that the operator names for one sandbox, the usual kind needs no folder of its own.
    fn release_file(&mut self, item: &Item, exit: &Exit) -> Result<ReleaseFile> {
        let artifact = &item.artifact;
        let mut folders = Vec::from_iter(exit.is_named.then(|| self.id.to_string()));
        let mut reserved = Vec::new();
        if exit.is_named || artifact.kind != DEFAULT_KIND {
            folders.push(artifact.kind.clone());
        } else {
            reserved.extend(self.kinds(item)?.into_iter().filter(|name| name != DEFAULT_KIND));
        }
        Ok(ReleaseFile { folders, reserved, name: item.name().to_owned(), sha256: artifact.sha256.clone() })
    }
}
