"""Fine-tuning: AdamW with a short warm-up and a cosine decay, and a checkpoint after every epoch.

Each step takes the same images on any number of ranks, and pretrained batch-norm statistics stay frozen, so
the result does not depend on how a batch is shared out. Statistics taken from one rank's few images cost
several points of accuracy.
"""

import math
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from classifier import Checkpoint, Classifier, load_checkpoint, new_classifier, save_checkpoint
from errors import TrainerError
from images import Sample, class_names, labelled_samples, load_batches
from predict import Scores, score
from ranks import Ranks
from spec import Spec
from status import report

WARM_UP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0
LOG_LINES_PER_EPOCH = 5


def train(spec: Spec, ranks: Ranks) -> None:
    train_dirs = [Path(folder) for folder in spec.dataset.train_dirs]
    if not train_dirs:
        raise TrainerError("train needs dataset.train_dirs in its spec")
    classes = class_names(train_dirs, spec.dataset.classes_file)
    training = labelled_samples(train_dirs, classes)
    validation = labelled_samples([Path(spec.dataset.val_dir)], classes) if spec.dataset.val_dir else []

    start = _starting_point(spec, classes, ranks)
    run = _Run.begin(spec, start, training, ranks)
    epochs = spec.train.num_epochs
    ranks.say(
        f"Training {start.classifier.backbone} on {len(training)} images of {len(classes)} classes, "
        f"{run.batch_size} a step over {ranks.size} rank(s); validating on {len(validation)}"
    )
    if start.epoch >= epochs:
        ranks.say(f"The checkpoint has been trained for {start.epoch} epochs already; train.num_epochs is {epochs}")
        # The last attempt may have been stopped between its checkpoint and its report.
        kpi = score(run.classifier, validation, spec, ranks).kpi if validation else {}
        if ranks.is_first:
            report(spec.results, "RUNNING", "Nothing left to train.", epoch=start.epoch, max_epoch=epochs, kpi=kpi)

    for epoch in range(start.epoch + 1, epochs + 1):
        began = time.monotonic()
        loss = run.train_epoch(epoch)
        scores = score(run.classifier, validation, spec, ranks) if validation else None
        if ranks.is_first:
            # Before the status line, since the server may stop the job on an epoch's result and resume from it.
            path = spec.results / f"train/model_epoch_{epoch:03}.pth"
            save_checkpoint(path, Checkpoint(run.classifier, epoch, run.optimizer.state_dict()))
            _report_epoch(spec, epoch, loss, scores, time.monotonic() - began)


def _starting_point(spec: Spec, classes: list[str], ranks: Ranks) -> Checkpoint:
    torch.manual_seed(spec.train.seed)
    if spec.train.resume_checkpoint is None:
        with ranks.first_goes_first():
            classifier = new_classifier(spec.model, classes, spec.dataset.image_size)
        return Checkpoint(classifier, epoch=0, optimizer={})

    checkpoint = load_checkpoint(Path(spec.train.resume_checkpoint))
    saved = checkpoint.classifier
    for what, then, now in [
        ("model.backbone", saved.backbone, spec.model.backbone),
        ("dataset.image_size", saved.preprocessing.size, spec.dataset.image_size),
        ("the list of classes", saved.classes, classes),
    ]:
        if then != now:
            raise TrainerError(
                f"cannot resume from {spec.train.resume_checkpoint}: {what} was {then} and is now {now}. "
                "Change it back, or start a new job"
            )
    ranks.say(f"Resuming from {spec.train.resume_checkpoint} after epoch {checkpoint.epoch}")
    return checkpoint


@dataclass(frozen=True)
class _Run:
    spec: Spec
    ranks: Ranks
    samples: list[Sample]
    classifier: Classifier
    # The classifier's network, wrapped to average gradients when there are several ranks.
    shared_network: torch.nn.Module
    optimizer: torch.optim.Optimizer
    batch_size: int
    freezes_batch_norm: bool

    @staticmethod
    def begin(spec: Spec, start: Checkpoint, samples: list[Sample], ranks: Ranks) -> "_Run":
        frozen = spec.model.freeze_batch_norm
        if frozen is None:
            frozen = spec.model.pretrained or spec.model.pretrained_path is not None
        # Batch norm cannot take statistics from one image.
        smallest_batch = ranks.size * (1 if frozen else 2)
        if len(samples) < smallest_batch:
            raise TrainerError(f"{len(samples)} training images are too few for {ranks.size} rank(s); use fewer GPUs")
        batch_size = min(max(spec.train.batch_size, smallest_batch), len(samples))

        on_gpu = ranks.device.type == "cuda"
        network = start.classifier.network
        if on_gpu and ranks.size > 1 and not frozen:
            network = convert_sync_batchnorm(network)
        network.to(ranks.device)
        shared = network
        if ranks.size > 1:
            shared = DistributedDataParallel(network, device_ids=[ranks.device] if on_gpu else None)

        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=spec.train.weight_decay, fused=True)
        if start.optimizer:
            optimizer.load_state_dict(start.optimizer)
            optimizer.param_groups[0]["weight_decay"] = spec.train.weight_decay
        return _Run(spec, ranks, samples, start.classifier, shared, optimizer, batch_size, frozen)

    def train_epoch(self, epoch: int) -> float:
        """Returns the mean loss. The images left over by the last full batch differ from epoch to epoch."""
        spec, ranks = self.spec, self.ranks
        self.shared_network.train()
        if self.freezes_batch_norm:
            for module in self.shared_network.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()

        # Seeded by epoch, so that a resumed run goes on as the first would have.
        seed = hash((spec.train.seed, epoch)) % 2**62
        torch.manual_seed(seed + ranks.rank)
        order = torch.randperm(len(self.samples), generator=torch.Generator().manual_seed(seed))
        steps = len(self.samples) // self.batch_size
        shares = order[: steps * self.batch_size].view(steps, -1)[:, ranks.rank :: ranks.size].tolist()

        loss_sum = torch.zeros((), device=ranks.device)
        mean_loss = math.nan
        batches = load_batches(self.samples, shares, self.classifier.preprocessing, ranks.device, spec.dataset.workers)
        for step, (images, labels) in enumerate(batches, start=1):
            rate = learning_rate(spec.train.lr, (epoch - 1) * steps + step, spec.train.num_epochs * steps)
            loss_sum += self._step(images, labels, rate)
            if step % math.ceil(steps / LOG_LINES_PER_EPOCH) == 0 or step == steps:
                mean_loss = ranks.total(loss_sum.clone()).item() / step
                if not math.isfinite(mean_loss):
                    raise TrainerError(f"Loss is nan, stopping training in epoch {epoch}. Lower train.lr")
                ranks.say(f"epoch {epoch}/{spec.train.num_epochs} step {step}/{steps} loss {mean_loss:.4f}")
        if not self.freezes_batch_norm:
            # Every rank then validates the very network that is saved.
            for buffer in self.shared_network.buffers():
                ranks.copy_from_first(buffer)
        return mean_loss

    def _step(self, images: torch.Tensor, labels: torch.Tensor, rate: float) -> torch.Tensor:
        """Returns this rank's part of the batch's mean loss."""
        logits = self.shared_network(images)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / self.batch_size
        self.optimizer.zero_grad()
        # The ranks' gradients are averaged, and their sum is wanted.
        torch.autograd.backward(loss * self.ranks.size)
        torch.nn.utils.clip_grad_norm_(self.shared_network.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss.detach()


def learning_rate(peak: float, step: int, steps: int) -> float:
    """For step 1 to `steps`. It holds no state, so a run may be resumed towards a later end."""
    warm_up = min(step / (WARM_UP_SHARE * steps), 1.0)
    return peak * warm_up * (1 + math.cos(math.pi * (step - 1) / steps)) / 2


def _report_epoch(spec: Spec, epoch: int, loss: float, scores: Scores | None, seconds: float) -> None:
    epochs = spec.train.num_epochs
    kpi = {"train_loss": loss} | (scores.kpi if scores else {})
    summary = f"epoch {epoch}/{epochs} " + " ".join(f"{name} {value:.4f}" for name, value in kpi.items())
    print(f"{summary} ({seconds:.1f} s)")
    report(
        spec.results,
        "RUNNING",
        summary,
        epoch=epoch,
        max_epoch=epochs,
        time_per_epoch=str(timedelta(seconds=seconds)),
        eta=str(timedelta(seconds=round(seconds * (epochs - epoch)))),
        kpi=kpi,
        categorical=scores.categorical if scores else {},
    )
