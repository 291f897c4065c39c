//! What the pool's partitions hold, as `sinfo` prints it, and whether a request could ever fit.
//!
//! Slurm accepts a job with too many nodes or too long a time and holds it for ever, so asking it is not enough.

use std::collections::BTreeMap;

use super::{request::Request, settings::Settings};
use crate::executor::gpus::names_a_slice;

/// One line for each set of like nodes in a partition.
pub const SINFO: &[&str] = &["sinfo", "--all", "--exact", "--noheader", "--format=%P|%D|%c|%m|%T|%l|%s|%G"];

/// What [`Partition::gpus`] calls a GPU with no type.
const UNTYPED: &str = "gpu";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub is_default: bool,
    min_nodes: u32,
    max_nodes: Option<u32>,
    max_minutes: Option<u64>,
    groups: Vec<Nodes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Nodes {
    count: u32,
    cpus: u32,
    memory_mb: u64,
    gpus: Vec<(String, u32)>,
    in_service: bool,
}

impl Nodes {
    fn count_gpus(&self, counts: impl Fn(&str) -> bool) -> u32 {
        self.gpus.iter().filter(|(kind, _)| counts(kind)).map(|(_, count)| count).sum()
    }

    fn gpus_for(&self, request: &Request) -> u32 {
        self.count_gpus(|kind| match &request.gpu_type {
            Some(wanted) => kind == wanted,
            None => !(request.needs_whole_gpus() && names_a_slice(kind)),
        })
    }
}

/// The partitions that the pool's jobs may run in, the default first, or why there is none. If the pool names none,
/// that is all of them, since a site's submit plugin may send a job anywhere.
pub fn parse(output: &str, settings: &Settings) -> Result<Vec<Partition>, String> {
    let (mut ours, mut names) = (Vec::<Partition>::new(), Vec::new());
    for mut partition in output.lines().filter_map(|line| parse_line(line, &settings.gres_name)) {
        names.push(partition.name.clone());
        let is_named = settings.partitions().any(|name| name == partition.name);
        match ours.iter_mut().find(|known| known.name == partition.name) {
            Some(known) => known.groups.append(&mut partition.groups),
            None if is_named || settings.partition.is_none() => ours.push(partition),
            None => {}
        }
    }
    if ours.is_empty() {
        names.sort();
        names.dedup();
        let Some(wanted) = &settings.partition else { return Err("Slurm lists no partition".to_owned()) };
        let names = names.join(", ");
        return Err(format!("Slurm has no partition `{wanted}`; set the pool's `partition` to one of: {names}"));
    }
    ours.sort_by_key(|partition| !partition.is_default);
    Ok(ours)
}

fn parse_line(line: &str, gres_name: &str) -> Option<Partition> {
    let fields: Vec<&str> = line.split('|').map(str::trim).collect();
    let [name, count, cpus, memory, state, time, size, gres] = fields[..] else { return None };
    let (min_nodes, max_nodes) = size.split_once('-').unwrap_or((size, size));
    let nodes = Nodes {
        count: count.parse().ok()?,
        cpus: cpus.trim_end_matches('+').parse().ok()?,
        memory_mb: memory.trim_end_matches('+').parse().ok()?,
        gpus: parse_gres(gres, gres_name),
        // A mark after the state, such as `*`, means that the node is silent, powered down or the like.
        in_service: ["idle", "mixed", "allocated", "completing", "planned"].contains(&state),
    };
    Some(Partition {
        name: name.trim_end_matches('*').to_owned(),
        is_default: name.ends_with('*'),
        min_nodes: min_nodes.parse().unwrap_or(0),
        max_nodes: max_nodes.parse().ok(),
        max_minutes: parse_minutes(time),
        groups: vec![nodes],
    })
}

/// From `gpu:a100:4(S:0,1),gpu:2,shard:8`. The pieces that a comma in brackets leaves match no name.
fn parse_gres(text: &str, gres_name: &str) -> Vec<(String, u32)> {
    let parse_one = |item: &str| match item.split('(').next()?.split(':').collect::<Vec<_>>()[..] {
        [name, ..] if name != gres_name => None,
        [_] => Some((UNTYPED.to_owned(), 1)),
        [_, count] => Some((UNTYPED.to_owned(), count.parse::<u16>().ok()?.into())),
        [_, kind, .., count] => Some((kind.to_owned(), count.parse::<u16>().ok()?.into())),
        [] => None,
    };
    text.split(',').filter_map(parse_one).collect()
}

/// From `[[DAYS-]HOURS:]MINUTES:SECONDS`; `infinite` is `None`.
fn parse_minutes(text: &str) -> Option<u64> {
    let parts = text.split(['-', ':']).rev().skip(1).zip([1, 60, 24 * 60]);
    let minutes = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    minutes.sum::<Option<u64>>().filter(|minutes| *minutes > 0)
}

impl Partition {
    pub fn nodes(&self) -> u32 {
        self.groups.iter().fold(0, |sum, nodes| sum.saturating_add(nodes.count))
    }

    pub fn is_all_in_service(&self) -> bool {
        self.groups.iter().all(|nodes| nodes.in_service)
    }

    /// Totals by type.
    pub fn gpus(&self) -> BTreeMap<String, u32> {
        let mut totals = BTreeMap::new();
        for nodes in &self.groups {
            for (kind, each) in &nodes.gpus {
                let total: &mut u32 = totals.entry(kind.clone()).or_default();
                *total = total.saturating_add(each.saturating_mul(nodes.count));
            }
        }
        totals
    }

    /// Nodes that are down count, since they may come back.
    pub fn check(&self, request: &Request) -> Result<(), String> {
        let name = &self.name;
        let kind = request.gpu_type.as_deref();
        let refuse = |needs: String, has: String| Err(format!("job needs {needs}; Slurm partition `{name}` {has}"));
        if let Some(kind) = kind.filter(|kind| !self.gpus().contains_key(*kind)) {
            let types: Vec<String> = self.gpus().into_keys().filter(|kind| kind != UNTYPED).collect();
            let has = if types.is_empty() { "names no GPU types".into() } else { format!("has {}", types.join(", ")) };
            return refuse(format!("GPUs of type `{kind}`"), has);
        }
        if kind.is_none() && request.needs_whole_gpus() {
            self.check_for_slices(request)?;
        }
        let amounts = |nodes: &Nodes| [nodes.gpus_for(request).into(), nodes.cpus.into(), nodes.memory_mb];
        let wanted: [u64; 3] = [request.gpus.into(), request.cpus().into(), request.memory_mb.unwrap_or(0)];
        for (index, unit) in ["GPUs", "CPUs", "MB of memory"].into_iter().enumerate() {
            let most = self.groups.iter().map(|nodes| amounts(nodes)[index]).max().unwrap_or(0);
            if wanted[index] > most {
                return refuse(format!("{} {unit} on a node", wanted[index]), format!("has at most {most} on one"));
            }
        }
        let fits = |nodes: &&Nodes| amounts(nodes).into_iter().zip(wanted).all(|(has, needs)| has >= needs);
        let fitting: u64 = self.groups.iter().filter(fits).map(|nodes| u64::from(nodes.count)).sum();
        let nodes = format!("{} node{}", request.nodes, if request.nodes == 1 { "" } else { "s" });
        if u64::from(request.nodes) > fitting {
            let which = if fitting == u64::from(self.nodes()) { "" } else { " with enough GPUs, CPUs and memory" };
            return refuse(nodes, format!("has {fitting}{which}"));
        }
        if let Some(most) = self.max_nodes.filter(|most| request.nodes > *most) {
            return refuse(nodes, format!("allows a job at most {most}"));
        }
        if request.nodes < self.min_nodes {
            return refuse(nodes, format!("takes only jobs of at least {}", self.min_nodes));
        }
        match (request.minutes, self.max_minutes) {
            (Some(minutes), Some(most)) if minutes > most => {
                refuse(format!("{minutes} minutes"), format!("allows {most}, a `time_limit` of {}", most * 60))
            }
            _ => Ok(()),
        }
    }

    /// To Slurm a slice is a GPU like any other, and a job that names no type may get either.
    fn check_for_slices(&self, request: &Request) -> Result<(), String> {
        let may_give_one =
            |nodes: &Nodes| nodes.count_gpus(names_a_slice) > 0 && nodes.count_gpus(|_| true) >= request.gpus;
        let whole: Vec<String> = self.gpus().into_keys().filter(|kind| !names_a_slice(kind)).collect();
        // Whole GPUs with no type cannot be asked for, so there the node has to check what the job got.
        if !self.groups.iter().any(may_give_one) || whole.iter().any(|kind| kind == UNTYPED) {
            return Ok(());
        }
        let has = match whole.join(", ").as_str() {
            "" => "has only slices; ask for one GPU".to_owned(),
            types => format!("may give it slices; set `gpu_type`, or the pool's `gres_type`, to one of: {types}"),
        };
        Err(format!("job needs whole GPUs, as a trainer cannot span MIG slices; Slurm partition `{}` {has}", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SITE: &str = "\
        cpu*|40|128|250000|mixed|infinite|1-infinite|(null)\n\
        gpu|3|64|500000|allocated|1-12:00:00|1-4|gpu:a100:4(S:0,1),shard:16\n\
        gpu|1|64|500000|down*|1-12:00:00|1-4|gpu:a100:4(S:0-1)\n\
        gpu|2|32|100000|idle|1-12:00:00|1-4|gpu:t4:2,gpu:1g.5gb:7(S:0)\n";

    fn partition(name: Option<&str>) -> Result<Partition, String> {
        parse(SITE, &Settings { partition: name.map(Into::into), ..Settings::default() }).map(|mut all| all.remove(0))
    }

    #[test]
    fn gpus_are_counted_by_type_in_the_pools_partition() {
        let gpu = partition(Some("gpu")).unwrap();
        assert_eq!(gpu.gpus(), [("1g.5gb".into(), 14), ("a100".into(), 16), ("t4".into(), 4)].into());
        assert!(!gpu.is_all_in_service());
        assert_eq!(partition(None).unwrap().name, "cpu");
        assert_eq!(
            partition(Some("big")).unwrap_err(),
            "Slurm has no partition `big`; set the pool's `partition` to one of: cpu, gpu"
        );
    }

    #[test]
    fn a_request_that_can_never_fit_is_told_what_would() {
        let gpu = partition(Some("gpu")).unwrap();
        let base = || Request { nodes: 1, tasks: 1, cpus_per_task: 1, gpus: 1, ..Request::default() };
        let a100 = || Request { gpu_type: Some("a100".into()), ..base() };
        assert_eq!(gpu.check(&Request { nodes: 4, gpus: 4, minutes: Some(36 * 60), ..a100() }), Ok(()));
        for (request, answer) in [
            (Request { gpus: 5, ..a100() }, "has at most 4 on one"),
            (Request { gpu_type: Some("h100".into()), ..base() }, "has 1g.5gb, a100, t4"),
            (Request { cpus_per_task: 65, ..base() }, "has at most 64 on one"),
            (Request { memory_mb: Some(500_001), ..base() }, "has at most 500000 on one"),
            (Request { nodes: 7, gpus: 0, ..base() }, "has 6"),
            (Request { nodes: 5, ..a100() }, "has 4 with enough GPUs, CPUs and memory"),
            (Request { nodes: 5, gpus: 0, ..base() }, "allows a job at most 4"),
            (Request { minutes: Some(36 * 60 + 1), ..base() }, "allows 2160, a `time_limit` of 129600"),
        ] {
            let refusal = gpu.check(&request).unwrap_err();
            assert!(refusal.ends_with(answer), "{refusal}");
        }
    }

    #[test]
    fn a_pool_that_names_no_partition_may_use_any() {
        let (first, rest) = SITE.split_once('\n').unwrap();
        for output in [format!("{rest}{first}"), SITE.replace("cpu*", "cpu")] {
            let names: Vec<_> = parse(&output, &Settings::default()).unwrap().into_iter().map(|it| it.name).collect();
            assert_eq!(names, ["cpu", "gpu"]);
        }
    }

    #[test]
    fn several_gpus_with_no_type_are_never_slices() {
        let check = |gres: &str, gpus, nodes| {
            let output = format!("mig*|2|8|1000|idle|infinite|1-infinite|{gres}");
            parse(&output, &Settings::default()).unwrap()[0].check(&Request { gpus, nodes, ..Request::default() })
        };
        assert_eq!(check("gpu:1g.5gb:7", 1, 1), Ok(()));
        assert_eq!(check("gpu:2,gpu:1g.5gb:7", 2, 1), Ok(()));
        for (refusal, answer) in [
            (check("gpu:1g.5gb:7", 2, 1), "has only slices; ask for one GPU"),
            (check("gpu:a100_3g.20gb:2", 1, 2), "has only slices; ask for one GPU"),
            (check("gpu:a100:2,gpu:1g.5gb:7", 2, 1), "to one of: a100"),
            (check("gpu:2,gpu:1g.5gb:7", 3, 1), "has at most 2 on one"),
        ] {
            assert!(refusal.as_ref().is_err_and(|why| why.ends_with(answer)), "{refusal:?}");
        }
    }

    proptest::proptest! {
        #[test]
        fn no_output_admits_more_than_it_lists(
            output in r"(a\*(\|([0-9]|4294967295|[0-9]{1,20})\+?){3}\|(idle|.{0,3})\|[0-9:-]{0,24}\|([0-9]{1,11}(-[0-9]{1,11})?|.)\|((gpu|.)(:a|:[0-9]{1,6}|\(S:0,1\)){0,3},?){0,3}\n|.{0,9}\n){0,4}",
            nodes in 1..4_u32,
            gpus in 0..4_u32,
        ) {
            for partition in parse(&output, &Settings::default()).unwrap_or_default() {
                let request = Request { nodes, gpus, tasks: 1, cpus_per_task: 1, minutes: Some(60), ..Request::default() };
                let listed: u64 = partition.gpus().into_values().map(u64::from).sum();
                let could_fit = partition.nodes() >= nodes && listed >= u64::from(nodes * gpus);
                proptest::prop_assert!(partition.check(&request).is_err() || could_fit);
            }
        }
    }
}
