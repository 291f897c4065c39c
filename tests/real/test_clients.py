"""NVIDIA's clients, unchanged, from login to a downloaded result."""

import ast
import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest
import requests

from harness import DEADLINE, wait_for
from tao_site import ENDLESS, Bucket, classification, tao_server, tar, untar

PYT = "classification_pyt"


@pytest.fixture(scope="module")
def server(start_module_server):
    with tao_server(start_module_server) as server:
        yield server


@pytest.fixture
def user(server):
    """An ordinary user, as a client for /taod/v1."""
    return server.api.new_user(f"user-{uuid.uuid4().hex[:8]}")


class Cli:
    """One client version, with a home of its own. Options are keywords; `dashed` spells them with dashes."""

    def __init__(self, version, program, network, base_url, home, dashed=False):
        self.bin = Path(os.environ["RIG_TOOLS"]) / f"tao-client-{version}" / "bin"
        self.program, self.network, self.home, self.dashed = program, network, home, dashed
        # Without a base URL, several of them would call NVIDIA.
        self.env = {"HOME": str(home), "BASE_URL": base_url, "TAO_BASE_URL": base_url, "TELEMETRY_OPT_OUT": "yes"}

    def run(self, program, *arguments, check=True):
        command = [self.bin / program, *map(str, arguments)]
        done = subprocess.run(
            command, env=self.env, cwd=self.home, input="", capture_output=True, text=True, timeout=DEADLINE
        )
        assert done.returncode == 0 or not check, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    def login(self, *options):
        return self.run(self.program, "login", *options)

    def __call__(self, command, *arguments, check=True, **options):
        for name, value in options.items():
            text = json.dumps(value) if isinstance(value, dict | list) else value
            arguments += (f"--{name.replace('_', '-') if self.dashed else name}", text)
        return self.run(self.program, self.network, command, *arguments, check=check)

    def json(self, command, *arguments, **options):
        """Clients print JSON or a Python literal."""
        text = self(command, *arguments, **options)
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text)


def assert_trained(archive, job):
    files = untar(archive)
    assert [name for name in files if name.startswith(f"{job}/") and name.endswith((".pth", ".hdf5"))], list(files)
    assert b"Execution status: PASS" in files[f"{job}/logs_from_toolkit.txt"]


def with_epochs(spec, epochs):
    if "train_config" in spec:
        spec["train_config"]["n_epochs"] = epochs
    elif "train_config" in spec["train"]:
        spec["train"]["train_config"]["runner"]["max_epochs"] = epochs
    else:
        spec["train"]["num_epochs"] = epochs
    return spec


@pytest.mark.parametrize(
    "version, group, network, layout",
    [("4.0.1", "classification", "classification", "default"), ("5.0.0.1", "classification-pyt", PYT, PYT)],
)
def test_early_clients_with_http_for_what_they_lack(server, user, tmp_path, version, group, network, layout):
    tao = Cli(version, "tao-client", group, f"{server.url}/default/api/v1/", tmp_path)
    identity = json.loads(tao.login("--ngc-api-key", user.key))
    tao.env |= {"USER": identity["user_id"], "TOKEN": identity["token"]}

    def http(method, path, **options):
        headers = {"Authorization": f"Bearer {identity['token']}"}
        url = f"{server.url}/api/v1/user/{identity['user_id']}/{path}"
        response = requests.request(method, url, headers=headers, timeout=DEADLINE, **options)
        assert response.status_code in (200, 201), response.text
        return response

    data = {}
    for split in ("train", "val", "test"):
        data[split] = tao("dataset-create", dataset_type="image_classification", dataset_format=layout)
        http("POST", f"dataset/{data[split]}/upload", files={"file": tar(classification(split))})
    model = tao("model-create", network_arch=network, encryption_key="k")
    datasets = {"train_datasets": [data["train"]], "eval_dataset": data["val"], "inference_dataset": data["test"]}
    http("PATCH", f"model/{model}", data=json.dumps(datasets))
    assert tao.json("model-automl-defaults", id=model)
    spec = tao.json("model-train-defaults", id=model)

    http("POST", f"model/{model}/specs/train", data=json.dumps(with_epochs(spec, 2)))
    job = tao("model-train", id=model)
    evaluation = tao("model-evaluate", id=model, job=job)
    user.wait_succeeded(evaluation)
    assert http("GET", f"model/{model}/job/{job}").json()["status"] == "Done"
    assert_trained(http("GET", f"model/{model}/job/{job}/download").content, job)

    http("POST", f"model/{model}/specs/train", data=json.dumps(with_epochs(spec, ENDLESS)))
    job = tao("model-train", id=model)
    user.wait_log(job, "epoch 1 of")
    tao("model-job-cancel", id=model, job=job)
    user.wait_state(job, "canceled")
    tao("model-job-resume", id=model, job=job)
    user.wait_log(job, "resuming after epoch 1")
    user.cancel(job)


def follow_and_download(tao, user, kind, model, job):
    """What every client from 5.2 to 6.0 does with a job."""
    which = {"id": model, "job": job, "job_type": kind}
    user.wait_succeeded(job)
    status = tao.json("get-action-status", **which)
    assert status["status"] == "Done"
    assert status["result"]["epoch"] == 2
    files = tao.json("list-job-files", **which, retrieve_logs=True, retrieve_specs=False)
    assert [name for name in files if name.endswith(".pth")]
    assert_trained(Path(tao("download-entire-job", **which, workdir=tao.home).splitlines()[-1]).read_bytes(), job)
    return which


def interrupt_and_resume(tao, user, model, spec, command, state):
    job = tao("experiment-run-action", id=model, action="train", specs=with_epochs(spec, ENDLESS))
    user.wait_log(job, "epoch 1 of")
    tao(command, id=model, job=job, job_type="experiment")
    user.wait_state(job, state)
    tao("job-resume", id=model, job=job, specs=with_epochs(spec, 3))
    user.wait_succeeded(job)
    assert "resuming after epoch 1" in user.log(job)


@pytest.mark.parametrize(
    "version, program, group, kind",
    [("5.2.0", "tao-client", "classification-pyt", "model"), ("5.3.0", "nvtl", PYT, "experiment")],
)
def test_clients_that_upload(server, user, tmp_path, version, program, group, kind):
    tao = Cli(version, program, group, f"{server.url}/default/api/v1", tmp_path)
    tao.login("--ngc-api-key", user.key)
    data = {}
    for split in ("train", "val"):
        (tmp_path / "part.tar.gz").write_bytes(tar(classification(split)))
        data[split] = tao("dataset-create", dataset_type="image_classification", dataset_format=PYT)
        tao("dataset-upload", id=data[split], path="part.tar.gz")
    model = tao(f"{kind}-create", network_arch=PYT, encryption_key="k")
    datasets = {"train_datasets": [data["train"]], "eval_dataset": data["val"]}
    tao("patch-artifact-metadata", id=model, job_type=kind, update_info=datasets)
    spec = with_epochs(tao.json("get-spec", id=model, action="train", job_type=kind), 2)
    if kind == "model":
        tao("post-spec", id=model, action="train", job_type=kind, specs=spec)
        job = tao("run-action", id=model, action="train", job_type=kind)
    else:
        job = tao("experiment-run-action", id=model, action="train", specs=spec)

    which = follow_and_download(tao, user, kind, model, job)
    assert "Done EOF" in Path(tao("get-log-file", **which, workdir=tmp_path)).read_text().splitlines()
    if kind == "experiment":
        interrupt_and_resume(tao, user, model, spec, "job-cancel", "canceled")
    tao(f"{kind}-delete", id=model)
    for dataset in data.values():
        tao("dataset-delete", id=dataset)
    assert user.get("/datasets")["datasets"] == []


@pytest.mark.parametrize("version, key_option", [("5.5.1", "--ngc-api-key"), ("6.0.0", "--ngc-key")])
def test_clients_with_workspaces(server, user, tmp_path, version, key_option):
    bucket = Bucket()
    tao = Cli(version, "tao", PYT, f"{server.url}/default/api/v1", tmp_path)
    tao.login(key_option, user.key, "--ngc-org-name", "lab")
    workspace = tao("workspace-create", name="w", cloud_type="aws", cloud_details=bucket.details)
    data = {}
    for split, use in (("train", "training"), ("val", "evaluation")):
        place = {"workspace": workspace, "cloud_file_path": bucket.store(classification(split)), "use_for": [use]}
        data[split] = tao("dataset-create", dataset_type="image_classification", dataset_format=PYT, **place)
    wait_for(lambda: tao.json("get-metadata", id=data["val"], job_type="dataset")["status"] == "pull_complete", "data")
    model = tao("experiment-create", network_arch=PYT, encryption_key="k", workspace=workspace)
    datasets = {"train_datasets": [data["train"]], "eval_dataset": data["val"]}
    tao("patch-artifact-metadata", id=model, job_type="experiment", update_info=datasets)
    spec = with_epochs(tao.json("get-spec", id=model, action="train", job_type="experiment"), 2)
    job = tao("experiment-run-action", id=model, action="train", specs=spec)

    which = follow_and_download(tao, user, "experiment", model, job)
    if version == "5.5.1":
        log = Path(tao("get-log-file", **which, workdir=tmp_path)).read_text()
    else:
        log = tao("get-job-logs", **which, workdir=tmp_path)
    assert "Done EOF" in log.splitlines()
    assert b"epoch 2 of 2" in bucket.call(f"results/{job}/microservices_log.txt")

    interrupt_and_resume(tao, user, model, spec, "job-pause", "paused")
    tao("experiment-delete", id=model)


def test_last_command_line_client(server, user, tmp_path):
    bucket = Bucket()
    tao = Cli("6.26.3", "tao", PYT, server.url, tmp_path, dashed=True)
    tao.login("--ngc-key", user.key, "--ngc-org-name", "lab")
    workspace = tao.json("create-workspace-aws", name="w", output="json", **bucket.details)["id"]
    kind = {"dataset_type": "image_classification", "dataset_format": PYT, "workspace_id": workspace}
    path = bucket.store(classification("train"))
    dataset = tao.json("create-dataset", **kind, cloud_file_path=path, use_for="training", output="json")["id"]
    spec = with_epochs(tao.json("get-job-schema", "--defaults-only", action="train", output="json"), 2)
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "endless.json").write_text(json.dumps(with_epochs(spec, ENDLESS)))
    data = {"train_dataset": dataset, "eval_dataset_uri": bucket.store(classification("val"))}
    what = {"kind": "experiment", "action": "train", "name": "first", "encryption_key": "k", "specs": "@endless.json"}
    job = tao.json("create-job", **what, **data, workspace_id=workspace, output="json")["id"]

    user.wait_log(job, "epoch 1 of")
    tao("pause-job", job_id=job)
    tao("resume-job", job_id=job, specs="@spec.json")
    user.wait_succeeded(job)
    assert tao.json("get-job-status", job_id=job)["status"] == "Done"
    assert "epoch 2 of 2" in tao("get-job-logs", job_id=job)
    assert "first" in tao("list-jobs")
    assert dataset[:30] in tao("list-datasets")
    assert workspace[:30] in tao("list-workspaces")
    assert "local" in tao("get-gpu-types")
    # The client saves the file, then fails on a method that paths do not have.
    tao("download-entire-job", job_id=job, workdir=tmp_path, check=False)
    assert_trained((tmp_path / f"{job}.tar.gz").read_bytes(), job)
    assert b"epoch 2 of 2" in bucket.call(f"results/{job}/microservices_log.txt")
    tao("delete-job", "--confirm", job_id=job)
    assert user.request("GET", f"/jobs/{job}").status_code == 404


SDK_SCRIPT = """
import contextlib, json, sys, time
from tao_sdk.client import TaoClient

key, details, train, val = json.loads(sys.argv[1])
tao = TaoClient()
tao.login(ngc_key=key, ngc_org_name="lab")
workspace = tao.create_workspace("w", "aws", {"cloud_type": "aws", **details})["id"]
dataset = tao.create_dataset("image_classification", "classification_pyt", workspace, train, use_for=["training"])
specs = tao.get_job_schema(network_arch="classification_pyt", action="train")["default"]
specs["train"]["num_epochs"] = 2
job = tao.create_job(
    kind="experiment", action="train", specs=specs, name="j", network_arch="classification_pyt",
    workspace=workspace, train_datasets=[dataset["id"]], eval_dataset_uri=val,
)["id"]
while (metadata := tao.get_job_metadata(job))["status"] not in ("Done", "Error"):
    time.sleep(0.1)
with contextlib.suppress(AttributeError):  # Raised after the file is saved.
    tao.download_entire_job(job, ".")
print(json.dumps([metadata, tao.get_job_logs(job), tao.list_job_files(job)]))
"""


def test_last_sdk(server, user, tmp_path):
    bucket = Bucket()
    train = bucket.store(classification("train"))
    val = f"aws://{bucket.details['cloud_bucket_name']}{bucket.store(classification('val'))}"
    tao = Cli("6.26.3", "tao", PYT, server.url, tmp_path)
    printed = tao.run("python", "-c", SDK_SCRIPT, json.dumps([user.key, bucket.details, train, val]))
    job, log, files = json.loads(printed)
    assert job["status"] == "Done", job
    assert job["job_details"][job["id"]]["epoch"] == 2
    assert "epoch 2 of 2" in log
    assert [name for name in files if name.endswith(".pth")]
    assert_trained((tmp_path / f"{job['id']}.tar.gz").read_bytes(), job["id"])
