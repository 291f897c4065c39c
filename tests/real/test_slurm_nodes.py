"""Jobs that span the two nodes of a real Slurm, and what becomes of them when parts of the cluster fail."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from contract import WAIT_FOR_GO, Jobs, cause, processes_with, unique_seconds
from harness import bare_environment, wait_for, write_archive
from slurm_site import (
    IN_APPTAINER,
    MPI_ON_LOOPBACK,
    SIF,
    attempt_folders,
    config,
    live_jobs,
    no_slurm_job_is_left_behind,  # noqa: F401 (a fixture for every test)
    slurm,
    slurm_id,
    stopped,
    times_submitted,
)

COUNT_RUNS = 'echo once >>"runs-$TAOD_NODE_RANK"'


@pytest.fixture(scope="module")
def node_disk(tmp_path_factory):
    return tmp_path_factory.mktemp("node-disk")


@pytest.fixture(scope="module")
def server(start_module_server, trainer_python, node_disk):
    settings = {"env": {"NCCL_IB_HCA": "mlx5_0"}, "scratch": str(node_disk), "memory_mb_per_gpu": 2048}
    return start_module_server(config(**settings), env={"TAOD_PYTHON": trainer_python})


@pytest.fixture
def api(server):
    return (server if server.running else server.start()).api


@pytest.fixture
def jobs(api):
    return Jobs(api, {"gpus": 2, "nodes": 2})


def start_on_both(jobs, script, **fields):
    job, results = jobs.start(f"{COUNT_RUNS}; ready; {script}", **fields)
    jobs.api.wait_until(job, lambda _: jobs.api.log(job).count("ready in") == 2, "both nodes")
    return job, results


def runs(results):
    return [(results / f"runs-{rank}").read_text().count("once") for rank in range(2)]


def test_mpirun_around_taos_entrypoint_fails_with_a_recursive_call(tmp_path):
    """The script that users write for two nodes, and what they get."""
    (tmp_path / "by-hand.sh").write_text(f"""#!/bin/bash
#SBATCH --gres=gpu:2
#SBATCH -N 2
#SBATCH --ntasks-per-node=1
mpirun -np $SLURM_NTASKS singularity exec --no-privs --nv -B {os.environ["RIG_MPI_BINDS"]} {SIF} \\
    yolo_v4 train --gpus 2 -e spec.txt -r results -k nvidia_tao --multi-node
""")
    env = os.environ | MPI_ON_LOOPBACK | {"PATH": f"{os.environ['PATH']}:{os.environ['RIG_APPTAINER_BIN']}"}
    done = subprocess.run(["sbatch", "--wait", "--output=out", "by-hand.sh"], cwd=tmp_path, env=env)
    assert done.returncode != 0 and "mpirun does not support recursive calls" in (tmp_path / "out").read_text()


def test_the_same_entrypoint_submitted_as_yolo_v4_forms_one_world(start_server, tmp_path):
    # Nothing listens at this registry: the image is put into the cache, as at a site with no internet.
    settings = {"env": MPI_ON_LOOPBACK | {"SHOW_START_UP": "yes"}, "scratch": str(tmp_path)}
    # As Lmod does.
    settings["setup"] = [*IN_APPTAINER["setup"], "export BASH_ENV=/dev/null"]
    server = start_server(config('registry = "127.0.0.1:1"', **IN_APPTAINER | settings))
    api = server.api
    archive = write_archive(tmp_path / "kitti.tar.gz", {"images/0.png": b"", "labels/0.txt": b"car 0 0 0\n"})
    train, evaluation = (api.upload_dataset(name, archive, "object_detection", "kitti") for name in ("a", "b"))
    # The image has no converter, and its trainer reads no records.
    for dataset in (train, evaluation):
        owner = next(server.data_dir.glob(f"users/*/datasets/{dataset}")).parents[1]
        (owner / "dataset-outputs" / dataset / "derived" / "tfrecords").mkdir(parents=True)
    model = {"name": "m", "network": "yolo_v4", "train_datasets": [train], "eval_dataset": evaluation}
    model = api.post("/models", model | {"encryption_key": "nvidia_tao"})["id"]
    request = {"model": model, "action": "train", "gpus": 2, "nodes": 2, "pool": "hpc"}

    plan = api.post("/jobs", request, dry_run="true")
    assert "mlx5" not in str(plan) and "nvidia_tao" not in str(plan)
    image = Path(re.search(r"^image=(.*)$", plan["batch_script"], re.MULTILINE)[1])
    image.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SIF, image)

    job = api.wait_succeeded(api.submit(**request))
    assert sorted(re.findall(r"^.* rank \d of .*$", api.log(job), re.MULTILINE)) == [
        f"[node {rank // 2}] rank {rank} of 4 on n{rank // 2 + 1} with GPUs 0,1: sum 10" for rank in range(4)
    ]
    assert "[node 0] started up\n" in api.log(job) and "[node 1] started up\n" in api.log(job)
    assert api.log(job).count(f"datasets/{train} to {tmp_path}") == 2, "one copy for each node, not for each rank"
    refusal = api.request("POST", "/jobs", json=request | {"action": "evaluate", "gpus": 1, "after": job["id"]})
    assert refusal.status_code == 400 and "node" in refusal.json()["error"]["message"]


def test_the_doctor_trains_on_one_gpu_on_two_and_on_two_nodes(tmp_path, trainer_python):
    """On the stand-in for the driver, so gloo takes NCCL's place."""
    env = dict.fromkeys(["LD_LIBRARY_PATH", "PYTHONPATH"], os.environ["STAND_IN_DRIVER"])
    env |= MPI_ON_LOOPBACK | {"STAND_IN_CUDA": "12040", "STAND_IN_GPUS": "80,80,80,80"}
    (tmp_path / "taod.toml").write_text(config(f'python = "{trainer_python}"', env=env))
    command = [os.environ["TAOD_BIN"], "doctor", "--config", "taod.toml", "--data-dir", "data"]
    done = subprocess.run(command, cwd=tmp_path, env=bare_environment(tmp_path), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert re.findall(r"ok +training on (.*?):", done.stdout) == ["one GPU", "2 GPUs", "2 nodes"]


def test_digits_are_learnt_by_four_ranks_on_two_nodes_with_the_log_followed_live(api, digits, node_disk):
    spec = {"device": "cpu", "dataset": {"image_size": 32}, "train": {"num_epochs": 3}}
    job = api.submit(model=api.classification_model(digits), action="train", spec=spec, gpus=2, nodes=2)
    lines, state_at_first_rank = [], None
    with api.checked("GET", f"/jobs/{job['id']}/logs", params={"follow": "true"}, stream=True) as follow:
        for line in follow.iter_lines(chunk_size=None):
            lines.append(line.decode())
            if state_at_first_rank is None and b" of 4 on cpu" in line:
                state_at_first_rank = api.job(job)["state"]
                assert [str(node_disk) in spec.read_text() for spec in node_disk.glob("*/*spec.yaml")] == [True, True]
    job = api.wait_succeeded(job)
    assert state_at_first_rank in ("starting", "running")
    ranks = re.findall(r"\[node (\d)\] .*rank (\d) of 4 on cpu", "\n".join(lines))
    assert sorted(ranks) == [("0", "0"), ("0", "1"), ("1", "2"), ("1", "3")]
    accuracy = float(re.findall(r'"val_accuracy": ([\d.]+)', api.file(job, "status.json").decode())[-1])
    print(f"validation accuracy: {accuracy}")
    assert accuracy >= 0.95


def test_a_command_runs_once_on_each_node_with_one_rendezvous_and_its_own_gpus(api, jobs):
    show = (
        'echo "<$TAOD_NODE_RANK $(hostname) $MASTER_ADDR $NCCL_IB_HCA$SLURM_NTASKS> $MASTER_PORT $CUDA_VISIBLE_DEVICES"'
    )
    both = [start_on_both(jobs, f"{show}; {WAIT_FOR_GO}") for _ in range(2)]
    places = []
    for job, results in both:
        (results / "go").touch()
        lines = re.findall(r"^\[node (\d)\] <(.*)> (\d+) (\S+)$", api.log(api.wait_succeeded(job)), re.MULTILINE)
        assert sorted(line[:2] for line in lines) == [("0", "0 n1 n1 mlx5_0"), ("1", "1 n2 n1 mlx5_0")]
        [place] = {line[2:] for line in lines}
        places.append(place)
    assert places[0][0] != places[1][0] and [gpus for _, gpus in places] == ["0,1", "2,3"]


def test_one_ranks_failure_ends_the_job_with_its_exit_code(jobs):
    seconds = unique_seconds()
    other = f"trap '' TERM; (setsid sleep {seconds} &); touch go; sleep {seconds}"
    job = jobs.run(f'if [ "$TAOD_NODE_RANK" = 0 ]; then {other}; else {WAIT_FOR_GO}; exit 3; fi')
    assert (job["state"], job["exit_code"]) == ("failed", 3) and not cause(job).startswith("slurm")
    assert not processes_with(f"sleep {seconds}")


class TestScratch:
    @pytest.fixture
    def scratch(self, tmp_path):
        return tmp_path / "scratch"

    @staticmethod
    def start(start_server, tmp_path, **settings):
        server = start_server(config(**settings))
        archive = write_archive(tmp_path / "set.tar.gz", {"images_train/a/0.png": b"shared", "classes.txt": b"a\n"})
        return server, Jobs(server.api, {"nodes": 2, "datasets": {"set": server.api.upload_dataset("set", archive)}})

    @pytest.mark.parametrize("image", [None, SIF], ids=["process", "apptainer"])
    def test_each_node_reads_a_copy_of_its_own_that_goes_afterwards(self, start_server, tmp_path, scratch, image):
        setup = [*IN_APPTAINER["setup"], f"export LOCAL={scratch}"]
        server, jobs = self.start(start_server, tmp_path, **IN_APPTAINER | {"setup": setup}, scratch="$LOCAL/jobs")
        read = 'echo "read $(cat "$TAOD_DATASET_SET/images_train/a/0.png")"'
        job, results = start_on_both(jobs, f"{WAIT_FOR_GO}; {read}", image=image)
        copies = sorted(scratch.rglob("0.png"))
        assert len(copies) == 2
        for node, copy in enumerate(copies):
            copy.write_text(f"copy {node}")
        (results / "go").touch()
        log = server.api.log(server.api.wait_succeeded(job))
        assert "[node 0] read copy 0\n" in log and "[node 1] read copy 1\n" in log
        assert not list((scratch / "jobs").iterdir())

    def test_copies_go_however_the_job_is_stopped(self, start_server, tmp_path, scratch):
        server, jobs = self.start(start_server, tmp_path, scratch=str(scratch))
        ours, _ = start_on_both(jobs, "trap '' TERM; sleep 9999")
        slurms, _ = start_on_both(jobs, "sleep 9999")
        server.api.cancel(ours)
        slurm("scancel", slurm_id(server, slurms))
        assert [server.api.wait_ended(job)["state"] for job in (ours, slurms)] == ["canceled", "failed"]
        assert not list(scratch.iterdir())

    def test_a_disk_that_cannot_take_the_copy_is_named(self, start_server, tmp_path, scratch):
        scratch.write_text("a file")
        job = self.start(start_server, tmp_path, scratch=str(scratch))[1].run("true")
        assert (job["state"], cause(job)) == ("failed", "staging-failed") and str(scratch) in job["failure"]["evidence"]


class TestPyxis:
    """With the stand-in for Pyxis."""

    @pytest.fixture
    def jobs(self, start_server, tmp_path):
        for folder in ("scratch", "image"):
            (tmp_path / folder).mkdir()
        (tmp_path / "image/bashrc").write_text('export LD_LIBRARY_PATH="/compat:$LD_LIBRARY_PATH"\n')
        (tmp_path / "image/env").write_text("PYTORCH_VERSION=2.8\nLD_LIBRARY_PATH=/lib\nBASH_ENV=/image/bashrc\n")
        settings = config(
            setup=[f"export PATH={Path(__file__).parents[1]}/stand-ins/pyxis:$PATH MASTER_ADDR=n1-ib"],
            srun_args=["--container-image={image}", "--container-mounts={mounts}"],
            binds=[f"{tmp_path}/scratch:{tmp_path}/scratch", f"{tmp_path}/image:/image"],
            scratch=f"{tmp_path}/scratch",
        )
        return Jobs(start_server(settings).api, {"image": f"{tmp_path}/image/env"})

    def test_a_program_starts_its_own_ranks_after_the_images_start_up(self, jobs):
        show = 'echo "<$PYTORCH_VERSION [$RANK$LOCAL_RANK$WORLD_SIZE] $MASTER_ADDR $LD_LIBRARY_PATH>"'
        log = jobs.api.log(jobs.api.wait_succeeded(jobs.submit(show, gpus=2, nodes=2)))
        assert re.findall("<.*>", log) == ["<2.8 [] n1-ib /compat:/lib>"] * 2

    def test_a_job_leaves_its_neighbours_copy_alone(self, jobs, tmp_path):
        archive = write_archive(tmp_path / "set.tar.gz", {"images/0.png": b"kept\n"})
        datasets = {"set": jobs.api.upload_dataset("set", archive, format="raw")}
        read = 'echo "$TAOD_DATASET_SET"; cat "$TAOD_DATASET_SET/images/0.png"'
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}; {read}", datasets=datasets)
        jobs.api.wait_succeeded(jobs.submit("true"))
        (results / "go").touch()
        assert re.search(f"^{tmp_path}/scratch/.*\nkept$", jobs.api.log(jobs.api.wait_succeeded(job)), re.MULTILINE)


def test_what_a_crashed_node_left_goes_with_the_next_job(server, jobs, node_disk):
    (node_disk / "taod-old").mkdir()
    (node_disk / "taod-old/attempt").symlink_to(server.data_dir / "jobs/old/attempt-1")
    assert jobs.run("true")["state"] == "succeeded" and not (node_disk / "taod-old").exists()


def test_a_completed_job_waits_for_an_exit_record_that_shows_late(server, api, jobs):
    job, results = jobs.start(f"ready; {WAIT_FOR_GO}", nodes=1)
    [folder] = attempt_folders(server, job)
    server.kill()
    (results / "go").touch()
    wait_for(lambda: not live_jobs(), "the job to end")
    (folder / "exit").rename(folder / "hidden")
    server.start()
    api.wait_until(job, lambda _: "its exit record" in str(api.get(f"/jobs/{job['id']}/events")), "the wait")
    (folder / "hidden").rename(folder / "exit")
    api.wait_succeeded(job)


def test_killing_the_server_disturbs_nothing(server, api, jobs):
    job, results = start_on_both(jobs, 'i=0; until [ -e go ]; do echo "line $((i += 1))"; sleep 0.02; done')
    for _ in range(3):
        length = len(api.log(job))
        api.wait_until(job, lambda _, length=length: len(api.log(job)) > length, "more of the log")
        server.restart()
    (results / "go").touch()
    log = api.log(api.wait_succeeded(job))
    for node in range(2):
        numbers = [int(number) for number in re.findall(rf"^\[node {node}\] line (\d+)$", log, re.MULTILINE)]
        assert numbers and numbers == list(range(1, len(numbers) + 1))
    assert runs(results) == [1, 1] and not live_jobs()
    assert times_submitted(*attempt_folders(server, job)) == 1


def test_an_unreachable_controller_is_shown_and_changes_nothing(api, jobs, node_disk, tmp_path):
    dataset = api.upload_dataset("set", write_archive(tmp_path / "set.tar.gz", {"images/0.png": b""}), format="raw")
    ending, results = start_on_both(jobs, f"{WAIT_FOR_GO}; echo during the outage; exit 4", datasets={"set": dataset})
    lasting, lasting_results = start_on_both(jobs, WAIT_FOR_GO)
    pending = jobs.submit(COUNT_RUNS)
    api.wait_until(pending, lambda job: "(Resources)" in str(job["waiting"]), "Slurm's reason")
    with stopped("controller"):
        wait_for(lambda: "Slurm is unreachable" in str(api.get("/pools")), "the pool's health")
        (results / "go").touch()
        late = jobs.submit(COUNT_RUNS)
        for job in (pending, late):
            api.wait_until(job, lambda job: "Slurm is unreachable" in str(job["waiting"]), "the reason")
        api.wait_log(ending, "during the outage")
        assert [api.job(job)["state"] for job in (ending, lasting)] == ["running", "running"]
    ending = api.wait_ended(ending)
    assert (ending["state"], ending["exit_code"]) == ("failed", 4) and not cause(ending).startswith("slurm")
    (lasting_results / "go").touch()
    for job in (lasting, pending, late):
        api.wait_succeeded(job)
        assert [api.file(job, f"runs-{rank}") for rank in range(2)] == [b"once\n"] * 2
    assert "unreachable" not in str(api.get("/pools")) and not live_jobs() and not list(node_disk.iterdir())


def test_a_node_failure_fails_the_job_or_starts_another_attempt(server, api, jobs):
    """Slurm's own time limit is tested alongside, since both wait for Slurm's slow timers."""
    resume = "[ -e saved-$TAOD_NODE_RANK ] && echo resumed && exit; touch saved-$TAOD_NODE_RANK; sleep 9999"
    retried, results = start_on_both(jobs, resume, retries=1, gpus=1)
    wait_for(lambda: len(list(results.glob("saved-*"))) == 2, "both checkpoints")
    failed, _ = start_on_both(jobs, "sleep 9999", retries=0, gpus=1)
    noticing, noticing_results = start_on_both(jobs, f"{WAIT_FOR_GO}; exit 1", retries=0, gpus=1)
    with stopped("n2"):
        (noticing_results / "go").touch()
        late, _ = jobs.start("trap 'exit 0' TERM; ready; sleep 9999 & wait", nodes=1, gpus=1, retries=1)
        slurm("scontrol", "update", f"JobId={slurm_id(server, late)}", "EndTime=now+1")
        failed, late = api.wait_ended(failed), api.wait_ended(late)
        assert (failed["state"], cause(failed)) == ("failed", "slurm-node-fail")
        assert cause(api.wait_ended(noticing)) == "slurm-node-fail"
        assert (late["state"], cause(late)) == ("failed", "slurm-time-limit")
        api.wait_until(retried, lambda job: "down, drained" in str(job["waiting"]), "the wait for the node")
    log = api.log(api.wait_succeeded(retried))
    assert log.count("resumed\n") == 2 and runs(results) == [2, 2] and not live_jobs()
    assert [times_submitted(folder) for folder in attempt_folders(server, retried)] == [1, 1]


def test_a_preempted_job_saves_and_goes_on_in_a_new_attempt(server, api, jobs):
    save = "trap 'touch saved-$TAOD_NODE_RANK; exit 0' TERM; [ ! -e saved-$TAOD_NODE_RANK ] || exit 0"
    retried, results = jobs.start(f"{COUNT_RUNS}; {save}; ready; sleep 9999 & wait", retries=1)
    api.wait_until(retried, lambda _: api.log(retried).count("ready in") == 2, "both nodes")
    failed, _ = start_on_both(jobs, "sleep 9999", retries=0)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--gres=gpu:4", "-o/dev/null", "--wrap=true")
    failed = api.wait_ended(failed)
    assert (failed["state"], cause(failed)) == ("failed", "slurm-preempted")
    api.wait_succeeded(retried)
    assert runs(results) == [2, 2] and "slurm-preempted" in str(api.get(f"/jobs/{retried['id']}/events"))
