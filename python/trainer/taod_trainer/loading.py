"""Gets pictures to the network: checks them all first, and then loads batches beside the GPU's work."""

import hashlib
import signal
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from errors import TrainerError

from .images import UNREADABLE, read_image
from .index import Sample
from .model import AnyTask
from .ranks import Ranks

Key = TypeVar("Key")

MOST_UNREADABLE = 1 / 20
MOST_WORKERS = 12


@dataclass(frozen=True)
class Checked:
    sample: Sample
    # The same for files with the same bytes.
    fingerprint: int
    classes: frozenset[int]


@dataclass(frozen=True)
class Unreadable:
    image: str
    problem: str

    @staticmethod
    def of(sample: Sample, error: Exception) -> "Unreadable":
        return Unreadable(sample.name, f"{type(error).__name__}: {error}")

    def __str__(self) -> str:
        return f"{self.image} ({self.problem})"

    @property
    def notice(self) -> str:
        return f"Left out, since it cannot be read: {self}"


@dataclass(frozen=True)
class Batch:
    # None if no picture of the batch could be read.
    pixels: torch.Tensor | None
    labels: list[Any]
    unreadable: list[Unreadable]

    def pin_memory(self) -> "Batch":
        return Batch(None if self.pixels is None else self.pixels.pin_memory(), self.labels, self.unreadable)


def check(samples: Sequence[Sample], task: AnyTask, ranks: Ranks) -> tuple[list[Checked], list[Unreadable]]:
    """Decodes every picture once, so that a bad one shows now and not in a late epoch."""

    def check_one(sample: Sample) -> tuple[int, frozenset[int]] | Unreadable:
        try:
            read_image(sample.path, enough=1)
            digest = hashlib.sha256(sample.path.read_bytes()).digest()
            return int.from_bytes(digest[:8], "big", signed=True), task.classes_in(sample)
        except UNREADABLE as error:
            return Unreadable.of(sample, error)

    with ThreadPoolExecutor(min(ranks.cores, MOST_WORKERS)) as threads:
        by_rank = ranks.gather(list(threads.map(check_one, ranks.share(samples))))
    found = [by_rank[place % ranks.size][place // ranks.size] for place in range(len(samples))]
    unreadable = [result for result in found if isinstance(result, Unreadable)]
    if len(unreadable) > len(samples) * MOST_UNREADABLE:
        raise TrainerError(too_many(unreadable, len(samples)))
    for each in unreadable:
        ranks.say(each.notice)
    pairs = zip(samples, found, strict=True)
    return [Checked(sample, *result) for sample, result in pairs if not isinstance(result, Unreadable)], unreadable


def too_many(unreadable: Sequence[Unreadable], total: int) -> str:
    return (
        f"cannot read the image {unreadable[0]}. {len(unreadable)} of {total} cannot be read, which is more than a "
        f"twentieth. Replace or remove them: {', '.join(each.image for each in unreadable[:20])}"
    )


def load(
    keys: list[list[Key]], make: Callable[[list[Key]], Batch], ranks: Ranks, workers: int | None
) -> Generator[Batch, None, None]:
    on_gpu = ranks.device.type == "cuda"
    if workers is None:
        workers = min(max(ranks.cores - 1, 1), MOST_WORKERS) if on_gpu else 0
    workers = min(workers, len(keys))
    yield from DataLoader(
        _Batches(keys, make),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=_outlive_term,
        # Other ways of starting them would send each worker the whole index, in every epoch.
        multiprocessing_context="fork" if workers else None,
    )


def _outlive_term(_: int) -> None:
    """Slurm sends TERM to every process, and a worker's death would end its rank before that has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@dataclass
class _Batches(Dataset[Batch], Generic[Key]):
    keys: list[list[Key]]
    make: Callable[[list[Key]], Batch]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Batch:
        return self.make(self.keys[index])
