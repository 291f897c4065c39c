//! Values that people write in more than one way, or often in a wrong one.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        RefOr,
        schema::{ObjectBuilder, Schema, SchemaType, Type},
    },
};

use crate::domain::time::parse_seconds;

const MAX_SECONDS: f64 = 1e9;

/// A length of time.
#[derive(Clone, Copy)]
pub struct Span(pub Duration);

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let seconds = match Value::deserialize(deserializer)? {
            Value::String(text) => parse_seconds(&text).ok(),
            other => other.as_f64(),
        };
        let seconds = seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds)).ok_or_else(|| {
            D::Error::custom(format!(
                "write a number of seconds from 0 to {MAX_SECONDS}, or a time such as \"90s\", \"30m\", \"2h\" or \"1d\""
            ))
        })?;
        Ok(Self(Duration::from_secs_f64(seconds)))
    }
}

impl ToSchema for Span {}

impl PartialSchema for Span {
    fn schema() -> RefOr<Schema> {
        any_of([Type::Number, Type::String], "Seconds, or a time such as `90s`, `30m`, `2h` or `1d`.")
    }
}

/// The value of a variable.
pub struct EnvValue(pub String);

impl<'de> Deserialize<'de> for EnvValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text)),
            plain @ (Value::Number(_) | Value::Bool(_)) => Ok(Self(plain.to_string())),
            _ => Err(D::Error::custom("write text, a number, true or false")),
        }
    }
}

impl ToSchema for EnvValue {}

impl PartialSchema for EnvValue {
    fn schema() -> RefOr<Schema> {
        any_of([Type::String, Type::Number, Type::Boolean], "The program gets it as text.")
    }
}

pub fn texts(env: BTreeMap<String, EnvValue>) -> BTreeMap<String, String> {
    env.into_iter().map(|(name, EnvValue(text))| (name, text)).collect()
}

/// A program and its arguments. Text is not split into them, since only a shell knows what its quotes and signs mean.
pub fn command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let word = |word: Value| match word {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(D::Error::custom("write each argument as text or as a number")),
    };
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(None),
        Value::Array(words) => words.into_iter().map(word).collect::<Result<_, _>>().map(Some),
        _ => Err(D::Error::custom(
            "write a list, as in [\"python\", \"train.py\"]; to have a shell read a line, write [\"sh\", \"-c\", LINE]",
        )),
    }
}

fn any_of(types: impl IntoIterator<Item = Type>, description: &str) -> RefOr<Schema> {
    ObjectBuilder::new().schema_type(SchemaType::from_iter(types)).description(Some(description)).into()
}
