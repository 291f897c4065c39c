//! A pool's loops, on a real store and a scripted executor. A call that hangs never returns, so no test is timed.

mod scripted;

use std::fs;

use self::scripted::{Call, POOL, Rig, eventually, exit};
use crate::{
    domain::lifecycle::State,
    executor::{Observation, Traits},
};

#[tokio::test]
async fn a_job_runs_once_frees_its_gpus_and_is_cleaned_up() {
    let rig = Rig::new(Traits::HOST, &[]).await;
    let (first, second) = (rig.submit(2).await, rig.submit(2).await);
    assert_eq!(rig.reaches(first, State::Running).await.status.devices, ["0", "1"]);
    assert_eq!(rig.job(second).await.status.state, State::Queued);
    rig.executor.show(first, exit(0));
    rig.reaches(first, State::Succeeded).await;
    rig.reaches(second, State::Running).await;
    rig.until("the cleaning up", |script| script.cleaned == [first]).await;
    assert_eq!(rig.executor.script.lock().started, [first, second]);
}

#[tokio::test]
async fn a_job_whose_folder_cannot_be_used_fails_by_its_path_and_the_next_runs() {
    for traits in [Traits::HOST, Traits::CLUSTER] {
        let rig = Rig::new(traits, &[]).await;
        rig.drain(true).await;
        let (first, second) = (rig.submit(1).await, rig.submit(1).await);
        let folder = rig.engine.layout.job_folder(first);
        fs::create_dir_all(folder.parent().unwrap()).unwrap();
        fs::write(&folder, "").unwrap();
        rig.drain(false).await;
        let failure = rig.reaches(first, State::Failed).await.status.failure.unwrap();
        assert_eq!(failure.cause, "staging-failed");
        assert!(failure.evidence.contains(folder.to_str().unwrap()), "{failure:?}");
        rig.reaches(second, State::Running).await;
    }
}

#[tokio::test]
async fn an_attempt_that_cannot_be_seen_or_stopped_keeps_its_gpu_and_holds_up_no_other() {
    let rig = Rig::new(Traits::HOST, &[]).await;
    let (unseen, other) = (rig.submit(1).await, rig.submit(1).await);
    rig.reaches(unseen, State::Running).await;
    rig.executor.show(unseen, Observation::Unknown("stale file handle".to_owned()));
    let note = eventually("a note", async || rig.job(unseen).await.status.note).await;
    assert_eq!((note.as_str(), rig.job(unseen).await.status.state), ("stale file handle", State::Running));

    rig.admin.jobs().cancel(unseen).await.unwrap();
    rig.executor.show(other, exit(0));
    let freed = rig.reaches(other, State::Succeeded).await.status.devices;
    assert_eq!(rig.reaches(rig.submit(1).await, State::Running).await.status.devices, freed);
    assert_eq!((rig.job(unseen).await.status.state, rig.problem().await), (State::Stopping, None));

    rig.executor.show(unseen, exit(143));
    rig.reaches(unseen, State::Canceled).await;
}

#[tokio::test]
async fn a_start_that_fails_for_one_job_alone_says_why_and_holds_up_no_other() {
    let rig = Rig::new(Traits::CLUSTER, &[]).await;
    rig.drain(true).await;
    let (first, second) = (rig.submit(0).await, rig.submit(0).await);
    rig.executor.script.lock().unwritable.insert(first);
    rig.drain(false).await;
    rig.reaches(second, State::Running).await;
    rig.waits_because(first, "cannot use its folder").await;
    assert_eq!(rig.problem().await, None);
    rig.executor.script.lock().unwritable.clear();
    rig.reaches(first, State::Running).await;
}

#[tokio::test]
async fn a_cluster_that_never_answers_queues_a_job_with_the_pools_reason() {
    let rig = Rig::new(Traits::CLUSTER, &[Call::Capacity, Call::Start, Call::Observe]).await;
    let job = rig.submit(1).await;
    rig.waits_because(job, "pool `local` has not reported its capacity yet").await;
    assert_eq!(rig.admin.pools().get(POOL).await.unwrap().queued, 1);
    rig.executor.hang(&[]);
    rig.reaches(job, State::Running).await;
}

#[tokio::test]
async fn jobs_start_and_stop_while_the_gpus_cannot_be_listed() {
    let rig = Rig::new(Traits::HOST, &[]).await;
    rig.reaches(rig.submit(1).await, State::Running).await;
    rig.executor.hang(&[Call::Capacity]);
    eventually("a question that hangs", async || {
        rig.problem().await;
        rig.executor.script.lock().hung.contains(&Call::Capacity).then_some(())
    })
    .await;
    for gpus in [0, 1] {
        let job = rig.submit(gpus).await;
        rig.reaches(job, State::Running).await;
        rig.admin.jobs().cancel(job).await.unwrap();
        rig.reaches(job, State::Canceled).await;
    }
}

#[tokio::test]
async fn a_gpu_that_was_taken_while_the_pool_was_idle_is_not_handed_out() {
    let rig = Rig::new(Traits::HOST, &[]).await;
    let capacity = &rig.engine.pools[POOL].capacity;
    capacity.current().await;
    eventually("the answer to go stale", async || (!capacity.peek().is_current).then_some(())).await;
    rig.executor.script.lock().used_outside.push("0".to_owned());
    assert_eq!(rig.reaches(rig.submit(1).await, State::Running).await.status.devices, ["1"]);
}

#[tokio::test]
async fn a_cleanup_that_hangs_holds_up_no_job() {
    let rig = Rig::new(Traits::HOST, &[Call::Cleanup]).await;
    for _ in 0..2 {
        let job = rig.submit(2).await;
        rig.reaches(job, State::Running).await;
        rig.executor.show(job, exit(0));
        rig.reaches(job, State::Succeeded).await;
        rig.until("a cleanup that hangs", |script| script.hung.contains(&Call::Cleanup)).await;
    }
}

#[tokio::test]
async fn a_start_that_hangs_holds_up_no_ending_and_a_job_canceled_behind_it_never_starts() {
    let rig = Rig::new(Traits::CLUSTER, &[]).await;
    let running = rig.submit(0).await;
    rig.reaches(running, State::Running).await;
    rig.executor.hang(&[Call::Start]);
    let (hung, behind) = (rig.submit(0).await, rig.submit(0).await);
    rig.until("a start that hangs", |script| script.hung.contains(&Call::Start)).await;
    rig.executor.show(running, exit(1));
    rig.reaches(running, State::Failed).await;

    eventually("its attempt", async || rig.job(behind).await.status.attempt).await;
    rig.admin.jobs().cancel(behind).await.unwrap();
    rig.reaches(behind, State::Canceled).await;
    rig.executor.hang(&[]);
    rig.reaches(rig.submit(0).await, State::Running).await;
    assert_eq!(rig.executor.script.lock().started[..2], [running, hung]);
    assert!(!rig.executor.script.lock().started.contains(&behind));
}

#[tokio::test]
async fn an_observation_that_hangs_holds_up_no_start() {
    let rig = Rig::new(Traits::CLUSTER, &[Call::Observe]).await;
    let first = rig.submit(0).await;
    rig.until("an observation that hangs", |script| script.hung.contains(&Call::Observe)).await;
    let second = rig.submit(0).await;
    rig.until("both starts", |script| script.started == [first, second]).await;
}

#[tokio::test]
async fn after_an_outage_a_cluster_gets_its_jobs_once_and_in_order() {
    let rig = Rig::new(Traits::CLUSTER, &[]).await;
    rig.executor.script.lock().down.insert(Call::Start);
    let mut jobs = Vec::new();
    for _ in 0..5 {
        jobs.push(rig.submit(0).await);
    }
    rig.waits_because(jobs[4], "unreachable: Start is down").await;
    rig.executor.script.lock().down.clear();
    rig.reaches(jobs[4], State::Running).await;
    eventually("the pool to be well", async || rig.problem().await.is_none().then_some(())).await;
    assert_eq!(rig.executor.script.lock().started, jobs);
}

#[tokio::test]
async fn a_backend_that_cannot_be_asked_changes_no_job() {
    let rig = Rig::new(Traits::CLUSTER, &[]).await;
    let job = rig.submit(0).await;
    let before = rig.reaches(job, State::Running).await.status;
    rig.executor.script.lock().down.insert(Call::Observe);
    assert_eq!(eventually("a problem", async || rig.problem().await).await, "Observe is down");
    assert_eq!(rig.job(job).await.status, before);
}

#[tokio::test]
async fn a_crash_between_the_commit_and_the_start_runs_the_same_attempt() {
    let mut rig = Rig::new(Traits::HOST, &[Call::Start]).await;
    let job = rig.submit(1).await;
    rig.until("a start that hangs", |script| script.hung.contains(&Call::Start)).await;
    rig.restart_workers().await;
    rig.executor.hang(&[]);
    assert_eq!(rig.reaches(job, State::Running).await.status.attempts, 1);
}

#[tokio::test]
async fn a_launch_never_makes_an_ancestors_missing_results_anew() {
    let rig = Rig::new(Traits::HOST, &[]).await;
    let mut line = Vec::new();
    for _ in 0..2 {
        let job = rig.submit_after(0, line.last().copied()).await;
        rig.reaches(job, State::Running).await;
        rig.executor.show(job, exit(0));
        line.push(rig.reaches(job, State::Succeeded).await.id);
    }
    let results = rig.engine.layout.results(&rig.job(line[0]).await);
    fs::remove_dir_all(&results).unwrap();
    rig.reaches(rig.submit_after(0, Some(line[1])).await, State::Running).await;
    assert!(!results.exists());
}
