//! An executor for hyper whose tasks end with the connection's owner.

use tokio_util::sync::{CancellationToken, DropGuard};

use crate::connection_context::ConnectionContext;

#[derive(Clone)]
pub(crate) struct Tasks(CancellationToken);

impl Tasks {
    /// Dropping the guard ends every task.
    pub(crate) fn new() -> (Self, DropGuard) {
        let token = CancellationToken::new();
        (Self(token.clone()), token.drop_guard())
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let task = self.0.clone().run_until_cancelled_owned(task);
        tokio::spawn(ConnectionContext::current().unwrap_or_default().lend(task));
    }
}
