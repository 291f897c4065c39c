"""Which of PyTorch's builds run on this job's GPUs."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass

import driver
from errors import TrainerError


@dataclass(frozen=True)
class Build:
    # PyTorch's own name for it.
    name: str
    packages: tuple[str, ...]
    pythons: range
    # Where the usual package index has it. Otherwise it comes from PyTorch's own.
    usual_on: tuple[str, ...] = ()
    # A driver runs every build of its own major version of CUDA, and of earlier ones.
    cuda: int = 0
    # The compute capabilities that it has code for, as tenths.
    capabilities: range = range(0)

    @property
    def is_usual(self) -> bool:
        return platform.machine() in self.usual_on

    def runs_on(self, gpus: driver.Gpus) -> bool:
        has_code = all(major * 10 + minor in self.capabilities for major, minor in gpus.capabilities)
        return has_code and gpus.cuda[0] >= self.cuda


@dataclass(frozen=True)
class Choice:
    why: str
    # Any of these will do, if it is there already.
    usable: tuple[Build, ...]
    # Otherwise the first of these that can be had is installed.
    wanted: tuple[Build, ...]


# A release beyond the newest that is tested here may need a newer driver.
NEWEST = ("torch>=2.11,<2.17",)
OLDEST = ("torch==2.7.1", "torchvision==0.22.1")
CPU = Build("cpu", NEWEST, range(10, 15))
FOR_GPUS = (
    Build("cu130", NEWEST, range(10, 15), ("x86_64", "aarch64"), 13, range(75, 1000)),
    Build("cu128", ("torch>=2.8,<2.11", "torchvision<0.26"), range(10, 15), ("x86_64",), 12, range(70, 130)),
    Build("cu126", OLDEST, range(10, 14), ("x86_64",), 12, range(50, 100)),
    Build("cu118", OLDEST, range(10, 14), (), 11, range(50, 100)),
)
ALL = (CPU, *FOR_GPUS)
# Before Thor, these run only NVIDIA's own builds.
JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7)}


def named(name: str) -> Choice:
    builds = tuple(build for build in ALL if build.name == name)
    if not builds:
        raise TrainerError(f"there is no build `{name}`; there are {', '.join(build.name for build in ALL)}")
    return Choice("It was asked for", builds, builds)


def for_this_job() -> Choice:
    try:
        gpus = driver.find_gpus()
    except driver.NoGpu as reason:
        if isinstance(reason, driver.BrokenDriver) and int(os.environ.get("TAOD_GPUS") or 0):
            return Choice(f"CUDA cannot start: {reason}. Check `nvidia-smi`, or run `taod doctor`", ALL, ())
        return Choice(f"The job sees no GPU: {reason}", ALL, (CPU, FOR_GPUS[0]))
    if gpus.capabilities & JETSONS:
        raise TrainerError("a Jetson needs the PyTorch that NVIDIA builds for its JetPack")
    usable = tuple(build for build in FOR_GPUS if build.runs_on(gpus))
    if not usable:
        raise TrainerError(
            f"the job has {gpus}. PyTorch needs CUDA 11 (driver 450) and compute capability 5.0, or later ones"
        )
    return Choice(f"The job has {gpus}", usable, usable[:1])
