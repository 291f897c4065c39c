//! A spec as its program reads it: YAML, TOML, protobuf text, or flags.

use serde_json::{Value, json};

use super::{definition::Table, fill::as_text};
use crate::domain::spec_path;

pub(super) fn yaml(spec: &Value) -> Result<String, String> {
    // A long path stays on its key's line, where a reader looks for it.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(spec, options)
        .map_err(|error| format!("the spec cannot be written as YAML: {error}"))
}

pub(super) fn toml(mut spec: Value) -> Result<String, String> {
    /// TOML has no null; a key that is left out takes the program's own default.
    fn drop_nulls(value: &mut Value) {
        if let Value::Object(members) = value {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
    }
    drop_nulls(&mut spec);
    toml::to_string(&spec).map_err(|error| format!("the spec cannot be written as TOML: {error}"))
}

pub(super) fn protobuf(mut spec: Value) -> Result<String, String> {
    spread_classwise_config(&mut spec);
    let mut text = String::new();
    for (name, value) in spec.as_object().into_iter().flatten() {
        write_field(&mut text, 0, name, value)?;
    }
    Ok(text)
}

fn write_field(text: &mut String, depth: usize, name: &str, value: &Value) -> Result<(), String> {
    // One of faster_rcnn's keys ends in a space, and clients send it so.
    let name = name.trim_end();
    if !is_identifier(name) {
        return Err(format!(
            "`{name}` cannot be a field of a protobuf spec; write a map as a list of `key` and `value`"
        ));
    }
    let indent = "  ".repeat(depth);
    let scalar = match value {
        Value::Null => return Ok(()),
        Value::Array(items) => return items.iter().try_for_each(|item| write_field(text, depth, name, item)),
        Value::Object(members) => {
            *text += &format!("{indent}{name} {{\n");
            members.iter().try_for_each(|(name, member)| write_field(text, depth + 1, name, member))?;
            *text += &format!("{indent}}}\n");
            return Ok(());
        }
        // Double underscores mark an enum, which must not be quoted.
        Value::String(string) => match string.strip_prefix("__").and_then(|rest| rest.strip_suffix("__")) {
            Some(variant) if is_identifier(variant) => variant.to_owned(),
            _ => format!("\"{}\"", string.chars().map(escape).collect::<String>()),
        },
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    };
    *text += &format!("{indent}{name}: {scalar}\n");
    Ok(())
}

fn escape(c: char) -> String {
    match c {
        '\\' | '"' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        // Python would read a bare `\r` as the end of the line.
        _ if c.is_ascii_control() => format!("\\{:03o}", u32::from(c)),
        _ => c.to_string(),
    }
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// TAO's API gathers detectnet_v2's settings by class; the trainer wants each kind of setting in its own section.
fn spread_classwise_config(spec: &mut Value) {
    let Some(Value::Array(classes)) = spec_path::remove(spec, "classwise_config") else { return };
    let setting = |class: &Value, from: &str| spec_path::get(class, from).cloned().unwrap_or_default();
    for (from, to) in [
        ("value.bbox_rasterizer_config", "bbox_rasterizer_config.target_class_config"),
        ("postprocessing_config", "postprocessing_config.target_class_config"),
        (
            "value.evaluation_config.minimum_detection_ground_truth_overlap",
            "evaluation_config.minimum_detection_ground_truth_overlap",
        ),
        ("value.evaluation_config.evaluation_box_config", "evaluation_config.evaluation_box_config"),
    ] {
        let entries = classes.iter().map(|class| json!({ "key": class["key"], "value": setting(class, from) }));
        spec_path::set(spec, to, entries.collect());
    }
    let costs = classes.iter().map(|class| {
        let mut cost = setting(class, "value.cost_function_config");
        spec_path::set(&mut cost, "name", class["key"].clone());
        cost
    });
    spec_path::set(spec, "cost_function_config.target_classes", costs.collect());
}

/// `--name=value`, a bare `--name` for true, and nothing for false. A one-letter name is written `-n value`.
pub(super) fn flags(flags: &Table) -> Result<Vec<String>, String> {
    let mut arguments = Vec::new();
    for (name, value) in flags {
        if !is_identifier(&name.replace('-', "_")) {
            return Err(format!("`{name}` cannot be the name of a flag"));
        }
        let flag = if name.len() == 1 { format!("-{name}") } else { format!("--{name}") };
        match value {
            Value::Null | Value::Bool(false) => {}
            Value::Bool(true) => arguments.push(flag),
            Value::Array(items) if items.is_empty() => {}
            Value::Array(items) => {
                arguments.push(flag);
                for item in items {
                    arguments.push(flag_value(name, item)?);
                }
            }
            _ if name.len() == 1 => arguments.extend([flag, flag_value(name, value)?]),
            _ if value == "" => {}
            _ => arguments.push(format!("{flag}={}", flag_value(name, value)?)),
        }
    }
    Ok(arguments)
}

fn flag_value(name: &str, value: &Value) -> Result<String, String> {
    let what = match name {
        "k" | "key" | "enc_key" => "the model's `encryption_key`".to_owned(),
        _ => format!("the value {value} of `{name}`"),
    };
    let text = as_text(value);
    if value.is_string() && text.starts_with('-') {
        return Err(format!("{what} starts with `-`, so the trainer would take it for an option"));
    }
    check_plain(&what, &text)?;
    Ok(text)
}

/// NVIDIA's entrypoints paste their arguments, unquoted, into a second command line that a shell may read.
pub(super) fn check_plain(what: &str, text: &str) -> Result<(), String> {
    const PLAIN: &str = "_-.,:/=+@%";
    match text.chars().find(|c| !c.is_alphanumeric() && !PLAIN.contains(*c)) {
        Some(c) => Err(format!(
            "{what} holds {c:?}, which the trainer would pass unquoted to a shell; use only letters, digits and {PLAIN}"
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protobuf_text_avoids_each_trap() {
        let spec = json!({
            "regularizer": { "type": "__L1__", "weight": 3e-5, "empty": [], "unset": null },
            "soft_start ": { "on": true },
            "mapping": [{ "key": "car", "value": "a\"b\\c\nd" }, { "key": "__a b__" }],
            "blocks": [0, 1],
        });
        insta::assert_snapshot!(protobuf(spec).unwrap(), @r#"
        regularizer {
          type: L1
          weight: 0.00003
        }
        soft_start {
          on: true
        }
        mapping {
          key: "car"
          value: "a\"b\\c\nd"
        }
        mapping {
          key: "__a b__"
        }
        blocks: 0
        blocks: 1
        "#);
        assert!(protobuf(json!({ "a { b": 1 })).unwrap_err().contains("cannot be a field"));
    }

    #[test]
    fn yaml_means_the_same_to_a_yaml_1_1_reader() {
        let text = yaml(&json!({ "lr": 1e-8, "stage": "no", "mode": "on", "version": "1", "time": "1:30" })).unwrap();
        for line in ["lr: 1.0e-8", "stage: \"no\"", "mode: \"on\"", "version: \"1\"", "time: \"1:30\""] {
            assert!(text.lines().any(|written| written == line), "{line} is not in {text}");
        }
    }
}
