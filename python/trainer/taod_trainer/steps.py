"""One epoch's steps: AdamW on changed pictures, in mixed precision where the hardware has it."""

import itertools
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch.nn.parallel import DistributedDataParallel

from errors import TrainerError

from . import backbones, stopping
from .checkpoints import Checkpoint
from .images import UNREADABLE
from .index import Sample
from .loading import Batch, Unreadable, load, too_many
from .model import AnyTask
from .plan import Plan
from .ranks import Ranks
from .spec import Spec
from .status import report

MAX_GRADIENT_NORM = 1.0
LOG_LINES_PER_EPOCH = 5
# Statistics taken from fewer pictures cost several points of accuracy.
FEWEST_FOR_BATCH_NORM = 8
MOST_STAND_INS = 20


class Stepper:
    def __init__(
        self, start: Checkpoint, task: AnyTask, samples: list[Sample], plan: Plan, spec: Spec, ranks: Ranks
    ) -> None:
        self.task, self.samples, self.plan, self.spec, self.ranks = task, samples, plan, spec, ranks
        self.preprocessing = start.model.preprocessing
        network, on_gpu = start.model.network, ranks.device.type == "cuda"
        is_pretrained = spec.model.pretrained or spec.model.pretrained_path is not None

        for_statistics = plan.batch_size if on_gpu else plan.batch_size // ranks.size
        frozen = spec.model.freeze_batch_norm
        if frozen is None:
            frozen = is_pretrained and for_statistics < FEWEST_FOR_BATCH_NORM
        rates = backbones.relative_rates(task.backbone_of(network)) if is_pretrained else {}
        self.frozen_norms = backbones.batch_norms(task.backbone_of(network)) if frozen else []
        if on_gpu and ranks.size > 1 and not frozen:
            network = convert_sync_batchnorm(network)
        network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        # Runs of neighbours, so that a tensor has the same number in a checkpoint however they are grouped.
        runs = itertools.groupby(network.parameters(), lambda tensor: rates.get(tensor, 1.0))
        groups = [{"params": list(tensors), "relative_rate": rate} for rate, tensors in runs]
        for tensor in network.parameters():
            tensor.requires_grad_(rates.get(tensor, 1.0) > 0)
        self.optimizer = torch.optim.AdamW(groups, weight_decay=spec.train.weight_decay, fused=True)
        if start.optimizer:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": start.optimizer["state"]})

        self.network = network
        if ranks.size > 1:
            self.network = DistributedDataParallel(network, device_ids=[ranks.device] if on_gpu else None)
        self.half = _half_precision(ranks.device) if spec.train.mixed_precision else None
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.half == torch.float16)
        torch.backends.cudnn.benchmark = True
        self.unreadable: set[Unreadable] = set()

    def run_epoch(self, epoch: int, done: int) -> tuple[int, float]:
        """Goes on after step `done`, to the epoch's end or a TERM. Gives the step reached and the mean loss."""
        plan, ranks = self.plan, self.ranks
        self.network.train()
        for module in self.frozen_norms:
            module.eval()

        step, loss_sum, mean_loss = done, torch.zeros((), device=ranks.device), math.nan
        with closing(load(plan.batches(epoch, ranks)[done:], self._make, ranks, self.spec.dataset.workers)) as batches:
            for step, batch in enumerate(batches, start=done + 1):
                loss_sum += self._step(batch, self.spec.train.lr * plan.rate(epoch, step))
                if step % math.ceil(plan.steps / LOG_LINES_PER_EPOCH) == 0 or step == plan.steps:
                    mean_loss = ranks.total(loss_sum.clone()).item() / ranks.size / (step - done)
                    self._show(epoch, step, mean_loss)
                if ranks.any(stopping.is_asked()):
                    break
        # Every rank then validates the very network that is saved.
        for buffer in self.network.buffers():
            ranks.copy_from_first(buffer)
        return step, mean_loss

    def _show(self, epoch: int, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            raise TrainerError(f"Loss is nan, stopping training in epoch {epoch}. Lower train.lr")
        line = f"epoch {epoch}/{self.plan.epochs} step {step}/{self.plan.steps} loss {loss:.4f}"
        if self.ranks.is_first:
            print(line)
            done, total = (epoch - 1) * self.plan.steps + step, self.plan.epochs * self.plan.steps
            report(self.spec.results, "RUNNING", line, max_epoch=self.plan.epochs, step=done, max_step=total)

    def _make(self, keys: list[tuple[int, int]]) -> Batch:
        """A picture that has gone bad since it was checked gives its place to the next."""
        made: list[tuple[torch.Tensor, Any]] = []
        unreadable = []
        for place, seed in keys:
            torch.default_generator.manual_seed(seed)
            for later in range(MOST_STAND_INS):
                sample = self.samples[(place + later) % len(self.samples)]
                try:
                    made.append(
                        self.task.augmented(sample, self.preprocessing, self.plan.crop, self.spec.dataset.flips)
                    )
                    break
                except UNREADABLE as error:
                    unreadable.append(Unreadable.of(sample, error))
        pixels = torch.stack([pixels for pixels, _ in made]) if len(made) == len(keys) else None
        return Batch(pixels, [labels for _, labels in made], unreadable)

    def _step(self, batch: Batch, rate: float) -> torch.Tensor:
        if batch.pixels is None:
            raise TrainerError(too_many(batch.unreadable, len(batch.unreadable) + len(batch.labels)))
        for each in set(batch.unreadable) - self.unreadable:
            print(each.notice)
        self.unreadable.update(batch.unreadable)

        device = self.ranks.device
        with torch.autocast(device.type, self.half, enabled=self.half is not None):
            outputs = self.network(self.preprocessing.normalised(batch.pixels.to(device, non_blocking=True)))
        loss = self.task.loss(outputs, batch.labels)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["relative_rate"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()


def _half_precision(device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Other CPUs only imitate it, which is slower than full precision.
    cpu = Path("/proc/cpuinfo")
    return torch.bfloat16 if cpu.exists() and "avx512_bf16" in cpu.read_text() else None
