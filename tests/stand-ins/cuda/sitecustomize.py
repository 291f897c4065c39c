"""Has real PyTorch do on the CPU, and over gloo, what a rank of the doctor's training asks of CUDA and NCCL.

STAND_IN_FAULT is `kernel`, for the error of a build that lacks the GPU, or `nccl`, for a link that loses data.
"""

import ctypes
import os
import sys

NO_KERNEL = """CUDA error: no kernel image is available for execution on the device
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1"""


def set_device(number):
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuInit(0) == 0 and cuda.cuCtxSetCurrent(ctypes.c_long(number + 1)) == 0


def move(tensor):
    if os.environ.get("STAND_IN_FAULT") == "kernel":
        raise RuntimeError(NO_KERNEL)
    return tensor


if sys.orig_argv[-1].isdigit():
    import torch

    torch.set_num_threads(1)
    torch.cuda.set_device = set_device
    torch.Tensor.cuda = torch.nn.Module.cuda = move
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend, **options: join({"nccl": "gloo"}[backend], **options)
    if os.environ.get("STAND_IN_FAULT") == "nccl":
        torch.distributed.all_reduce = lambda tensor: tensor.zero_()
