//! The planner driven through time, against first come, first served.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::*;

/// How far back use counts.
const WINDOW: u64 = 24 * HOUR;

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: u64,
    pub owner: u32,
    pub resources: Resources,
    pub runs_for: u64,
}

/// When each job started. `arrivals` are in order of time.
pub fn simulate(mut world: World, arrivals: &[Arrival], policy: fn(&World) -> Vec<Decision>) -> Vec<Option<u64>> {
    let mut starts: Vec<Option<u64>> = vec![None; arrivals.len()];
    let mut ends: Vec<u64> = Vec::new();
    let mut arrived = 0;
    while let Some(now) = arrivals.get(arrived).map(|job| job.at).into_iter().chain(ends.iter().copied()).min() {
        world.now = now;
        while let Some(index) = ends.iter().position(|&end| end <= now) {
            ends.swap_remove(index);
            let ended = world.live.swap_remove(index);
            world.shares.get_mut(&ended.user).unwrap().gpus_in_use -= ended.resources.gpus;
        }
        while let Some(job) = arrivals.get(arrived).filter(|job| job.at <= now) {
            let queued = world.submit(job.owner, job.resources.clone());
            (queued.job, queued.submitted_at) = (job_id(arrived), at(now));
            arrived += 1;
        }
        world.shares.values_mut().for_each(|share| share.recent_gpu_seconds = 0.0);
        for (job, start) in arrivals.iter().zip(&starts).filter_map(|(job, start)| Some((job, (*start)?))) {
            let seconds = now.min(start + job.runs_for).saturating_sub(start.max(now.saturating_sub(WINDOW)));
            if seconds > 0 {
                world.share(job.owner).recent_gpu_seconds += (seconds * u64::from(job.resources.gpus)) as f64;
            }
        }
        for decision in policy(&world) {
            let Placement::Start(devices) = decision.placement else { continue };
            let job = &arrivals[job_number(decision.job)];
            let ids: Vec<&str> = devices.iter().map(|device| device.id.as_str()).collect();
            world.run(job.owner, job.resources.clone(), &ids);
            world.queued.retain(|queued| queued.job != decision.job);
            ends.push(now + job.runs_for);
            starts[job_number(decision.job)] = Some(now);
        }
    }
    starts
}

fn first_come_first_served(world: &World) -> Vec<Decision> {
    let Capacity::Host { devices, .. } = &world.capacity else { unreachable!() };
    let mut free = devices.iter().filter(|device| !world.live.iter().any(|live| live.devices.contains(&device.id)));
    let start = |job: &Queued| {
        let taken: Option<Vec<Device>> = (0..job.resources.gpus).map(|_| free.next().cloned()).collect();
        Some(Decision { job: job.job, placement: Placement::Start(taken?) })
    };
    world.queued.iter().map_while(start).collect()
}

/// User 0 queues 500 one-GPU jobs. Over the next day nine others submit ten jobs each, of 1 to 8 GPUs.
fn sweep_and_nine_others(seed: u64) -> Vec<Arrival> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut arrivals = Vec::new();
    for owner in std::iter::repeat_n(0, 500).chain((1..10).flat_map(|owner| [owner; 10])) {
        let (at, size) = match owner {
            0 => (0, 1),
            _ => (random.random_range(1..24 * HOUR), random.random_range(0..20)),
        };
        let number = match size {
            0..14 => 1,
            14..17 => 2,
            17..19 => 4,
            _ => 8,
        };
        let runs_for = random.random_range(600..HOUR);
        let resources = if random.random_bool(0.5) { limited(number, runs_for * 3 / 2) } else { gpus(number) };
        arrivals.push(Arrival { at, owner, resources, runs_for });
    }
    arrivals.sort_by_key(|job| job.at);
    arrivals
}

#[test]
fn one_users_sweep_does_not_hold_up_nine_others() {
    let measure = |name: &str, policy| {
        let (mut waits, mut busy, mut available) = (Vec::new(), 0, 0);
        for seed in 0..5 {
            let arrivals = sweep_and_nine_others(seed);
            let starts = simulate(World::new(machine(&[("A100", 8)], 1)), &arrivals, policy);
            let runs = || arrivals.iter().zip(starts.iter().map(|start| start.expect("every job runs")));
            waits.extend(runs().filter(|(job, _)| job.owner != 0).map(|(job, start)| start - job.at));
            busy += runs().map(|(job, _)| job.runs_for * u64::from(job.resources.gpus)).sum::<u64>();
            available += 8 * runs().map(|(job, start)| start + job.runs_for).max().unwrap();
        }
        waits.sort_unstable();
        let minutes = |percent: usize| waits[waits.len() * percent / 100] as f64 / 60.0;
        let (median, usage) = (minutes(50), 100.0 * busy as f64 / available as f64);
        println!("{name}: median wait {median:.1} min, 95th percentile {:.1} min, GPU use {usage:.1}%", minutes(95));
        (median, usage)
    };
    let (plain_wait, plain_use) = measure("first come, first served", first_come_first_served);
    let (fair_wait, fair_use) = measure("fair queue", World::plan);
    assert!(fair_wait * 10.0 <= plain_wait);
    assert!(fair_use >= plain_use - 5.0);
}
