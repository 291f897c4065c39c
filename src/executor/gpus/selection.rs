//! Which of the machine's GPUs are a pool's: those that it lists, or those that the server itself may see.

use std::collections::HashSet;

use anyhow::{bail, ensure};
use serde::Deserialize;

use super::smi::Card;
use crate::domain::resources::Device;

/// An entry of a pool's `gpus`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a GPU's index or UUID, or a table with `id` and `type`")]
pub enum Listed {
    Index(u32),
    Id(String),
    Typed {
        id: String,
        #[serde(rename = "type")]
        kind: Option<String>,
    },
}

#[derive(Debug)]
pub enum Selection {
    All,
    /// The server's own `CUDA_VISIBLE_DEVICES`, as inside a Slurm allocation.
    Visible(String),
    Listed(Vec<Listed>),
}

impl Selection {
    pub fn new(listed: Option<Vec<Listed>>, visible: Option<&String>) -> Self {
        let is_all = |listed: &Vec<Listed>| matches!(&listed[..], [Listed::Id(id)] if id.eq_ignore_ascii_case("all"));
        match (listed.filter(|listed| !is_all(listed)), visible) {
            (Some(listed), _) => Self::Listed(listed),
            (None, Some(visible)) if !visible.eq_ignore_ascii_case("all") => Self::Visible(visible.clone()),
            (None, _) => Self::All,
        }
    }

    /// `has_dead_card`: the driver could not list some card, so one that is missing is not merely unknown.
    pub fn devices(&self, cards: &[Card], has_dead_card: bool) -> Vec<Device> {
        let found = |is_wanted: &dyn Fn(&Card, &Device) -> bool| {
            let whole = cards.iter().filter(|card| !card.is_divided).map(|card| (card, &card.whole));
            let slices = cards.iter().flat_map(|card| card.slices.iter().map(move |(_, slice)| (card, slice)));
            let wanted = whole.chain(slices).filter(|(card, device)| is_wanted(card, device));
            wanted.map(|(_, device)| device.clone()).collect()
        };
        match self {
            Self::All => found(&|_, _| true),
            Self::Visible(visible) => {
                // CUDA stops at an entry that is no GPU's name, such as -1, and takes the start of a UUID for all of it.
                let names: Vec<&str> = visible.split(',').map(str::trim).take_while(|name| is_name(name)).collect();
                let is_named = |device: &Device| {
                    names.iter().any(|name| match name.parse() {
                        Ok(index) => device.index == Some(index),
                        Err(_) => device.id.starts_with(name),
                    })
                };
                found(&|card, device| is_named(device) || is_named(&card.whole))
            }
            Self::Listed(listed) => (listed.iter())
                .filter(|entry| !has_dead_card || locate(&entry.id(), cards).is_some())
                .filter_map(|entry| entry.device(cards))
                .collect(),
        }
    }

    pub fn check(&self, cards: &[Card]) -> anyhow::Result<()> {
        let Self::Listed(listed) = self else { return Ok(()) };
        let mut seen = HashSet::new();
        for entry in listed {
            let (id, found) = (entry.id(), locate(&entry.id(), cards));
            ensure!(
                is_name(&id) || found.is_some(),
                "`gpus`: {id:?} is not one GPU's index or UUID; take those from `nvidia-smi -L`, or leave `gpus` out to \
                 use every GPU"
            );
            let Some(device) = entry.device(cards) else {
                bail!(
                    "`gpus`: GPU {id} is in MIG mode, so no job can use it whole; list its slices from `nvidia-smi -L`"
                );
            };
            let canonical = device.index.map_or(device.id, |index| index.to_string());
            ensure!(seen.insert(canonical), "`gpus` lists GPU {id} twice");
            if !cards.is_empty() && found.is_none() {
                tracing::warn!(gpu = id, "`nvidia-smi -L` does not show this configured GPU");
            }
        }
        Ok(())
    }
}

/// Whether CUDA would take it for one device.
fn is_name(name: &str) -> bool {
    let is_plain =
        |rest: &str| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_alphanumeric() || "-_/.".contains(c));
    name.parse::<u32>().is_ok() || name.strip_prefix("GPU-").or(name.strip_prefix("MIG-")).is_some_and(is_plain)
}

/// The card, and the slice if it is one, that an index or UUID names.
pub fn locate<'a>(id: &str, cards: &'a [Card]) -> Option<(&'a Card, Option<&'a (u32, Device)>)> {
    cards.iter().find_map(|card| {
        if card.uuid == id || card.whole.index == id.parse().ok() {
            return Some((card, None));
        }
        card.slices.iter().find(|(_, slice)| slice.id == id).map(|slice| (card, Some(slice)))
    })
}

impl Listed {
    fn id(&self) -> String {
        match self {
            Self::Index(index) => index.to_string(),
            Self::Id(id) | Self::Typed { id, .. } => id.clone(),
        }
    }

    /// Filled in from discovery where the configuration is silent. `None` for a card in MIG mode.
    fn device(&self, cards: &[Card]) -> Option<Device> {
        let id = self.id();
        let found = match locate(&id, cards) {
            Some((_, Some((_, slice)))) => Some(slice),
            Some((card, None)) if card.is_divided => return None,
            Some((card, None)) => Some(&card.whole),
            None => None,
        };
        let kind = match self {
            Self::Typed { kind: Some(kind), .. } => Some(kind.clone()),
            _ => found.and_then(|device| device.kind.clone()),
        };
        let index = found.and_then(|device| device.index).or(id.parse().ok());
        Some(Device { id: found.filter(|_| !is_name(&id)).map_or(id, |device| device.id.clone()), index, kind })
    }
}
