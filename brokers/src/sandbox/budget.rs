//! The arithmetic of a sandbox's budgets of outgoing bytes.
//!
//! A budget is enforced to the byte in memory. The trace holds only a ceiling, `detail.leased`,
//! which is raised before anything is sent past it and lowered to the true figure when the last
//! stream ends. After a crash the ceiling counts as spent.

use std::collections::BTreeMap;

use outgate_policy::{Reason, Refusal, Size};
use outgate_trace::{Event, field};

/// A new ceiling is a quarter above what is needed, within these bounds.
const MIN_LEASE: u64 = 64 << 10;
const MAX_LEASE: u64 = 8 << 20;

/// A limit on the bytes that a sandbox sends out in its life.
#[derive(Debug, Clone)]
pub struct Budget {
    pub name: String,
    pub limit: Size,
    /// The policy key that sets the limit.
    pub key: String,
}

/// The bytes that a decision takes from a budget before anything is sent.
pub struct Charge {
    pub budget: Budget,
    pub bytes: u64,
}

/// What a sandbox has used of one budget.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Account {
    spent: u64,
    /// The ceiling that the trace has.
    pub(crate) leased: u64,
    /// How many streams are open on it.
    pub(crate) streams: u32,
}

impl Account {
    /// The account once `bytes` more are spent. If its ceiling has risen, that must be recorded before they are sent.
    pub(crate) fn after_spending(self, budget: &Budget, bytes: u64) -> Result<Self, Refusal> {
        let spent = self.spent.saturating_add(bytes);
        if spent > budget.limit.0 {
            let message = format!("this would pass the sandbox's outbound budget of {}", budget.limit);
            let fix = "raise max_bytes_out; a budget never refills";
            return Err(Refusal::new(Reason::BudgetExhausted, message, fix).by(&budget.key));
        }
        if spent <= self.leased {
            return Ok(Self { spent, ..self });
        }
        let leased = spent.saturating_add((spent / 4).clamp(MIN_LEASE, MAX_LEASE)).min(budget.limit.0);
        Ok(Self { spent, leased, ..self })
    }

    pub(crate) fn with_another_stream(self) -> Self {
        Self { streams: self.streams + 1, ..self }
    }

    /// The account once a stream has ended. The last one returns the unused part of the lease.
    pub(crate) fn after_closing_a_stream(self) -> Self {
        let streams = self.streams.saturating_sub(1);
        Self { streams, leased: if streams == 0 { self.spent } else { self.leased }, ..self }
    }
}

/// A sandbox's accounts, by the budget's name.
#[derive(Default)]
pub(crate) struct BudgetAccounts(BTreeMap<String, Account>);

impl BudgetAccounts {
    /// Rebuilds them from the trace, in which the last ceiling counts as spent.
    pub(crate) fn replay(&mut self, event: &Event) {
        if let (Some(name), Some(leased)) = (event.get(field::BUDGET), event.get(field::LEASED)) {
            self.0.insert(name.to_owned(), Account { spent: leased, leased, streams: 0 });
        }
    }

    pub(crate) fn get(&self, budget: &Budget) -> Account {
        self.0.get(&budget.name).copied().unwrap_or_default()
    }

    pub(crate) fn set(&mut self, budget: &Budget, account: Account) {
        match self.0.get_mut(&budget.name) {
            Some(known) => *known = account,
            None => drop(self.0.insert(budget.name.clone(), account)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn budget(limit: u64) -> Budget {
        Budget { name: "shared".to_owned(), limit: Size(limit), key: "fetch.max_bytes_out".to_owned() }
    }

    #[test]
    fn a_budget_is_enforced_to_the_byte() {
        let budget = budget(1000);
        let full = Account::default().after_spending(&budget, 1000).unwrap();
        assert_eq!(full, Account { spent: 1000, leased: 1000, streams: 0 });
        assert_eq!(full.after_spending(&budget, 0).unwrap(), full);
        for bytes in [1, u64::MAX] {
            let refusal = full.after_spending(&budget, bytes).unwrap_err();
            assert_eq!(
                (refusal.reason, refusal.rule.as_deref()),
                (Reason::BudgetExhausted, Some("fetch.max_bytes_out"))
            );
        }
    }

    #[test]
    fn a_ceiling_is_a_quarter_above_what_is_needed_within_bounds() {
        let ceiling = |bytes| Account::default().after_spending(&budget(u64::MAX), bytes).unwrap().leased;
        assert_eq!(ceiling(1), 1 + (64 << 10));
        assert_eq!(ceiling(4 << 20), 5 << 20);
        assert_eq!(ceiling(100 << 20), 108 << 20);
        assert_eq!(ceiling(u64::MAX - 1), u64::MAX);
    }

    #[test]
    fn only_the_last_stream_returns_the_lease() {
        let two = Account::default().with_another_stream().with_another_stream();
        let two = two.after_spending(&budget(1 << 30), 10).unwrap();
        let one = two.after_closing_a_stream();
        assert_eq!(one, Account { streams: 1, ..two });
        assert_eq!(one.after_closing_a_stream(), Account { spent: 10, leased: 10, streams: 0 });
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_ceiling_covers_what_was_spent_and_never_passes_the_limit(
            limit in 0..20_000_000u64,
            steps in prop::collection::vec((0..1_000_000u64, any::<bool>()), 0..50),
        ) {
            let budget = budget(limit);
            let mut account = Account::default();
            let mut sent = 0;
            for (bytes, closes) in steps {
                match account.after_spending(&budget, bytes) {
                    Ok(after) => {
                        account = after.with_another_stream();
                        sent += bytes;
                    }
                    Err(_) => prop_assert!(sent + bytes > limit),
                }
                if closes {
                    account = account.after_closing_a_stream();
                }
                prop_assert!(account.spent == sent && sent <= account.leased && account.leased <= limit);
            }
        }
    }
}
