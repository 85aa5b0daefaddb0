//! An executor for hyper whose tasks end with the connection's owner.

use tokio_util::sync::{CancellationToken, DropGuard};

/// Spawns the tasks of one HTTP connection, and ends them all together.
#[derive(Clone)]
pub struct Tasks(CancellationToken);

impl Tasks {
    /// Dropping the guard ends every task.
    pub fn new() -> (Self, DropGuard) {
        let token = CancellationToken::new();
        (Self(token.clone()), token.drop_guard())
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}
