//! Schedules the scans and releases of uploads, so that one sandbox's can't starve another's.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use outgate_net::ThreadPool;
use outgate_trace::SandboxId;

use super::Control;
use super::shutdown::TIMEOUT_OF_UP;
use crate::artifacts::{JobKind, ReviewContext, Reviewer};

/// How many sandboxes have a turn in one lane at once.
const LANE_WIDTH: usize = 4;

/// The threads of each [`JobKind`].
pub(super) struct Reviewers {
    quick: ThreadPool,
    slow: ThreadPool,
    release: ThreadPool,
}

impl Default for Reviewers {
    fn default() -> Self {
        Self {
            quick: ThreadPool::new(LANE_WIDTH),
            slow: ThreadPool::new(LANE_WIDTH),
            release: ThreadPool::new(LANE_WIDTH),
        }
    }
}

pub(super) struct Review {
    /// `None` while it is having a turn, or waiting for one.
    reviewer: Option<Box<Reviewer>>,
    /// There may be uploads that the reviewer has not seen.
    wants_turn: bool,
    /// The upload broker has let go of the sandbox, so each failed release gets one more try and no other.
    is_last: bool,
    pub(super) retry_at: Option<SystemTime>,
}

impl Review {
    /// `noted` are the artifacts whose scans are in the trace already.
    pub(super) fn new(id: &SandboxId, noted: HashSet<String>) -> Self {
        Self {
            reviewer: Some(Box::new(Reviewer::new(id, noted))),
            wants_turn: false,
            is_last: false,
            retry_at: None,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.reviewer.is_some()
    }
}

impl Control {
    pub(super) fn review_timeout(&self) -> Duration {
        self.current.policy().scan.timeout + TIMEOUT_OF_UP
    }

    pub(super) fn review(&mut self, id: &SandboxId) {
        let Some(review) = self.sandboxes.get_mut(id).map(|managed| &mut managed.review) else { return };
        let reviewer = review.reviewer.take();
        review.wants_turn = reviewer.is_none();
        review.retry_at = None;
        let is_last = review.is_last;
        if let Some(reviewer) = reviewer {
            self.give_turn(id, reviewer, JobKind::Quick, is_last);
        }
    }

    fn give_turn(&self, id: &SandboxId, mut reviewer: Box<Reviewer>, lane: JobKind, is_last: bool) {
        let surroundings = ReviewContext {
            state: self.launch.state.clone(),
            current: self.current.clone(),
            key: self.key.clone(),
            loop_events: self.loop_events.clone(),
        };
        let threads = match lane {
            JobKind::Quick => &self.reviewers.quick,
            JobKind::Slow => &self.reviewers.slow,
            JobKind::Release => &self.reviewers.release,
        };
        let turn = move || {
            reviewer.take_turn(&surroundings, lane, is_last);
            reviewer
        };
        let id = id.clone();
        self.in_background(threads, turn, move |control, reviewer| control.turn_ended(&id, reviewer, lane));
    }

    pub(super) fn last_review(&mut self, id: &SandboxId) {
        let Some(managed) = self.sandboxes.get_mut(id).filter(|managed| !managed.review.is_last) else {
            return;
        };
        managed.review.is_last = true;
        if !managed.review.is_idle() || managed.review.retry_at.is_some() {
            self.review(id);
        }
    }

    pub(super) fn retry_review(&mut self, id: &SandboxId, now: SystemTime) {
        if self
            .sandboxes
            .get(id)
            .is_some_and(|managed| managed.review.retry_at.is_some_and(|time| time <= now))
        {
            self.review(id);
        }
    }

    fn turn_ended(&mut self, id: &SandboxId, reviewer: Box<Reviewer>, lane: JobKind) {
        let Some(review) = self.sandboxes.get_mut(id).map(|managed| &mut managed.review) else { return };
        let is_last = review.is_last && !review.wants_turn;
        if let Some(next) = reviewer.next_lane(lane, is_last) {
            return self.give_turn(id, reviewer, next, is_last);
        }
        review.retry_at = reviewer.pause().filter(|_| !review.is_last).map(|pause| SystemTime::now() + pause);
        review.reviewer = Some(reviewer);
        if review.wants_turn {
            self.review(id);
        }
        self.schedule(id);
        self.seal_if_done(id);
    }
}
