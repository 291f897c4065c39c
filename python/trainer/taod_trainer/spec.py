"""The job's spec: a JSON file with these keys. A key that is absent or null takes its default.

A default of None follows from the data.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from errors import TrainerError


@dataclass(frozen=True)
class ModelSpec:
    backbone: str | None = None
    pretrained: bool = True
    pretrained_path: str | None = None
    freeze_batch_norm: bool | None = None


@dataclass(frozen=True)
class DatasetFiles:
    dir: str | None = None
    index: str | None = None
    # The part of `dir` that inference reads.
    folder: str | None = None


@dataclass(frozen=True)
class DatasetSpec:
    image_size: int | None = None
    flips: Literal["none", "horizontal", "both"] = "horizontal"
    workers: int | None = None
    train: list[DatasetFiles] = field(default_factory=list)
    eval: DatasetFiles = DatasetFiles()
    inference: DatasetFiles = DatasetFiles()


@dataclass(frozen=True)
class TrainSpec:
    num_epochs: int | None = None
    patience: int | None = None
    # Shared between the ranks, so that a spec means the same training on any number of GPUs.
    batch_size: int | None = None
    lr: float = 0.001
    weight_decay: float = 0.01
    balance_classes: bool = True
    mixed_precision: bool = True
    keep_checkpoints: int = 1
    seed: int = 0
    # The server gives later actions the best checkpoint by this, so that is the one to keep.
    metric: str | None = None
    resume_checkpoint: str | None = None


@dataclass(frozen=True)
class EvaluateSpec:
    checkpoint: str | None = None
    split: Literal["auto", "train", "val", "test", "all"] = "auto"


@dataclass(frozen=True)
class InferenceSpec:
    checkpoint: str | None = None


@dataclass(frozen=True)
class ExportSpec:
    checkpoint: str | None = None
    onnx_file: str | None = None


@dataclass(frozen=True)
class Spec:
    task: Literal["classification", "detection", "segmentation"] = "classification"
    results_dir: str = "."
    device: Literal["auto", "cuda", "cpu"] = "auto"
    model: ModelSpec = ModelSpec()
    dataset: DatasetSpec = field(default_factory=DatasetSpec)
    train: TrainSpec = TrainSpec()
    evaluate: EvaluateSpec = EvaluateSpec()
    export: ExportSpec = ExportSpec()
    inference: InferenceSpec = InferenceSpec()

    @property
    def results(self) -> Path:
        return Path(self.results_dir)


Section = TypeVar("Section")


def load_spec(path: Path) -> Spec:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise TrainerError(f"cannot read the spec {path}, which must be JSON: {error}") from error
    return _build(Spec, values, "")


def _build(kind: type[Section], values: Any, prefix: str) -> Section:
    if not isinstance(values, dict):
        raise TrainerError(f"{prefix.rstrip('.') or 'the spec'} must be an object")
    known = kind.__annotations__
    arguments = {}
    for key, value in values.items():
        if key not in known:
            raise TrainerError(f"unknown spec key {prefix}{key}; the keys here are {', '.join(known)}")
        if value is None or value == "":
            continue
        nested = known[key]
        if nested == list[DatasetFiles]:
            value = [_build(DatasetFiles, item, f"{prefix}{key}.") for item in value]
        elif isinstance(nested, type) and dataclasses.is_dataclass(nested):
            value = _build(nested, value, f"{prefix}{key}.")
        arguments[key] = value
    return kind(**arguments)


def required(value: str | None, key: str) -> Path:
    if value is None:
        raise TrainerError(f"this action needs {key} in its spec")
    return Path(value)
