"""The job's spec: a JSON file with these keys. A key that is absent or null takes its default."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from errors import TrainerError


@dataclass(frozen=True)
class ModelSpec:
    backbone: str = "resnet18"
    pretrained: bool = True
    pretrained_path: str | None = None
    # None: frozen when training starts from pretrained weights.
    freeze_batch_norm: bool | None = None


@dataclass(frozen=True)
class DatasetSpec:
    image_size: int = 224
    workers: int | None = None
    train_dirs: list[str] = field(default_factory=list)
    val_dir: str | None = None
    test_dir: str | None = None
    classes_file: str | None = None


@dataclass(frozen=True)
class TrainSpec:
    num_epochs: int = 3
    # Shared between the ranks, so that a spec means the same training on any number of GPUs.
    batch_size: int = 32
    lr: float = 0.001
    weight_decay: float = 0.01
    seed: int = 0
    resume_checkpoint: str | None = None


@dataclass(frozen=True)
class CheckpointSpec:
    checkpoint: str | None = None


@dataclass(frozen=True)
class ExportSpec:
    checkpoint: str | None = None
    onnx_file: str | None = None


@dataclass(frozen=True)
class Spec:
    results_dir: str = "."
    device: Literal["auto", "cuda", "cpu"] = "auto"
    model: ModelSpec = ModelSpec()
    dataset: DatasetSpec = field(default_factory=DatasetSpec)
    train: TrainSpec = TrainSpec()
    evaluate: CheckpointSpec = CheckpointSpec()
    export: ExportSpec = ExportSpec()
    inference: CheckpointSpec = CheckpointSpec()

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
        is_section = isinstance(nested, type) and dataclasses.is_dataclass(nested)
        arguments[key] = _build(nested, value, f"{prefix}{key}.") if is_section else value
    return kind(**arguments)


def required(value: str | None, key: str) -> Path:
    if value is None:
        raise TrainerError(f"this action needs {key} in its spec")
    return Path(value)
