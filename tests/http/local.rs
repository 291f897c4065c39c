//! A local pool's GPUs, and its jobs through crashes. `nvidia-smi` is a stand-in that replays files.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const DISCOVERING_POOL: &str = "[pools.dgx]\nruntime = 'process'";

/// A DGX whose GPUs 2, 3 and 5 each offer a slice, and whose GPU 4 is in MIG mode with none.
const MIG_MACHINE: &str = "\
GPU 2: A100-SXM4-40GB (UUID: GPU-2)
  MIG 3g.20gb Device 0: (UUID: MIG-GPU-2/1/0)
GPU 3: A100-SXM4-40GB (UUID: GPU-3)
  MIG 3g.20gb Device 1: (UUID: MIG-GPU-3/2/0)
GPU 4: A100-SXM4-40GB (UUID: GPU-4)
GPU 5: A100-SXM4-40GB (UUID: GPU-5)
  MIG 2g.10gb Device 1: (UUID: MIG-GPU-5/2/0)
";

const TWO_CARDS: &str = "GPU 0: Tesla T4 (UUID: GPU-a)\nGPU 1: Tesla T4 (UUID: GPU-b)\n";

async fn machine(answers: &[(&str, &str)]) -> Server {
    start_on(Site::new(DISCOVERING_POOL).await, answers).await
}

/// Each answer is a file in the test's folder: `list`, `modes`, `apps`, `loads` or `report`.
async fn start_on(site: Site, answers: &[(&str, &str)]) -> Server {
    let replay = r#"#!/bin/sh
        case $1 in -L) f=list ;; *mig.mode*) f=modes ;; *-apps=*) f=apps ;; --query-gpu=*) f=loads ;; -q) f=report ;; esac
        if dead=$(grep Unable "$HOME/list"); then
            case $* in -L) cat "$HOME/list" ;; *' -i '*) grep "^$4" "$HOME/$f"; exit 0 ;; *) echo "$dead" ;; esac
            exit 255
        fi
        exec cat "$HOME/$f""#;
    site.install("nvidia-smi", replay);
    for (name, text) in [("modes", ""), ("apps", "")].iter().chain(answers) {
        fs::write(site.path(name), text).unwrap();
    }
    site.start().await
}

async fn devices_in_state(server: &Server, state: &str) -> Vec<String> {
    let pools = server.get("pools").await.json();
    let devices = pools["pools"][0]["devices"].as_array().unwrap();
    devices.iter().filter(|device| device["state"] == state).map(|device| id(device).to_owned()).collect()
}

async fn waits_for_an_outside_process(server: &Server, job: &Value) {
    let waits = async || server.job(job).await["waiting"]["reason"].as_str()?.contains("outside").then_some(());
    eventually("the job to blame an outside process", waits).await;
}

#[tokio::test]
async fn three_slices_are_refused_to_one_job_and_serve_three_together() {
    let server = machine(&[("list", MIG_MACHINE), ("modes", "GPU-4, Enabled\n")]).await;
    let choices = ["several MIG slices", "1 x 2g.10gb, 2 x 3g.20gb", "one job for each slice"];
    server.post("jobs", server.gated("go", 3)).await.refused(400, &choices);
    let unknown_type = with(server.gated("go", 1), json!({"gpu_type": "a100"}));
    server.post("jobs", unknown_type).await.refused(400, &["no GPU of type `a100`"]);

    let request = with(script(&format!("echo $CUDA_VISIBLE_DEVICES; {}", server.gate("go"))), json!({"gpus": 1}));
    let mut jobs = vec![server.submit(with(request.clone(), json!({"gpu_type": "2g.10gb"}))).await];
    server.reaches(&jobs[0], "running").await;
    for _ in 0..2 {
        jobs.push(server.submit(request.clone()).await);
    }
    for job in &jobs {
        server.reaches(job, "running").await;
    }
    assert!(devices_in_state(&server, "free").await.is_empty());
    server.open("go");
    let mut seen = Vec::new();
    for job in &jobs {
        server.reaches(job, "succeeded").await;
        seen.push(server.log(job).await);
    }
    seen[1..].sort();
    assert_eq!(seen, ["MIG-GPU-5/2/0\n", "MIG-GPU-2/1/0\n", "MIG-GPU-3/2/0\n"]);
}

#[tokio::test]
async fn a_gpu_that_an_outside_process_uses_is_skipped_until_it_ends() {
    let server = machine(&[("list", TWO_CARDS), ("apps", "GPU-a, 4242, 9100 MiB, /usr/bin/python3\n")]).await;
    let first = server.reaches(&server.submit(server.gated("go", 1)).await, "running").await;
    assert_eq!(first["devices"], json!(["GPU-b"]));
    let second = server.submit(server.gated("go", 1)).await;
    waits_for_an_outside_process(&server, &second).await;
    assert_eq!(devices_in_state(&server, "outside").await, ["GPU-a"]);
    let named_to = async |user: &Client| user.get("pools/dgx").await.json()["devices"][0]["processes"].take();
    assert_eq!(named_to(&server).await, "python3 (pid 4242, 9100 MiB)");
    assert_eq!(named_to(&server.new_user("ana", json!({})).await).await, Value::Null);

    // Now only the first job's own process is left.
    fs::write(server.site.path("apps"), "GPU-b, 4243\n").unwrap();
    assert_eq!(server.reaches(&second, "running").await["devices"], json!(["GPU-a"]));
    assert_eq!(devices_in_state(&server, "held").await, ["GPU-a", "GPU-b"]);
}

#[tokio::test]
async fn a_desktops_gpu_is_handed_out() {
    let apps = "GPU-a, 2301, 486 MiB, /usr/libexec/gnome-remote-desktop-daemon\n";
    let loads = "GPU-a, 7 %, 1380 MiB, 15360 MiB, Default\n";
    let server = machine(&[("list", TWO_CARDS), ("apps", apps), ("loads", loads)]).await;
    server.run(with(script("true"), json!({"gpus": 2}))).await;
}

#[tokio::test]
async fn a_server_hands_out_only_the_gpus_that_it_was_given() {
    let site = Site::new(DISCOVERING_POOL).await.env("CUDA_VISIBLE_DEVICES", 1);
    let server = start_on(site, &[("list", TWO_CARDS)]).await;
    let job = server.run(with(script("echo $CUDA_VISIBLE_DEVICES"), json!({"gpus": 1}))).await;
    assert_eq!(server.log(&job).await, "GPU-b\n");
    server.post("jobs", server.gated("go", 2)).await.refused(400, &["has 1", "CUDA_VISIBLE_DEVICES"]);
}

#[tokio::test]
async fn a_dead_gpu_leaves_the_others_in_service_and_watched() {
    let list = format!("{TWO_CARDS}Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error\n");
    let server = machine(&[("list", &list), ("apps", "GPU-a, 4242, 9100 MiB, python3\n")]).await;
    assert_eq!(server.run(with(script("true"), json!({"gpus": 1}))).await["state"], "succeeded");
    assert_eq!(devices_in_state(&server, "outside").await, ["GPU-a"]);
    server.post("jobs", server.gated("go", 3)).await.refused(400, &["has 2", "0000:3B:00.0"]);
}

#[tokio::test]
async fn a_gpu_in_two_pools_is_held_and_drained_in_both() {
    let site = Site::new(&format!("{DISCOVERING_POOL}\n[pools.other]\nruntime = 'process'\ngpus = [0]")).await;
    let server = start_on(site, &[("list", "GPU 0: Tesla T4 (UUID: GPU-a)")]).await;
    let submit = async |pool: &str, gate: &str| server.submit(with(server.gated(gate, 1), json!({"pool": pool}))).await;
    let waits = async |job: &Value, words: &str| {
        eventually(words, async || server.job(job).await["waiting"]["reason"].as_str()?.contains(words).then_some(()))
            .await;
    };
    let first = server.reaches(&submit("other", "first").await, "running").await;
    let second = submit("dgx", "second").await;
    waits(&second, "1 held by running jobs").await;
    assert_eq!(server.get("pools/dgx").await.json()["devices"][0]["job"], first["id"]);

    server.post("pools/other/drain", json!({"device": "0"})).await.json();
    server.open("first");
    server.reaches(&first, "succeeded").await;
    waits(&second, "1 drained").await;
    server.post("pools/dgx/undrain", json!({"device": "GPU-a"})).await.json();
    server.reaches(&second, "running").await;
    assert_eq!(server.get("pools/other").await.json()["devices"][0]["state"], "held");
}

#[tokio::test]
async fn a_large_job_is_not_starved_by_a_pool_that_shares_its_gpus() {
    let site = Site::new(&format!("{DISCOVERING_POOL}\n[pools.other]\nruntime = 'process'\ngpus = [0, 1]")).await;
    let server = start_on(site, &[("list", TWO_CARDS)]).await;
    let submit =
        async |pool: &str, gate: &str, gpus| server.submit(with(server.gated(gate, gpus), json!({"pool": pool}))).await;
    server.reaches(&submit("other", "first", 1).await, "running").await;
    let large = submit("dgx", "large", 2).await;
    let is_kept = async || server.job(&large).await["waiting"]["reason"].as_str()?.contains("kept").then_some(());
    eventually("the reservation", is_kept).await;
    let small = submit("other", "small", 1).await;
    assert!(server.job(&small).await["waiting"]["reason"].as_str().unwrap().contains("pool `dgx`"));
    server.open("first");
    server.reaches(&large, "running").await;
    assert_eq!(server.get("pools/other").await.json()["gpus_in_use"], 2);
    server.open("large");
    server.reaches(&small, "running").await;
}

#[tokio::test]
async fn a_gpu_stays_held_or_drained_when_the_configuration_names_it_otherwise() {
    let list = format!("{TWO_CARDS}GPU 2: Tesla T4 (UUID: GPU-c)");
    let site = Site::new(&format!("{DISCOVERING_POOL}\ngpus = [0, 1]")).await;
    let mut server = start_on(site, &[("list", &list)]).await;
    server.reaches(&server.submit(server.gated("go", 1)).await, "running").await;
    server.post("pools/dgx/drain", json!({"device": "1"})).await.json();
    fs::write(server.site.path("taod.toml"), DISCOVERING_POOL).unwrap();
    server.restart().await;
    assert_eq!(
        server.reaches(&server.submit(server.gated("go", 1)).await, "running").await["devices"],
        json!(["GPU-c"])
    );
    assert_eq!(devices_in_state(&server, "held").await, ["GPU-a", "GPU-c"]);
    assert_eq!(devices_in_state(&server, "drained").await, ["GPU-b"]);
}

#[tokio::test]
async fn an_outside_process_on_a_slice_takes_only_that_slice() {
    let list = "GPU 0: NVIDIA H100 (UUID: GPU-a)
        MIG 1g.10gb     Device  0: (UUID: MIG-a)
        MIG 1g.10gb     Device  1: (UUID: MIG-b)";
    let instance = |id| format!("<gpu_instance_id>{id}</gpu_instance_id><compute_instance_id>0</compute_instance_id>");
    let (first, second) = (instance(7), instance(8));
    let report = format!(
        "<gpu id=\"0\"><mig_device><index>0</index>{first}</mig_device><mig_device><index>1</index>{second}</mig_device>
        <uuid>GPU-a</uuid><process_info>{first}<pid>4242</pid></process_info></gpu>"
    );
    let server = machine(&[("list", list), ("apps", "GPU-a, 4242\n"), ("report", &report)]).await;
    let job = server.reaches(&server.submit(server.gated("go", 1)).await, "running").await;
    assert_eq!(job["devices"], json!(["MIG-b"]));
    waits_for_an_outside_process(&server, &server.submit(server.gated("go", 1)).await).await;
}

#[tokio::test]
async fn a_broken_driver_is_named_and_jobs_without_a_gpu_still_run() {
    let site = Site::new(DISCOVERING_POOL).await;
    site.install("nvidia-smi", "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18");
    let server = site.start().await;
    server.post("jobs", server.gated("go", 1)).await.refused(400, &["Driver/library version mismatch"]);
    server.run(script("true")).await;
    assert!(server.get("pools/dgx").await.json()["health"]["problem"].as_str().unwrap().contains("mismatch"));
}

/// Starts a job that leaves a daemon and ignores TERM. Gives the pids of the daemon, the job and its supervisor.
async fn start_stubborn(server: &Server) -> (Value, Vec<i32>) {
    let text = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$ $PPID ready; exec sleep 600";
    let job = server.submit(with(script(text), json!({"gpus": 2}))).await;
    server.logs_line(&job, "ready").await;
    let pids: Vec<i32> = server.log(&job).await.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert_eq!(pids.iter().filter(|&&pid| runs(pid)).count(), 3);
    (job, pids)
}

fn runs(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn cancel_leaves_no_descendant_and_frees_the_gpus() {
    let server = Server::with_config("jobs.stop_grace_seconds = 1").await;
    let (job, pids) = start_stubborn(&server).await;
    server.steer(&job, "cancel").await.json();
    assert_eq!(server.reaches(&job, "canceled").await["exit_code"], 137);
    let events = server.get(&format!("jobs/{}/events", id(&job))).await.text();
    assert!(events.contains("`stop_grace`") && server.log(&job).await.contains("killed 1 s after TERM"), "{events}");
    assert!(!runs(pids[0]) && !runs(pids[1]));
    server.run(with(script("true"), json!({"gpus": 2}))).await;
}

#[tokio::test]
async fn a_job_whose_supervisor_is_killed_is_ended_before_it_is_called_lost() {
    for while_the_server_is_down in [false, true] {
        let mut server = Server::start().await;
        let (job, pids) = start_stubborn(&server).await;
        if while_the_server_is_down {
            server.kill();
        }
        kill_process(Pid::from_raw(pids[2]).unwrap(), Signal::KILL).unwrap();
        if while_the_server_is_down {
            server.restart().await;
        }
        assert_eq!(server.reaches(&job, "failed").await["failure"]["cause"], "lost");
        assert!(!runs(pids[0]) && !runs(pids[1]));
    }
}

#[tokio::test]
async fn kill_9_with_jobs_queued_starting_and_running_loses_none_and_repeats_none() {
    let mut server = Server::start().await;
    let counted = |rest: &str| script(&format!("echo $TAOD_JOB_ID >>\"$HOME/runs\"; echo began; {rest}"));
    let ending = format!("{}; echo ended; touch \"$HOME/ended\"; exit 7", server.gate("end"));
    let ends_meanwhile = server.submit(with(counted(&ending), json!({"gpus": 1}))).await;
    let mut jobs = vec![server.submit(with(counted(&server.gate("go")), json!({"gpus": 1}))).await];
    server.reaches(&ends_meanwhile, "running").await;
    server.reaches(&jobs[0], "running").await;
    jobs.push(server.submit(with(counted(""), json!({"gpus": 2}))).await);

    server.kill();
    server.open("end");
    eventually("the job to end", async || server.site.path("ended").exists().then_some(())).await;
    server.restart().await;
    assert_eq!(server.job(&jobs[1]).await["state"], "queued");

    // Each round's crash falls later in the launches; the test must pass wherever it falls.
    for round in 0..12 {
        for _ in 0..4 {
            jobs.push(server.submit(counted("")).await);
        }
        tokio::time::sleep(std::time::Duration::from_millis(round * 4)).await;
        server.restart().await;
    }
    server.open("go");
    for job in &jobs {
        server.reaches(job, "succeeded").await;
        assert_eq!(server.log(job).await, "began\n");
    }
    assert_eq!(server.reaches(&ends_meanwhile, "failed").await["exit_code"], 7);
    assert_eq!(server.log(&ends_meanwhile).await, "began\nended\n");

    let runs = fs::read_to_string(server.site.path("runs")).unwrap();
    assert_eq!(runs.lines().count(), jobs.len() + 1);
    assert!(jobs.iter().all(|job| runs.contains(id(job))));
}

#[tokio::test]
async fn jobs_that_run_together_have_ports_of_their_own() {
    let server = Server::start().await;
    let request = script(&format!("echo $MASTER_PORT; {}", server.gate("go")));
    let mut ports = std::collections::HashSet::new();
    for _ in 0..4 {
        let job = server.submit(request.clone()).await;
        server.logs_line(&job, "\n").await;
        assert!(ports.insert(server.log(&job).await.trim().parse::<u16>().unwrap()));
    }
}

#[tokio::test]
async fn a_hanging_nvidia_smi_holds_up_no_job() {
    let site = Site::new(DISCOVERING_POOL).await;
    let hang = r#"#!/bin/sh
        case $1 in
            -L) echo 'GPU 0: Tesla T4 (UUID: GPU-a)' ;;
            --query-compute-apps=*) while [ -e "$HOME/hang" ]; do echo $$ >"$HOME/hanging"; sleep 0.05; done ;;
        esac"#;
    site.install("nvidia-smi", hang);
    let server = site.start().await;
    server.open("hang");
    let hangs =
        async || server.get("pools").await.json().as_object().and(fs::metadata(server.site.path("hanging")).ok());
    eventually("a call that hangs", hangs).await;
    server.run(script("true")).await;
    server.run(with(script("true"), json!({"gpus": 1}))).await;
    assert!(server.site.path("hang").exists());
}

#[tokio::test]
async fn a_program_that_makes_the_output_non_blocking_does_not_do_so_for_the_others() {
    let server = Server::start().await;
    let steps = "echo a | dd oflag=nonblock status=none
        while grep -q '^flags:.*4...$' /proc/$$/fdinfo/1; do sleep 0.05; done; seq 1000000";
    assert!(server.log(&server.run(script(steps)).await).await.ends_with("\n1000000\n"));
}

#[tokio::test]
async fn a_results_folder_that_cannot_be_entered_is_named() {
    let server = Site::new("").await.bound_by_permissions().start().await;
    let job = server.run(script("chmod 0 .")).await;
    server.steer(&job, "resume").await.json();
    let failure = server.reaches(&job, "failed").await["failure"].take();
    assert!(failure["evidence"].as_str().unwrap().contains(id(&job)), "{failure}");
    server.delete(&format!("jobs/{}", id(&job))).await.json();
}
