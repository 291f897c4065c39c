"""Pixels: reading pictures and masks upright, and fitting a picture to a network's input."""

from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from .index import IGNORED, Sample

# Width and height, as Pillow has them.
Size = tuple[int, int]
Mask = NDArray[numpy.int16]

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: list[float]
    std: list[float]
    # A picture keeps its proportions in the top left corner of this. With none, it is stretched to a square of `size`.
    canvas: Size | None = None

    @property
    def input_size(self) -> Size:
        return self.canvas or (self.size, self.size)

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple(round(255 * value) for value in self.mean)

    def fitted(self, size: Size) -> Size:
        """What a picture of this size is resized to."""
        if self.canvas is None:
            return self.input_size
        return scaled(size, min(self.canvas[0] / size[0], self.canvas[1] / size[1]))

    def pixels(self, image: Image.Image) -> torch.Tensor:
        canvas = Image.new("RGB", self.input_size, self.padding)
        canvas.paste(image.resize(self.fitted(image.size), Image.Resampling.BICUBIC))
        return as_tensor(canvas)

    def normalised(self, batch: torch.Tensor) -> torch.Tensor:
        """Done where the network runs, since bytes are a quarter of the size to send there."""
        mean, std = (torch.tensor(values, device=batch.device).view(3, 1, 1) for values in (self.mean, self.std))
        return ((batch / 255 - mean) / std).contiguous(memory_format=torch.channels_last)


def scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(numpy.array(image)).permute(2, 0, 1)


def read_image(path: Path, enough: int | None = None) -> Image.Image:
    """Upright and in RGB. A JPEG file may be decoded at less than its size, with sides of at least `enough`."""
    # Given a path, Pillow maps an uncompressed TIFF into memory, and mistakes its size if it is turned.
    with path.open("rb") as stream, Image.open(stream) as file:
        if enough:
            file.draft(None, (enough, enough))
        image = ImageOps.exif_transpose(file)
    # A plain conversion would clip these to white.
    if image.mode.startswith("I"):
        image = Image.fromarray((numpy.asarray(image).clip(0, 65535) >> 8).astype("uint8"))
    elif image.mode == "F":
        values = numpy.nan_to_num(numpy.asarray(image))
        image = Image.fromarray(((values - values.min()) * 255 / (numpy.ptp(values) or 1)).astype("uint8"))
    return image.convert("RGB")


def read_mask(sample: Sample, size: Size) -> Mask:
    """Each pixel's class, upright and at this size."""
    values = Image.fromarray(_drawn(sample) if sample.mask is None else _stored(sample, sample.mask))
    if sample.label_orientation in TURNS:
        values = values.transpose(TURNS[sample.label_orientation])
    raw = numpy.asarray(values.resize(size, Image.Resampling.NEAREST))
    if sample.mask is None or sample.mask_values is None:
        return raw.astype(numpy.int16)
    known, labels = numpy.array(sorted(sample.mask_values.labels.items())).T
    places = numpy.searchsorted(known, raw).clip(max=len(known) - 1)
    return numpy.where(known[places] == raw, labels[places], IGNORED).astype(numpy.int16)


def _stored(sample: Sample, name: str) -> NDArray[numpy.int32]:
    kind = sample.mask_values.kind if sample.mask_values else "index"
    with Image.open(sample.root / name) as file:
        if kind == "rgb":
            colours = numpy.asarray(file.convert("RGB"), numpy.int32)
            return colours[..., 0] << 16 | colours[..., 1] << 8 | colours[..., 2]
        if kind == "threshold":
            return (numpy.asarray(file.convert("L")) >= 128).astype(numpy.int32)
        return numpy.atleast_3d(numpy.asarray(file))[..., 0].astype(numpy.int32)


def _drawn(sample: Sample) -> NDArray[numpy.int32]:
    is_on_its_side = sample.label_orientation > 4
    height, width = (sample.width, sample.height) if is_on_its_side else (sample.height, sample.width)
    mask = numpy.full((height, width), sample.background, numpy.int32)
    for shape in sample.shapes:
        if rle := shape.get("rle"):
            runs = rle if isinstance(rle["counts"], str) else coco_mask.frPyObjects(rle, *rle["size"])
        else:
            runs = coco_mask.merge(coco_mask.frPyObjects(shape["polygons"], height, width))
        covered = Image.fromarray(coco_mask.decode(runs)).resize((width, height), Image.Resampling.NEAREST)
        mask[numpy.asarray(covered) > 0] = shape["class"]
    return mask
