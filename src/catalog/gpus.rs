//! The spec keys by which NVIDIA's trainers are told their GPUs and nodes.
//!
//! Clients set whichever of them they know, so all are read, and then only the action's own are written, from one
//! number.

use serde_json::Value;

use super::{Action, Kind, definition::Family};
use crate::domain::spec_path;

const COUNTS: [&str; 3] = ["gpus", "num_gpus", "num_gpu"];
const COSMOS_COUNT: &str = "policy.parallelism.dp_shard_size";
const ID_LISTS: [&str; 2] = ["gpu_ids", "gpu_id"];
const NODES: &str = "num_nodes";

impl Action {
    /// Each name at the top of the spec, and in the action's own section.
    fn keys_named(&self, names: &[&str]) -> Vec<String> {
        let section = self.definition.section.as_deref().unwrap_or(self.sub_command());
        let own = (names == COUNTS && self.definition.family == Family::CosmosRl).then(|| COSMOS_COUNT.to_owned());
        names.iter().flat_map(|name| [(*name).to_owned(), format!("{section}.{name}")]).chain(own).collect()
    }

    fn own_keys_named(&self, names: &[&str], kind: Kind) -> Vec<String> {
        let mut keys = self.keys_named(names);
        keys.retain(|key| self.parameter(key).is_some_and(|parameter| parameter.kind == kind));
        keys
    }

    /// Takes the counting keys out of a user's spec, and gives the most GPUs and nodes that any of them asks for.
    pub(super) fn take_counts(&self, spec: &mut Value) -> Result<(Option<u32>, Option<u32>), String> {
        let mut id_lists = self.keys_named(&ID_LISTS);
        // As a number, `gpu_id` picks a device and counts nothing.
        id_lists.retain(|key| !key.ends_with("gpu_id") || spec_path::get(spec, key).is_some_and(Value::is_array));
        let gpus = take_largest(spec, &self.keys_named(&COUNTS), Value::as_f64, "a whole number of GPUs")?;
        let length = |list: &Value| list.as_array().map(|ids| ids.len() as f64);
        let listed = take_largest(spec, &id_lists, length, "a list of GPUs")?;
        let nodes = take_largest(spec, &self.keys_named(&[NODES]), Value::as_f64, "a whole number of nodes")?;
        Ok((gpus.max(listed), nodes))
    }

    /// The GPUs and nodes that `changes` ask for, where that is not what `spec` has already.
    pub fn changed_counts(&self, spec: &Value, changes: &Value) -> Result<(Option<u32>, Option<u32>), String> {
        let (old, new) = (self.take_counts(&mut spec.clone())?, self.take_counts(&mut changes.clone())?);
        Ok((new.0.filter(|_| new.0 != old.0), new.1.filter(|_| new.1 != old.1)))
    }

    /// What the action's own keys must say for it to run on these devices.
    pub(super) fn count_settings(&self, ids: &[u32], nodes: u32) -> Vec<(String, Value)> {
        let with = |keys: Vec<String>, value: Value| keys.into_iter().map(move |key| (key, value.clone()));
        with(self.own_keys_named(&COUNTS, Kind::Integer), ids.len().into())
            .chain(with(self.id_list_keys(), ids.into()))
            .chain(with(self.own_keys_named(&[NODES], Kind::Integer), nodes.into()))
            .collect()
    }

    pub(super) fn id_list_keys(&self) -> Vec<String> {
        self.own_keys_named(&ID_LISTS, Kind::Array)
    }

    /// The keys of actions that run on one device.
    pub(super) fn id_keys(&self) -> Vec<String> {
        self.own_keys_named(&["gpu_id"], Kind::Integer)
    }
}

fn take_largest(
    spec: &mut Value,
    keys: &[String],
    count: fn(&Value) -> Option<f64>,
    wanted: &str,
) -> Result<Option<u32>, String> {
    let mut largest = None;
    for key in keys {
        let Some(value) = spec_path::remove(spec, key).filter(|value| !value.is_null()) else { continue };
        let count = count(&value).filter(|count| *count >= 1.0 && count.fract() == 0.0);
        let count = count.ok_or_else(|| format!("spec key `{key}` must be {wanted}, at least 1, not {value}"))?;
        largest = largest.max(Some(count as u32));
        // Leave no empty section behind, for the action may have none of that name.
        if let Some((section, _)) = key.split_once('.')
            && spec[section].as_object().is_some_and(serde_json::Map::is_empty)
        {
            spec_path::remove(spec, section);
        }
    }
    Ok(largest)
}
