//! Single files, each of which the policy pins by its URL and hash.

use std::future::ready;
use std::io;

use url::Url;

use super::{Adapter, Listings, Pending, Properties};
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_path};
use crate::protocol::Route;
use crate::upstream::Source;

/// The adapter for single files.
pub(super) struct SingleFile;

impl Adapter for SingleFile {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::None,
            has_many_files: false,
            freezes_listings: false,
            addresses_by_path: false,
            normalises_names: false,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &[],
            osv_name: None,
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_path(name)
    }

    /// Finds nothing, since no client installs a single file by itself.
    fn find_install_scripts(&self, _: &FileId, _: &mut dyn PackageReader, _: &mut Scripts) -> io::Result<()> {
        Ok(())
    }

    fn lockfile_parser(&self, _: &Sample<'_>) -> Option<Parser> {
        None
    }

    /// Knows no route, since a single file is found by its name in the policy.
    fn route(&self, _: &[&str]) -> (Route, usize) {
        (Route::Unknown, 0)
    }

    fn download_url<'a>(&self, _: &'a CachingFetcher, source: Source<'a>, _: &'a Wanted) -> Pending<'a, Url> {
        Box::pin(ready(Ok(source.registry.url.clone())))
    }
}
