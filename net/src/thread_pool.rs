//! A small pool of threads for blocking work. The threads exist only while there is work.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

/// A bounded set of threads that run blocking jobs from one queue.
#[derive(Clone)]
pub struct ThreadPool {
    size: usize,
    queue: Arc<Mutex<Queue>>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl ThreadPool {
    pub fn new(size: usize) -> Self {
        Self { size, queue: Arc::default() }
    }

    /// Whether every job has been done.
    pub fn is_idle(&self) -> bool {
        self.queue.lock().threads == 0
    }

    /// If no thread can be started, it waits for the next job's.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue.lock();
        let shared = self.queue.clone();
        queue.jobs.push_back(Box::new(job));
        let next = move || {
            let mut queue = shared.lock();
            let job = queue.jobs.pop_front();
            queue.threads -= usize::from(job.is_none());
            job
        };
        let work = move || std::iter::from_fn(next).for_each(|job| job());
        if queue.threads < self.size && std::thread::Builder::new().spawn(work).is_ok() {
            queue.threads += 1;
        }
    }
}
