"""The `inference` action: a prediction for every picture of a dataset, and the first few drawn."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from errors import TrainerError

from . import checkpoints, pictures
from .files import write_json
from .images import read_image
from .index import Index, Sample
from .model import AnyTask
from .predicting import Predictor
from .ranks import Ranks
from .spec import Spec, required

MOST_PICTURES = 20


def inference(task: AnyTask, spec: Spec, ranks: Ranks) -> None:
    path = required(spec.inference.checkpoint, "inference.checkpoint")
    ranks.say(f"Using {path}")
    model = checkpoints.load(path, task).model
    samples = _samples(spec)
    folder, names = spec.results / "inference", _unique_stems([sample.name for sample in samples])

    def keep(place: int, prediction: Any, _: Any) -> Any:
        if place < MOST_PICTURES:
            drawn = task.draw(read_image(samples[place].path), prediction, None, model)
            pictures.save(drawn, folder / f"pictures/{names[place]}.jpg")
        return task.keep(prediction, names[place], folder)

    predictor = Predictor(model, task, spec, ranks)
    kept = predictor.gathered(samples, keep)
    if not kept:
        raise TrainerError(f"cannot read the image {predictor.unreadable[0]}, or any other of the dataset")
    if not ranks.is_first:
        return
    if predictor.unreadable:
        write_json(folder / "unreadable.json", [asdict(each) for each in predictor.unreadable])
    result = task.write_results(folder, [(samples[place].name, each) for place, each in kept.items()], model.classes)
    print(f"Wrote {len(kept)} predictions to {result}")


def _samples(spec: Spec) -> list[Sample]:
    """Those of one folder, where the dataset's format sets one aside for inference."""
    files = spec.dataset.inference
    samples = Index.read(files).samples
    folder = Path(files.folder or required(files.dir, "dataset.inference.dir"))
    within = (sample for sample in samples if sample.path.is_relative_to(folder))
    samples = [replace(sample, root=folder, name=str(sample.path.relative_to(folder))) for sample in within]
    if not samples:
        raise TrainerError(f"no images found in {folder}")
    return samples


def _unique_stems(names: list[str]) -> list[str]:
    """Pictures that share a stem keep their whole paths."""
    stems = [PurePosixPath(name).stem for name in names]
    uses = Counter(stems + [name for name, stem in zip(names, stems, strict=True) if name != stem])
    return [stem if uses[stem] == 1 else name for name, stem in zip(names, stems, strict=True)]
