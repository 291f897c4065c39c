"""A data folder on NFS. Every host's caches last an hour here, so whatever leans on their expiry fails."""

import itertools
import os
import shlex
import sqlite3
import subprocess
from pathlib import Path

import pytest

from contract import Jobs, cause
from harness import DEADLINE, Server, wait_for, write_archive
from slurm_site import config
from tao_site import STAND_INS, classification

RIGS = Path(os.environ["REAL"]) / "rigs"
SOURCE = Path(os.environ["REPO"]) / "src"
SHARED = Path("/run/shared")
NUMBERS = itertools.count()


def mount_command(folder, options="vers=4.2"):
    return [str(RIGS / "nfs.sh"), "mount", os.environ["NFS_RIG"], str(folder), f"actimeo=3600,{options}"]


def new_host(*options):
    """The export as a host sees it that has not looked at it before."""
    folder = Path(f"/run/host-{next(NUMBERS)}")
    subprocess.run(mount_command(folder, *options), check=True)
    return folder


@pytest.fixture(scope="module", autouse=True)
def no_write_leaves_its_host_by_itself():
    Path("/proc/sys/vm/dirty_writeback_centisecs").write_text("0")


@pytest.fixture(scope="module")
def server(start_module_server):
    subprocess.run(mount_command(SHARED), check=True)
    rig = Path(os.environ["WORK"]) / "slurm"
    env = os.environ | {"SLURM_RIG_NODE_SETUP": shlex.join(mount_command(SHARED))}
    subprocess.run([RIGS / "slurm.sh", "up", rig], env=env, check=True)
    settings = config(
        setup=[f'export PATH="$PATH:{STAND_INS}"', "test ! -e stop", "[ ! -p /run/gate ] || cat /run/gate"]
    )
    # The rig ends with the kernel.
    return start_module_server(settings, data_dir=SHARED / "data", env={"SLURM_CONF": rig / "slurm.conf"})


@pytest.fixture
def api(server):
    return server.api


@pytest.fixture
def gate():
    """A pipe off NFS. A job that reads it waits until the test writes to it."""
    path = Path(f"/run/gate-{next(NUMBERS)}")
    os.mkfifo(path)
    return path


def files(api, job):
    return {file["path"]: file["size"] for file in api.get(f"/jobs/{job['id']}/files")["files"]}


def test_the_rig_hides_a_new_file_from_a_host_that_looked_for_it():
    here, there = new_host(), new_host()
    assert not (here / "new").exists()
    (there / "new").touch()
    assert not (here / "new").exists() and (new_host() / "new").exists()


def test_the_unit_tests_that_need_two_hosts():
    env = {"TAOD_TEST_NFS_HOSTS": f"{new_host()}:{new_host()}"}
    done = subprocess.run([os.environ["UNIT_TESTS"], "--ignored", "on_nfs"], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " 0 passed" not in done.stdout, done.stdout + done.stderr


def test_a_jobs_log_progress_files_and_end_are_seen_as_they_come(api, gate):
    wait = f"read -r _ <{gate}"
    script = f"""
        mkdir deep; echo a >deep/grows; ready; {wait}
        echo '{{"epoch": 1, "kpi": {{"loss": 0.5}}}}' >line; echo b >>deep/grows; touch deep/new
        {{ cat line; echo written >&2; {wait}; }} | cat >status.json
    """
    job, _ = Jobs(api, {}).start(script)
    assert api.job(job)["progress"] is None and files(api, job) == {"deep/grows": 2}
    assert api.request("GET", f"/jobs/{job['id']}/files/deep/new").status_code == 404
    gate.write_text("\n")
    api.wait_log(job, "written\n")
    assert api.file(job, "deep/new") == b""
    # The program keeps that file open, as TAO's trainers do.
    assert api.wait_until(job, lambda job: job["progress"], "progress")["progress"]["metrics"] == {"loss": 0.5}
    assert files(api, job).items() >= {"deep/grows": 4, "deep/new": 0}.items()
    gate.write_text("\n")
    api.wait_succeeded(job)


def test_the_second_nodes_failure_gives_the_job_its_exit_code(api):
    script = "if [ $TAOD_NODE_RANK = 0 ]; then echo up >/run/up; exec sleep 9999; fi"
    job = Jobs(api, {"nodes": 2}).run(f"{script}; until [ -e /run/up ]; do sleep 1; done; echo last; exit 3")
    assert job["exit_code"] == 3 and cause(job) != "lost" and "[node 1] last\n" in api.log(job)


def test_a_child_takes_the_checkpoint_that_its_parent_wrote_last(api, tmp_path):
    archives = {
        split: write_archive(
            tmp_path / f"{split}.tgz", {name: text.encode() for name, text in classification(split).items()}
        )
        for split in ("train", "val", "test")
    }
    model = api.classification_model(archives, "classification_pyt")
    slowly = {"spec": {"train": {"num_epochs": 3}}, "env": {"STAND_IN_EPOCH_SECONDS": "1"}}
    train = api.submit(model=model, action="train", gpus=1, **slowly)
    evaluate = api.submit(model=model, action="evaluate", gpus=1, after=train["id"])
    # As a dashboard does, which leaves the folders' earlier states in the server's cache.
    api.wait_until(train, lambda job: files(api, job) and job["state"] == "succeeded", "its end")
    assert "train/model_epoch_003.pth\n" in api.log(api.wait_succeeded(evaluate))


def test_a_job_that_is_canceled_during_its_setup_never_runs(server, api, gate):
    gate = gate.rename("/run/gate")
    job = Jobs(api, {}).submit("touch /run/ran")
    with gate.open("w"):
        gate.unlink()
        api.cancel(job)
        wait_for(lambda: list((server.data_dir / "jobs" / job["id"]).glob("*/stop")), "the server's record")
    assert api.wait_ended(job)["state"] == "canceled" and not Path("/run/ran").exists()


def test_a_pod_learns_the_first_pods_address_and_its_log_is_live(tmp_path):
    """The wrapper by itself, as Kubernetes cannot run in this kernel."""
    parts = ["runtime/stop.sh", "runtime/copy.sh", "runtime/hold.sh", "executor/kubernetes/wrapper.sh"]
    wrapper = "".join((SOURCE / part).read_text() for part in parts)
    (tmp_path / "launch.sh").write_text(
        'set -- sh -c "echo met $taod_first_pod; until [ -e /run/met ]; do sleep 1; done"\n'
    )
    records = new_host() / "records"
    records.mkdir()

    def start(rank):
        script = wrapper.replace("/taod/records", f"{new_host()}/records").replace("/taod/launch", str(tmp_path))
        env = {"PATH": os.environ["PATH"], "JOB_COMPLETION_INDEX": str(rank), "TAOD_POD_IP": f"127.0.0.{rank + 1}"}
        command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script.replace("/taod/home", "/run")]
        return subprocess.Popen(command, env=env)

    def wait_log(rank, text):
        log = records / f"node-{rank}.log"
        wait_for(lambda: log.name in os.listdir(records) and text in log.read_text(), text)

    pods = [start(1)]
    wait_log(1, "waiting for the job's first pod")
    pods.append(start(0))
    for rank in range(2):
        wait_log(rank, "met 127.0.0.1\n")
    Path("/run/met").touch()
    assert [pod.wait(DEADLINE) for pod in pods] == [0, 0]


class TestStateFolder:
    CONFIG = '[pools.local]\nexecutor = "local"\nruntime = "process"\ngpus = []\n'

    def server_on(self, host, tmp_path, **options):
        server = Server(tmp_path / host.name, self.CONFIG, data_dir=tmp_path / "data", **options)
        server.state_dir = host / tmp_path.name
        return server

    def test_one_host_at_a_time_has_the_database_and_a_kill_loses_nothing(self, tmp_path):
        first = self.server_on(new_host(), tmp_path).start()
        second = self.server_on(new_host(), tmp_path, key=first.key)
        places = ["--data-dir", second.data_dir, "--state-dir", second.state_dir]
        backup = [os.environ["TAOD_BIN"], "backup", tmp_path / "copy", *places]
        try:
            job = first.api.wait_succeeded(first.api.submit(command=["true"]))
            with pytest.raises(AssertionError, match="another taod is using"):
                second.start()
            assert "stop the server first" in subprocess.run(backup, capture_output=True, text=True).stderr
            user = first.api.new_user("last")
        finally:
            first.kill()
        assert not list(first.state_dir.glob("*-shm"))
        second.start()
        try:
            assert second.api.job(job)["state"] == "succeeded"
            user.url = second.url
            assert user.get("/jobs")["jobs"] == []
        finally:
            second.kill()
        subprocess.run(backup, check=True)
        assert sqlite3.connect(tmp_path / "copy/state/taod.db").execute("SELECT count(*) FROM jobs").fetchone() == (1,)

    def test_a_mount_whose_locks_stay_on_one_host_is_refused(self, tmp_path):
        with pytest.raises(AssertionError, match="NFS mounted with `nolock` or `local_lock`"):
            self.server_on(new_host("vers=3,nolock"), tmp_path).start()
