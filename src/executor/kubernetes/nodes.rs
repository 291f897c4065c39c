//! What the pool's nodes offer, and so which jobs can ever be placed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::objects::Node;
use crate::{
    domain::resources::{Device, Resources},
    executor::gpus::names_a_slice,
};

pub const GPU: &str = "nvidia.com/gpu";
/// Set by NVIDIA's GPU Feature Discovery. It ends in `-MIG-<profile>` where slices are offered as plain GPUs.
pub const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
const MIG_PREFIX: &str = "nvidia.com/mig-";
/// Ends the product's name where each GPU or slice is offered several times over.
const SHARED: &str = "-SHARED";

/// How a job's GPUs are asked of Kubernetes.
#[derive(Debug, PartialEq, Eq)]
pub struct GpuRequest {
    pub resource: String,
    /// The node must have one of these products, unless there are none.
    pub products: BTreeSet<String>,
    /// What the node's labels must say for its GPUs to be whole ones. Empty if the job can use part of one.
    pub whole: Vec<Value>,
}

/// Empty where the service account may not list nodes.
#[derive(Debug, Default)]
pub struct Nodes(pub Vec<Node>);

impl Nodes {
    pub fn gpus_by_type(&self) -> BTreeMap<String, u32> {
        let mut totals = BTreeMap::<String, u32>::new();
        for node in &self.0 {
            for (resource, count) in &node.status.allocatable {
                let kind = match resource.strip_prefix(MIG_PREFIX) {
                    Some(profile) => profile,
                    None if resource == GPU => product(node).map_or("gpu", |name| slice_profile(name).unwrap_or(name)),
                    None => continue,
                };
                if let Ok(count @ 1..) = count.parse() {
                    let total = totals.entry(kind.to_owned()).or_default();
                    *total = total.saturating_add(count);
                }
            }
        }
        totals
    }

    pub fn gpu_request(&self, wanted: &Resources) -> GpuRequest {
        let (resource, products) = self.resource_and_products(wanted.gpu_type.as_deref());
        let whole = if wanted.total_gpus() > 1 { self.labels_of_whole_gpus() } else { Vec::new() };
        GpuRequest { resource, products, whole }
    }

    /// The first two need no right to list nodes, and hold for nodes yet to come. Older releases of GPU Feature
    /// Discovery tell of sharing by the product alone.
    fn labels_of_whole_gpus(&self) -> Vec<Value> {
        let mut labels = vec![
            json!({"key": "nvidia.com/gpu.slices.gi", "operator": "DoesNotExist"}),
            json!({"key": "nvidia.com/gpu.sharing-strategy", "operator": "NotIn", "values": ["time-slicing", "mps"]}),
        ];
        let parts: BTreeSet<_> = self.0.iter().filter_map(product).filter(|name| is_part(name)).collect();
        if !parts.is_empty() {
            labels.push(json!({"key": PRODUCT_LABEL, "operator": "NotIn", "values": parts}));
        }
        labels
    }

    fn resource_and_products(&self, gpu_type: Option<&str>) -> (String, BTreeSet<String>) {
        let Some(wanted) = gpu_type else { return (GPU.into(), BTreeSet::new()) };
        let matches = |name: &&str| match slice_profile(name) {
            Some(profile) => {
                [profile, profile.trim_end_matches(SHARED)].iter().any(|it| it.eq_ignore_ascii_case(wanted))
            }
            None => Device { id: String::new(), kind: Some((*name).into()), index: None }.is_of_type(wanted),
        };
        let mut products: BTreeSet<_> = self.0.iter().filter_map(product).filter(matches).map(String::from).collect();
        if products.is_empty() {
            if names_a_slice(wanted) && wanted.starts_with(|c: char| c.is_ascii_digit()) {
                // A resource name cannot hold the `+` of `1g.10gb+me`.
                let resource = format!("{MIG_PREFIX}{}", wanted.to_lowercase().replace('+', "."));
                return (resource, products);
            }
            products.insert(wanted.to_owned());
        }
        (GPU.into(), products)
    }

    /// With `max_gpus_per_node` set, the nodes of the moment prove nothing: an autoscaler may add others.
    pub fn admit(&self, pool: &str, max_gpus_per_node: Option<u32>, wanted: &Resources) -> Result<(), String> {
        let gpus = wanted.gpus;
        if wanted.total_gpus() > 1 && wanted.gpu_type.as_deref().is_some_and(names_a_slice) {
            return Err("a job can use only one MIG slice; ask for one slice, a larger slice or whole GPUs".into());
        }
        if wanted.total_gpus() > 1 && wanted.gpu_type.as_ref().is_some_and(|name| name.to_uppercase().ends_with(SHARED))
        {
            return Err("several shares may all be of one GPU; ask for one share, or for whole GPUs".into());
        }
        if let Some(limit) = max_gpus_per_node {
            if gpus > limit {
                return Err(format!("job needs {gpus} GPUs on a node; the largest node in pool `{pool}` has {limit}"));
            }
            return Ok(());
        }
        if self.0.is_empty() {
            return Ok(());
        }
        let sizes = [
            ("cpu", wanted.cpus.map(f64::from), 1.0, "CPUs"),
            ("memory", wanted.memory_mb.map(|mb| mb as f64), 1024.0 * 1024.0, "MB of memory"),
        ];
        for (resource, asked, unit, name) in sizes {
            let amounts = self.0.iter().filter_map(|node| quantity(node.status.allocatable.get(resource)?));
            if let (Some(asked), Some(most)) = (asked, amounts.reduce(f64::max).map(|most| (most / unit).floor()))
                && asked > most
            {
                return Err(format!(
                    "job needs {asked} {name} on a node; the largest node in pool `{pool}` has {most}"
                ));
            }
        }
        if gpus > 0 { self.admit_gpus(pool, wanted) } else { Ok(()) }
    }

    fn admit_gpus(&self, pool: &str, wanted: &Resources) -> Result<(), String> {
        let (gpus, nodes) = (wanted.gpus, wanted.nodes);
        let request = self.gpu_request(wanted);
        let suits = |node: &&Node| match product(node) {
            Some(name) if wanted.total_gpus() > 1 && is_part(name) => false,
            name => request.products.is_empty() || name.is_some_and(|name| request.products.contains(name)),
        };
        // Capacity, since nothing is allocatable while a node's device plugin restarts.
        let count = |node: &Node| node.status.capacity.get(&request.resource)?.parse::<u32>().ok();
        let counts: Vec<u32> = self.0.iter().filter(suits).filter_map(count).collect();
        let largest = counts.iter().copied().max().unwrap_or(0);
        if gpus > largest {
            let kind = wanted.gpu_type.as_ref().map(|kind| format!(" of type `{kind}`")).unwrap_or_default();
            let offered: Vec<_> = self.gpus_by_type().iter().map(|(kind, count)| format!("{count} {kind}")).collect();
            let offered = if offered.is_empty() { "none".to_owned() } else { offered.join(", ") };
            let has_parts = self.0.iter().filter_map(product).any(is_part);
            let whole = if has_parts && wanted.total_gpus() > 1 { " whole" } else { "" };
            return Err(format!(
                "job needs {gpus}{whole} GPUs{kind} on a node; the largest node in pool `{pool}` has {largest} \
                 (in all: {offered})"
            ));
        }
        let pods: u64 = counts.iter().map(|count| u64::from(count / gpus)).sum();
        if u64::from(nodes) > pods {
            return Err(format!("job needs {nodes} nodes with {gpus} GPUs each; pool `{pool}` has room for {pods}"));
        }
        Ok(())
    }
}

fn product(node: &Node) -> Option<&str> {
    node.metadata.labels.get(PRODUCT_LABEL).map(String::as_str)
}

/// Whether the node's `nvidia.com/gpu` are slices or shares, of which a trainer can use only one.
fn is_part(product: &str) -> bool {
    slice_profile(product).is_some() || product.ends_with(SHARED)
}

fn slice_profile(product: &str) -> Option<&str> {
    product.split_once("-MIG-").map(|(_, profile)| profile)
}

/// A Kubernetes quantity, such as `7910m` or `32Gi`.
fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = |units: [&str; 5], base: f64| {
        units.iter().zip(1..).find(|(unit, _)| **unit == &text[number.len()..]).map(|(_, power)| base.powi(power))
    };
    let scale = match &text[number.len()..] {
        "" => 1.0,
        "m" => 0.001,
        _ => power(["k", "M", "G", "T", "P"], 1000.0).or(power(["Ki", "Mi", "Gi", "Ti", "Pi"], 1024.0))?,
    };
    Some(number.parse::<f64>().ok()? * scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster() -> Nodes {
        let node = |product: &str, resource: &str, count: &str| {
            let amounts = json!({resource: count, "cpu": "7910m", "memory": "32Gi"});
            let status = json!({"capacity": amounts, "allocatable": amounts});
            serde_json::from_value(json!({"metadata": {"labels": {PRODUCT_LABEL: product}}, "status": status})).unwrap()
        };
        Nodes(vec![
            node("NVIDIA-A100-SXM4-80GB", GPU, "4"),
            node("NVIDIA-A10", GPU, "1"),
            node("NVIDIA-H100", "nvidia.com/mig-1g.10gb", "7"),
            node("A100-SXM4-40GB-MIG-1g.5gb", GPU, "7"),
            node("NVIDIA-L4-SHARED", GPU, "10"),
            node("A30-MIG-2g.12gb-SHARED", GPU, "8"),
        ])
    }

    fn asking(gpus: u32, nodes: u32, gpu_type: Option<&str>) -> Resources {
        Resources { gpus, nodes, cpus: None, memory_mb: None, gpu_type: gpu_type.map(String::from), time_limit: None }
    }

    #[test]
    fn a_type_becomes_a_resource_or_a_product() {
        for (wanted, resource, products) in [
            ("a100", GPU, &["NVIDIA-A100-SXM4-80GB"][..]),
            ("a10", GPU, &["NVIDIA-A10"]),
            ("1g.10gb", "nvidia.com/mig-1g.10gb", &[]),
            ("1g.5gb", GPU, &["A100-SXM4-40GB-MIG-1g.5gb"]),
            ("A30-MIG-1g.6gb", GPU, &["A30-MIG-1g.6gb"]),
            ("l4", GPU, &["NVIDIA-L4-SHARED"]),
            ("2g.12gb", GPU, &["A30-MIG-2g.12gb-SHARED"]),
            ("Tesla-T4", GPU, &["Tesla-T4"]),
        ] {
            let request = cluster().gpu_request(&asking(1, 1, Some(wanted)));
            assert_eq!(request.resource, resource);
            assert!(request.products.iter().eq(products), "{wanted}: {request:?}");
        }
    }

    #[test]
    fn what_no_node_can_hold_is_refused() {
        for fits in [asking(4, 1, None), asking(2, 2, None), asking(1, 1, Some("1g.10gb")), asking(0, 9, None)] {
            assert_eq!(cluster().admit("k8s", None, &fits), Ok(()));
        }
        for (wanted, reason) in [
            (asking(5, 1, None), "has 4"),
            (asking(2, 1, Some("a10")), "has 1"),
            (asking(1, 1, Some("t4")), "7 1g.10gb"),
            (asking(2, 1, Some("1g.10gb")), "only one MIG slice"),
            (asking(4, 2, None), "room for 1"),
            (asking(2, 1, Some("l4")), "needs 2 whole GPUs of type `l4`"),
            (asking(1, 2, Some("l4")), "10 NVIDIA-L4-SHARED"),
            (asking(2, 1, Some("NVIDIA-L4-SHARED")), "ask for one share"),
            (Resources { cpus: Some(8), ..asking(0, 1, None) }, "has 7"),
            (Resources { memory_mb: Some(40_000), ..asking(0, 1, None) }, "has 32768"),
        ] {
            let refusal = cluster().admit("k8s", None, &wanted).unwrap_err();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }

    #[test]
    fn several_slices_are_refused_by_their_product_label_too() {
        let refusal = Nodes::default().admit("k8s", Some(8), &asking(2, 1, Some("A100-SXM4-40GB-MIG-1g.5gb")));
        assert!(refusal.unwrap_err().contains("only one MIG slice"));
    }

    #[test]
    fn the_setting_outranks_the_nodes_and_unknown_nodes_refuse_nothing() {
        assert!(cluster().admit("k8s", Some(8), &asking(8, 4, None)).is_ok());
        assert!(cluster().admit("k8s", Some(2), &asking(3, 1, None)).is_err());
        assert!(Nodes::default().admit("k8s", None, &asking(64, 1, None)).is_ok());
    }
}
