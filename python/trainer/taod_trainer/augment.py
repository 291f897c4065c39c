"""The changes made to a training picture, with its boxes or mask."""

import math
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from .images import Preprocessing, Size, as_tensor, read_image, scaled
from .index import IGNORED, Sample

# Under a half, so that classes which are each other's mirror images, such as two arrows, can still be told apart.
FLIP_CHANCE = 0.3
ZOOMS = (0.7, 1.5)


def look(flips: str) -> v2.Compose:
    """Hue is left alone, since colour is often the class."""
    steps = [v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.2)]
    if flips != "none":
        steps.append(v2.RandomHorizontalFlip(FLIP_CHANCE))
    if flips == "both":
        steps.append(v2.RandomVerticalFlip(FLIP_CHANCE))
    return v2.Compose(steps)


def zoomed(sample: Sample, preprocessing: Preprocessing) -> tv_tensors.Image:
    """At a random size around the one at which the network will meet it."""
    factor = math.exp(float(torch.empty(()).uniform_(*map(math.log, ZOOMS))))
    size = scaled(preprocessing.fitted((sample.width, sample.height)), factor)
    return tv_tensors.Image(as_tensor(read_image(sample.path, max(size)).resize(size, Image.Resampling.BICUBIC)))


def changed(image: tv_tensors.Image, labels: Any, crop: Size, preprocessing: Preprocessing, flips: str) -> Any:
    """Both, with a new look and cut or padded to `crop`."""
    fill = {tv_tensors.Image: preprocessing.padding, tv_tensors.Mask: IGNORED, "others": 0}
    return v2.RandomCrop(crop[::-1], pad_if_needed=True, fill=fill)(*look(flips)(image, labels))
