"""This process's place among the job's ranks, and the few things that they do together."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as distributed

from errors import TrainerError

from .launch import Layout

Item = TypeVar("Item")

# Another node may still be making its Python environment.
RENDEZVOUS_TIMEOUT = timedelta(minutes=60)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    # This rank's share of its host's.
    cores: int

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.is_first:
            print(message)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def any(self, holds: bool) -> bool:
        return bool(self.total(torch.tensor(int(holds), device=self.device))) if self.size > 1 else holds

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def copy_from_first(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            distributed.broadcast(tensor, src=0)

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item)
        return items

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """For a download, which the others then find in the cache."""
        if not self.is_first:
            self.gather(None)
        yield
        if self.is_first:
            self.gather(None)


@contextmanager
def join(layout: Layout, local_rank: int, device_setting: str) -> Iterator[Ranks]:
    device = _choose_device(layout, local_rank, device_setting)
    ranks = Ranks(
        layout.node_rank * layout.ranks_per_node + local_rank, layout.world_size, device, layout.cores_per_rank
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks.size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, rank=ranks.rank, world_size=ranks.size, timeout=RENDEZVOUS_TIMEOUT)
    # One write, so that the ranks' lines do not run into each other.
    print(f"rank {ranks.rank} of {ranks.size} on {device}\n", end="")
    yield ranks
    # The group is left for the process's end to close: see `main.py`.
    ranks.gather(None)


def _choose_device(layout: Layout, local_rank: int, setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and layout.gpus == 0):
        return torch.device("cpu")
    if layout.gpus == 0:
        raise TrainerError("device is cuda, but the job has no GPU. Ask for one with `gpus`, or set device to cpu")
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible < layout.gpus:
        raise TrainerError(
            f"{'No CUDA GPUs are available' if visible == 0 else 'invalid device ordinal'}: "
            f"the job was given {layout.gpus} GPU(s), but CUDA sees {visible} "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}, PyTorch {torch.__version__}). "
            "Check the driver with nvidia-smi, or set device to cpu in the spec to run the same ranks on the CPU"
        )
    return torch.device("cuda", local_rank)
