"""The actions that use a trained network: evaluate, inference and export."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from classifier import Classifier, load_checkpoint, written_whole
from errors import TrainerError
from images import Sample, find_images, labelled_samples, load_batches
from ranks import Ranks
from spec import Spec, required
from status import report


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    accuracy_by_class: dict[str, float]

    @property
    def kpi(self) -> dict[str, float]:
        return {"val_loss": self.loss, "val_accuracy": self.accuracy}

    @property
    def categorical(self) -> dict[str, dict[str, float]]:
        return {"val_accuracy": self.accuracy_by_class}


def score(classifier: Classifier, samples: Sequence[Sample], spec: Spec, ranks: Ranks) -> Scores:
    """Counts each image exactly once, whatever the number of ranks."""
    totals = torch.zeros(3, len(classifier.classes), dtype=torch.float64, device=ranks.device)
    for logits, labels in _logits(classifier, samples[ranks.rank :: ranks.size], spec, ranks):
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        rows = [torch.ones_like(losses), (logits.argmax(1) == labels).float(), losses]
        totals.index_add_(1, labels, torch.stack(rows).double())
    seen, correct, loss = ranks.total(totals).tolist()
    by_class = {name: correct[label] / seen[label] for label, name in enumerate(classifier.classes) if seen[label]}
    return Scores(sum(loss) / sum(seen), sum(correct) / sum(seen), by_class)


def evaluate(spec: Spec, ranks: Ranks) -> None:
    classifier = _load(spec.evaluate.checkpoint, "evaluate.checkpoint", ranks)
    samples = labelled_samples([required(spec.dataset.val_dir, "dataset.val_dir")], classifier.classes)
    scores = score(classifier, samples, spec, ranks)
    if ranks.is_first:
        summary = f"{len(samples)} images: val_loss {scores.loss:.4f}, val_accuracy {scores.accuracy:.4f}"
        print(summary)
        with written_whole(spec.results / "evaluate/results.json") as partial:
            content = {"images": len(samples), **scores.kpi, "val_accuracy_by_class": scores.accuracy_by_class}
            partial.write_text(json.dumps(content, indent=2) + "\n")
        report(spec.results, "RUNNING", summary, kpi=scores.kpi, categorical=scores.categorical)


def inference(spec: Spec, ranks: Ranks) -> None:
    classifier = _load(spec.inference.checkpoint, "inference.checkpoint", ranks)
    folder = required(spec.dataset.test_dir, "dataset.test_dir")
    paths = find_images(folder)
    if not paths:
        raise TrainerError(f"no images found in {folder}")
    own = [Sample(path, 0) for path in paths[ranks.rank :: ranks.size]]
    predictions: list[tuple[int, float]] = []
    for logits, _ in _logits(classifier, own, spec, ranks):
        confidences, labels = logits.softmax(1).max(1)
        predictions += zip(labels.tolist(), confidences.tolist(), strict=True)
    by_rank = ranks.gather(predictions)
    if not ranks.is_first:
        return
    result = spec.results / "inference/result.csv"
    with written_whole(result) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["image", "class", "confidence"])
        for index, path in enumerate(paths):
            label, confidence = by_rank[index % ranks.size][index // ranks.size]
            writer.writerow([path.relative_to(folder), classifier.classes[label], f"{confidence:.4f}"])
    print(f"Wrote {len(paths)} predictions to {result}")


def export(spec: Spec, ranks: Ranks) -> None:
    import onnx

    if not ranks.is_first:
        return
    classifier = load_checkpoint(required(spec.export.checkpoint, "export.checkpoint")).classifier
    size = classifier.preprocessing.size
    program = torch.onnx.export(
        classifier.network.eval(),
        (torch.zeros(2, 3, size, size),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None, "the dynamo exporter returns its program"
    model = program.model_proto
    facts = {"classes": classifier.classes, **asdict(classifier.preprocessing)}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    onnx.checker.check_model(model)
    path = spec.results / (spec.export.onnx_file or "export/model.onnx")
    with written_whole(path) as partial:
        partial.write_bytes(model.SerializeToString())
    path.with_name("labels.txt").write_text("\n".join(classifier.classes) + "\n", "utf-8", "replace")
    print(f"Wrote {path}: images [batch, 3, {size}, {size}] to logits [batch, {len(classifier.classes)}]")


def _load(checkpoint: str | None, key: str, ranks: Ranks) -> Classifier:
    path: Path = required(checkpoint, key)
    ranks.say(f"Using {path}")
    classifier = load_checkpoint(path).classifier
    classifier.network.to(ranks.device)
    return classifier


@torch.no_grad()
def _logits(
    classifier: Classifier, samples: Sequence[Sample], spec: Spec, ranks: Ranks
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    classifier.network.eval()
    size = max(spec.train.batch_size // ranks.size, 1)
    batches = (list(range(start, min(start + size, len(samples)))) for start in range(0, len(samples), size))
    for images, labels in load_batches(samples, batches, classifier.preprocessing, ranks.device, spec.dataset.workers):
        yield classifier.network(images), labels
