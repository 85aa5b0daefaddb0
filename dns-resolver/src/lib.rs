//! The resolver. It records every packet, and answers an allowed name with a broker's address or,
//! in `resolve` mode, with its real ones.
//!
//! hickory parses and builds the messages. Its server is not used, because that answers or drops
//! malformed packets before a handler could record them.

mod question;
mod reply;
mod resolve;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use outgate_brokers::{
    BrokerSpec, Client, ConnectionContext, Context, ControlSource, CurrentService, Datagram, SandboxView,
    Service, THROTTLE_FACTOR, WildcardNames,
};
use outgate_net::Dialler;
use outgate_policy::{Host, Listen, NameDecision, Reason, Refusal};
use outgate_trace::{Entry, Event, EventKind, Role, escape_bytes, field, reason};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::question::{Malformed, Question};

/// How much of a malformed packet is kept as evidence.
const MAX_RECORDED_BYTES: usize = 256;
const UDP: &str = "udp";
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Serves as the resolver, until `control` ends it.
pub fn run(source: ControlSource) -> io::Result<()> {
    outgate_brokers::run::<DnsResolver>(source)
}

/// The resolver's service for one sandbox.
struct DnsResolver {
    current: CurrentService<Self>,
    sandbox: Arc<SandboxView>,
    advertise: Listen<Vec<IpAddr>>,
    tcp_hosts: HashMap<String, Vec<IpAddr>>,
    /// Otherwise it steers every name.
    resolves: bool,
    dialler: Dialler,
    names: Arc<Mutex<WildcardNames>>,
}

impl Service for DnsResolver {
    const SPEC: &BrokerSpec = &BrokerSpec {
        role: Role::DnsResolver,
        connection_event: EventKind::DnsConnection,
        end_event: EventKind::DnsEnd,
        dials: true,
        max_memory: None,
        http: None,
        accepts_claims: false,
        sends_credential: None,
    };
    type History = WildcardNames;
    type Config = ();

    fn replay(names: &mut WildcardNames, event: &Event) {
        names.replay(event);
    }

    fn open(context: Context<Self>, (): &(), names: WildcardNames) -> io::Result<Self> {
        Ok(Self::new(context, Arc::new(Mutex::new(names))))
    }

    fn renew(&self, context: Context<Self>, (): &()) -> io::Result<Self> {
        Ok(Self::new(context, self.names.clone()))
    }

    fn current(&self) -> &CurrentService<Self> {
        &self.current
    }

    fn sandbox(&self) -> &Arc<SandboxView> {
        &self.sandbox
    }

    async fn serve(self: Arc<Self>, mut client: Client) {
        while let Some(packet) = self.next_packet(&mut client).await {
            let reply = match self.latest().answer(client.context(), &packet, "tcp") {
                Datagram::Now(reply) => reply,
                Datagram::Later(reply) => reply.await,
            };
            let Some(reply) = reply else { return };
            let framed = [&(reply.len() as u16).to_be_bytes()[..], &reply].concat();
            if client.write_all(&framed).await.is_err() {
                return;
            }
        }
    }

    fn answer_datagram(self: Arc<Self>, context: &ConnectionContext, packet: &[u8]) -> Datagram {
        self.answer(context, packet, UDP)
    }

    fn note_flood(&self, context: &ConnectionContext, sender: IpAddr) {
        let message = format!(
            "its questions filled the resolver's queue, so all but one in {THROTTLE_FACTOR} are dropped unrecorded"
        );
        let fix = "wait for each answer; service returns soon after the flood ends";
        let entry = Entry::new(EventKind::DnsFlood, "").with(field::CLIENT, sender.to_string());
        self.sandbox.refuse(context, entry, Refusal::new(Reason::RateExceeded, message, fix));
    }
}

impl DnsResolver {
    fn new(context: Context<Self>, names: Arc<Mutex<WildcardNames>>) -> Self {
        let Context { current, sandbox, advertise, fetch_listeners, dialler, may_dial, is_attached, .. } =
            context;
        let mut tcp_hosts = HashMap::<_, Vec<_>>::new();
        for (name, ip) in fetch_listeners.tcp_hosts {
            tcp_hosts.entry(name).or_default().push(ip);
        }
        // An attached sandbox has no route to a real address, so it is steered.
        let resolves = may_dial && !is_attached && !sandbox.is_replaying() && sandbox.profile.resolves;
        Self { current, resolves, sandbox, advertise, tcp_hosts, dialler, names }
    }

    /// A name that waits for a person goes nowhere before that, and its real address would lead round the wait.
    fn asks_upstream_for(&self, host: &Host) -> bool {
        self.resolves && !self.sandbox.profile.rules_for(host).any(|rule| rule.holds_any())
    }

    /// A packet that is cut short is returned as far as it came, so that it is recorded too.
    async fn next_packet(&self, client: &mut Client) -> Option<Vec<u8>> {
        let limit = self.sandbox.limits().header_timeout;
        let length = timeout(limit, client.read_u16()).await.ok()?.ok()?;
        let mut packet = Vec::new();
        if timeout(limit, client.take(length.into()).read_to_end(&mut packet)).await.is_err() {
            self.sandbox.refuse_connection(client.context(), evidence(&packet), self.sandbox.too_slow());
            return None;
        }
        Some(packet)
    }

    fn answer(self: &Arc<Self>, context: &ConnectionContext, packet: &[u8], transport: &str) -> Datagram {
        let entry = |target| {
            Entry::new(EventKind::DnsQuery, target)
                .with(field::TRANSPORT, transport)
                .with(field::SIZE, packet.len())
        };
        let question = match Question::read(packet) {
            Ok(question) => question,
            Err(Malformed { name, refusal, code }) => {
                self.sandbox.refuse(context, entry(name).with(field::PACKET, evidence(packet)), refusal);
                return Datagram::Now(code.and_then(|code| reply::reject(packet, code)));
            }
        };
        let entry = entry(question.shown_name()).with(field::RECORD_TYPE, question.kind().to_string());
        let decided = question.host().and_then(|host| Ok((host, self.sandbox.profile.decide_name(host)?)));
        let steered = match (decided, question.family()) {
            (Err(refusal), _) => match self.broken_glass(&question, &refusal) {
                Some((host, rule)) => {
                    self.steer(context, &question, host, NameDecision::Fetch(Some(&rule)), entry, transport)
                }
                None => {
                    let record_type = question.kind().to_string();
                    let refusal =
                        self.sandbox.profile.unless_housekeeping(&entry.target, &record_type, refusal);
                    Err(self.sandbox.refuse(context, entry, refusal))
                }
            },
            (Ok((host, NameDecision::Allowed(rule))), Some(family)) if self.asks_upstream_for(host) => {
                match self.admit(context, entry, host, rule, family) {
                    Ok(lookup) => {
                        let found = self.clone().resolve(lookup);
                        return Datagram::Later(Box::pin(
                            async move { reply::resolved(&question, found.await) },
                        ));
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            (Ok((host, decision)), _) => self.steer(context, &question, host, decision, entry, transport),
        };
        Datagram::Now(match steered {
            Ok(addresses) => reply::answer(&question, &addresses),
            Err(refusal) => reply::refuse(&question, &refusal),
        })
    }

    fn broken_glass<'q>(&self, question: &'q Question, refusal: &Refusal) -> Option<(&'q Host, String)> {
        let host =
            question.host().ok().filter(|host| refusal.is_for_want_of_a_rule() && !host.is_internal())?;
        self.sandbox.broken_glass(|scope| scope.has_host(host)).map(|(rule, _)| (host, rule))
    }

    fn steer(
        &self,
        context: &ConnectionContext,
        question: &Question,
        host: &Host,
        decision: NameDecision<'_>,
        entry: Entry,
        transport: &str,
    ) -> Result<Vec<IpAddr>, Refusal> {
        let (addresses, rule): (&[IpAddr], _) = match decision {
            NameDecision::Loopback => (&LOOPBACK, None),
            NameDecision::Allowed(rule) => {
                let own = host.name().and_then(|name| self.tcp_hosts.get(name));
                (own.unwrap_or(&self.advertise.fetch), Some(rule.id.as_str()))
            }
            NameDecision::Fetch(rule) => (&self.advertise.fetch, rule),
            NameDecision::Packages(rule) => (&self.advertise.packages, rule),
            NameDecision::Upload => (&self.advertise.upload, None),
        };
        let is_wanted = |address: &IpAddr| question.family().is_some_and(|family| family.has(*address));
        let addresses: Vec<_> =
            addresses.iter().copied().filter(is_wanted).take(reply::MAX_ANSWERS).collect();
        let reason = if matches!(decision, NameDecision::Loopback) { "loopback" } else { reason::STEERED };
        let entry = entry.reason(reason).with(field::ADDRESSES, resolve::texts(&addresses));
        let entry = Entry { rule: rule.map(str::to_owned), ..entry };
        let recorded = if transport == UDP {
            self.sandbox.record_packet(context, entry)
        } else {
            self.sandbox.record(context, entry)
        };
        recorded.map(|()| addresses)
    }
}

fn evidence(packet: &[u8]) -> String {
    escape_bytes(&packet[..packet.len().min(MAX_RECORDED_BYTES)])
}
