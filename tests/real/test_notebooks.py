"""The calls that NVIDIA's REST and SDK notebooks make, in their order, checking the fields that they read."""

import json
import uuid

import pytest
import requests

from harness import DEADLINE, wait_for
from tao_site import COCO, KITTI, MASKS, Bucket, classification, tao_server, tar, untar

UPLOADING = ["5.0", "5.2", "5.3"]
WITH_WORKSPACES = ["5.5", "6.0", "6.26.3"]
USES = {"train": "training", "eval": "evaluation", "inference": "testing"}


@pytest.fixture(scope="module")
def server(start_module_server):
    with tao_server(start_module_server) as server:
        yield server


def assign(spec, changes):
    """As a notebook does: a missing parent object is an error."""
    for path, value in changes.items():
        *parents, leaf = path.split(".")
        node = spec
        for parent in parents:
            node = node[parent]
        node[leaf] = value
    return spec


class Notebook50:
    """Each later version states only how it differs."""

    datasets, models, jobs, verb, pretrained_field = "dataset", "model", "job", "/", "ptm"
    uploaded = "Data successfully uploaded"

    def __init__(self, url, key, network):
        self.url, self.network, self.headers = url, network, {}
        self.data, self.owners = {}, {}
        identity = self.login(key)
        self.headers = {"Authorization": f"Bearer {identity['token']}"}
        self.base = self.base_path(identity["user_id"])

    def send(self, method, path, body=None, **options):
        url = f"{self.url}{path if path.startswith('/') else f'{self.base}/{path}'}"
        data = None if body is None else json.dumps(body)
        response = requests.request(method, url, data=data, headers=self.headers, timeout=DEADLINE, **options)
        assert response.status_code in (200, 201), f"{method} {path}: {response.status_code} {response.text}"
        return response

    def call(self, method, path, body=None, **query):
        return self.send(method, path, body, params=query).json()

    def listed(self, collection, **query):
        return self.call("GET", collection, **query)

    def login(self, key):
        return self.call("GET", f"/api/v1/login/{key}")

    def base_path(self, user):
        return f"/api/v1/user/{user}"

    def add_dataset(self, role, kind, layout, files):
        self.data[role] = self.call("POST", self.datasets, {"type": kind, "format": layout})["id"]
        path = f"{self.datasets}/{self.data[role]}"
        self.call("PATCH", path, {"name": role, "description": "Mine", "docker_env_vars": {}})
        for name, text in files.items():
            reply = self.send("POST", f"{path}{self.verb}upload", files={"file": tar({name: text})})
            assert reply.json()["message"] == self.uploaded

    def create_model(self, **fields):
        assert all({"id", "type", "format", "name"} <= dataset.keys() for dataset in self.listed(self.datasets))
        fields |= {
            "network_arch": self.network,
            "encryption_key": "nvidia_tlt",
            "checkpoint_choose_method": "best_model",
        }
        created = self.call("POST", self.models, fields)["id"]
        self.model = f"{self.models}/{created}"
        assert created in [model["id"] for model in self.listed(self.models) if model["network_arch"] == self.network]
        train = self.data["train"]
        datasets = {"train_datasets": [train], "eval_dataset": self.data["eval"], "calibration_dataset": train}
        self.call("PATCH", self.model, datasets | {"inference_dataset": self.data["inference"]})

    def pretrained_models(self):
        models = self.listed(self.models)
        assert all(isinstance(model["ngc_path"], str) for model in models)
        models = [model for model in models if model["network_arch"] == self.network and "encryption_key" not in model]
        assert all({"name", "version", "additional_id_info"} <= model.keys() for model in models)
        return models

    def start_from(self, suffix):
        chosen = next(model["id"] for model in self.pretrained_models() if model["ngc_path"].endswith(suffix))
        self.change_model({self.pretrained_field: [chosen]})

    def change_model(self, fields):
        self.call("PATCH", self.model, fields)

    def schema(self, action, owner=None):
        return self.call("GET", f"{owner or self.model}/specs/{action}/schema")

    def enable_automl(self):
        parameters = self.schema("train")["automl_default_parameters"]
        assert parameters
        self.change_model(self.automl_fields(parameters))

    def automl_fields(self, _parameters):
        counts = {"automl_max_recommendations": 3, "automl_R": 27, "automl_nu": 3, "epoch_multiplier": 1}
        lists = {"automl_add_hyperparameters": "[]", "automl_remove_hyperparameters": "[]"}
        return {"automl_enabled": True, "automl_algorithm": "Bayesian", "metric": "kpi", **counts, **lists}

    def submit(self, owner, action, spec, parent):
        self.call("POST", f"{owner}/specs/{action}", spec)
        (job,) = self.call("POST", f"{owner}/job", {"job": parent, "actions": [action]})
        return job

    def job_path(self, job):
        return f"{self.owners[job]}/{self.jobs}/{job}"

    def run(self, action, parent=None, changes=None, dataset=None):
        owner = f"{self.datasets}/{self.data[dataset]}" if dataset else self.model
        job = self.submit(owner, action, assign(self.schema(action, owner)["default"], changes or {}), parent)
        self.owners[job] = owner

        def done():
            reply = self.call("GET", self.job_path(job))
            assert reply["status"] != "Error", reply
            return reply["status"] == "Done"

        wait_for(done, f"{action} to end")
        return job

    def optimise(self, train, changes):
        self.run("evaluate", self.run("retrain", self.run("prune", train), changes))

    def download(self, job):
        return untar(self.send("GET", f"{self.job_path(job)}{self.verb}download").content)

    def after_training(self, job):
        pass

    def clean_up(self):
        pass


class Notebook52(Notebook50):
    def login(self, key):
        return self.call("POST", "/api/v1/login", {"ngc_api_key": key})

    def optimise(self, train, changes):
        self.call("POST", f"{self.model}/specs/retrain", assign(self.schema("retrain")["default"], changes))
        hints = {"parent_id": self.model.partition("/")[2], "parent_job_type": "model"}
        chain = self.call(
            "POST", f"{self.model}/job", {"job": train, "actions": ["prune", "retrain", "evaluate"], **hints}
        )
        for parent, job in zip([train, *chain], chain, strict=False):
            path = f"{self.model}/job/{job}"
            wait_for(lambda path=path: self.call("GET", path)["status"] in ("Done", "Error"), "the chain")
            assert (self.call("GET", path)["status"], self.call("GET", path)["parent_id"]) == ("Done", parent)

    def size(self, job):
        return int(self.send("HEAD", f"{self.job_path(job)}{self.verb}download").headers["Content-Length"])

    def download(self, job):
        assert self.call("GET", f"{self.job_path(job)}{self.verb}list_files")
        archive = self.send("GET", f"{self.job_path(job)}{self.verb}download").content
        assert len(archive) == self.size(job)
        return untar(archive)

    def after_training(self, job):
        model = self.call("GET", self.model)
        assert model["checkpoint_choose_method"] == "best_model"
        self.change_model(
            {"checkpoint_choose_method": "latest_model", "checkpoint_epoch_number": model["checkpoint_epoch_number"]}
        )

    def clean_up(self):
        self.call("DELETE", self.model)
        for dataset in self.data.values():
            self.call("DELETE", f"{self.datasets}/{dataset}")


class Notebook53(Notebook52):
    datasets, models, jobs, verb, pretrained_field = "datasets", "experiments", "jobs", ":", "base_experiment"
    uploaded = "Server recieved file and upload process started"
    optimise = Notebook50.optimise

    def base_path(self, user):
        return f"/api/v1/users/{user}"

    def automl_fields(self, parameters):
        return super().automl_fields(parameters) | {
            "automl_algorithm": "bayesian",
            "override_automl_disabled_params": False,
        }

    def submit(self, owner, action, spec, parent):
        return self.call("POST", f"{owner}/jobs", {"parent_job_id": parent, "action": action, "specs": spec})

    def size(self, job):
        return self.call("GET", self.job_path(job))["job_tar_stats"]["file_size"]


class Notebook55(Notebook53):
    def __init__(self, url, key, network):
        super().__init__(url, key, network)
        self.bucket = Bucket()
        workspace = {"name": "AWS", "cloud_type": "aws", "cloud_specific_details": self.bucket.details}
        self.workspace = self.call("POST", "workspaces", workspace)["id"]

    def base_path(self, user):
        return "/api/v1/orgs/lab"

    def listed(self, collection, **query):
        return self.call("GET", collection, **query)[collection]

    def add_dataset(self, role, kind, layout, files, **fields):
        fields |= {"type": kind, "format": layout, "workspace": self.workspace}
        self.data[role] = self.call("POST", "datasets", fields | {"cloud_file_path": self.bucket.store(files)})["id"]

        def pulled():
            reply = self.call("GET", f"datasets/{self.data[role]}")
            assert reply["status"] != "invalid_pull", reply
            return reply["status"] == "pull_complete"

        wait_for(pulled, "the pull")

    def create_model(self):
        super().create_model(workspace=self.workspace)

    def pretrained_models(self, path="experiments:base"):
        models = self.call("GET", path, network_arch=self.network)["experiments"]
        assert all({"id", "name", "version", "network_arch", "ngc_path"} <= model.keys() for model in models)
        return models

    def automl_fields(self, parameters):
        settings = super().automl_fields(parameters)
        return {"metric": settings.pop("metric"), "automl_settings": settings}

    def after_training(self, job):
        super().after_training(job)
        self.publish(job)

    def publish(self, job):
        about = {"display_name": f"TAO {self.network}", "description": "Trained", "team_name": "tao"}
        assert self.call("POST", f"{self.job_path(job)}:publish_model", about)["message"]


class Notebook60(Notebook55):
    def login(self, key):
        return self.call("POST", "/api/v1/login", {"ngc_org_name": "lab", "ngc_key": key, "enable_telemetry": False})

    def add_dataset(self, role, kind, layout, files):
        super().add_dataset(role, kind, layout, files, use_for=[USES[role]])

    def automl_fields(self, parameters):
        settings = {"automl_enabled": True, "automl_algorithm": "bayesian", "automl_max_recommendations": 3}
        return {"metric": "kpi", "automl_settings": settings | {"automl_hyperparameters": str(parameters)}}


class Notebook6263(Notebook60):
    """There is no model: each job says everything, and names its data by URI."""

    model = None
    size = Notebook52.size

    def login(self, key):
        return self.call("POST", "/api/v2/login", {"ngc_org_name": "lab", "ngc_key": key, "enable_telemetry": False})

    def base_path(self, user):
        return "/api/v2/orgs/lab"

    def add_dataset(self, role, kind, layout, files):
        self.data[role] = self.bucket.store(files)

    def create_model(self):
        assert self.call("GET", f"workspaces/{self.workspace}")["cloud_type"] == "aws"
        self.fields = {"kind": "experiment", "network_arch": self.network, "encryption_key": "tlt_encode"}
        self.fields["docker_env_vars"] = {"HF_TOKEN": "your_huggingface_token"}
        self.pretrained_field = "base_experiment_ids"

    def change_model(self, fields):
        self.fields |= fields

    def pretrained_models(self):
        return super().pretrained_models("jobs:list_base_experiments")

    def schema(self, action, owner=None):
        return self.call("GET", "jobs:schema", network_arch=self.network, action=action)

    def automl_fields(self, parameters):
        settings = {"automl_enabled": True, "automl_algorithm": "bayesian", "automl_delete_intermediate_ckpt": False}
        settings |= {"automl_hyperparameters": str(parameters), "metric": "kpi"}
        return {"automl_settings": settings | {"algorithm_specific_params": {"automl_max_recommendations": 3}}}

    def submit(self, owner, action, spec, parent):
        train, val, test = (self.data[role] for role in USES)
        data = {
            "train": {"train_dataset_uris": [train], "eval_dataset_uri": val, "inference_dataset_uri": test},
            "evaluate": {"eval_dataset_uri": val},
            "export": {"train_dataset_uris": [train], "inference_dataset_uri": test},
            "quantize": {"train_dataset_uris": [train], "eval_dataset_uri": val, "calibration_dataset_uri": train},
            "inference": {"eval_dataset_uri": val, "inference_dataset_uri": test},
        }.get(action, {})
        job = {"name": action, "workspace": self.workspace, "action": action, "specs": spec, "parent_job_id": parent}
        created = self.call("POST", "jobs", self.fields | job | data)["id"]
        self.fields.pop("automl_settings", None)
        return created

    def job_path(self, job):
        return f"jobs/{job}"

    def after_training(self, job):
        self.call("PATCH", f"jobs/{job}", {"checkpoint_choose_method": "latest_model", "checkpoint_epoch_number": {}})
        self.publish(job)

    def clean_up(self):
        for job in self.owners:
            self.call("DELETE", f"jobs/{job}")
        assert self.listed("jobs") == []


NOTEBOOKS = dict(
    zip(
        UPLOADING + WITH_WORKSPACES,
        [Notebook50, Notebook52, Notebook53, Notebook55, Notebook60, Notebook6263],
        strict=True,
    )
)


@pytest.fixture
def open_notebook(server):
    def start(version, network):
        return NOTEBOOKS[version](server.url, server.api.new_user(f"user-{uuid.uuid4().hex[:8]}").key, network)

    return start


def deploy_and_infer(notebook, train, engine_changes):
    engine = notebook.run("gen_trt_engine", notebook.run("export", train), engine_changes)
    for parent in (train, engine):
        assert any(name.endswith("result.csv") for name in notebook.download(notebook.run("inference", parent)))
    notebook.clean_up()


@pytest.mark.parametrize("automl", [False, True], ids=["plain", "automl"])
@pytest.mark.parametrize("version", NOTEBOOKS)
def test_classification(open_notebook, version, automl):
    notebook = open_notebook(version, "classification_pyt")
    notebook.add_dataset("train", "image_classification", "classification_pyt", classification("train"))
    notebook.add_dataset("eval", "image_classification", "classification_pyt", classification("val"))
    notebook.add_dataset("inference", "image_classification", "raw", classification("test"))
    notebook.create_model()
    notebook.start_from(f"pretrained_fan_classification_imagenet:fan_hybrid_{'small' if version >= '6' else 'tiny'}")
    if automl:
        notebook.enable_automl()
    epochs = "train.num_epochs" if version >= "6" else "train.train_config.runner.max_epochs"
    train = notebook.run("train", changes={epochs: 2, "train.num_gpus": 1})

    files = notebook.download(train)
    results = f"{train}/best_model/" if automl else f"{train}/"
    assert any(name.startswith(results) and name.endswith(".pth") for name in files), list(files)
    if automl:
        assert any(name.startswith(results) and name.endswith(".yaml") for name in files), list(files)
        trials = json.loads(files[f"{results}controller.json"])
        assert [trial["id"] for trial in trials] == [0, 1, 2]
        assert all(0 < trial["result"] < 1 for trial in trials)

    notebook.after_training(train)
    evaluation = notebook.run("evaluate", train)
    if not automl and version != "5.0":
        assert b"model_epoch_002.pth" in notebook.download(evaluation)[f"{evaluation}/logs_from_toolkit.txt"]
    if version == "6.26.3":
        layers = [{"module_name": "Linear", "weights": {"dtype": "float8_e4m3fn"}}]
        quantized = notebook.run("quantize", train, {"quantize.layers": layers})
        notebook.run("inference", quantized, {"inference.is_quantized": True, "quantize.layers": layers})
        onnx = {"quantize.backend": "modelopt.onnx", "quantize.mode": "static_ptq", "quantize.algorithm": "max"}
        notebook.run("gen_trt_engine", notebook.run("quantize", notebook.run("export", train), onnx))
    deploy_and_infer(notebook, train, {"gen_trt_engine.tensorrt.data_type": "fp16"})


@pytest.mark.parametrize("version", ["5.2", "5.3"])
def test_the_default_classifier_of_notebooks_that_upload(open_notebook, version):
    """Its evaluation set has format `default`, but no class folders."""
    labels = "fname,base_color,category,season\n1.jpg,Red,Shoes,Fall\n"
    training = {"images_train/1.jpg": "a shoe", "train.csv": labels, "val.csv": labels}
    notebook = open_notebook(version, "multitask_classification")
    notebook.add_dataset("train", "image_classification", "custom", training)
    notebook.add_dataset("eval", "image_classification", "default", {"images_val/1.jpg": "a shoe", "val.csv": labels})
    notebook.add_dataset("inference", "image_classification", "raw", {"images_test/1.jpg": "a shoe"})
    notebook.create_model()
    notebook.start_from("pretrained_classification:resnet10")
    changes = {"training_config.num_epochs": 10, "gpus": 1}
    train = notebook.run("train", changes=changes)
    notebook.run("evaluate", train)
    notebook.optimise(train, changes)
    deploy_and_infer(notebook, train, {})


@pytest.mark.parametrize("version", ["5.5", "6.0"])
def test_the_default_classifier_of_notebooks_with_workspaces(open_notebook, version):
    """They post the whole default spec back and never set the number of classes, which the trainer checks."""
    notebook = open_notebook(version, "classification_tf2")
    notebook.add_dataset("train", "image_classification", "classification_tf2", classification("train"))
    notebook.add_dataset("eval", "image_classification", "classification_tf2", classification("val"))
    notebook.add_dataset("inference", "image_classification", "raw", classification("test"))
    notebook.create_model()
    notebook.start_from("pretrained_classification_tf2:efficientnet_b0")
    changes = {"train.num_epochs": 2}
    if version == "6.0":
        changes |= {"train.validation_interval": 2, "train.checkpoint_interval": 2}
    train = notebook.run("train", changes=changes)
    assert notebook.call("GET", notebook.job_path(train))["specs"]["dataset"]["num_classes"] == 2
    notebook.run("evaluate", train)
    notebook.optimise(train, changes)
    deploy_and_infer(notebook, train, {})


@pytest.mark.parametrize("version", ["5.2", "5.3"])
def test_instance_segmentation(open_notebook, version):
    notebook = open_notebook(version, "mask_rcnn")
    for role in USES:
        notebook.add_dataset(role, "instance_segmentation", "coco", COCO)
    converted = None
    for role in ("train", "eval"):
        converted = notebook.run("convert", converted, dataset=role)
    notebook.create_model()
    notebook.start_from("pretrained_instance_segmentation:resnet18")
    changes = {"num_epochs": 5, "gpus": 1, "num_examples_per_epoch": 5000}
    train = notebook.run("train", converted, changes)
    notebook.run("evaluate", train)
    notebook.optimise(train, changes)
    deploy_and_infer(notebook, train, {})


@pytest.mark.parametrize("version", UPLOADING)
def test_detection_with_converted_datasets(open_notebook, version):
    notebook = open_notebook(version, "detectnet_v2")
    for role in USES:
        notebook.add_dataset(role, "object_detection", "raw" if role == "inference" else "kitti", KITTI)
    converted = None
    for role in ("train", "eval"):
        converted = notebook.run("convert", converted, {"kitti_config.image_extension": ".jpg"}, dataset=role)
    notebook.create_model()
    notebook.start_from("detectnet_v2:resnet18")
    changes = {"training_config.num_epochs": 10, "gpus": 1, "dataset_config.image_extension": "jpg"}
    train = notebook.run("train", converted, changes)
    notebook.after_training(train)
    notebook.run("evaluate", train)
    notebook.optimise(train, changes)
    deploy_and_infer(notebook, train, {"data_type": "int8"})


@pytest.mark.parametrize("version", WITH_WORKSPACES)
def test_detection_from_a_bucket(open_notebook, version):
    notebook = open_notebook(version, "dino")
    for role in USES:
        notebook.add_dataset(role, "object_detection", "coco_raw" if role == "inference" else "coco", COCO)
    notebook.create_model()
    notebook.start_from("pretrained_dino_nvimagenet:resnet50")
    train = notebook.run("train", changes={"train.num_epochs": 10, "dataset.num_classes": 5, "train.num_gpus": 1})
    notebook.after_training(train)
    notebook.run("evaluate", train, {"dataset.num_classes": 5})
    deploy_and_infer(notebook, train, {"gen_trt_engine.tensorrt.data_type": "FP16", "dataset.num_classes": 5})


@pytest.mark.parametrize("version", NOTEBOOKS)
def test_segmentation(open_notebook, version):
    network, pretrained, changes = {
        "5.5": ("segformer", "pretrained_segformer_imagenet:fan_hybrid_tiny", {"train.max_iters": 1000}),
        "6.0": ("segformer", "pretrained_segformer_imagenet:fan_hybrid_small", {"dataset.segment.batch_size": 4}),
        "6.26.3": ("segformer", "pretrained_segformer_imagenet:fan_hybrid_small", {"train.num_epochs": 2}),
    }.get(version, ("unet", "pretrained_semantic_segmentation:resnet18", {"training_config.epochs": 2, "gpus": 1}))
    notebook = open_notebook(version, network)
    for role in USES:
        notebook.add_dataset(role, "segmentation" if version >= "6" else "semantic_segmentation", "unet", MASKS)
    notebook.create_model()
    notebook.start_from(pretrained)
    train = notebook.run("train", changes=changes)
    notebook.after_training(train)
    notebook.run("evaluate", train)
    if network == "unet":
        notebook.optimise(train, changes)
    deploy_and_infer(notebook, train, {})
