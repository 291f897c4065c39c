"""classification_timm: one class for each picture."""

import csv
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from .. import augment, backbones, pictures
from ..files import written_whole
from ..images import Preprocessing, Size, as_tensor, read_image
from ..index import Sample
from ..model import Effort, Model, Scores, Task
from ..plan import whole_strides
from . import counts

SIZES = (64, 224)
FEW_PICTURES = 500


@dataclass(frozen=True)
class Answer:
    label: int
    confidence: float

    @staticmethod
    def of(log_chances: torch.Tensor) -> "Answer":
        return Answer(int(log_chances.argmax()), float(log_chances.max().exp()))


@dataclass(frozen=True)
class Verdict:
    true: int
    answer: Answer
    loss: float


class Classification(Task[torch.Tensor, Verdict]):
    name = "classification"
    dataset_type = "image_classification"
    effort = Effort(epochs=15, steps=200, pictures=24_000, batch_sizes=range(16, 65))
    metric, class_metric = "macro_f1", "accuracy"

    def input_shape(self, samples: Sequence[Sample], size: int | None) -> tuple[int, Size | None]:
        return size or min(max(whole_strides(2 * _usual_side(samples)), SIZES[0]), SIZES[1]), None

    def classes_in(self, sample: Sample) -> frozenset[int]:
        return frozenset([sample.label])

    def augmented(self, sample: Sample, preprocessing: Preprocessing, crop: Size, flips: str) -> tuple[Any, Any]:
        image = read_image(sample.path, 2 * preprocessing.size)
        # Mild, since what decides the class may be a speck near the edge.
        shape = image.width / image.height
        top, left, height, width = v2.RandomResizedCrop.get_params(image, [0.75, 1], [shape * 0.85, shape / 0.85])
        image = image.resize(crop, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        return as_tensor(augment.look(flips)(image)), sample.label

    def default_backbone(self, samples: Sequence[Sample]) -> str:
        """A few photographs teach little, and leave the time for a network that has already seen more."""
        are_few_photographs = len(samples) <= FEW_PICTURES and _usual_side(samples) >= SIZES[1]
        return "convnext_tiny.fb_in22k" if are_few_photographs else super().default_backbone(samples)

    def build(self, backbone: str, classes: int, size: int, download: bool) -> nn.Module:
        options: dict[str, Any] = {"img_size": size} if backbones.has_fixed_size(backbone) else {}
        network: nn.Module = timm.create_model(backbone, pretrained=download, num_classes=classes, **options)
        return network

    def backbone_of(self, network: Any) -> nn.Module:
        backbone: nn.Module = network
        return backbone

    def loss(self, outputs: Any, labels: list[Any]) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs.float(), torch.tensor(labels, device=outputs.device))

    def predict(self, outputs: Any, row: int, size: Size, preprocessing: Preprocessing) -> torch.Tensor:
        log_chances: torch.Tensor = outputs[row].log_softmax(0).cpu()
        return log_chances

    def judge(self, prediction: torch.Tensor, sample: Sample, truth: Any, classes: int) -> Verdict:
        return Verdict(sample.label, Answer.of(prediction), -float(prediction[sample.label]))

    def measure(self, outcomes: Sequence[Verdict], classes: list[str]) -> Scores:
        confusion = numpy.zeros((len(classes), len(classes)), numpy.int64)
        for verdict in outcomes:
            confusion[verdict.true, verdict.answer.label] += 1
        loss, accuracy = statistics.fmean(each.loss for each in outcomes), float(confusion.trace() / len(outcomes))
        overall = {"loss": loss, "accuracy": accuracy, "macro_f1": counts.mean(confusion, "f1")}
        by_class = counts.table(confusion, classes, "images", accuracy="recall", precision="precision", f1="f1")

        # Any way of guessing is right, on average over the classes, this often. The margin is two standard errors.
        chance = 1 / max(len(by_class), 2)
        spread = math.sqrt(sum(chance * (1 - chance) / each["images"] for each in by_class.values())) / len(by_class)
        balanced = statistics.fmean(each["accuracy"] for each in by_class.values())
        is_like_guessing = balanced < chance + min(max(2 * spread, 0.02), (1 - chance) / 2)

        accuracies = {name: each["accuracy"] for name, each in by_class.items()}
        as_curves: dict[str, object] = {"val_loss": loss, "val_accuracy": accuracy, "val_accuracy_by_class": accuracies}
        return Scores(overall, by_class, confusion, classes, is_like_guessing, as_curves)

    def mistake(self, outcome: Verdict, classes: list[str]) -> tuple[float, dict[str, object]]:
        answer = outcome.answer
        facts = {"label": classes[outcome.true], "predicted": classes[answer.label]}
        return outcome.loss * (answer.label != outcome.true), {**facts, "confidence": round(answer.confidence, 4)}

    def draw(self, image: Image.Image, prediction: torch.Tensor, sample: Sample | None, model: Model) -> Image.Image:
        answer = Answer.of(prediction)
        labelled = f"Labelled {model.classes[sample.label]}. " if sample else ""
        title = f"{labelled}Predicted {model.classes[answer.label]} ({answer.confidence:.2f})"
        return pictures.side_by_side([(title, pictures.to_draw_on(image))])

    def keep(self, prediction: torch.Tensor, name: str, folder: Path) -> Answer:
        return Answer.of(prediction)

    def write_results(self, folder: Path, kept: Sequence[tuple[str, Any]], classes: list[str]) -> Path:
        path = folder / "result.csv"
        with written_whole(path) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["image", "class", "confidence"])
            for name, answer in kept:
                writer.writerow([_cell(name, "./"), _cell(classes[answer.label], "'"), f"{answer.confidence:.4f}"])
        return path


def _usual_side(samples: Sequence[Sample]) -> float:
    return statistics.median(max(sample.width, sample.height) for sample in samples)


def _cell(text: str, prefix: str) -> str:
    """Keeps a spreadsheet from running the text as a formula."""
    return prefix + text if re.match(r"[=@\t\r]|[+-](?![\d.]*$)", text) else text
