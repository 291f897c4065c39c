"""Trouble on the server's machine gives a clear error or cause, corrupts nothing, and clears when its cause does."""

import contextlib
import errno
import os
import resource
import shutil
import socket
import sqlite3
import subprocess
import time
from datetime import datetime

import pytest
import requests

from contract import WAIT_FOR_GO, cause, processes_with, unique_seconds
from harness import Server, wait_for, write_archive

CONFIG = '[pools.local]\nruntime = "process"\ngpus = ["0"]\nmax_cpu_jobs = 4'
GATED = f"echo run >> runs; echo before; {WAIT_FOR_GO}"
DAY = 24 * 3600


def shell(script, **fields):
    return {"command": ["sh", "-c", script], **fields}


def start_gated(api, then="true", **fields):
    return api.wait_log(api.submit(**shell(f"{GATED}; {then}", **fields)), "before")


def results_of(server, job):
    return server.data_dir / "users" / job["owner"] / "commands" / job["id"]


def let_go(server, job):
    (results_of(server, job) / "go").touch()


def wait_exited(job):
    wait_for(lambda: not processes_with(f"/jobs/{job['id']}/attempt-"), "the job's supervisor to exit")


def assert_ran_once(api, job):
    assert api.wait_succeeded(job)["attempts"] == 1
    assert (api.log(job), api.file(job, "runs")) == ("before\n", b"run\n")


def assert_unavailable(response, *words):
    assert response.status_code == 503, response.text
    assert any(word in response.json()["error"]["message"] for word in words), response.text


def assert_sound(server):
    """The database is intact, and no GPU has leaked."""
    server.kill()
    with contextlib.closing(sqlite3.connect(next(server.state_dir.glob("*.db")))) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    api = server.start().api
    api.wait_succeeded(api.submit(**shell("true", gpus=1)))


@pytest.fixture
def on_small_disk(tmp_path):
    """Starts a server whose `data` or `state` folder, or whose whole folder, is a disk of 16 MB."""
    with contextlib.ExitStack() as stack:

        def start(folder):
            disk = tmp_path / folder
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "small", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
            server = Server(tmp_path, CONFIG)
            stack.callback(lambda: print(server.output()[-6000:]))
            stack.callback(server.close)
            return server.start()

        yield start


@contextlib.contextmanager
def full(disk):
    filler = disk / "filler"
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    try:
        yield
    finally:
        filler.unlink()


def test_an_upload_that_does_not_fit_changes_nothing(on_small_disk, tmp_path):
    server = on_small_disk("data")
    api = server.api
    dataset = api.post("/datasets", {"name": "files"})["id"]

    def upload(files):
        return api.request(
            "PUT", f"/datasets/{dataset}/archive", data=write_archive(tmp_path / "a", files).read_bytes()
        )

    def names():
        return [file["path"] for file in api.get(f"/datasets/{dataset}/files")["files"]]

    assert upload({"a": b"first"}).ok
    assert_unavailable(upload({"a": b"second", "fills the disk when unpacked": bytes(20 << 20)}), "is full")
    assert_unavailable(upload({"a": b"second", "fills the disk on arrival": os.urandom(17 << 20)}), "is full")
    with full(server.data_dir):
        assert_unavailable(upload({"a": b"second"}), "is full")
        assert names() == ["a"]
    assert upload({"b": bytes(12 << 20)}).ok, "the failed uploads left their files behind"
    assert names() == ["a", "b"]
    assert api.checked("GET", f"/datasets/{dataset}/files/a").content == b"first"
    assert_sound(server)


def test_a_job_that_fills_the_disk_is_told_so_and_deleting_it_lets_the_queue_go_on(on_small_disk):
    server = on_small_disk("data")
    api = server.api
    # Its complaint cannot reach the log, whose last block is full too.
    filler = start_gated(api, "head -c 4089 /dev/zero; cat /dev/zero > checkpoint", gpus=1)
    queued = api.submit(**shell("echo run >> runs; echo before", gpus=1))
    let_go(server, filler)
    assert cause(api.wait_ended(filler)) == "disk-full"
    api.wait_until(queued, lambda job: "is full" in str(job["waiting"]), "the reason")
    api.checked("DELETE", f"/jobs/{filler['id']}")
    assert_ran_once(api, queued)
    assert_sound(server)


def test_jobs_end_and_can_be_canceled_while_the_data_folder_is_full(on_small_disk):
    server = on_small_disk("data")
    api = server.api
    ending, canceled = (start_gated(api) for _ in range(2))
    with full(server.data_dir):
        api = server.restart().api
        let_go(server, ending)
        assert_ran_once(api, ending)
        api.cancel(canceled)
        assert api.wait_ended(canceled)["state"] == "canceled"
    assert_sound(server)


def test_a_job_that_prints_to_a_full_disk_waits_for_room_and_loses_no_line(on_small_disk):
    server = on_small_disk("data")
    api = server.api
    short, long = (start_gated(api, f"seq {count}") for count in (10_000, 500_000))
    with full(server.data_dir):
        let_go(server, long)
        api.wait_log(long, "\n1000\n")
        let_go(server, short)
        assert api.log(api.wait_succeeded(short)).endswith("".join(f"{n}\n" for n in range(1, 10_001)))
        assert api.job(long)["state"] == "running"
    assert api.log(api.wait_succeeded(long)).endswith("".join(f"{n}\n" for n in range(1, 500_001)))


def test_a_full_state_folder_refuses_writes_and_loses_none(on_small_disk):
    server = on_small_disk("state")
    api = server.api
    job = start_gated(api, gpus=1)
    accepted = [job, api.submit(**shell("echo run >> runs; echo before", gpus=1))]
    with full(server.state_dir):
        # SQLite may first use up room that its log already has.
        while (response := api.request("POST", "/jobs", json=accepted[1]["work"] | {"gpus": 1})).ok:
            accepted.append(response.json())
        assert_unavailable(response, "is full")
        let_go(server, job)
        wait_exited(job)
        assert api.log(job) == "before\n"
        assert len(api.get("/jobs", limit=1000)["jobs"]) == len(accepted)
    for each in accepted:
        assert_ran_once(api, each)
    assert_sound(server)


@contextlib.contextmanager
def open_file_limit(server, limit):
    before = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, before)


def free_descriptors(server):
    """The lowest descriptors that the server is not using."""
    used = {int(name) for name in os.listdir(f"/proc/{server.process.pid}/fd")}
    return [number for number in range(len(used) + 64) if number not in used]


def test_with_no_file_to_spare_requests_are_told_so_and_jobs_wait(start_server):
    server = start_server(CONFIG)
    api = server.api
    job = start_gated(api, gpus=1)
    queued = api.submit(**shell("echo run >> runs; echo before", gpus=1))
    with requests.Session() as connection:
        connection.headers["Authorization"] = f"Bearer {server.key}"
        assert connection.get(f"{server.url}/taod/v1/me").ok
        with open_file_limit(server, 3):
            for path in ("logs", "files", "files/runs", "archive"):
                response = connection.get(f"{server.url}/taod/v1/jobs/{job['id']}/{path}")
                assert_unavailable(response, "Too many open files")
            host, port = server.listen.split(":")
            late = socket.create_connection((host, int(port)))
            late.sendall(b"GET /api/v1/health/liveness HTTP/1.1\r\nHost: taod\r\n\r\n")
            let_go(server, job)
            wait_exited(job)
            wait_for(lambda: "Too many open files" in server.output(), "the server to log the cause")
    with late:
        assert late.recv(100).startswith(b"HTTP/1.1 200")
    assert_ran_once(api, job)
    assert_ran_once(api, queued)
    assert_sound(server)


def test_no_job_fails_at_whichever_step_the_files_run_out(start_server):
    server = start_server(CONFIG)
    api = server.api
    api.wait_succeeded(api.submit(**shell("true")))
    for spare in range(1, 7):
        job = start_gated(api, "echo 'RuntimeError: CUDA out of memory.'; exit 1", gpus=1)
        queued = api.submit(**shell("echo run >> runs; echo before", gpus=1, files={"a/b": "text"}))
        logged, ran = len(server.output()), results_of(server, queued) / "runs"
        with open_file_limit(server, free_descriptors(server)[spare]):
            let_go(server, job)

            def has_met_the_limit_or_passed_it(logged=logged, ran=ran, queued=queued):
                news = server.output()[logged:]
                return "WARN" in news or queued["id"] in news or ran.exists()

            wait_for(has_met_the_limit_or_passed_it, "the scheduler to try")
        assert cause(api.wait_ended(job)) == "cuda-oom"
        assert_ran_once(api, queued)


def test_results_that_were_deleted_by_hand_leave_the_job_usable(start_server):
    server = start_server(CONFIG)
    api = server.api
    job = api.wait_succeeded(api.submit(**shell("cat input > model; echo trained", files={"input": "weights"})))
    shutil.rmtree(results_of(server, job))
    assert (api.job(job)["state"], api.log(job)) == ("succeeded", "trained\n")
    assert api.get(f"/jobs/{job['id']}/files")["files"] == []
    assert api.request("GET", f"/jobs/{job['id']}/files/model").status_code == 404

    child = api.wait_ended(api.submit(**shell('cat "$TAOD_PARENT_DIR/model"', after=job["id"])))
    assert cause(child) == "parent-failed" and "results" in child["failure"]["evidence"], child
    for each in (job, child):
        api.post(f"/jobs/{each['id']}/resume")
        api.wait_succeeded(each)
    assert api.log(child).endswith("weights")

    shutil.rmtree(server.data_dir / "users")
    for each in (child, job):
        api.checked("DELETE", f"/jobs/{each['id']}")
    assert_sound(server)


def test_a_dataset_that_was_deleted_by_hand_is_refused_until_it_is_uploaded_again(start_server, tmp_path):
    server = start_server(CONFIG)
    api, archive = server.api, write_archive(tmp_path / "archive", {"a": b"data"})
    dataset = api.upload_dataset("files", archive)
    shutil.rmtree(server.data_dir / "users")
    request = shell('cat "$TAOD_DATASET_D/a"', datasets={"d": dataset})
    refusal = api.request("POST", "/jobs", json=request)
    assert refusal.status_code == 400 and "has been deleted" in refusal.text
    api.checked("PUT", f"/datasets/{dataset}/archive", data=archive.read_bytes())
    assert api.log(api.wait_succeeded(api.submit(**request))) == "data"


@pytest.mark.parametrize("code", [0, 1])
def test_a_job_whose_results_are_deleted_under_it_fails_and_says_so(start_server, tmp_path, code):
    server = start_server(CONFIG)
    api = server.api
    script = f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo 1 > model; exit {code}"
    job = api.wait_log(api.submit(**shell(script, gpus=1)), "before")
    shutil.rmtree(results_of(server, job))
    (tmp_path / "go").touch()
    failure = api.wait_ended(job)["failure"]
    assert failure and failure["cause"] == "results-deleted", failure
    api.post(f"/jobs/{job['id']}/resume")
    assert api.wait_ended(job)["exit_code"] == code
    assert api.file(job, "model") == b"1\n"


@pytest.mark.parametrize("moment", ["while it runs", "after its end"])
def test_a_job_whose_records_are_deleted_is_lost_and_does_not_run_twice(start_server, moment):
    server = start_server(CONFIG)
    api, mark = server.api, unique_seconds()
    job = api.wait_state(start_gated(api, f"true {mark}", gpus=1), "running")
    server.kill()
    if moment == "after its end":
        let_go(server, job)
        wait_exited(job)
    shutil.rmtree(server.data_dir / "jobs" / job["id"])
    server.start()
    assert (cause(api.wait_ended(job)), api.file(job, "runs")) == ("lost", b"run\n")
    assert processes_with(mark) == []
    wait_exited(job)
    assert_sound(server)


@pytest.mark.parametrize("days", [400, -400])
def test_a_clock_that_jumps_ends_no_job_and_stalls_no_queue(start_server, tmp_path, days):
    clock = tmp_path / "clock"

    def jump(seconds):
        (tmp_path / "draft").write_text(f"{seconds:+}\n")
        (tmp_path / "draft").replace(clock)

    jump(0)
    env = {"LD_PRELOAD": os.environ["FAKETIME_LIBRARY"], "FAKETIME_TIMESTAMP_FILE": clock, "FAKETIME_NO_CACHE": 1}
    server = start_server(CONFIG, env=env | {"FAKETIME_DONT_FAKE_MONOTONIC": 1, "NO_FAKE_STAT": 1})
    api = server.api
    running = start_gated(api, gpus=1, time_limit=DAY)
    earlier = api.submit(**shell("echo run >> runs; echo before", gpus=1))
    jump(days * DAY)
    later = api.submit(**shell("echo run >> runs; echo before", gpus=1))
    assert round((datetime.fromisoformat(later["created_at"]).timestamp() - time.time()) / DAY) == days
    assert cause(api.wait_ended(api.submit(**shell("sleep 1000", time_limit=1)))) == "time-limit"
    let_go(server, running)
    for job in (running, earlier, later):
        assert_ran_once(api, job)

    canceled = start_gated(api, gpus=1)
    jump(0)
    api.cancel(canceled)
    assert api.wait_ended(canceled)["state"] == "canceled"
    assert api.job(later)["silent_seconds"] is None
    (usage,) = api.get("/usage", **{"from": "2000-01-01", "to": "2200-01-01"})["usage"]
    assert 0 < usage["gpu_hours"] < 1
    assert_sound(server)
