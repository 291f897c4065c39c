"""The rigs `slurm` and `mpi-image`, as the Slurm suites use them."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from contract import Contract
from harness import DEADLINE, wait_for

# Open MPI between two "hosts" that share one loopback interface and two cores.
MPI_ON_LOOPBACK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
SIF = os.environ.get("RIG_MPI_SIF")
IN_APPTAINER = {
    "runtime": "apptainer",
    "setup": [f'export PATH="$PATH:{os.environ.get("RIG_APPTAINER_BIN")}"'],
    "binds": os.environ.get("RIG_MPI_BINDS", "").split(","),
    # Apptainer otherwise asks for all of root's capabilities, which root in a container lacks.
    "runtime_args": ["--no-privs"],
}
SERVER_ENV = {"TAOD_TEST_SECRET": Contract.SERVER_SECRET, "AWS_SECRET_ACCESS_KEY": Contract.SERVER_SECRET}


def config(top="", **settings):
    """A configuration whose one pool, `hpc`, is the rig. `top` is TOML for the top level."""
    settings = {"executor": "slurm", "runtime": "process", "partition": "gpu", "poll_seconds": 1} | settings
    lines = [top, "[jobs]", "stop_grace_seconds = 3", "[pools.hpc]"]
    variables = settings.pop("env", {})
    lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    lines += [f"env.{name} = {json.dumps(value)}" for name, value in variables.items()]
    return "\n".join(lines) + "\n"


def slurm(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def live_jobs():
    return slurm("squeue", "--noheader", "--format=%i").split()


def wait_until_slurm_is_empty():
    try:
        wait_for(lambda: not live_jobs(), "Slurm's queue to empty", DEADLINE / 5)
    finally:
        # One test's leftovers must not fail the next.
        slurm("scancel", "--partition=gpu")


@pytest.fixture(autouse=True)
def no_slurm_job_is_left_behind():
    yield
    wait_until_slurm_is_empty()


def attempt_folders(server, job):
    """Oldest first."""
    scripts = [script for script in server.data_dir.rglob("job.sbatch") if job["id"] in script.read_text()]
    return [script.parent for script in sorted(scripts, key=lambda script: script.stat().st_mtime)]


def slurm_id(server, job):
    """The Slurm job that runs the newest attempt."""
    return os.readlink(attempt_folders(server, job)[-1] / "claim")


def times_submitted(folder):
    """How many Slurm jobs an attempt has had, by Slurm's own record of the ended ones."""
    name = re.search(r"--job-name=(\S+)", (folder / "job.sbatch").read_text())[1]
    return (Path(os.environ["SLURM_RIG"]) / "ended-jobs.txt").read_text().count(f"Name={name} ")


@contextmanager
def stopped(daemon):
    """Stops `n1`, `n2` or `controller`, and brings it back afterwards."""
    rig = [f"{os.environ['REAL']}/rigs/slurm.sh"]
    subprocess.run([*rig, "stop", os.environ["SLURM_RIG"], daemon], check=True)
    try:
        yield
    finally:
        subprocess.run([*rig, "start", os.environ["SLURM_RIG"], daemon], check=True)

        def nodes_answer():
            states = subprocess.run(["sinfo", "-hNp", "gpu", "-o%t"], capture_output=True, text=True).stdout.split()
            return len(states) == 2 and set(states) <= {"idle", "mix", "alloc"}

        wait_for(nodes_answer, f"{daemon} to be back")
