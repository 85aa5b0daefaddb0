//! `unpinned = "approve"`. A person first lets a name go to the registry, and then the very file come in.
//! With `approve = "install"`, one answer covers all that an install needs.

use jiff::Timestamp;
use outgate_brokers::{Granted, Permit};
use outgate_policy::{Hold, HoldKind, Reason, Refusal};
use outgate_trace::{Entry, EventKind, shorten};
use serde_json::{Map, Value, json};

use super::{PackageRequest, PkgBroker};
use crate::admit::Admitted;
use crate::fetcher::Wanted;
use crate::naming::package_url;

const SECONDS_A_DAY: i64 = 24 * 3600;
const MAX_SCRIPTS_SHOWN: usize = 8;

impl PkgBroker {
    /// The refusal has not been recorded. `version` is empty unless it goes upstream too.
    pub(crate) async fn clear_name(
        &self,
        request: &PackageRequest<'_>,
        entry: &Entry,
        name: &str,
        version: &str,
    ) -> Result<Option<Granted>, Refusal> {
        let registry = request.registry;
        let says_nothing_new =
            version.is_empty() && !self.package_service.pins.versions(registry, name).is_empty();
        if !self.package_service.rules().holds_unpinned || says_nothing_new {
            return Ok(None);
        }
        let package = package_url(registry.ecosystem, &registry.ecosystem.canonical_name(name), version);
        if self.package_service.rules().approves_installs {
            return self.clear_install(request, entry, &package).await.map(Some);
        }
        let hold = Hold::new(HoldKind::PackageName, format!("{package} at {}", registry.name));
        self.sandbox.approval(request.context, entry, hold, Map::new()).await.map(Some)
    }

    /// Asks about the install that `package` is part of, unless that has been approved already.
    async fn clear_install(
        &self,
        request: &PackageRequest<'_>,
        entry: &Entry,
        package: &str,
    ) -> Result<Granted, Refusal> {
        let installs = &self.first_uses.installs;
        installs.state.lock().needs(package);
        let clear = async {
            let grant = installs.state.lock().grant.clone();
            match grant.map(|id| self.sandbox.under_grant(request.context, &id)) {
                Some(Err(refusal)) if refusal.reason == Reason::GrantExpired => {}
                Some(decided) => return decided,
                None => {}
            }
            let new_question = || format!("{package} and every other package that the same install needs");
            let question = installs.state.lock().question.get_or_insert_with(new_question).clone();
            let answer = self
                .sandbox
                .approval(request.context, entry, Hold::new(HoldKind::Install, question), Map::new())
                .await;
            let mut state = installs.state.lock();
            match &answer {
                Ok(granted) => state.approved(granted.id.clone()),
                Err(refusal) => state.was_denied = refusal.reason == Reason::ApprovalDenied,
            }
            answer
        };
        installs.asking.alone("", clear).await
    }

    /// By now it is in the store and has passed every rule, so the question can say what it is.
    pub(crate) async fn clear_file(
        &self,
        request: &PackageRequest<'_>,
        Wanted { id, listed, dated, .. }: &Wanted,
        admitted: &Admitted,
        permit: &Permit,
    ) -> Result<(), Refusal> {
        if !self.package_service.rules().holds_unpinned || !id.is_package_file() {
            return Ok(());
        }
        if self.package_service.rules().approves_installs {
            let entry = Entry::new(EventKind::PkgDownload, id.url()).rule(&request.registry.id);
            return self
                .clear_install(request, &entry, &id.release_url())
                .await
                .map(|granted| permit.depend_on(granted));
        }
        let record = &admitted.file.seen.record;
        let published = listed.as_ref().and_then(|listed| listed.published).or(record.dated).or(*dated);
        let scripts = record.scripts.iter().take(MAX_SCRIPTS_SHOWN).cloned().map(shorten);
        let facts = [
            ("registry", json!(request.registry.name)),
            ("sha256", json!(record.sha256)),
            ("size", json!(admitted.file.size)),
            ("published", json!(published)),
            (
                "age_days",
                json!(
                    published.map(|time| (Timestamp::now().as_second() - time.as_second()) / SECONDS_A_DAY)
                ),
            ),
            ("scripts", scripts.collect::<Value>()),
            ("built_from", json!(admitted.attested.as_ref().map(|attested| &attested.repository))),
        ];
        let hold = Hold::new(HoldKind::Package, format!("{} sha256:{}", id.url(), record.sha256));
        let entry = Entry::new(EventKind::PkgDownload, id.url()).rule(&request.registry.id);
        let facts = facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        self.sandbox
            .approval(request.context, &entry, hold, facts)
            .await
            .map(|granted| permit.depend_on(granted))
    }
}
