//! Specs as they are given on the command line: a file, and `--set` over it.

use std::{fs, path::Path, str::FromStr};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};

use crate::{domain::spec_path, sys::text};

/// `KEY=VALUE`, where the key is a dotted path into a spec.
#[derive(Clone)]
pub struct Assignment {
    key: String,
    value: Value,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(key, _)| !key.split('.').any(str::is_empty));
        let (key, value) = parts.ok_or("write it as KEY=VALUE, such as train.num_epochs=10")?;
        Ok(Self { key: key.to_owned(), value: read_value(value) })
    }
}

/// As JSON, or else as text.
pub fn read_value(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| match text {
        // As Python writes them.
        "True" | "False" => (text == "True").into(),
        _ if text.starts_with('.') => text.parse::<f64>().map_or(text.into(), Into::into),
        _ => text.into(),
    })
}

/// Of `--spec` and `--set`; null if neither is given.
pub fn changes(file: Option<&Path>, assignments: &[Assignment]) -> Result<Value> {
    if file.is_none() && assignments.is_empty() {
        return Ok(Value::Null);
    }
    Ok(assign(file.map(read_document).transpose()?.unwrap_or_default(), assignments))
}

pub fn assign(spec: Map<String, Value>, assignments: &[Assignment]) -> Value {
    let mut spec = spec.into();
    for Assignment { key, value } in assignments {
        spec_path::set(&mut spec, key, value.clone());
    }
    spec
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    text::decode(&bytes).map_err(|why| anyhow!("{}: {why}", path.display()))
}

pub fn read_document(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    let document = serde_json::from_str(&text).or_else(|_| serde_saphyr::from_str(&text));
    match document.map_err(|why| anyhow!("{} is neither YAML nor JSON: {why}", path.display()))? {
        Value::Object(fields) => Ok(fields),
        Value::Null => Ok(Map::new()),
        _ => bail!("{} must hold keys and values; send a spec of any other form with --spec-text", path.display()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn assignments_are_typed_and_override_the_file() {
        let set = [
            "train.lr=1e-3",
            "train.decay=.5",
            "a.on=True",
            "a.name=resnet18",
            "a.list=[1,2]",
            "a.text=\"7\"",
            "a.eq=x=y",
        ];
        let file = json!({ "train": { "lr": 1, "seed": 2 } }).as_object().unwrap().clone();
        let expected = json!({
            "train": { "lr": 0.001, "seed": 2, "decay": 0.5 },
            "a": { "on": true, "name": "resnet18", "list": [1, 2], "text": "7", "eq": "x=y" },
        });
        assert_eq!(assign(file, &set.map(|text| text.parse().unwrap())), expected);
        assert!("train..lr=1".parse::<Assignment>().is_err());
    }
}
