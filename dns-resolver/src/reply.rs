//! Replies, shaped for the stub resolvers that sandboxes really have. None passes 512 bytes.

use std::net::IpAddr;

use hickory_proto::op::{Edns, Message, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::{Name, RData, Record};
use outgate_policy::{Reason, Refusal};

use crate::question::Question;
use crate::resolve::is_of_addresses;

/// With the longest name and EDNS, this many IPv6 answers still fit.
pub(crate) const MAX_ANSWERS: usize = 8;
const MAX_PAYLOAD: u16 = 1232;
const TTL: u32 = 30;
/// Short, so that a name works soon after the policy allows it.
const NEGATIVE_TTL: u32 = 5;

const EXTENDED_ERROR_OPTION: u16 = 15;
const EXTENDED_ERROR_OTHER: u16 = 0;
const EXTENDED_ERROR_BLOCKED: u16 = 15;

/// An allowed name with no address of the asked type gets an empty NOERROR: musl drops the A answer
/// if AAAA says NXDOMAIN.
pub(crate) fn answer(question: &Question, addresses: &[IpAddr]) -> Option<Vec<u8>> {
    if addresses.is_empty() {
        answer_by_the_book(question, addresses)
    } else {
        Some(quick_answer(question, addresses))
    }
}

/// The commonest reply, without a message in between. A test holds it to hickory's.
fn quick_answer(question: &Question, addresses: &[IpAddr]) -> Vec<u8> {
    const NAME_OF_THE_QUESTION: [u8; 2] = [0xC0, 12];
    const CLASS_IN: [u8; 2] = [0, 1];
    let asked = &question.message.metadata;
    let has_edns = question.message.edns.is_some();
    let flags = [0x80 | u8::from(asked.recursion_desired), 0x80 | u8::from(asked.checking_disabled) << 4];
    let mut reply = Vec::with_capacity(512);
    reply.extend(
        [asked.id.to_be_bytes(), flags, [0, 1], [0, addresses.len() as u8], [0, 0], [0, has_edns.into()]]
            .as_flattened(),
    );
    for label in question.query.name.iter() {
        reply.push(label.len() as u8);
        reply.extend(label);
    }
    reply.push(0);
    let kind = u16::from(question.kind()).to_be_bytes();
    reply.extend([kind, CLASS_IN].as_flattened());
    for address in addresses {
        reply.extend([NAME_OF_THE_QUESTION, kind, CLASS_IN].as_flattened());
        reply.extend(TTL.to_be_bytes());
        match address {
            IpAddr::V4(ip) => reply.extend([0, 4].into_iter().chain(ip.octets())),
            IpAddr::V6(ip) => reply.extend([0, 16].into_iter().chain(ip.octets())),
        }
    }
    if has_edns {
        let [high, low] = MAX_PAYLOAD.to_be_bytes();
        reply.extend([0, 0, 41, high, low, 0, 0, 0, 0, 0, 0]);
    }
    reply
}

fn answer_by_the_book(question: &Question, addresses: &[IpAddr]) -> Option<Vec<u8>> {
    let mut reply = start(question, ResponseCode::NoError);
    reply.add_answers(
        addresses
            .iter()
            .map(|address| Record::from_rdata(question.query.name.clone(), TTL, RData::from(*address))),
    );
    if addresses.is_empty() {
        reply.add_authority(negative_ttl());
    }
    reply.to_vec().ok()
}

/// The addresses stand under the name that was asked for, and for a fixed time: an upstream's own
/// records and lifetimes would be a way to send text in.
pub(crate) fn resolved(question: &Question, found: Result<Option<Vec<IpAddr>>, Refusal>) -> Option<Vec<u8>> {
    match found {
        Ok(Some(addresses)) => answer(question, &addresses),
        Ok(None) => {
            let mut reply = start(question, ResponseCode::NXDomain);
            reply.add_authority(negative_ttl());
            reply.to_vec().ok()
        }
        Err(refusal) if is_of_addresses(&refusal) => refuse_with(question, &refusal, ResponseCode::NoError),
        Err(refusal) => refuse(question, &refusal),
    }
}

/// A denied name gets NXDOMAIN for every type: musl ignores REFUSED until it times out.
pub(crate) fn refuse(question: &Question, refusal: &Refusal) -> Option<Vec<u8>> {
    let may_pass = matches!(refusal.reason, Reason::TraceFull | Reason::TooManyConnections);
    let is_denial = refusal.reason.is_denial() && !may_pass;
    refuse_with(question, refusal, if is_denial { ResponseCode::NXDomain } else { ResponseCode::ServFail })
}

fn refuse_with(question: &Question, refusal: &Refusal, code: ResponseCode) -> Option<Vec<u8>> {
    let mut reply = start(question, code);
    let is_denial = code != ResponseCode::ServFail;
    if is_denial {
        reply.add_authority(negative_ttl());
    }
    if let Some(edns) = &mut reply.edns {
        let code = if is_denial { EXTENDED_ERROR_BLOCKED } else { EXTENDED_ERROR_OTHER };
        let text = format!("Outgate: {}", refusal.reason.code());
        edns.options_mut().insert(EdnsOption::Unknown(
            EXTENDED_ERROR_OPTION,
            [&code.to_be_bytes(), text.as_bytes()].concat(),
        ));
    }
    reply.to_vec().ok()
}

/// A bare header, for a packet that had at least that.
pub(crate) fn reject(packet: &[u8], code: ResponseCode) -> Option<Vec<u8>> {
    let header = packet.first_chunk::<12>()?;
    let op_code = OpCode::from_u8(header[2] >> 3 & 0xF);
    Message::error_msg(u16::from_be_bytes([header[0], header[1]]), op_code, code).to_vec().ok()
}

fn start(question: &Question, code: ResponseCode) -> Message {
    let mut reply = Message::response(question.message.id, OpCode::Query);
    reply.metadata = Metadata::response_from_request(&question.message.metadata);
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = code;
    reply.add_query(question.query.clone());
    if question.message.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_PAYLOAD);
        reply.set_edns(edns);
    }
    reply
}

/// Resolvers take the lifetime of a negative answer from an SOA record.
fn negative_ttl() -> Record {
    Record::from_rdata(
        Name::root(),
        NEGATIVE_TTL,
        RData::SOA(SOA::new(Name::root(), Name::root(), 1, 0, 0, 0, NEGATIVE_TTL)),
    )
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::Query;
    use hickory_proto::rr::RecordType;
    use outgate_policy::Reason;
    use proptest::prelude::*;

    use super::*;

    fn longest_query() -> Vec<u8> {
        let name = Name::from_ascii(format!("{0}.{0}.{0}.{1}.", "a".repeat(63), "B".repeat(61))).unwrap();
        let mut query = Message::query();
        query.add_query(Query::query(name, RecordType::AAAA)).set_edns(Edns::new());
        query.to_vec().unwrap()
    }

    fn replies(packet: &[u8]) -> Vec<Option<Vec<u8>>> {
        match Question::read(packet) {
            Ok(question) => vec![
                answer(&question, &[IpAddr::from([1; 16]); MAX_ANSWERS]),
                refuse(&question, &Refusal::new(Reason::HostNotAllowed, "", "")),
            ],
            Err(malformed) => vec![malformed.code.and_then(|code| reject(packet, code))],
        }
    }

    #[test]
    fn the_largest_replies_fit_in_512_bytes() {
        let sizes: Vec<_> = replies(&longest_query()).into_iter().map(|reply| reply.unwrap().len()).collect();
        assert!(sizes.len() == 2 && sizes.iter().all(|size| *size <= 512), "{sizes:?}");
    }

    proptest! {
            #![proptest_config(ProptestConfig {
                rng_seed: proptest::test_runner::RngSeed::Fixed(2),
                failure_persistence: None,
                cases: 2000,
                ..Default::default()
            })]

            #[test]
            fn the_quick_answer_is_hickorys(name in "[a-zA-Z0-9]{1,20}\\.[a-z]{1,9}\\.", [has_edns, is_ipv6, recurses, is_unchecked]: [bool; 4], count in 1..=MAX_ANSWERS) {
                let (kind, address) = if is_ipv6 { (RecordType::AAAA, IpAddr::from([7; 16])) } else { (RecordType::A, [7; 4].into()) };
                let mut query = Message::query();
                query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
                (query.metadata.recursion_desired, query.metadata.checking_disabled) = (recurses, is_unchecked);
                query.edns = has_edns.then(Edns::new);
                let question = Question::read(&query.to_vec().unwrap()).ok().unwrap();
    let addresses = vec![address; count];
                prop_assert_eq!(answer(&question, &addresses), answer_by_the_book(&question, &addresses));
            }

            #[test]
            fn a_damaged_query_gets_a_small_valid_reply_or_none(
                damage: [(prop::sample::Index, u8); 3],
                cut: Option<prop::sample::Index>,
            ) {
                let mut packet = longest_query();
                for (at, byte) in damage {
                    *at.get_mut(&mut packet) = byte;
                }
                packet.truncate(cut.map_or(usize::MAX, |cut| cut.index(packet.len())));
                for reply in replies(&packet).into_iter().flatten() {
                    prop_assert!(reply.len() <= 512 && reply[..2] == packet[..2]);
                    prop_assert!(Message::from_vec(&reply).is_ok());
                }
            }
        }
}
