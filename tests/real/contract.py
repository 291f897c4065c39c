"""What every executor and runtime promises, tested over HTTP.

A suite subclasses `Contract` as `TestSomething` and gives it a `server` fixture, best with class scope. Jobs need only
a POSIX shell and BusyBox's tools. The test must see the jobs' processes and the data folder.
It adds `RunsImages` and `LimitsMemory` where they apply.
"""

import contextlib
import secrets
import time
from pathlib import Path

import pytest

from harness import wait_for

# Text that a shell, a batch script, a manifest, an env file or a template would be tempted to read.
HOSTILE = "a 'b' \"c\" $(touch owned) `touch owned` ${HOME} $(HOME) $$ \\n %j ; & # é,=*\n#SBATCH --nodes=9\n last "
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.1; done"


def processes_with(text):
    """The pids of the processes whose command line holds `text`."""
    pids = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if text.encode() in file.read_bytes().replace(b"\0", b" "):
                pids.append(int(file.parent.name))
    return pids


def unique_seconds():
    """For `sleep`, so that its process can be found."""
    return str(10**8 + secrets.randbelow(10**8))


def cause(job):
    return job["failure"] and job["failure"]["cause"]


class Jobs:
    """Submits shell scripts with a suite's own fields."""

    def __init__(self, api, fields):
        self.api = api
        self.fields = fields

    def submit(self, script, *args, **fields):
        return self.api.submit(**{"command": ["sh", "-c", script, "sh", *args], **self.fields, **fields})

    def run(self, script, *args, **fields):
        return self.api.wait_ended(self.submit(script, *args, **fields))

    def output(self, script, *args, **fields):
        """The script's standard output, which passes through a file to stay apart from the runtime's own."""
        job = self.api.wait_succeeded(self.submit(f"exec >output\n{script}", *args, **fields))
        return self.api.file(job, "output").decode()

    def start(self, script, *args, **fields):
        """The job and its results folder, once the script has called `ready`."""
        job = self.submit(f'ready() {{ echo "ready in <$TAOD_RESULTS_DIR>"; }}\n{script}', *args, **fields)
        self.api.wait_log(job, "ready in <")
        self.api.wait_state(job, "running")
        return job, Path(self.api.log(job).partition("ready in <")[2].partition(">")[0])


class Contract:
    # A server's variables that hold this must reach no job.
    SERVER_SECRET = "the-servers-own-secret"

    @pytest.fixture
    def fields(self):
        """Added to every request, such as {"image": ...}."""
        return {}

    @pytest.fixture
    def api(self, server):
        return (server if server.running else server.start()).api

    @pytest.fixture
    def jobs(self, api, fields):
        return Jobs(api, fields)

    def test_exit_codes(self, api, jobs):
        # A child takes the signal and the shell passes its code on, since pid 1 of a container cannot kill itself.
        scripts = {0: "true", 7: "exit 7", 127: "exit 127", 255: "exit 255", 137: "sh -c 'kill -9 $$'; exit $?"}
        for code, job in [(code, jobs.submit(script)) for code, script in scripts.items()]:
            job = api.wait_ended(job)
            assert (job["state"], job["exit_code"]) == ("failed" if code else "succeeded", code)
            assert cause(job) not in ("program-not-found", "launch-rejected", "lost")
            assert job["created_at"] <= job["ended_at"] and job["started_at"] <= job["ended_at"]

    def test_the_log_is_whole_when_the_job_has_ended(self, api, jobs):
        job = jobs.run(r"echo to-stderr >&2; sleep 0.3; seq 100000; printf 'bad \377 byte\rno newline'")
        log = api.checked("GET", f"/jobs/{job['id']}/logs").content
        assert b"to-stderr\n" in log
        numbers = "".join(f"{number}\n" for number in range(1, 100001)).encode()
        assert log.count(numbers + b"bad \xff byte\rno newline") == 1

    def test_environment(self, server, api, jobs):
        job = api.wait_succeeded(jobs.submit("pwd -P >pwd; env >env", env={"MINE": "1 2"}))
        text = api.file(job, "env").decode()
        env = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
        expected = {"TAOD_JOB_ID": job["id"], "TAOD_GPUS": "0", "TAOD_NODES": "1", "TAOD_NODE_RANK": "0"}
        expected |= {"CUDA_VISIBLE_DEVICES": "", "MINE": "1 2"}
        assert {name: env.get(name) for name in expected} == expected
        assert api.file(job, "pwd").decode() == env["TAOD_RESULTS_DIR"] + "\n"
        assert env["MASTER_ADDR"] and 1024 <= int(env["MASTER_PORT"]) <= 65535
        assert server.key not in text and self.SERVER_SECRET not in text

    def test_hostile_text_stays_text(self, api, jobs):
        script = 'printf "%s|" "$@" "$TEXT" "$EMPTY" >output; cat -- -*.txt >>output'
        fields = {"name": HOSTILE.replace("\n", " ").strip(), "files": {"-a 'b' $(c).txt": HOSTILE}}
        job = jobs.submit(script, HOSTILE, "", "--help", env={"TEXT": HOSTILE, "EMPTY": ""}, **fields)
        job = api.wait_succeeded(job)
        assert api.file(job, "output").decode() == f"{HOSTILE}||--help|{HOSTILE}||{HOSTILE}"
        assert job["name"] == fields["name"]
        assert api.request("GET", f"/jobs/{job['id']}/files/owned").status_code == 404

    def test_a_missing_program_is_named(self, api, fields):
        job = api.wait_ended(api.submit(command=["no-such-trainer", "train"], **fields))
        assert (job["state"], cause(job)) == ("failed", "program-not-found")
        assert "no-such-trainer" in job["failure"]["evidence"]

    def test_time_limit(self, jobs):
        seconds = unique_seconds()
        job = jobs.run(f"trap 'exit 0' TERM; sleep {seconds} & wait", time_limit=1)
        assert (job["state"], cause(job)) == ("failed", "time-limit")
        assert not processes_with(f"sleep {seconds}")

    def test_cancel_gives_time_to_save_and_keeps_the_last_lines(self, api, jobs):
        job, _ = jobs.start("trap 'trap \"\" TERM; sleep 0.3; echo saved; exit 0' TERM; ready; sleep 9999 & wait")
        api.cancel(job)
        assert api.wait_ended(job)["state"] == "canceled"
        assert "saved\n" in api.log(job)

    def test_cancel_leaves_no_descendant(self, api, jobs):
        seconds = unique_seconds()
        job, _ = jobs.start("trap '' TERM; (setsid sleep $1 &); sleep $1 & ready; wait", seconds)
        wait_for(lambda: len(processes_with(f"sleep {seconds}")) == 2, "both descendants")
        api.cancel(job)
        assert api.wait_ended(job)["state"] == "canceled"
        assert not processes_with(f"sleep {seconds}")

    def test_a_stop_around_the_start_ends_the_job_for_good(self, server, api, jobs):
        seconds = unique_seconds()
        canceled = []
        for delay in (0, 0, 0.02, 0.1, 0.3):
            canceled.append(jobs.submit(f"exec sleep {seconds}"))
            # Moves the cancel through the steps of a launch; every delay must pass.
            time.sleep(delay)
            api.cancel(canceled[-1])
        assert {api.wait_ended(job)["state"] for job in canceled} == {"canceled"}
        server.restart()
        assert jobs.run("true")["state"] == "succeeded"
        assert not processes_with(f"sleep {seconds}")

    def test_a_crash_around_the_start_runs_each_job_once(self, server, api, jobs):
        submitted = []
        for delay in (0, 0.01, 0.03, 0.1, 0.3):
            submitted += [jobs.submit("echo once >>runs; echo logged") for _ in range(2)]
            # Moves the crash through the steps of a launch; every delay must pass.
            time.sleep(delay)
            server.restart()
        for job in submitted:
            api.wait_succeeded(job)
            assert (api.file(job, "runs"), api.log(job).count("logged\n")) == (b"once\n", 1)

    def test_a_job_that_ends_while_the_server_is_down_keeps_its_exit_code_and_log(self, server, api, jobs):
        mark = unique_seconds()
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}; echo while down; exit 3", mark)
        assert processes_with(mark)
        server.kill()
        (results / "go").touch()
        wait_for(lambda: not processes_with(mark), "the job to end")
        server.start()
        job = api.wait_ended(job)
        assert (job["state"], job["exit_code"]) == ("failed", 3)
        assert (api.log(job).count("ready in"), api.log(job).count("while down\n")) == (1, 1)

    def test_a_restarted_server_finds_its_running_job_and_can_cancel_it(self, server, api, jobs):
        seconds = unique_seconds()
        job, _ = jobs.start("ready; exec sleep $1", seconds)
        server.restart()
        assert api.job(job)["state"] == "running"
        api.cancel(job)
        assert api.wait_ended(job)["state"] == "canceled"
        assert api.log(job).count("ready in") == 1 and not processes_with(f"sleep {seconds}")


class RunsImages:
    """For a `Contract` with images. It needs a `missing_image` fixture, which must name no outside registry."""

    def test_a_missing_image_is_named(self, jobs, missing_image):
        job = jobs.run("true", image=missing_image)
        assert (job["state"], cause(job)) == ("failed", "image-pull")
        assert missing_image in job["failure"]["evidence"]


class LimitsMemory:
    """For a `Contract` whose runtime enforces `memory_mb`."""

    GREEDY = "head -c 300000000 /dev/zero | tail -c 300000000 >/dev/null"

    def test_out_of_memory(self, jobs):
        job = jobs.run(self.GREEDY, memory_mb=64)
        assert (job["state"], cause(job)) == ("failed", "host-oom")
