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
        let mut slot = slot.lock().await;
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

    pub(crate) fn forget_all(&self) {
        self.0.lock().clear();
    }
}
