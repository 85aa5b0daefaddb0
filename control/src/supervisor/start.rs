//! The two entry points of `control`: under a launcher, and by itself.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use outgate_fence::Channel;
use outgate_link::HEARTBEAT_INTERVAL;
use outgate_trace::{Detail, LogError, Role, field};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Control, LoopEvent};
use crate::launch::{FromControl, ToControl};
use crate::{Instance, Launch, Ready};

/// `control` as `run` and `up` start it. It starts the brokers itself.
pub fn run_for_launcher(channel: Channel) -> Result<()> {
    let (launch, mut sockets): (Launch, _) = channel.receive()?;
    let _instance_lock = sockets.pop();
    let count = if launch.has_process_lookups { Role::BROKERS.len() } else { 0 };
    let process_lookups = sockets.split_off(sockets.len().saturating_sub(count));
    let (loop_events, inbox) = mpsc::channel();
    let reader = channel.try_clone()?;
    let orders = loop_events.clone();
    std::thread::Builder::new().spawn(move || {
        while reader.receive().is_ok_and(|(order, _)| orders.send(LoopEvent::Launcher(order)).is_ok()) {}
        let detail = Detail::default().with(field::LAUNCHER, "died");
        _ = orders.send(LoopEvent::Launcher(ToControl::Close(detail)));
    })?;
    let channel = Arc::new(Mutex::new(channel));
    let beating = channel.clone();
    std::thread::Builder::new().spawn(move || send_heartbeats(&beating))?;

    // A launcher that has died hears nothing, and the trace is sealed all the same.
    let on_ready = |ready| {
        channel.lock().send(&FromControl::Ready(ready), &[]).or_log("the launcher was not reached");
    };
    let state = launch.state.clone();
    let instance = launch.instance.clone();
    let result = Control::open(launch, Some(sockets), process_lookups, loop_events)
        .and_then(|control| control.run(&inbox, on_ready));
    if result.is_ok() {
        Instance::clear_away(&state, &instance);
    }
    channel
        .lock()
        .send(&FromControl::Ended(result.map_err(Into::into)), &[])
        .or_log("the launcher was not reached");
    Ok(())
}

/// A launcher that is suspended, as by Ctrl-Z, reads nothing, so the heartbeats leave room for other messages.
fn send_heartbeats(channel: &Mutex<Channel>) {
    loop {
        std::thread::sleep(HEARTBEAT_INTERVAL);
        let channel = channel.lock();
        let has_room = poll(&mut [PollFd::new(channel.stream(), PollFlags::OUT)], Some(&Timespec::default()));
        if has_room == Ok(1) {
            channel.send(&FromControl::Alive, &[]).or_log("the launcher was not reached");
        }
    }
}

/// `control` for brokers that are started one by one. `until` returns when it is time to stop, with
/// the detail of the closing event.
pub fn run_alone(
    launch: Launch,
    on_ready: impl Fn(Ready),
    until: impl FnOnce() -> Detail + Send + 'static,
) -> Result<()> {
    let (loop_events, inbox) = mpsc::channel();
    let stop = loop_events.clone();
    std::thread::Builder::new()
        .spawn(move || _ = stop.send(LoopEvent::Launcher(ToControl::Close(until()))))?;
    Control::open(launch, None, Vec::new(), loop_events)?.run(&inbox, on_ready)
}
