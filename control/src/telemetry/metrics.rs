//! Renders the status in Prometheus's text format. Every label's values are Outgate's own words or the policy's.

use crate::supervisor::Status;

pub const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page(String);

impl Page {
    fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        self.family("counter", &format!("{name}_total"), help, samples);
    }

    fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        self.family("gauge", name, help, samples);
    }

    fn family(
        &mut self,
        kind: &str,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        self.0 += &format!("# HELP outgate_{name} {help}.\n# TYPE outgate_{name} {kind}\n");
        for (labels, value) in samples {
            let escaped = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let pairs: Vec<_> =
                labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escaped(text))).collect();
            let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            self.0 += &format!("outgate_{name}{labels} {value}\n");
        }
    }
}

pub(crate) fn metrics(status: &Status) -> String {
    let mut page = Page::default();
    let (plain, label) = (|value| [(Labels::new(), value)], |key, text: &str| vec![(key, text.to_owned())]);
    let brokers = || status.brokers.iter().map(|(role, broker)| (label("broker", role.name()), broker));
    let recipients = || {
        [("otlp", status.collector), ("webhook", status.webhook)]
            .map(|(name, counts)| (label("to", name), counts))
    };

    page.gauge("ready", "Whether every broker can serve", plain(status.troubles.is_empty().into()));
    page.gauge("policy_in_force", "The digest of the policy", [(label("sha256", &status.policy), 1)]);
    let reloads =
        [(label("result", "applied"), status.reloads), (label("result", "refused"), status.failed_reloads)];
    page.counter("policy_reloads", "Reloads of the policy", reloads);
    page.gauge(
        "sandboxes_open",
        "Sandboxes that are being served, the stopped ones among them",
        plain(status.open),
    );
    page.gauge("sandboxes_stopped", "Open sandboxes that are stopped", plain(status.stopped));
    page.gauge(
        "sandboxes_break_glass",
        "Open sandboxes whose glass is broken now",
        plain(status.broken_glass),
    );
    page.counter("sandboxes_closed", "Sandboxes that were closed or expired", plain(status.closed));
    page.gauge("approvals_pending", "Questions that wait for a person", plain(status.pending_approvals));

    page.gauge(
        "broker_up",
        "Whether the broker is serving",
        brokers().map(|(at, broker)| (at, broker.is_up.into())),
    );
    let exits = status
        .brokers
        .keys()
        .map(|role| (label("broker", role.name()), status.broker_exits.get(role).copied().unwrap_or(0)));
    page.counter("broker_exits", "Times that the broker died", exits);
    page.gauge(
        "connections",
        "Open connections from sandboxes",
        brokers().map(|(at, broker)| (at, broker.connections)),
    );
    let events = brokers().flat_map(|(at, broker)| {
        let by_reason = broker
            .events
            .iter()
            .flat_map(|(outcome, reasons)| reasons.iter().map(move |each| (outcome, each)));
        by_reason.map(move |(outcome, (reason, count))| {
            ([at.clone(), label("outcome", outcome), label("reason", reason)].concat(), *count)
        })
    });
    page.counter("events", "Events that the brokers recorded", events);
    page.counter(
        "out_bytes",
        "Bytes from sandboxes, in streams that have ended",
        brokers().map(|(at, broker)| (at, broker.bytes_out)),
    );
    page.counter(
        "in_bytes",
        "Bytes to sandboxes, in streams that have ended",
        brokers().map(|(at, broker)| (at, broker.bytes_in)),
    );
    let unrecorded = brokers().map(|(at, broker)| (at, broker.unrecorded_unknown_clients));
    page.counter(
        "unknown_clients_unrecorded",
        "Refusals of unknown clients past the bound on recording them",
        unrecorded,
    );

    add_rules(&mut page, status);

    page.gauge(
        "delivery_lag",
        "Events or messages that have yet to be delivered",
        recipients().map(|(to, counts)| (to, counts.waiting)),
    );
    page.counter(
        "delivered",
        "Events or messages that were delivered",
        recipients().map(|(to, counts)| (to, counts.delivered)),
    );
    page.counter(
        "delivery_dropped",
        "Events or messages that were given up on",
        recipients().map(|(to, counts)| (to, counts.dropped)),
    );
    page.counter(
        "delivery_failures",
        "Attempts that failed",
        recipients().map(|(to, counts)| (to, counts.failed_attempts)),
    );
    page.0
}

fn add_rules(page: &mut Page, status: &Status) {
    let rules = || status.rules.iter().map(|(rule, usage)| (("rule", rule.clone()), usage));
    let metered = || rules().filter(|(_, usage)| usage.charged > 0);
    page.counter(
        "rule_requests",
        "Requests that a fetch rule admitted",
        rules().map(|(rule, usage)| (vec![rule], usage.requests)),
    );
    let statuses = rules().flat_map(|(rule, usage)| {
        usage
            .statuses
            .iter()
            .map(move |(status, count)| (vec![rule.clone(), ("status", status.clone())], *count))
    });
    page.counter("rule_responses", "Responses of origins, by their status", statuses);
    let tokens = metered().flat_map(|(rule, usage)| {
        let kinds =
            [("input", usage.tokens.input), ("output", usage.tokens.output), ("cached", usage.tokens.cached)];
        kinds.map(|(kind, count)| (vec![rule.clone(), ("kind", kind.to_owned())], count))
    });
    page.counter("rule_tokens", "Tokens that a model's provider reported", tokens);
    let charged = metered().map(|(rule, usage)| (vec![rule], usage.charged));
    page.counter("rule_charged_tokens", "Tokens that counted against max_tokens", charged);
}
