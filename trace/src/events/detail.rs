//! An event's `detail`, and the typed keys by which it is written and read.

use std::borrow::{Borrow, Cow};
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// A key of an event's `detail`. `T` is [`Text`], [`Number`], [`Flag`] or [`Data`].
pub struct Field<T> {
    key: &'static str,
    value_type: PhantomData<fn() -> T>,
}

impl<T> Field<T> {
    pub(crate) const fn new(key: &'static str) -> Self {
        Self { key, value_type: PhantomData }
    }

    pub const fn key(&self) -> &'static str {
        self.key
    }
}

impl<T> Clone for Field<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Field<T> {}

/// The type of a field that holds a string.
pub struct Text;
/// The type of a field that holds a whole number.
pub struct Number;
/// The type of a field that holds `true` or `false`.
pub struct Flag;
/// The type of a field that holds what serde makes of a `T`.
pub struct Data<T>(PhantomData<T>);

/// The type of a field, which says what is read from it.
pub trait FieldType {
    type Read<'a>;

    /// `None` for null, and for a value of another type.
    fn read(value: &Value) -> Option<Self::Read<'_>>;
}

impl FieldType for Text {
    type Read<'a> = &'a str;

    fn read(value: &Value) -> Option<&str> {
        value.as_str()
    }
}

impl FieldType for Number {
    type Read<'a> = u64;

    fn read(value: &Value) -> Option<u64> {
        value.as_u64()
    }
}

impl FieldType for Flag {
    type Read<'a> = bool;

    fn read(value: &Value) -> Option<bool> {
        value.as_bool()
    }
}

impl<T: DeserializeOwned> FieldType for Data<T> {
    type Read<'a> = T;

    fn read(value: &Value) -> Option<T> {
        T::deserialize(value).ok()
    }
}

/// A value that a field of type `T` can be set to. `None` is written as null.
pub trait FieldValue<T> {
    fn into_json(self) -> Value;
}

macro_rules! field_values {
    ($field_type:ty: $($value:ty),*) => {
        $(
            impl FieldValue<$field_type> for $value {
                fn into_json(self) -> Value {
                    self.into()
                }
            }

            impl FieldValue<$field_type> for Option<$value> {
                fn into_json(self) -> Value {
                    self.into()
                }
            }
        )*
    };
}

field_values!(Text: &str, String);
field_values!(Number: u8, u16, u32, u64, usize);
field_values!(Flag: bool);

impl<T: Serialize, V: Borrow<T>> FieldValue<Data<T>> for V {
    /// A path that is not UTF-8 makes it null.
    fn into_json(self) -> Value {
        serde_json::to_value(self.borrow()).unwrap_or_default()
    }
}

/// The `detail` of an event that has yet to be written.
///
/// It is a list in the order of its keys. Nearly all keys are constants, which a map would copy for each event.
#[derive(Debug, Clone, Default)]
pub struct Detail(pub(crate) Vec<(Cow<'static, str>, Value)>);

impl Detail {
    /// Enough for nearly every event.
    const USUAL_LENGTH: usize = 8;

    pub fn get<T: FieldType>(&self, field: Field<T>) -> Option<T::Read<'_>> {
        T::read(self.json(field.key)?)
    }

    /// The value under a key, whatever its type.
    pub fn json(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    pub fn set<T>(&mut self, field: Field<T>, value: impl FieldValue<T>) {
        self.insert(field.key.into(), value.into_json());
    }

    pub fn with<T>(mut self, field: Field<T>, value: impl FieldValue<T>) -> Self {
        self.set(field, value);
        self
    }

    /// Adds the fields of `other`, which replace those with the same keys.
    pub fn merge(&mut self, other: Self) {
        for (key, value) in other.0 {
            self.insert(key, value);
        }
    }

    pub fn merged(mut self, other: Self) -> Self {
        self.merge(other);
        self
    }

    pub fn remove<T>(&mut self, field: Field<T>) {
        self.0.retain(|(known, _)| known != field.key);
    }

    fn insert(&mut self, key: Cow<'static, str>, value: Value) {
        self.0.reserve(Self::USUAL_LENGTH.saturating_sub(self.0.len()));
        match self.0.binary_search_by(|(known, _)| known.bytes().cmp(key.bytes())) {
            Ok(position) => self.0[position].1 = value,
            Err(position) => self.0.insert(position, (key, value)),
        }
    }
}

impl Serialize for Detail {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for Detail {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut detail = Self::default();
        for (key, value) in Map::deserialize(deserializer)? {
            detail.insert(key.into(), value);
        }
        Ok(detail)
    }
}
