"""How found boxes compare with true ones."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import ops

from ..index import DIFFICULT, IGNORED, ORDINARY, REGION, Box
from .final_boxes import Found

# Pictures and the confusion matrix show the boxes that score at least this.
SURE = 0.35


@dataclass(frozen=True)
class Compared:
    found: Found
    true: Sequence[Box]

    def pairs(self, nothing: int) -> list[tuple[int, int]]:
        """The true and the predicted class of each object, with `nothing` for one that was missed or imagined."""
        sure = self.found[self.found[:, 5] >= SURE]
        true = torch.tensor(self.true, dtype=torch.float64).view(-1, 6)
        corners = torch.from_numpy(sure[:, 1:5])
        overlaps = ops.box_iou(corners, true[:, 1:5]).numpy()
        centres = (corners[:, None, :2] + corners[:, None, 2:]) / 2
        in_region = ((centres >= true[:, 1:3]) & (centres <= true[:, 3:5])).all(2)[:, true[:, 5] == REGION].any(1)
        is_free = (true[:, 5] != REGION).numpy()
        pairs = []
        for row, label in enumerate(sure[:, 0].astype(int).tolist()):
            if (overlaps[row] * is_free).max(initial=0) >= 0.5:
                place = (overlaps[row] * is_free).argmax()
                is_free[place] = False
                pairs += [(self.true[place].label, label)] * (self.true[place].kind == ORDINARY)
            elif not in_region[row]:
                pairs.append((nothing, label))
        missed = (box for box, free in zip(self.true, is_free, strict=True) if free and box.kind == ORDINARY)
        return pairs + [(box.label, nothing) for box in missed]


def coco_row(image: int, label: float, left: float, top: float, right: float, bottom: float) -> dict[str, Any]:
    bbox = [left, top, round(right - left, 2), round(bottom - top, 2)]
    return {"image_id": image, "category_id": int(label), "bbox": bbox}


def average_precisions(pictures: Sequence[Compared], classes: int) -> NDArray[numpy.float64]:
    """COCO's, by overlap from 0.5 to 0.95 and by class. It is -1 for a class with no true box."""
    true, found = [], []
    for image, picture in enumerate(pictures):
        for box in picture.true:
            # COCO neither rewards nor punishes a box whose area is out of range.
            flags = {"iscrowd": int(box.kind == REGION), "area": -1 if box.kind == DIFFICULT else 1}
            labels = range(classes) if box.label == IGNORED else [box.label]
            true += [coco_row(image, label, *box[1:5]) | flags for label in labels]
        found += [coco_row(image, *row[:5]) | {"score": row[5], "area": 1} for row in picture.found.tolist()]

    def coco(rows: list[dict[str, Any]]) -> COCO:
        made = COCO()
        made.dataset = {
            "images": [{"id": image} for image in range(len(pictures))],
            "categories": [{"id": label} for label in range(classes)],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, start=1)],
        }
        made.createIndex()
        return made

    with redirect_stdout(io.StringIO()):
        scoring = COCOeval(coco(true), coco(found), "bbox")
        scoring.params.areaRng, scoring.params.maxDets = [[0, 2]], [100]
        scoring.evaluate()
        scoring.accumulate()
    precisions: NDArray[numpy.float64] = scoring.eval["precision"][:, :, :, 0, 0].mean(1)
    return precisions
