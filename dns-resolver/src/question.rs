//! Reads a packet as one ordinary question, or says what is wrong with it.

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RecordType};
use outgate_net::Family;
use outgate_policy::{Host, Reason, Refusal};
use outgate_trace::escape_bytes;

/// Far above any real query. Compression pointers let a large one cost much more than its size.
const MAX_QUERY_BYTES: usize = 4096;

pub(crate) struct Question {
    pub(crate) message: Message,
    pub(crate) query: Query,
    host: Option<Host>,
}

pub(crate) struct Malformed {
    pub(crate) name: String,
    pub(crate) refusal: Refusal,
    /// `None` where a reply could start a loop.
    pub(crate) code: Option<ResponseCode>,
}

impl Question {
    pub(crate) fn read(packet: &[u8]) -> Result<Self, Malformed> {
        let malformed = |name, what: &str, code| {
            let refusal = Refusal::new(Reason::BadQuery, what, "send one standard question of class IN");
            Malformed { name, refusal, code }
        };
        let is_response = packet.get(2).is_some_and(|flags| flags & 0x80 != 0);
        let format_error = (!is_response).then_some(ResponseCode::FormErr);
        if packet.len() > MAX_QUERY_BYTES {
            return Err(malformed(String::new(), "the packet is over 4 KiB", format_error));
        }
        let message = Message::from_vec(packet)
            .map_err(|_| malformed(String::new(), "the packet is not a DNS message", format_error))?;
        let (what, code) = match &message.queries[..] {
            _ if message.message_type != MessageType::Query => ("the packet is a response", None),
            _ if message.op_code != OpCode::Query => {
                ("the packet is not a query", Some(ResponseCode::NotImp))
            }
            [query] if matches!(query.query_type, RecordType::AXFR | RecordType::IXFR) => {
                ("zone transfers are refused", Some(ResponseCode::Refused))
            }
            [query] if query.query_class != DNSClass::IN => {
                ("the question's class is not IN", Some(ResponseCode::Refused))
            }
            [query] => {
                return Ok(Self {
                    host: Host::from_labels(query.name.iter()),
                    query: query.clone(),
                    message,
                });
            }
            _ => ("the packet does not have exactly one question", format_error),
        };
        Err(malformed(message.queries.first().map(raw_name).unwrap_or_default(), what, code))
    }

    pub(crate) fn host(&self) -> Result<&Host, Refusal> {
        let invalid = || {
            Refusal::new(
                Reason::HostInvalid,
                "the name is not a host name",
                "ask for letters, digits, hyphens and dots",
            )
        };
        self.host.as_ref().ok_or_else(invalid)
    }

    pub(crate) fn shown_name(&self) -> String {
        self.host.as_ref().map_or_else(|| raw_name(&self.query), Host::to_string)
    }

    pub(crate) fn kind(&self) -> RecordType {
        self.query.query_type
    }

    /// `None` for a type that asks for no address.
    pub(crate) fn family(&self) -> Option<Family> {
        match self.kind() {
            RecordType::A => Some(Family::Ipv4),
            RecordType::AAAA => Some(Family::Ipv6),
            _ => None,
        }
    }
}

/// A dot inside a label is escaped too, so that the name can't pass for another.
fn raw_name(query: &Query) -> String {
    let labels: Vec<_> = query.name.iter().map(|label| escape_bytes(label).replace('.', "\\x2e")).collect();
    if labels.is_empty() { ".".to_owned() } else { labels.join(".") }
}
