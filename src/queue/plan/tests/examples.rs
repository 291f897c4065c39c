use super::*;

impl World {
    fn order(&self) -> Vec<usize> {
        self.plan().iter().map(|decision| job_number(decision.job)).collect()
    }

    /// By job number: the devices given, or the code of the wait.
    fn outcomes(&self) -> Vec<String> {
        let mut decisions = self.plan();
        decisions.sort_by_key(|decision| decision.job);
        let show = |decision: Decision| match decision.placement {
            Placement::Start(devices) => {
                devices.iter().fold("start".into(), |text, device| format!("{text} {}", device.id))
            }
            Placement::Wait { code, .. } => code.to_owned(),
        };
        decisions.into_iter().map(show).collect()
    }

    fn reason(&self, number: usize) -> String {
        match self.plan().into_iter().find(|decision| decision.job == job_id(number)).unwrap().placement {
            Placement::Wait { reason, .. } => reason.to_string(),
            Placement::Start(_) => panic!("job {number} starts"),
        }
    }
}

fn a100s(number: usize) -> World {
    World::new(machine(&[("NVIDIA A100-SXM4-80GB", number)], 2))
}

#[test]
fn order_is_priority_then_share_then_age() {
    let mut world = a100s(1);
    world.share(1).recent_gpu_seconds = 0.5;
    world.share(4).recent_gpu_seconds = 1e6;
    for owner in [1, 2, 3] {
        world.submit(owner, gpus(1));
    }
    world.submit(4, gpus(1)).priority = 1;
    world.submit(5, gpus(1)).priority = -1;
    assert_eq!(world.order(), [3, 1, 2, 0, 4]);
}

#[test]
fn users_alternate_within_one_pass_and_down_the_queue() {
    for resources in [gpus(1), gpus(0)] {
        let mut world = a100s(2);
        for owner in [1, 1, 1, 2, 2, 2] {
            world.submit(owner, resources.clone());
        }
        assert_eq!(world.order(), [0, 3, 1, 4, 2, 5]);
    }
}

#[test]
fn a_heavy_users_job_comes_first_in_the_end() {
    let mut world = a100s(1);
    world.share(1).recent_gpu_seconds = (10 * HOUR) as f64;
    world.submit(1, gpus(1));
    world.submit(2, gpus(1));
    for (hours, order) in [(33, [1, 0]), (35, [0, 1])] {
        world.now = hours * HOUR;
        world.queued[1].submitted_at = at(world.now);
        assert_eq!(world.order(), order);
    }
}

#[test]
fn a_job_gets_one_kind_of_gpu_and_never_two_slices() {
    let mut world = World::new(machine(&[("T4", 1), ("A100", 2), ("1g.10gb", 4)], 1));
    world.submit(1, gpus(3));
    world.submit(1, typed(2, "1g.10gb"));
    world.submit(1, gpus(2));
    assert_eq!(world.outcomes(), ["no-such-gpus", "no-such-gpus", "start 1 2"]);
    assert_eq!(world.reason(0), "needs 3 GPUs, but the pool now has 2 that can work together");
}

#[test]
fn the_smallest_device_goes_first_unless_another_job_needs_it() {
    let mut world = World::new(machine(&[("A100-80GB", 1), ("A100-40GB", 1), ("3g.40gb", 1), ("1g.5gb", 1)], 1));
    for _ in 0..3 {
        world.submit(1, gpus(1));
    }
    assert_eq!(world.outcomes(), ["start MIG-3", "start MIG-2", "start 1"]);
    world.submit(1, typed(1, "1g.5gb"));
    assert_eq!(world.outcomes(), ["start MIG-2", "start 1", "start 0", "start MIG-3"]);
}

#[test]
fn a_large_job_reserves_and_only_short_jobs_backfill() {
    let mut world = a100s(4);
    world.run(9, limited(2, 600), &["0", "1"]);
    for resources in [gpus(4), gpus(1), limited(1, 601), limited(1, 600), gpus(0)] {
        world.submit(1, resources);
    }
    assert_eq!(world.outcomes(), ["gpus", "reservation", "reservation", "start 2", "start"]);
    assert_eq!(
        world.reason(0),
        "needs 4 GPUs; 2 of 4 free (2 held by running jobs); they are kept for this job as they come free"
    );
    assert!(world.reason(1).ends_with("a time_limit under 600 seconds would fit before that"));

    world.live[0].resources.time_limit = None;
    assert_eq!(world.outcomes()[3], "reservation", "the large job's turn may come at any moment");
}

#[test]
fn a_backlog_for_one_type_does_not_cost_its_owner_the_turn_for_another() {
    let mut world = World::new(machine(&[("A100", 2), ("T4", 1)], 1));
    world.run(9, gpus(1), &["0"]);
    for _ in 0..3 {
        world.submit(1, typed(2, "a100"));
    }
    world.submit(1, typed(1, "t4"));
    world.submit(2, typed(1, "t4"));
    assert_eq!(world.outcomes(), ["gpus", "gpus", "gpus", "start 2", "gpus"]);
}

#[test]
fn a_job_that_lacks_devices_in_service_reserves_nothing() {
    let mut world = a100s(4);
    world.drained = vec!["0".into()];
    let Capacity::Host { used_outside, .. } = &mut world.capacity else { unreachable!() };
    used_outside.push("1".into());
    for number in [4, 3, 2] {
        world.submit(1, gpus(number));
    }
    assert_eq!(world.outcomes(), ["drained", "used-outside", "start 2 3"]);
    assert_eq!(world.reason(0), "needs 4 GPUs; 2 of 4 free (1 drained, 1 in use outside this service)");
}

#[test]
fn jobs_without_gpus_share_the_cpu_slots() {
    let mut world = a100s(1);
    world.run(1, gpus(0), &[]);
    world.submit(1, gpus(0));
    world.submit(2, gpus(0));
    world.submit(1, gpus(1));
    assert_eq!(world.outcomes(), ["cpu-slots", "start", "start 0"]);
}

#[test]
fn a_quota_holds_back_its_user_alone_and_keeps_room_for_their_large_job() {
    let mut world = a100s(8);
    world.share(1).gpu_limit = Some(3);
    world.run(1, limited(1, 600), &["0"]);
    for resources in [gpus(4), gpus(3), gpus(1), limited(1, 60), gpus(0)] {
        world.submit(1, resources);
    }
    world.submit(2, gpus(1));
    assert_eq!(world.outcomes(), ["quota", "quota", "quota", "start 2", "start", "start 1"]);
    assert_eq!(world.reason(0), "needs 4 GPUs, but your quota is 3 GPUs; ask an admin to raise it");
    assert_eq!(world.reason(1), "needs 3 GPUs; your quota is 3 GPUs and your jobs hold 1");
    assert!(world.reason(2).ends_with("kept for an earlier job of yours"));
}

#[test]
fn an_unavailable_pool_gives_every_job_its_reason() {
    let mut world = a100s(1);
    world.unavailable = Some("pool `dgx` is drained".into());
    world.submit(1, gpus(0));
    assert_eq!((world.outcomes(), world.reason(0)), (vec!["pool".into()], "pool `dgx` is drained".into()));
}

#[test]
fn a_cluster_is_handed_a_few_jobs_of_each_lane_in_fair_order() {
    let mut world = World::new(Capacity::Cluster { max_pending: 2, gpus: Default::default() });
    world.run(1, gpus(1), &[]);
    world.run(1, gpus(1), &[]).pending = true;
    world.share(3).gpu_limit = Some(8);
    world.submit(1, gpus(1));
    world.submit(2, gpus(1));
    world.submit(1, gpus(0));
    world.submit(3, Resources { nodes: 2, ..typed(8, "h100") });
    assert_eq!(world.outcomes(), ["backlog", "start", "start", "quota"]);
}

#[test]
fn ten_thousand_waiting_jobs_share_a_few_reasons() {
    let mut world = a100s(8);
    for number in 0..10_000 {
        world.submit(number % 50, gpus(number % 3));
    }
    let decisions = world.plan();
    let texts = decisions.iter().filter_map(|decision| match &decision.placement {
        Placement::Wait { reason, .. } => Some(reason.as_ptr()),
        Placement::Start(_) => None,
    });
    assert_eq!(decisions.len(), 10_000);
    assert!(texts.collect::<std::collections::HashSet<_>>().len() < 10);
}
