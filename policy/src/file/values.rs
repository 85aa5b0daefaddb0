//! Single values of the policy file. Each parser says what to write instead.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};

use crate::{Destination, Scheme, Target, parse_duration};

/// A value and where it stands in the file. toml's own type has no schema.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(transparent)]
pub(crate) struct Spanned<T>(toml::Spanned<T>);

impl<T> Spanned<T> {
    pub(crate) fn new(span: Range<usize>, value: T) -> Self {
        Self(toml::Spanned::new(span, value))
    }

    pub(crate) fn span(&self) -> Range<usize> {
        self.0.span()
    }

    pub(crate) fn get_ref(&self) -> &T {
        self.0.get_ref()
    }

    pub(crate) fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

/// A value read with `FromStr`, from a string or a bare number.
pub(crate) struct Text<T, const MAY_BE_NUMBER: bool = false>(pub(crate) T);

/// One for which editors accept the bare number too.
pub(crate) type Amount<T> = Text<T, true>;

impl<'de, T: FromStr<Err = String>, const N: bool> Deserialize<'de> for Text<T, N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Scalar<T>(PhantomData<T>);

        impl<T: FromStr<Err = String>> Visitor<'_> for Scalar<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("one string")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                text.trim().parse().map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
                self.visit_str(&number.to_string())
            }
        }

        deserializer.deserialize_any(Scalar(PhantomData)).map(Self)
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

        impl std::str::FromStr for $name {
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
    let name = is_word.then(|| text.to_owned());
    name.ok_or(format!("{text:?} is not a header's name\nwrite the name alone, such as \"Authorization\""))
});
value!(HeaderFormat(String), |text| {
    let is_whole = text.contains("{}") && !text.contains(char::is_control);
    let advice = "write one line with {} where the secret goes, such as \"Bearer {}\"";
    is_whole.then(|| text.to_owned()).ok_or(format!("this format has no place for the secret\n{advice}"))
});
value!(Variable(String), |text| {
    let is_name =
        !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || matches!(c, '=' | '$' | '\0'));
    let advice = "write the variable's name alone, with no $, such as \"VENDOR_TOKEN\"";
    is_name.then(|| text.to_owned()).ok_or(format!("this is not a variable's name\n{advice}"))
});
value!(Placeholder(String), |text| {
    let is_word = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_word.then(|| text.to_owned()).ok_or("this can't stand for a key\nwrite one word of ASCII".to_owned())
});
value!(ProxyUrl((Scheme, Destination)), |text| {
    if text.contains('@') {
        return Err("this URL can't hold a user name or password\n\
                    remove the part before the @, and name an upstream.proxy_credential"
            .to_owned());
    }
    let target = Target::parse(text).ok().filter(|target| text.contains("://") && target.path == "/");
    let advice = "write an http or https URL with no path, such as \"http://proxy.test:3128\"";
    let target = target.ok_or(format!("this is not a proxy's address\n{advice}"))?;
    target.destination.host.address().map(|ip| openable(ip.into())).transpose()?;
    Ok::<_, String>((target.scheme, target.destination))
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

/// Letters, digits and `marks`, starting with a letter or digit.
pub(crate) fn is_word(text: &str, marks: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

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
