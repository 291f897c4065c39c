//! The lists of pretrained models: NVIDIA's, and a site's own.

use serde::Deserialize;
use uuid::Uuid;

use super::tree::{self, Tree};

pub(super) const FOLDER: &str = "pretrained";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pretrained {
    /// The same in every installation, and the id that NVIDIA's server gives from release 5.5.
    pub id: Uuid,
    pub name: String,
    pub network: String,
    /// `org[/team]/model:version`.
    pub ngc_path: String,
    pub version: String,
    /// Comma-separated words that pick some of a download's files; TAO's `additional_id_info`.
    pub variant: Option<String>,
    /// Weights for the backbone alone, not the whole network.
    pub is_backbone: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    /// A release whose models this one has too, as far as it has their networks.
    extends: Option<String>,
    #[serde(default)]
    model: Vec<Entry>,
}

/// Stands for one model for each of its networks and versions.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    path: String,
    versions: Vec<String>,
    networks: Vec<String>,
    variant: Option<String>,
    is_backbone: Option<bool>,
}

/// A site's entry takes the place of a built-in one with the same id.
pub(super) fn list(tree: &Tree, release: &str) -> Result<Vec<Pretrained>, String> {
    let read = |release: &str| -> Result<Vec<List>, String> {
        tree.layers(&format!("{FOLDER}/{release}")).map(tree::parse).collect()
    };
    let own = read(release)?;
    let mut lists =
        own.iter().rev().find_map(|list| list.extends.as_deref()).map(read).transpose()?.unwrap_or_default();
    for entry in lists.iter_mut().flat_map(|list| &mut list.model) {
        entry.networks.retain(|network| tree.has(&format!("{release}/{network}")));
    }
    lists.extend(own);
    let mut models: Vec<Pretrained> = Vec::new();
    for list in lists {
        for entry in list.model {
            entry.check()?;
            for model in entry.models() {
                match models.iter_mut().find(|listed| listed.id == model.id) {
                    Some(listed) => *listed = model,
                    None => models.push(model),
                }
            }
        }
    }
    Ok(models)
}

impl Entry {
    fn check(&self) -> Result<(), String> {
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        };
        if !(2..=3).contains(&self.path.split('/').count()) || !self.path.split('/').all(is_name) {
            return Err(format!("`path` must be `org/model` or `org/team/model`, not `{}`", self.path));
        }
        if let Some(version) = self.versions.iter().find(|version| !is_name(version)) {
            return Err(format!("version `{version}` may hold only letters, digits, `_`, `.` and `-`"));
        }
        Ok(())
    }

    fn models(&self) -> impl Iterator<Item = Pretrained> {
        let pairs =
            self.networks.iter().flat_map(|network| self.versions.iter().map(move |version| (network, version)));
        pairs.map(|(network, version)| {
            let ngc_path = format!("{}:{version}", self.path);
            let variant = self.variant.as_ref().map(|variant| format!(":{variant}")).unwrap_or_default();
            Pretrained {
                id: Uuid::new_v5(&Uuid::nil(), format!("{ngc_path}:{network}{variant}").as_bytes()),
                name: self.name.clone(),
                network: network.clone(),
                ngc_path,
                version: version.clone(),
                variant: self.variant.clone(),
                is_backbone: self.is_backbone.unwrap_or(true),
            }
        })
    }
}
