//! One lock for each key, so that however many ask at once, one fetches and the rest share its result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use outgate_policy::Refusal;
use parking_lot::Mutex;

/// Keys come from pins and from counted names, so their number is bounded.
pub(crate) struct Slots<T>(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Slot<T>>>>>);

struct Slot<T> {
    value: Option<T>,
    failure: Option<(Instant, Refusal)>,
}

/// Removes an empty slot when its last user leaves, so that a key costs memory only while it has a value.
struct SlotUser<'a, T> {
    slots: &'a Slots<T>,
    key: &'a str,
}

impl<T> Drop for SlotUser<'_, T> {
    fn drop(&mut self) {
        let mut slots = self.slots.0.lock();
        let is_unused = |slot: &Arc<tokio::sync::Mutex<Slot<T>>>| {
            Arc::strong_count(slot) == 1 && slot.try_lock().is_ok_and(|slot| slot.value.is_none())
        };
        if slots.get(self.key).is_some_and(is_unused) {
            slots.remove(self.key);
        }
    }
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Slots<T> {
    /// Runs `work` alone, with what the last turn left. One who was waiting when it failed gets that
    /// failure, and doesn't try again in turn.
    pub(crate) async fn in_turn<R, F>(
        &self,
        key: &str,
        work: impl FnOnce(Option<T>) -> F,
    ) -> Result<R, Refusal>
    where
        F: Future<Output = Result<(R, Option<T>), Refusal>>,
    {
        let asked = Instant::now();
        let new = || Arc::new(Slot { value: None, failure: None }.into());
        let known = self.0.lock().get(key).cloned();
        let slot = known.unwrap_or_else(|| self.0.lock().entry(key.to_owned()).or_insert_with(new).clone());
        let _user = SlotUser { slots: self, key };
        let mut slot = slot.lock_owned().await;
        if let Some((_, refusal)) = slot.failure.as_ref().filter(|(when, _)| *when > asked) {
            return Err(refusal.clone());
        }
        let (result, kept) = Box::pin(work(slot.value.clone())).await.inspect_err(|refusal| {
            slot.failure = Some((Instant::now(), refusal.clone()));
        })?;
        slot.value = kept;
        Ok(result)
    }

    /// `work` is boxed at once, since each layer of futures would otherwise hold a copy of it.
    pub(crate) fn once(
        &self,
        key: &str,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> impl Future<Output = Result<T, Refusal>> {
        let work = Box::pin(work);
        self.in_turn(key, |known: Option<T>| async move {
            let value = match known {
                Some(known) => known,
                None => work.await?,
            };
            Ok((value.clone(), Some(value)))
        })
    }

    /// Runs `work` alone, and keeps nothing of its result.
    pub(crate) fn alone<R>(
        &self,
        key: &str,
        work: impl Future<Output = Result<R, Refusal>>,
    ) -> impl Future<Output = Result<R, Refusal>> {
        let work = Box::pin(work);
        self.in_turn(key, |_| async move { Ok((work.await?, None)) })
    }

    pub(crate) fn forget_all(&self) {
        self.0.lock().clear();
    }
}
