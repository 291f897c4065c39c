//! The format of a network's file, and how a file and those it extends add up to one definition per action.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{
    Role,
    tree::{self, Tree},
};

pub(super) type Table = Map<String, Value>;

/// Settings that are merged entry by entry. Any other replaces what an earlier section said.
const MERGED: [&str; 6] = ["flags", "engine_flags", "fill", "fit", "variants", "parameters"];
/// Action settings that may stand at the top of a file, for all its actions.
const SHARED: [&str; 6] = ["family", "entrypoint", "program", "image", "engine_scripts", "conversion"];
const LONGEST_CHAIN: usize = 16;

/// How a program is told its GPUs and starts its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Family {
    Tf1,
    Tf2,
    Torchrun,
    Lightning,
    Conversational,
    /// The deploy image's programs.
    Tensorrt,
    /// Data services.
    Data,
    /// Starts its own ranks, on the devices that it is left with.
    CosmosRl,
    /// Told nothing but its flags.
    Plain,
    Bundled,
}

/// The generation of NVIDIA's entrypoint script. From 5.5 the GPU settings moved from flags into the spec.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(super) enum Entrypoint {
    #[default]
    #[serde(rename = "5.0")]
    V5_0,
    #[serde(rename = "5.5")]
    V5_5,
    #[serde(rename = "6")]
    V6,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SpecFormat {
    #[default]
    Yaml,
    Protobuf,
    Toml,
    /// No file: each key becomes a flag.
    Flags,
    /// No file: only the keys that `flags` names are used.
    None,
    /// There is no schema, so the user gives the file as text.
    Text,
    /// No file: the user's text is the rest of the command line.
    Arguments,
}

/// The most that an action can use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Scale {
    #[default]
    One,
    Gpus,
    Nodes,
}

/// One action. `docs/networks.md` explains each field.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Definition {
    pub family: Family,
    #[serde(default)]
    pub entrypoint: Entrypoint,
    pub program: Option<String>,
    pub command: Option<Vec<String>>,
    pub module: Option<String>,
    pub scripts: Option<String>,
    pub engine_scripts: Option<String>,
    pub image: Option<String>,
    pub unsupported: Option<String>,
    #[serde(default)]
    pub scale: Scale,
    pub section: Option<String>,
    #[serde(default)]
    pub overwrites_devices: bool,
    pub announces_success: Option<bool>,
    pub status_folder: Option<String>,
    #[serde(default)]
    pub spec: SpecFormat,
    pub spec_file: Option<String>,
    #[serde(default)]
    pub needs: Vec<Role>,
    #[serde(default)]
    pub formats: Vec<String>,
    pub conversion: Option<String>,
    pub follows: Option<Vec<String>>,
    #[serde(default)]
    pub inherits: Vec<String>,
    #[serde(default)]
    pub on_training_spec: bool,
    #[serde(default)]
    pub flags: Table,
    #[serde(default)]
    pub engine_flags: Table,
    #[serde(default)]
    pub fill: Table,
    #[serde(default)]
    pub remove: Vec<String>,
    #[serde(default)]
    pub fit: BTreeMap<String, Fit>,
    #[serde(default)]
    pub variants: BTreeMap<String, Variant>,
}

/// How a setting follows from the data.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fit {
    /// Its default.
    pub to: Fact,
    /// A training with less is refused.
    pub least: Option<Fact>,
    /// So is one with more.
    #[serde(default)]
    pub exactly: bool,
    /// A condition `key=value` under which the data says nothing about it.
    pub unless: Option<String>,
    /// In place of the fact itself, wherever the data gives the fact.
    pub value: Option<Value>,
    /// The same, as a list with this for each class. `{class}` and `{number}` stand for its name and number.
    pub each: Option<Value>,
}

/// Something that a dataset says about its classes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fact {
    Classes,
    Folders,
    Actions,
    People,
    Categories,
    Ids,
    LargestId,
    LargestIdPlusOne,
    MaskClasses,
}

/// What changes when a condition `key=value` holds.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Variant {
    pub flags: Table,
    pub fill: Table,
    pub remove: Vec<String>,
    pub scripts: Option<String>,
    pub unsupported: Option<String>,
}

/// A file with everything that it extends.
#[derive(Default)]
pub(super) struct Layers {
    pub header: Table,
    /// Yields to any section, in the same file or in one that it extends.
    shared: Table,
    /// The `[for."a b"]` sections, in the order in which they apply.
    sections: Vec<(String, Table)>,
}

impl Layers {
    pub fn read(tree: &Tree, file: &str) -> Result<Self, String> {
        let mut chain = Vec::new();
        let (mut name, mut from_site) = (file.to_owned(), true);
        loop {
            // A built-in file extends only built-in files, so that a site's change to one network alters no other.
            let site = tree.site(&name).filter(|_| from_site);
            let text = site.or(tree::built_in(&name)).ok_or_else(|| format!("there is no `{name}` to extend"))?;
            let mut table: Table = tree::parse(text)?;
            let extends = table.shift_remove("extends");
            chain.push(table);
            let Some(extends) = extends else { break };
            if chain.len() > LONGEST_CHAIN {
                return Err("`extends` goes round in a circle".to_owned());
            }
            let base: String = decode(extends)?;
            from_site = site.is_some() && base != name;
            name = base;
        }
        let mut layers = Self::default();
        for mut table in chain.into_iter().rev() {
            let sections: Table = table.shift_remove("for").map(decode).transpose()?.unwrap_or_default();
            layers.shared.extend(SHARED.iter().filter_map(|key| table.shift_remove_entry(*key)));
            layers.header.extend(table);
            let known: Vec<String> = layers.header.get("actions").cloned().map(decode).transpose()?.unwrap_or_default();
            for (actions, section) in sections {
                if let Some(name) = actions.split(' ').find(|name| *name != "all" && !known.iter().any(|a| a == name)) {
                    return Err(format!("`actions` has no action `{name}`, which a `for` section names"));
                }
                layers.sections.push((actions, decode(section)?));
            }
        }
        Ok(layers)
    }

    /// An action's definition, and its entries for parameters.
    pub fn action(&self, name: &str) -> Result<(Definition, Table), String> {
        let applies = |actions: &str| actions == "all" || actions.split(' ').any(|action| action == name);
        let mut settings = Table::new();
        for (_, section) in self.sections.iter().filter(|(actions, _)| applies(actions)) {
            for (key, value) in section {
                match (settings.get_mut(key), value) {
                    _ if key == "drop" => drop_entries(&mut settings, value)?,
                    (Some(Value::Object(entries)), Value::Object(added)) if MERGED.contains(&key.as_str()) => {
                        entries.extend(added.clone());
                    }
                    _ => drop(settings.insert(key.clone(), value.clone())),
                }
            }
        }
        for (key, value) in &self.shared {
            settings.entry(key).or_insert_with(|| value.clone());
        }
        let parameters = settings.shift_remove("parameters").map(decode).transpose()?.unwrap_or_default();
        Ok((decode(settings.into())?, parameters))
    }
}

fn drop_entries(settings: &mut Table, dropped: &Value) -> Result<(), String> {
    for (table, keys) in decode::<Table>(dropped.clone())? {
        let entries = match table.as_str() {
            "settings" => Some(&mut *settings),
            _ => settings.get_mut(&table).and_then(Value::as_object_mut),
        };
        let entries = entries.ok_or_else(|| format!("there is no `{table}` to drop from"))?;
        for key in decode::<Vec<String>>(keys)? {
            entries.shift_remove(&key).ok_or_else(|| format!("`{table}` has no `{key}` to drop"))?;
        }
    }
    Ok(())
}

pub(super) fn decode<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}
