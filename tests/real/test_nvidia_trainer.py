"""NVIDIA's real classifier, with the spec that the server renders and the status lines that it really writes."""

import pytest

CONFIG = """
[pools.local]
runtime = "process"
gpus = ["0"]
"""
OFF = {"enable": False}
SPEC = {
    "wandb": OFF,
    "model": {"backbone": {"type": "resnet_18"}},
    "dataset": {
        "img_size": 32,
        "batch_size": 64,
        "workers": 0,
        # Flips and turns make one digit into another.
        "augmentation": {
            "random_flip": OFF,
            "random_rotate": OFF,
            "random_color": OFF,
            "random_erase": OFF,
            "random_aug": OFF,
            "with_scale_random_crop": OFF,
            "with_random_crop": False,
            "with_random_blur": False,
        },
    },
    "train": {"num_epochs": 3, "optim": {"lr": 0.001}},
}
SLOW = 900


def curve(api, job, name):
    return [point["value"] for point in api.get(f"/jobs/{job['id']}/metrics")["kpi"][name]["points"]]


def test_it_trains_reports_and_is_evaluated_from_its_best_checkpoint(start_server, digits):
    api = start_server(CONFIG).api
    model = api.classification_model(digits, network="classification_pyt", release="6.26.3")
    train = api.submit(model=model, action="train", spec=SPEC)
    # It names no model settings, so it must get them from the training.
    evaluate = api.submit(model=model, action="evaluate", after=train["id"], spec={"wandb": OFF})

    seen = api.wait_until(train, lambda job: (job["progress"] or {}).get("epoch") is not None, "an epoch", SLOW)
    assert seen["state"] == "running"
    api.wait_succeeded(train, SLOW)
    assert b"  num_classes: 10\n" in api.file(train, "spec.yaml")
    accuracy = curve(api, train, "val_acc_1")
    print("validation accuracy by epoch:", accuracy)
    assert len(accuracy) == 3
    assert max(accuracy) > 0.7

    api.wait_succeeded(evaluate, SLOW)
    assert f"model_epoch_{accuracy.index(max(accuracy)):03}".encode() in api.file(evaluate, "spec.yaml")
    evaluated = curve(api, evaluate, "val_acc_1")[-1]
    print("evaluated:", evaluated)
    assert evaluated == pytest.approx(max(accuracy), abs=0.01)


def test_it_trains_on_a_dataset_in_format_auto_and_takes_new_images(start_server, digits):
    api = start_server(CONFIG).api
    train, new = (api.upload_dataset(name, digits[name], type=None, format="auto") for name in ["train", "test"])
    fields = {"network": "classification_pyt", "train_datasets": [train], "inference_dataset": new}
    model = api.post("/models", fields)["id"]
    training = api.submit(model=model, action="train", spec=SPEC)
    evaluate, inference = (
        api.submit(model=model, action=action, after=training["id"], spec={"wandb": OFF})
        for action in ["evaluate", "inference"]
    )
    api.wait_succeeded(evaluate, SLOW)
    print("on the held-out images:", curve(api, evaluate, "val_acc_1"))
    assert curve(api, evaluate, "val_acc_1")[-1] > 0.6
    api.wait_succeeded(inference, SLOW)
    assert api.file(inference, "inference/result.csv").count(b".png,") == 360
