//! The events as the page's script reads them: rows of numbers, and each text once.

use std::collections::{BTreeMap, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use outgate_policy::Target;
use outgate_trace::{Event, EventKind, Outcome, escape, field, redact};
use serde::Serialize;

/// Past this a browser's tab is at risk, and only refusals and `control`'s events are added, up to twice as many.
const MAX_EVENTS: usize = 250_000;
const MAX_HOSTS: usize = 10_000;

#[derive(Default, Serialize)]
pub(crate) struct Timeline {
    /// Microseconds since 1970, which the rows' times are counted from.
    start: u64,
    texts: Vec<String>,
    /// A time, bytes out and in, and then the positions in `texts` of the fields that `report.js` names.
    rows: Vec<[u64; 12]>,
    #[serde(skip)]
    positions: HashMap<String, u64>,
    #[serde(skip)]
    pub(crate) left_out: u64,
    #[serde(skip)]
    pub(crate) hosts: BTreeMap<String, Traffic>,
}

#[derive(Default, Serialize)]
pub(crate) struct Traffic {
    pub(crate) requests: u64,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
}

impl Timeline {
    pub(crate) fn add(&mut self, event: &Event) {
        self.count_traffic(event);
        let is_notable = event.outcome != Outcome::Allow || event.broker == outgate_trace::Role::Control;
        if self.rows.len() >= MAX_EVENTS * if is_notable { 2 } else { 1 } {
            return self.left_out += 1;
        }
        let micros =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let time = humantime::parse_rfc3339(&event.time).map_or(self.start, micros);
        if self.rows.is_empty() {
            self.start = time;
        }
        let facts = event.detail.iter().filter(|(_, value)| !value.is_null());
        // The line breaks are ours, since any in a value have been escaped.
        let detail: Vec<_> =
            facts.map(|(key, value)| format!("{}: {}", escape(key), escape(&crate::word(value)))).collect();
        let outcome = event.outcome.to_string();
        let target = redact(&event.target);
        let step = event.step.as_deref().unwrap_or_default();
        let rule = event.rule.as_deref().unwrap_or_default();
        let fields =
            [event.broker.name(), &event.event, &outcome, &event.reason, &target, step, rule, &event.profile];
        let [a, b, c, d, e, f, g, h] = fields.map(|text| self.position_of(&escape(text)));
        let detail = self.position_of(&detail.join("\n"));
        self.rows.push([
            time.saturating_sub(self.start),
            event.bytes_out,
            event.bytes_in,
            a,
            b,
            c,
            d,
            e,
            f,
            g,
            h,
            detail,
        ]);
    }

    fn count_traffic(&mut self, event: &Event) {
        let reached = (event.kind() == EventKind::FetchEnd && event.get(field::ADDRESS).is_some())
            .then(|| Target::parse(&event.target).ok());
        let Some(host) = reached.flatten().map(|target| target.destination.host.to_string()) else { return };
        if self.hosts.len() < MAX_HOSTS || self.hosts.contains_key(&host) {
            let traffic = self.hosts.entry(host).or_default();
            traffic.requests += 1;
            traffic.bytes_out = traffic.bytes_out.saturating_add(event.bytes_out);
            traffic.bytes_in = traffic.bytes_in.saturating_add(event.bytes_in);
        }
    }

    fn position_of(&mut self, text: &str) -> u64 {
        self.positions.get(text).copied().unwrap_or_else(|| {
            self.positions.insert(text.to_owned(), self.texts.len() as u64);
            self.texts.push(text.to_owned());
            self.texts.len() as u64 - 1
        })
    }

    /// With no `<`, nothing in it can end its element.
    pub(crate) fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default().replace('<', "\\u003c")
    }
}
