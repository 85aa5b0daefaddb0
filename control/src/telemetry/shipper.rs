//! Sends the trace to a collector. The files are the queue, so a collector that is away costs no
//! memory and loses nothing. How far each has been sent is in the control database.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, StatusCode};
use outgate_policy::Target;
use outgate_trace::{Head, LogError, Role, SandboxId};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::poster::HttpPoster;
use super::{Deliveries, otlp};
use crate::supervisor::Current;
use crate::{Database, SandboxStatus, State};

const BATCH_BYTES: u64 = 1 << 20;
/// Of one chain in one batch, so that a busy sandbox doesn't hold the others' events back.
const SHARE_BYTES: u64 = 256 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const LOGS_PATH: &str = "/v1/logs";

#[derive(Clone)]
pub(crate) struct Shipper {
    shared: Arc<Shared>,
}

struct Shared {
    started: Once,
    state: State,
    current: Current,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    shipments: HashMap<SandboxId, Shipment>,
    /// Those with something to send or to note, each once.
    queue: VecDeque<SandboxId>,
    is_sending: bool,
    deliveries: Deliveries,
}

#[derive(Clone, Default)]
struct Shipment {
    sent: BTreeMap<Role, Cursor>,
    /// How many lines of each chain are on the disk.
    due: BTreeMap<Role, u64>,
    /// Nothing more will be due.
    is_whole: bool,
    is_queued: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Cursor {
    seq: u64,
    offset: u64,
}

impl Shipment {
    fn waiting(&self) -> u64 {
        let sent = |role| self.sent.get(role).map_or(0, |cursor: &Cursor| cursor.seq);
        self.due.iter().map(|(role, due)| due.saturating_sub(sent(role))).fold(0, u64::saturating_add)
    }
}

impl Backlog {
    fn change(&mut self, id: &SandboxId, change: impl FnOnce(&mut Shipment)) {
        let Some(shipment) = self.shipments.get_mut(id) else { return };
        change(shipment);
        if (shipment.waiting() > 0 || shipment.is_whole) && !std::mem::replace(&mut shipment.is_queued, true)
        {
            self.queue.push_back(id.clone());
        }
    }
}

impl Shipper {
    pub(crate) fn new(state: &State, current: Current) -> Self {
        let shared = Shared {
            started: Once::new(),
            state: state.clone(),
            current,
            backlog: Mutex::default(),
            changed: Condvar::new(),
        };
        Self { shared: Arc::new(shared) }
    }

    /// Does nothing if the policy names no collector, or if it is followed already.
    pub(crate) fn follow(&self, database: &Database, id: &SandboxId, heads: &BTreeMap<Role, Head>) {
        let Some(collector) = self.shared.current.policy().collector.as_ref().map(|to| to.url.to_string())
        else {
            return;
        };
        if self.shared.backlog.lock().shipments.contains_key(id) {
            return;
        }
        // If this fails it is sent from its start, which at worst repeats some.
        let cursors =
            database.begin_shipment(id, &collector).or_log("could not read how far a trace was sent");
        let sent = cursors.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        self.shared.backlog.lock().shipments.insert(id.clone(), Shipment { sent, ..Shipment::default() });
        for (role, head) in heads.iter() {
            self.due(id, *role, head.seq);
        }
        self.shared.started.call_once(|| {
            let shared = self.shared.clone();
            if let Err(error) = std::thread::Builder::new().spawn(move || shared.ship()) {
                tracing::warn!("no event will be sent to trace.otlp: {error}");
            }
        });
    }

    /// Takes on what others had left unsent for the same collector when they ended.
    pub(crate) fn adopt_leftovers(&self, database: &Database) {
        let Some(collector) = self.shared.current.policy().collector.as_ref().map(|to| to.url.to_string())
        else {
            return;
        };
        for id in database
            .unsettled_shipments(&collector)
            .or_log("could not find the traces that are still to be sent")
            .unwrap_or_default()
        {
            let is_left = !self.shared.backlog.lock().shipments.contains_key(&id)
                && database
                    .find(&id)
                    .ok()
                    .flatten()
                    .is_some_and(|record| record.status != SandboxStatus::Open);
            if is_left {
                self.follow(
                    database,
                    &id,
                    &Role::ALL.map(|role| (role, self.shared.last_line(&id, role))).into(),
                );
                self.finish(&id, 0);
            }
        }
    }

    pub(crate) fn due(&self, id: &SandboxId, role: Role, seq: u64) {
        self.shared.backlog.lock().change(id, |shipment| _ = shipment.due.insert(role, seq));
        self.shared.changed.notify_all();
    }

    /// `own_seq` is where `control`'s chain ends.
    pub(crate) fn finish(&self, id: &SandboxId, own_seq: u64) {
        self.shared.backlog.lock().change(id, |shipment| {
            let due = shipment.due.entry(Role::Control).or_default();
            (*due, shipment.is_whole) = (own_seq.max(*due), true);
        });
        self.shared.changed.notify_all();
    }

    pub(crate) fn deliveries(&self) -> Deliveries {
        let backlog = self.shared.backlog.lock();
        let waiting = backlog.shipments.values().map(Shipment::waiting).fold(0, u64::saturating_add);
        Deliveries { waiting, ..backlog.deliveries }
    }

    pub(crate) fn drain(&self, deadline: Instant) {
        let is_busy = |backlog: &mut Backlog| backlog.is_sending || !backlog.queue.is_empty();
        self.shared.changed.wait_while_until(&mut self.shared.backlog.lock(), is_busy, deadline);
        if let waiting @ 1.. = self.deliveries().waiting {
            tracing::warn!(
                "{waiting} events have not reached trace.otlp; the next `run` or `up` with that collector sends them"
            );
        }
    }
}

impl Shared {
    fn last_line(&self, id: &SandboxId, role: Role) -> Head {
        let events = self.state.evidence().events(id, &[role]).into_iter().flatten();
        Head { seq: events.map_while(Result::ok).count() as u64, ..Head::default() }
    }

    fn ship(&self) {
        let mut poster = HttpPoster::default();
        let mut database = None;
        let mut pause = Duration::ZERO;
        let mut limit = BATCH_BYTES;
        loop {
            let mut backlog = self.backlog.lock();
            backlog.is_sending = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut backlog, |backlog| backlog.queue.is_empty());
            backlog.is_sending = true;
            drop(backlog);

            let (records, mut advanced) = self.gather(limit);
            let count = records.len() as u64;
            let is_empty = records.is_empty();
            let sent =
                if is_empty { Ok(StatusCode::OK) } else { self.post(&mut poster, otlp::request(records)) };
            // OTLP forbids sending again what was called malformed. The trace itself still has it.
            let is_spurned = sent.as_ref().is_ok_and(|status| {
                *status == StatusCode::BAD_REQUEST || (*status == StatusCode::PAYLOAD_TOO_LARGE && count == 1)
            });
            if sent.as_ref().is_ok_and(|status| *status == StatusCode::PAYLOAD_TOO_LARGE) && !is_spurned {
                limit = (limit / 2).max(1);
            }
            if let (true, Ok(status)) = (is_spurned, &sent) {
                tracing::warn!(
                    "trace.otlp answered {status}, so {count} events are dropped; the trace still has them"
                );
            }
            let done = sent.and_then(|status| match status.is_success() || is_spurned {
                true => Ok(()),
                false => bail!("it answered {status}"),
            });
            if done.is_ok() {
                database =
                    database.or_else(|| Database::open(&self.state).or_log("could not open control.db"));
                if let Some(database) = &database {
                    store_cursors(database, &advanced).or_log("could not store how far the traces were sent");
                }
            }

            let mut backlog = self.backlog.lock();
            match &done {
                Ok(()) if is_spurned => backlog.deliveries.dropped += count,
                Ok(()) => backlog.deliveries.delivered += count,
                Err(_) => backlog.deliveries.failed_attempts += 1,
            }
            for (id, ahead) in advanced.drain(..) {
                if done.is_ok() && ahead.is_whole && ahead.waiting() == 0 {
                    backlog.shipments.remove(&id);
                }
                backlog.change(&id, |shipment| {
                    shipment.is_queued = false;
                    shipment.sent =
                        if done.is_ok() { ahead.sent } else { std::mem::take(&mut shipment.sent) };
                });
            }
            drop(backlog);
            pause = match done {
                Ok(()) => Duration::ZERO,
                Err(error) if pause.is_zero() => {
                    tracing::warn!("trace.otlp is falling behind, and will catch up: {error:#}");
                    FIRST_PAUSE
                }
                Err(_) => (pause * 2).min(LONGEST_PAUSE),
            };
            std::thread::sleep(pause);
        }
    }

    /// The next batch, and each of its shipments as it will be once that has gone.
    fn gather(&self, limit: u64) -> (Vec<otlp::LogRecord>, Vec<(SandboxId, Shipment)>) {
        let mut records = Vec::new();
        let mut advanced = Vec::new();
        let mut room = limit;
        let next = || {
            let mut backlog = self.backlog.lock();
            let id = backlog.queue.pop_front()?;
            backlog.shipments.get(&id).cloned().map(|shipment| (id, shipment))
        };
        while let Some((id, mut shipment)) = (room > 0).then(next).flatten() {
            for (role, due) in &shipment.due {
                let cursor = shipment.sent.entry(*role).or_default();
                let before = cursor.offset;
                if let Err(error) =
                    self.read((&id, *role), cursor, (*due, room.min(SHARE_BYTES)), &mut records)
                {
                    tracing::warn!("some events of {id} can't be read, and are not sent: {error:#}");
                    self.backlog.lock().deliveries.dropped += due.saturating_sub(cursor.seq);
                    cursor.seq = *due;
                }
                room = room.saturating_sub(cursor.offset - before);
            }
            advanced.push((id, shipment));
        }
        (records, advanced)
    }

    fn read(
        &self,
        (id, role): (&SandboxId, Role),
        cursor: &mut Cursor,
        (due, bytes): (u64, u64),
        records: &mut Vec<otlp::LogRecord>,
    ) -> Result<()> {
        if cursor.seq >= due || bytes == 0 {
            return Ok(());
        }
        let mut tail = self.state.evidence().tail(id, role, cursor.offset)?;
        let end = cursor.offset + bytes;
        while cursor.seq < due && cursor.offset < end {
            let (event, line) = tail.read()?.context("its file ends too soon")?;
            records.push(otlp::record(event, line));
            *cursor = Cursor { seq: cursor.seq + 1, offset: tail.offset() };
        }
        Ok(())
    }

    fn post(&self, poster: &mut HttpPoster, body: Vec<u8>) -> Result<StatusCode> {
        let in_force = self.current.get();
        let collector = in_force.terms.policy.collector.as_ref().context("the policy no longer has it")?;
        let mut head = Request::builder().header(CONTENT_TYPE, "application/x-protobuf");
        if let Some(credential) = &collector.credential {
            head = in_force.secrets.add_header(credential, head)?;
        }
        let root = collector.url.path.trim_end_matches('/').trim_end_matches(LOGS_PATH);
        poster.post(
            &in_force,
            &Target { path: format!("{root}{LOGS_PATH}"), ..collector.url.clone() },
            head,
            body,
        )
    }
}

fn store_cursors(database: &Database, advanced: &[(SandboxId, Shipment)]) -> Result<()> {
    database.together(|| {
        for (id, shipment) in advanced {
            let is_settled = shipment.is_whole && shipment.waiting() == 0;
            database.advance_shipment(id, &serde_json::to_string(&shipment.sent)?, is_settled)?;
        }
        Ok(())
    })
}
