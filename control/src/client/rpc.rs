//! The RPC by which a command or the API sends a request to a running `control`, over a socket in its instance's
//! folder.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use outgate_fence::Channel;
use outgate_link::SandboxRules;
use outgate_trace::{LogError, SandboxId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::lifecycle::NewLease;
use crate::error::{Conflict, Failure};
use crate::{Actor, Approval, ApprovalDecision, ConfigSnapshot, Instance, ProfileSwitch, Selection, State};

/// How long a request may wait to be accepted. It is then cancelled.
const TIMEOUT: Duration = Duration::from_secs(15);
/// For a request that has been accepted: a close waits for the last scans, and a reload reads every lockfile.
pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(3600);
/// A `control` that is running accepts a stop far sooner.
const MOMENT: Duration = Duration::from_millis(30);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// Each takes a descriptor.
const MAX_AT_ONCE: usize = 256;
pub(crate) const CONTROL: &str = "control";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ControlRequest {
    pub(crate) task: ControlCommand,
    pub(crate) by: Actor,
}

/// One that meets a restart is sent again, so doing it twice must do no harm.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum ControlCommand {
    Open(Box<NewLease>),
    Switch(SandboxId, ProfileSwitch),
    /// Asks whether these rules may allow what those in force don't. It fails as a switch to them would.
    IsWider(SandboxId, SandboxRules),
    Mark(SandboxId, String),
    Close(SandboxId),
    /// With the descriptors of its sockets.
    HoldAttached(SandboxId),
    /// Some of its questions have been answered in the database alone.
    NoteAnswers(SandboxId),
    Stop(Selection),
    Resume(Selection),
    /// With the descriptors of its sockets, and perhaps another profile for the one sandbox.
    Reload(Box<ConfigSnapshot>, Option<ProfileSwitch>),
    /// Only for the record: why the policy could not be reloaded.
    KeepPolicy(String),
    /// Approves or denies the question with this ID.
    Rule(String, ApprovalDecision),
    /// The grant as it is once revoked.
    Revoke(Box<Approval>),
    /// Asks for a signed statement, with this nonce in it, that the sandbox is open.
    Attest(SandboxId, String),
    BreakGlass(Box<Approval>),
    Status,
}

pub(crate) type Reply = Result<serde_json::Value, Failure>;

#[derive(Serialize, Deserialize)]
enum Response {
    /// The request will be carried out, and can no longer be cancelled.
    Accepted,
    Done(Reply),
}

/// The process that gave a request, and waits for the answer.
#[derive(Clone)]
pub(crate) struct RpcClient(Arc<Channel>);

impl RpcClient {
    /// Comes before the request's first effect. It fails if the caller has given up, and the request is then dropped.
    pub(crate) fn accept(&self) -> Result<()> {
        self.0.send(&Response::Accepted, &[]).map_err(|_| anyhow!("the order was cancelled by its caller"))
    }

    pub(crate) fn answer(&self, reply: Reply) {
        self.0.send(&Response::Done(reply), &[]).or_log("a command left before its answer");
    }
}

/// `take` returns whether to go on.
pub(crate) fn listen<T: DeserializeOwned>(
    listener: UnixListener,
    mut take: impl FnMut(T, Vec<OwnedFd>, RpcClient) -> bool + Send + 'static,
) -> io::Result<()> {
    let listen = move || {
        for stream in listener.incoming() {
            let Ok(channel) = stream.map(Channel::from) else {
                std::thread::sleep(RETRY_PAUSE);
                continue;
            };
            let stream = channel.stream();
            let timeout = Some(Duration::from_secs(2));
            let limited = stream.set_read_timeout(timeout).and_then(|()| stream.set_write_timeout(timeout));
            let received = limited.and_then(|()| channel.receive());
            if received.is_ok_and(|(order, with)| !take(order, with, RpcClient(Arc::new(channel)))) {
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(listen).map(drop)
}

fn is_silent_until(channel: &Channel, deadline: Instant) -> bool {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
    poll(&mut [PollFd::new(channel.stream(), PollFlags::IN)], Some(&left)) == Ok(0)
}

impl ControlRequest {
    pub(crate) fn new(task: ControlCommand, by: &Actor) -> Self {
        Self { task, by: by.clone() }
    }

    /// A request that leaves no event, and so names no operator.
    pub(crate) fn anonymous(task: ControlCommand) -> Self {
        Self { task, by: Actor { operator: String::new(), note: None } }
    }

    pub(crate) fn rpc_call(&self) -> RpcCall<'_, Self> {
        RpcCall {
            socket: CONTROL,
            message: self,
            descriptors: &[],
            to_reach: TIMEOUT,
            timeout: TIMEOUT,
            is_final: matches!(self.task, ControlCommand::Stop(_) | ControlCommand::Revoke(_)),
        }
    }

    pub(crate) fn give<T: DeserializeOwned>(&self, state: &State, instance: &str) -> Result<T> {
        self.rpc_call().to_one(state, instance)
    }
}

/// A message for one of an instance's sockets.
pub(crate) struct RpcCall<'a, M> {
    pub(crate) socket: &'static str,
    pub(crate) message: &'a M,
    pub(crate) descriptors: &'a [BorrowedFd<'a>],
    /// How long to go on trying a process that is starting or being replaced, and to wait for it to accept.
    pub(crate) to_reach: Duration,
    pub(crate) timeout: Duration,
    /// Whether it is carried out even after its caller has given up, as a stop or a revocation is.
    pub(crate) is_final: bool,
}

impl<M: Serialize> RpcCall<'_, M> {
    pub(crate) fn to_one<T: DeserializeOwned>(&self, state: &State, instance: &str) -> Result<T> {
        let gone = || Conflict(format!("the instance {instance} is not running; start it with `outgate up`"));
        self.to_each(state, &[instance.to_owned()]).pop().ok_or_else(gone)?
    }

    /// One result for each of `instances` that is running. All are told before any is waited for.
    pub(crate) fn to_each<T: DeserializeOwned>(&self, state: &State, instances: &[String]) -> Vec<Result<T>> {
        self.to_each_or(state, instances, None)
    }

    /// The same, calling `if_silent` with each instance that has not accepted within a moment.
    pub(crate) fn to_each_or<T: DeserializeOwned>(
        &self,
        state: &State,
        instances: &[String],
        mut if_silent: Option<&mut dyn FnMut(&str)>,
    ) -> Vec<Result<T>> {
        let mut results = Vec::new();
        for some in instances.chunks(MAX_AT_ONCE) {
            let mut waiting = Vec::from_iter(some);
            let mut last_reached = Instant::now();
            let mut deadline = last_reached + self.timeout;
            loop {
                let told: Vec<_> = waiting.drain(..).map(|name| (name, self.tell(state, name))).collect();
                if let Some(if_silent) = &mut if_silent {
                    let moment_ends = Instant::now() + MOMENT;
                    for (name, channel) in &told {
                        if channel.as_ref().is_ok_and(|channel| is_silent_until(channel, moment_ends)) {
                            if_silent(name);
                        }
                    }
                }
                for (name, channel) in told {
                    let was_reached = channel.is_ok();
                    let heard = channel.and_then(|channel| self.hear(&channel, &mut deadline));
                    last_reached = if was_reached { Instant::now() } else { last_reached };
                    match heard {
                        Ok(Ok(value)) => results.push(serde_json::from_value(value).map_err(Into::into)),
                        Ok(Err(failure)) => results.push(Err(failure.into())),
                        Err(_) if !Instance::is_alive(state, name) => {}
                        Err(_) if last_reached.elapsed() < self.to_reach && Instant::now() < deadline => {
                            waiting.push(name)
                        }
                        Err(error) => results.push(Err(anyhow!(
                            "{} of the instance {name} can't be reached: {error}",
                            self.socket
                        ))),
                    }
                }
                if waiting.is_empty() {
                    break;
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        }
        results
    }

    fn tell(&self, state: &State, instance: &str) -> io::Result<Channel> {
        let channel = Channel::from(Instance::connect(state, instance, self.socket)?);
        channel.stream().set_write_timeout(Some(self.to_reach))?;
        channel.send(self.message, self.descriptors).map(|()| channel)
    }

    /// If the process dies with the request accepted, `deadline` moves, so that its replacement gets the request.
    fn hear(&self, channel: &Channel, deadline: &mut Instant) -> io::Result<Reply> {
        let stream = channel.stream();
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(RETRY_PAUSE)))?;
        let mut is_accepted = false;
        loop {
            match channel.receive() {
                Ok((Response::Done(reply), _)) => return Ok(reply),
                Ok((Response::Accepted, _)) => {
                    is_accepted = true;
                    stream.set_read_timeout(Some(LONG_TIMEOUT))?;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    if is_accepted {
                        *deadline = Instant::now() + self.timeout;
                    }
                    return Err(error);
                }
            }
        }
        // From here on the other end can't accept it. What that sent before can still be read.
        stream.shutdown(std::net::Shutdown::Read)?;
        while let Ok((response, _)) = channel.receive() {
            match response {
                Response::Done(reply) => return Ok(reply),
                Response::Accepted => is_accepted = true,
            }
        }
        let socket = self.socket;
        Ok(Err(match is_accepted {
            true => Failure::Incomplete(format!("{socket} is carrying this out, but has not finished")),
            false if self.is_final => Failure::Incomplete(format!(
                "{socket} has not answered in {:?}, and will carry this out when it does; kill it to cut every stream now",
                self.timeout
            )),
            false => Failure::Own(format!(
                "{socket} did not answer in {:?}, so the order was cancelled; try again",
                self.timeout
            )),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_cannot_be_accepted_once_its_caller_has_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::create(folder.path()).unwrap();
        let _instance = Instance::named(&state, "one").unwrap();
        let (heard, callers) = std::sync::mpsc::channel();
        let take = move |_: ControlRequest, _, caller| heard.send(caller).is_ok();
        listen(Instance::bind(&state, "one", CONTROL).unwrap(), take).unwrap();

        let order = ControlRequest::anonymous(ControlCommand::Resume(Selection::All));
        let rpc_call = RpcCall { timeout: RETRY_PAUSE, ..order.rpc_call() };
        let channel = rpc_call.tell(&state, "one").unwrap();
        let reply = rpc_call.hear(&channel, &mut Instant::now()).unwrap();
        assert!(matches!(reply, Err(Failure::Own(why)) if why.contains("cancelled")));
        assert!(callers.recv().unwrap().accept().is_err());

        let _waiting = rpc_call.tell(&state, "one").unwrap();
        callers.recv().unwrap().accept().unwrap();
    }
}
