"""Reads the server's index of a dataset's labels. The trainers read no label file of any other form."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from errors import TrainerError

from .spec import DatasetFiles

# The class of a pixel that counts for nothing, and of a region that does so for every class.
IGNORED = -1
ORDINARY, DIFFICULT, REGION = range(3)


class Box(NamedTuple):
    label: int
    left: float
    top: float
    right: float
    bottom: float
    kind: int = ORDINARY


@dataclass(frozen=True)
class MaskValues:
    kind: str
    labels: dict[int, int]


@dataclass(frozen=True, slots=True)
class Sample:
    root: Path
    name: str
    # Of the upright picture.
    width: int
    height: int
    split: str | None = None
    held_out: bool = False
    label: int = IGNORED
    boxes: Sequence[Box] = ()
    mask: str | None = None
    mask_values: MaskValues | None = None
    shapes: Sequence[dict[str, Any]] = ()
    # The class of what no shape covers.
    background: int = 0
    label_orientation: int = 1

    @property
    def path(self) -> Path:
        return self.root / self.name


@dataclass(frozen=True)
class Index:
    files: DatasetFiles
    type: str | None
    classes: list[str]
    samples: list[Sample]

    @staticmethod
    def read(files: DatasetFiles) -> "Index":
        if files.dir is None or files.index is None:
            raise TrainerError(f"the dataset {files.dir} has no index of its images; its summary says why")
        root = Path(files.dir)
        with open(files.index, encoding="utf-8") as lines:
            header = json.loads(next(lines))
            values = header.get("mask_values")
            mask_values = MaskValues(values["kind"], dict(values["classes"])) if values else None
            samples = [_sample(root, json.loads(line), mask_values) for line in lines]
        return Index(files, header.get("type"), composed(header.get("classes", [])), samples)

    def numbered_as(self, classes: Sequence[str], samples: Sequence[Sample]) -> list[Sample]:
        """These samples of ours, with the numbers that a model gives to the same names."""
        known = {name: number for number, name in enumerate(composed(classes))}
        if self.classes == list(known)[: len(self.classes)]:
            return list(samples)

        def number(own: int) -> int:
            if own != IGNORED and self.classes[own] not in known:
                raise TrainerError(
                    f"the class {self.classes[own]!r} of the dataset {self.files.dir} is not one of the model's "
                    f"classes ({', '.join(classes[:20])}). Rename or remove it, or add it to the training data"
                )
            return own if own == IGNORED else known[self.classes[own]]

        values = next((sample.mask_values for sample in samples if sample.mask_values), None)
        if values:
            values = MaskValues(values.kind, {raw: number(own) for raw, own in values.labels.items()})
        is_drawn = self.type == "semantic_segmentation" and values is None
        return [
            replace(
                sample,
                label=number(sample.label),
                boxes=[box._replace(label=number(box.label)) for box in sample.boxes],
                mask_values=values,
                shapes=[shape | {"class": number(shape["class"])} for shape in sample.shapes],
                background=number(0) if is_drawn else 0,
            )
            for sample in samples
        ]


def composed(names: Sequence[str]) -> list[str]:
    """macOS stores accented file names decomposed, while text files hold them composed."""
    return [unicodedata.normalize("NFC", name) for name in names]


def _sample(root: Path, row: dict[str, Any], mask_values: MaskValues | None) -> Sample:
    return Sample(
        root,
        row["image"],
        row["width"],
        row["height"],
        split=row.get("split"),
        held_out=row.get("held_out", False),
        label=row.get("class", IGNORED),
        boxes=[Box(*box) for box in row.get("boxes", ())],
        mask=row.get("mask"),
        mask_values=mask_values,
        shapes=row.get("shapes", ()),
        label_orientation=row.get("label_orientation", 1),
    )
