"""The doctor's training: one rank on each of the job's GPUs. It must run on the old Pythons of old images too.

Lines that start with `doctor:` are read by the doctor, which learns from them at what stage a job failed.
"""

import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from typing import Iterator  # noqa: UP035

GPUS, NODES, NODE = (int(os.environ[name]) for name in ("TAOD_GPUS", "TAOD_NODES", "TAOD_NODE_RANK"))
STEPS, CLASSES = 60, 4
# Seconds. Another node may still be installing PyTorch; after that, NCCL's usual failure is to hang.
TO_MEET, TO_WORK = 600, 180


def say(*words: object) -> None:
    # One write, so that the ranks' lines do not run into each other.
    os.write(1, ("doctor: " + " ".join(map(str, words)) + "\n").encode())


@contextmanager
def stage(name: str) -> Iterator[None]:
    say("stage", name)
    try:
        yield
    except BaseException:
        say("failed", name)
        raise


def call(function: str, *arguments: object) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    code = getattr(cuda, function)(*arguments)
    if code != 0:
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(code, ctypes.byref(name))
        sys.exit(f"{function} failed with {(name.value or b'%d' % code).decode()}")


def ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    call(function, ctypes.byref(answer), *arguments)
    return answer.value


def uuid_of(device: int) -> uuid.UUID:
    # The first version, which is all that drivers before 470 have, names a MIG slice's card.
    is_new = hasattr(ctypes.CDLL("libcuda.so.1"), "cuDeviceGetUuid_v2")
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2" if is_new else "cuDeviceGetUuid", raw, device)
    return uuid.UUID(bytes=raw.raw)


def look() -> None:
    with stage("driver"):
        try:
            call("cuInit", 0)
        except OSError as error:
            sys.exit(f"cannot load the NVIDIA driver's library: {error}")
        version = ask("cuDriverGetVersion")
        say("driver", f"{version // 1000}.{version % 1000 // 10}")
    with stage("devices"):
        seen = [str(uuid_of(ask("cuDeviceGet", number))) for number in range(ask("cuDeviceGetCount"))]
        if len(seen) != GPUS:
            sys.exit(f"the job was given {GPUS} GPU(s) on this node, and CUDA sees {len(seen)}: {', '.join(seen)}")
        say("sees", *seen)


def start() -> None:
    if importlib.util.find_spec("torch") is None:
        say("lacks", "PyTorch")
        return
    ranks = [subprocess.Popen([sys.executable, "-u", __file__, str(number)]) for number in range(GPUS)]
    try:
        for _ in ranks:
            status = os.wait()[1]
            if os.WIFSIGNALED(status):
                ending = signal.Signals(os.WTERMSIG(status))
                sys.exit("a rank hung" if ending == signal.SIGALRM else f"a rank was killed by {ending.name}")
            if status != 0:
                sys.exit(1)
    finally:
        for rank in ranks:
            rank.kill()


def run_rank(local_rank: int) -> None:
    rank, size = NODE * GPUS + local_rank, NODES * GPUS
    with stage("pytorch"):
        import torch

        signal.alarm(TO_WORK)
        torch.cuda.set_device(local_rank)
        train(rank, together=False)
        say("pytorch", torch.__version__)
    if size > 1:
        with stage("nccl"):
            signal.alarm(TO_MEET)
            torch.distributed.init_process_group("nccl", rank=rank, world_size=size)
            signal.alarm(TO_WORK)
            # Large enough to take the fast path between GPUs, where a bad one loses data without an error.
            total = torch.full((1 << 22,), rank + 1.0).cuda()
            torch.distributed.all_reduce(total)
            if not bool((total == size * (size + 1) / 2).all()):
                sys.exit("NCCL's all-reduce gave a wrong sum")
            train(rank, together=True)
    say("trained", uuid_of(ask("cuCtxGetDevice")))
    if size > 1:
        # Closing a process group can wait for ever in PyTorch 2.7, so the process's end is left to do it.
        os._exit(0)


def train(rank: int, together: bool) -> None:
    """An image's class is its brightest channel. Each rank has images of its own."""
    import torch
    from torch import nn

    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Conv2d(CLASSES, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, CLASSES)).cuda()
    model = nn.parallel.DistributedDataParallel(layers) if together else layers
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        labels = torch.randint(CLASSES, (64,))
        images = torch.randn(64, CLASSES, 8, 8) + nn.functional.one_hot(labels, CLASSES)[:, :, None, None]
        scores = model(images.cuda())
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, labels.cuda()).backward()
        optimizer.step()
    accuracy = (scores.argmax(1).cpu() == labels).float().mean().item()
    if accuracy < 0.9:
        sys.exit(f"the training reached an accuracy of {accuracy:.2f}, where a sound GPU gives about 1")


if sys.argv[1] == "look":
    look()
elif sys.argv[1] == "start":
    start()
else:
    run_rank(int(sys.argv[1]))
