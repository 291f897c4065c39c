//! This machine's GPUs and MIG slices, and which of them a process is using.

mod smi;

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use serde::Deserialize;

use self::smi::Card;
use crate::{
    domain::resources::Device,
    sys::tools::{self, Variables},
};

const PATIENCE: Duration = Duration::from_secs(20);
/// The list changes only when an admin divides a card anew.
const LIST_LIFE: Duration = Duration::from_secs(60);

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

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub devices: Vec<Device>,
    /// Ids of the devices on which any process runs, this service's own included.
    pub busy: Vec<String>,
    /// Why discovery found nothing, if it failed.
    pub trouble: Option<String>,
}

/// What `nvidia-smi` has said. Asking it blocks.
pub struct Inventory {
    /// `None` takes every GPU that is found.
    listed: Option<Vec<Listed>>,
    watches_use: bool,
    env: Variables,
    cards: Vec<Card>,
    snapshot: Snapshot,
    list_expires: Instant,
}

impl Inventory {
    pub fn new(listed: Option<Vec<Listed>>, watches_use: bool, env: Variables) -> anyhow::Result<Self> {
        let now = Instant::now();
        let (cards, snapshot) = Default::default();
        let mut inventory = Self { listed, watches_use, env, cards, snapshot, list_expires: now };
        inventory.refresh_list();
        if let Some(listed) = &inventory.listed {
            check_listed(listed, &inventory.cards)?;
        }
        Ok(inventory)
    }

    pub fn last(&self) -> Snapshot {
        self.snapshot.clone()
    }

    pub fn refresh(&mut self) -> Snapshot {
        if self.list_expires <= Instant::now() {
            self.refresh_list();
        }
        if self.watches_use && !self.cards.is_empty() {
            match self.find_busy() {
                Ok(busy) => self.snapshot.busy = busy,
                Err(error) => tracing::warn!(%error, "cannot tell which GPUs are in use"),
            }
        }
        self.last()
    }

    fn refresh_list(&mut self) {
        let wants_none = self.listed.as_ref().is_some_and(Vec::is_empty);
        let found = match (wants_none, tools::is_installed("nvidia-smi", &self.env)) {
            (true, _) => Ok(Vec::new()),
            (_, false) => Err("`nvidia-smi` is not on the server's PATH".to_owned()),
            (_, true) => self.find_cards().inspect_err(|error| tracing::warn!(%error, "cannot list the GPUs")),
        };
        // After a failure the last answer stands: "could not ask" is not "gone".
        self.snapshot.trouble = found.map(|cards| self.cards = cards).err().filter(|_| self.listed.is_none());
        self.snapshot.devices = usable_devices(self.listed.as_deref(), &self.cards);
        self.list_expires = Instant::now() + LIST_LIFE;
    }

    fn ask(&self, args: &[&str]) -> Result<String, String> {
        tools::ask(tools::command(&[&["nvidia-smi"], args].concat(), &self.env), PATIENCE)
    }

    fn find_cards(&self) -> Result<Vec<Card>, String> {
        let listing = self.ask(&["-L"])?;
        // Drivers from before MIG do not know this field.
        let modes = self.ask(&["--query-gpu=uuid,mig.mode.current", "--format=csv,noheader"]).unwrap_or_default();
        Ok(smi::cards(&listing, &modes))
    }

    fn find_busy(&self) -> Result<Vec<String>, String> {
        let apps = self.ask(&["--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"])?;
        let divided_in_use = |card: &Card| !card.slices.is_empty() && smi::has_process(&apps, &card.whole.id);
        let report = if self.cards.iter().any(divided_in_use) { self.ask(&["-q", "-x"])? } else { String::new() };
        let is_busy = |device: &&Device| match locate(&device.id, &self.cards) {
            Some((card, None)) => smi::has_process(&apps, &card.whole.id),
            Some((card, Some((number, slice)))) => {
                smi::has_process(&apps, &slice.id) || smi::busy_slices(&report, &card.whole.id).contains(number)
            }
            None => false,
        };
        Ok(self.snapshot.devices.iter().filter(is_busy).map(|device| device.id.clone()).collect())
    }
}

/// Whether a cluster's name for a GPU type holds a MIG profile: `1g.10gb`, `a100_1g.10gb`, `A100-MIG-1g.10gb`.
pub fn names_a_slice(gpu_type: &str) -> bool {
    gpu_type.to_lowercase().split_once("g.").is_some_and(|(compute, memory)| {
        compute.ends_with(|c: char| c.is_ascii_digit()) && memory.starts_with(|c: char| c.is_ascii_digit())
    })
}

/// The card, and the slice if it is one, that an index or UUID names.
fn locate<'a>(id: &str, cards: &'a [Card]) -> Option<(&'a Card, Option<&'a (u32, Device)>)> {
    cards.iter().find_map(|card| {
        if card.whole.id == id || card.whole.index == id.parse().ok() {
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
        Some(Device { index: found.and_then(|device| device.index).or(id.parse().ok()), id, kind })
    }
}

fn usable_devices(listed: Option<&[Listed]>, cards: &[Card]) -> Vec<Device> {
    if let Some(listed) = listed {
        return listed.iter().filter_map(|entry| entry.device(cards)).collect();
    }
    let whole = cards.iter().filter(|card| !card.is_divided).map(|card| &card.whole);
    whole.chain(cards.iter().flat_map(|card| &card.slices).map(|(_, slice)| slice)).cloned().collect()
}

fn check_listed(listed: &[Listed], cards: &[Card]) -> anyhow::Result<()> {
    let mut seen = HashSet::new();
    for entry in listed {
        let id = entry.id();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_/.".contains(c);
        ensure!(!id.is_empty() && id.chars().all(is_plain), "`gpus`: {id:?} is not one GPU's index or UUID");
        let Some(device) = entry.device(cards) else {
            bail!("`gpus`: GPU {id} is in MIG mode, so no job can use it whole; list its slices from `nvidia-smi -L`");
        };
        let canonical = device.index.map_or(device.id, |index| index.to_string());
        ensure!(seen.insert(canonical), "`gpus` lists GPU {id} twice");
        if !cards.is_empty() && locate(&id, cards).is_none() {
            tracing::warn!(gpu = id, "`nvidia-smi -L` does not show this configured GPU");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
