"""Images on disk, in TAO's classification layout: one folder per class."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional

from errors import TrainerError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


@dataclass(frozen=True)
class Sample:
    path: Path
    label: int


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: list[float]
    std: list[float]


def find_images(folder: Path) -> list[Path]:
    """Sorted, so that every rank has the same list."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_litter(name)]
        found += [
            Path(parent, name) for name in files if not _is_litter(name) and Path(name).suffix.lower() in SUFFIXES
        ]
    return sorted(found)


def class_names(train_dirs: Sequence[Path], classes_file: str | None) -> list[str]:
    """In the order of the classes file if there is one, since that order gives each class its number."""
    if classes_file is None:
        names = sorted({folder.name for root in train_dirs for folder in _class_folders(root)})
    else:
        raw = Path(classes_file).read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "surrogateescape")
        names = list(dict.fromkeys(line.strip() for line in text.splitlines() if line.strip()))
    if len(names) < 2:
        where = classes_file or ", ".join(map(str, train_dirs))
        raise TrainerError(f"training needs at least two classes, one folder each; {where} has {names}")
    return names


def labelled_samples(roots: Sequence[Path], classes: Sequence[str]) -> list[Sample]:
    labels = {_comparable(name): label for label, name in enumerate(classes)}
    samples = []
    for root in roots:
        for folder in _class_folders(root):
            paths = find_images(folder)
            if not paths:
                continue
            label = labels.get(_comparable(folder.name))
            if label is None:
                raise TrainerError(
                    f"the folder {folder} is not one of the model's classes ({', '.join(classes[:20])}). "
                    "Rename or remove it, or list it in the training set's classes.txt"
                )
            samples += [Sample(path, label) for path in paths]
    if not samples:
        raise TrainerError(f"no images found in {', '.join(map(str, roots))}; expected CLASS/IMAGE.jpg there")
    return samples


def load_batches(
    samples: Sequence[Sample],
    batches: Iterable[list[int]],
    preprocessing: Preprocessing,
    device: torch.device,
    workers: int | None,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Images and labels on the device, for each batch of indices into `samples`."""
    on_gpu = device.type == "cuda"
    loader = DataLoader(
        _Batches(samples, list(batches), preprocessing),
        batch_size=None,
        num_workers=workers if workers is not None else 4 if on_gpu else 0,
        pin_memory=on_gpu,
    )
    for batch in loader:
        if isinstance(batch, str):
            raise TrainerError(batch)
        yield batch[0].to(device, non_blocking=True), batch[1].to(device, non_blocking=True)


@dataclass
class _Batches(Dataset[tuple[torch.Tensor, torch.Tensor] | str]):
    samples: Sequence[Sample]
    batches: list[list[int]]
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor] | str:
        samples = [self.samples[position] for position in self.batches[index]]
        images = []
        for sample in samples:
            try:
                images.append(_read(sample.path, self.preprocessing))
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                # Returned, since an exception from a loader process arrives wrapped in a traceback.
                return f"cannot read the image {sample.path} ({type(error).__name__}: {error}). Replace or remove it"
        return torch.stack(images), torch.tensor([sample.label for sample in samples])


def _read(path: Path, preprocessing: Preprocessing) -> torch.Tensor:
    size = (preprocessing.size, preprocessing.size)
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):
        # A plain conversion would clip these to white.
        image = Image.fromarray((numpy.asarray(image) >> 8).astype("uint8"))
    image = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    tensor: torch.Tensor = functional.normalize(functional.to_tensor(image), preprocessing.mean, preprocessing.std)
    return tensor


def _class_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise TrainerError(f"the image folder {root} does not exist")
    return sorted(entry for entry in root.iterdir() if entry.is_dir() and not _is_litter(entry.name))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _comparable(name: str) -> str:
    """macOS stores accented file names decomposed, while text files hold them composed."""
    return unicodedata.normalize("NFC", name)
