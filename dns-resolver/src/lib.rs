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

use outgate_brokers::{Client, Context, Datagram, Dialler, SandboxView, Service, WildcardNames};
use outgate_policy::{Host, Listen, NameDecision, Refusal};
use outgate_trace::{Entry, Event, Role, escape_bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::question::{Malformed, Question};

/// How much of a malformed packet is kept as evidence.
const MAX_RECORDED_BYTES: usize = 256;
const UDP: &str = "udp";
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct DnsResolver {
    sandbox: Arc<SandboxView>,
    advertise: Listen<Vec<IpAddr>>,
    tcp_hosts: HashMap<String, Vec<IpAddr>>,
    /// Otherwise it steers every name.
    resolves: bool,
    dialler: Dialler,
    names: Arc<Mutex<WildcardNames>>,
}

impl Service for DnsResolver {
    const ROLE: Role = Role::DnsResolver;
    const DIALS: bool = true;
    type History = WildcardNames;
    type Stock = ();

    fn replay(names: &mut WildcardNames, event: &Event) {
        names.replay(event);
    }

    fn open(context: Context, (): &(), names: WildcardNames) -> io::Result<Self> {
        Ok(Self::new(context, Arc::new(Mutex::new(names))))
    }

    fn renew(&self, context: Context, (): &()) -> io::Result<Self> {
        Ok(Self::new(context, self.names.clone()))
    }

    fn sandbox(&self) -> &Arc<SandboxView> {
        &self.sandbox
    }

    async fn serve(self: Arc<Self>, mut client: Client) {
        while let Some(packet) = self.next_packet(&mut client).await {
            let reply = match self.latest().answer(&packet, "tcp") {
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

    fn answer_datagram(self: Arc<Self>, packet: &[u8]) -> Datagram {
        self.answer(packet, UDP)
    }
}

impl DnsResolver {
    fn new(context: Context, names: Arc<Mutex<WildcardNames>>) -> Self {
        let Context { sandbox, advertise, fetch_listeners, dialler, may_dial, .. } = context;
        let mut tcp_hosts = HashMap::<_, Vec<_>>::new();
        fetch_listeners
            .tcp_hosts
            .into_iter()
            .for_each(|(name, ip)| tcp_hosts.entry(name).or_default().push(ip));
        Self { resolves: may_dial && sandbox.profile.resolves, sandbox, advertise, tcp_hosts, dialler, names }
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
            self.sandbox.refuse_connection(evidence(&packet), self.sandbox.too_slow());
            return None;
        }
        Some(packet)
    }

    fn answer(self: &Arc<Self>, packet: &[u8], transport: &str) -> Datagram {
        let entry =
            |target| Entry::new("dns.query", target).with("transport", transport).with("size", packet.len());
        let question = match Question::read(packet) {
            Ok(question) => question,
            Err(Malformed { name, refusal, code }) => {
                self.sandbox.refuse(entry(name).with("packet", evidence(packet)), refusal);
                return Datagram::Now(code.and_then(|code| reply::reject(packet, code)));
            }
        };
        let entry = entry(question.shown_name()).with("type", question.kind().to_string());
        let decided = question.host().and_then(|host| Ok((host, self.sandbox.profile.decide_name(host)?)));
        let steered = match (decided, question.family()) {
            (Err(refusal), _) => match self.broken_glass(&question, &refusal) {
                Some((host, rule)) => {
                    self.steer(&question, host, NameDecision::Fetch(Some(&rule)), (entry, transport))
                }
                None => {
                    let record_type = question.kind().to_string();
                    let refusal =
                        self.sandbox.profile.unless_housekeeping(&entry.target, &record_type, refusal);
                    Err(self.sandbox.refuse(entry, refusal))
                }
            },
            (Ok((host, NameDecision::Allowed(rule))), Some(family)) if self.asks_upstream_for(host) => {
                match self.admit(entry, host, rule, family) {
                    Ok(lookup) => {
                        let found = self.clone().resolve(lookup);
                        return Datagram::Later(Box::pin(
                            async move { reply::resolved(&question, found.await) },
                        ));
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            (Ok((host, decision)), _) => self.steer(&question, host, decision, (entry, transport)),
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
        question: &Question,
        host: &Host,
        decision: NameDecision<'_>,
        (entry, transport): (Entry, &str),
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
        let reason = if matches!(decision, NameDecision::Loopback) { "loopback" } else { "steered" };
        let entry = entry.reason(reason).with("addresses", resolve::texts(&addresses));
        let entry = Entry { rule: rule.map(str::to_owned), ..entry };
        let recorded =
            if transport == UDP { self.sandbox.record_packet(entry) } else { self.sandbox.record(entry) };
        recorded.map(|()| addresses)
    }
}

fn evidence(packet: &[u8]) -> String {
    escape_bytes(&packet[..packet.len().min(MAX_RECORDED_BYTES)])
}
