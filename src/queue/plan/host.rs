//! Handing out one machine's GPUs, MIG slices and CPU slots.
//!
//! A job gets whole GPUs of one kind, or exactly one slice. The first job that finds too few of a kind reserves
//! that kind: each GPU that comes free stays free for it, and is lent only to a job that will be gone in time.

use foldhash::HashMap;

use super::{Placement, Queued, View, count, deadline, ends_by, wait};
use crate::domain::{resources::Device, time::Timestamp};

pub struct Host<'a> {
    now: Timestamp,
    kinds: Vec<Kind<'a>>,
    /// For each request in the queue, the kinds that could ever serve it or else why none can.
    fits: HashMap<Request<'a>, Result<Vec<usize>, Placement>>,
    /// Valid until a device is taken or reserved.
    refusals: HashMap<Request<'a>, Placement>,
    free_cpu_slots: u32,
    no_cpu_slot: Placement,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Request<'a> {
    gpus: u32,
    gpu_type: Option<&'a str>,
}

/// Devices that can stand in for each other.
struct Kind<'a> {
    sample: &'a Device,
    free: Vec<&'a Device>,
    /// For each device in service that a job holds, that job's deadline.
    held: Vec<Option<Timestamp>>,
    drained: u32,
    used_outside: u32,
    /// Set once the kind is reserved: when the reserving job can start, as far as time limits tell.
    needed_at: Option<Timestamp>,
    /// Some queued job can run on nothing else.
    scarce: bool,
}

impl<'a> Host<'a> {
    pub fn new(view: &View<'a>, devices: &'a [Device], used_outside: &[String], max_cpu_jobs: u32) -> Self {
        let mut kinds = sort_into_kinds(view, devices, used_outside);
        let mut fits = HashMap::default();
        for request in view.queued.iter().filter_map(Request::of) {
            fits.entry(request).or_insert_with(|| request.fitting(&kinds));
        }
        for fit in fits.values() {
            if let Ok(&[only]) = fit.as_deref() {
                kinds[only].scarce = true;
            }
        }
        let cpu_jobs = view.live.iter().filter(|live| live.resources.total_gpus() == 0).count() as u32;
        let slots = count(max_cpu_jobs, "job");
        Self {
            now: view.now,
            kinds,
            fits,
            refusals: HashMap::default(),
            free_cpu_slots: max_cpu_jobs.saturating_sub(cpu_jobs),
            no_cpu_slot: wait(
                "cpu-slots",
                &format!("the pool runs {slots} without a GPU at once, and no slot is free"),
            ),
        }
    }

    pub fn obstacle(&self, job: &'a Queued) -> Option<Placement> {
        self.fits.get(&Request::of(job)?)?.as_ref().err().cloned()
    }

    /// The placement, and whether devices are now reserved for the job.
    pub fn place(&mut self, job: &'a Queued) -> (Placement, bool) {
        let Some(request) = Request::of(job) else { return (self.take_cpu_slot(), false) };
        let fitting = match &self.fits[&request] {
            Ok(fitting) => fitting.iter().map(|&index| (index, &self.kinds[index])),
            Err(placement) => return (placement.clone(), false),
        };
        let (now, gpus) = (self.now, request.gpus as usize);

        let open = |kind: &Kind| kind.free.len() >= gpus && kind.needed_at.is_none_or(|then| ends_by(job, now, then));
        if let Some((index, _)) = fitting.clone().filter(|(_, kind)| open(kind)).min_by_key(|(_, kind)| kind.cost()) {
            let kind = &mut self.kinds[index];
            kind.held.resize(kind.held.len() + gpus, deadline(&job.resources, now));
            self.refusals.clear();
            return (Placement::Start(kind.free.drain(..gpus).cloned().collect()), false);
        }

        let unreserved = fitting.clone().filter(|(_, kind)| gpus > 1 && kind.needed_at.is_none());
        let soonest = unreserved.map(|(index, kind)| (kind.outlook(gpus, now), index)).min();
        let explain = || request.explain_wait(&fitting.map(|(_, kind)| kind).collect::<Vec<_>>(), now);
        let Some(((_, needed_at), index)) = soonest else {
            return (self.refusals.entry(request).or_insert_with(explain).clone(), false);
        };
        let placement = match explain() {
            Placement::Wait { code: "gpus", reason } => {
                wait("gpus", &format!("{reason}; they are kept for this job as they come free"))
            }
            other => other,
        };
        self.kinds[index].needed_at = Some(needed_at);
        self.refusals.clear();
        (placement, true)
    }

    fn take_cpu_slot(&mut self) -> Placement {
        let Some(left) = self.free_cpu_slots.checked_sub(1) else { return self.no_cpu_slot.clone() };
        self.free_cpu_slots = left;
        Placement::Start(Vec::new())
    }
}

fn sort_into_kinds<'a>(view: &View, devices: &'a [Device], used_outside: &[String]) -> Vec<Kind<'a>> {
    let deadlines: HashMap<&String, Option<Timestamp>> =
        view.live.iter().flat_map(|live| live.devices.iter().map(|id| (id, live.deadline(view.now)))).collect();
    let mut kinds: Vec<Kind> = Vec::new();
    for device in devices {
        let alike = |kind: &Kind| kind.sample.kind == device.kind && kind.sample.is_slice() == device.is_slice();
        let index = kinds.iter().position(alike).unwrap_or_else(|| {
            kinds.push(Kind::like(device));
            kinds.len() - 1
        });
        let kind = &mut kinds[index];
        if view.drained.contains(&device.id) {
            kind.drained += 1;
        } else if let Some(deadline) = deadlines.get(&device.id) {
            kind.held.push(*deadline);
        } else if used_outside.contains(&device.id) {
            kind.used_outside += 1;
        } else {
            kind.free.push(device);
        }
    }
    kinds
}

impl<'a> Kind<'a> {
    fn like(sample: &'a Device) -> Self {
        Self { sample, free: Vec::new(), held: Vec::new(), drained: 0, used_outside: 0, needed_at: None, scarce: false }
    }

    fn in_service(&self) -> u32 {
        (self.free.len() + self.held.len()) as u32
    }

    fn installed(&self) -> u32 {
        self.in_service() + self.drained + self.used_outside
    }

    /// Lowest first: what nobody else needs, slices, little memory, and then the tightest fit.
    fn cost(&self) -> impl Ord + use<> {
        let name = self.sample.kind.as_deref().unwrap_or_default().to_lowercase();
        let mut words = name.split(|letter: char| !letter.is_alphanumeric());
        let gigabytes = words.find_map(|word| word.strip_suffix("gb")?.parse::<u32>().ok());
        (self.needed_at.is_some(), self.scarce, !self.sample.is_slice(), gigabytes, self.free.len())
    }

    /// What stands between now and `gpus` free devices: how many are held with no time limit, and the last deadline
    /// of the rest. Lending cannot make either worse, so a reservation only ever moves to a better kind.
    fn outlook(&self, gpus: usize, now: Timestamp) -> (usize, Timestamp) {
        let lacking = gpus.saturating_sub(self.free.len());
        let mut deadlines: Vec<Timestamp> = self.held.iter().flatten().copied().collect();
        deadlines.sort_unstable();
        deadlines.truncate(lacking);
        (lacking - deadlines.len(), deadlines.last().copied().unwrap_or(now))
    }
}

impl<'a> Request<'a> {
    fn of(job: &'a Queued) -> Option<Self> {
        let gpus = job.resources.total_gpus();
        (gpus > 0).then_some(Self { gpus, gpu_type: job.resources.gpu_type.as_deref() })
    }

    fn accepts(self, kind: &Kind) -> bool {
        (self.gpus == 1 || !kind.sample.is_slice()) && self.gpu_type.is_none_or(|name| kind.sample.is_of_type(name))
    }

    fn fitting(self, kinds: &[Kind]) -> Result<Vec<usize>, Placement> {
        let fits = |&index: &usize| self.accepts(&kinds[index]) && kinds[index].in_service() >= self.gpus;
        let fitting: Vec<usize> = (0..kinds.len()).filter(fits).collect();
        if !fitting.is_empty() {
            return Ok(fitting);
        }
        let accepted = kinds.iter().filter(|kind| self.accepts(kind));
        let large_enough: Vec<&Kind> = accepted.clone().filter(|kind| kind.installed() >= self.gpus).collect();
        Err(if large_enough.is_empty() {
            let most = accepted.map(Kind::installed).max().unwrap_or(0);
            wait("no-such-gpus", &format!("{}, but the pool now has {most} that can work together", self.needs()))
        } else if large_enough.iter().any(|kind| kind.installed() - kind.drained >= self.gpus) {
            wait("used-outside", &self.explain_busy(&large_enough))
        } else {
            wait("drained", &self.explain_busy(&large_enough))
        })
    }

    fn needs(self) -> String {
        let gpus = count(self.gpus, "GPU");
        self.gpu_type.map_or_else(|| format!("needs {gpus}"), |name| format!("needs {gpus} of type {name}"))
    }

    fn explain_wait(self, fitting: &[&Kind], now: Timestamp) -> Placement {
        let enough_free = fitting.iter().filter(|kind| kind.free.len() >= self.gpus as usize);
        let Some(needed_at) = enough_free.filter_map(|kind| kind.needed_at).max() else {
            return wait("gpus", &self.explain_busy(fitting));
        };
        let reserved = format!("{}; the free ones are reserved for a larger job ahead of it", self.needs());
        match needed_at.since(now).as_secs() {
            0 => wait("reservation", &reserved),
            gap => wait("reservation", &format!("{reserved}; a time_limit under {gap} seconds would fit before that")),
        }
    }

    fn explain_busy(self, kinds: &[&Kind]) -> String {
        let sum = |part: fn(&Kind) -> u32| kinds.iter().map(|kind| part(kind)).sum::<u32>();
        let parts = [
            (sum(|kind| kind.held.len() as u32), "held by running jobs"),
            (sum(|kind| kind.drained), "drained"),
            (sum(|kind| kind.used_outside), "in use outside this service"),
        ];
        let parts = parts.iter().filter(|(number, _)| *number > 0).map(|(number, state)| format!("{number} {state}"));
        let one_model = if self.gpus > 1 && kinds.len() > 1 { " of one model" } else { "" };
        let (installed, parts) = (sum(|kind| kind.installed()), parts.collect::<Vec<_>>().join(", "));
        format!("{}{one_model}; {} of {installed} free ({parts})", self.needs(), sum(|kind| kind.free.len() as u32))
    }
}
