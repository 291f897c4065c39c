"""Checkpoint files. The server finds them by name: the highest epoch, and then the highest step, is the newest."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from errors import TrainerError

from .backbones import checked_name
from .files import written_whole
from .images import Preprocessing
from .model import AnyTask, Model


@dataclass(frozen=True)
class Best:
    epoch: int
    # Higher is better.
    value: float
    # When this value was first reached.
    since: int
    is_like_guessing: bool


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    # Whole epochs, and then steps of the next one.
    epoch: int = 0
    step: int = 0
    optimizer: dict[str, Any] = field(default_factory=dict)
    best: Best | None = None
    # Fingerprints of the training pictures.
    trained_on: frozenset[int] = frozenset()
    # The first release kept every epoch's checkpoint. Those up to this one are never removed.
    kept_through: int = 0

    @property
    def file_name(self) -> str:
        if self.step:
            return f"model_epoch_{self.epoch + 1:03}_step_{self.step:05}.pth"
        return f"model_epoch_{self.epoch:03}.pth"


def save(folder: Path, checkpoint: Checkpoint, task: AnyTask) -> Path:
    model = checkpoint.model
    content = {
        "task": task.name,
        "state_dict": model.network.state_dict(),
        "backbone": model.backbone,
        "classes": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "epoch": checkpoint.epoch,
        "step": checkpoint.step,
        "optimizer": checkpoint.optimizer,
        "best": checkpoint.best and asdict(checkpoint.best),
        "kept_through": checkpoint.kept_through,
        "trained_on": torch.tensor(sorted(checkpoint.trained_on), dtype=torch.int64),
    }
    path = folder / checkpoint.file_name
    with written_whole(path) as partial, partial.open("wb") as file:
        torch.save(content, file)
    return path


def load(path: Path, task: AnyTask) -> Checkpoint:
    if not path.is_file():
        raise TrainerError(f"the checkpoint {path} does not exist")
    try:
        # The first release wrote none of these keys.
        content = {"task": "classification", "step": 0, "best": None, "trained_on": torch.empty(0)}
        saved: dict[str, Any] = content | torch.load(path, map_location="cpu", weights_only=True)
        if saved["task"] != task.name:
            raise ValueError(f"it is one of {saved['task']}")
        preprocessing = Preprocessing(**saved["preprocessing"])
        network = task.build(checked_name(saved["backbone"]), len(saved["classes"]), preprocessing.size, download=False)
        network.load_state_dict(saved["state_dict"])
        model = Model(network, saved["backbone"], saved["classes"], preprocessing)
        best, trained_on = saved["best"] and Best(**saved["best"]), frozenset(saved["trained_on"].tolist())
        kept_through = saved.get("kept_through", saved["epoch"])
        return Checkpoint(model, saved["epoch"], saved["step"], saved["optimizer"], best, trained_on, kept_through)
    except Exception as error:
        raise TrainerError(f"{path} is damaged or is not a checkpoint of {task.name}: {error!r}") from error


class Shelf:
    """The checkpoints of one training: the best, and the last few."""

    def __init__(self, folder: Path, task: AnyTask, most: int, start: Checkpoint) -> None:
        self.folder, self.task, self.most = folder, task, most
        # Later ones are of a line of training that the user has gone back from, and are theirs to remove.
        own = range(start.kept_through + 1, start.epoch + 2)
        self.written = sorted((path for path in folder.glob("*.pth") if _epoch(path) in own), key=_epoch)

    def put(self, checkpoint: Checkpoint) -> None:
        path = save(self.folder, checkpoint, self.task)
        earlier = [other for other in self.written if other != path]
        whole = [other for other in (*earlier, path) if "_step_" not in other.name]
        best = [other for other in whole if checkpoint.best and _epoch(other) == checkpoint.best.epoch]
        kept = {path, *best, *whole[-self.most :]}
        for other in set(earlier) - kept:
            other.unlink(missing_ok=True)
        self.written = [other for other in (*earlier, path) if other in kept]


def _epoch(path: Path) -> int:
    match = re.fullmatch(r"model_epoch_(\d+)(_step_\d+)?\.pth", path.name)
    return int(match[1]) if match else 0
