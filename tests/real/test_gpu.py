"""Real GPUs, through a local pool of plain processes."""

import json
import os
import subprocess

import pytest

from harness import bare_environment

CONFIG = '[pools.local]\nruntime = "process"\n'
ENV = {
    name: os.environ[name]
    for name in ("PATH", "TAOD_PYTHON", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
    if name in os.environ
}


def test_the_doctor_proves_this_machine(tmp_path):
    (tmp_path / "taod.toml").write_text(CONFIG)
    command = [os.environ["TAOD_BIN"], "doctor", "--config", "taod.toml", "--data-dir", "data", "--wait", "3600"]
    done = subprocess.run(command, cwd=tmp_path, env=bare_environment(tmp_path) | ENV, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "ok     training on one GPU" in done.stdout


@pytest.mark.parametrize("on_all", [False, True])
def test_the_trainer_learns_digits(start_server, digits, on_all):
    api = start_server(CONFIG, env=ENV).api
    whole = [device for device in api.get("/pools/local")["devices"] if device["state"] == "free" and not device["mig"]]
    gpus = max(sum(device["type"] == whole[0]["type"] for device in whole), 1) if on_all else 1
    spec = {"model": {"pretrained": False}, "dataset": {"image_size": 32}, "train": {"num_epochs": 8}}
    job = api.wait_succeeded(api.submit(model=api.classification_model(digits), action="train", gpus=gpus, spec=spec))
    assert all(f"rank {rank} of {gpus} on cuda:{rank}" in api.log(job) for rank in range(gpus))
    lines = map(json.loads, api.file(job, "status.json").splitlines())
    assert max(line["kpi"]["val_accuracy"] for line in lines if "epoch" in line) >= 0.9
