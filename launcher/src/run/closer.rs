//! Lets `sandbox close` end the command of a `run`.

use outgate_control::{Actor, operator_detail};
use outgate_trace::Detail;
use parking_lot::Mutex;

/// Passes an operator's close on to the command, which may not have started yet.
#[derive(Default)]
pub(crate) struct CommandCloser(Mutex<Closing>);

#[derive(Default)]
struct Closing {
    by: Option<Actor>,
    kill: Option<Box<dyn FnOnce() + Send>>,
}

impl CommandCloser {
    pub(crate) fn end(&self, by: Actor) {
        let mut closing = self.0.lock();
        closing.by.get_or_insert(by);
        if let Some(kill) = closing.kill.take() {
            kill();
        }
    }

    /// Says how the command is killed. If it has been closed already, that is done at once.
    pub(super) fn kill_with(&self, kill: impl FnOnce() + Send + 'static) {
        let mut closing = self.0.lock();
        match closing.by {
            Some(_) => kill(),
            None => closing.kill = Some(Box::new(kill)),
        }
    }

    /// Who closed it, if anyone did.
    pub(super) fn operator(&self) -> Option<String> {
        self.0.lock().by.as_ref().map(|by| by.operator.clone())
    }

    /// The fields of the closing event that say so.
    pub(super) fn detail(&self) -> Detail {
        self.0.lock().by.as_ref().map(operator_detail).unwrap_or_default()
    }
}
