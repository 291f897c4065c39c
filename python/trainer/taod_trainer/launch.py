"""Starts this node's ranks, one per GPU, and ends them all when one fails.

torchrun would do, but it loads PyTorch once more for each node and buries the first error under its own.
"""

import ctypes
import os
import platform
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

MOST_THREADS = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
STOPPED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class Layout:
    gpus: int
    nodes: int
    node_rank: int

    @staticmethod
    def from_environment() -> "Layout":
        return Layout(
            gpus=int(os.environ.get("TAOD_GPUS") or 0),
            nodes=int(os.environ.get("TAOD_NODES") or 1),
            node_rank=int(os.environ.get("TAOD_NODE_RANK") or 0),
        )

    @property
    def ranks_per_node(self) -> int:
        return max(self.gpus, 1)

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def cores_per_rank(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(cores // self.ranks_per_node, 1)


def tune_process(layout: Layout) -> None:
    """Call it before PyTorch is loaded."""
    os.environ.setdefault("OMP_NUM_THREADS", str(min(layout.cores_per_rank, MOST_THREADS)))
    # Jobs share a host, and threads that spin while they wait slow each other badly once they outnumber the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step's tensors are given back to the kernel and asked for again, for a third of its time.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def run_ranks(layout: Layout, arguments: list[str]) -> int:
    """Returns the exit code of the first rank to fail, or 0."""
    shared = os.environ.copy()
    shared.setdefault("MASTER_ADDR", "127.0.0.1")
    if "MASTER_PORT" not in shared:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared["MASTER_PORT"] = str(probe.getsockname()[1])

    running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}

    def pass_on(number: int, _: object) -> None:
        for pid in running:
            os.kill(pid, number)

    signal.signal(signal.SIGTERM, pass_on)
    try:
        for local_rank in range(layout.ranks_per_node):
            rank = layout.node_rank * layout.ranks_per_node + local_rank
            command = [sys.executable, "-u", *arguments, "--local-rank", str(local_rank)]
            process = subprocess.Popen(command, env=shared)
            running[process.pid] = (rank, process)
        while running:
            pid, wait_status = os.wait()
            if pid not in running:
                continue
            rank, process = running.pop(pid)
            code = process.returncode = os.waitstatus_to_exitcode(wait_status)
            if code < 0:
                print(f"rank {rank} was killed by signal: {signal.strsignal(-code)}", file=sys.stderr)
                return 128 - code
            if code > 0:
                return code
        return 0
    finally:
        for _, process in running.values():
            process.kill()
        for _, process in running.values():
            process.wait()
