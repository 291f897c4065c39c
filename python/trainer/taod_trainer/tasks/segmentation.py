"""segmentation_torch: a class for each pixel, from a feature pyramid on a timm encoder."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import segmentation_models_pytorch as smp
import torch
from numpy.typing import NDArray
from PIL import Image
from segmentation_models_pytorch.decoders.fpn.decoder import FPNDecoder
from torch import nn
from torchvision import tv_tensors

from .. import augment, pictures
from ..images import Mask, Preprocessing, Size, read_mask
from ..index import IGNORED, Sample
from ..model import Effort, Model, Scores, Task
from ..plan import canvas_for, whole_strides
from . import counts
from .encoder import Encoder

SIZES = (128, 416)


class Segmenter(nn.Module):
    def __init__(self, backbone: str, classes: int, download: bool) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, 4, download)
        self.decoder = FPNDecoder([3, 0, *self.encoder.channels], 5, 64, 64, dropout=0.1)
        self.labels = nn.Conv2d(self.decoder.out_channels, classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.labels(self.decoder(self.encoder(images)))
        return nn.functional.interpolate(logits.float(), scale_factor=4.0, mode="bilinear")


@dataclass(frozen=True)
class Overlap:
    """The cells of one picture's confusion matrix that are not 0."""

    true: NDArray[numpy.int64]
    predicted: NDArray[numpy.int64]
    pixels: NDArray[numpy.int64]


class Segmentation(Task[Mask, Overlap]):
    name = "segmentation"
    dataset_type = "semantic_segmentation"
    effort = Effort(epochs=25, steps=800, pictures=20_000, batch_sizes=range(4, 17))
    metric, class_metric = "miou", "iou"

    def input_shape(self, samples: Sequence[Sample], size: int | None) -> tuple[int, Size | None]:
        sizes = [(sample.width, sample.height) for sample in samples]
        size = size or min(max(whole_strides(statistics.median(map(max, sizes))), SIZES[0]), SIZES[1])
        return size, canvas_for(sizes, size)

    def classes_in(self, sample: Sample) -> frozenset[int]:
        return frozenset(numpy.unique(read_mask(sample, (256, 256))).tolist()) - {IGNORED}

    def augmented(self, sample: Sample, preprocessing: Preprocessing, crop: Size, flips: str) -> tuple[Any, Any]:
        image = augment.zoomed(sample, preprocessing)
        mask = tv_tensors.Mask(read_mask(sample, (image.shape[2], image.shape[1])))
        image, mask = augment.changed(image, mask, crop, preprocessing, flips)
        return image, mask.numpy()

    def truth(self, sample: Sample) -> Mask:
        return read_mask(sample, (sample.width, sample.height))

    def build(self, backbone: str, classes: int, size: int, download: bool) -> nn.Module:
        return Segmenter(backbone, classes, download)

    def loss(self, outputs: Any, labels: list[Any]) -> torch.Tensor:
        """Dice counts every class alike, however few its pixels."""
        logits, masks = outputs.float().contiguous(), torch.from_numpy(numpy.stack(labels)).to(outputs.device).long()
        by_pixel = nn.functional.cross_entropy(logits, masks, ignore_index=IGNORED, reduction="sum")
        dice: torch.Tensor = smp.losses.DiceLoss("multiclass", ignore_index=IGNORED)(logits, masks)
        return by_pixel / (masks != IGNORED).sum().clamp(min=1) + dice

    def predict(self, outputs: Any, row: int, size: Size, preprocessing: Preprocessing) -> Mask:
        width, height = preprocessing.fitted(size)
        best = torch.full(size[::-1], -torch.inf, device=outputs.device)
        mask = torch.zeros_like(best, dtype=torch.int16)
        # A class at a time: all of them at a camera's size would take gigabytes.
        for label, logits in enumerate(outputs[row, :, :height, :width]):
            whole = nn.functional.interpolate(logits[None, None].contiguous(), size[::-1], mode="bilinear")[0, 0]
            mask.masked_fill_(whole > best, label)
            best = best.maximum(whole)
        return mask.cpu().numpy()

    def judge(self, prediction: Mask, sample: Sample, truth: Any, classes: int) -> Overlap:
        counted = truth != IGNORED
        cells = numpy.bincount(truth[counted].astype(numpy.int64) * classes + prediction[counted])
        (used,) = cells.nonzero()
        return Overlap(used // classes, used % classes, cells[used])

    def measure(self, outcomes: Sequence[Overlap], classes: list[str]) -> Scores:
        confusion = _confusion(outcomes, len(classes))
        overall = {"miou": counts.mean(confusion, "iou"), "dice": counts.mean(confusion, "f1")}
        by_class = counts.table(confusion, classes, "pixels", iou="iou", dice="f1")
        # Answering the largest class, or each class as often as it occurs.
        shares = confusion.sum(1) / max(confusion.sum(), 1)
        guessed = max(shares.max(), (shares / (2 - shares)).sum()) / max(len(by_class), 2)
        return Scores(overall, by_class, confusion, classes, bool(overall["miou"] < guessed + 0.02))

    def mistake(self, outcome: Overlap, classes: list[str]) -> tuple[float, dict[str, object]]:
        miou = counts.mean(_confusion([outcome], len(classes)), "iou") if outcome.pixels.size else 1
        return 1 - miou, {"miou": round(miou, 4)}

    def draw(self, image: Image.Image, prediction: Mask, sample: Sample | None, model: Model) -> Image.Image:
        image = pictures.to_draw_on(image)
        predicted = Image.fromarray(prediction.astype(numpy.int32)).resize(image.size, Image.Resampling.NEAREST)
        masks = {"Labelled": read_mask(sample, image.size)} if sample else {}
        masks["Predicted"] = numpy.asarray(predicted)
        return pictures.side_by_side([(title, _tinted(image, mask, model.classes)) for title, mask in masks.items()])

    def keep(self, prediction: Mask, name: str, folder: Path) -> None:
        depth = numpy.uint8 if prediction.max() < 256 else numpy.uint16
        pictures.save(Image.fromarray(prediction.astype(depth)), folder / f"masks/{name}.png")

    def write_results(self, folder: Path, kept: Sequence[tuple[str, Any]], classes: list[str]) -> Path:
        return folder / "masks"


def _confusion(outcomes: Sequence[Overlap], classes: int) -> NDArray[numpy.int64]:
    confusion = numpy.zeros((classes, classes), numpy.int64)
    for overlap in outcomes:
        confusion[overlap.true, overlap.predicted] += overlap.pixels
    return confusion


def _tinted(image: Image.Image, mask: Mask, classes: list[str]) -> Image.Image:
    """The first class is most often the background, and is left as it is."""
    tinted = image.copy()
    labels = [label for label in numpy.unique(mask).tolist() if label > 0]
    for label in labels:
        tinted.paste(pictures.colour(label), mask=Image.fromarray((mask == label).astype(numpy.uint8) * 128))
    for line, label in enumerate(labels):
        pictures.tag(tinted, (2, 15 * line), classes[label], label)
    return tinted
