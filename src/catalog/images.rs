//! Which image holds which program, in each of NVIDIA's releases.

use std::collections::BTreeMap;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};

use super::{
    release_order,
    tree::{self, Tree},
};

pub(super) const FILE: &str = "images";
const NVIDIA_REGISTRY: &str = "nvcr.io/";

pub struct Images {
    releases: BTreeMap<String, Release>,
    registry: Option<String>,
}

/// Image to the programs that it holds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Release {
    pub tasks: BTreeMap<String, Vec<String>>,
    /// The images that build and run TensorRT engines.
    pub deploy: BTreeMap<String, Vec<String>>,
}

impl Images {
    pub(super) fn load(tree: &Tree, registry: Option<&str>) -> anyhow::Result<Self> {
        let registry = registry.map(|registry| registry.trim_end_matches('/').to_owned());
        let mut images = Self { releases: BTreeMap::new(), registry };
        for text in tree.layers(FILE) {
            let layer: BTreeMap<String, Release> =
                tree::parse(text).map_err(anyhow::Error::msg).context("site catalogue file images.toml")?;
            for (name, added) in layer {
                let mut release = images.releases.remove(&name).unwrap_or_default();
                images.assign(&mut release.tasks, added.tasks);
                images.assign(&mut release.deploy, added.deploy);
                images.releases.insert(name, release);
            }
        }
        Ok(images)
    }

    /// Oldest first.
    pub fn releases(&self) -> Vec<(&str, &Release)> {
        let mut releases: Vec<_> = self.releases.iter().map(|(name, release)| (name.as_str(), release)).collect();
        releases.sort_by_key(|(name, _)| release_order(name));
        releases
    }

    pub(super) fn find(&self, release: &str, program: &str, deploy: bool) -> Option<String> {
        let release = self.releases.get(release)?;
        let table = if deploy { &release.deploy } else { &release.tasks };
        table.iter().find(|(_, programs)| programs.iter().any(|held| held == program)).map(|(image, _)| image.clone())
    }

    /// The image's name at the site's own registry, if it has one.
    pub(super) fn at_registry(&self, image: &str) -> String {
        match (&self.registry, image.strip_prefix(NVIDIA_REGISTRY)) {
            (Some(registry), Some(rest)) => format!("{registry}/{rest}"),
            _ => image.to_owned(),
        }
    }

    /// Moves each named program to its new image.
    fn assign(&self, table: &mut BTreeMap<String, Vec<String>>, added: BTreeMap<String, Vec<String>>) {
        for (image, programs) in added {
            table.retain(|_, held| {
                held.retain(|program| !programs.contains(program));
                !held.is_empty()
            });
            table.entry(self.at_registry(&image)).or_default().extend(programs);
        }
    }
}
