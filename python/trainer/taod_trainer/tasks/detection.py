"""detection_torch: a box and a class for each object."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import ops, tv_tensors

from .. import augment, pictures
from ..files import write_json
from ..images import Preprocessing, Size
from ..index import REGION, Sample
from ..model import Effort, Model, Scores, Task
from ..plan import canvas_for, whole_strides
from . import counts, detector, final_boxes
from .box_scores import SURE, Compared, average_precisions, coco_row
from .final_boxes import Found

SIZES = (384, 768)
# The picture is made large enough for all but a twentieth of the boxes to be this many pixels across.
SMALL_BOX = 20
# A box with less of it left by a crop is neither an object nor background.
LEAST_VISIBLE = 0.3


class Detection(Task[Found, Compared]):
    name = "detection"
    dataset_type = "object_detection"
    effort = Effort(epochs=30, steps=1200, pictures=24_000, batch_sizes=range(4, 17))
    metric, class_metric = "map", "map50"
    output_names = final_boxes.NETWORK_OUTPUTS

    def input_shape(self, samples: Sequence[Sample], size: int | None) -> tuple[int, Size | None]:
        sizes = [(sample.width, sample.height) for sample in samples]
        shares = sorted(
            math.sqrt((box.right - box.left) * (box.bottom - box.top)) / max(sample.width, sample.height)
            for sample in samples
            for box in sample.boxes
            if box.kind != REGION
        )
        needed = SMALL_BOX / shares[len(shares) // 20] if shares else 0
        largest = min(max(1.5 * statistics.median(map(max, sizes)), 128), SIZES[1])
        size = size or whole_strides(min(max(needed, SIZES[0]), largest))
        return size, canvas_for(sizes, size)

    def classes_in(self, sample: Sample) -> frozenset[int]:
        return frozenset(box.label for box in sample.boxes if box.kind != REGION)

    def augmented(self, sample: Sample, preprocessing: Preprocessing, crop: Size, flips: str) -> tuple[Any, Any]:
        image = augment.zoomed(sample, preprocessing)
        _, height, width = image.shape
        rows = torch.tensor(sample.boxes, dtype=torch.float32).view(-1, 6)
        corners = rows[:, 1:5] * torch.tensor([width / sample.width, height / sample.height] * 2)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        image, boxes = augment.changed(image, boxes, crop, preprocessing, flips)
        rows[:, 1:5] = ops.clip_boxes_to_image(boxes.as_subclass(torch.Tensor), crop[::-1])
        visible = ops.box_area(rows[:, 1:5]) / ops.box_area(corners)
        rows[visible < LEAST_VISIBLE, 5] = REGION
        return image, rows[visible > 0].numpy()

    def build(self, backbone: str, classes: int, size: int, download: bool) -> nn.Module:
        return detector.Detector(backbone, classes, download)

    def loss(self, outputs: Any, labels: list[Any]) -> torch.Tensor:
        return detector.loss(outputs, [torch.from_numpy(rows).to(outputs[0].device) for rows in labels])

    def predict(self, outputs: Any, row: int, size: Size, preprocessing: Preprocessing) -> Found:
        found, (width, height) = final_boxes.in_pytorch(outputs, row), preprocessing.fitted(size)
        found[:, 1:5] = (found[:, 1:5] * ([size[0] / width, size[1] / height] * 2)).clip(0, size * 2).round(2)
        found[:, 5] = found[:, 5].round(5)
        return found[(found[:, 3:5] > found[:, 1:3]).all(1)]

    def judge(self, prediction: Found, sample: Sample, truth: Any, classes: int) -> Compared:
        return Compared(prediction, sample.boxes)

    def measure(self, outcomes: Sequence[Compared], classes: list[str]) -> Scores:
        confusion = numpy.zeros((len(classes) + 1, len(classes) + 1), numpy.int64)
        for true, predicted in (pair for outcome in outcomes for pair in outcome.pairs(len(classes))):
            confusion[true, predicted] += 1
        precisions = average_precisions(outcomes, len(classes))
        by_class = counts.table(confusion, classes, "boxes", precision="precision", recall="recall")
        for name, column in zip(classes, precisions.T, strict=True):
            if name in by_class:
                by_class[name] = {"map50": float(column[0]), "map": float(column.mean()), **by_class[name]}
        overall = {key: statistics.fmean([each[key] for each in by_class.values()] or [0]) for key in ("map50", "map")}
        return Scores(overall, by_class, confusion, [*classes, "(nothing)"], overall["map50"] < 0.05)

    def mistake(self, outcome: Compared, classes: list[str]) -> tuple[float, dict[str, object]]:
        nothing = len(classes)
        wrong = [pair for pair in outcome.pairs(nothing) if pair[0] != pair[1]]
        missed, extra = (sum(pair[side] == nothing for pair in wrong) for side in (1, 0))
        return len(wrong), {"missed": missed, "extra": extra, "wrong_class": len(wrong) - missed - extra}

    def draw(self, image: Image.Image, prediction: Found, sample: Sample | None, model: Model) -> Image.Image:
        def panel(rows: Sequence[Sequence[float]], with_scores: bool) -> Image.Image:
            drawn = pictures.to_draw_on(image)
            for number, *corners, score in rows:
                label, box = int(number), [corner * drawn.width / image.width for corner in corners]
                ImageDraw.Draw(drawn).rectangle(box, outline=pictures.colour(label), width=2)
                pictures.tag(drawn, (box[0], box[1]), model.classes[label] + f" {score:.2f}" * with_scores, label)
            return drawn

        panels = [("Labelled", panel([box for box in sample.boxes if box.kind != REGION], False))] if sample else []
        sure = prediction[prediction[:, 5] >= SURE][::-1].tolist()
        return pictures.side_by_side([*panels, ("Predicted", panel(sure, True))])

    def write_results(self, folder: Path, kept: Sequence[tuple[str, Any]], classes: list[str]) -> Path:
        rows = [
            coco_row(image, *row[:5]) | {"score": row[5], "file_name": name, "label": classes[int(row[0])]}
            for image, (name, found) in enumerate(kept, start=1)
            for row in found.tolist()
        ]
        write_json(folder / "result.json", rows)
        return folder / "result.json"

    def finish_onnx(self, graph: onnx.ModelProto) -> dict[str, object]:
        final_boxes.add_to(graph)
        return {"boxes": "left, top, right, bottom", "min_score": final_boxes.MIN_SCORE, "sure_score": SURE}

    def onnx_difference(self, outputs: Any, exported: list[Any], preprocessing: Preprocessing) -> float:
        """The mean distance to the other's nearest box, since rounding may tip a box either way over a threshold."""
        boxes, scores, labels, images = exported
        scale = numpy.array([1, *[preprocessing.size] * 4, 1])
        gaps = []
        for row in range(len(outputs[0])):
            ours = final_boxes.in_pytorch(outputs, row) / scale
            theirs = numpy.column_stack([labels, boxes, scores])[images == row] / scale
            distances = numpy.abs(ours[:, None] - theirs).max(2)
            for axis, some in ((1, ours), (0, theirs)):
                gaps += numpy.minimum(distances.min(axis, initial=1), some[:, 5]).tolist()
        return statistics.fmean(gaps or [0])
