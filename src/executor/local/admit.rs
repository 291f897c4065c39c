//! Which requests a machine's devices can never meet, and what would work instead.

use std::collections::BTreeMap;

use crate::{
    domain::resources::{Device, Resources},
    executor::gpus::Snapshot,
};

pub fn check(pool: &str, resources: &Resources, gpus: &Snapshot, max_cpu_jobs: u32) -> Result<(), String> {
    let Resources { gpus: wanted, nodes, gpu_type, .. } = resources;
    if *nodes > 1 {
        return Err(format!(
            "the job needs {nodes} nodes, and pool `{pool}` is one machine; set `nodes` to 1, or use a Slurm or \
             Kubernetes pool"
        ));
    }
    if *wanted == 0 {
        return match max_cpu_jobs {
            0 => Err(format!("pool `{pool}` runs no job without a GPU (`max_cpu_jobs` is 0); ask for one")),
            _ => Ok(()),
        };
    }
    let need = count(*wanted as usize, "GPU");
    let why = gpus.trouble.as_ref().map(|trouble| format!(" ({trouble})")).unwrap_or_default();
    if gpus.devices.is_empty() {
        return Err(format!("the job needs {need}; pool `{pool}` has 0{why}. Set `gpus` to 0, or use another pool"));
    }

    let (all_slices, all_whole): (Vec<&Device>, Vec<&Device>) = gpus.devices.iter().partition(|d| d.is_slice());
    let matching = |devices: &[&Device]| {
        devices.iter().filter(|device| gpu_type.as_ref().is_none_or(|kind| device.is_of_type(kind))).count()
    };
    let (slices, whole) = (matching(&all_slices), matching(&all_whole));
    if whole >= *wanted as usize || (*wanted == 1 && slices > 0) {
        return Ok(());
    }
    if slices > 0 {
        let whole_gpus = match all_whole.len() {
            0 => "whole GPUs, after an admin has turned MIG off on them".to_owned(),
            most => format!("up to {} ({})", count(most, "whole GPU"), kinds(&all_whole)),
        };
        return Err(format!(
            "the job needs {need}, and in pool `{pool}` that would take several MIG slices. A CUDA process can use \
             only one slice, so one job cannot span them. What would work: `gpus: 1` on one slice, picked with \
             `gpu_type` ({}); one job for each slice; or {whole_gpus}",
            kinds(&all_slices)
        ));
    }
    let all: Vec<&Device> = gpus.devices.iter().collect();
    Err(match gpu_type {
        Some(kind) if whole == 0 => format!("pool `{pool}` has no GPU of type `{kind}`; it has {}{why}", kinds(&all)),
        Some(kind) => format!("the job needs {need} of type `{kind}`; pool `{pool}` has {whole}{why}. Lower `gpus`"),
        None => format!("the job needs {need}; pool `{pool}` has {whole}{why}. Lower `gpus`, or use another pool"),
    })
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Such as "2 x 1g.5gb, 1 x 3g.20gb".
fn kinds(devices: &[&Device]) -> String {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for device in devices {
        *counts.entry(device.kind.as_deref().unwrap_or("unknown type")).or_default() += 1;
    }
    counts.iter().map(|(kind, number)| format!("{number} x {kind}")).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(devices: &[(&str, &str)], gpus: u32, nodes: u32, gpu_type: Option<&str>) -> String {
        let device = |&(id, kind): &(&str, &str)| Device { id: id.into(), kind: Some(kind.into()), index: None };
        let snapshot = Snapshot { devices: devices.iter().map(device).collect(), ..Snapshot::default() };
        let gpu_type = gpu_type.map(str::to_owned);
        let resources = Resources { gpus, nodes, cpus: None, memory_mb: None, gpu_type, time_limit: None };
        check("dgx", &resources, &snapshot, 1).err().unwrap_or_else(|| "ok".to_owned())
    }

    const MIXED: [(&str, &str); 5] =
        [("GPU-0", "A100"), ("GPU-1", "T4"), ("MIG-a", "1g.5gb"), ("MIG-b", "1g.5gb"), ("MIG-c", "3g.20gb")];

    #[test]
    fn whole_gpus_or_one_slice_are_admitted() {
        for (gpus, kind) in [(0, None), (1, None), (2, None), (1, Some("t4")), (1, Some("3g.20gb"))] {
            assert_eq!(verdict(&MIXED, gpus, 1, kind), "ok");
        }
        assert_eq!(verdict(&MIXED[2..], 1, 1, None), "ok");
    }

    #[test]
    fn several_slices_are_refused_with_the_choices() {
        for refusal in [verdict(&MIXED, 3, 1, None), verdict(&MIXED, 2, 1, Some("1g.5gb"))] {
            assert!(refusal.contains("several MIG slices"), "{refusal}");
            assert!(refusal.contains("(2 x 1g.5gb, 1 x 3g.20gb)"), "{refusal}");
            assert!(refusal.ends_with("up to 2 whole GPUs (1 x A100, 1 x T4)"), "{refusal}");
        }
        assert!(verdict(&MIXED[2..], 3, 1, None).contains("turned MIG off"));
    }

    #[test]
    fn other_refusals_say_what_the_pool_has() {
        let whole = &MIXED[..2];
        assert!(verdict(whole, 8, 1, None).starts_with("the job needs 8 GPUs; pool `dgx` has 2."));
        assert!(verdict(whole, 2, 1, Some("a100")).contains("of type `a100`; pool `dgx` has 1."));
        assert!(verdict(whole, 1, 1, Some("h100")).ends_with("no GPU of type `h100`; it has 1 x A100, 1 x T4"));
        assert!(verdict(&[], 1, 1, None).starts_with("the job needs 1 GPU; pool `dgx` has 0."));
        assert!(verdict(whole, 1, 2, None).contains("2 nodes"));
    }
}
