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

    pub fn devices(&self, cards: &[Card]) -> Vec<Device> {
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
                .filter(|entry| !entry.is_missing(cards))
                .filter_map(|entry| entry.device(cards))
                .collect(),
        }
    }

    /// The listed ids that the machine lacks.
    pub fn missing(&self, cards: &[Card]) -> Vec<String> {
        let Self::Listed(listed) = self else { return Vec::new() };
        listed.iter().filter(|entry| entry.is_missing(cards)).map(Listed::id).collect()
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

/// The card, and the slice if it is one, that an index, a UUID or the start of one names.
pub fn locate<'a>(id: &str, cards: &'a [Card]) -> Option<(&'a Card, Option<&'a (u32, Device)>)> {
    let places = || {
        cards.iter().flat_map(|card| {
            let slices = card.slices.iter().map(move |slice| (&slice.1.id, (card, Some(slice))));
            [(&card.uuid, (card, None))].into_iter().chain(slices)
        })
    };
    if let Ok(index) = id.parse() {
        return cards.iter().find(|card| card.whole.index == Some(index)).map(|card| (card, None));
    }
    let mut begun = places().filter(|(uuid, _)| uuid.starts_with(id));
    let found = places().find(|(uuid, _)| *uuid == id).or_else(|| begun.next().filter(|_| begun.next().is_none()));
    found.map(|(_, place)| place)
}

impl Listed {
    fn id(&self) -> String {
        match self {
            Self::Index(index) => index.to_string(),
            Self::Id(id) | Self::Typed { id, .. } => id.clone(),
        }
    }

    /// Where no card can be listed, the configuration is believed.
    fn is_missing(&self, cards: &[Card]) -> bool {
        !cards.is_empty() && locate(&self.id(), cards).is_none()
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
        Some(Device {
            id: found.filter(|_| id.parse::<u32>().is_err()).map_or(id, |device| device.id.clone()),
            index,
            kind,
        })
    }
}
