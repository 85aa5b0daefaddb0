//! Signs the heads as the chains grow. A head is signed only once its chain is on the disk that far.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use outgate_net::ThreadPool;
use outgate_trace::{Evidence, Flusher, Head, Role, SandboxId, is_loss};

use super::Control;

pub(super) struct Signing {
    /// Those for which `control`'s own chain has grown.
    unflushed: HashSet<SandboxId>,
    unsigned: HashSet<SandboxId>,
    /// Those whose last checkpoint has yet to be flushed.
    signed: HashSet<SandboxId>,
    pub(super) flusher: Arc<Flusher>,
    thread: ThreadPool,
    /// Those whose files are being flushed.
    flushing: HashSet<SandboxId>,
}

impl Signing {
    pub(super) fn new(evidence: &Evidence) -> io::Result<Self> {
        Ok(Self {
            unflushed: HashSet::new(),
            unsigned: HashSet::new(),
            signed: HashSet::new(),
            flusher: Arc::new(Flusher::new(&evidence.heads_folder())?),
            thread: ThreadPool::new(1),
            flushing: HashSet::new(),
        })
    }

    pub(super) fn grew(&mut self, id: &SandboxId) {
        self.unflushed.insert(id.clone());
    }

    pub(super) fn is_flushing(&self) -> bool {
        !self.flushing.is_empty()
    }

    pub(super) fn is_flushing_for(&self, id: &SandboxId) -> bool {
        self.flushing.contains(id)
    }
}

impl Control {
    pub(super) fn advance(&mut self, role: Role, id: &SandboxId, head: &Head) {
        let Some(managed) =
            self.sandboxes.get_mut(id).filter(|managed| head.seq > managed.heads.head(role).seq)
        else {
            return;
        };
        managed.heads.advance(role, head);
        self.signing.unsigned.insert(id.clone());
        self.shipper.due(id, role, head.seq);
        if role == Role::UploadBroker {
            self.review(id);
        }
    }

    pub(super) fn flush_and_sign(&mut self) {
        // The seals flush everything, and wait for a flush that is under way.
        if self.have_brokers_ended() {
            return self.sign_news();
        }
        let signing = &mut self.signing;
        if signing.is_flushing() || (signing.unflushed.is_empty() && signing.signed.is_empty()) {
            return self.sign_news();
        }
        // For each file, whose it is, and the head that it reaches if it is a chain.
        let mut owners = Vec::new();
        let mut files = Vec::new();
        for id in std::mem::take(&mut signing.unflushed) {
            let Some(managed) = self.sandboxes.get_mut(&id).filter(|managed| !managed.is_unflushable) else {
                continue;
            };
            if managed.catch_up().is_err_and(|error| !is_loss(&error)) {
                signing.unflushed.insert(id.clone());
            }
            files.push(managed.chain.unflushed());
            owners.push((id, Some(managed.chain.head().clone())));
        }
        for managed in signing.signed.drain().filter_map(|id| self.sandboxes.get(&id)) {
            files.push(managed.heads.unflushed());
            owners.push((managed.id.clone(), None));
        }
        signing.flushing = owners.iter().map(|(id, _)| id.clone()).collect();
        let flusher = signing.flusher.clone();
        self.in_background(
            &self.signing.thread,
            move || flusher.flush(&files),
            |control, results| {
                control.signing.flushing.clear();
                for ((id, head), result) in owners.into_iter().zip(results) {
                    control.flushed(&id, head, result);
                }
                control.seal_those_waiting();
                control.sign_news();
            },
        );
    }

    /// `head` is `None` for the file of heads.
    fn flushed(&mut self, id: &SandboxId, head: Option<Head>, result: io::Result<()>) {
        let Some(managed) = self.sandboxes.get_mut(id) else { return };
        match (result, head) {
            (Ok(()), Some(head)) if !managed.is_unflushable => self.advance(Role::Control, id, &head),
            (Ok(()), _) => {}
            (Err(error), Some(_)) => self.flush_failed(id, &error),
            (Err(error), None) if is_loss(&error) => self.heed_error(id, &error),
            (Err(_), None) => _ = self.signing.signed.insert(id.clone()),
        }
    }

    /// For `control`'s own chain. If the file could not even be opened, that is tried again.
    pub(super) fn flush_failed(&mut self, id: &SandboxId, error: &io::Error) {
        if let Some(managed) = self.sandboxes.get_mut(id) {
            managed.is_unflushable |= is_loss(error);
        }
        self.signing.grew(id);
        self.heed_error(id, error);
    }

    /// On a full disk the brokers refuse by themselves, and signing catches up later.
    fn sign_news(&mut self) {
        for id in std::mem::take(&mut self.signing.unsigned) {
            self.check_files(&id);
            match self.sandboxes.get_mut(&id).map(|managed| managed.heads.sign()) {
                Some(Ok(())) => _ = self.signing.signed.insert(id),
                Some(Err(error)) if is_loss(&error) => self.heed_error(&id, &error),
                Some(Err(_)) => _ = self.signing.unsigned.insert(id),
                None => {}
            }
        }
    }
}
