//! The resolver. It answers allowed names with a broker's address, asks nobody, and records every
//! packet.
//!
//! hickory parses and builds the messages. Its server is not used, because that answers or drops
//! malformed packets before a handler could record them.

mod question;
mod reply;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_brokers::{Client, Context, Sandbox, Service};
use outgate_policy::{Listen, NameDecision, Refusal};
use outgate_trace::{Entry, Role, escape_bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::question::{Malformed, Question};

/// How much of a malformed packet is kept as evidence.
const MAX_RECORDED_BYTES: usize = 256;

pub struct DnsResolver {
    sandbox: Arc<Sandbox>,
    advertise: Listen<Vec<IpAddr>>,
}

impl Service for DnsResolver {
    const ROLE: Role = Role::DnsResolver;
    const DIALS: bool = false;
    type History = ();

    fn open(context: Context, (): ()) -> io::Result<Self> {
        Ok(Self { sandbox: context.sandbox, advertise: context.advertise })
    }

    async fn serve(self: Arc<Self>, mut client: Client) {
        while let Some(packet) = self.next_packet(&mut client).await {
            let Some(reply) = self.answer(&packet, "tcp") else { return };
            let framed = [&(reply.len() as u16).to_be_bytes()[..], &reply].concat();
            if client.write_all(&framed).await.is_err() {
                return;
            }
        }
    }

    fn answer_datagram(&self, packet: &[u8]) -> Option<Vec<u8>> {
        self.answer(packet, "udp")
    }
}

impl DnsResolver {
    /// A packet that is cut short is returned as far as it came, so that it is recorded too.
    async fn next_packet(&self, client: &mut Client) -> Option<Vec<u8>> {
        let patience = self.sandbox.limits().header_timeout;
        let length = timeout(patience, client.read_u16()).await.ok()?.ok()?;
        let mut packet = Vec::new();
        if timeout(patience, client.take(length.into()).read_to_end(&mut packet)).await.is_err() {
            self.sandbox.refuse_connection(evidence(&packet), self.sandbox.too_slow());
            return None;
        }
        Some(packet)
    }

    fn answer(&self, packet: &[u8], transport: &str) -> Option<Vec<u8>> {
        let entry =
            |target| Entry::new("dns.query", target).with("transport", transport).with("size", packet.len());
        match Question::read(packet) {
            Ok(question) => {
                let entry = entry(question.shown_name()).with("type", question.kind().to_string());
                match self.steer(&question, entry) {
                    Ok(addresses) => reply::answer(&question, &addresses),
                    Err(refusal) => reply::refuse(&question, &refusal),
                }
            }
            Err(Malformed { name, refusal, code }) => {
                self.sandbox.refuse(entry(name).with("packet", evidence(packet)), refusal);
                reply::reject(packet, code?)
            }
        }
    }

    fn steer(&self, question: &Question, entry: Entry) -> Result<Vec<IpAddr>, Refusal> {
        let (addresses, rule) = match question.host().and_then(|host| self.sandbox.profile.decide_name(host))
        {
            Ok(NameDecision::Fetch(rule)) => (&self.advertise.fetch, rule),
            Ok(NameDecision::Packages(rule)) => (&self.advertise.packages, rule),
            Ok(NameDecision::Upload) => (&self.advertise.upload, None),
            Err(refusal) => return Err(self.sandbox.refuse(entry, refusal)),
        };
        let addresses: Vec<_> = addresses
            .iter()
            .copied()
            .filter(|address| question.wants(*address))
            .take(reply::MAX_ANSWERS)
            .collect();
        let entry = entry
            .reason("steered")
            .with("addresses", addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>());
        self.sandbox.record(Entry { rule: rule.map(str::to_owned), ..entry }).map(|()| addresses)
    }
}

fn evidence(packet: &[u8]) -> String {
    escape_bytes(&packet[..packet.len().min(MAX_RECORDED_BYTES)])
}
