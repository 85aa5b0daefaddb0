//! JSON that is read one level at a time, so that what isn't looked at is passed on exactly as it came.
//!
//! Parsers disagree about a key that is repeated, and some ignore its case. So a key that decides anything
//! must stand once, in its usual spelling.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use outgate_policy::{Reason, Refusal};
use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::split::Parts;

/// The most members of an object, or items of a list, at a level that is read.
const MAX_ITEMS: usize = 100_000;

/// A function that says whether the request has been given up, so that its check can end early.
pub type Cancelled<'a> = &'a dyn Fn() -> bool;

/// An object's members in their order, each value as its JSON text.
#[derive(Default)]
pub(crate) struct Object<'a>(pub(crate) Vec<(Cow<'a, str>, Cow<'a, str>)>);

/// The refusal of a body that a rule must read and can't.
pub fn unreadable(what: &str, fix: &str) -> Refusal {
    Refusal::new(Reason::BodyUnreadable, format!("the rule checks JSON bodies, and this one {what}"), fix)
}

/// The text of a body, without the white space around it.
pub(crate) fn text_of(body: &[u8]) -> Result<&str, Refusal> {
    let text = str::from_utf8(body).map_err(|_| unreadable("is not in UTF-8", "send JSON in UTF-8"))?;
    Ok(text.trim_matches([' ', '\t', '\r', '\n']))
}

fn not_parsed(error: &serde_json::Error) -> Refusal {
    if error.is_data() { too_many_items() } else { not_json() }
}

fn too_many_items() -> Refusal {
    unreadable(&format!("has over {MAX_ITEMS} items in one place"), "send less at once")
}

fn not_json() -> Refusal {
    unreadable("fails to parse", "send JSON")
}

/// The items of `json`, or `None` if it is not a list.
pub(crate) fn list(json: &str) -> Result<Option<Vec<&str>>, Refusal> {
    if !json.starts_with('[') {
        return Ok(None);
    }
    serde_json::from_str(json).map(|List(items)| Some(items)).map_err(|error| not_parsed(&error))
}

/// The same as [`list`], for a value inside something that has been parsed.
pub(crate) fn inner_list(json: &str) -> Result<Option<Vec<&str>>, Refusal> {
    if !json.starts_with('[') {
        return Ok(None);
    }
    let items = Vec::from_iter(Parts::of(json).take(MAX_ITEMS + 1));
    if items.len() > MAX_ITEMS { Err(too_many_items()) } else { Ok(Some(items)) }
}

/// Whether the quick reading of `json` is the same as serde_json's, at every level. For tests and the fuzzer.
pub fn splits_as_parsed(json: &str) -> bool {
    let Ok(json) = serde_json::from_str(json).map(RawValue::get) else { return true };
    let members = |object: Result<Option<Object<'_>>, _>| {
        object.ok().flatten().map(|object| {
            Vec::from_iter(object.0.iter().map(|(key, value)| (key.to_string(), value.to_string())))
        })
    };
    let parsed_members = members(Object::parse(json));
    let parsed_items = list(json).ok().flatten();
    parsed_members == members(Object::inner(json))
        && parsed_items == inner_list(json).ok().flatten()
        && parsed_members.iter().flatten().all(|(_, value)| splits_as_parsed(value))
        && parsed_items.iter().flatten().all(|item| splits_as_parsed(item))
}

/// The value of `json`, or `None` if it is not a string of valid text.
pub(crate) fn string(json: &str) -> Option<Cow<'_, str>> {
    json.starts_with('"').then(|| serde_json::from_str::<Text<'_>>(json).ok()).flatten().map(|text| text.0)
}

/// Whether a value is anything but null, false or empty.
pub(crate) fn is_set(json: &str) -> bool {
    let is_empty_list = json.starts_with('[') && json[1..].trim_start() == "]";
    !is_empty_list && !matches!(json, "null" | "false" | "\"\"")
}

/// Whether a parser that ignores case and underscores would take `key` for `known`, which is in ASCII.
pub(crate) fn could_be(key: &str, known: &str) -> bool {
    if key.is_ascii() {
        let letter = |byte: u8| (byte != b'_').then(|| byte.to_ascii_lowercase());
        return key.bytes().filter_map(letter).eq(known.bytes().filter_map(letter));
    }
    let letters = key.chars().filter(|c| *c != '_').flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.eq(known.chars().filter(|c| *c != '_').map(|c| c.to_ascii_lowercase()))
}

impl<'a> Object<'a> {
    /// `None` if `json` is not an object.
    pub(crate) fn parse(json: &'a str) -> Result<Option<Self>, Refusal> {
        if !json.starts_with('{') {
            return Ok(None);
        }
        serde_json::from_str(json).map(Some).map_err(|error| not_parsed(&error))
    }

    /// The same as [`Object::parse`], for a value inside something that has been parsed.
    pub(crate) fn inner(json: &'a str) -> Result<Option<Self>, Refusal> {
        if !json.starts_with('{') {
            return Ok(None);
        }
        let mut members = Vec::new();
        let mut parts = Parts::of(json);
        while let Some((key, value)) = parts.next().zip(parts.next()) {
            if members.len() == MAX_ITEMS {
                return Err(too_many_items());
            }
            members.push((string(key).ok_or_else(not_json)?, value.into()));
        }
        Ok(Some(Self(members)))
    }

    /// For a value that must be an object.
    pub(crate) fn expect(json: &'a str) -> Result<Self, Refusal> {
        Self::parse(json)?
            .ok_or_else(|| unreadable("is not a JSON object", "send what the API's own client would"))
    }

    /// A member's JSON text. `None` if it is absent or null.
    pub(crate) fn get(&self, key: &str) -> Result<Option<&str>, Refusal> {
        let mut found = self.0.iter().filter(|(known, _)| could_be(known, key));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some((known, value)), None) if known == key => {
                Ok(Some(&**value).filter(|value| *value != "null"))
            }
            _ => Err(unreadable(
                &format!("repeats `{key}`, or spells it another way"),
                "send each key once, as the API spells it",
            )),
        }
    }

    /// A member that must be a string if it is there.
    pub(crate) fn text(&self, key: &str) -> Result<Option<Cow<'_, str>>, Refusal> {
        let read = |json| {
            string(json)
                .ok_or_else(|| unreadable(&format!("has a `{key}` that is not text"), "send it as a string"))
        };
        self.get(key)?.map(read).transpose()
    }

    pub(crate) fn set(&mut self, key: &'a str, json: String) {
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some((_, value)) => *value = json.into(),
            None => self.0.push((key.into(), json.into())),
        }
    }

    /// Returns whether it was there.
    pub(crate) fn remove(&mut self, key: &str) -> bool {
        let before = self.0.len();
        self.0.retain(|(known, _)| !could_be(known, key));
        self.0.len() < before
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (position, (key, value)) in self.0.iter().enumerate() {
            let comma = if position == 0 { "" } else { "," };
            write!(f, "{comma}{}:{value}", serde_json::Value::from(&**key))?;
        }
        f.write_str("}")
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct List<'a>(Vec<&'a str>);

struct Reader<T>(PhantomData<T>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Reader::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Reader<Object<'de>> {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((Text(key), value)) = map.next_entry::<_, &RawValue>()? {
            if members.len() == MAX_ITEMS {
                return Err(A::Error::custom("too many members"));
            }
            members.push((key, value.get().into()));
        }
        Ok(Object(members))
    }
}

impl<'de> Deserialize<'de> for List<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Reader::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Reader<List<'de>> {
    type Value = List<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element::<&RawValue>()? {
            if items.len() == MAX_ITEMS {
                return Err(A::Error::custom("too many items"));
            }
            items.push(item.get());
        }
        Ok(List(items))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// JSON whose strings are full of what could be taken for its structure.
    fn document() -> impl Strategy<Value = String> {
        let text = || r#""(\\\\|\\"|\\n|\\u0022|\\ud800|[\]\[{}:, aé]){0,8}""#;
        let space = || "[ \t\r\n]{0,2}";
        prop_oneof![text(), "true|null|-1\\.5e3|0"].prop_recursive(5, 40, 4, move |value| {
            let item = (space(), value, space()).prop_map(|(before, value, after)| before + &value + &after);
            let member =
                (text(), space(), item.clone()).prop_map(|(key, gap, value)| format!("{key}{gap}:{value}"));
            prop_oneof![
                prop::collection::vec(item, 0..4).prop_map(|items| format!("[{}]", items.join(","))),
                prop::collection::vec(member, 0..4).prop_map(|members| format!("{{ {}}}", members.join(","))),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_inner_value_is_split_as_serde_json_splits_it(json in document()) {
            prop_assert!(serde_json::from_str::<&RawValue>(&json).is_ok());
            prop_assert!(splits_as_parsed(&json));
        }
    }

    #[test]
    fn an_inner_value_has_the_same_limit_on_its_items() {
        for (count, is_read) in [(MAX_ITEMS, true), (MAX_ITEMS + 1, false)] {
            assert_eq!(inner_list(&format!("[{}]", vec!["0"; count].join(","))).is_ok(), is_read);
            assert_eq!(Object::inner(&format!("{{{}}}", vec![r#""":0"#; count].join(","))).is_ok(), is_read);
        }
    }
}
