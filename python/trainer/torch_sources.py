"""Steers a user's requirements to a build of PyTorch that runs on the job's GPUs, as far as their own pins allow."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass

import builds
from environment import INDEX_VARIABLES, pip_has_own_source
from errors import TrainerError
from requirement_lines import Requirements, name_in

BRINGS_TORCH = re.compile(r".*torch.*|lightning|timm|accelerate|ultralytics|sentence-transformers")
# PyTorch's own index, a build such as 2.5.1+cu121, or the hashes of particular files.
CHOOSES_A_BUILD = re.compile(r"pytorch\.org|\+(cu\d|cpu|rocm|xpu)|--hash")


@dataclass(frozen=True)
class Source:
    # Constraints, which can narrow the user's versions but never override them.
    limits: tuple[str, ...] = ()
    backend: str | None = None
    remark: str = ""
    # The next will do as well, so any failure is reason enough to try it. Otherwise only a conflict is.
    is_optional: bool = False


AS_WRITTEN = Source()


def for_this_job(requirements: Requirements) -> list[Source]:
    """In the order in which to try them."""
    lines = [*requirements.packages, *requirements.constraints, *requirements.options]
    names_torch = any(BRINGS_TORCH.fullmatch(name_in(line)) for line in requirements.packages)
    if not names_torch or any(map(CHOOSES_A_BUILD.search, lines)):
        return [AS_WRITTEN]
    try:
        choice = builds.for_this_job()
    except TrainerError as error:
        return [Source(remark=f"PyTorch is installed as it is written, although {error}.")]
    if not choice.wanted:
        raise TrainerError(choice.why)

    has_own_index = any(line.startswith(("-i", "--index-url", "--no-index")) for line in requirements.options)
    if choice.wanted[0] is builds.CPU:
        if has_own_index or pip_has_own_source() or any(map(os.environ.get, INDEX_VARIABLES)):
            return [AS_WRITTEN]
        small = Source((), builds.CPU.name, f"{choice.why}, so PyTorch's small build is tried first.", True)
        return [small, Source(remark="That build could not be had, so the usual one is used.")]

    fitting = [build for build in choice.usable if sys.version_info.minor in build.pythons]
    sources = [
        Source(build.packages, None if build.is_usual else build.name, f"{choice.why}: trying `{build.name}`.")
        for build in fitting
        if build.is_usual or not has_own_index
    ][:1]
    backends = [source.backend for source in sources if source.backend]
    remark = "PyTorch is installed in the version that the requirements ask for, which may not run on these GPUs."
    return [*sources, *(Source((), backend, remark) for backend in backends), Source(remark=remark)]
