//! Turning options into the fields of a request.

use std::env;

use anyhow::{Result, anyhow};
use serde_json::Value;

/// Less the fields that are null. To a request that changes something, a null means "remove it".
pub fn given(mut fields: Value) -> Value {
    if let Value::Object(fields) = &mut fields {
        fields.retain(|_, value| !value.is_null());
    }
    fields
}

/// Of `--env NAME[=VALUE]`; null if there is none.
pub fn variables(options: &[String]) -> Result<Value> {
    let mut variables = Value::Null;
    for text in options {
        let own = || env::var(text).map_err(|_| anyhow!("--env {text}: it is not set here; write {text}=VALUE"));
        match text.split_once('=') {
            Some((name, value)) => variables[name] = value.into(),
            None => variables[text] = own()?.into(),
        }
    }
    Ok(variables)
}
