//! Dotted keys into a spec. A key below a list means that key in the list's elements.

use serde_json::{Map, Value};

/// Lays `changes` over `spec`: objects member by member, anything else whole.
pub fn merge(spec: &mut Value, changes: &Value) {
    match (spec, changes) {
        (Value::Object(members), Value::Object(changes)) => {
            for (name, change) in changes {
                merge(members.entry(name).or_insert(Value::Null), change);
            }
        }
        (spec, changes) => spec.clone_from(changes),
    }
}

/// Below a list, the first element's value.
pub fn get<'a>(spec: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(spec, |value, key| match value {
        Value::Array(items) => items.first()?.get(key),
        _ => value.get(key),
    })
}

/// Makes the parents that are missing. Below a list, sets the value in every element.
pub fn set(spec: &mut Value, path: &str, value: Value) {
    match spec {
        Value::Array(items) => {
            if items.is_empty() {
                items.push(Value::Null);
            }
            items.iter_mut().for_each(|item| set(item, path, value.clone()));
        }
        Value::Object(members) => match path.split_once('.') {
            Some((key, rest)) => set(members.entry(key).or_insert(Value::Null), rest, value),
            None => drop(members.insert(path.to_owned(), value)),
        },
        _ => {
            *spec = Value::Object(Map::new());
            set(spec, path, value);
        }
    }
}

pub fn remove(spec: &mut Value, path: &str) -> Option<Value> {
    let members = spec.as_object_mut()?;
    match path.split_once('.') {
        Some((key, rest)) => remove(members.get_mut(key)?, rest),
        None => members.shift_remove(path),
    }
}

pub fn join(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}

/// Whether `path` is `ancestor` or lies below it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether any text in the value, at any depth, passes the test.
pub fn any_text(value: &Value, test: &dyn Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(members) => members.values().any(|member| any_text(member, test)),
        _ => false,
    }
}
