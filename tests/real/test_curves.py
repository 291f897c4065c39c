import os
from pathlib import Path

import pytest

from harness import wait_for

# As people write it: a folder named by the time, pictures among the scalars, and a checkpoint to go on from.
TRAIN = """
import json, os, signal, sys, time, numpy
from {writer} import SummaryWriter

params = json.load(open("params.json")) if os.path.exists("params.json") else dict(lr=1, epochs=6)
first = int(open("checkpoint").read()) if os.path.exists("checkpoint") else 0
writer = SummaryWriter(f"runs/{{time.time()}}", flush_secs=1)
for epoch in range(first, params["epochs"]):
    writer.add_image("noise", numpy.random.rand(3, 200, 200), epoch)
    writer.add_scalar("val_loss", params["lr"] / 2**epoch, epoch)
    writer.add_scalars("attempt", dict(a=int(os.environ["TAOD_ATTEMPT"]), b=0), epoch)
    if epoch % 2 == 0:
        open("checkpoint", "w").write(str(epoch))
    if epoch == 3 and first == 0 and "--hang" in sys.argv:
        for each in writer.all_writers.values():
            each.flush()
        signal.pause()
writer.close()
"""


@pytest.fixture(scope="module")
def api(start_module_server):
    return start_module_server('[pools.local]\nruntime = "process"\ngpus = []\n').api


def training(writer, *arguments):
    packages = next(Path(os.environ["WRITERS"]).glob("lib/*/site-packages"))
    return {
        "command": [os.environ["TRAINER_PYTHON"], "train.py", *arguments],
        "files": {"train.py": TRAIN.format(writer=writer)},
        "env": {"PYTHONPATH": str(packages), "OMP_NUM_THREADS": "1"},
    }


def curves(api, job):
    kpi = api.get(f"/jobs/{job['id']}/metrics")["kpi"]
    return {name: [(point["x"], point["value"]) for point in curve["points"]] for name, curve in kpi.items()}


@pytest.mark.parametrize("writer", ["torch.utils.tensorboard", "tensorboardX"])
def test_curves_show_while_it_runs_and_go_on_after_a_kill(api, writer):
    job = api.submit(**training(writer, "--hang"))
    so_far = {"val_loss": 0.125, "attempt/a": 1, "attempt/b": 0}
    api.wait_until(job, lambda now: (now["progress"] or {}).get("metrics") == so_far, "the fourth epoch")
    wait_for(lambda: [len(curve) for curve in curves(api, job).values()] == [4] * 3, "every writer's flush")
    api.cancel(job)
    api.wait_ended(job)
    api.post(f"/jobs/{job['id']}/resume")
    assert api.wait_succeeded(job)["progress"]["step"] == 5
    assert curves(api, job) == {
        "val_loss": [(epoch, 1 / 2**epoch) for epoch in range(6)],
        "attempt/a": list(enumerate([1, 1, 2, 2, 2, 2])),
        "attempt/b": list(enumerate([0] * 6)),
    }


def test_a_search_stops_the_worse_trials_early_by_a_tag(api):
    search = {"algorithm": "hyperband", "metric": "val_loss", "max_epochs": 3, "max_trials": 3}
    search["space"] = {"lr": {"options": [1, 2, 4]}}
    search = api.wait_succeeded(api.submit(**training("tensorboardX"), search=search))["search"]
    trials = {trial["params"]["lr"]: (trial["epochs"], trial["value"]) for trial in search["trials"]}
    assert trials == {1: (3, 0.25), 2: (1, 2), 4: (1, 4)}


def test_a_curve_is_found_among_200_000_files_and_10_000_broken_event_files(api):
    litter = """
import os, signal, tensorboardX
os.makedirs("data"), os.makedirs("runs")
for number in range(200_000):
    open(f"data/{number}", "w").close()
for number in range(10_000):
    open(f"runs/events.out.tfevents.{number}", "wb").write(os.urandom(number % 100))
with tensorboardX.SummaryWriter("data/deeper") as writer:
    writer.add_scalar("loss", 0.5, 1)
signal.pause()
"""
    job = api.submit(**training("tensorboardX") | {"files": {"train.py": litter}})
    api.wait_until(job, lambda now: now["progress"], "the curve")
    api.cancel(job)
    assert api.wait_ended(job)["progress"]["metrics"] == {"loss": 0.5}
