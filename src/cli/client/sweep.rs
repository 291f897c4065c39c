//! The options that make a job a search.

use std::{path::PathBuf, str::FromStr};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{
    fields::given,
    spec::{read_document, read_value},
};
use crate::domain::spec_path;

#[derive(clap::Args)]
#[command(next_help_heading = "For a search")]
pub struct Sweep {
    /// Values to try, such as lr=0.1,0.01; each combination runs once. For an action, NAME is a spec key
    #[arg(long, value_name = "NAME=VALUE,...")]
    param: Vec<Parameter>,
    /// A search of any algorithm, described in a YAML or JSON file. The other options go over it
    #[arg(long, value_name = "FILE")]
    search: Option<PathBuf>,
    /// What to rank the trials by
    #[arg(long)]
    metric: Option<String>,
    /// Which way the metric is better, if its name does not say
    #[arg(long, value_parser = ["min", "max"])]
    goal: Option<String>,
    /// The most trials at once
    #[arg(long)]
    parallel: Option<u32>,
}

#[derive(Clone)]
struct Parameter {
    name: String,
    options: Vec<Value>,
    typed: String,
}

impl Parameter {
    /// In an argument, version `3.10` is not `3.1`.
    fn for_arguments(&self) -> Vec<Value> {
        let typed: Vec<_> = self.typed.split(',').map(str::trim).collect();
        let loses_zero = |text: &&str| text.split_once('.').is_some_and(|(_, end)| end.len() > 1 && end.ends_with('0'));
        let is_spoilt = self.options.iter().all(Value::is_number) && typed.iter().any(loses_zero);
        if is_spoilt { typed.into_iter().map(Value::from).collect() } else { self.options.clone() }
    }
}

impl FromStr for Parameter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form = "write it as NAME=VALUE,VALUE, such as lr=0.1,0.01";
        let (name, values) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or(form)?;
        // Whole first, so that a list or a quoted text keeps its own commas.
        let options = match serde_json::from_str::<Vec<Value>>(&format!("[{values}]")) {
            Ok(options) if !options.is_empty() => options,
            _ if values.contains(['[', '{', '"']) => return Err("beside a list or a quote, write every value as JSON"),
            _ if values.split(',').any(|value| value.trim().is_empty()) => return Err(form),
            _ => values.split(',').map(|value| read_value(value.trim())).collect(),
        };
        Ok(Self { name: name.to_owned(), options, typed: values.to_owned() })
    }
}

impl Sweep {
    /// A request's `search`; null if no option was given. `is_search` says that the job to be changed is one already.
    pub fn search(&self, command: &[String], is_search: bool) -> Result<Value> {
        let mut changes = given(json!({ "metric": self.metric, "goal": self.goal, "parallel": self.parallel }));
        for parameter @ Parameter { name, options, .. } in &self.param {
            let is_argument = command.iter().any(|word| word.contains(&format!("{{{{params.{name}}}}}")));
            let options = if is_argument { &parameter.for_arguments() } else { options };
            if !changes["space"][name].is_null() {
                bail!("--param {name} is given twice; give its values in one, with commas between");
            }
            changes["space"][name] = json!({ "options": options });
        }
        let mut search = match &self.search {
            Some(path) => read_document(path)?.into(),
            None if changes == json!({}) => return Ok(Value::Null),
            None if is_search => json!({}),
            None if self.param.is_empty() => bail!("--metric, --goal and --parallel need --param or --search"),
            None => json!({ "algorithm": "grid" }),
        };
        if let Some(Value::Object(space)) = search.get_mut("space") {
            space.retain(|name, _| !self.param.iter().any(|parameter| parameter.name == *name));
        }
        spec_path::merge(&mut search, &changes);
        Ok(search)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_typed_and_parted_only_by_their_own_commas() {
        let options = |text: &str| text.parse::<Parameter>().map(|parameter| Value::from(parameter.options));
        assert_eq!(options("lr=0.1,1e-3,.5"), Ok(json!([0.1, 0.001, 0.5])));
        assert_eq!(options("o=adam, sgd,True,7"), Ok(json!(["adam", "sgd", true, 7])));
        assert_eq!(options(r#"size=[8,8],[16,16],"a,b""#), Ok(json!([[8, 8], [16, 16], "a,b"])));
        let in_arguments = |text: &str| Value::from(text.parse::<Parameter>().unwrap().for_arguments());
        assert_eq!([in_arguments("v=3.9,3.10"), in_arguments("v=1.0,20")], [json!(["3.9", "3.10"]), json!([1.0, 20])]);
        for text in ["lr", "=1", "lr=", "lr=1,,2", "size=[8,8],large"] {
            assert!(options(text).is_err(), "{text}");
        }
    }
}
