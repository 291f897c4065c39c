"""The doctor's trainings, with real PyTorch. `tests/stand-ins/cuda` takes the place of the driver and the GPUs."""

import os
import subprocess
import uuid

import pytest

from harness import bare_environment

UUIDS = [str(uuid.UUID(bytes=bytes([number]) * 16)) for number in range(3)]
CONFIG = '[pools.desk]\nruntime = "process"\npass_env = ["STAND_IN_*"]\n'


@pytest.fixture
def doctor(tmp_path, trainer_python):
    """On a machine with three GPUs, of which another program is using the first."""
    listing = "".join(f"GPU {number}: Tesla T4 (UUID: GPU-{id})\n" for number, id in enumerate(UUIDS))
    smi = f"#!/bin/sh\ncase $1 in -L) echo '{listing}' ;; *apps*) echo GPU-{UUIDS[0]}, 7, 9000 MiB, blender ;; esac"
    (tmp_path / "nvidia-smi").write_text(smi)
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "taod.toml").write_text(CONFIG)
    machine = bare_environment(tmp_path) | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TAOD_PYTHON": trainer_python,
        "LD_LIBRARY_PATH": os.environ["STAND_IN_DRIVER"],
        "PYTHONPATH": os.environ["STAND_IN_DRIVER"],
        "STAND_IN_CUDA": "12040",
        "STAND_IN_GPUS": "75,75,75",
    }

    def run(**changes):
        env = {name: value for name, value in (machine | changes).items() if value is not None}
        command = [os.environ["TAOD_BIN"], "doctor", "--config", "taod.toml", "--data-dir", "data"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done.returncode, done.stdout

    return run


def test_a_sound_machine_trains_on_one_free_gpu_and_on_all_of_them(doctor):
    code, report = doctor()
    assert code == 0 and "in use by blender" in report
    assert f"own GPUs on one GPU: {UUIDS[2]}, with a driver for CUDA 12.4" in report
    assert f"own GPUs on 2 GPUs: {UUIDS[1]}, {UUIDS[2]}," in report and "joined by NCCL" in report


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"STAND_IN_CUDA": None}, ["FAILED driver on one GPU", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"]),
        ({"STAND_IN_SEES": "0,1,2"}, ["FAILED own GPUs", "CUDA sees 3", "CUDA_VISIBLE_DEVICES"]),
        ({"STAND_IN_SEES": "0"}, ["FAILED own GPUs", f"given GPU-{UUIDS[2]}, and computed on {UUIDS[0]}"]),
        ({"STAND_IN_FAULT": "kernel"}, ["FAILED PyTorch on one GPU", "no kernel image", "build of PyTorch"]),
        ({"STAND_IN_FAULT": "nccl"}, ["FAILED NCCL on 2 GPUs", "wrong sum", "NCCL_P2P_DISABLE"]),
        ({"STAND_IN_CUDA": "10010", "TAOD_PYTHON": None}, ["FAILED PyTorch on one GPU", "driver 450"]),
    ],
)
def test_each_fault_is_named_with_its_remedy(doctor, fault, words):
    code, report = doctor(**fault)
    assert code == 1 and report.count("FAILED") == 1
    assert [word for word in words if word not in report] == []
