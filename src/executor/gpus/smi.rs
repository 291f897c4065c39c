//! Reading what `nvidia-smi` prints.

use std::collections::HashSet;

use crate::domain::resources::Device;

/// A physical GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub whole: Device,
    /// In MIG mode only its slices can be used, even when it has none.
    pub is_divided: bool,
    /// With each one's number on this card.
    pub slices: Vec<(u32, Device)>,
}

/// From `nvidia-smi -L`, and `--query-gpu=uuid,mig.mode.current` as CSV. Lines of no known shape are skipped.
pub fn cards(listing: &str, mig_modes: &str) -> Vec<Card> {
    let mut cards: Vec<Card> = Vec::new();
    let mut seen = HashSet::new();
    for line in listing.lines() {
        let Some((label, id)) = line.trim().strip_suffix(')').and_then(|line| line.rsplit_once("(UUID: ")) else {
            continue;
        };
        // A driver that repeats an id, or has none to give, must not make one GPU into two.
        if id.trim().is_empty() || !seen.insert(id.trim()) {
            continue;
        }
        let Some((place, model)) = label.split_once(':') else { continue };
        let device = |kind: &str, index| Device {
            id: id.trim().to_owned(),
            kind: Some(kind.trim().to_owned()).filter(|kind| !kind.is_empty()),
            index,
        };
        if let Some(index) = place.strip_prefix("GPU ").and_then(|index| index.trim().parse().ok()) {
            let is_divided = mig_modes.lines().any(|mode| mode.contains(id) && mode.contains("Enabled"));
            cards.push(Card { whole: device(model, Some(index)), is_divided, slices: Vec::new() });
        } else if let Some((profile, number)) = place.strip_prefix("MIG").and_then(|rest| rest.split_once("Device"))
            && let (Some(card), Ok(number)) = (cards.last_mut(), number.trim().parse())
        {
            card.is_divided = true;
            card.slices.push((number, device(profile, None)));
        }
    }
    cards
}

/// Whether `--query-compute-apps=gpu_uuid,pid`, as CSV, shows a process on this device. A process on a slice
/// shows under the card.
pub fn has_process(apps: &str, id: &str) -> bool {
    apps.lines().any(|line| line.split(',').any(|cell| cell.trim() == id))
}

/// The numbers of the card's slices that run a process, from `nvidia-smi -q -x`.
pub fn busy_slices(report: &str, card_id: &str) -> Vec<u32> {
    fn instance(xml: &str) -> Option<(&str, &str)> {
        elements(xml, "gpu_instance_id").next().zip(elements(xml, "compute_instance_id").next())
    }
    let Some(card) = report.split("<gpu id=").find(|card| elements(card, "uuid").any(|id| id == card_id)) else {
        return Vec::new();
    };
    let used: Vec<_> = elements(card, "process_info").filter_map(instance).collect();
    elements(card, "mig_device")
        .filter(|slice| instance(slice).is_some_and(|instance| used.contains(&instance)))
        .filter_map(|slice| elements(slice, "index").next()?.parse().ok())
        .collect()
}

/// The contents of each `<tag>`. The report's elements do not nest under their own name, and these have no attributes.
fn elements<'a>(xml: &'a str, tag: &str) -> impl Iterator<Item = &'a str> {
    let (open, close) = (format!("<{tag}>"), format!("</{tag}>"));
    let mut rest = xml;
    std::iter::from_fn(move || {
        let (content, after) = rest.split_once(&open)?.1.split_once(&close)?;
        rest = after;
        Some(content.trim())
    })
}
