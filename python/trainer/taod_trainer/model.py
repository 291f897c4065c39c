"""A network with what is needed to use it, and what a task must give to make one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from .images import Preprocessing, Size
from .index import Sample

if TYPE_CHECKING:
    import onnx

SMALL_BACKBONE = "convnext_atto.d2_in1k"

# What a network says of one picture, and how that compares with the picture's labels.
Prediction = TypeVar("Prediction")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Model:
    network: nn.Module
    backbone: str
    classes: list[str]
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Effort:
    """A task trains for `epochs`, or for `steps` if that is longer, but on no more than `pictures` of 224 by 224."""

    epochs: int
    steps: int
    pictures: int
    batch_sizes: range


@dataclass(frozen=True)
class Scores:
    # Each from 0 to 1, but for a loss.
    overall: dict[str, float]
    # Of the classes that the pictures hold.
    by_class: dict[str, dict[str, float]]
    # A row for each true class, and a column for each predicted one.
    confusion: NDArray[numpy.int64]
    confusion_names: list[str]
    is_like_guessing: bool
    extra: dict[str, object] = field(default_factory=dict)


class Task(ABC, Generic[Prediction, Outcome]):
    name: ClassVar[str]
    dataset_type: ClassVar[str]
    effort: ClassVar[Effort]
    # The score that chooses the best checkpoint, and the one that is drawn for each class.
    metric: ClassVar[str]
    class_metric: ClassVar[str]
    output_names: ClassVar[list[str]] = ["logits"]

    # Data

    @abstractmethod
    def input_shape(self, samples: Sequence[Sample], size: int | None) -> tuple[int, Size | None]:
        """The size and the canvas of `Preprocessing`. Where no size is given, it follows from the data."""

    @abstractmethod
    def classes_in(self, sample: Sample) -> frozenset[int]: ...

    @abstractmethod
    def augmented(self, sample: Sample, preprocessing: Preprocessing, crop: Size, flips: str) -> tuple[Any, Any]:
        """A training picture's pixels, and its labels as `loss` takes them."""

    def truth(self, sample: Sample) -> Any:
        """Labels that must be read from a file, as `judge` takes them."""
        return None

    # Network

    def default_backbone(self, samples: Sequence[Sample]) -> str:
        return SMALL_BACKBONE

    @abstractmethod
    def build(self, backbone: str, classes: int, size: int, download: bool) -> nn.Module: ...

    def backbone_of(self, network: Any) -> nn.Module:
        backbone: nn.Module = network.encoder.features.model
        return backbone

    @abstractmethod
    def loss(self, outputs: Any, labels: list[Any]) -> torch.Tensor: ...

    @abstractmethod
    def predict(self, outputs: Any, row: int, size: Size, preprocessing: Preprocessing) -> Prediction:
        """From one row of a batch's outputs, for a picture of this size."""

    # Measure

    @abstractmethod
    def judge(self, prediction: Prediction, sample: Sample, truth: Any, classes: int) -> Outcome: ...

    @abstractmethod
    def measure(self, outcomes: Sequence[Outcome], classes: list[str]) -> Scores: ...

    @abstractmethod
    def mistake(self, outcome: Outcome, classes: list[str]) -> tuple[float, dict[str, object]]:
        """How bad it is, where 0 is no mistake, and what went wrong."""

    # Results

    @abstractmethod
    def draw(self, image: Image.Image, prediction: Prediction, sample: Sample | None, model: Model) -> Image.Image:
        """The prediction on its picture, beside the labels of `sample` if there is one."""

    def keep(self, prediction: Prediction, name: str, folder: Path) -> Any:
        """What `write_results` needs. A large prediction is written here, under the picture's unique `name`."""
        return prediction

    @abstractmethod
    def write_results(self, folder: Path, kept: Sequence[tuple[str, Any]], classes: list[str]) -> Path: ...

    def finish_onnx(self, graph: "onnx.ModelProto") -> dict[str, object]:
        """Adds what follows the network to its file, and gives what the metadata should say of that."""
        return {}

    def onnx_difference(self, outputs: Any, exported: list[Any], preprocessing: Preprocessing) -> float:
        """How far the file's outputs are from the network's, where 1 is wholly different."""
        return float((outputs.softmax(1) - torch.from_numpy(exported[0]).softmax(1)).abs().max())


AnyTask = Task[Any, Any]
