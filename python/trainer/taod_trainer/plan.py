"""How long to train and in what order, from the size and the balance of the data."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .images import Size
from .loading import Checked
from .model import Effort, Model
from .ranks import Ranks
from .spec import TrainSpec

WARM_UP_SHARE = 0.1
STEPS_IN_EPOCH = 64
# A GPU affords this many times the pictures.
GPU_EFFORT = 20
# A CPU affords a larger network fewer.
USUAL_PARAMETERS = 4_000_000
EPOCHS = range(3, 101)
# A network's coarsest features are this far apart.
STRIDE = 32


@dataclass(frozen=True)
class Plan:
    epochs: int
    # In each epoch.
    steps: int
    batch_size: int
    crop: Size
    # Epochs with no gain after which to stop. 0 is never.
    patience: int
    weights: torch.Tensor
    seed: int

    @staticmethod
    def of(spec: TrainSpec, effort: Effort, training: Sequence[Checked], model: Model, ranks: Ranks) -> "Plan":
        count, preprocessing = len(training), model.preprocessing
        fitted = [preprocessing.fitted((each.sample.width, each.sample.height)) for each in training]
        width, height = (whole_strides(statistics.median(sides)) for sides in zip(*fitted, strict=True))
        crop = (width, height) if preprocessing.canvas else preprocessing.input_size

        batch_size = spec.batch_size or _within(2 ** round(math.log2(count / STEPS_IN_EPOCH)), effort.batch_sizes)
        # Every rank takes as many, and batch norm cannot take statistics from one.
        batch_size = max(math.ceil(min(batch_size, count) / ranks.size), 2) * ranks.size
        steps = math.ceil(count / batch_size)

        weight = max(sum(tensor.numel() for tensor in model.network.parameters()) / USUAL_PARAMETERS, 1)
        pictures = effort.pictures * (GPU_EFFORT if ranks.device.type == "cuda" else 1 / weight)
        # A step has a cost of its own, however small its pictures are.
        work = count * max(crop[0] * crop[1] / 224**2, 0.4)
        epochs = spec.num_epochs or _within(min(max(effort.epochs, effort.steps / steps), pictures / work), EPOCHS)
        # A number of epochs that was asked for is run to its end.
        usual_patience = 0 if spec.num_epochs else max(epochs // 2, 4)
        patience = usual_patience if spec.patience is None else spec.patience
        weights = _weights(training) if spec.balance_classes else torch.ones(count, dtype=torch.float64)
        return Plan(epochs, steps, batch_size, crop, patience, weights, spec.seed)

    def batches(self, epoch: int, ranks: Ranks) -> list[list[tuple[int, int]]]:
        """This rank's pictures for each step, with the seeds of their changes: the same on any number of ranks."""
        generator = torch.Generator().manual_seed(hash((self.seed, epoch)) % 2**62)
        count = self.steps * self.batch_size
        # Evenly spaced draws, so that no picture is taken twice as often as its weight says, or missed by chance.
        order = torch.randperm(len(self.weights), generator=generator)
        ends = self.weights[order].cumsum(0) / self.weights.sum()
        draws = (torch.arange(count) + torch.rand((), generator=generator, dtype=torch.float64)) / count
        chosen = order[torch.searchsorted(ends, draws).clamp(max=len(order) - 1)]
        chosen = chosen[torch.randperm(count, generator=generator)]
        pairs = list(zip(chosen.tolist(), torch.randint(2**62, (count,), generator=generator).tolist(), strict=True))
        return [list(ranks.share(pairs[first : first + self.batch_size])) for first in range(0, count, self.batch_size)]

    def rate(self, epoch: int, step: int) -> float:
        """As a share of the peak. It holds no state, so a run may be resumed towards a later end."""
        done, total = (epoch - 1) * self.steps + step, self.epochs * self.steps
        return min(done / (WARM_UP_SHARE * total), 1.0) * (1 + math.cos(math.pi * (done - 1) / total)) / 2


def whole_strides(length: float) -> int:
    return max(round(length / STRIDE), 1) * STRIDE


def canvas_for(sizes: Sequence[Size], longest: int) -> Size:
    """The smallest on which nine pictures in ten have a longer side of `longest`."""
    shares = torch.tensor([(width / max(width, height), height / max(width, height)) for width, height in sizes])
    width, height = shares.sort(0).values[int(len(sizes) * 0.9)].tolist()
    return whole_strides(width * longest), whole_strides(height * longest)


def _weights(training: Sequence[Checked]) -> torch.Tensor:
    """A picture whose rarest class is 25 times rarer than the commonest is drawn 5 times as often."""
    counts = Counter(label for each in training for label in each.classes)
    most = max(counts.values(), default=1)
    rarest = [min((counts[label] for label in each.classes), default=most) for each in training]
    return (most / torch.tensor(rarest, dtype=torch.float64)).sqrt()


def _within(value: float, bounds: range) -> int:
    return min(max(round(value), bounds[0]), bounds[-1])
