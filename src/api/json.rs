//! The serde types that requests are built from.
//!
//! Clients are untidy, so these take more than serde's own types do: `3.0` is a whole number, and a
//! null counts as absent. Their errors name the field and what it must be, and never quote its value.

use std::fmt;
use std::marker::PhantomData;

use anyhow::{Result, ensure};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::text::{Invalid, invalid};

/// Reads a part of a request. The error is an [`Invalid`] whose field is a path from `value`.
///
/// A type's own check fails either with a bare message, which is about the value itself, or with an
/// [`Invalid`] that names a field inside the value.
pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path();
        let path = if path.iter().len() == 0 { String::new() } else { path.to_string() };
        // serde keeps only the text of an error.
        let text = error.inner().to_string();
        let named = text.strip_prefix('`').and_then(|rest| rest.split_once("` "));
        let (field, message) = named.unwrap_or(("", &text));
        within(&path, invalid(field, message))
    })
}

/// Reads the top-level fields that `T` has, and ignores the others.
pub fn read_body<T: DeserializeOwned>(body: &Value) -> Result<T> {
    ensure!(body.is_object(), invalid("body", "must be a JSON object."));
    read(body)
}

/// Puts `parent` before the path in an error of [`read`].
pub fn within(parent: &str, mut error: anyhow::Error) -> anyhow::Error {
    if let Some(Invalid { field, .. }) = error.downcast_mut() {
        let needs_dot = !parent.is_empty() && !field.is_empty() && !field.starts_with('[');
        *field = format!("{parent}{}{field}", if needs_dot { "." } else { "" });
    }
    error
}

/// A value of any JSON type, with an object read as `O` and an array as `A`. An untagged enum would
/// lose the path to an error inside them.
#[derive(Default)]
pub enum Json<O = IgnoredAny, A = IgnoredAny> {
    #[default]
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    String(String),
    Object(O),
    Array(A),
}

pub type JsonArray<T> = Json<IgnoredAny, Vec<T>>;

impl<O, A> Json<O, A> {
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }
}

impl<'de, O: Deserialize<'de>, A: Deserialize<'de>> Deserialize<'de> for Json<O, A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonVisitor(PhantomData))
    }
}

struct JsonVisitor<O, A>(PhantomData<(O, A)>);

impl<'de, O: Deserialize<'de>, A: Deserialize<'de>> Visitor<'de> for JsonVisitor<O, A> {
    type Value = Json<O, A>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(Json::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Json::Integer(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Json::Integer(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(Json::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
        Ok(Json::String(value.into()))
    }

    fn visit_map<M: MapAccess<'de>>(self, members: M) -> Result<Self::Value, M::Error> {
        O::deserialize(MapAccessDeserializer::new(members)).map(Json::Object)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, items: S) -> Result<Self::Value, S::Error> {
        A::deserialize(SeqAccessDeserializer::new(items)).map(Json::Array)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Text(pub String);

impl Text {
    pub fn or_empty(text: Option<Self>) -> String {
        text.map(|text| text.0).unwrap_or_default()
    }

    pub fn required(text: Option<Self>, field: &str) -> Result<String> {
        let text = Self::or_empty(text);
        ensure!(!text.is_empty(), invalid(field, "is missing or empty."));
        Ok(text)
    }
}

impl TryFrom<Json> for Text {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        match json {
            Json::String(text) => Ok(Self(text)),
            _ => Err("must be a string.".into()),
        }
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(try_from = "Json")]
pub struct Flag(pub bool);

impl TryFrom<Json> for Flag {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        match json {
            Json::Bool(flag) => Ok(Self(flag)),
            _ => Err("must be true or false.".into()),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Number(pub f32);

impl TryFrom<Json> for Number {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        match json {
            Json::Integer(number) => Ok(Self(number as f64 as f32)),
            Json::Float(number) => Ok(Self(number as f32)),
            _ => Err("must be a number.".into()),
        }
    }
}

/// A number that is too large saturates.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(try_from = "Json")]
pub struct Integer(pub i128);

impl Integer {
    pub fn count(self, least: usize, most: usize) -> Result<usize, String> {
        let count = usize::try_from(self.0).unwrap_or(usize::MAX);
        if self.0 >= 0 && (least..=most).contains(&count) {
            Ok(count)
        } else if most == usize::MAX {
            Err(format!("must be {least} or more."))
        } else {
            Err(format!("must be from {least} to {most}."))
        }
    }

    /// `None` for -1, which some clients send for no limit.
    pub fn limit(self, least: usize) -> Result<Option<usize>, String> {
        if self.0 == -1 { Ok(None) } else { self.count(least, usize::MAX).map(Some) }
    }
}

impl TryFrom<Json> for Integer {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        match json {
            Json::Integer(number) => Ok(Self(number)),
            Json::Float(number) if number.fract() == 0.0 => Ok(Self(number as i128)),
            _ => Err("must be a whole number.".into()),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Count<const LEAST: usize, const MOST: usize = { usize::MAX }>(pub usize);

impl<const LEAST: usize, const MOST: usize> TryFrom<Json> for Count<LEAST, MOST> {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        Integer::try_from(json)?.count(LEAST, MOST).map(Self)
    }
}

/// An object, or the default for a null. serde's own structs would take an array too.
#[derive(Default, Deserialize)]
#[serde(try_from = "Json<T>", bound = "T: Deserialize<'de> + Default")]
pub struct Object<T>(pub T);

impl<T: Default> TryFrom<Json<T>> for Object<T> {
    type Error = &'static str;

    fn try_from(json: Json<T>) -> Result<Self, Self::Error> {
        match json {
            Json::Object(object) => Ok(Self(object)),
            Json::Null => Ok(Self::default()),
            _ => Err("must be an object."),
        }
    }
}

/// An object, or the default for anything else: other servers give the same key other types.
#[derive(Default, Deserialize)]
#[serde(from = "Json<T>", bound = "T: Deserialize<'de> + Default")]
pub struct IfObject<T>(pub T);

impl<T: Default> From<Json<T>> for IfObject<T> {
    fn from(json: Json<T>) -> Self {
        if let Json::Object(object) = json { Self(object) } else { Self::default() }
    }
}

/// An array, which is empty for a null.
#[derive(Deserialize)]
#[serde(try_from = "JsonArray<T>")]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> TryFrom<JsonArray<T>> for List<T> {
    type Error = &'static str;

    fn try_from(json: JsonArray<T>) -> Result<Self, Self::Error> {
        match json {
            Json::Array(items) => Ok(Self(items)),
            Json::Null => Ok(Self::default()),
            _ => Err("must be an array."),
        }
    }
}

/// A message's content.
#[derive(Deserialize)]
#[serde(try_from = "JsonArray<T>")]
pub enum Parts<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TryFrom<JsonArray<T>> for Parts<T> {
    type Error = &'static str;

    fn try_from(content: JsonArray<T>) -> Result<Self, Self::Error> {
        match content {
            Json::String(text) => Ok(Self::Text(text)),
            Json::Array(parts) => Ok(Self::List(parts)),
            _ => Err("must be a string or an array of parts."),
        }
    }
}

/// A field that may go unused, such as one of several spellings. A wrong value is an error only if
/// it is used.
#[derive(Deserialize)]
#[serde(from = "Json", bound = "T: TryFrom<Json, Error = String>")]
pub struct Deferred<T>(Result<T, String>);

impl<T: TryFrom<Json, Error = String>> From<Json> for Deferred<T> {
    fn from(json: Json) -> Self {
        Self(json.try_into())
    }
}

/// The first of these spellings that is present, with its name.
pub fn first_of<T, const N: usize>(
    spellings: [(&'static str, Option<Deferred<T>>); N],
) -> Result<Option<(&'static str, T)>> {
    match spellings.into_iter().find_map(|(name, field)| Some((name, field?.0))) {
        Some((name, Ok(value))) => Ok(Some((name, value))),
        Some((name, Err(message))) => Err(invalid(name, message)),
        None => Ok(None),
    }
}
