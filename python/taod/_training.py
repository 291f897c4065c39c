"""From a folder of images to a model's files, by the rules of `taod train` and `taod predict`.

Nothing is kept on this side. A dataset's description holds the checksum of its files and a model's its settings, so
the same call or command finds them again, and a changed one does not.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _download
from ._errors import ApiError, TaodError
from ._http import Server, plain
from ._job import Job
from ._records import Dataset, Model
from ._requests import find
from ._terminal import printable, remark
from ._upload import Source

RESULTS = "taod-results"
TYPES = {
    "classification": "image_classification",
    "detection": "object_detection",
    "segmentation": "semantic_segmentation",
}
NETWORKS = dict(zip(TYPES.values(), ["classification_timm", "detection_torch", "segmentation_torch"]))
BY_TRAIN, BY_PREDICT = "Made by taod train: ", "Made by taod predict: "
# How a summary's problem starts if not even an inference gets its image.
UNUSABLE = ("the image cannot be read", "images of this kind are not read")


@dataclass(frozen=True)
class Run:
    """What `Client.train` or `Client.predict` made."""

    dataset: Dataset
    model: Model
    jobs: dict[str, Job]
    """By action."""
    metrics: dict[str, float]
    """The evaluation's scores. A prediction has none."""
    output: Path
    """The folder with the downloaded files."""


def settings(spec: Mapping[str, Any] | None, gpus: int | None, pool: str | None) -> dict[str, Any]:
    """Two calls that differ in these are not the same one."""
    return dict(plain({"spec": spec or {}, "gpus": gpus, "pool": pool}))


def train(
    server: Server,
    path: Path,
    task: str | None,
    network: str | None,
    name: str | None,
    output: Path | None,
    chosen: dict[str, Any],
) -> Run:
    if name is not None and name != _as_folder(name):
        raise TaodError("`name` also names a folder, so it cannot be empty, `.` or `..`, or hold `/`, `\\` or `:`")
    kind, me = _dataset_type(server, task, network), server.get("me")["id"]
    dataset, base = _upload(server, me, path, kind, output)
    found = _describe(dataset)
    network = network or NETWORKS[found]
    models, wanted = server.get("models", owner=me)["models"], name or base
    fields = {"network": network, "train_datasets": [dataset.id]}
    named_so = [model for model in models if re.fullmatch(rf"{re.escape(wanted)}(-\d+)?", model["name"])]
    model = _made_before(server, named_so, fields, BY_TRAIN, chosen)
    if model is None:
        taken = {model["name"] for model in models}
        free = _free(wanted, lambda name: name in taken or Path(RESULTS, _as_folder(name)).exists())
        if free != wanted:
            remark(f"the name {wanted} is taken, so this model is called {free}")
        model = _create(server, free, fields, BY_TRAIN, chosen)
    folder = output or Path(RESULTS, _as_folder(model.name))

    spec, actions = dict(chosen["spec"]), server.get(f"networks/{network}")["actions"]
    later = {action: spec.pop(action, None) for action in ("evaluate", "export") if action in actions}
    with _deleted_if_unused(server, model):
        if not _newest(server, model, name=_job_name(model, "train")):
            _refuse_to_replace([folder / name for name in ("model.onnx", "labels.txt", "results.json")])
            for action, section in later.items():
                _check_early(server, model, action, section, chosen["pool"])
        # All at once, so that they go on without this call.
        jobs = {"train": _ensure(server, model, "train", spec, chosen["gpus"], chosen["pool"], None)}
        for action, section in later.items():
            own = {} if section is None else {action: section}
            jobs[action] = _ensure(server, model, action, own, None, chosen["pool"], jobs["train"])
    remark(f"training {model.name} with {network}: {jobs['train'].url}")
    jobs["train"].watch()
    for job in jobs.values():
        job.wait(check=True)
    return Run(dataset, model, jobs, _save_model(server, jobs, folder), folder)


def predict(server: Server, wanted: Any, path: Path, output: Path | None, chosen: dict[str, Any]) -> Run:
    """The images belong to a second model, whose job follows the training. So the trained one stays as it is."""
    trained = Model(server, server.get(f"models/{find(server, 'models', wanted)}"))
    training = _newest(server, trained, action="train", state="succeeded") or _newest(server, trained, action="train")
    if training is None:
        raise TaodError(f"the model {trained.name} has not been trained; train() makes one that is")
    if training.state in ("failed", "canceled", "paused"):
        raise TaodError(f"the training of {trained.name} is not finished: job {training.id} was left {training.state}")
    me = server.get("me")["id"]
    dataset, _ = _upload(server, me, path, None, output)
    models, chosen = server.get("models", owner=me)["models"], {**chosen, "training": training.id}
    model = _made_before(server, models, {"inference_dataset": dataset.id}, BY_PREDICT, chosen)
    if model is None:
        name = _free(f"{trained.name} on {dataset.name}", {model["name"] for model in models}.__contains__)
        fields = {key: trained.data.get(key) for key in ("network", "release", "encryption_key", "train_datasets")}
        model = _create(server, name, {**fields, "inference_dataset": dataset.id}, BY_PREDICT, chosen)
    with _deleted_if_unused(server, model):
        job = _ensure(server, model, "inference", chosen["spec"], chosen["gpus"], chosen["pool"], training)
    job.watch()
    job.wait(check=True)
    images = _as_folder(model.name.removeprefix(f"{trained.name} on "))
    folder = output or Path(RESULTS, _as_folder(trained.name), "predictions", images)
    # NVIDIA's TensorFlow 1 networks write at the top.
    files = _save_new(server, job, folder, "inference/(.+)") or _save_new(server, job, folder, "(.+)")
    _report_left_out(dataset, folder, files)
    return Run(dataset, model, {"inference": job}, {}, folder)


def _report_left_out(dataset: Dataset, folder: Path, files: list[str]) -> None:
    labels = dataset.summary()["labels"]
    lines = [f"{it['file']}: {it['problem']}" for it in labels["problems"] if it["problem"].startswith(UNUSABLE)]
    if "unreadable.json" in files:
        lines += [f"{it['image']}: {it['problem']}" for it in json.loads((folder / "unreadable.json").read_bytes())]
    if lines:
        bound = "at least " if labels["problem_count"] > len(labels["problems"]) else ""
        remark(f"warning: no prediction for {bound}{len(lines)} image{'s' if lines[1:] else ''}:")
    for line in lines[:10] + (["and more"] if lines[10:] else []):
        remark(f"  {line}")


def _dataset_type(server: Server, task: str | None, network: str | None) -> str | None:
    kind = task and TYPES.get(task, task)
    if kind is not None and kind not in NETWORKS:
        raise TaodError(f"`task` is {task!r}; it should be classification, detection or segmentation")
    if network is None:
        return kind
    reads: str = server.get(f"networks/{network}")["dataset_type"]
    reads = TYPES.get(reads, reads)
    if reads not in NETWORKS:
        raise TaodError(f"{network} reads data of type {reads}; send that with upload(), and use submit()")
    if kind not in (None, reads):
        raise TaodError(f"{network} is for {reads}, not {kind}; leave out `task` or `network`")
    return reads


def _upload(server: Server, me: str, path: Path, kind: str | None, output: Path | None) -> tuple[Dataset, str]:
    """Changed files make a new dataset, so that the models of the old ones stay as they were trained."""
    is_inside = output and output.resolve().is_relative_to(path.resolve())
    if output and is_inside and RESULTS not in output.resolve().relative_to(path.resolve()).parts:
        raise TaodError(f"{output} is inside the folder of images; name an `output` outside it")
    source = Source(path, left_out=(".git", "taod-data", RESULTS))
    description = f"Uploaded by taod train: sha256 {source.checksum}" + (f", read as {kind}" if kind else "")
    own = server.get("datasets", owner=me)["datasets"]
    dataset = next((dataset for dataset in own if dataset["description"] == description), None)
    if dataset is None:
        name = _free(source.name, {dataset["name"] for dataset in own}.__contains__)
        fields = {"name": name, "description": description, "type": kind, "format": "auto"}
        dataset = server.change("POST", "datasets", fields)
    if dataset["state"] != "ready":
        dataset = source.send_to_new(server, dataset["id"])
    return Dataset(server, dataset), source.name


def _describe(dataset: Dataset) -> str:
    """Says what was found, and gives its type. A dataset that nothing can be learnt from is deleted again."""
    labels = dataset.summary()["labels"]
    is_usable = labels["type"] in NETWORKS and not labels.get("refusal")
    if is_usable:
        splits = ", ".join(f"{count} {split}" for split, count in labels["splits"].items() if count)
        remark(f"found {labels['images']} images of {len(labels['classes'])} classes for {labels['type']}: {splits}")
    for problem in labels["problems"][:5]:
        remark("  " + ": ".join(filter(None, [problem.get("file"), problem["problem"]])))
    if not is_usable:
        # The server keeps one that a model uses.
        with contextlib.suppress(ApiError):
            dataset.delete()
        raise TaodError(printable(f"cannot train on {dataset.name}: {labels.get('refusal') or 'it has no labels'}"))
    if labels["problems"][5:]:
        remark("  and more, which the dataset's summary() lists")
    return str(labels["type"])


def _made_before(server: Server, models: list[Any], fields: dict[str, Any], by: str, chosen: Any) -> Model | None:
    for model in models:
        if model["description"].startswith(by) and all(model[key] == value for key, value in fields.items()):
            with contextlib.suppress(ValueError):
                if json.loads(model["description"].removeprefix(by)) == chosen:
                    return Model(server, model)
    return None


def _create(server: Server, name: str, fields: dict[str, Any], by: str, chosen: Any) -> Model:
    return Model(
        server, server.change("POST", "models", {"name": name, "description": by + json.dumps(chosen), **fields})
    )


@contextlib.contextmanager
def _deleted_if_unused(server: Server, model: Model) -> Iterator[None]:
    """Or a slip in the spec would use up the name."""
    try:
        yield
    except TaodError:
        with contextlib.suppress(TaodError):
            if not server.call("GET", "jobs", {"model": model.id, "limit": 1})["jobs"]:
                model.delete()
        raise


def _free(wanted: str, is_taken: Callable[[str], bool]) -> str:
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not is_taken(name))


def _as_folder(name: str) -> str:
    """A name from the server may be anything."""
    return "unnamed" if name in ("", ".", "..") else re.sub(r"[/\\:]", "-", name)


def _job_name(model: Model, action: str) -> str:
    return f"{model.name[:200]} {action}"


def _newest(server: Server, model: Model, **filters: Any) -> Job | None:
    jobs = server.get("jobs", model=model.id, limit=1, **filters)["jobs"]
    return Job(server, jobs[0]) if jobs else None


def _check_early(server: Server, model: Model, action: str, section: Any, pool: str | None) -> None:
    """The server checks a spec before it misses a parent, so it is at fault unless an empty one fares the same."""

    def dry_run(spec: Any) -> ApiError | None:
        try:
            server.change("POST", "jobs", {"model": model, "action": action, "spec": spec, "pool": pool}, dry_run=True)
        except ApiError as refusal:
            return refusal
        return None

    if section is not None and (refusal := dry_run({action: section})) and str(refusal) != str(dry_run({})):
        raise refusal


def _ensure(
    server: Server, model: Model, action: str, spec: Any, gpus: int | None, pool: str | None, after: Job | None
) -> Job:
    """A job that has succeeded, or is on its way."""
    known = {"name": _job_name(model, action), "action": action, "after": after and after.id}
    job = _newest(server, model, **known)
    # If its parent has been resumed since, it is about an earlier checkpoint.
    if (
        job
        and after
        and job.state == "succeeded"
        and (after.state != "succeeded" or after["ended_at"] > job["ended_at"])
    ):
        job = None
    if job is None:
        return Job(
            server, server.create_job("jobs", {**known, "model": model, "spec": spec, "gpus": gpus, "pool": pool})
        )
    return job.resume() if job.state in ("failed", "canceled", "paused") else job


def _refuse_to_replace(files: list[Path]) -> None:
    for file in files:
        if file.exists():
            raise TaodError(f"{file} is there already; move it, or name another `output`")


def _save_new(server: Server, job: Job, folder: Path, pattern: str) -> list[str]:
    """Saves the files whose paths match, each under what its group matched. No file that is there is replaced."""
    listing = server.get(f"jobs/{job.id}/files")["files"]
    matches = [(re.fullmatch(pattern, file["path"], re.DOTALL), file) for file in listing]
    files = {"".join(match.groups("")): file for match, file in matches if match}
    targets = [(_download.local_path(folder, name), file) for name, file in files.items()]
    _refuse_to_replace([target for target, file in targets if not _download.is_current(target, file)])
    _download.save(server, f"jobs/{job.id}", folder, files)
    return list(files)


def _save_model(server: Server, jobs: Mapping[str, Job], folder: Path) -> dict[str, float]:
    """Gives the scores."""
    # Each of NVIDIA's actions has files of these names.
    result = r"(?!status\.json$|experiment\.yaml$|lightning_logs/)(.+)"
    exported = rf"export/{result}|([^/]+\.onnx|labels\.txt)"
    # NVIDIA's exports have no list of classes, so the server gives their training one.
    if "export" not in jobs or "labels.txt" not in _save_new(server, jobs["export"], folder, exported):
        _save_new(server, jobs["train"], folder, r"(labels\.txt)")
    if "evaluate" not in jobs:
        return {}
    file, scores = folder / "results.json", (jobs["evaluate"]["progress"] or {}).get("metrics", {})
    if file.name in _save_new(server, jobs["evaluate"], folder, f"evaluate/{result}"):
        # NVIDIA's own may be lines of JSON.
        with contextlib.suppress(ValueError, TypeError):
            scores = dict(json.loads(file.read_bytes()))
    elif not file.exists():
        file.write_text(json.dumps(scores, indent=2) + "\n", "utf-8")
    for warning in scores.get("warnings", []):
        remark(f"warning: {warning}")
    # A classifier's scores are there again under the names of their curves. NVIDIA's have only those.
    others = {"images", *(f"val_{name}" for name in scores)}
    return {name: value for name, value in scores.items() if type(value) in (int, float) and name not in others}
