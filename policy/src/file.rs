//! The policy file as it is written. `compile` turns it into the model that decisions use.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use toml::Spanned;

use crate::packages::PackagesTable;
use crate::path::PathPattern;
use crate::{Host, HostPattern, Rate, Size, parse_duration};

#[derive(Deserialize)]
pub(crate) struct VersionOnly {
    pub(crate) version: Option<Spanned<toml::Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct File {
    version: de::IgnoredAny,
    pub(crate) fetch: FetchTable,
    pub(crate) credentials: BTreeMap<Spanned<String>, CredentialTable>,
    pub(crate) dns: DnsTable,
    pub(crate) packages: PackagesTable,
    pub(crate) upload: Option<UploadTable>,
    pub(crate) profiles: BTreeMap<Spanned<String>, ProfileTable>,
    pub(crate) listen: ListenTable,
    pub(crate) upstream: UpstreamTable,
    pub(crate) trace: TraceTable,
    pub(crate) limits: LimitsTable,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProfileTable {
    pub(crate) fetch: FetchTable,
    pub(crate) dns: DnsTable,
    pub(crate) packages: PackagesTable,
    pub(crate) upload: Option<UploadTable>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FetchTable {
    pub(crate) deny: Vec<Text<HostPattern>>,
    pub(crate) max_bytes_out: Option<Text<Size>>,
    pub(crate) allow: Vec<RuleTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule")]
pub(crate) struct RuleTable {
    pub(crate) host: Spanned<Text<HostPattern>>,
    pub(crate) ports: Option<Spanned<Vec<Text<Port>>>>,
    pub(crate) methods: Option<Spanned<Vec<Text<Method>>>>,
    pub(crate) paths: Option<Spanned<Vec<Text<PathPattern>>>>,
    pub(crate) max_bytes_out: Option<Text<Size>>,
    pub(crate) max_rate: Option<Text<Rate>>,
    pub(crate) credential: Option<Spanned<String>>,
    #[serde(default)]
    pub(crate) addresses: Vec<Text<OpenableRange>>,
    pub(crate) approval: Option<Spanned<bool>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CredentialTable {
    pub(crate) from_env: Option<String>,
    pub(crate) from_file: Option<PathBuf>,
    pub(crate) header: Option<Text<HeaderName>>,
    pub(crate) format: Option<Text<HeaderFormat>>,
    pub(crate) username: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DnsTable {
    pub(crate) mode: Option<Spanned<DnsMode>>,
    pub(crate) max_names: Option<usize>,
    pub(crate) search: Option<Vec<Text<Host>>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DnsMode {
    Steer,
    Resolve,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct UploadTable {
    pub(crate) max_file: Option<Text<Size>>,
    pub(crate) max_total: Option<Text<Size>>,
    pub(crate) max_files: Option<u64>,
}

type Addresses = Option<Spanned<OneOrMany<ListenAddress>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListenTable {
    pub(crate) dns: Addresses,
    pub(crate) fetch: Addresses,
    pub(crate) packages: Addresses,
    pub(crate) upload: Addresses,
    pub(crate) advertise: AdvertiseTable,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AdvertiseTable {
    pub(crate) dns: OneOrMany<Address>,
    pub(crate) fetch: OneOrMany<Address>,
    pub(crate) packages: OneOrMany<Address>,
    pub(crate) upload: OneOrMany<Address>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UpstreamTable {
    pub(crate) dns: OneOrMany<Nameserver>,
    pub(crate) ca_files: Vec<PathBuf>,
    pub(crate) connect_to: BTreeMap<Spanned<String>, Text<DialAddress>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TraceTable {
    pub(crate) max_bytes: Option<Text<Size>>,
    pub(crate) signing_key: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LimitsTable {
    pub(crate) max_connections: Option<std::num::NonZeroU32>,
    pub(crate) header_timeout: Option<Text<Timeout>>,
    pub(crate) body_timeout: Option<Text<Timeout>>,
    pub(crate) idle_timeout: Option<Text<Timeout>>,
}

/// A value read with `FromStr`, from a string or a bare number.
pub(crate) struct Text<T>(pub(crate) T);

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Scalar<T>(PhantomData<T>);

        impl<T: FromStr<Err = String>> Visitor<'_> for Scalar<T> {
            type Value = Text<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("one string")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text<T>, E> {
                text.trim().parse().map(Text).map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Text<T>, E> {
                self.visit_str(&number.to_string())
            }
        }

        deserializer.deserialize_any(Scalar(PhantomData))
    }
}

pub(crate) struct OneOrMany<T>(pub(crate) Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: FromStr<Err = String>> Visitor<'de> for Either<T> {
            type Value = Vec<Text<T>>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an address in quotes, or a list of them")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Text::deserialize(text.into_deserializer()).map(|one| vec![one])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
            }
        }

        let items = deserializer.deserialize_any(Either(PhantomData))?;
        Ok(Self(items.into_iter().map(|item| item.0).collect()))
    }
}

/// Declares a wrapper whose parser gives its own advice.
macro_rules! value {
    ($name:ident($inner:ty), |$text:ident| $parse:expr) => {
        pub(crate) struct $name(pub(crate) $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str($text: &str) -> Result<Self, String> {
                $parse.map(Self)
            }
        }
    };
}
pub(crate) use value;

value!(Timeout(Duration), |text| parse_duration(text));
value!(Port(u16), |text| {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or(format!("{text:?} is not a port\nwrite a number from 1 to 65535"))
});
value!(Method(String), |text| {
    let is_word = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphabetic() || b == b'-');
    let method = is_word.then(|| text.to_ascii_uppercase());
    method.ok_or(format!("{text:?} is not a method\nlist each by itself, as in [\"GET\", \"POST\"]"))
});
value!(HeaderName(String), |text| {
    let is_word = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    let name = is_word.then(|| text.to_ascii_lowercase());
    name.ok_or(format!("{text:?} is not a header's name\nwrite the name alone, such as \"Authorization\""))
});
value!(HeaderFormat(String), |text| {
    let is_whole = text.contains("{}") && !text.contains(char::is_control);
    let advice = "write one line with {} where the secret goes, such as \"Bearer {}\"";
    is_whole.then(|| text.to_owned()).ok_or(format!("this format has no place for the secret\n{advice}"))
});
value!(Address(IpAddr), |text| {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address\nwrite it with no port, such as \"127.0.0.2\""))
});
value!(ListenAddress(SocketAddr), |text| socket_address(text));
value!(Nameserver(SocketAddr), |text| text
    .parse()
    .map(|ip| SocketAddr::new(ip, 53))
    .or_else(|_| socket_address(text)));
value!(DialAddress(SocketAddr), |text| {
    socket_address(text).and_then(|address| openable(address.ip().into()).map(|_| address))
});
value!(OpenableRange(IpNet), |text| {
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range
        .map_err(|_| format!("{text:?} is not an address range\nwrite one such as \"10.0.0.0/8\""))
        .and_then(openable)
});

fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let advice = "write both as numbers, such as \"127.0.0.1:3128\" or \"[::1]:3128\"";
    text.parse().map_err(|_| format!("{text:?} is not an address and port\n{advice}"))
}

pub(crate) fn openable(range: IpNet) -> Result<IpNet, String> {
    if crate::address::is_forbidden(range) {
        return Err(format!(
            "{range} is link-local, metadata, multicast or unspecified\nremove it: no policy can open it"
        ));
    }
    Ok(range.trunc())
}
