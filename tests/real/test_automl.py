"""AutoML over the bundled trainer, on scikit-learn's digits."""

import json

import pytest

from harness import digits_archives


def test_a_search_survives_a_kill_and_evaluation_confirms_its_best_model(start_server, trainer_python, tmp_path):
    server = start_server(
        '[pools.local]\nexecutor = "local"\nruntime = "process"\n', env={"TAOD_PYTHON": trainer_python}
    )
    api = server.api
    model = api.classification_model(digits_archives(tmp_path, every=4))
    spec = {"model": {"backbone": "resnet10t", "pretrained": False}, "dataset": {"image_size": 32}}
    settings = {"algorithm": "asha", "max_trials": 3, "max_epochs": 3, "epoch_multiplier": 2, "parallel": 2, "seed": 1}
    settings["space"] = {"train.lr": {"min": 1e-4, "max": 1e-2}, "train.weight_decay": {}}
    job = api.submit(model=model, action="train", spec=spec, search=settings)

    api.wait_until(job, lambda now: now["search"]["best"], "a first result", timeout=600)
    server.restart()
    search = api.wait_succeeded(job, timeout=600)["search"]
    print(api.log(job))

    best = search["best"]
    assert best["value"] == max(trial["value"] for trial in search["trials"]) > 0.8
    runs = sorted((trial["epochs"], api.job(trial["job"])["attempts"]) for trial in search["trials"])
    assert runs == [(2, 1), (2, 1), (6, 2)]
    lines = [json.loads(line) for line in api.file(best["job"], "status.json").splitlines()]
    assert [line["epoch"] for line in lines if "epoch" in line and "kpi" in line] == [1, 2, 3, 4, 5, 6]

    evaluation = api.wait_succeeded(api.submit(model=model, action="evaluate", after=job["id"]), timeout=600)
    assert evaluation["progress"]["metrics"]["val_macro_f1"] == pytest.approx(best["value"])
