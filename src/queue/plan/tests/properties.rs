//! What holds for every plan, checked on seeded random pools.

use std::collections::HashSet;

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use super::{
    simulation::{Arrival, simulate},
    *,
};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}

fn any_resources() -> impl Strategy<Value = Resources> {
    let gpu_type = option::weighted(0.3, select(&["a100", "t4", "1g.10gb"][..]));
    (select(&[0, 1, 1, 1, 2, 2, 3, 4][..]), gpu_type, option::of(1..5u64)).prop_map(|(number, gpu_type, hours)| {
        let time_limit = hours.map(|hours| Duration::from_secs(hours * HOUR));
        Resources { gpu_type: gpu_type.map(String::from), time_limit, ..gpus(number) }
    })
}

/// A mixed machine with some jobs running, some devices out of service, limits and a queue.
fn any_world() -> impl Strategy<Value = World> {
    let jobs = |most| vec((0..4u32, any_resources(), -1..2i64), 0..most);
    let shares = vec((0.0..1e4, option::weighted(0.3, 0..6u32)), 4);
    ((0..9usize, 0..5usize, 0..4usize), jobs(6), jobs(20), shares, vec(0..30usize, 0..3)).prop_map(
        |((a100s, t4s, slices), running, queued, shares, out_of_service)| {
            let mut world = World::new(machine(&[("A100", a100s), ("T4", t4s), ("1g.10gb", slices)], 2));
            for (owner, resources, _) in running {
                world.submit(owner, resources.clone());
                if let Placement::Start(devices) = &world.plan()[0].placement {
                    world.run(owner, resources, &devices.iter().map(|device| device.id.as_str()).collect::<Vec<_>>());
                }
                world.queued.clear();
            }
            for (owner, resources, priority) in queued {
                world.submit(owner, resources).priority = priority;
            }
            for (owner, (seconds, limit)) in (0..).zip(shares) {
                (world.share(owner).recent_gpu_seconds, world.share(owner).gpu_limit) = (seconds, limit);
            }
            let Capacity::Host { used_outside, .. } = &mut world.capacity else { unreachable!() };
            for (list, index) in [&mut world.drained, used_outside].into_iter().zip(out_of_service) {
                list.push(index.to_string());
            }
            world
        },
    )
}

impl World {
    /// Calls `check` with each decision and the world as that decision finds it.
    fn replay(mut self, mut check: impl FnMut(&World, &Queued, &Placement)) {
        for decision in self.plan() {
            let job = self.queued[job_number(decision.job)].clone();
            check(&self, &job, &decision.placement);
            if let Placement::Start(devices) = &decision.placement {
                let ids: Vec<&str> = devices.iter().map(|device| device.id.as_str()).collect();
                self.run(job.user.0.as_u128() as u32, job.resources, &ids);
            }
        }
    }

    fn is_free(&self, device: &Device) -> bool {
        let Capacity::Host { used_outside, .. } = &self.capacity else { unreachable!() };
        let held = self.live.iter().flat_map(|live| &live.devices);
        !held.chain(&self.drained).chain(used_outside).any(|id| *id == device.id)
    }

    /// Every kind that suits the job, with its devices that pass `filter`.
    fn suiting(&self, job: &Queued, filter: impl Fn(&Device) -> bool) -> HashMap<String, u32> {
        let Capacity::Host { devices, .. } = &self.capacity else { unreachable!() };
        let mut kinds = HashMap::new();
        for device in devices.iter().filter(|device| suits(device, &job.resources) && filter(device)) {
            *kinds.entry(device.kind.clone().unwrap()).or_default() += 1;
        }
        kinds.retain(|_, number| *number >= job.resources.gpus);
        kinds
    }

    fn quota_left(&self, job: &Queued) -> u32 {
        let share = self.shares[&job.user];
        share.gpu_limit.unwrap_or(u32::MAX).saturating_sub(share.gpus_in_use)
    }

    /// The first moment with enough devices for the job, if every attempt runs to its time limit.
    fn promised_start(&self, job: &Queued) -> Option<Timestamp> {
        let now = at(self.now);
        let moments = self.live.iter().filter_map(|live| live.deadline(now)).chain([now]);
        let has_room = |&moment: &Timestamp| {
            let mut then = self.clone();
            then.live.retain(|live| live.deadline(now).is_none_or(|end| end > moment));
            !then.suiting(job, |device| then.is_free(device)).is_empty()
        };
        moments.filter(has_room).min()
    }
}

fn suits(device: &Device, resources: &Resources) -> bool {
    resources.gpu_type.as_ref().is_none_or(|name| device.is_of_type(name))
        && (resources.gpus == 1 || !device.is_slice())
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn every_job_gets_one_decision_in_priority_order_however_the_queue_is_listed(mut world in any_world()) {
        let decisions = world.plan();
        let jobs: Vec<&Queued> = decisions.iter().map(|decision| &world.queued[job_number(decision.job)]).collect();
        prop_assert_eq!(jobs.len(), world.queued.len());
        prop_assert_eq!(jobs.iter().map(|job| job.job).collect::<HashSet<_>>().len(), jobs.len());
        prop_assert!(jobs.is_sorted_by_key(|job| -job.priority));
        world.queued.reverse();
        prop_assert_eq!(world.plan(), decisions);
    }

    #[test]
    fn no_device_is_given_twice_and_no_limit_is_passed(world in any_world()) {
        world.replay(|world, job, placement| {
            let Placement::Start(devices) = placement else { return };
            assert_eq!(devices.iter().map(|device| &device.id).collect::<HashSet<_>>().len(), job.resources.gpus as usize);
            assert!(devices.iter().all(|device| world.is_free(device) && suits(device, &job.resources)));
            assert!(devices.iter().all(|device| device.kind == devices[0].kind));
            assert!(job.resources.gpus <= world.quota_left(job));
            assert!(job.resources.gpus > 0 || world.live.iter().filter(|live| live.resources.gpus == 0).count() < 2);
        });
    }

    #[test]
    fn no_later_job_delays_the_first_that_waits_for_gpus(world in any_world()) {
        let mut first: Option<(Queued, Option<Timestamp>)> = None;
        let mut world = world;
        // One more job at the very end, so that the last real decision is checked too.
        world.submit(0, gpus(99)).priority = i64::MIN;
        world.replay(|world, job, placement| match (&first, placement) {
            (Some((first, Some(promise))), _) => assert!(world.promised_start(first).is_some_and(|start| start <= *promise)),
            (None, Placement::Wait { code: "gpus", .. }) => first = Some((job.clone(), world.promised_start(job))),
            _ => {}
        });
    }

    #[test]
    fn a_job_with_room_waits_only_where_it_could_harm_one_ahead(world in any_world()) {
        let mut ahead: Vec<(Queued, World)> = Vec::new();
        world.replay(|world, job, placement| {
            let Placement::Wait { code, .. } = placement else { return };
            let with_room = world.suiting(job, |device| world.is_free(device));
            let over_quota = job.resources.gpus > world.quota_left(job);
            match *code {
                "cpu-slots" => assert!(world.live.iter().filter(|live| live.resources.gpus == 0).count() >= 2),
                "quota" => assert!(over_quota || ahead.iter().any(|(other, _)| {
                    other.user == job.user && other.resources.gpus + job.resources.gpus > world.quota_left(job)
                })),
                "reservation" => for kind in with_room.keys() {
                    assert!(ahead.iter().any(|(other, then)| {
                        let wants_kind = then.suiting(other, |_| true).contains_key(kind);
                        let pinned = Queued { resources: typed(other.resources.gpus, kind), ..other.clone() };
                        wants_kind && then.promised_start(&pinned).is_none_or(|start| !ends_by(job, at(world.now), start))
                    }));
                },
                _ => assert!(with_room.is_empty(), "{code}"),
            }
            ahead.push((job.clone(), world.clone()));
        });
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Small jobs, the owner's own among them, keep the machine busy for two weeks. The one job must not have to
    /// wait for the stream to dry up.
    #[test]
    fn no_job_starves_behind_an_endless_stream(
        size in 1..=4u32,
        limit in option::of(4..6u32),
        pattern in vec((0..4u32, 1..3u32, 3 * HOUR..9 * HOUR, any::<bool>()), 1..12),
    ) {
        let mut world = World::new(machine(&[("A100", 4), ("1g.10gb", 1)], 1));
        world.share(0).gpu_limit = limit;
        let mut arrivals: Vec<Arrival> = (0..14 * 24).zip(pattern.iter().cycle()).map(|(hour, small)| {
            let &(owner, number, runs_for, has_limit) = small;
            let resources = if has_limit { limited(number, runs_for) } else { gpus(number) };
            Arrival { at: hour * HOUR, owner, resources, runs_for }
        }).collect();
        arrivals[10] = Arrival { at: 10 * HOUR, owner: 0, resources: typed(size, "a100"), runs_for: HOUR };
        let start = simulate(world, &arrivals, World::plan)[10];
        prop_assert!(start.is_some_and(|start| start < 7 * 24 * HOUR), "started at {:?}", start);
    }
}
