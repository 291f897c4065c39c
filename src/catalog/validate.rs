//! Checks what a user changed in a spec against the action's parameters.

use std::{cell::RefCell, collections::HashMap};

use regex::Regex;
use serde_json::Value;

use super::{
    Action, Kind, Parameter,
    definition::{Entrypoint, Family, SpecFormat},
    fill,
};
use crate::domain::spec_path;

/// With its sections. Finding the nearest known key takes time that grows with it.
const MAX_KEY_BYTES: usize = 256;
/// The most letters by which a slip differs from a known name.
const MAX_SLIP: usize = 2;

/// Checks `spec`, and writes whole numbers that came as `10.0` as integers.
pub(super) fn check(action: &Action, spec: &mut Value, defaults: &Value, trusted: bool) -> Result<(), String> {
    let checker = Checker { action, trusted, patterns: RefCell::default() };
    if !trusted {
        for (key, _) in action.fills().filter(|(_, template)| fill::is_input(template)) {
            if !fill::is_unset(spec_path::get(spec, key), spec_path::get(defaults, key)) {
                return Err(set_by_server(key));
            }
        }
    }
    checker.members("", spec, Some(defaults), &checker.keys().collect::<Vec<_>>())
}

fn set_by_server(key: &str) -> String {
    format!("spec key `{key}` is set by the server; leave it out, or ask an admin to mark you as trusted")
}

struct Checker<'a> {
    action: &'a Action,
    trusted: bool,
    /// Each is compiled once, however many items of a list it is tried on.
    patterns: RefCell<HashMap<String, Option<Regex>>>,
}

impl Checker<'_> {
    /// Here and below, `known` holds the known keys of the section, so that the others are not searched for each member.
    fn members(&self, at: &str, value: &mut Value, defaults: Option<&Value>, known: &[&str]) -> Result<(), String> {
        let Value::Object(members) = value else {
            return Err(format!("spec key `{at}` must be an object, not {}", brief(value)));
        };
        for (name, member) in members {
            let key = spec_path::join(at, name);
            if key.len() > MAX_KEY_BYTES {
                let start = &key[..key.floor_char_boundary(60)];
                return Err(format!("spec key `{start}...` is longer than {MAX_KEY_BYTES} bytes; check its name"));
            }
            if name.contains('.') {
                return Err(format!("spec key `{key}` has a dot in its name; write it as nested objects"));
            }
            self.value(&key, member, defaults.and_then(|defaults| defaults.get(name)), known)?;
        }
        Ok(())
    }

    fn value(&self, key: &str, value: &mut Value, default: Option<&Value>, known: &[&str]) -> Result<(), String> {
        if Some(&*value) == default {
            return Ok(());
        }
        // What is a section in this action's spec may be a single value in another action's.
        let is_section = default.is_some_and(Value::is_object);
        let fits = |known: &&Parameter| !is_section || matches!(known.kind, Kind::Object | Kind::Any | Kind::Hidden);
        let parameter = self.action.known_parameter(key).filter(fits);
        let is_filled = self.action.fills().any(|(filled, _)| spec_path::is_within(key, filled));
        let below: Vec<_> =
            known.iter().copied().filter(|known| *known != key && spec_path::is_within(known, key)).collect();
        let has_members = !is_filled && !below.is_empty();
        match parameter {
            Some(parameter) if parameter.default.as_ref() == Some(value) => return Ok(()),
            Some(parameter)
                if parameter.kind == Kind::Hidden && !self.trusted && !fill::is_unset(Some(value), None) =>
            {
                return Err(set_by_server(key));
            }
            Some(parameter) => check_value(parameter, value)
                .and_then(|()| self.pattern(parameter, value))
                .map_err(|wanted| format!("spec key `{key}` must be {wanted}, not {}", brief(value)))?,
            None if is_filled || has_members || default.is_some() => {}
            None => self.unknown(key, known)?,
        }
        // A map or list that comes with a default of its own may hold keys that are not described.
        let is_free = |known: &Parameter| {
            known.default.is_some() || known.kind == Kind::Hidden || (known.kind == Kind::Any && !value.is_object())
        };
        let is_described = has_members && !parameter.is_some_and(is_free);
        match value {
            Value::Null
                if parameter.is_some() || !is_described || self.action.definition.spec == SpecFormat::Protobuf =>
            {
                Ok(())
            }
            Value::Array(items) if is_described && parameter.is_some() => {
                let default = default.and_then(|items| items.get(0));
                items.iter_mut().try_for_each(|item| self.members(key, item, default, &below))
            }
            _ if is_described => self.members(key, value, default, &below),
            _ => self.text(key, value),
        }
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        let parameters = self.action.known_lists().iter().flatten().map(|parameter| parameter.path.as_str());
        parameters.chain(self.action.fills().map(|(key, _)| key.as_str()))
    }

    /// NVIDIA's lists before release 6 leave out many keys that its trainers take. There, a key within a known
    /// section is refused only if it looks like a slip for another.
    fn unknown(&self, key: &str, known: &[&str]) -> Result<(), String> {
        let definition = &self.action.definition;
        let (section, name) = key.rsplit_once('.').unwrap_or(("", key));
        let is_complete = definition.entrypoint == Entrypoint::V6 || definition.family == Family::Bundled;
        let slip = self.usual_key(name).or_else(|| misspelt_sibling(section, name, known));
        if slip.is_none() && !is_complete && !section.is_empty() {
            return Ok(());
        }
        let nearest = slip.or_else(|| spec_path::nearest(key, self.keys()).map(str::to_owned));
        let hint = nearest.map(|known| format!("; the nearest known key is `{known}`"));
        Err(format!("{} has no spec key `{key}`{}", self.action, hint.unwrap_or_default()))
    }

    /// This network's key for a setting that other networks know by `name`.
    fn usual_key(&self, name: &str) -> Option<String> {
        let keys = &self.action.whole.keys;
        let key = match name {
            "epochs" | "num_epochs" | "max_epochs" | "n_epochs" => &keys.epochs,
            "batch_size" | "batch_size_per_gpu" => &keys.batch_size,
            "lr" | "learning_rate" => &keys.learning_rate,
            _ => &None,
        };
        key.clone().filter(|_| self.action.sub_command() == "train")
    }

    /// On failure, says what the value should have been.
    fn pattern(&self, parameter: &Parameter, value: &Value) -> Result<(), String> {
        let (Some(pattern), Some(text)) = (&parameter.pattern, value.as_str()) else { return Ok(()) };
        let mut patterns = self.patterns.borrow_mut();
        match patterns.entry(pattern.clone()).or_insert_with(|| Regex::new(pattern).ok()) {
            Some(compiled) if compiled.is_match(text) => Ok(()),
            _ => Err(format!("a string that matches {pattern}")),
        }
    }

    /// Checks every string in a value, and every key of a map in it.
    fn text(&self, key: &str, value: &Value) -> Result<(), String> {
        if value.to_string().contains("${") {
            return Err(format!(
                "spec key `{key}` holds `${{`, which the trainer would expand; write the value itself"
            ));
        }
        if spec_path::any_text(value, &|text| text.chars().any(|c| c.is_control() && !matches!(c, '\n' | '\t'))) {
            return Err(format!("spec key `{key}` holds a control character"));
        }
        if !self.trusted && spec_path::any_text(value, &leads_outside) {
            return Err(format!(
                "spec key `{key}` names a place outside the job's inputs; only trusted users may give paths and URLs"
            ));
        }
        Ok(())
    }
}

fn misspelt_sibling(section: &str, name: &str, known: &[&str]) -> Option<String> {
    let (prefix, letters) = (spec_path::join(section, ""), name.chars().count());
    let siblings = known.iter().filter_map(|known| known.strip_prefix(&prefix)?.split('.').next());
    let mut near: Vec<_> = siblings.filter(|sibling| sibling.chars().count().abs_diff(letters) <= MAX_SLIP).collect();
    near.sort_unstable();
    near.dedup();
    let (distance, sibling) =
        near.into_iter().map(|sibling| (strsim::damerau_levenshtein(sibling, name), sibling)).min()?;
    (distance <= if name.len() > 5 { MAX_SLIP } else { 1 }).then(|| spec_path::join(section, sibling))
}

fn leads_outside(text: &str) -> bool {
    let mut words = text.split(|c: char| c.is_whitespace() || ",;:=\"'[(".contains(c));
    words.any(|word| (word.len() > 1 && word.starts_with(['/', '~'])) || word.split('/').any(|part| part == ".."))
        || matches!(text.trim(), "/" | "~")
}

/// On failure, says what the value should have been.
fn check_value(parameter: &Parameter, value: &mut Value) -> Result<(), String> {
    let is_integer = matches!(parameter.kind, Kind::Integer | Kind::OrderedInt);
    if let Some(whole) = value.as_f64().filter(|number| is_integer && number.fract() == 0.0 && number.abs() < 1e15) {
        *value = (whole as i64).into();
    }
    // Null unsets a key, which makes no sense for a count or a switch that always has a value.
    let is_always_set = parameter.default.is_some() && (is_integer || parameter.kind == Kind::Boolean);
    if value.is_null() && !is_always_set {
        return Ok(());
    }
    let (fits, kind) = match parameter.kind {
        Kind::Integer | Kind::OrderedInt => (value.is_i64(), "an integer"),
        Kind::Number => (value.is_number(), "a number"),
        Kind::Boolean => (value.is_boolean(), "true or false"),
        Kind::String | Kind::Ordered | Kind::Categorical => (value.is_string(), "a string"),
        Kind::Array => (value.is_array(), "a list"),
        Kind::Object => (value.is_object(), "an object"),
        Kind::Hidden | Kind::Any => (true, "anything"),
    };
    if !parameter.options.is_empty() && !parameter.options.iter().any(|option| is_same(option, value)) {
        return Err(format!(
            "one of {}",
            parameter.options.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")
        ));
    }
    if !fits {
        return Err(kind.to_owned());
    }
    if let Some(number) = value.as_f64() {
        if let Some(min) = parameter.min.filter(|min| number < *min) {
            return Err(format!("at least {min}"));
        }
        if let Some(max) = parameter.max.filter(|max| number > *max) {
            return Err(format!("at most {max}"));
        }
    }
    Ok(())
}

/// NVIDIA's own notebooks write `fp16` where its lists say `FP16`, and its trainers take both.
fn is_same(option: &Value, value: &Value) -> bool {
    match (option, value) {
        (Value::String(option), Value::String(text)) => {
            option == text || (!option.starts_with("__") && option.to_lowercase() == *text)
        }
        (Value::Number(option), Value::Number(number)) => option.as_f64() == number.as_f64(),
        _ => option == value,
    }
}

fn brief(value: &Value) -> String {
    let text = value.to_string();
    if text.chars().count() > 60 { text.chars().take(57).chain("...".chars()).collect() } else { text }
}
