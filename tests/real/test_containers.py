"""The local executor in each runtime. There is no GPU, so of GPUs only the failure to get one is tested."""

import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import time
import zipfile
from datetime import datetime
from pathlib import Path

import pytest

from contract import WAIT_FOR_GO, Contract, Jobs, LimitsMemory, RunsImages, cause, processes_with, unique_seconds
from harness import wait_for, write_archive
from registry import Registry

# A supplementary group of the server's user.
LAB = 4242
# The server starts in its own folder, which this hands over.
AS_NOBODY = ["sh", "-c", 'chmod a+x . .. && chown nobody . && HOME=$PWD exec setpriv "$@"', "sh"]
AS_NOBODY += ["--reuid=nobody", "--regid=nogroup", f"--groups={LAB}"]
RIG = f"{os.environ['REAL']}/rigs/containers.sh"
PYTORCH = "{0}:{0}:ro".format(os.environ["RIG_PYTORCH"])


def config(runtime, more=""):
    return f"""
        jobs.stop_grace_seconds = 3
        [pools.local]
        runtime = "{runtime}"
        gpus = ["GPU-declared"]
        max_cpu_jobs = 4
        {more}
    """


def local_server(start, runtime, more="", prefix=()):
    secrets = {"AWS_SECRET_ACCESS_KEY": Contract.SERVER_SECRET, "APPTAINER_DOCKER_PASSWORD": Contract.SERVER_SECRET}
    # The tests' registry speaks plain HTTP.
    return start(config(runtime, more), env=secrets | {"APPTAINER_NOHTTPS": "true"}, prefix=prefix)


def supervisor_of(job):
    (pid,) = set(processes_with("taod supervise ")) & set(processes_with(job["id"]))
    return pid


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def engine(action):
    run(RIG, action, os.environ["CONTAINERS_RIG"])


@pytest.fixture
def registry():
    registry = Registry(os.environ["RIG_ROOTFS"])
    yield registry
    registry.close()


@pytest.fixture
def missing_image(registry):
    return f"{registry.address}/missing:1"


class Supervised(Contract):
    def test_a_killed_supervisor_is_lost_once_its_job_is_dead(self, api, jobs):
        seconds = unique_seconds()
        job, _ = jobs.start("trap '' TERM; (setsid sleep $1 &); ready; exec sleep $1", seconds)
        os.kill(supervisor_of(job), signal.SIGKILL)
        assert cause(api.wait_ended(job)) == "lost"
        assert not processes_with(f"sleep {seconds}")

    def test_a_power_cut_ends_the_job_at_its_last_sign_of_life(self, server, api, jobs):
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}", mark := unique_seconds())
        (claim,) = (server.data_dir / "jobs" / job["id"]).glob("*/claim")
        silent_since = time.time()
        wait_for(lambda: claim.with_name("lock").stat().st_mtime > silent_since, "a sign of life", 60)
        server.kill()
        os.kill(supervisor_of(job), signal.SIGKILL)
        (results / "go").touch()
        wait_for(lambda: not processes_with(f"sh {mark}"), "the job to die")
        record = json.loads(claim.read_text())
        record["supervisor"]["boot"] = "earlier"
        claim.write_text(json.dumps(record))
        back_at = time.time()
        job = server.start().api.wait_ended(job)
        assert cause(job) == "lost"
        assert silent_since - 0.001 <= datetime.fromisoformat(job["ended_at"]).timestamp() < back_at

    def test_values_stay_out_of_ps_and_off_the_disk_afterwards(self, server, api, jobs):
        token = secrets.token_hex(8)
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}", env={"TOKEN": token})
        assert not processes_with(token)
        (results / "go").touch()
        api.wait_succeeded(job)
        files = [file for file in server.data_dir.rglob("*") if file.is_file() and job["id"] in str(file)]
        assert files and not [file for file in files if token.encode() in file.read_bytes()]

    def test_results_belong_to_the_servers_user(self, server, api, jobs):
        job, results = jobs.start(f"touch made; ready; {WAIT_FOR_GO}")
        assert (results / "made").stat().st_uid == Path(f"/proc/{server.process.pid}").stat().st_uid
        (results / "go").touch()
        api.wait_succeeded(job)


@pytest.fixture(scope="module")
def python_rootfs():
    """BusyBox with conda's Python and the C library that it needs. Its own packages include pip."""
    rootfs = Path(os.environ["WORK"]) / "python-rootfs"
    shutil.copytree(os.environ["RIG_ROOTFS"], rootfs, symlinks=True)
    shutil.copytree(os.environ["IMAGE_CONDA"], rootfs / "usr", symlinks=True)
    linked = run("ldd", f"{os.environ['IMAGE_CONDA']}/bin/python3").split()
    for library in (word for word in linked if word.startswith("/lib")):
        (rootfs / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, rootfs / library[1:])
    return rootfs


def installs_requirements_once(api, image, folder):
    """From a wheel among the job's files, since these containers have no network."""
    wheel, info = io.BytesIO(), "own-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("own.py", "import setuptools; print('own, beside', setuptools.__file__)")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\nRequires-Dist: setuptools")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    archive = write_archive(folder / "project", {"wheels/own-1-py3-none-any.whl": wheel.getvalue()})
    request = {"project": {"id": api.checked("POST", "/projects", data=archive.read_bytes()).json()["id"]}}
    request |= {"command": ["python", "-m", "own"], "requirements": "--no-index\n-f wheels\nown", "image": image}
    logs = [api.log(api.wait_succeeded(api.submit(**request))) for _ in range(2)]
    assert all("own, beside /usr/lib/python3.8/" in log for log in logs), logs
    assert ["Installing the requirements" in log for log in logs] == [True, False]


class InContainer(Supervised):
    def test_requirements_need_an_image_with_python(self, jobs):
        assert "needs `python3`" in jobs.run("true", requirements="six")["failure"]["remedy"]

    def test_the_home_is_private_and_the_user_has_a_name(self, jobs):
        script = 'ls -A "$HOME" | grep -c mine; touch "$HOME/mine"; echo "$USER $PYTHONNOUSERSITE"'
        assert [jobs.output(script) for _ in range(2)] == ["0\ntaod 1\n"] * 2

    def test_a_users_variables_do_not_steer_the_runtime(self, server, jobs):
        nowhere = str(server.folder / "nowhere")
        env = {"DOCKER_HOST": f"unix://{nowhere}", "CONTAINERS_CONF": nowhere, "TMPDIR": nowhere, "PATH": "/bin"}
        assert jobs.output('echo "$TMPDIR $PATH"', env=env) == f"{nowhere} /bin\n"

    def test_shared_memory_is_ample(self, jobs):
        assert int(jobs.output("df -m /dev/shm | awk 'END { print $2 }'")) >= 1024

    def test_an_image_cannot_be_a_flag(self, api):
        assert api.request("POST", "/jobs", json={"command": ["true"], "image": "--privileged"}).status_code == 400


class Confined(InContainer):
    def test_a_job_sees_only_its_own_files_processes_and_network(self, server, api, jobs, tmp_path):
        mine, _ = (
            api.upload_dataset(name, write_archive(tmp_path / f"{name}.tar.gz", {f"images_train/a/{name}.png": b"x"}))
            for name in ("mine", "other")
        )
        jobs.output("touch neighbour")
        script = """
            find "$1" -type f | sed 's|.*/||' | sort
            touch "$TAOD_DATASET_DATA/new" 2>/dev/null && echo wrote to the dataset
            ps | grep -c '[t]aod serve'
            cat /proc/[0-9]*/environ 2>/dev/null | grep -c "$2-own-secret"
            readlink /proc/self/ns/net
        """
        *seen, network = jobs.output(script, str(server.folder), "the-servers", datasets={"data": mine}).split()
        assert seen == ["mine.png", "output", "0", "0"]
        assert network != os.readlink("/proc/self/ns/net")


class Pulls(RunsImages):
    # What the runtime prints while it downloads.
    progress = None

    def test_a_missing_image_is_pulled_once_with_its_progress_in_the_log(self, api, jobs, registry):
        both = [jobs.submit("echo ran", image=registry.image) for _ in range(2)]
        for job in both:
            api.wait_until(job, lambda now: registry.layer_requests and registry.image in api.log(now), "the pull")
        assert {api.job(job)["state"] for job in both} == {"starting"}
        registry.gate.set()
        logs = [api.log(api.wait_succeeded(job)) for job in both]
        assert any(self.progress in log for log in logs) and all("ran\n" in log for log in logs)
        assert registry.image not in api.log(api.wait_succeeded(jobs.submit("true", image=registry.image)))
        assert registry.layer_requests == 1

    def test_a_job_can_be_canceled_while_its_image_is_pulled(self, server, api, jobs, registry):
        job = jobs.submit("echo ran", image=registry.image)
        api.wait_until(job, lambda _: registry.layer_requests, "the pull")
        api.cancel(job)
        assert api.wait_ended(job)["state"] == "canceled"
        assert "ran\n" not in api.log(job) and not list(server.data_dir.rglob("*.partial"))


class Starts:
    def test_the_images_own_start_up_runs(self, jobs, tmp_path):
        """As in NVIDIA's images, which name a file of bash in BASH_ENV."""
        rootfs = shutil.copytree(os.environ["RIG_ROOTFS"], tmp_path / "rootfs", symlinks=True)
        shutil.copy("/bin/bash-static", rootfs / "bin/bash")
        (rootfs / "opt").mkdir()
        (rootfs / "opt/trainer").write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH"; [ "$PWD" = "$TAOD_RESULTS_DIR" ]')
        (rootfs / "opt/trainer").chmod(0o755)
        start_up = "[[ -d /opt ]] && cd /opt && export PATH=/opt:$PATH LD_LIBRARY_PATH=/compat:$LD_LIBRARY_PATH"
        (rootfs / "etc/bash.bashrc").write_text(start_up)
        registry = Registry(rootfs, env=["BASH_ENV=/etc/bash.bashrc", "PATH=/bin"])
        registry.gate.set()
        try:
            job = jobs.api.submit(command=["trainer"], image=registry.image, gpus=0, env={"LD_LIBRARY_PATH": "/mine"})
            assert "\n/compat:/mine\n" in jobs.api.log(jobs.api.wait_succeeded(job))
        finally:
            registry.close()


class OfEngine(Confined, LimitsMemory):
    program = None

    def containers_of(self, job):
        return run(self.program, "ps", "-aq", "--filter", f"label=taod.job={job['id']}").split()

    def test_the_container_is_removed_after_the_job(self, api, jobs):
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}")
        assert len(self.containers_of(job)) == 1
        (results / "go").touch()
        api.wait_succeeded(job)
        wait_for(lambda: not self.containers_of(job), "the container to be removed")

    def test_the_container_is_removed_even_if_its_job_is_deleted_at_once(self, api, jobs):
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}")
        (results / "go").touch()
        api.get(f"/jobs/{job['id']}", wait=60)
        api.checked("DELETE", f"/jobs/{job['id']}")
        wait_for(lambda: not self.containers_of(job), "the container to be removed")

    def test_a_gpu_that_the_engine_cannot_give_fails_the_job_with_its_reason(self, jobs):
        job = jobs.run("true", gpus=1)
        assert (job["state"], job["exit_code"]) == ("failed", None)
        assert "gpu" in job["failure"]["evidence"] and "Container Toolkit" in job["failure"]["remedy"], job["failure"]

    def test_a_job_outlives_the_client_that_copies_its_output(self, api, jobs):
        job, results = jobs.start("ready; until [ -e go ]; do echo tick; sleep 0.1; done; exit 4")
        (container,) = self.containers_of(job)
        name = run(self.program, "inspect", "--format", "{{.Name}}", container).strip("/\n")
        (client,) = processes_with(f"{self.program} start --attach {name}")
        os.kill(client, signal.SIGKILL)
        api.wait_log(job, "attaching again\ntick\n")
        (results / "go").touch()
        assert api.wait_ended(job)["exit_code"] == 4


class TestProcess(Supervised):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start_module_server):
        return local_server(start_module_server, "process", prefix=AS_NOBODY)

    def test_an_orphan_with_no_mark_and_no_kin_is_found_by_its_output(self, api, jobs):
        seconds = unique_seconds()
        job, _ = jobs.start("(env -i setsid sleep $1 &); ready; exec sleep 9999", seconds)
        wait_for(lambda: processes_with(f"sleep {seconds}"), "the orphan")
        os.kill(supervisor_of(job), signal.SIGKILL)
        assert cause(api.wait_ended(job)) == "lost"
        assert not processes_with(f"sleep {seconds}")

    def test_jobs_start_after_an_upgrade_has_replaced_the_binary(self, start_server, tmp_path, monkeypatch):
        binary = Path(shutil.copy(os.environ["TAOD_BIN"], tmp_path))
        monkeypatch.setenv("TAOD_BIN", str(binary))
        jobs = Jobs(local_server(start_server, "process").api, {})
        binary.unlink()
        binary.write_text("half of a new version")
        assert jobs.output("echo ran") == "ran\n"


class TestDocker(OfEngine, Pulls, Starts):
    program = "docker"
    progress = "Pull complete"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start_module_server):
        return local_server(start_module_server, "auto", f'runtime_args = ["--volume", "{PYTORCH}"]', prefix=AS_NOBODY)

    @pytest.fixture
    def fields(self):
        return {"image": "rig/busybox:1"}

    def test_requirements_are_installed_once_beside_the_images_packages(self, api, python_rootfs, tmp_path):
        run("sh", "-c", 'tar -C "$0" -c . | docker import - rig/python:1', python_rootfs)
        installs_requirements_once(api, "rig/python:1", tmp_path)

    def test_a_job_keeps_the_servers_groups(self, jobs):
        assert str(LAB) in jobs.output("id -G").split()

    def test_an_engine_that_comes_up_after_the_server_is_found(self, start_server, fields, tmp_path):
        for program in ("docker", "sh", "chmod", "chown", "setpriv"):
            (tmp_path / program).symlink_to(shutil.which(program))
        engine("stop")
        try:
            api = start_server(config("auto"), env={"PATH": str(tmp_path)}).api
            refusal = api.request("POST", "/jobs", json={"command": ["true"], "gpus": 0, **fields})
            assert refusal.status_code == 400 and "start docker" in refusal.text
        finally:
            engine("start")
        wait_for(lambda: api.request("POST", "/jobs?dry_run=true", json={"command": ["true"], **fields}).ok, "Docker")
        assert Jobs(api, fields).output("cat /etc/passwd") == "root:x:0:0::/:/bin/sh\n"

    def test_an_engine_whose_root_is_a_stranger_is_told_of_and_can_be_let_in(self, start_server, fields):
        folder = f"{os.environ['WORK']}/squashed"
        pool, env = (
            config("docker"),
            {"DOCKER_HOST": f"unix://{folder}/docker.sock"},
        )
        try:
            run("env", "SQUASHED=yes", RIG, "up", folder)
            failure = Jobs(start_server(pool, env=env, prefix=AS_NOBODY).api, fields).run("true")["failure"]
            assert failure["cause"] == "mount-denied" and "0o711" in failure["remedy"], failure
            api = start_server(f"data_mode = 0o711\n{pool}", env=env, prefix=AS_NOBODY).api
            assert Jobs(api, fields).output("echo ran") == "ran\n"
        finally:
            run(RIG, "down", folder)

    def test_a_job_outlasts_an_engine_that_is_down(self, api, jobs):
        job, results = jobs.start(f"ready; {WAIT_FOR_GO}; exit 5")
        engine("stop")
        try:
            api.wait_log(job, "waiting for the container engine")
            assert "Docker daemon" in jobs.run("true")["failure"]["evidence"]
            assert api.job(job)["state"] == "running"
        finally:
            engine("start")
        (results / "go").touch()
        assert api.wait_ended(job)["exit_code"] == 5


class TestPodman(OfEngine, RunsImages):
    program = "podman"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start_module_server):
        return local_server(
            start_module_server,
            "docker",
            f'runtime_program = "podman"\nnetwork = "none"\nruntime_args = ["--volume", "{PYTORCH}"]',
        )

    @pytest.fixture
    def fields(self):
        return {"image": "localhost/busybox:1"}

    def test_out_of_memory(self, jobs):
        # On cgroup v1 this Podman enforces the limit, but does not say that it was the reason.
        job = jobs.run(self.GREEDY, memory_mb=64)
        assert (job["state"], job["exit_code"]) == ("failed", 137)


class InApptainer:
    @pytest.fixture
    def fields(self):
        return {"image": os.environ["RIG_SIF"]}

    def test_requirements_are_installed_once_beside_the_images_packages(self, api, python_rootfs, tmp_path):
        installs_requirements_once(api, str(python_rootfs), tmp_path)

    def test_a_missing_or_damaged_sif_file_is_named(self, server, jobs):
        sif = server.folder / "image.sif"
        assert jobs.run("true", image=str(sif))["failure"]["evidence"] == f"{sif} does not exist"
        sif.write_text("not an image")
        job = jobs.run("true", image=str(sif))
        assert job["exit_code"] is None and str(sif) in job["failure"]["evidence"]


class TestApptainerWithoutRoot(InApptainer, Confined, Pulls, Starts):
    progress = "Creating SIF file"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start_module_server):
        # On some machines only root may use /dev/fuse, through which a SIF is mounted.
        return local_server(
            start_module_server, "apptainer", f'runtime_args = ["--unsquash", "--bind", "{PYTORCH}"]', AS_NOBODY
        )

    def test_a_conversion_that_runs_out_of_memory_is_not_the_programs_fault(self, jobs, registry):
        """The kernel's part is played by a `mksquashfs` that kills itself."""
        tool = Path(shutil.which("mksquashfs"))
        real = tool.rename(tool.with_suffix(".real"))
        try:
            tool.write_text(f'#!/bin/sh\ncase $1 in *rootfs*) kill -KILL $$ ;; esac\nexec {real} "$@"')
            tool.chmod(0o755)
            registry.gate.set()
            failure = jobs.run("true", image=registry.image)["failure"]
        finally:
            real.rename(tool)
        assert failure["cause"] == "image-conversion-oom", failure


class TestApptainerUncontained(InApptainer, InContainer, RunsImages):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start_module_server):
        # Apptainer otherwise asks for all of root's capabilities, which root in a container lacks.
        return local_server(start_module_server, "apptainer", 'contain = false\nruntime_args = ["--no-privs"]')

    def test_it_is_no_boundary_so_an_untrusted_user_may_not_use_it(self, api, fields):
        request = {"command": ["true"], **fields}
        assert api.new_user("guest").request("POST", "/jobs", json=request).status_code == 403
