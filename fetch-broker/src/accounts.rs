//! A sandbox's requests and tokens under each rule that counts them.
//!
//! A call's worst case is in the trace before the call is sent, and counts as spent until its usage is there too.
//! So a broker that dies loses no count. A call is admitted while those sums are below `max_tokens`, which only the
//! last call can then pass.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use outgate_apis::model::{Call, Ceiling, Cost, UsageReader};
use outgate_brokers::Permit;
use outgate_policy::{Reason, Refusal, Rule};
use outgate_trace::{Detail, Event, EventKind, LogError, Outcome, field, shorten};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// How long a call waits for those in flight, when their worst cases would use up what is left.
const MAX_WAIT: Duration = Duration::from_secs(20);
/// How many IDs of responses and items an account remembers.
const MAX_IDS: usize = 4096;

/// All of one sandbox's accounts.
#[derive(Clone, Default)]
pub(crate) struct Accounts(Arc<Shared>);

#[derive(Default)]
struct Shared {
    by_name: Mutex<HashMap<String, Account>>,
    has_settled: Notify,
}

#[derive(Default)]
struct Account {
    requests: u64,
    spent: u128,
    /// The worst cases of the calls in flight.
    reserved: u128,
    /// The charge of each recent response, by its ID and by those of its items. A new broker knows none.
    sizes: HashMap<String, u64>,
    oldest_first: VecDeque<String>,
}

/// A request that its account has room for. It is given back if it is dropped before its decision is recorded.
pub(crate) struct Reservation {
    accounts: Accounts,
    account: String,
    /// `None` if it uses no tokens.
    ceiling: Option<Ceiling>,
    model: Option<String>,
    is_recorded: bool,
}

/// A call of a model that has been let through. It is charged when it is dropped.
pub(crate) struct OpenCall {
    reservation: Reservation,
    permit: Arc<Permit>,
    pub(crate) billing: Billing,
}

/// What is known of a call's cost.
pub(crate) enum Billing {
    /// It costs its worst case, if it reached the provider.
    Unknown,
    /// The provider turned it down.
    Free,
    Reported(Box<UsageReader>),
}

impl Accounts {
    pub(crate) fn replay(&self, event: &Event) {
        let Some(name) = event.get(field::ACCOUNT).filter(|_| event.outcome == Outcome::Allow) else {
            return;
        };
        let mut by_name = self.0.by_name.lock();
        let account = by_name.entry(name.to_owned()).or_default();
        let reserved = event.get(field::RESERVED).unwrap_or(0).into();
        if event.kind() == EventKind::FetchUsage {
            account.spent = account.spent.saturating_sub(reserved);
            account.spent += u128::from(event.get(field::CHARGED).unwrap_or(0));
        } else {
            account.requests += 1;
            account.spent += reserved;
        }
    }

    /// Counts a request, and sets a call's worst case aside. `None` if the rule counts nothing.
    pub(crate) async fn reserve(
        &self,
        rule: &Rule,
        call: Option<&Call>,
    ) -> Result<Option<Reservation>, Refusal> {
        let Some(name) = &rule.account else { return Ok(None) };
        let wait = async {
            loop {
                let has_settled = self.0.has_settled.notified();
                match self.try_reserve(rule, name, call)? {
                    Some(reservation) => return Ok(Some(reservation)),
                    None => has_settled.await,
                }
            }
        };
        tokio::time::timeout(MAX_WAIT, wait).await.unwrap_or_else(|_| {
            let message = "the calls in flight may use all the tokens that are left";
            Err(Refusal::new(
                Reason::RateExceeded,
                message,
                "try again once they have ended, or raise the rule's max_tokens",
            ))
        })
    }

    /// `None` if it must wait.
    fn try_reserve(
        &self,
        rule: &Rule,
        name: &str,
        call: Option<&Call>,
    ) -> Result<Option<Reservation>, Refusal> {
        let mut by_name = self.0.by_name.lock();
        let account = by_name.entry(name.to_owned()).or_default();
        if let Some(limit) = rule.max_requests.filter(|limit| account.requests >= *limit) {
            let message = format!("the sandbox has made all of its {limit} requests under this rule");
            return Err(Refusal::new(
                Reason::RequestsExhausted,
                message,
                "raise the rule's max_requests; it never refills",
            ));
        }
        let ceiling = call.and_then(|call| call.whole_ceiling(|id| account.sizes.get(id).copied()));
        if let Some(limit) = rule.max_tokens.filter(|_| ceiling.is_some()) {
            if account.spent >= limit.into() {
                let message = format!("the sandbox has used {} of its {limit} tokens", account.spent);
                return Err(Refusal::new(
                    Reason::TokensExhausted,
                    message,
                    "raise the rule's max_tokens; it never refills",
                ));
            }
            if account.spent + account.reserved >= limit.into() {
                return Ok(None);
            }
        }
        account.requests += 1;
        account.reserved += u128::from(ceiling.map_or(0, Ceiling::total));
        let model = call.and_then(|call| call.model.clone()).map(shorten);
        Ok(Some(Reservation {
            accounts: self.clone(),
            account: name.to_owned(),
            ceiling,
            model,
            is_recorded: false,
        }))
    }

    /// A call for which nothing was set aside.
    pub(crate) fn unreserved(&self, rule: &Rule, permit: &Arc<Permit>) -> Option<OpenCall> {
        let account = rule.account.clone()?;
        let ceiling = Some(Ceiling::default());
        Reservation { accounts: self.clone(), account, ceiling, model: None, is_recorded: true }
            .recorded(permit)
    }

    fn change(&self, name: &str, change: impl FnOnce(&mut Account)) {
        self.0.by_name.lock().get_mut(name).map(change);
        self.0.has_settled.notify_waiters();
    }
}

impl Account {
    fn charge(&mut self, tokens: u64, ids: Vec<String>) {
        self.spent += u128::from(tokens);
        for id in ids {
            if self.sizes.insert(id.clone(), tokens).is_none() {
                self.oldest_first.push_back(id);
            }
            if self.oldest_first.len() > MAX_IDS {
                self.oldest_first.pop_front().and_then(|oldest| self.sizes.remove(&oldest));
            }
        }
    }
}

impl Reservation {
    pub(crate) fn tokens(&self) -> u64 {
        self.ceiling.map_or(0, Ceiling::total)
    }

    /// The fields that its decision must have.
    pub(crate) fn detail(&self) -> Detail {
        let mut detail = Detail::default().with(field::ACCOUNT, self.account.as_str());
        self.model.iter().for_each(|model| detail.set(field::MODEL, model.as_str()));
        self.ceiling.iter().for_each(|ceiling| detail.set(field::RESERVED, ceiling.total()));
        detail
    }

    /// Call it once its decision is in the trace. `None` if it uses no tokens.
    pub(crate) fn recorded(mut self, permit: &Arc<Permit>) -> Option<OpenCall> {
        self.is_recorded = true;
        self.ceiling?;
        Some(OpenCall { reservation: self, permit: permit.clone(), billing: Billing::Unknown })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.is_recorded {
            self.accounts.change(&self.account, |account| {
                account.requests -= 1;
                account.reserved -= u128::from(self.tokens());
            });
        }
    }
}

impl OpenCall {
    pub(crate) fn reserved(&self) -> u64 {
        self.reservation.tokens()
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let reserved = self.reserved();
        let mut ids = Vec::new();
        let cost = match std::mem::replace(&mut self.billing, Billing::Free) {
            Billing::Reported(mut reader) => {
                let cost = reader.cost(self.reservation.ceiling.unwrap_or_default());
                ids = reader.into_ids();
                cost
            }
            Billing::Unknown if self.permit.has_reached() => {
                Cost { charged: reserved, is_worst_case: true, ..Cost::default() }
            }
            Billing::Unknown | Billing::Free => Cost::default(),
        };
        let mut detail =
            self.reservation.detail().with(field::CHARGED, cost.charged).with(field::TOKENS, cost.tokens);
        if cost.is_worst_case {
            detail.set(field::WORST_CASE, true);
        }
        self.permit.record(EventKind::FetchUsage, detail).or_log("a call's usage was not recorded");
        self.reservation.accounts.change(&self.reservation.account, |account| {
            account.reserved -= u128::from(reserved);
            account.charge(cost.charged, ids);
        });
    }
}
