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
    match error.is_data() {
        true => unreadable(&format!("has over {MAX_ITEMS} items in one place"), "send less at once"),
        false => unreadable("fails to parse", "send JSON"),
    }
}

/// The items of `json`, or `None` if it is not a list.
pub(crate) fn list(json: &str) -> Result<Option<Vec<&str>>, Refusal> {
    if !json.starts_with('[') {
        return Ok(None);
    }
    serde_json::from_str(json).map(|List(items)| Some(items)).map_err(|error| not_parsed(&error))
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
